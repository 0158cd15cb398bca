"""Which input positions and which taps make each output position."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from foothill.kernel import language as tl
from foothill.runtime.tape import View


class Run(NamedTuple):
    """The positions first, first + step, ..., `length` in all."""

    first: int
    step: int
    length: int


class Slide(NamedTuple):
    """Along one axis, outputs[j] is the sum over u of input[first + j * stride + u * dilation] * filter[taps[u]]."""

    outputs: Run
    taps: Run  # taken backwards in a transposed convolution
    first: int
    stride: int
    dilation: int

    @property
    def end(self) -> int:
        """One past the last input position that is read."""
        return self.first + (self.outputs.length - 1) * self.stride + (self.taps.length - 1) * self.dilation + 1


class Axis(NamedTuple):
    """One spatial axis of a convolution, as torch's arguments give it."""

    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def slides(self, outputs: int, transposed: bool) -> list[Slide]:
        """A transposed convolution is a plain one for each remainder of the output position by the stride."""
        if not transposed:
            return [Slide(Run(0, 1, outputs), Run(0, 1, self.taps), -self.padding, self.stride, self.dilation)]
        common = math.gcd(self.stride, self.dilation)
        slides = []
        for phase in range(min(self.stride, outputs)):
            distances = {tap: phase + self.padding - tap * self.dilation for tap in range(self.taps)}
            used = [tap for tap, distance in distances.items() if distance % self.stride == 0]
            positions = Run(phase, self.stride, len(range(phase, outputs, self.stride)))
            taps = Run(used[0] if used else 0, self.stride // common, len(used))
            slides.append(
                Slide(positions, taps, distances[used[-1]] // self.stride if used else 0, 1, self.dilation // common)
            )
        return slides


def select(view: View, runs: Sequence[Run], first_axis: int = 1) -> View:
    """Part of a view, with one run for each axis from `first_axis` on."""
    shape, strides, skip = list(view.shape), list(view.strides), 0
    for axis, run in enumerate(runs, first_axis):
        skip += run.first * strides[axis]
        shape[axis], strides[axis] = run.length, run.step * strides[axis]
    return view.as_strided(shape, strides, skip)


def windows(x: View, slides: Sequence[Slide], origin: Sequence[int]) -> View:
    """[batch, *outputs, group, *taps, channel], from an input that is padded so that position 0 is at `origin`."""
    batch, *space, group, channel = x.strides
    moves = [slide.stride * step for slide, step in zip(slides, space, strict=True)]
    taps = [slide.dilation * step for slide, step in zip(slides, space, strict=True)]
    skip = sum((slide.first + zero) * step for slide, zero, step in zip(slides, origin, space, strict=True))
    outputs, lengths = [slide.outputs.length for slide in slides], [slide.taps.length for slide in slides]
    shape = (x.shape[0], *outputs, x.shape[-2], *lengths, x.shape[-1])
    return x.as_strided(shape, (batch, *moves, group, *taps, channel), skip)


def split_groups(view: View, groups: int) -> View:
    """From torch's [batch, channel, *space]."""
    (batch, channels, *space), (batch_stride, step, *steps) = view.shape, view.strides
    size = channels // groups
    return view.as_strided((batch, *space, groups, size), (batch_stride, *steps, size * step, step))


def filters_of(weight: View, groups: int, transposed: bool) -> View:
    """[group, *taps, input channel, output channel], from torch's weight."""
    (whole, part, *taps), (whole_stride, part_stride, *steps) = weight.shape, weight.strides
    channels = [(whole // groups, whole_stride), (part, part_stride)]
    sizes, strides = zip(*(channels if transposed else channels[::-1]), strict=True)
    return weight.as_strided((groups, *taps, *sizes), (whole // groups * whole_stride, *steps, *strides))


def unflatten(matrix: tl.Ref, rows: Sequence[tl.Size], columns: Sequence[tl.Size]) -> tl.Ref:
    """A matrix with each of its two axes split into several."""
    strides: list[tl.Size] = []
    for sizes, stride in ((columns, matrix.strides[1]), (rows, matrix.strides[0])):
        for size in reversed(sizes):
            strides.insert(0, stride)
            stride = stride * size
    return matrix.as_strided((*rows, *columns), strides)


def reverse(ref: tl.Ref, axes: Sequence[int]) -> tl.Ref:
    strides = [-stride if axis in axes else stride for axis, stride in enumerate(ref.strides)]
    return ref.as_strided(ref.shape, strides, sum((ref.shape[axis] - 1) * ref.strides[axis] for axis in axes))

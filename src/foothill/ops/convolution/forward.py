"""The choice of kernel for a convolution."""

import itertools
import math
from collections.abc import Sequence

from foothill.ops.convolution import narrow, winograd
from foothill.ops.convolution.direct import direct
from foothill.ops.convolution.geometry import Axis, Slide, filters_of, select, split_groups, windows
from foothill.ops.convolution.padding import pad
from foothill.ops.matmul.product import product
from foothill.ops.matmul.result import Result
from foothill.ops.tiling import coalesce
from foothill.runtime.tape import TapeBuilder, View


def convolution(
    tape: TapeBuilder,
    x: View,
    weight: View,
    result: Result,
    axes: Sequence[Axis],
    groups: int,
    transposed: bool,
    may_round_otherwise: bool = False,
) -> None:
    """The views have torch's order of axes."""
    x, filters = split_groups(x, groups), filters_of(weight, groups, transposed)
    result = result.map(lambda view: split_groups(view, groups))
    is_pointwise = all(axis[:3] == (1, 1, 0) for axis in axes) and x.shape[1:-2] == result.out.shape[1:-2]
    if is_pointwise and groups == 1 and _as_product(tape, x, filters, result):
        return
    if may_round_otherwise and not transposed and (side := winograd.best_side(filters, result.out, axes)):
        winograd.winograd(tape, x, filters, result, [axis.padding for axis in axes], side)
        return
    is_narrow = narrow.suits(x, result.out, 1 if transposed else axes[-1].stride)
    channels_last = not is_narrow or narrow.runs_along_groups(x, result.out)
    slides = [axis.slides(size, transposed) for axis, size in zip(axes, result.out.shape[1:-2], strict=True)]
    before, after = margins(slides, x.shape[1:-2])
    padded = pad(tape, x, before, after, channels_last)
    for phase in itertools.product(*slides):
        seen, taps = windows(padded, phase, before), select(filters, [slide.taps for slide in phase])
        part = result.map(lambda view, phase=phase: select(view, [slide.outputs for slide in phase]))  # type: ignore[misc]
        if is_narrow:
            narrow.narrow(tape, seen, taps, part, transposed, channels_last)
        else:
            direct(tape, seen, taps, part, transposed)


def margins(slides: Sequence[Sequence[Slide]], space: Sequence[int]) -> tuple[list[int], list[int]]:
    """How far the windows reach before and after the input, on each axis."""
    before = [max(0, *(-slide.first for slide in axis)) for axis in slides]
    after = [max(0, *(slide.end - size for slide in axis)) for axis, size in zip(slides, space, strict=True)]
    return before, after


def _as_product(tape: TapeBuilder, x: View, filters: View, result: Result) -> bool:
    """A convolution with one tap is a plain product, if the positions of every view make one or two axes."""

    def positions(view: View, first: int) -> View:
        return view.as_strided(view.shape[first:-2], view.strides[first:-2])

    views = [x, *result.views]
    first = next((axis for axis in (0, 1) if coalesce([positions(view, axis) for view in views])[0].ndim == 1), None)
    if first is None:
        return False
    batches, rows = math.prod(x.shape[:first]), math.prod(x.shape[first:-2])

    def matrices(view: View) -> View:
        (step,) = coalesce([positions(view, first)])[0].strides
        return view.as_strided((batches, rows, view.shape[-1]), (view.strides[0], step, view.strides[-1]))

    left, result = matrices(x), result.map(matrices)
    right = filters.as_strided((batches, *filters.shape[-2:]), (0, *filters.strides[-2:]))
    if result.out.strides[1] == 1 and rows > 1:  # channels first: the weight multiplies from the left
        left, right = right.permute((0, 2, 1)), left.permute((0, 2, 1))
        result = result.map(lambda view: view.permute((0, 2, 1)))
    product(tape, left, right, result)
    return True

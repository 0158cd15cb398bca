"""Max pooling with no indices, which torch's kernel works out even where nothing reads them."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from foothill.kernel import language as tl
from foothill.ops.copy import contiguous
from foothill.ops.matmul.blocks import FLOAT_TYPES
from foothill.ops.registry import FIRST_RESULT_ONLY, lowers
from foothill.ops.tiling import is_channels_last
from foothill.runtime.tape import TapeBuilder, View

MOST_TAPS = 16  # they are unrolled
FEWEST_CHANNELS = 8  # lanes run along them


@tl.kernel
def max_pool(
    x: tl.Ref, out: tl.Ref, strides: Sequence[tl.Tile], padding: Sequence[tl.Tile], *, taps: tuple[int, int]
) -> None:
    """Over [batch, row, column, channel]. A tap in the padding reads the edge, which lies in its window too."""

    def positions(axis: int, output: tl.Tile) -> list[tl.Tile]:
        first = output * strides[axis] - padding[axis]
        return [tl.minimum(tl.maximum(first + tap, 0), x.shape[1 + axis] - 1) for tap in range(taps[axis])]

    for image, row in tl.parallel(*out.shape[:2]):
        for column in tl.loop(out.shape[2]):
            window = itertools.product(positions(0, row), positions(1, column))
            largest, *others = (x[image, down, across, : out.shape[3]].load() for down, across in window)
            for value in others:
                largest = tl.maximum(largest, value)
            out[image, row, column].store(largest)


def _pooled_size(size: int, taps: int, stride: int, padding: int, rounds_up: bool) -> int:
    count = (size + 2 * padding - taps + (stride - 1) * rounds_up) // stride + 1
    return count - (rounds_up and (count - 1) * stride >= size + padding)


@lowers(torch.ops.aten.max_pool2d.default)
def max_pool2d(
    tape: TapeBuilder,
    x: View,
    taps: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    rounds_up: bool,
) -> Any:
    pairs = [tuple(values) * 2 if len(values) == 1 else tuple(values) for values in (taps, strides or taps, padding)]
    if x.ndim != 4 or not x.numel or x.dtype not in FLOAT_TYPES or x.shape[1] < FEWEST_CHANNELS:
        return NotImplemented
    if any(len(pair) != 2 for pair in pairs) or list(dilation) not in ([1], [1, 1]):
        return NotImplemented
    taps, strides, padding = pairs
    if min(*taps, *strides) < 1 or taps[0] * taps[1] > MOST_TAPS:
        return NotImplemented
    space = [_pooled_size(x.shape[2 + axis], taps[axis], strides[axis], padding[axis], rounds_up) for axis in (0, 1)]
    if min(space) < 1 or any(not 0 <= 2 * border <= size for border, size in zip(padding, taps, strict=True)):
        return NotImplemented
    source = x.permute((0, 2, 3, 1))
    out = tape.empty(x.dtype, (x.shape[0], *space, x.shape[1]))
    max_pool.launch(tape, source if x.strides[1] == 1 else contiguous(tape, source), out, strides, padding, taps=taps)
    out = out.permute((0, 3, 1, 2))
    return out if is_channels_last(x) else contiguous(tape, out)


FIRST_RESULT_ONLY[torch.ops.aten.max_pool2d_with_indices.default] = max_pool2d

"""Convolution with one input channel to a group: a short sum of shifted inputs, which needs no product of matrices."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from foothill.kernel import language as tl
from foothill.ops.convolution.direct import prepared, reverse
from foothill.ops.copy import copy
from foothill.ops.matmul.result import Function, Result, finish
from foothill.ops.tiling import fill_tile
from foothill.runtime.tape import TapeBuilder, View

TILE_ELEMENTS = 4096
MOST_UNROLLED = 9  # taps in one pass over a tile


@tl.kernel
def convolve_depthwise(
    windows: tl.Ref,
    filters: tl.Ref,
    result: Sequence[Any],
    tile: Sequence[tl.Tile],
    *,
    unrolled: tuple[int, ...],
    backwards: bool,
    function: Function,
) -> None:
    """`windows` and `filters` are [*taps, *the result's axes]. The last axes of the taps have the sizes `unrolled`."""
    rank = windows.ndim - len(tile)
    filters = reverse(filters, range(rank) if backwards else ())
    for spans in tl.parallel(*(tl.Blocks(size, step) for size, step in zip(result[0].shape, tile, strict=True))):

        def add_taps(total: tl.Tile, outer: tuple[Any, ...], spans: tuple[tl.Span, ...] = spans) -> tl.Tile:
            for inner in itertools.product(*map(range, unrolled)):
                where = (*outer, *inner, *spans)
                total = tl.fma(windows[where].load(), filters[where].load(), total)
            return total

        total = tl.full([span.length for span in spans], 0, torch.float32)
        if looped := windows.shape[: rank - len(unrolled)]:
            running = tl.variable(total)
            for outer in tl.loop(*looped):
                running.store(add_taps(running.load(), outer if isinstance(outer, tuple) else (outer,)))
            total = running.load()
        else:
            total = add_taps(total, ())
        finish(total, result, spans, function)


def depthwise(
    tape: TapeBuilder, windows: View, filters: View, result: Result, backwards: bool, channels_last: bool
) -> None:
    rank = filters.ndim - 3
    taps, shape = filters.shape[1:-2], result.out.shape
    by_tap = filters.permute((*range(1, rank + 1), 0, rank + 2))
    widened = prepared(
        tape, by_tap, "depthwise", torch.float32, by_tap.shape, lambda target: copy(tape, by_tap, target)
    )
    tap_strides, channel_strides = widened.strides[:rank], widened.strides[rank:]
    filters = widened.as_strided((*taps, *shape), (*tap_strides, *[0] * (rank + 1), *channel_strides))
    windows = windows.as_strided(filters.shape, (*windows.strides[rank + 2 : -1], *windows.strides[: rank + 2], 0))

    # Lanes run along the axis that is dense in the input. Most layers have one output to a group, and no such axis.
    space, channels = list(range(1, rank + 1)), [rank + 2, rank + 1] if shape[-1] > 1 else [rank + 1]
    order = [0, *space, *channels] if channels_last else [0, *channels, *space]
    windows, filters = (view.permute((*range(rank), *(rank + axis for axis in order))) for view in (windows, filters))
    result = result.map(lambda view: view.permute(order))
    tile = fill_tile([1] * len(order), result.out.shape, TILE_ELEMENTS)
    unrolled = next(taps[axis:] for axis in range(rank + 1) if math.prod(taps[axis:]) <= MOST_UNROLLED)
    constants = {"unrolled": unrolled, "backwards": backwards, "function": result.function}
    convolve_depthwise.launch(tape, windows, filters, result.arguments(), tile, **constants)

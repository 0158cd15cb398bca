"""Convolution with few outputs to a group, such as a depthwise one: a sum of shifted inputs, with no matrix product."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from foothill.kernel import language as tl
from foothill.ops.convolution.filters import prepared
from foothill.ops.convolution.geometry import reverse
from foothill.ops.copy import copy
from foothill.ops.matmul.result import Function, Result, finish
from foothill.ops.tiling import fill_tile
from foothill.runtime.tape import TapeBuilder, View

TILE_ELEMENTS = 4096
SHORT_ROW = 12  # one shorter than this is worth turning the input around for
MOST_UNROLLED = 9  # taps in one pass over a tile


@tl.kernel
def convolve_narrow(
    windows: tl.Ref,
    filters: tl.Ref,
    result: Sequence[Any],
    tile: Sequence[tl.Tile],
    *,
    unrolled: tuple[int, ...],
    reversed_axes: int,
    function: Function,
) -> None:
    """`windows` and `filters` are [*summed axes, *the result's]. The last summed axes have the sizes `unrolled`."""
    rank = windows.ndim - len(tile)
    filters = reverse(filters, range(rank - reversed_axes, rank))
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


def suits(x: View, out: View, stride: int) -> bool:
    """Whether lanes are better spent along the groups or a row than on a group's outputs. `stride` is the row's."""
    inputs, (width, _, outputs) = x.shape[-1], out.shape[-3:]
    if inputs == 1 and outputs <= 2:
        return True
    return stride <= 2 and 2 * outputs <= min(width, 16 if inputs == 1 else 12)


def runs_along_groups(x: View, out: View) -> bool:
    width, groups, outputs = out.shape[-3:]
    return x.shape[-1] == 1 and groups > outputs and (out.strides[-2] == outputs or width < min(groups, SHORT_ROW))


def narrow(
    tape: TapeBuilder, windows: View, filters: View, result: Result, backwards: bool, along_groups: bool
) -> None:
    rank, shape = filters.ndim - 3, result.out.shape
    by_tap = filters.permute((rank + 1, *range(1, rank + 1), 0, rank + 2))
    widened = prepared(tape, by_tap, "narrow", torch.float32, by_tap.shape, lambda target: copy(tape, by_tap, target))
    terms, (*term_strides, group, output) = by_tap.shape[:-2], widened.strides
    filters = widened.as_strided((*terms, *shape), (*term_strides, *[0] * (rank + 1), group, output))
    *leading, channel = windows.strides
    windows = windows.as_strided(filters.shape, (channel, *leading[rank + 2 :], *leading[: rank + 2], 0))

    # An axis of size 1 is dropped where most layers have none, since a kernel loops over each axis that it is given.
    summed = range(0 if terms[0] > 1 else 1, rank + 1)
    space, channels = list(range(1, rank + 1)), [rank + 2, rank + 1] if shape[-1] > 1 else [rank + 1]
    order = [0, *space, *channels] if along_groups else [0, *channels, *space]
    windows, filters = (view.permute((*summed, *(rank + 1 + axis for axis in order))) for view in (windows, filters))
    result = result.map(lambda view: view.permute(order))
    elements = min(TILE_ELEMENTS, max(result.out.numel // (4 * torch.get_num_threads()), result.out.shape[-1]))
    tile = fill_tile([1] * len(order), result.out.shape, elements)
    unrolled = next(terms[axis:] for axis in range(1, rank + 2) if math.prod(terms[axis:]) <= MOST_UNROLLED)
    constants = {"unrolled": unrolled, "reversed_axes": rank if backwards else 0, "function": result.function}
    convolve_narrow.launch(tape, windows, filters, result.arguments(), tile, **constants)

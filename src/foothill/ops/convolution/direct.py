"""Convolution as a product: a task gathers the windows of a box of output positions, and multiplies by the filters."""

import math
from collections.abc import Sequence
from typing import Any

from foothill.kernel import language as tl
from foothill.kernel.caches import SECOND_CACHE
from foothill.ops.convolution.filters import packed_filters
from foothill.ops.convolution.geometry import unflatten
from foothill.ops.matmul.blocks import depth_block, even_block, multiply, parts
from foothill.ops.matmul.product import STREAMING_COST, share_out
from foothill.ops.matmul.result import Function, Result, finish
from foothill.ops.tiling import coalesce
from foothill.runtime.tape import TapeBuilder, View

GATHERED_BYTES = SECOND_CACHE // 2  # of a task's windows
FEWEST_POSITIONS, MOST_POSITIONS = 96, 384
GATHERING_COST = 4  # of an element of a window, where a product of two elements costs 1


@tl.kernel
def convolve(
    windows: tl.Ref,
    filters: tl.Ref,
    result: Sequence[Any],
    box: Sequence[tl.Tile],
    task_columns: tl.Tile,
    step_depth: tl.Tile,
    *,
    function: Function,
) -> None:
    form, (*positions, groups, width) = tl.panel_format(filters.dtype), result[0].shape
    boxes = [tl.Blocks(size, step) for size, step in zip(positions, box, strict=True)]
    for group, *spans, columns in tl.parallel(groups, *boxes, tl.Blocks(width, task_columns)):
        sides, taps = [span.length for span in spans], windows.shape[len(spans) + 1 :]
        gathered = tl.local(form.left, (math.prod(sides), math.prod(taps)))
        unflatten(gathered, sides, taps).store(windows[(*spans, group)].load())
        for part in parts(columns, form.width):
            total = multiply(gathered, tl.Panels(filters[group], width, form), part, step_depth)
            finish(unflatten(total, sides, [part.length]).load(), result, (*spans, group, part), function)


def merge_taps(windows: View, leading: int) -> View:
    """The axes after the first `leading` as few as possible, for long runs to copy."""
    (taps,) = coalesce([windows.as_strided(windows.shape[leading:], windows.strides[leading:])])
    missing = max(leading - 2 - taps.ndim, 0)  # as many as a usual layer has, so that one kernel serves
    shape = (*windows.shape[:leading], *[1] * missing, *taps.shape)
    return windows.as_strided(shape, (*windows.strides[:leading], *[0] * missing, *taps.strides))


def box_of(shape: Sequence[int], positions: int) -> list[int]:
    """The sides of a box with at most about that many positions: whole along the last axes, and even along one."""
    box: list[int] = []
    for size in reversed(shape):
        box.insert(0, even_block(size, max(positions, 1)))
        positions //= size
    return box


def direct(tape: TapeBuilder, windows: View, filters: View, result: Result, backwards: bool) -> None:
    *positions, groups, width = result.out.shape
    form, depth = tl.panel_format(filters.dtype), math.prod(filters.shape[1:-1])
    tallest = min(max(GATHERED_BYTES // max(depth * form.left.itemsize, 1), FEWEST_POSITIONS), MOST_POSITIONS)
    costs = GATHERING_COST, STREAMING_COST
    rows, task_columns = share_out(groups, (math.prod(positions), width), (form.rows, form.width), tallest, costs)
    packed = packed_filters(tape, filters, backwards)
    arguments = result.arguments(), box_of(positions, rows + rows // 4), task_columns, depth_block(depth, form)
    convolve.launch(tape, merge_taps(windows, len(positions) + 1), packed, *arguments, function=result.function)

"""Convolution as a product: a task gathers the windows of a box of output positions, and multiplies by the filters."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from foothill.kernel import language as tl
from foothill.ops.convolution.geometry import dense_strides
from foothill.ops.copy import copy
from foothill.ops.matmul.blocks import depth_block, even_block, is_dense, multiply, parts
from foothill.ops.matmul.product import STREAMING_COST, share_out
from foothill.ops.matmul.result import Function, Result, finish
from foothill.ops.tiling import coalesce
from foothill.runtime.tape import TapeBuilder, View

GATHERED_BYTES = 512 << 10  # of a task's windows
FEWEST_POSITIONS, MOST_POSITIONS = 96, 384
GATHERING_COST = 4  # of an element of a window, where a product of two elements costs 1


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


@tl.kernel
def pack_filters(filters: tl.Ref, packed: tl.Ref, *, backwards: bool) -> None:
    form, (groups, *window, width) = tl.panel_format(filters.dtype), filters.shape
    depth = math.prod(window)
    for group, columns in tl.parallel(groups, tl.Blocks(width, form.width)):
        source = reverse(filters[group, ..., columns], range(len(window) - 1) if backwards else ())
        if is_dense(source):
            matrix = tl.local(filters.dtype, (depth, columns.length))
            unflatten(matrix, window, [columns.length]).store(source.load())
        else:
            matrix = tl.local(filters.dtype, (columns.length, depth))
            unflatten(matrix, [columns.length], window).store(source.permute(len(window), *range(len(window))).load())
            matrix = matrix.permute(1, 0)
        tl.Panels(packed[group], width, form)[tl.Span(0, depth), columns].store(matrix.load())


def with_dense_channels(tape: TapeBuilder, filters: View) -> View:
    """Filters that are dense along one of their channel axes. torch's are dense along the taps."""
    if 1 in filters.strides[-2:]:
        return filters
    inputs, outputs, taps = filters.ndim - 2, filters.ndim - 1, range(1, filters.ndim - 2)
    inner, outer = sorted((inputs, outputs), key=lambda axis: filters.strides[axis])
    turned = tape.empty(filters.dtype, filters.shape, dense_strides(filters.shape, (0, inner, *taps, outer)))
    copy(tape, filters, turned)  # a plain transposition of a matrix, which no other order would be
    return turned


def packed_filters(tape: TapeBuilder, filters: View, backwards: bool) -> View:
    groups, *window, width = filters.shape
    shape = (groups, *tl.panel_format(filters.dtype).shape(math.prod(window), width))

    def fill(packed: View) -> None:
        if filters.numel:
            pack_filters.launch(tape, with_dense_channels(tape, filters), packed, backwards=backwards)

    return prepared(tape, filters, ("filters", backwards), filters.dtype, shape, fill)


def prepared(tape: TapeBuilder, source: View, key: Hashable, dtype: Any, shape: Sequence[int], fill: Any) -> View:
    """Like `tape.derive`, which keeps the result between calls, but only for a weight."""
    if source.slot.is_weight and source.numel:
        return tape.derive(source, key, dtype, shape, fill)
    fill(target := tape.empty(dtype, shape))
    return target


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

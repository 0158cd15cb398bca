"""Batches of matrix products: the kernels, and the choice among them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from foothill.kernel import language as tl
from foothill.kernel.caches import SECOND_CACHE
from foothill.ops.matmul.blocks import PANEL_BYTES, depth_block, even_block, multiply, parts, round_up, staged
from foothill.ops.matmul.result import Function, Result, finish
from foothill.ops.tiling import fill_tile
from foothill.runtime.tape import TapeBuilder, View

FEW_ROWS = 16  # from here up, no choice that changes bits may look at the number of rows
NARROW = 4  # a side this short would leave most of a block of accumulators idle
LEFT_BYTES = 4 * SECOND_CACHE  # of a task's rows, which are read again for each panel
MOST_ROWS = 1024
STEP_ELEMENTS = PANEL_BYTES // 4  # of the right operand, and of the sums, in one step
STREAMED_ROWS = 16  # of a right operand that is read once, in place: about what the processor can fetch ahead in
NEARBY_BYTES = PANEL_BYTES  # a right operand this small stays in cache whatever its strides
THIN_COLUMNS = 16
TASK_DEPTH = 4096  # where the result is too small to share among threads
FEWEST_LINES, TASK_LINE_ELEMENTS = 16, 128 << 10

# In the time of one product of two elements: to bring an element of an operand into a task.
STAGING_COST, TRANSPOSING_COST, PACKING_COST, STREAMING_COST = 4, 32, 16, 4


class Blocking(NamedTuple):
    task_rows: int
    task_columns: int
    step_columns: int
    step_depth: int


@tl.kernel
def matmul(
    left: tl.Ref,
    right: tl.Ref,
    result: Sequence[Any],
    blocking: Sequence[tl.Tile],
    *,
    left_type: torch.dtype,
    packs: bool,
    joins_rows: bool,
    function: Function,
) -> None:
    """`right` is [batch, depth, columns], or has one more axis if it is in panels."""
    task_rows, task_columns, step_columns, step_depth = blocking
    batches, height, width = result[0].shape
    for batch, rows, columns in tl.parallel(batches, tl.Blocks(height, task_rows), tl.Blocks(width, task_columns)):
        near = staged(left[batch, rows], left_type)
        factor = right[batch] if right.ndim == 3 else tl.Panels(right[batch], width, tl.panel_format(right.dtype))
        if joins_rows:
            total, flat = tl.local(torch.float32, (rows.length, width), dense=True), ((rows.length * width,), (1,))
            multiply(near, factor, tl.Span(0, width), step_depth, packs, total)
            result[0][batch, rows].as_strided(*flat).store(total.as_strided(*flat).load())
        else:
            for part in parts(columns, step_columns):
                finish(multiply(near, factor, part, step_depth, packs).load(), result, (batch, rows, part), function)


@tl.kernel
def inner_products(
    left: tl.Ref, right: tl.Ref, result: Sequence[Any], task_columns: tl.Tile, *, together: int, function: Function
) -> None:
    """For a few rows, and a right operand that is dense along the depth: it is read in the order it lies in.

    One pass over it serves `together` rows.
    """
    batches, height, width = result[0].shape
    for batch, rows, columns in tl.parallel(batches, tl.Blocks(height, together), tl.Blocks(width, task_columns)):
        near = staged(left[batch, rows], torch.float32)
        factors = [near[tl.minimum(row, rows.length - 1)].load() for row in range(together)]
        lines = right[batch, : near.shape[1], columns].permute(1, 0)
        # Several long rows leave the first cache, so each load of them serves a line from both halves of the task.
        length = tl.ceil_div(columns.length, 2) if together > 2 else columns.length
        shares = [tl.Span(0, length), tl.Span(columns.length - length, length)][: 1 + (together > 2)]
        loaded = [lines[share].load(streams=True) for share in shares]
        sums = [[(part * factor).sum(1) for part in loaded] for factor in factors]
        totals = tl.local(torch.float32, (together, columns.length))
        for target, values in zip(totals.unbind(), sums, strict=True):
            for share, value in zip(shares, values, strict=True):
                target[share].store(value)
        finish(totals[: rows.length].load(), result, (batch, rows, columns), function)


@tl.kernel
def outer_products(
    left: tl.Ref, right: tl.Ref, result: Sequence[Any], tile: Sequence[tl.Tile], *, function: Function
) -> None:
    for spans in tl.parallel(*(tl.Blocks(size, step) for size, step in zip(result[0].shape, tile, strict=True))):
        finish(tl.fma(left[spans].load(), right[spans].load(), 0.0), result, spans, function)


@tl.kernel
def partial_products(left: tl.Ref, right: tl.Ref, sums: tl.Ref, step_depth: tl.Tile) -> None:
    """Fill `sums` [batch, part of the depth, row, column]."""
    for batch, depth in tl.parallel(sums.shape[0], tl.Blocks(left.shape[2], TASK_DEPTH)):
        near, total = left[batch, :, depth], sums[batch, depth.start // TASK_DEPTH]
        multiply(near, right[batch, depth], tl.Span(0, total.shape[1]), step_depth, total=total)


@tl.kernel
def add_partial_products(sums: tl.Ref, result: Sequence[Any], *, function: Function) -> None:
    for batch, row in tl.parallel(*result[0].shape[:2]):
        columns = slice(sums.shape[3])
        finish(sums[batch, :, row].load().sum(0), result, (batch, row, columns), function)


@tl.kernel
def pack_panels(matrices: tl.Ref, packed: tl.Ref, step_depth: tl.Tile) -> None:
    form = tl.panel_format(matrices.dtype)
    batches, depth, width = matrices.shape
    for batch, columns, rows in tl.parallel(batches, tl.Blocks(width, form.width), tl.Blocks(depth, step_depth)):
        tl.Panels(packed[batch], width, form)[rows, columns].store(matrices[batch, rows, columns].load())


def product(tape: TapeBuilder, left: View, right: View, result: Result) -> None:
    """Finish `result` [batch, rows, columns] from left [batch, rows, depth] @ right [batch, depth, columns]."""
    batches, rows, columns = result.out.shape
    if not result.out.numel:
        return
    if left.shape[2] == 1 and columns > NARROW and right.dtype.is_floating_point:
        tile = fill_tile([1, 1, 1], result.out.shape, STEP_ELEMENTS)
        factors = (view.expand(result.out.shape) for view in (left, right))
        outer_products.launch(tape, *factors, result.arguments(), tile, function=result.function)
        return
    turns = columns <= NARROW and rows > columns and not right.slot.is_weight
    if turns:
        left, right, rows, columns = _transposed(right), _transposed(left), columns, rows
        result = result.map(_transposed)
    depth, form = left.shape[2], tl.panel_format(right.dtype)
    keeps_packed = right.slot.is_weight and depth > 0
    is_float = right.dtype.is_floating_point
    is_thin = rows <= NARROW or (rows < FEW_ROWS and columns < THIN_COLUMNS)
    if is_float and is_thin and right.strides[1] == 1 and depth >= 64 and not keeps_packed:
        task_columns = even_block(columns, max(FEWEST_LINES, min(256, TASK_LINE_ELEMENTS // depth)))
        constants = {"together": even_block(rows, NARROW), "function": result.function}
        inner_products.launch(tape, left, right, result.arguments(), task_columns, **constants)
        return

    left_type, step_depth = form.left, depth_block(depth, form)
    if is_float and max(rows, columns) < FEW_ROWS and depth >= 2 * TASK_DEPTH and not keeps_packed:
        sums = tape.empty(torch.float32, (batches, tl.ceil_div(depth, TASK_DEPTH), rows, columns))
        partial_products.launch(tape, left, right, sums, step_depth)
        add_partial_products.launch(tape, sums, result.arguments(), function=result.function)
        return
    in_place = is_float and right.strides[2] == 1 and not keeps_packed
    if in_place and rows < FEW_ROWS:
        left_type = torch.float32
        step_depth = step_depth if right.numel * right.dtype.itemsize <= NEARBY_BYTES and not turns else STREAMED_ROWS
    else:
        in_place = in_place and _is_nearby(right)
    packs = not (in_place or keeps_packed)
    staging = TRANSPOSING_COST if left.strides[2] != 1 else STAGING_COST if left.dtype != left_type else 0
    blocking = choose_blocking((batches, rows, columns, depth), step_depth, form, staging, packs)
    factor = _kept_panels(tape, right) if keeps_packed else right
    # Rows that fill no whole vector are stored faster as one run.
    joins_rows = is_float and columns < THIN_COLUMNS <= rows and result.is_plain and result.out.is_contiguous()
    options = {"left_type": left_type, "packs": packs, "joins_rows": joins_rows, "function": result.function}
    matmul.launch(tape, left, factor, result.arguments(), blocking, **options)


def _transposed(view: View) -> View:
    return view.permute((0, 2, 1))


def _is_nearby(right: View) -> bool:
    return right.shape[1] * right.strides[1] * right.dtype.itemsize <= NEARBY_BYTES


def _kept_panels(tape: TapeBuilder, right: View) -> View:
    form, (batches, depth, columns) = tl.panel_format(right.dtype), right.shape
    distinct = right.as_strided((batches if right.strides[0] else 1, depth, columns), right.strides)

    def fill(packed: View) -> None:
        pack_panels.launch(tape, distinct, packed, depth_block(depth, form))

    packed = tape.derive(distinct, "panels", right.dtype, (distinct.shape[0], *form.shape(depth, columns)), fill)
    return packed.expand((batches, *packed.shape[1:]))


def choose_blocking(sizes: Sequence[int], step_depth: int, form: tl.PanelFormat, staging: int, packs: bool) -> Blocking:
    """`staging` is the cost of copying an element of the left operand, or 0 if it is read in place."""
    batches, rows, columns, depth = sizes
    tallest = min(max(LEFT_BYTES // max(depth * form.left.itemsize, 1), 32 * form.rows), MOST_ROWS)
    costs = staging or 1, PACKING_COST if packs else STREAMING_COST
    task_rows, task_columns = share_out(batches, (rows, columns), (form.rows, form.width), tallest, costs)
    fitting = STEP_ELEMENTS // max(step_depth, min(task_rows, rows)) // form.width * form.width
    step_columns = even_block(task_columns, max(fitting, form.width), form.width)
    return Blocking(task_rows, task_columns if staging else step_columns, step_columns, step_depth)


def share_out(
    batches: int, sizes: Sequence[int], multiples: Sequence[int], tallest: int, costs: Sequence[float]
) -> tuple[int, int]:
    """The rows and columns of a task with which the threads finish soonest.

    `costs` is what a task pays for each of its rows and for each of its columns, where one result costs 1.
    """
    (rows, columns), threads = sizes, torch.get_num_threads()
    fewest = tl.ceil_div(rows, tallest)
    choices = []
    for row_blocks in {round_up(fewest, threads), *(fewest << power for power in range(threads.bit_length()))}:
        height = round_up(tl.ceil_div(rows, row_blocks), multiples[0])
        strips = batches * tl.ceil_div(rows, height)
        for column_blocks in {1, threads // math.gcd(strips, threads), tl.ceil_div(threads, strips)}:
            width = round_up(tl.ceil_div(columns, column_blocks), multiples[1])
            turns = tl.ceil_div(strips * tl.ceil_div(columns, width), threads)
            tall, wide = min(height, rows), min(width, columns)
            choices.append((turns * (tall * wide + tall * costs[0] + wide * costs[1]), height, width))
    return min(choices)[1:]

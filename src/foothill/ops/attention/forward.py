"""Flash attention: a running softmax over blocks of keys, so that the score matrix never exists."""

import contextlib
import math
from typing import NamedTuple

import torch

from foothill.kernel import language as tl
from foothill.ops.attention.problem import Band, Problem, or_zero, overlap
from foothill.ops.attention.softmax import Softmaxes
from foothill.ops.matmul.blocks import even_block, parts
from foothill.runtime.tape import TapeBuilder, View

FEW_ROWS = 12  # up to here, a vector of queries would be too empty
FEW_ROWS_BESIDE_MANY_KEYS = 32  # up to here, copying the keys and values would not pay
ROW_BLOCK = 64
KEY_BLOCK = 528
FEW_ROWS_KEY_BLOCKS = (64, 256)  # for up to 4 rows, which wait for memory, and for more
TASK_ELEMENTS = 65536  # of the queries of one task; they and their sums stay in the second cache
TASKS_PER_THREAD = 3


class Outputs(NamedTuple):
    out: View
    largest: View | None  # [batch, heads, rows] in float32: the largest score of each row, or -inf
    lse: View  # the same: log(sum(exp(scores))), or 0 in a row that sees no key


@tl.kernel
def attention(
    inputs: tuple[tl.Ref, tl.Ref, tl.Ref, tl.Ref | None],
    outputs: tuple[tl.Ref, tl.Ref | None, tl.Ref],
    scale: tl.Tile,
    edges: tuple[tl.Tile, tl.Tile] | None,
    blocks: tuple[tl.Tile, tl.Tile, tl.Tile],
    chosen: tl.Ref | None,
    *,
    few_rows: bool,
    scales_first: bool,
) -> None:
    """Lanes run along the queries, so that a row's maximum and sum need no shuffle. With few rows, along the keys.

    A task brings each block of keys and values into its cache once, and then meets it with all its blocks of rows.
    """
    query, key, value, bias = inputs
    out, largest_out, lse = outputs
    task_rows, row_block, key_block = blocks
    band = edges and Band(*edges)
    key_axis = int(few_rows)
    order = (0, 1) if few_rows else (1, 0)  # turns [rows, anything] into the kernel's orientation, and back
    late_scale = 1.0 if scales_first else scale
    (batches, key_heads, group, row_count, size), key_count = query.shape, key.shape[2]

    def adjust(scores: tl.Ref, at: tuple[tl.Tile, ...], rows: tl.Span, keys: tl.Span) -> None:
        if scales_first:
            scores.store(scores.load() * scale + (bias[(*at, rows, keys)].permute(*order).load() if bias else 0.0))
        if band:
            band.hide_outside(scores, rows, keys, key_axis)

    pieces = tl.ceil_div(row_count, task_rows)
    for batch, head, member, piece in tl.parallel(batches, key_heads, group, pieces):
        at = (batch, head, member)
        # In a causal call the last rows take longest, and no thread should be left with them at the end.
        owned = tl.Blocks(row_count, task_rows).span(pieces - 1 - piece)
        sums = Softmaxes.cleared(owned, row_block, value.shape[3], key_axis, late_scale * math.log2(math.e))
        if few_rows:
            queries = query[(*at, owned)].load()
        else:
            panels = tl.Panels.local(query.dtype, size, owned.length)
            panels.store(query[(*at, owned)].permute(1, 0).load())

        seen = band.keys_seen(owned, key_count) if band else tl.Span(0, key_count)
        lead = seen.start % key_block  # blocks start at the same keys in every task, so the tasks change no bits
        for block in parts(tl.Span(seen.start - lead, seen.length + lead), key_block):
            square = (*at, owned.start // key_block, block.start // key_block)
            with tl.when(chosen[square].load()) if chosen else contextlib.nullcontext():
                some_keys, some_values = key[batch, head, block], value[batch, head, block]
                if not few_rows:
                    some_keys, some_values = _staged(some_keys, some_values)
                for rows, softmax in sums:
                    keys = overlap(block, band.keys_seen(rows, key_count)) if band else block
                    within = tl.Span(keys.start - block.start, keys.length)
                    with tl.when(keys.length > 0):
                        if few_rows:
                            scores = tl.local(torch.float32, (rows.length, key_block))[:, : keys.length]
                            turned = some_keys[within].permute(1, 0).load()
                            scores.store(tl.dot(queries, turned, None, some_values[within]))
                            adjust(scores, at, rows, keys)
                            following = key[batch, head, tl.Span(block.start + key_block, key_block)]
                            softmax.take_rows(scores, some_values[within], following)
                        else:
                            scores = tl.local(torch.float32, (key_block + 1, rows.length))[: keys.length]
                            columns = panels[tl.Span(0, size), tl.Span(rows.start - owned.start, rows.length)]
                            scores.store(tl.dot(some_keys[within].load(), columns))
                            adjust(scores, at, rows, keys)
                            softmax.take_columns(scores, some_values[:, within])

        for rows, (largest, total, blend, _) in sums:
            divisor = tl.where(total.load() == 0, 1.0, total.load())
            target = out[(*at, rows)][:, : value.shape[3]].permute(*order)
            target.store(blend.load() * (1.0 / divisor).unsqueeze(key_axis))
            lse[(*at, rows)].store(or_zero(largest.load()) * late_scale + tl.log(divisor))
            if largest_out:
                largest_out[(*at, rows)].store(largest.load() * late_scale)


def _staged(keys: tl.Ref, values: tl.Ref) -> tuple[tl.Ref, tl.Ref]:
    """Copies that a dot reads in place as its left operand: [keys, size] and [size, keys]."""
    form = tl.panel_format(keys.dtype)
    key_copy = tl.local(form.left, keys.shape)
    key_copy.store(keys.load())
    if form.group == 1:
        value_copy = tl.local(form.left, values.shape).permute(1, 0)
        value_copy.permute(1, 0).store(values.load())
    else:
        value_copy = tl.variable(values.permute(1, 0).load())
    return key_copy, value_copy


class Sparsity(NamedTuple):
    """Which squares of the score matrix to compute. It goes with a band that has no limit `before`."""

    chosen: View  # [batch, heads, blocks of rows, blocks of keys] in bool
    side: int  # a multiple of ROW_BLOCK


def attend(tape: TapeBuilder, problem: Problem, outputs: Outputs, sparsity: Sparsity | None = None) -> None:
    def per_row(view: View | None) -> View | None:
        return view and problem.grouped(view, may_turn=not sparsity)

    query, keys = per_row(problem.query), problem.key.shape[2]
    assert query is not None
    rows = query.shape[3]
    few_rows = rows <= (FEW_ROWS_BESIDE_MANY_KEYS if keys >= FEW_ROWS_KEY_BLOCKS[1] else FEW_ROWS)
    key_block = min(keys, FEW_ROWS_KEY_BLOCKS[rows > 4]) if few_rows else even_block(keys, KEY_BLOCK, 12)
    task_rows = _task_rows(query, 1 if few_rows else ROW_BLOCK)
    if few_rows and problem.edges:
        task_rows = rows  # the keys that a task sees set the order of its sums
    if sparsity:
        task_rows, key_block = min(rows, sparsity.side), sparsity.side
    attention.launch(
        tape,
        (query, problem.key, problem.value, per_row(problem.bias)),
        tuple(map(per_row, outputs)),
        float(problem.scale),
        problem.edges,
        (task_rows, min(ROW_BLOCK, task_rows), key_block),
        per_row(sparsity.chosen) if sparsity else None,
        few_rows=few_rows,
        scales_first=problem.scales_first,
    )


def _task_rows(query: View, multiple: int) -> int:
    *outer, rows, size = query.shape
    threads = torch.get_num_threads()
    wanted = threads * (TASKS_PER_THREAD if multiple > 1 and threads > 1 else 1)
    pieces = max(tl.ceil_div(wanted, math.prod(outer)), tl.ceil_div(rows * size, TASK_ELEMENTS))
    return min(rows, even_block(rows, tl.ceil_div(rows, pieces), multiple))

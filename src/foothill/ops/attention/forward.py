"""Flash attention: a running softmax over blocks of keys, so that the score matrix never exists."""

import contextlib
import math
from typing import NamedTuple

import torch

from foothill.kernel import language as tl
from foothill.ops.attention.problem import UNLIMITED, Band, Problem, or_zero
from foothill.ops.copy import contiguous
from foothill.ops.matmul.blocks import even_block
from foothill.runtime.tape import TapeBuilder, View

FEW_ROWS = 4  # up to here, a vector of queries would be mostly empty
ROW_BLOCK = 64
KEY_BLOCK = 264


class Outputs(NamedTuple):
    out: View
    largest: View | None  # [batch, heads, rows] in float32: the largest score of each row, or -inf
    lse: View  # the same: log(sum(exp(scores))), or 0 in a row that sees no key


@tl.kernel
def attention(
    inputs: tuple[tl.Ref, tl.Ref, tl.Ref, tl.Ref | None],
    outputs: tuple[tl.Ref, tl.Ref | None, tl.Ref],
    scale: tl.Tile,
    band: tuple[tl.Tile, tl.Tile] | None,
    blocks: tuple[tl.Tile, tl.Tile],
    chosen: tl.Ref | None,
    *,
    few_rows: bool,
    scales_first: bool,
) -> None:
    """Lanes run along the queries, so that a row's maximum and sum need no shuffle. With few rows, along the keys."""
    query, key, value, bias = inputs
    out, largest_out, lse = outputs
    out = out.as_strided((*query.shape[:4], value.shape[3]), out.strides)
    in_pairs = value.dtype == torch.bfloat16 and tl.panel_format(value.dtype).group > 1
    key_axis = int(few_rows)
    order = (0, 1) if few_rows else (1, 0)  # turns [rows, anything] into the kernel's orientation, and back
    batches, key_heads, group, row_count, _ = query.shape
    for batch, head, member, rows in tl.parallel(batches, key_heads, group, tl.Blocks(row_count, blocks[0])):
        at = (batch, head, member, rows)
        queries = query[at].permute(*order).load()
        largest = tl.variable(tl.full([rows.length], -torch.inf, torch.float32))
        total = tl.variable(tl.full([rows.length], 0.0, torch.float32))
        blend = tl.variable(tl.full(out[at].permute(*order).shape, 0.0, torch.float32))
        seen = Band(*band).keys_seen(rows, key.shape[2]) if band else tl.Span(0, key.shape[2])
        # Unscaled scores have the same maximum, so one pass over them is saved.
        late_scale = 1.0 if scales_first else scale
        rate = late_scale * math.log2(math.e)
        for block in tl.loop(tl.Blocks(seen.length, blocks[1])):
            pair = (batch, head, member, rows.start // blocks[1], block.start // blocks[1]) if chosen else ()
            with tl.when(chosen[pair].load()) if chosen else contextlib.nullcontext():
                keys = tl.Span(seen.start + block.start, block.length)
                key_tile, values = key[batch, head, keys].load(), value[batch, head, keys]
                scores = tl.variable(
                    (queries.unsqueeze(1) * key_tile).sum(2) if few_rows else tl.dot(key_tile, queries)
                )
                if scales_first:
                    scores.store(scores.load() * scale + (bias[(*at, keys)].permute(*order).load() if bias else 0.0))
                if band:
                    Band(*band).hide_outside(scores, rows, keys, key_axis)

                grown = tl.variable(tl.maximum(largest.load(), scores.load().max(key_axis)))
                shift = tl.variable(or_zero(grown.load())).load()
                decay = tl.variable(tl.exp2((largest.load() - shift) * rate)).load()
                largest.store(grown.load())
                scores.store(tl.exp2((scores.load() - shift.unsqueeze(key_axis)) * rate))
                total.store(tl.fma(total.load(), decay, scores.load().sum(key_axis)))
                blend.store(blend.load() * decay.unsqueeze(key_axis))
                if few_rows:
                    blend.store(blend.load() + (scores.load().unsqueeze(2) * values.load()).sum(1))
                elif in_pairs:
                    weights = tl.Panels.local(value.dtype, scores.shape[0], scores.shape[1])
                    weights.store(scores.load())
                    blend.store(tl.dot(values.permute(1, 0).load(), weights, blend.load()))
                else:
                    blend.store(tl.dot(values.permute(1, 0).load(), scores.load(), blend.load()))

        divisor = tl.where(total.load() == 0, 1.0, total.load())
        out[at].permute(*order).store(blend.load() * (1.0 / divisor).unsqueeze(key_axis))
        lse[at].store(or_zero(largest.load()) * late_scale + tl.log(divisor))
        if largest_out:
            largest_out[at].store(largest.load() * late_scale)


class Sparsity(NamedTuple):
    """Which squares of the score matrix to compute. It goes with a band that has no limit `before`."""

    chosen: View  # [batch, heads, blocks of rows, blocks of keys] in bool
    side: int  # a multiple of ROW_BLOCK


def attend(tape: TapeBuilder, problem: Problem, outputs: Outputs, sparsity: Sparsity | None = None) -> None:
    rows, keys = problem.query.shape[2], problem.key.shape[2]
    key, value = problem.key, problem.value
    band = None if problem.before >= rows - 1 and problem.after >= keys - 1 else (problem.before, problem.after)

    def per_row(view: View | None) -> View | None:
        if view is None:
            return None
        view = problem.grouped(view)
        # When decoding, the heads of a group are the rows of one tile, so their keys are read once.
        return view.permute([0, 1, 3, 2, *range(4, view.ndim)]) if rows == 1 and not (band or sparsity) else view

    query = per_row(problem.query)
    assert query is not None
    if query.shape[2] * query.shape[3] > 2 * ROW_BLOCK:
        key, value = _ready_for_dot(tape, key, value)
    blocks = (min(ROW_BLOCK, query.shape[3]), sparsity.side if sparsity else even_block(keys, KEY_BLOCK, 12))
    attention.launch(
        tape,
        (query, key, value, per_row(problem.bias)),
        tuple(map(per_row, outputs)),
        float(problem.scale),
        band and tuple(min(edge, UNLIMITED) for edge in band),
        blocks,
        per_row(sparsity.chosen) if sparsity else None,
        few_rows=query.shape[3] <= FEW_ROWS,
        scales_first=problem.bias is not None or not 1e-20 < problem.scale < 1e20,
    )


def _ready_for_dot(tape: TapeBuilder, key: View, value: View) -> tuple[View, View]:
    """In the form that a dot reads in place, since each block of rows would otherwise prepare them again."""
    form = tl.panel_format(key.dtype)
    if form.group == 1:
        return contiguous(tape, key, form.left), contiguous(tape, value, form.left)
    turn = (0, 1, 3, 2)
    return contiguous(tape, key), contiguous(tape, value.permute(turn)).permute(turn)

"""The gradients of flash attention, with each block of probabilities computed again from the saved lse."""

import math

import torch

from foothill.kernel import language as tl
from foothill.ops.attention.problem import UNLIMITED, Band, Problem
from foothill.ops.matmul.blocks import even_block, parts
from foothill.runtime.tape import TapeBuilder, View

ROW_BLOCK = 192
KEY_BLOCK = 256
FEWEST_TASKS = 4  # not a number of threads, since it changes the order of the query's sums


@tl.kernel
def attention_gradients(
    inputs: tuple[tl.Ref, tl.Ref, tl.Ref, tl.Ref | None],
    saved: tuple[tl.Ref, tl.Ref, tl.Ref],
    gradients: tuple[tl.Ref, tl.Ref, tl.Ref],
    scale: tl.Tile,
    edges: tuple[tl.Tile, tl.Tile],
    blocks: tuple[tl.Tile, tl.Tile],
    *,
    scales_first: bool,
) -> None:
    """A task owns every n-th block of a key head, and one of n shares of its query heads' gradient."""
    query, key, value, bias = inputs
    out, lse, upstream = saved
    query_shares, key_gradient, value_gradient = gradients
    (row_block, key_block), band = blocks, Band(*edges)
    batches, key_heads, shares, group, row_count, _ = query_shares.shape
    in_pairs = tl.panel_format(query.dtype).group > 1
    operand_type = query.dtype if in_pairs else torch.float32
    key_type = key.dtype if tl.panel_format(key.dtype).left == operand_type else operand_type  # Triton mixes no types
    # Pairs need a left operand with dense rows. Turning the queries for that is less work than turning the weights.
    order = (1, 0) if in_pairs else (0, 1)

    def add_product(total: tl.Ref, weights: tl.Tile, factor: tl.Tile) -> None:
        """total += weightsᵀ @ factor"""
        if in_pairs:
            panels = tl.Panels.local(operand_type, weights.shape[0], weights.shape[1])
            panels.store(weights)
            total.store(tl.dot(factor.permute(1, 0), panels, total.load()))
        else:
            total.store(tl.dot(weights.permute(1, 0), factor, total.load()))

    for batch, head, share in tl.parallel(batches, key_heads, shares):
        expected = tl.variable((out[batch, head].load() * upstream[batch, head].load()).sum(2))
        query_sum = tl.variable(tl.full(query[batch, head].shape, 0.0, torch.float32))
        for turn in tl.loop(tl.ceil_div(tl.ceil_div(key.shape[2], key_block) - share, shares)):
            keys = tl.Blocks(key.shape[2], key_block).span(turn * shares + share)
            at_keys = (batch, head, keys)
            key_panels = tl.Panels.local(key_type, key[at_keys].shape[0], key.shape[3])
            key_panels.store(key[at_keys].load())
            keys_turned, values_turned = (ref[at_keys].permute(1, 0).load() for ref in (key, value))
            key_sum, value_sum = (
                tl.variable(tl.full(ref[at_keys].permute(*order).shape, 0.0, torch.float32)) for ref in (key, value)
            )
            for member in tl.loop(group):
                for rows in parts(band.rows_seeing(keys, row_count), row_block):
                    at = (batch, head, member, rows)
                    queries, incoming = (tl.variable(ref[at].load().to(operand_type)) for ref in (query, upstream))
                    weights = tl.variable(tl.dot(queries.load(), keys_turned))
                    if scales_first:
                        weights.store(weights.load() * scale + (bias[(*at, keys)].load() if bias else 0.0))
                    band.hide_outside(weights, rows, keys, key_axis=1)
                    surplus = tl.dot(incoming.load(), values_turned) - expected[member, rows].load().unsqueeze(1)
                    scores = weights.load() if scales_first else weights.load() * scale
                    weights.store(tl.exp2((scores - lse[at].load().unsqueeze(1)) * math.log2(math.e)))
                    slopes = tl.variable((weights.load() * surplus).to(operand_type)).load()
                    add_product(value_sum, weights.load(), incoming.load())
                    add_product(key_sum, slopes, queries.load())
                    query_sum[member, rows].store(tl.dot(slopes, key_panels, query_sum[member, rows].load()))
            key_gradient[at_keys].permute(*order).store(key_sum.load() * scale)
            value_gradient[at_keys].permute(*order).store(value_sum.load())
        query_shares[batch, head, share].store(query_sum.load() * scale)


@tl.kernel
def add_shares(shares: tl.Ref, total: tl.Ref) -> None:
    batches, key_heads, group, row_count, _ = total.shape
    for batch, head, member, rows in tl.parallel(batches, key_heads, group, tl.Blocks(row_count, ROW_BLOCK)):
        total[batch, head, member, rows].store(shares[batch, head, :, member, rows].load().sum(0))


def differentiate(
    tape: TapeBuilder, problem: Problem, out: View, lse: View, upstream: View, gradients: tuple[View, View, View]
) -> None:
    keys, grouped = problem.key.shape[2], problem.grouped
    query_gradient = grouped(gradients[0])
    batches, key_heads, *rest = query_gradient.shape
    key_block = even_block(keys, KEY_BLOCK, 64)
    count = min(tl.ceil_div(FEWEST_TASKS, batches * key_heads), tl.ceil_div(keys, key_block))
    if count > 1:
        shares = tape.empty(torch.float32, (batches, key_heads, count, *rest))
    else:
        strides = query_gradient.strides
        shares = query_gradient.as_strided((batches, key_heads, 1, *rest), (*strides[:2], 0, *strides[2:]))
    attention_gradients.launch(
        tape,
        (grouped(problem.query), problem.key, problem.value, problem.bias and grouped(problem.bias)),
        (grouped(out), grouped(lse), grouped(upstream)),
        (shares, *gradients[1:]),
        float(problem.scale),
        problem.edges or (UNLIMITED, UNLIMITED),
        (even_block(query_gradient.shape[3], ROW_BLOCK, 2), min(keys, key_block)),
        scales_first=problem.scales_first,
    )
    if count > 1:
        add_shares.launch(tape, shares, query_gradient)

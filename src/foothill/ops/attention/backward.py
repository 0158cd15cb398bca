"""The gradients of flash attention, with each block of probabilities computed again from the saved lse."""

import torch

from foothill.kernel import language as tl
from foothill.ops.attention.problem import UNLIMITED, Band, Problem
from foothill.ops.matmul.blocks import even_block
from foothill.runtime.tape import TapeBuilder, View

ROW_BLOCK = 96
KEY_BLOCK = 128


@tl.kernel
def attention_gradients(
    inputs: tuple[tl.Ref, tl.Ref, tl.Ref, tl.Ref | None],
    saved: tuple[tl.Ref, tl.Ref, tl.Ref],
    gradients: tuple[tl.Ref, tl.Ref, tl.Ref],
    scale: tl.Tile,
    band: tuple[tl.Tile, tl.Tile],
    blocks: tuple[tl.Tile, tl.Tile],
) -> None:
    """One task owns a key head and its query heads, so no two tasks add to one element."""
    query, key, value, bias = inputs
    out, lse, upstream = saved
    query_gradient, key_gradient, value_gradient = gradients
    batches, key_heads, group, row_count, _ = query.shape
    operand_type = torch.bfloat16 if query.dtype == torch.bfloat16 else torch.float32
    for batch, head in tl.parallel(batches, key_heads):
        expected = tl.variable((out[batch, head].load() * upstream[batch, head].load()).sum(2))
        query_sum = tl.variable(tl.full(query[batch, head].shape, 0.0, torch.float32))
        for keys in tl.loop(tl.Blocks(key.shape[2], blocks[1])):
            at_keys = (batch, head, keys)
            key_tile = key[at_keys].load()
            keys_turned, values_turned = (ref[at_keys].permute(1, 0).load() for ref in (key, value))
            key_sum, value_sum = (tl.variable(tl.full(ref[at_keys].shape, 0.0, torch.float32)) for ref in (key, value))
            seeing = Band(*band).rows_seeing(keys, row_count)
            for member, block in tl.loop(group, tl.Blocks(seeing.length, blocks[0])):
                rows = tl.Span(seeing.start + block.start, block.length)
                at = (batch, head, member, rows)
                queries, incoming = query[at].load(), upstream[at].load()
                weights = tl.variable(tl.dot(queries, keys_turned))
                weights.store(weights.load() * scale + (bias[(*at, keys)].load() if bias else 0.0))
                Band(*band).hide_outside(weights, rows, keys, key_axis=1)
                weights.store(tl.exp(weights.load() - lse[at].load().unsqueeze(1)))
                surplus = tl.dot(incoming, values_turned) - expected[member, rows].load().unsqueeze(1)
                slopes = tl.variable((weights.load() * surplus).to(operand_type)).load()
                value_sum.store(tl.dot(weights.load().to(operand_type).permute(1, 0), incoming, value_sum.load()))
                key_sum.store(tl.dot(slopes.permute(1, 0), queries, key_sum.load()))
                query_sum[member, rows].store(tl.dot(slopes, key_tile, query_sum[member, rows].load()))
            key_gradient[at_keys].store(key_sum.load() * scale)
            value_gradient[at_keys].store(value_sum.load())
        query_gradient[batch, head].store(query_sum.load() * scale)


def differentiate(
    tape: TapeBuilder, problem: Problem, out: View, lse: View, upstream: View, gradients: tuple[View, View, View]
) -> None:
    grouped = problem.grouped
    attention_gradients.launch(
        tape,
        (grouped(problem.query), problem.key, problem.value, problem.bias and grouped(problem.bias)),
        (grouped(out), grouped(lse), grouped(upstream)),
        (grouped(gradients[0]), *gradients[1:]),
        float(problem.scale),
        (min(problem.before, UNLIMITED), min(problem.after, UNLIMITED)),
        (even_block(problem.query.shape[2], ROW_BLOCK, 2), min(problem.key.shape[2], KEY_BLOCK)),
    )

"""The gated delta rule, a linear attention: S ← αS + β(v − αSk)kᵀ, and out = Sq."""

from __future__ import annotations

import torch
from torch import Tensor

from foothill.fused.checks import check_tensor, given, limit, require
from foothill.fused.define import fused_op, host_values

_CHUNK = 64


def _chunk(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Several steps at once. All are float32 [heads, tokens, size], but for the [heads, Dv, Dk] state."""
    total = g.cumsum(1)
    earlier = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=q.device).tril()
    decay = (total - total.mT).masked_fill(~earlier, -torch.inf).exp()
    # What each step adds to the state depends on what the steps before it added: a triangular system.
    surprise = beta * (v - total.exp() * (k @ state.mT))
    added = torch.linalg.solve_triangular(beta * decay * (k @ k.mT), surprise, upper=False, unitriangular=True)
    out = total.exp() * (q @ state.mT) + (decay * (q @ k.mT)) @ added
    return out, total[:, -1:].exp() * state + (added * decay[:, -1:].mT).mT @ k


@fused_op(depends="values")
def npu_chunk_gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, *, beta: Tensor | None = None, initial_state: Tensor | None = None,
    actual_seq_lengths: Tensor | None = None, scale: float | None = None, g: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The outputs of packed sequences, and each one's last state. α is exp(g)."""
    check_tensor("query", query, [torch.bfloat16], [3])
    check_tensor("key", key, [query.dtype], shape=query.shape)
    check_tensor("value", value, [query.dtype], shape=[len(query), None, None])
    tokens, heads, size = value.shape
    require(query.shape[1] > 0 and heads % query.shape[1] == 0, "value's heads must be a multiple of key's")
    limit(max(size, query.shape[2]) <= 128, "the head sizes of key and value must be at most 128")
    beta, states = given("beta", beta), given("initial_state", initial_state)
    check_tensor("beta", beta, [query.dtype], shape=[tokens, heads])
    check_tensor("g", g, [torch.float32], shape=[tokens, heads])
    check_tensor("initial_state", states, (query.dtype, torch.float32), shape=[None, heads, size, query.shape[2]])
    check_tensor(
        "actual_seq_lengths", given("actual_seq_lengths", actual_seq_lengths), [torch.int32], shape=[len(states)]
    )
    lengths = host_values(given("actual_seq_lengths", actual_seq_lengths))
    require(min(lengths, default=0) >= 0 and sum(lengths) <= tokens, f"actual_seq_lengths must fit {tokens} tokens")

    q, k = (x.float().repeat_interleave(heads // query.shape[1], 1) for x in (query, key))
    gates = torch.zeros_like(beta) if g is None else g
    inputs = [
        x.float().transpose(0, 1)
        for x in (q * (1.0 if scale is None else scale), k, value, beta[..., None], gates[..., None])
    ]
    out, final = torch.zeros_like(value), torch.empty_like(states)
    end = 0
    for sequence, length in enumerate(lengths):
        state = states[sequence].float()
        for start in range(end, end := end + length, _CHUNK):
            rows = slice(start, min(start + _CHUNK, end))
            q, k, v, strength, gate = (x[:, rows] for x in inputs)
            part, state = _chunk(q, k, v, strength, gate, state)
            out[rows] = part.transpose(0, 1)
        final[sequence] = state
    return out, final

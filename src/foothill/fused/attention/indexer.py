"""The lightning indexer, which chooses the keys of sparse attention."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from foothill.fused.attention.layouts import read_pages, spans, to_bnsd
from foothill.fused.attention.masks import Mask
from foothill.fused.checks import HALVES, check_choice, check_tensor, given, require
from foothill.fused.define import fused_op, has_values, host_values

_NO_LIMIT = 2**63 - 1


def _sequences(name: str, lengths: Tensor | None, x: Tensor, packed: bool) -> list[tuple[int, slice]]:
    """Each sequence's batch and rows in a BNSD tensor."""
    check_tensor(name, lengths, [torch.int32], shape=[None if packed else len(x)])
    if packed:
        return [(0, rows) for rows in spans(name, host_values(given(name, lengths)), x.shape[2])]
    counts = [x.shape[2]] * len(x) if lengths is None else host_values(lengths)
    require(
        all(0 <= count <= x.shape[2] for count in counts), f"{name} must be from 0 to {x.shape[2]}, but is {counts}"
    )
    return [(batch, slice(0, count)) for batch, count in enumerate(counts)]


@fused_op(differentiable=True, depends="values")
def npu_lightning_indexer(
    query: Tensor, key: Tensor, weights: Tensor, *, actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None, block_table: Tensor | None = None, layout_query: str = "BSND",
    layout_key: str = "BSND", sparse_count: int = 2048, sparse_mode: int = 3, pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT, return_value: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """For each query, the keys with the largest weighted sums over heads of relu(q·k), and those sums. -1 is no key."""
    check_choice("layout_query", layout_query, ("BSND", "TND"))
    check_choice("layout_key", layout_key, (layout_query, "PA_BSND"))
    check_choice("sparse_mode", sparse_mode, (0, 3))
    require(pre_tokens == next_tokens == _NO_LIMIT, "pre_tokens and next_tokens must keep their defaults")
    require(0 < sparse_count <= 8192, f"sparse_count must be from 1 to 8192, but is {sparse_count}")
    check_tensor("query", query, HALVES, shape=[*[None] * (len(layout_query) - 1), 128])
    check_tensor("key", key, [query.dtype], shape=[*[None] * (len(layout_key.removeprefix("PA_")) - 2), 1, 128])
    check_tensor("weights", weights, (query.dtype, torch.float32), shape=query.shape[:-1])
    queries, factors = (to_bnsd("query", x, layout_query, 1) for x in (query, weights.unsqueeze(-1)))
    indices = query.new_full((len(queries), queries.shape[2], 1, sparse_count), -1, dtype=torch.int32)
    values = torch.full_like(indices, 0, dtype=query.dtype) - torch.inf

    if has_values(query):
        rows = _sequences("actual_seq_lengths_query", actual_seq_lengths_query, queries, layout_query == "TND")
        keys = _keys(key, layout_key, actual_seq_lengths_key, block_table)
        require(len(keys) == len(rows), f"query has {len(rows)} sequences, but key has {len(keys)}")
        for (batch, span), own in zip(rows, keys, strict=True):
            scores = (F.relu(queries[batch, :, span].float() @ own.float().T) * factors[batch, :, span].float()).sum(0)
            count, length = scores.shape
            hidden = Mask(after=length - count).dense(count, length, query.device) if sparse_mode else None
            top, places = (scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).sort(
                descending=True, stable=True
            )
            kept = min(sparse_count, length)
            indices[batch, span, 0, :kept] = places.masked_fill(top == -torch.inf, -1)[:, :kept]
            values[batch, span, 0, :kept] = top[:, :kept]
    shape = (*query.shape[:-2], 1, sparse_count)
    return indices.view(shape), values.view(shape) if return_value else query.new_empty(0)


def _keys(key: Tensor, layout: str, lengths: Tensor | None, block_table: Tensor | None) -> list[Tensor]:
    name = "actual_seq_lengths_key"
    if layout != "PA_BSND":
        keys = to_bnsd("key", key, layout, 1)
        return [keys[batch, 0, span] for batch, span in _sequences(name, lengths, keys, layout == "TND")]
    table = given("block_table", block_table)
    check_tensor("block_table", table, [torch.int32], [2])
    check_tensor(name, given(name, lengths), [torch.int32], shape=[len(table)])
    pairs = zip(table, host_values(given(name, lengths)), strict=True)
    return [read_pages(key.transpose(1, 2), blocks, length)[0, 0] for blocks, length in pairs]

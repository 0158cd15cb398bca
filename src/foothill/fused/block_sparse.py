"""Attention in which each block of queries reads only the blocks of keys chosen for it."""

from __future__ import annotations

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from foothill.fused.attention.core import Attention, attend
from foothill.fused.attention.masks import Mask
from foothill.fused.checks import FLOATS, INDICES, check_broadcast, check_tensor, require
from foothill.fused.define import fused_op, host_values

# The keys gathered for one call of the attention kernel, which with their values should stay in the cache.
_GATHERED_ELEMENTS = 1 << 20


def in_blocks(x: Tensor, size: int, dim: int) -> Tensor:
    """Split dimension `dim`, which is negative, into blocks of `size`. The last block is padded with zeros."""
    if padding := -x.shape[dim] % size:
        x = F.pad(x, (0, 0) * (-dim - 1) + (0, padding))
    return x.unflatten(dim, (-1, size))


@fused_op(namespace="mindiesd", depends="values")
def attend_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    chosen: Tensor,
    block_size: int,
    scale: float,
    visible: Tensor | None = None,
    query_positions: Tensor | None = None,
    key_positions: Tensor | None = None,
) -> Tensor:
    """Attention over [B, N, S, D] tensors, where `chosen` is [B, N, query blocks, key blocks].

    Within the chosen blocks a query sees the keys that are `visible` and, if there are positions, not after it.
    A query that sees no key gives zeros.
    """
    check_tensor("query", query, FLOATS, [4])
    batch, heads, queries, depth = query.shape
    check_tensor("key", key, [query.dtype], shape=[batch, None, None, depth])
    check_tensor("value", value, [query.dtype], shape=[*key.shape[:3], None])
    key_heads, keys = key.shape[1:3]
    require(key_heads > 0 and heads % key_heads == 0, f"the {heads} query heads must be a multiple of key's")
    require(block_size > 0, f"block_size must be positive, but is {block_size}")
    rows, columns = -(-queries // block_size), -(-keys // block_size)
    check_tensor("chosen", chosen, [torch.bool], shape=[batch, heads, rows, columns])
    require((query_positions is None) == (key_positions is None), "positions are needed for queries and keys alike")
    check_tensor("query_positions", query_positions, INDICES, shape=[queries])
    check_tensor("key_positions", key_positions, INDICES, shape=[keys])
    if visible is not None:
        check_tensor("visible", visible, [torch.bool])
        check_broadcast("visible", visible, [batch, heads, queries, keys])
        visible = visible.expand(batch, heads, queries, keys)

    query_blocks, key_blocks, value_blocks = (in_blocks(x, block_size, -2).flatten(0, 2) for x in (query, key, value))
    out = query.new_zeros(batch * heads * rows, block_size, value.shape[-1])
    chosen = chosen.flatten(0, 2)
    chosen_first = chosen.to(torch.int32).argsort(dim=-1, descending=True, stable=True)
    within = torch.arange(block_size, device=query.device)

    for length, members in _rows_by_length(chosen, block_size, keys).items():
        for row in torch.tensor(members, device=query.device).split(max(2, _GATHERED_ELEMENTS // (length * depth))):
            head = (row // rows)[:, None]  # counted through the whole batch
            column = chosen_first[row, : -(-length // block_size)]
            source = (head // (heads // key_heads) * columns + column).flatten()
            k, v = (
                blocks.index_select(0, source).view(len(row), 1, -1, blocks.shape[-1])[:, :, :length]
                for blocks in (key_blocks, value_blocks)
            )
            hidden = None
            if visible is not None or query_positions is not None:
                i = ((row % rows)[:, None] * block_size + within).clamp(max=queries - 1)[:, None, :, None]
                j = (column[:, :, None] * block_size + within).flatten(1)[:, None, None, :length]
                if query_positions is not None and key_positions is not None:
                    hidden = key_positions[j] > query_positions[i]
                if visible is not None:
                    masked = ~visible[(head // heads)[..., None, None], (head % heads)[..., None, None], i, j]
                    hidden = masked if hidden is None else hidden | masked
            q = query_blocks.index_select(0, row)[:, None]
            out.index_copy_(0, row, attend(Attention(q, k, v, scale, Mask(hidden=hidden))).out[:, 0])
    return out.view(batch, heads, rows * block_size, value.shape[-1])[:, :, :queries]


def _rows_by_length(chosen: Tensor, block_size: int, keys: int) -> dict[int, list[int]]:
    """The rows of `chosen`, grouped by how many keys they read, so that a group needs no padding and no mask."""
    lengths = chosen.sum(-1) * block_size - chosen[:, -1:].sum(-1) * (-keys % block_size)
    groups = defaultdict(list)
    for row, length in enumerate(host_values(lengths)):
        if length:
            groups[length].append(row)
    return groups

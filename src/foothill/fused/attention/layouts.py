"""The card's layouts. Inside, everything is [batch, heads, sequence, head size]; packed layouts have one batch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from foothill.fused.checks import check_tensor, limit, refuse, require

PACKED = ("TND", "NTD")


@functools.cache
def memory_order(layout: str) -> list[int]:
    """The axes of BNSD, in the order that `layout` has them."""
    axes = ("B" + layout.replace("T", "S") if layout in PACKED else layout).replace("H", "ND")
    return ["BNSD".index(axis) for axis in axes]


def to_bnsd(name: str, x: Tensor, layout: str, heads: int) -> Tensor:
    """A view of `x`. `heads` splits the hidden size of BSH and SBH, and is not read for other layouts."""
    if x.ndim != len(layout):
        refuse(f"{name} must have {len(layout)} dimensions in {layout}, but has shape {list(x.shape)}")
    if layout == "BNSD":
        return x
    if "H" in layout:
        require(x.shape[-1] % heads == 0, f"{name}'s hidden size, {x.shape[-1]}, does not split into {heads} heads")
        x = x.unflatten(-1, (heads, x.shape[-1] // heads))
    if layout in PACKED:
        x = x.unsqueeze(0)
    return x.permute(*map(memory_order(layout).index, range(4)))


def from_bnsd(x: Tensor, layout: str) -> Tensor:
    if layout == "BNSD":
        return x
    x = x.permute(memory_order(layout))
    if layout in PACKED:
        return x.squeeze(0)
    return x.flatten(-2) if "H" in layout else x


def check_heads(query: Tensor, key: Tensor, value: Tensor, largest_head: int) -> None:
    """What every attention operator asks of its BNSD inputs."""
    batch, heads, _, size = query.shape
    check_tensor("key, as [B, N, S, D],", key, shape=[batch, None, None, size])
    check_tensor("value, as [B, N, S, D],", value, shape=[*key.shape[:3], None])
    require(
        key.shape[1] > 0 and heads % key.shape[1] == 0,
        f"query's {heads} heads must be a multiple of key's {key.shape[1]}",
    )
    limit(size <= largest_head, f"query's head size must be at most {largest_head}, but is {size}")


def spans(name: str, ends: Sequence[int] | None, total: int) -> list[slice]:
    """The sequences of a packed layout, from their cumulative lengths. Trailing zeros stand for unused batches."""
    require(ends, f"{name} is required in a packed layout")
    bounds = [0, *(ends or ())]
    used = max((place for place, end in enumerate(bounds) if end), default=0)
    bounds[used:] = [bounds[used]] * (len(bounds) - used)
    require(
        all(start <= end for start, end in pairwise(bounds)) and bounds[-1] <= total,
        f"{name} must be cumulative lengths that end at or below {total}, but is {list(ends or ())}",
    )
    return [slice(start, end) for start, end in pairwise(bounds)]


def part_of(x: Tensor, batch: slice, tokens: slice) -> Tensor:
    """Views cost a few microseconds each, so none is made of the whole."""
    if batch.stop is not None and batch.stop - batch.start < x.shape[0]:
        x = x[batch]
    return x if tokens.stop - tokens.start == x.shape[2] else x[:, :, tokens]


def join(parts: Sequence[Tensor], dim: int, size: int, fill: float = 0.0) -> Tensor:
    """Concatenate, and fill up to `size` along `dim`."""
    if len(parts) == 1 and parts[0].shape[dim] == size:
        return parts[0]
    missing = size - sum(part.shape[dim] for part in parts)
    if missing:
        shape = list(parts[0].shape)
        shape[dim] = missing
        parts = [*parts, parts[0].new_full(shape, fill)]
    return torch.cat(list(parts), dim)


def read_pages(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    """The first `length` tokens of the listed blocks of a [blocks, heads, block size, D] cache, with one batch."""
    count = -(-length // cache.shape[2])
    require(
        0 <= count <= blocks.shape[0],
        f"a KV length of {length} does not fit block_table's {blocks.shape[0]} blocks of {cache.shape[2]} tokens",
    )
    tokens = cache.transpose(1, 2).index_select(0, blocks[:count]).flatten(0, 1)[:length]
    return tokens.transpose(0, 1).unsqueeze(0)

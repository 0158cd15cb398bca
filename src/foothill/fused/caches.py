"""Writing and reading KV caches, and indexed updates."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from foothill.fused.checks import INDICES, check_choice, check_dim, check_tensor, require, unbuilt
from foothill.fused.define import fused_op
from foothill.fused.rows import check_range
from foothill.fused.schema import Written


def nz_tokens(cache: Tensor, block_size: int) -> Tensor:
    """A [blocks, block size, tiles, tile] view of a cache whose blocks lie in memory as [tiles, block size, tile]."""
    tile = 32 // cache.dtype.itemsize
    require(cache.shape[1:].numel() % max(block_size * tile, 1) == 0, f"an NZ cache's rows must fill tiles of {tile}")
    return cache.view(len(cache), -1, block_size, tile).transpose(1, 2)


def write_slots(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Put each row at its slot of a [blocks, block size, ...] cache. A negative slot is padding, and is skipped."""
    check_range("a slot", slots, None, cache.shape[:2].numel())
    torch.ops.foothill.write_rows(cache, slots, rows.reshape(len(slots), *cache.shape[2:]))


def _write_places(target: Tensor, indices: Sequence[Tensor], rows: Tensor) -> None:
    """target[indices] = rows, but for the rows that have a negative index."""
    slots = torch.zeros_like(indices[0], dtype=torch.int64)
    for index, size in zip(indices, target.shape, strict=False):
        check_range("an index", index, None, size)
        slots = torch.where((slots < 0) | (index < 0), -1, slots * size + index)
    torch.ops.foothill.write_rows(target, slots.flatten(), rows.flatten(0, slots.ndim - 1))


def _token_view(name: str, cache: Tensor, rows: Tensor, tiled: bool | None) -> Tensor:
    """The cache as [blocks, block size, ...]. If `tiled` is None, its shape decides."""
    check_tensor(name, cache, [rows.dtype], [4])
    if cache.shape[2:].numel() == rows.shape[1:].numel() and not tiled:
        return cache
    tile = 32 // cache.dtype.itemsize
    require(
        tiled is not False and cache.shape[3] == tile and cache.shape[1] * tile == rows.shape[1:].numel(),
        f"{name} of shape {list(cache.shape)} does not hold tokens of shape {list(rows.shape[1:])}: "
        f"cache_mode 'Norm' is [blocks, block size, N, D], and 'PA_NZ' is [blocks, N·D / {tile}, block size, {tile}]",
    )
    return cache.transpose(1, 2)


def _write_tokens(name: str, rows: Tensor, cache: Tensor, slots: Tensor, tiled: bool | None) -> None:
    check_tensor(name, rows, ranks=[3])
    check_tensor("the slots", slots, INDICES, shape=[len(rows)])
    write_slots(_token_view(f"{name}_cache", cache, rows, tiled), slots, rows)


@fused_op()
def npu_scatter_pa_kv_cache(
    key: Tensor, value: Tensor, key_cache: Written, value_cache: Written, slot_mapping: Tensor, *,
    compress_lens: Tensor | None = None, compress_seq_offsets: Tensor | None = None, seq_lens: Tensor | None = None,
    cache_mode: str | None = "PA_NZ",
) -> None:  # fmt: skip
    """Write each token's key and value to its slot of the paged caches."""
    check_choice("cache_mode", cache_mode, ("PA_NZ", "Norm", None))
    unbuilt(compress_lens=compress_lens, compress_seq_offsets=compress_seq_offsets, seq_lens=seq_lens)
    _write_tokens("key", key, key_cache, slot_mapping, cache_mode == "PA_NZ")
    _write_tokens("value", value, value_cache, slot_mapping, cache_mode == "PA_NZ")


@fused_op(namespace="atb")
def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Written, value_cache: Written, slot_indices: Tensor
) -> None:
    """`npu_scatter_pa_kv_cache`, where the caches' shapes give their layout."""
    _write_tokens("key", key, key_cache, slot_indices, None)
    _write_tokens("value", value, value_cache, slot_indices, None)


@fused_op(namespace="atb")
def _npu_reshape_and_cache_siso(key: Tensor, key_cache: Written, slot_indices: Tensor) -> None:
    """`_npu_reshape_and_cache` for keys alone."""
    _write_tokens("key", key, key_cache, slot_indices, None)


@fused_op()
def npu_gather_pa_kv_cache(
    key_cache: Tensor, value_cache: Tensor, block_tables: Tensor, seq_lens: Tensor, key: Written, value: Written, *,
    seq_offset: Tensor | None = None, is_seq_lens_cumsum: bool = False,
) -> None:  # fmt: skip
    """Read each sequence from the paged caches into key and value, end to end. A block that is not there reads as 0."""
    check_tensor("block_tables", block_tables, INDICES, [2])
    check_tensor("seq_lens", seq_lens, INDICES, shape=[len(block_tables) + is_seq_lens_cumsum])
    check_tensor("seq_offset", seq_offset, INDICES, shape=[len(block_tables)])
    require(block_tables.numel() > 0, "block_tables must not be empty")
    lengths = seq_lens.diff() if is_seq_lens_cumsum else seq_lens
    ends = lengths.cumsum(0)
    for name, cache, out in (("key", key_cache, key), ("value", value_cache, value)):
        check_tensor(name, out, ranks=(2, 3))
        pages = _token_view(f"{name}_cache", cache, out, None)
        token = torch.arange(len(out), device=out.device)
        sequence = torch.searchsorted(ends[:-1], token, right=True)
        position = token - (ends - lengths)[sequence]
        column = position // pages.shape[1] + (0 if seq_offset is None else seq_offset[sequence] // pages.shape[1])
        block = block_tables[sequence, column.clamp(0, block_tables.shape[1] - 1)]
        present = (column < block_tables.shape[1]) & (block >= 0) & (block < len(pages))
        rows = pages[torch.where(present, block, 0), position % pages.shape[1]].reshape(out.shape)
        by_row = (-1, *[1] * (out.ndim - 1))
        out.copy_(torch.where((token < ends[-1]).view(by_row), rows.masked_fill(~present.view(by_row), 0), out))


@fused_op()
def npu_scatter_nd_update_(self: Written, indices: Tensor, updates: Tensor) -> Written:
    """Write `updates` at the places that the last dimension of `indices` spells. A negative index is skipped."""
    check_tensor("indices", indices, INDICES, range(2, 9))
    depth = indices.shape[-1]
    require(0 < depth <= self.ndim, f"indices' last dimension must be from 1 to {self.ndim}, but is {depth}")
    check_tensor("updates", updates, [self.dtype], shape=[*indices.shape[:-1], *self.shape[depth:]])
    _write_places(self, indices.unbind(-1), updates)
    return self


@fused_op()
def npu_scatter_nd_update(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """`npu_scatter_nd_update_` on a copy."""
    return npu_scatter_nd_update_(self.clone(), indices, updates)


@fused_op()
def scatter_update_(self: Written, indices: Tensor, updates: Tensor, axis: int) -> Written:
    """Write each batch of `updates` at that batch's index along `axis`, as when a dense KV cache grows."""
    axis = check_dim("axis", axis, self.ndim)
    require(axis > 0, "axis must not be the batch dimension")
    check_tensor("indices", indices, INDICES, shape=[len(updates)])
    check_tensor(
        "updates", updates, [self.dtype], shape=[None if d in (0, axis) else n for d, n in enumerate(self.shape)]
    )
    batches = torch.arange(len(updates), device=self.device)[:, None]
    starts = indices[:, None]
    positions = torch.where(starts < 0, -1, starts + torch.arange(updates.shape[axis], device=self.device))
    _write_places(self.movedim(axis, 1), [batches.expand_as(positions), positions], updates.movedim(axis, 1))
    return self


@fused_op()
def scatter_update(self: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """`scatter_update_` on a copy."""
    return scatter_update_(self.clone(), indices, updates, axis)

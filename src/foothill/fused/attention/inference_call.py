"""What the inference attention operators compute. `inference` holds their signatures."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from foothill.card import faults, rules
from foothill.fused.attention import masks
from foothill.fused.attention.core import Attention, Result, attend
from foothill.fused.attention.kv import Dequant, Source
from foothill.fused.attention.layouts import PACKED, check_heads, from_bnsd, join, part_of, spans, to_bnsd
from foothill.fused.checks import HALVES, built, check_choice, check_tensor, given, limit_on_910, require
from foothill.fused.dtypes import FLOAT8S, narrow

LAYOUTS = (
    *("BSH", "BSND", "BNSD", "TND", "NTD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "NTD_TND", "TND_NTD"),
    *("BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"),
)


class Sequence(NamedTuple):
    """The batches, query rows and keys of one call of the kernel."""

    batch: slice
    rows: slice
    columns: slice


@dataclass(kw_only=True)
class Call:
    query: Tensor
    key: Tensor
    value: Tensor
    input_layout: str
    heads: int
    key_heads: int
    scale: float
    atten_mask: Tensor | None
    pse_shift: Tensor | None
    key_lengths: list[int] | None
    query_lengths: list[int] | None = None
    sparse_mode: int = 0
    before: int = masks.UNLIMITED
    after: int = masks.UNLIMITED
    block_table: Tensor | None = None
    block_size: int = 0
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    key_dequant: Dequant | None = None
    value_dequant: Dequant | None = None
    key_prefix: Tensor | None = None
    value_prefix: Tensor | None = None
    prefix_length: list[int] | None = None
    sink: Tensor | None = None
    out_scale: Tensor | None = None
    out_offset: Tensor | None = None
    prefill_only: bool = False

    def __post_init__(self) -> None:
        self.layout, self.out_layout = self.input_layout.partition("_")[0], self.input_layout.rpartition("_")[2]

    def run(self, with_lse: bool) -> tuple[Tensor, Tensor]:
        check_choice("input_layout", self.input_layout, LAYOUTS)
        query = self._query()
        key, value, rope = self._sources()
        self._check_limits(key)
        decoding = query.shape[2] == 1 and self.layout not in PACKED and rope is None and not self.prefill_only
        mode = 1 if decoding else self.sparse_mode  # one query token ignores the mode
        sequences = self._sequences(query, key, decoding)
        mask = self._mask(mode, query, decoding)
        is_long_and_paged = key.table is not None and max(self.key_lengths or [0]) > 512
        if decoding and is_long_and_paged and mask is not None and mask.shape[:3] == (1, 1, 1):
            faults.report(rules.PAGED_MASK, f"a mask of shape {list(mask.shape)} may be ignored past key 512")

        results = [self._attend(sequence, query, key, value, rope, mode, mask) for sequence in sequences]

        def whole(parts: list[Tensor], fill: float) -> Tensor:
            if self.layout in PACKED:
                return join(parts, 2, query.shape[2], fill)
            return join([join([part], 2, query.shape[2], fill) for part in parts], 0, query.shape[0])

        out = from_bnsd(self._quantised(whole([result.out for result in results], 0.0)), self.out_layout)
        if not with_lse:
            return out, out.new_empty(0, dtype=torch.float32)
        lse = whole(
            [result.lse.masked_fill(result.largest == -torch.inf, -torch.inf) for result in results], -torch.inf
        )
        return out, from_bnsd(lse.unsqueeze(-1), "TND" if self.layout in PACKED else "BNSD")

    def _query(self) -> Tensor:
        require(self.heads > 0 and self.key_heads >= 0, "the numbers of heads must be positive")
        built(self.query.dtype not in (torch.int8, *FLOAT8S), "an 8-bit query")
        check_tensor("query", self.query, HALVES)
        query = to_bnsd("query", self.query, self.layout, self.heads)
        require(query.shape[1] == self.heads, f"query has {query.shape[1]} heads, but {self.heads} were declared")
        require(query.shape[3] <= 512, f"query's head size must be at most 512, but is {query.shape[3]}")
        require((self.query_rope is None) == (self.key_rope is None), "query_rope and key_rope go together")
        check_tensor("learnable_sink", self.sink, shape=[self.heads])
        if self.query_rope is None:
            return query
        check_tensor("query_rope", self.query_rope, [query.dtype])
        rope = to_bnsd("query_rope", self.query_rope, self.layout, self.heads)
        check_tensor("query_rope, as [B, N, S, D],", rope, shape=[*query.shape[:3], None])
        return torch.cat([query, rope], -1)

    def _sources(self) -> tuple[Source, Source, Source | None]:
        check_tensor("block_table", self.block_table, [torch.int32], ranks=[2])
        for name, tensor, dequant in (("key", self.key, self.key_dequant), ("value", self.value, self.value_dequant)):
            check_tensor(name, tensor, (torch.int8, torch.int32, *FLOAT8S) if dequant else [self.query.dtype])
        check_tensor("key_rope", self.key_rope, [self.query.dtype])
        where = self.layout, self.key_heads or self.heads, self.block_table
        key = Source("key", self.key, *where, self.key_dequant)
        value = Source("value", self.value, *where, self.value_dequant)
        check_tensor("value, as [B, N, S, D],", value.data, shape=[*key.data.shape[:3], None])
        if self.block_table is not None:
            tokens = key.data.shape[2]
            require(
                self.block_size == tokens, f"block_size is {self.block_size}, but key's blocks hold {tokens} tokens"
            )
            require(self.key_prefix is None, "key_shared_prefix cannot be used with block_table")
        return key, value, None if self.key_rope is None else Source("key_rope", self.key_rope, *where)

    def _check_limits(self, key: Source) -> None:
        """Where the limits differ by mode or by release, these are the widest."""
        _, key_heads, tokens, size = key.data.shape
        limit_on_910(self.heads <= 256, f"query must have at most 256 heads, but has {self.heads}")
        if key.table is not None:
            limit_on_910(
                tokens % 16 == 0 and tokens <= 1024, f"block_size must be a multiple of 16 up to 1024, but is {tokens}"
            )
        if self.query_rope is not None:
            return
        limit_on_910(
            self.heads <= 64 * key_heads,
            f"at most 64 of query's heads may share one of key's, but they have {self.heads} and {key_heads}",
        )
        if self.layout in PACKED:
            largest, heads = (192, "a key head for each query head") if key_heads == self.heads else (256, "no rope")
            limit_on_910(
                size <= largest, f"in {self.layout} with {heads}, the head size must be at most {largest}, not {size}"
            )

    def _sequences(self, query: Tensor, key: Source, decoding: bool) -> list[Sequence]:
        batch, _, rows, _ = query.shape
        query_lengths = None if decoding else self.query_lengths
        if self.layout in PACKED:
            row_spans = spans("the query lengths", self.query_lengths, rows)
        else:
            if key.table is None:
                require(key.data.shape[0] == batch, f"key has {key.data.shape[0]} batches, but query has {batch}")
                if not (query_lengths or self.key_lengths) or batch == 0:
                    return [Sequence(slice(0, batch), slice(0, rows), slice(0, key.capacity))]
            row_spans = _per_batch("the query lengths", query_lengths, batch, rows)

        if key.packed:
            columns = spans("the KV lengths", self.key_lengths, key.capacity)
            require(len(columns) == len(row_spans), "the query and KV lengths must be equally many")
        else:
            if key.table is not None:
                require(self.key_lengths, "the KV lengths are required with block_table")
                require(key.table.shape[0] >= len(row_spans), f"block_table must have {len(row_spans)} rows")
            columns = _per_batch("the KV lengths", self.key_lengths, len(row_spans), key.capacity)
        pairs = enumerate(zip(row_spans, columns, strict=True))
        return [Sequence(slice(place, place + 1), row, column) for place, (row, column) in pairs]

    def _mask(self, mode: int, query: Tensor, decoding: bool) -> Tensor | None:
        """The mask, with four dimensions if the kernel is to read it."""
        check_choice("sparse_mode", mode, range(5))
        if self.atten_mask is None and (mode == 0 or decoding):
            return None
        mask = given(f"atten_mask, with sparse_mode {mode},", self.atten_mask)
        check_tensor("atten_mask", mask, (torch.bool, torch.int8, torch.uint8), (2, 3, 4))
        if mode > 1:
            masks.check_compressed(mask, mode)
            return mask
        if mask.ndim == 2:
            return mask[:, None, None] if decoding else mask[None, None]
        return mask.unsqueeze(1) if mask.ndim == 3 else mask

    def _attend(
        self,
        at: Sequence,
        query: Tensor,
        keys: Source,
        values: Source,
        rope: Source | None,
        mode: int,
        mask: Tensor | None,
    ) -> Result:
        batches = query.shape[0]
        query = part_of(query, slice(None) if self.layout in PACKED else at.batch, at.rows)
        key, value = (source.read(at.batch, at.columns, query.dtype) for source in (keys, values))
        if rope is not None:
            key = torch.cat([key, rope.read(at.batch, at.columns, query.dtype)], -1)
        if self.key_prefix is not None or self.value_prefix is not None:
            key = self._after_prefix("key_shared_prefix", self.key_prefix, self.key_dequant, key)
            value = self._after_prefix("value_shared_prefix", self.value_prefix, self.value_dequant, value)
        check_heads(query, key, value, 512 + 64)
        rows, columns = query.shape[2], key.shape[2]

        def part(name: str, tensor: Tensor, heads: int) -> Tensor:
            """Masks and biases may be padded beyond the sequence."""
            require(
                tensor.ndim == 4
                and (tensor.shape[0] in (1, batches) and tensor.shape[1] == heads)
                and (tensor.shape[2] >= rows and tensor.shape[3] >= columns),
                f"{name} must have shape [{batches} or 1, {heads}, {rows}, {columns}], but has {list(tensor.shape)}",
            )
            return tensor[slice(None) if tensor.shape[0] == 1 else at.batch, :, :rows, :columns]

        if mask is not None and mode <= 1:
            mask = part("atten_mask", mask, 1)
        check_tensor("pse_shift", self.pse_shift, [query.dtype])
        bias = None if self.pse_shift is None else part("pse_shift", self.pse_shift, self.heads).float()
        seen = masks.sparse_mask(mode, mask, self.before, self.after, columns - rows)
        return attend(Attention(query, key, value, self.scale, seen, bias, self.sink), self.out_layout)

    def _after_prefix(self, name: str, prefix: Tensor | None, dequant: Dequant | None, rest: Tensor) -> Tensor:
        check_tensor(name, given(name, prefix), [self.key.dtype])
        built(dequant is None or dequant.mode in (0, 2), f"{name} with per-token scales")
        source = Source(name, given(name, prefix), self.layout, rest.shape[1], None, dequant)
        (columns,) = _per_batch("actual_shared_prefix_len", self.prefix_length, 1, source.capacity)
        shared = source.read(slice(0, 1), columns, rest.dtype)
        return torch.cat([shared.expand(rest.shape[0], -1, -1, -1), rest], 2)

    def _quantised(self, out: Tensor) -> Tensor:
        if self.out_scale is None:
            require(self.out_offset is None, "the output's quantisation offset needs its scale")
            return out
        channels = out.shape[1], 1, out.shape[3]
        count = self.out_scale.numel()
        require(
            count in (1, channels[0] * channels[2]), "the output's quantisation scale must be per tensor or channel"
        )
        check_tensor("the output's quantisation offset", self.out_offset, shape=self.out_scale.shape)
        shape = (1,) if count == 1 else channels
        scaled = out.float() * self.out_scale.float().reshape(shape)
        return narrow(
            scaled if self.out_offset is None else scaled + self.out_offset.float().reshape(shape), torch.int8
        )


def _per_batch(name: str, lengths: list[int] | None, batch: int, limit: int) -> list[slice]:
    lengths = lengths or [limit]
    require(len(lengths) == 1 or len(lengths) >= batch, f"{name} must be 1 or at least {batch}, not {len(lengths)}")
    lengths = lengths * batch if len(lengths) == 1 else lengths[:batch]
    require(all(0 <= length <= limit for length in lengths), f"{name} must be from 0 to {limit}, but are {lengths}")
    return [slice(0, length) for length in lengths]

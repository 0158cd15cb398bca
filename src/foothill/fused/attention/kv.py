"""Keys or values as the inference operators take them: dense, packed or paged, and perhaps quantised."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from foothill.fused.attention.layouts import PACKED, part_of, read_pages, to_bnsd
from foothill.fused.checks import check_choice, require
from foothill.fused.dtypes import unpack_int4


@dataclass(frozen=True)
class Dequant:
    """(x + offset) · scale. Mode 0 is per channel or tensor, 2 per head, 1 and 3 per token (and head), and 4 and 5 are
    1 and 3 with the factors paged like the cache."""

    scale: Tensor
    offset: Tensor | None = None
    mode: int = 0


def cache_view(name: str, cache: Tensor, heads: int) -> Tensor:
    """A paged cache as [blocks, heads, block size, D]."""
    require(cache.ndim in (3, 4, 5), f"a paged {name} must have 3, 4 or 5 dimensions, but is {list(cache.shape)}")
    if cache.ndim == 3:
        return to_bnsd(name, cache, "BSH", heads)
    require(cache.shape[1] == heads, f"a paged {name} of shape {list(cache.shape)} must have {heads} heads second")
    return cache if cache.ndim == 4 else cache.transpose(2, 3).flatten(3)


class Source:
    def __init__(
        self, name: str, tensor: Tensor, layout: str, heads: int, table: Tensor | None, dequant: Dequant | None = None
    ) -> None:
        self.table = table
        self.packed = table is None and layout in PACKED
        if tensor.dtype == torch.int32:
            tensor = unpack_int4(tensor)
        self.data = to_bnsd(name, tensor, layout, heads) if table is None else cache_view(name, tensor, heads)
        require(self.data.shape[1] == heads, f"{name} has {self.data.shape[1]} heads, but {heads} were declared")
        self.mode = dequant.mode if dequant else 0
        factors = (dequant.scale, dequant.offset) if dequant else (None, None)
        self.scale, self.offset = (None if factor is None else self._shaped(name, factor) for factor in factors)

    @property
    def capacity(self) -> int:
        return self.data.shape[2] * (1 if self.table is None else self.table.shape[1])

    def read(self, batch: slice, tokens: slice, dtype: torch.dtype) -> Tensor:
        """[batches, heads, tokens, D]. A paged source is read one batch at a time."""
        x = self._take(self.data, batch, tokens, paged=self.table is not None)
        if self.scale is None:
            return x
        scale, offset = (
            factor if factor is None or self.mode in (0, 2) else self._take(factor, batch, tokens, self.mode > 3)
            for factor in (self.scale, self.offset)
        )
        assert scale is not None
        return ((x.float() if offset is None else x.float() + offset.float()) * scale.float()).to(dtype)

    def _take(self, tensor: Tensor, batch: slice, tokens: slice, paged: bool) -> Tensor:
        if paged:
            assert self.table is not None
            return read_pages(tensor, self.table[batch.start], tokens.stop)
        return part_of(tensor, slice(None) if self.packed else batch, tokens)

    def _shaped(self, name: str, factor: Tensor) -> Tensor:
        check_choice(f"{name}'s quantisation mode", self.mode, range(4 if self.table is None else 6))
        outer, heads, length, size = self.data.shape
        if self.mode in (1, 3) and self.table is not None:
            outer = self.table.shape[0]
        if self.mode in (1, 3) and factor.ndim:
            length = factor.shape[-1]
        if self.mode == 0:
            shape = (1, 1, 1, 1) if factor.numel() == 1 else (1, heads, 1, size)
        else:
            shape = (1, heads, 1, 1) if self.mode == 2 else (outer, heads if self.mode in (3, 5) else 1, length, 1)
        require(
            factor.numel() == math.prod(shape),
            f"{name}'s scale and offset must hold {list(shape)} values in mode {self.mode}, not {list(factor.shape)}",
        )
        return factor.reshape(shape)

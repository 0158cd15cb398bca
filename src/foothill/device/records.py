"""The record on an npu storage: its format, and the shape that it was allocated with. All its views share it."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from foothill.device.formats import TILINGS, Format, Layout, default_format
from foothill.device.views import Geometry
from foothill.runtime.glue import native


class Record(NamedTuple):
    format: Format
    item_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def tiled(self) -> bool:
        return self.format in TILINGS

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def geometry(self) -> Geometry:
        return Geometry.of(self.sizes, self.strides)

    @property
    def layout(self) -> Layout:
        return _layout(self.format, self.sizes, self.item_bytes)


_layout = functools.lru_cache(maxsize=1024)(Layout)


def record_of(tensor: torch.Tensor) -> Record:
    """A storage that was not allocated for a tensor of this type, such as a loaded one, takes after the tensor."""
    found = native().record(tensor)
    if found is not None:
        code, tiled, item_bytes, sizes, strides = found
        if tiled or code >= 0 or item_bytes == tensor.itemsize:
            name = Format(code) if code >= 0 else default_format(len(sizes))
            return Record(name, item_bytes, tuple(sizes), tuple(strides))
    return Record(default_format(tensor.ndim), tensor.itemsize, tuple(tensor.shape), tensor.stride())


def set_record(tensor: torch.Tensor, record: Record) -> None:
    native().set_record(tensor, record.format, record.tiled, record.item_bytes, record.sizes, record.strides)


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return Geometry.of(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

"""Keeps a storage's format through `torch.save` and `copy.deepcopy`, which both copy its values as plain bytes.

A file holds the format where the card's does: in the keys of each tensor's metadata, which stock torch ignores.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from foothill.device import captured, tiled
from foothill.device.formats import Format, base_format, default_format, format_named
from foothill.device.records import Record, record_of
from foothill.runtime.glue import native
from foothill.runtime.internals import (
    DispatchKey,
    dispatch_keys,
    handle_saved_metadata,
    stock_get_metadata,
    stock_set_metadata,
    without_torch_function,
)
from foothill.runtime.tape import dense_strides

_stock_deepcopy = torch.UntypedStorage.__deepcopy__


def install() -> None:
    handle_saved_metadata(_get_metadata, _set_metadata)
    torch.UntypedStorage.__deepcopy__ = _deepcopy  # type: ignore[method-assign, assignment]


def _has_device_memory(tensor: Tensor) -> bool:
    with without_torch_function():
        is_real = not dispatch_keys(tensor).has(DispatchKey.Python)
        return is_real and tensor.device.type == "npu" and native().born(tensor) is not None


def _chosen_record(tensor: Tensor) -> Record | None:
    """None unless the storage has another format than a new one would."""
    record = record_of(tensor) if _has_device_memory(tensor) else None
    return record if record and record.format is not default_format(len(record.sizes)) else None


def _get_metadata(tensor: Tensor) -> dict[str, bool]:
    metadata = stock_get_metadata(tensor)
    record = _chosen_record(tensor)
    if record is None or record.item_bytes != tensor.itemsize:
        return metadata
    lists = {"base_sizes_": record.sizes, "base_strides_": record.strides, "storage_sizes_": record.sizes}
    keys = [f"{name}/" + "".join(f"{number}/" for number in numbers) for name, numbers in lists.items()]
    keys += [f"origin_format_/{base_format(record.format).name}", f"npu_format_/{record.format.name}"]
    return metadata | dict.fromkeys(keys, True)


def _set_metadata(tensor: Tensor, metadata: dict[str, bool]) -> None:
    stock_set_metadata(tensor, metadata)
    fields = {name: value for name, _, value in (key.partition("/") for key in metadata)}
    if "npu_format_" not in fields or not _has_device_memory(tensor):
        return
    name, sizes = fields["npu_format_"], fields.get("base_sizes_", "").split("/")[:-1]
    if name not in Format.__members__ or not all(map(str.isdecimal, sizes)):
        raise RuntimeError(
            f"the file gives a tensor the storage format {name!r} and the sizes {sizes}, which are not valid"
        )
    shape = tuple(map(int, sizes))
    record = Record(tiled.wanted_format(format_named(Format[name])), tensor.itemsize, shape, dense_strides(shape))
    if record.format is not default_format(len(shape)):
        tiled.adopt_record(tensor, record)


def _deepcopy(storage: torch.UntypedStorage, memo: dict[Any, Any]) -> torch.UntypedStorage:
    copy = _stock_deepcopy(storage, memo)
    if storage.device.type == "npu" and (record := _chosen_record(captured.bytes_of(storage))):
        tiled.adopt_record(captured.bytes_of(copy), record)
    return copy

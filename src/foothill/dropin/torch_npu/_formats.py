"""The operators that ask for, and about, a storage format."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foothill.device import tiled
from foothill.device.formats import NZ_BY_WIDTH, Format, default_format, format_named
from foothill.device.records import record_of
from foothill.runtime.internals import DispatchKey, dispatch_keys, is_functional, never_compiled
from foothill.runtime.registration import lasting_library

__all__ = ["Format", "empty_with_format", "get_npu_format", "get_storage_size", "npu_format_cast", "npu_format_cast_"]

_library = lasting_library("npu")
_TYPE_OPTIONS = "*, int? customize_dtype=None, int? input_dtype=None"


class _Convert(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, name: Format) -> Tensor:
        return tiled.convert(tensor, name)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _is_real(operator: str, tensor: Tensor) -> bool:
    """False for a tracer's tensor, which has no storage to have a format."""
    if tensor.device.type != "npu":
        raise RuntimeError(f"{operator}: expected an npu tensor, but it is on {tensor.device}")
    return not dispatch_keys(tensor).has(DispatchKey.Python) and not is_functional(tensor)


def _format_for(tensor: Tensor, code: int, customize_dtype: int | None, input_dtype: int | None) -> Format:
    """`customize_dtype` is the type that NZ's blocks of 32 bytes are to be counted in."""
    name = format_named(code)
    if customize_dtype is None and input_dtype is None:
        return tiled.wanted_format(name)

    from foothill.fused.dtypes import dtype_of  # the package defines every fused operator, which takes a while

    dtype_of("input_dtype", input_dtype, tensor.dtype)  # it says what packed bytes mean, and bytes move whole
    itemsize = dtype_of("customize_dtype", customize_dtype, tensor.dtype).itemsize
    if name is Format.FRACTAL_NZ and itemsize != tensor.itemsize:
        name = NZ_BY_WIDTH[32 // itemsize]
    return tiled.wanted_format(name)


def _get_format(tensor: Tensor) -> int:
    return int(record_of(tensor).format if _is_real("get_npu_format", tensor) else default_format(tensor.ndim))


def _get_storage_size(tensor: Tensor) -> int:
    if not _is_real("get_storage_size", tensor):
        return tensor.numel()
    record = record_of(tensor)
    return record.layout.numel if record.tiled else record.numel


def _cast(tensor: Tensor, code: int, *, customize_dtype: int | None = None, input_dtype: int | None = None) -> Tensor:
    name = _format_for(tensor, code, customize_dtype, input_dtype)
    if not _is_real("npu_format_cast", tensor):
        return tensor.clone()
    if tiled.relabel_format(tensor, name):
        return tensor
    return _Convert.apply(tensor, name) if tensor.requires_grad else tiled.convert(tensor, name)


def _cast_like(tensor: Tensor, other: Tensor, **types: int | None) -> Tensor:
    return _cast(tensor, _get_format(other), **types)


def _cast_in_place(tensor: Tensor, code: int, **types: int | None) -> Tensor:
    with torch.no_grad():
        converted = _cast(tensor, code, **types)
        if converted is not tensor and _is_real("npu_format_cast_", tensor):
            tensor.data = converted
    return tensor


def _fill_from(tensor: Tensor, source: Tensor, **types: int | None) -> Tensor:
    return tensor.copy_(_cast(source, _get_format(source), **types))


def _empty(
    size: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    acl_format: int = Format.ND,
    base_addr_aligned_kb: int | None = None,
) -> Tensor:
    if base_addr_aligned_kb is not None:
        raise NotImplementedError("foothill does not implement empty_with_format's base_addr_aligned_kb")
    plain = torch.empty(size, dtype=dtype, layout=layout, device=device or "npu", pin_memory=pin_memory)
    if not _is_real("empty_with_format", plain):
        return plain
    dtype, device = plain.dtype, plain.device
    del plain
    return tiled.empty_with_format(size, format_named(acl_format), dtype, device)


_KERNELS: dict[str, Callable[..., Any]] = {
    "get_npu_format(Tensor self) -> int": _get_format,
    "get_storage_size(Tensor self) -> int": _get_storage_size,
    f"npu_format_cast(Tensor self, int acl_format, {_TYPE_OPTIONS}) -> Tensor": _cast,
    f"npu_format_cast.Tensor(Tensor self, Tensor dst, {_TYPE_OPTIONS}) -> Tensor": _cast_like,
    f"npu_format_cast_.acl_format(Tensor(a!) self, int acl_format, {_TYPE_OPTIONS}) -> Tensor(a!)": _cast_in_place,
    f"npu_format_cast_(Tensor(a!) self, Tensor src, {_TYPE_OPTIONS}) -> Tensor(a!)": _fill_from,
    "empty_with_format(int[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
    "bool? pin_memory=None, int acl_format=2, int? base_addr_aligned_kb=None) -> Tensor": _empty,
}
for _schema, _kernel in _KERNELS.items():
    _library.define(_schema)
    _library.impl(_schema.partition("(")[0], never_compiled(_kernel), "CompositeImplicitAutograd")

empty_with_format = torch.ops.npu.empty_with_format
get_storage_size = torch.ops.npu.get_storage_size
npu_format_cast = torch.ops.npu.npu_format_cast
npu_format_cast_ = torch.ops.npu.npu_format_cast_


def get_npu_format(tensor: Tensor) -> Format:
    return Format(torch.ops.npu.get_npu_format(tensor))

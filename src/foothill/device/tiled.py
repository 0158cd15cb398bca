"""Tensors in private formats: conversions, the copies that need none, and every other operator by way of one."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foothill.device import copies, options, views
from foothill.device.copies import CLONE, COPY
from foothill.device.formats import TILINGS, Format, base_format, corrected, default_format
from foothill.device.records import Record, geometry_of, record_of, set_record
from foothill.device.tiling_tapes import (
    BITS,
    move_tape,
    padding_tape,
    run_tape,
    slice_tape,
    tile_tape,
    untile_tape,
    write_tape,
)
from foothill.runtime.glue import native
from foothill.runtime.interception import HiddenFrom, internal
from foothill.runtime.internals import OpOverload, identity_of, is_zero_tensor, schema_of
from foothill.runtime.locks import fork_safe_lock
from foothill.runtime.schemas import in_order, tensors_in, written_arguments
from foothill.runtime.storage import is_tiled, mark_written
from foothill.runtime.tape import dense_strides

_TAKE_TILES = ("npu::npu_grouped_matmul_swiglu_quant", "npu::npu_grouped_matmul_swiglu_quant_v2")
# A write stores the whole storage back, and would undo what another thread wrote to other elements meanwhile.
_writing = fork_safe_lock()


def empty_with_format(shape: Sequence[int], name: Format, dtype: torch.dtype, device: torch.device) -> Tensor:
    name = corrected(name, shape)
    record = Record(name, dtype.itemsize, tuple(shape), dense_strides(shape))
    tensor = torch.empty(record.layout.numel if record.tiled else record.numel, dtype=dtype, device=device)
    set_record(tensor, record)
    if record.tiled and record.layout.numel > record.numel:
        padding_tape(record, tensor.device)(native().bytes_of(tensor))
    return tensor.set_(tensor.untyped_storage(), 0, shape, record.strides)


def wanted_format(name: Format) -> Format:
    """`name`, or its base if the program has turned private formats off."""
    if name in TILINGS and options.internal_format_refused():
        warnings.warn(
            "Cannot create tensor with internal format while allow_internal_format=False, "
            "tensor will be created with base format.",
            stacklevel=2,
        )
        return base_format(name)
    return name


def relabel_format(tensor: Tensor, name: Format) -> bool:
    """Gives the tensor's own storage the format `name` if that takes no copy, and says whether it did."""
    record = record_of(tensor)
    if record.format is not name and not record.tiled and name not in TILINGS:
        set_record(tensor, record._replace(format=name))
        return True
    return record.format is name


def convert(tensor: Tensor, name: Format) -> Tensor:
    """The tensor's whole storage in another format, under the same sizes, strides and offset."""
    record = record_of(tensor)
    if record.tiled and name in TILINGS and base_format(record.format) is not base_format(name):
        raise RuntimeError(f"unsupported cast from {record.format} to {name}: cast to a base format first")
    if record.tiled:
        tensor = native().with_storage(tensor, _plain_bytes(tensor, keep=False))
        if name not in TILINGS:
            set_record(tensor, record._replace(format=corrected(name, record.sizes)))
            return tensor
    shape = _storage_shape(tensor, record)
    if shape is not None and len(shape) < 2 and base_format(name) is Format.ND:
        shape = None  # the view's own shape may do, so it is too early to warn
    if shape is None or not tensor.numel() or corrected(name, shape) not in TILINGS:
        with internal(HiddenFrom.RULES):
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        shape = tuple(tensor.shape)
        if not tensor.numel() or corrected(name, shape) not in TILINGS:
            return tensor
    record = Record(name, tensor.itemsize, shape, dense_strides(shape))
    (tiles,) = tile_tape(record, tensor.device)(native().bytes_of(tensor))
    set_record(tiles, record)
    return native().with_storage(tensor, tiles)


def adopt_record(tensor: Tensor, record: Record) -> None:
    """Puts a storage of plain values into the record's format, in place, so that all its views follow."""
    needed, held = record.numel * record.item_bytes, _nbytes(tensor)
    if is_tiled(tensor):  # for an earlier view
        return
    if needed > held:
        raise RuntimeError(f"a storage of {held} bytes cannot hold shape {list(record.sizes)} in {record.format}")
    if not record.tiled:
        set_record(tensor, record)
    elif needed and held <= record.layout.numel * record.item_bytes:  # or else some of its values would be lost
        (tiles,) = tile_tape(record, tensor.device)(native().bytes_of(tensor)[:needed])
        set_record(tiles, record)
        native().swap_memory(tensor, tiles)


def _storage_shape(tensor: Tensor, record: Record) -> tuple[int, ...] | None:
    """The shape of the contiguous tensor that fills this one's storage, if there is one."""
    nbytes = _nbytes(tensor)
    if tensor.is_contiguous() and tensor.nbytes == nbytes and not tensor.storage_offset():
        return tuple(tensor.shape)
    if record.item_bytes != tensor.itemsize or record.numel * record.item_bytes != nbytes:
        return None
    reach = tensor.storage_offset() + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if reach >= record.numel:
        return None
    return record.sizes if record.geometry.is_contiguous() else record.geometry.by_falling_stride().sizes


def _as_matrices(weight: Any) -> Any:
    """A view of NZ matrices in the shape of their tiles means those tiles, which a plain copy would not hold."""
    if isinstance(weight, list):
        return list(map(_as_matrices, weight))
    if weight.ndim == 5 and is_tiled(weight) and len(sizes := record_of(weight).sizes) == 3:
        return weight.view(len(weight), sizes[1], -1)
    return weight


def run_operator(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call of `op` that has an argument in a private format."""
    result = NotImplemented
    if schema_of(op).name in _TAKE_TILES:
        args = [args[0], _as_matrices(args[1]), *args[2:]]
    if op is CLONE:
        result = _clone(args[0], kwargs["memory_format"])
    elif op is COPY:
        with _writing if is_tiled(args[0]) else contextlib.nullcontext():
            result = _copy(*args[:2])
    elif op is torch.ops.aten.resize_.default:
        if tuple(args[1]) == args[0].shape and args[0].is_contiguous() and not kwargs["memory_format"]:
            return args[0]
        _untile_in_place(args[0])
    if result is not NotImplemented:
        return result
    return with_base_formats(op, args, kwargs, written_arguments(op, in_order(op, args, kwargs)))


def with_base_formats(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], written: Sequence[Tensor]
) -> Any:
    """Calls `function` with each storage in a private format swapped for a plain copy, and stores what it writes."""
    written = [tensor for tensor in written if isinstance(tensor, Tensor) and is_tiled(tensor)]
    with _writing if written else contextlib.nullcontext():
        return _with_plain_copies(function, args, kwargs, written)


def _with_plain_copies(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], written: Sequence[Tensor]
) -> Any:
    copies_by_storage: dict[int, tuple[Tensor, Tensor]] = {}  # a tensor on the storage, and the copy's bytes
    stand_ins: dict[int, Tensor] = {}

    def substitute(value: Any) -> Any:
        if not isinstance(value, Tensor) or not is_tiled(value):
            return value
        storage = identity_of(value.untyped_storage())
        if storage not in copies_by_storage:
            copies_by_storage[storage] = value, _plain_bytes(value, keep=True)
        return stand_ins.setdefault(id(value), native().with_storage(value, copies_by_storage[storage][1]))

    args, kwargs = _map(substitute, args), {name: _map(substitute, value) for name, value in kwargs.items()}
    try:
        result = function(*args, **kwargs)
    finally:
        for tensor in written:
            mark_written(tensor)  # the plain copy has changed, so the storage must not keep it

    originals = {id(stand_ins[id(tensor)]): tensor for tensor in written}
    for storage, (owner, plain_bytes) in copies_by_storage.items():
        pairs = [(each, stand_ins[id(each)]) for each in written if identity_of(each.untyped_storage()) == storage]
        if pairs:
            _write_back(owner, plain_bytes, pairs)
    owners = {identity_of(copy.untyped_storage()): tensor for tensor, copy in copies_by_storage.values()}

    def restore(value: Any) -> Any:
        if not isinstance(value, Tensor) or id(value) in originals:
            return originals.get(id(value), value)
        owner = owners.get(identity_of(value.untyped_storage()))
        return value if owner is None else native().with_storage(value, owner)

    return _map(restore, result) if owners else result


def _write_back(owner: Tensor, plain_bytes: Tensor, written: Sequence[tuple[Tensor, Tensor]]) -> None:
    """`written` pairs tensors on the owner's storage with their stand-ins on its plain copy."""
    if all(geometry_of(new) == geometry_of(old) and new.ndim == old.ndim for old, new in written):
        _store(owner, plain_bytes)
        return
    # An `out` had the wrong shape. As in `resize_`, the storage leaves its format, and its other views follow.
    native().swap_memory(owner, plain_bytes)
    with torch.no_grad():
        for tensor, stand_in in written:
            moved = identity_of(stand_in.untyped_storage()) != identity_of(plain_bytes.untyped_storage())
            storage = (stand_in if moved else tensor).untyped_storage()
            tensor.set_(storage, stand_in.storage_offset(), stand_in.shape, stand_in.stride())


def any_tiled(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return any(map(is_tiled, tensors_in(args, kwargs)))


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [_map(function, item) for item in value]
    return tuple(_map(function, item) for item in value) if isinstance(value, tuple) else function(value)


def _plain_bytes(tensor: Tensor, keep: bool) -> Tensor:
    """The tensor's storage in its base format. With `keep`, the storage holds on to it until it is next written."""
    record = record_of(tensor)
    if _nbytes(tensor) != record.layout.numel * record.item_bytes:
        raise RuntimeError(f"a tensor borrows part of a storage in {record.format}: cast that to a base format first")
    (plain,) = untile_tape(record, tensor.device, keep)(native().bytes_of(tensor))
    set_record(plain, record._replace(format=default_format(len(record.sizes))))
    return plain


def _store(tensor: Tensor, plain_bytes: Tensor) -> None:
    """Fills the tensor's storage from one in a base format."""
    record = record_of(tensor)
    plain = plain_bytes[: record.numel * record.item_bytes].view(BITS[record.item_bytes]).view(record.sizes)
    _write_box(tensor, record, (0,) * len(record.sizes), plain)


def _write_box(tensor: Tensor, record: Record, starts: tuple[int, ...], source: Tensor) -> None:
    tape = write_tape(record, tensor.device, starts, source.dtype, tuple(source.shape), source.stride())
    tape(native().bytes_of(tensor), source)


def _untile_in_place(tensor: Tensor) -> None:
    plain = _plain_bytes(tensor, keep=False)
    native().swap_memory(tensor, plain)


def _is_ordinary(tensor: Tensor, record: Record) -> bool:
    """Whether the tensor sees the elements that its storage holds, rather than their bytes or their conjugates."""
    lazy = tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor)
    return tensor.itemsize == record.item_bytes and tensor.numel() > 0 and not lazy


def _clone(source: Tensor, memory_format: torch.memory_format | None) -> Any:
    record, view = record_of(source), geometry_of(source)
    if not _is_ordinary(source, record):
        return NotImplemented
    layout = copies.clone_layout(source, memory_format)
    if layout.is_contiguous():
        run = _tiled_run(source, record)
        starts = views.slice_starts(view, record.geometry)
        if run is not None or starts is not None:
            target = empty_with_format(source.shape, record.format, source.dtype, source.device)
            if run is not None:
                tape = run_tape(views.RESHAPE, source.device, *run, _nbytes(source), _nbytes(target))
            else:
                tape = slice_tape(record, source.device, starts, record_of(target))
            tape(native().bytes_of(source), native().bytes_of(target))
            return target
    return _copy_converted(
        source, torch.empty_strided(layout.shape, layout.stride(), dtype=source.dtype, device=source.device)
    )


def _tiled_run(tensor: Tensor, record: Record) -> tuple[int, int] | None:
    """The first byte and the length of the run of tiles that holds just this view, if there is one."""
    view, layout = geometry_of(tensor), record.layout
    if tensor.ndim < 2 or not view.is_contiguous() or view.offset + view.numel > record.numel:
        return None
    if base_format(record.format) is not Format.ND:
        return (0, tensor.nbytes) if view.sizes == record.sizes and layout.numel == record.numel else None
    matrix, padded = math.prod(record.sizes[-2:]), layout.numel // math.prod(record.sizes[:-2])
    if view.sizes[-2:] != record.sizes[-2:] or view.offset % matrix or (view.offset and padded != matrix):
        return None
    return view.offset * record.item_bytes, view.numel // matrix * padded * record.item_bytes


def _copy(target: Tensor, source: Any) -> Any:
    if not isinstance(source, Tensor) or source.dtype != target.dtype or source.shape != target.shape:
        return NotImplemented
    if source.device != target.device and not source.is_cpu:
        return NotImplemented
    record, source_record = record_of(target), record_of(source)
    if not _is_ordinary(target, record) or not _is_ordinary(source, source_record):
        return NotImplemented
    if not record.tiled:
        return _copy_converted(source, target) if copies.is_simple_copy(target, source) else NotImplemented
    if source_record.tiled:
        if record != source_record or not geometry_of(source) == geometry_of(target) == record.geometry:
            return NotImplemented
        nbytes = _nbytes(target)
        run_tape(views.STORAGE_COPY, target.device, 0, nbytes, nbytes, nbytes)(
            *map(native().bytes_of, (source, target))
        )
        return target
    starts = views.slice_starts(geometry_of(target), record.geometry)
    if starts is None or not target.ndim:
        return NotImplemented
    _write_box(target, record, starts, source)
    return target


def _copy_converted(source: Tensor, target: Tensor) -> Tensor:
    plain = native().with_storage(source, _plain_bytes(source, keep=True))
    events = copies.name_events(plain, target, new=False, any_format=False)
    move_tape(events, target.device, plain.dtype, tuple(plain.shape), plain.stride(), target.stride())(plain, target)
    return target


def _nbytes(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes()

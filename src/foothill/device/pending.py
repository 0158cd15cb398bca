"""Guards pinned host memory while a non_blocking copy to or from it may still be running.

The tensor that the copy was given, its base and the views made from them take on the class `PendingTensor` until the
host has waited. A small source is also kept and compared, which catches writes through any other alias.
"""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from foothill.card import faults, lines, rules
from foothill.device import streams
from foothill.device.regions import Region
from foothill.device.streams import Stamp, StreamState
from foothill.runtime.internals import (
    OpOverload,
    base_of,
    has_storage,
    never_compiled,
    schema_of,
    tree_map_only,
    without_subclass_functions,
    without_torch_function,
)
from foothill.runtime.modes import ThreadMode
from foothill.runtime.schemas import in_order, leaves, touches_values, written_arguments

MOST_COPIES = 64  # kept for a buffer
MOST_COMPARED = 256 << 10  # bytes
_READ_WITHOUT_OPERATORS = {Tensor.tolist, Tensor.__array__, Tensor.__repr__, Tensor.__reduce_ex__, Tensor.__deepcopy__}


@dataclass
class _Copy:
    work: Stamp
    region: Region
    to_host: bool
    line: str
    snapshot: bytes | None = None


@dataclass(eq=False)
class _Buffer:
    """It hangs on the storage, and dies with it."""

    storage: weakref.ref[torch.UntypedStorage]
    copies: dict[tuple[object, ...], _Copy] = field(default_factory=dict)
    guarded: weakref.WeakValueDictionary[int, Tensor] = field(default_factory=weakref.WeakValueDictionary)

    def snapshot(self, region: Region) -> bytes | None:
        storage, nbytes = self.storage(), region.end - region.start
        if storage is None or region.end > storage.nbytes() or nbytes > MOST_COMPARED:
            return None
        return ctypes.string_at(storage.data_ptr() + region.start, nbytes)

    def was_overwritten(self, copy: _Copy) -> bool:
        return copy.snapshot is not None and self.snapshot(copy.region) not in (None, copy.snapshot)

    def guard(self, tensor: Tensor | None) -> None:
        if type(tensor) is Tensor:
            tensor.__class__ = PendingTensor
            self.guarded[id(tensor)] = tensor

    def release(self) -> None:
        _buffers.discard(self)
        self.copies.clear()
        for tensor in list(self.guarded.values()):
            tensor.__class__ = Tensor
        self.guarded.clear()


_buffers: weakref.WeakSet[_Buffer] = weakref.WeakSet()  # those with copies
_followed: ContextVar[StreamState | None] = ContextVar("followed stream", default=None)


def exists() -> bool:
    return bool(_buffers)


def start(target: Tensor, source: Tensor, stream: StreamState) -> None:
    """Notes a copy that did not block, if one side of it is on the host."""
    to_host = target.is_cpu
    host = target if to_host else source
    if not host.is_cpu or not host.numel():
        return
    if not to_host and not host.is_contiguous():  # the card gathers it in pageable memory, and so has to wait
        streams.synchronize_stream(stream)
        return
    storage = host.untyped_storage()
    buffer = vars(storage).get("_pending") or vars(storage).setdefault("_pending", _Buffer(weakref.ref(storage)))
    copy = _Copy(streams.stamp(stream), Region.of(host), to_host, lines.current())
    overwritten = None
    for earlier in buffer.copies.values():
        if earlier.snapshot is not None and earlier.region.overlaps(copy.region):
            overwritten = earlier if buffer.was_overwritten(earlier) else overwritten
            earlier.snapshot = None
    copy.snapshot = None if to_host else buffer.snapshot(copy.region)
    buffer.copies.pop(key := (stream, copy.region, to_host), None)
    buffer.copies[key] = copy
    if len(buffer.copies) > MOST_COPIES:
        del buffer.copies[next(iter(buffer.copies))]
    _buffers.add(buffer)
    streams.see_host_waits()
    buffer.guard(host)
    buffer.guard(base_of(host))
    _report_overwritten(overwritten)


def expect_write(target: Tensor) -> None:
    """The device may overwrite the source of a copy. `races` checks that the streams order the two."""
    if target.is_cpu and (buffer := _buffer_of(target)) is not None:
        for copy in buffer.copies.values():
            copy.snapshot = None


@contextlib.contextmanager
def following(stream: StreamState) -> Iterator[None]:
    """Inside the block, this thread may use the buffers of the copies that precede the stream's next work."""
    token = _followed.set(stream)
    try:
        yield
    finally:
        _followed.reset(token)


def finish_seen() -> None:
    """Lets go of the copies that the host has waited for."""
    overwritten = None
    for buffer in list(_buffers):
        for key, copy in list(buffer.copies.items()):
            if streams.host_has_seen(copy.work):
                del buffer.copies[key]
                overwritten = copy if buffer.was_overwritten(copy) else overwritten
        if not buffer.copies:
            buffer.release()
    _report_overwritten(overwritten)


def forget_everything() -> None:
    for buffer in list(_buffers):
        buffer.release()


def _report_overwritten(copy: _Copy | None) -> None:
    if copy is not None:
        what = "the source of a non_blocking copy was changed, somewhere between these lines, before a synchronise"
        faults.report(rules.PENDING_COPY_WRITE, what, earlier_line=copy.line)


def _buffer_of(value: Any) -> _Buffer | None:
    if type(value) not in (Tensor, PendingTensor, torch.nn.Parameter):
        return None
    with without_torch_function():
        has_memory = value.is_cpu and has_storage(value)
        buffer = vars(value.untyped_storage()).get("_pending") if has_memory else None
    return buffer if buffer is not None and buffer.copies else None


def _guard(value: Any) -> None:
    if type(value) is Tensor and (buffer := _buffer_of(value)) is not None:
        buffer.guard(value)


def _check(tensor: Any, writes: bool, operation: str) -> None:
    buffer = _buffer_of(tensor)
    if buffer is None:
        return
    with without_torch_function():
        region = Region.of(tensor)
    clashes = [
        copy for copy in list(buffer.copies.values()) if (writes or copy.to_host) and copy.region.overlaps(region)
    ]
    for copy in clashes:
        copy.snapshot = None  # this is the report, and a better one
    if (stream := _followed.get()) is not None:
        clashes = [copy for copy in clashes if not streams.ordered_before(copy.work, stream)]
    for copy in clashes[-1:]:
        rule, side = (rules.PENDING_COPY_READ, "target") if copy.to_host else (rules.PENDING_COPY_WRITE, "source")
        what = f"{operation} {'writes' if writes else 'reads'} the {side} of a non_blocking copy before a synchronise"
        faults.report(rule, what, earlier_line=copy.line)


class PendingTensor(Tensor):
    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # Dynamo cannot trace the rest
            with without_subclass_functions():
                return function(*args, **kwargs)
        guarded: list[Tensor] = [item for item in leaves((args, *kwargs.values())) if type(item) is PendingTensor]
        if function in _READ_WITHOUT_OPERATORS:
            _check(args[0], False, f"{function.__name__}()")
        for tensor in guarded:  # so that the class spreads to no result, and to no pickle
            tensor.__class__ = Tensor
        try:
            with contextlib.nullcontext() if function in _READ_WITHOUT_OPERATORS else _HostAccesses():
                result = function(*args, **kwargs)
        finally:
            for tensor in guarded:
                _guard(tensor)
        for item in leaves(result):
            _guard(item)
        return PendingArray.over(result, args[0]) if function is Tensor.numpy else result


class _HostAccesses(ThreadMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if touches_values(op) and not _is_transfer(op, args, kwargs):
            written = written_arguments(op, in_order(op, args, kwargs)) if schema_of(op).is_mutable else []
            for item in leaves((args, *kwargs.values())):
                _check(item, any(item is target for target in written), op.name())
        return op(*args, **kwargs)


def _is_transfer(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """A stream orders these against its other copies, and `races` sees them."""
    if op is torch.ops.aten.copy_.default:
        return any(isinstance(tensor, Tensor) and tensor.device.type == "npu" for tensor in args[:2])
    return op is torch.ops.aten._to_copy.default and getattr(kwargs.get("device"), "type", None) == "npu"


class PendingArray(numpy.ndarray):
    """`numpy()` only makes an alias, which a program may keep until it has synchronised. Reading it is the fault."""

    _tensor: Tensor | None = None

    @staticmethod
    def over(array: numpy.ndarray, tensor: Tensor) -> numpy.ndarray:
        buffer = _buffer_of(tensor)
        if buffer is None or not any(copy.to_host for copy in buffer.copies.values()):
            return array
        guarded = array.view(PendingArray)
        guarded._tensor = tensor
        return guarded

    def _read(self) -> numpy.ndarray:
        _check(self._tensor, False, "numpy")
        return self.view(numpy.ndarray)

    def __getitem__(self, index: Any) -> Any:
        result = self.view(numpy.ndarray)[index]
        if isinstance(result, numpy.ndarray) and numpy.may_share_memory(result, self.view(numpy.ndarray)):
            return result
        return self._read()[index]

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return _on_plain_arrays(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _on_plain_arrays(function, args, kwargs)


def _reading(name: str) -> Callable[..., Any]:
    return lambda array, *args, **kwargs: getattr(array._read(), name)(*args, **kwargs)


# These methods read the values with no ufunc or array function.
_READING_METHODS = """
    argmax argmin argsort astype copy dot flatten item nonzero repeat searchsorted take tobytes tofile tolist
    __bool__ __copy__ __deepcopy__ __float__ __index__ __int__ __reduce_ex__ __repr__ __str__
"""
for _name in _READING_METHODS.split():
    setattr(PendingArray, _name, _reading(_name))


def _on_plain_arrays(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(PendingArray, PendingArray._read, (args, kwargs))
    return function(*args, **kwargs)

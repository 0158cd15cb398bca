"""Runs Python over tensors that hold no data, and lists the ATen calls that it makes.

Views are not listed. A symbol carries the storage, strides and offset that eager would give it, which says it all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from foothill.graph.checking import Checked
from foothill.graph.results import Layout
from foothill.graph.shapes import Number, Returned, Untraceable, infer
from foothill.runtime.backing import on_gpu
from foothill.runtime.internals import (
    OpOverload,
    call_composite,
    has_kernel,
    has_storage,
    make_wrapper_subclass,
    no_torch_function,
    schema_of,
    without_dispatch_modes,
    without_torch_dispatch,
)
from foothill.runtime.modes import ThreadMode
from foothill.runtime.replay import resolve_device
from foothill.runtime.schemas import from_glue, in_order, written_arguments, written_positions
from foothill.runtime.tape import span

aten = torch.ops.aten
CPU = torch.device("cpu")

_CHANGE_STORAGE = {aten.set_, aten.resize_, aten.resize_as_, aten.record_stream, aten._pin_memory}
_TRACK_THEIR_TENSORS = ("c10d", "_c10d_functional", "c10d_functional", "profiler")


@dataclass(frozen=True, slots=True)
class Symbol:
    """A tensor in a trace. Storages are numbered, the inputs' first."""

    storage: int
    device: torch.device
    layout: Layout


class Call(NamedTuple):
    op: OpOverload
    args: tuple[Any, ...]  # complete, with defaults filled in
    kwargs: dict[str, Any]
    device: torch.device
    results: tuple[Symbol | None, ...]  # each returned tensor, or None if it is undefined or an argument
    written: tuple[Symbol, ...]


@dataclass
class Trace:
    inputs: list[Symbol] = field(default_factory=list)
    constants: dict[int, torch.Tensor] = field(default_factory=dict)  # by storage
    calls: list[Call] = field(default_factory=list)
    result: Any = None  # what the function returned, with symbols for tensors
    leaves_grad_mode: bool | None = None  # if the function changes it
    checked: Checked = field(default_factory=Checked)


class Placeholder(torch.Tensor):
    symbol: Symbol

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @staticmethod
    def of(symbol: Symbol) -> Placeholder:
        dtype, shape, strides, offset = symbol.layout
        tensor = make_wrapper_subclass(Placeholder, shape, strides, offset, dtype=dtype, device=symbol.device)
        tensor.symbol = symbol
        return tensor

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Placeholder({self.symbol})"

    def tolist(self) -> Any:
        raise Untraceable("tolist() needs the values")

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{op} was given a tensor that was kept from the capture of a graph, and has no data")


def replace(item: Any, kind: type | tuple[type, ...], convert: Callable[[Any], Any]) -> Any:
    """`item` with each instance of `kind` converted, also inside lists, tuples and dicts."""
    if isinstance(item, kind):
        return convert(item)
    if isinstance(item, list):
        return [replace(part, kind, convert) for part in item]
    if isinstance(item, tuple):
        return tuple([replace(part, kind, convert) for part in item])
    if isinstance(item, dict):
        return {name: replace(part, kind, convert) for name, part in item.items()}
    return item


def find(item: Any, kind: type | tuple[type, ...]) -> list[Any]:
    found: list[Any] = []
    replace(item, kind, found.append)
    return found


def record(
    function: Callable[..., Any],
    inputs: Sequence[tuple[torch.device, Layout]],
    device: torch.device,
    inlined: Mapping[OpOverload, Callable[..., Any]],
    checked: Checked | None = None,
) -> Trace:
    """Trace `function(*tensors)` for a tape on `device`. An operator in `inlined` is replaced by its function."""
    tracer = _Tracer(device, inlined, checked)
    with without_dispatch_modes():
        tracer.trace.inputs = [tracer.allocate(*described) for described in inputs]
        tensors = [Placeholder.of(symbol) for symbol in tracer.trace.inputs]
        with tracer:
            result = function(*tensors)
        tracer.trace.result = replace(result, torch.Tensor, tracer.symbol_of)
    return tracer.trace


class _Schema(NamedTuple):
    defaults: tuple[Any, ...]
    keyword_defaults: dict[str, Any]
    writes: bool
    changes_shape: bool
    has_results: bool
    is_composite: bool
    is_refused: bool
    sees_device: bool  # a tape runs it under the tape's own device


@functools.cache
def _schema(op: OpOverload) -> _Schema:
    has = functools.partial(has_kernel, op.name())
    changes_shape = torch.Tag.inplace_view in op.tags
    return _Schema(
        *from_glue(op, [argument.default_value for argument in schema_of(op).arguments]),
        writes=bool(written_positions(op)) and not changes_shape,
        changes_shape=changes_shape,
        has_results=bool(schema_of(op).returns),
        is_composite=has("CompositeImplicitAutograd") and not has("CPU") and not has("PrivateUse1"),
        is_refused=op.overloadpacket in _CHANGE_STORAGE or op.namespace in _TRACK_THEIR_TENSORS,
        sees_device=torch.Tag.nondeterministic_seeded in op.tags or op.namespace not in ("aten", "prims"),
    )


class _Tracer(ThreadMode):
    supports_higher_order_operators = True

    def __init__(
        self, device: torch.device, inlined: Mapping[OpOverload, Callable[..., Any]], checked: Checked | None
    ) -> None:
        super().__init__()
        self.trace = Trace()
        self._device = device
        self._inlined = inlined
        self._checked = checked
        self._storage_bytes: list[int] = []

    def allocate(self, device: torch.device, layout: Layout) -> Symbol:
        self._storage_bytes.append(span(layout.shape, layout.strides) * layout.dtype.itemsize)
        return Symbol(len(self._storage_bytes) - 1, device, layout)

    def symbol_of(self, tensor: torch.Tensor) -> Symbol:
        if isinstance(tensor, Placeholder):
            return tensor.symbol
        if not is_plain(tensor):
            raise Untraceable(f"a {type(tensor).__name__} on {tensor.device} cannot be a constant of a tape")
        symbol = self.allocate(tensor.device, layout_of(tensor))
        self.trace.constants[symbol.storage] = tensor
        return symbol

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if not isinstance(op, OpOverload):
            raise Untraceable(f"{op} takes a function")
        schema, kwargs = _schema(op), kwargs or {}
        if schema.is_refused or kwargs.get("pin_memory"):
            raise Untraceable(f"{op} needs the tensor's own storage")
        if schema.is_composite and op not in self._inlined:  # seen whole when autograd's keys are off
            with self:
                return call_composite(op, *args, **kwargs)
        if self._checked:
            kwargs = self._checked.see(op, args, kwargs)
        if op in self._inlined and (result := self._inline(op, args, kwargs)) is not NotImplemented:
            return result
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            op, schema = aten.clone.default, _schema(aten.clone.default)
        if op.overloadpacket in (aten.as_strided, aten.as_strided_):
            return self._as_strided(op, *args)
        return self._call(op, schema, args, kwargs)

    def _inline(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        checked, self._checked = self._checked, None
        try:
            with self:
                return self._inlined[op](*args, **kwargs)
        finally:
            self._checked = checked

    def _as_strided(self, op: OpOverload, tensor: torch.Tensor, shape: Any, strides: Any, offset: Any = None) -> Any:
        symbol = self.symbol_of(tensor)
        if offset is not None and (symbol.storage < len(self.trace.inputs) or symbol.storage in self.trace.constants):
            raise Untraceable("as_strided() counts from the start of an input's storage")
        layout = Layout(tensor.dtype, tuple(shape), tuple(strides), symbol.layout.offset if offset is None else offset)
        end = (layout.offset + span(shape, strides)) * tensor.dtype.itemsize
        if min(layout.offset, *shape, *strides, 0) < 0 or end > self._storage_bytes[symbol.storage]:
            raise Untraceable("as_strided() reaches outside its argument")
        if op is aten.as_strided_.default:
            return self._reshape_in_place(tensor, layout)
        return Placeholder.of(Symbol(symbol.storage, symbol.device, layout))

    def _reshape_in_place(self, tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
        if not isinstance(tensor, Placeholder) or any(tensor.symbol is symbol for symbol in self.trace.inputs):
            raise Untraceable("the shape of an input changes in place")
        tensor.symbol = Symbol(tensor.symbol.storage, tensor.device, layout)
        with without_torch_dispatch():
            tensor.data = Placeholder.of(tensor.symbol)
        return tensor

    def _call(self, op: OpOverload, schema: _Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors: list[torch.Tensor] = []
        symbols: list[Symbol] = []

        def freeze(item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                tensors.append(item)
                symbols.append(self.symbol_of(item))
                return symbols[-1].layout
            if isinstance(item, list | tuple):
                return tuple([freeze(part) for part in item])
            return Number(type(item), item) if isinstance(item, bool | float | complex) else item

        key = freeze(args), tuple([(name, freeze(value)) for name, value in kwargs.items()])
        answer = infer(op, *key, torch.get_default_dtype(), on_gpu(self._device))
        device = _result_device(kwargs.get("device"), symbols)
        results: list[Symbol | None] = []

        def returned(item: Any) -> Any:
            if not isinstance(item, Returned):
                if isinstance(item, list | tuple):
                    return type(item)([returned(part) for part in item])
                if item is None and schema.has_results:
                    results.append(None)
                return item
            if item.aliases is None or op is aten._to_copy.default:
                results.append(symbol := self.allocate(device, item.layout))
                return Placeholder.of(symbol)
            results.append(None)
            source = symbols[item.aliases]
            if not item.is_argument:
                return Placeholder.of(Symbol(source.storage, source.device, item.layout))
            if item.layout == source.layout:
                return tensors[item.aliases]
            if not schema.changes_shape:
                raise Untraceable(f"{op} resizes its out argument")
            return self._reshape_in_place(tensors[item.aliases], item.layout)

        result = returned(answer)
        if schema.writes or any(results) or not (schema.has_results or op is aten._assert_tensor_metadata.default):
            if schema.sees_device and {device, *(symbol.device for symbol in symbols)} != {self._device}:
                raise Untraceable(f"{op} runs on another device than the rest of the graph")
            pending = iter(symbols)
            args, kwargs = replace((args, kwargs), torch.Tensor, lambda _: next(pending))
            args, kwargs = args + schema.defaults[len(args) :], schema.keyword_defaults | kwargs
            written = written_arguments(op, in_order(op, args, kwargs)) if schema.writes else ()
            if any(symbol.storage in self.trace.constants for symbol in written):
                raise Untraceable(f"{op} writes a tensor that is not an input")
            self.trace.calls.append(Call(op, args, kwargs, device, tuple(results), tuple(written)))
        return result


def _result_device(named: torch.device | None, arguments: list[Symbol]) -> torch.device:
    if named is None:
        return next((symbol.device for symbol in arguments if symbol.device != CPU), CPU)
    if named.type == "cpu":
        return CPU
    if named.type != "npu":
        raise Untraceable(f"a tape holds no {named.type} tensors")
    return resolve_device(named)


def layout_of(tensor: torch.Tensor) -> Layout:
    """A tape addresses a tensor from its first element, so the offset is 0."""
    return Layout(tensor.dtype, tuple(tensor.shape), tensor.stride(), 0)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tape can address the tensor."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.device.type in ("cpu", "npu")
        and tensor.layout == torch.strided
        and has_storage(tensor)
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested or tensor.is_quantized)
    )

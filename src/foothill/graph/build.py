"""Turns a trace into nodes."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from foothill.graph import strides
from foothill.graph.decompose import DECOMPOSITIONS, FLOATS_ONLY
from foothill.graph.nodes import Assembly, Extern, Given, Map, Node, Result, Strided, Write, copy
from foothill.graph.options import Options
from foothill.graph.results import Layout
from foothill.graph.trace import Call, Symbol, Trace, find, replace
from foothill.kernel.pointwise import DTYPES
from foothill.ops.registry import LOWERINGS
from foothill.runtime.internals import OpOverload, schema_of
from foothill.runtime.tape import View, may_overlap

_CASTS = (torch.ops.aten.copy, torch.ops.aten.fill, torch.ops.aten.masked_fill)  # they promote no type


def build(trace: Trace, given: Mapping[int, View], options: Options) -> tuple[list[Node], Any]:
    """The nodes that matter, in order, and the trace's result as views of them. `given` has a view for each storage."""
    builder = _Builder(options, {storage: node_of(view) for storage, view in given.items()})
    for call in trace.calls:
        builder.add(call)
    result = replace(trace.result, Symbol, builder.view)
    return needed(builder.effects, find(result, Strided)), result


def node_of(view: View) -> Node:
    return Given(dtype=view.dtype, shape=view.shape, strides=view.strides, memory=view)


def needed(effects: Sequence[Node], outputs: Sequence[Strided]) -> list[Node]:
    for output in outputs:
        output.node.is_output = output.node.is_kept = True
    seen: set[Node] = set()
    pending = [*effects, *(output.node for output in outputs)]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [node.call] if isinstance(node, Result) else [tensor.node for tensor in node.inputs]
    return sorted(seen, key=lambda node: node.position)


def materialised(value: Strided, layout: Layout, since: int) -> Node:
    """A node of its own with this layout. If `value` is all of a node made after position `since`, that will do."""
    if value.shape != layout.shape:
        value = value.reshape(layout.shape) if value.numel == math.prod(layout.shape) else value.expand(layout.shape)
    node = value.node
    if isinstance(node, Map | Assembly) and node.position > since and value == node.whole():
        changes_rounding = node.dtype != layout.dtype and (node.is_exact or isinstance(node, Assembly))
        if not changes_rounding and node.dtype.is_floating_point == layout.dtype.is_floating_point:
            node.dtype, node.strides = layout.dtype, layout.strides
            return node
    return copy(value, layout.dtype, layout.strides).node


@functools.cache
def _out_of_place(op: OpOverload) -> OpOverload | None:
    """The operator that returns what `op` writes to its first argument."""
    name, _, overload = op.name().removeprefix("aten::").partition(".")
    if op.namespace != "aten" or not name.endswith("_") or name.endswith("__"):
        return None
    return getattr(getattr(torch.ops.aten, name[:-1], None), overload or "default", None)


def _is_fusible(item: Any) -> bool:
    if isinstance(item, Strided):
        return item.dtype in DTYPES and item.node.dtype in DTYPES and all(item.shape)
    return not isinstance(item, complex) and not (isinstance(item, int) and abs(item) >= 1 << 63)


class _Builder:
    def __init__(self, options: Options, contents: dict[int, Node]) -> None:
        self.effects: list[Node] = []
        self._options = options
        self._contents = contents  # what each storage holds now

    def view(self, symbol: Symbol) -> Strided:
        tensor = Strided(self._contents[symbol.storage], *symbol.layout)
        if tensor.dtype != tensor.node.dtype:
            tensor.kept().exactly()
        return tensor

    def add(self, call: Call) -> None:
        args, kwargs = replace((call.args, call.kwargs), Symbol, self.view)
        fuses = self._options.fuse and schema_of(call.op).name not in self._options.unfused
        if not (fuses and self._fuse(call, args, kwargs)):
            self._leave(call, args, kwargs)

    def _fuse(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        op = (_out_of_place(call.op) or call.op) if call.written else call.op
        in_place = op is not call.op
        if op not in DECOMPOSITIONS or (call.written and not in_place):
            return False
        if op.overloadpacket in FLOATS_ONLY and not args[0].dtype.is_floating_point:
            return False
        first = call.written[0] if in_place else call.results[0]
        assert first is not None
        out = first.layout
        if out.dtype in DTYPES and not all(out.shape) and op is torch.ops.aten.new_empty.default:
            self._bind_all(call, [None])
            return True
        if out.dtype not in DTYPES or not all(out.shape):
            return False
        operands = [item for item in args[0] if item.numel] if op is torch.ops.aten.cat.default else args
        if not all(map(_is_fusible, find((operands, kwargs), (Strided, complex, int)))):
            return False
        if may_overlap(out.shape, out.strides) if in_place else not strides.is_dense(out.shape, out.strides):
            return False
        if (
            in_place
            and any(item.dtype != out.dtype for item in find(args, Strided))
            and op.overloadpacket not in _CASTS
        ):
            return False  # torch computes in the promoted type, which the result does not show
        since = Node().position
        values = DECOMPOSITIONS[op](out, *args, **kwargs)
        if values is NotImplemented:
            return False
        if in_place:
            self._write(first, values, since)
        elif isinstance(values, Strided):
            self._contents[first.storage] = materialised(values, out, since)
        else:
            self._bind_all(call, values)
        return True

    def _bind_all(self, call: Call, values: Sequence[Strided | None]) -> None:
        """None stands for a result that is empty."""
        for symbol, value in zip(call.results, values, strict=True):
            assert symbol is not None
            dtype, shape, steps, _ = symbol.layout
            if value is None:
                self._contents[symbol.storage] = Assembly(dtype=dtype, shape=shape, strides=steps)
            else:
                self._contents[symbol.storage] = materialised(value, symbol.layout, Node().position)

    def _write(self, symbol: Symbol, value: Strided, since: int) -> None:
        target, (dtype, shape, steps, _) = self.view(symbol), symbol.layout
        node = target.node
        covers = target.numel == node.numel and dtype == node.dtype and strides.is_dense(shape, steps)
        if covers and not isinstance(node, Given) and strides.is_dense(node.shape, node.strides):
            self._contents[symbol.storage] = materialised(value, symbol.layout, since)
            return
        source = materialised(value, Layout(dtype, shape, strides.dense(shape, strides.order_of(steps)), 0), since)
        node.is_written = node.is_kept = True
        self.effects.append(Write(inputs=[source.whole(), target], writes=True))

    def _leave(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        op, inputs = call.op, find((args, kwargs), Strided)
        written = [self._contents[symbol.storage] for symbol in call.written]
        overlaps = sum(tensor.node in written for tensor in inputs) > len(set(written))
        lowers = (self._options.fuse or call.device.type == "npu") and not overlaps
        extern = Extern(
            inputs=inputs,
            op=op,
            args=args,
            kwargs=kwargs,
            lowering=LOWERINGS.get(op) if lowers else None,
            writes=bool(written),
        )
        for node in written:
            node.is_written = node.is_kept = True
        for symbol in call.results:
            result = None
            if symbol is not None:
                dtype, shape, steps, _ = symbol.layout
                result = self._contents[symbol.storage] = Result(dtype=dtype, shape=shape, strides=steps, call=extern)
            extern.results.append(result)
        if written or not any(call.results) or op.namespace != "aten" or _draws(op):
            self.effects.append(extern)


@functools.cache
def _draws(op: OpOverload) -> bool:
    """A random operator moves the generator on, even if its result is not used."""
    return torch.Tag.nondeterministic_seeded in op.tags

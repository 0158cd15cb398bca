"""Traces an FX graph for one set of arguments, and makes the function that replays it."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from foothill.graph import log
from foothill.graph.checking import Checked
from foothill.graph.composition import inlined_compositions
from foothill.graph.lower import lower_trace
from foothill.graph.options import Options
from foothill.graph.results import Layout
from foothill.graph.shapes import Untraceable
from foothill.graph.trace import Symbol, Trace, find, layout_of, record, replace
from foothill.kernel.target import for_device
from foothill.runtime.internals import below_autograd, schema_of, set_deterministic_algorithms, set_grad_enabled
from foothill.runtime.replay import Replay
from foothill.runtime.schemas import touches_every_element
from foothill.runtime.tape import TapeBuilder, Touch, View, may_overlap


class Stuck(Exception):
    """This node must run in Python."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node


def trace_graph(module: fx.GraphModule, args: Sequence[Any], device: torch.device, options: Options) -> Trace:
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    grad_modes = [torch.is_grad_enabled()]
    checked = Checked()

    def run(*placeholders: torch.Tensor) -> Any:
        for placeholder, tensor in zip(placeholders, tensors, strict=True):
            placeholder.requires_grad = tensor.requires_grad  # matmul, for one, picks its kernel by this
        pending = iter(placeholders)
        with torch.set_grad_enabled(grad_modes[0]):
            given = [next(pending) if isinstance(arg, torch.Tensor) else arg for arg in args]
            result = _interpret(module, given, checked)
            grad_modes.append(torch.is_grad_enabled())
        return result

    inlined = inlined_compositions() if options.fuse else {torch.ops.aten.rms_norm.default: _kept_whole}
    if options.unfused:
        inlined = {op: function for op, function in inlined.items() if schema_of(op).name not in options.unfused}
    trace = record(run, [(tensor.device, layout_of(tensor)) for tensor in tensors], device, inlined, checked)
    trace.checked = checked
    trace.leaves_grad_mode = grad_modes[1] if grad_modes[1] != grad_modes[0] else None
    return trace


def _kept_whole(*args: Any, **kwargs: Any) -> Any:
    """For a composite operator that an eager call runs as one kernel, and so with other bits than its pieces."""
    return NotImplemented


def _interpret(module: fx.GraphModule, args: Sequence[Any], checked: Checked) -> Any:
    values: dict[fx.Node, Any] = {}
    pending = iter(args)
    entered: list[Any] = []  # autocast and inference mode, which must be left if the run stops half way
    try:
        for node in module.graph.nodes:
            if node.op == "placeholder":
                values[node] = next(pending)
                continue
            positional, named = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return positional[0]
            checked.enter(node)
            try:
                values[node] = _evaluate(module, node, positional, named)
            except Untraceable:
                raise Stuck(node) from None
            if isinstance(values[node], torch.autocast | torch.inference_mode):
                entered.append(values[node])
            elif positional and isinstance(positional[0], torch.autocast | torch.inference_mode):
                entered.remove(positional[0])
    finally:
        with contextlib.ExitStack() as leaving:
            for context in entered:
                leaving.push(context)


def call_whole(function: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """Calls a function of the graph. Autograd would show the trace only the pieces of an RMSNorm."""
    with below_autograd() if function in (torch.rms_norm, torch.nn.functional.rms_norm) else contextlib.nullcontext():
        return function(*args, **kwargs)


def _evaluate(module: fx.GraphModule, node: fx.Node, args: Sequence[Any], kwargs: Any) -> Any:
    if node.target is set_deterministic_algorithms:
        raise Untraceable("a replay would not change the setting")
    if callable(node.target):
        return call_whole(node.target, args, kwargs)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    attribute = functools.reduce(getattr, node.target.split("."), module)
    return attribute if node.op == "get_attr" else attribute(*args, **kwargs)


def _mark_whole_inputs(trace: Trace, inputs: Sequence[View]) -> None:
    """Finds the inputs that some call takes whole, so that any part of them can race with the graph."""
    for call in trace.calls:
        for symbol in find((call.args, call.kwargs), Symbol) if touches_every_element(call.op) else ():
            if symbol.storage < len(inputs) and _has_every_element(symbol.layout, view := inputs[symbol.storage]):
                view.slot.surely |= Touch.WRITES_ALL if symbol in call.written else Touch.READS_ALL


def _has_every_element(layout: Layout, view: View) -> bool:
    return layout.dtype == view.dtype and math.prod(layout.shape) == view.numel and not may_overlap(*layout[1:3])


def make_runner(
    trace: Trace, tensors: Sequence[torch.Tensor], device: torch.device, options: Options, in_python: Callable[..., Any]
) -> Callable[..., Any]:
    """A function of the graph's tensors. `in_python` serves the calls in which a written input overlaps another."""
    builder = TapeBuilder()
    for tensor in tensors:
        view = builder.input(tensor.dtype, tensor.shape, tensor.stride())
        is_parameter = isinstance(tensor, torch.nn.Parameter) and not tensor.is_cpu  # only the device counts writes
        is_trained = options.trains and tensor.requires_grad
        view.slot.is_weight = options.fuse and options.keep_weights and is_parameter and not is_trained
    for call in trace.calls:
        for symbol in call.written:
            if symbol.storage < len(tensors):
                builder.inputs[symbol.storage].slot.is_weight = False
    _mark_whole_inputs(trace, builder.inputs)
    with for_device(device):
        views: list[View] = find(lower_trace(builder, trace, builder.inputs, options), View)
    symbols: list[Symbol] = find(trace.result, Symbol)
    tape = builder.finish(views)
    log.write(options.log_folder, trace, tape)

    def overlapping(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(find(in_python(*inputs), torch.Tensor))

    replay = Replay(tape, device, output_devices=[symbol.device for symbol in symbols], overlapping=overlapping)
    is_flat = isinstance(trace.result, list | tuple) and list(trace.result) == symbols
    if is_flat and trace.leaves_grad_mode is None and all(symbol.storage >= len(tensors) for symbol in symbols):
        return replay
    return _Rebuilding(replay, trace)


class _Rebuilding:
    """A replay whose result holds more than fresh tensors."""

    def __init__(self, replay: Replay, trace: Trace) -> None:
        self.tape, self._replay = replay.tape, replay
        self._result, self._inputs, self._grad_mode = trace.result, trace.inputs, trace.leaves_grad_mode

    def __call__(self, *inputs: torch.Tensor) -> Any:
        outputs = iter(self._replay(*inputs))
        if self._grad_mode is not None:
            set_grad_enabled(self._grad_mode)

        def rebuild(symbol: Symbol) -> torch.Tensor:
            output = next(outputs)
            if symbol.storage >= len(inputs) or symbol.layout.dtype != inputs[symbol.storage].dtype:
                return output
            base = inputs[symbol.storage]
            if symbol is self._inputs[symbol.storage]:
                return base
            # A real view shares its base's version counter, which autograd relies on.
            _, shape, strides, offset = symbol.layout
            return base.detach().as_strided(shape, strides, base.storage_offset() + offset)

        return replace(self._result, Symbol, rebuild)

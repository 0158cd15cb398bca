"""The `torch.compile` backend. Each new set of shapes, strides, types and scalars gets a tape of its own."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from foothill.card import chips, report
from foothill.graph import checking, saved
from foothill.graph.capture import Stuck, make_runner, trace_graph
from foothill.graph.options import Options
from foothill.graph.split import changing_part, example, split, stage_starts
from foothill.graph.trace import CPU, find, is_plain
from foothill.runtime.garbage import collector_paused
from foothill.runtime.internals import (
    aot_autograd,
    boxed,
    donate_no_buffers,
    forget_compiled_code,
    is_view,
    is_wrapper_subclass,
    partitioners,
    preserving_dispatch_keys,
    suggest_memory_format,
)
from foothill.runtime.replay import Selector, resolve_device

TAPES_KEPT = 64  # for each graph
MOST_NODES = 100_000  # of a graph
Runner = Callable[..., Any]


@collector_paused()  # its passes over all of torch's objects would take over a third of a large graph's time
def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Runner:
    """Compile a graph from Dynamo."""
    if (count := len(module.graph.nodes)) > MOST_NODES:
        raise ValueError(
            f"this graph has {count:,} nodes, and the limit is {MOST_NODES:,}. "
            "Compile the block or the loop body that repeats, and not the whole."
        )
    findings = checking.whole_findings(module.graph, example)
    return checking.reporting(_compile_graph(module, inputs, options), findings, module.graph)


chips.on_change.append(forget_compiled_code)  # each graph was checked against the rules of one chip


def _compile_graph(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Runner:
    _read_scalars_first(module)
    device = device_of(module.graph)
    if not _needs_aot_autograd(module.graph, inputs):
        return _compile(module, device, options)

    from functorch.compile import make_boxed_func

    def compile_functional(graph: fx.GraphModule, _: Any, trains: bool = True, in_stages: bool = False) -> Runner:
        _allow_any_strides(graph, options)
        starts = stage_starts(graph.graph) if in_stages else ()
        run = _compile(graph, device, dataclasses.replace(options, trains=trains), autocast=False, starts=starts)
        return boxed(run) if starts else make_boxed_func(run)

    def compile_forward(graph: fx.GraphModule, inputs: Any) -> Runner:
        donate_no_buffers()  # or `retain_graph` is refused, unless it comes with the call that compiles the backward
        return compile_functional(graph, inputs)

    compiler = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=functools.partial(compile_functional, in_stages=True),
        inference_compiler=functools.partial(compile_functional, trains=False),
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )
    return compiler(module, inputs)


def _allow_any_strides(module: fx.GraphModule, options: Options) -> None:
    """The strides that AOTAutograd assumed may not be the real ones."""
    aten = torch.ops.aten
    replacements: dict[Any, Any] = dict.fromkeys((aten.view.default, aten._unsafe_view.default), aten.reshape.default)
    if not options.fuse:  # fused, they take any layout
        replacements[aten.native_group_norm.default] = _group_norm
        replacements[aten.native_group_norm_backward.default] = _group_norm_backward
    for node in module.graph.nodes:
        node.target = replacements.get(node.target, node.target)
    module.recompile()


def _group_norm(x: torch.Tensor, *others: Any) -> Any:
    return torch.ops.aten.native_group_norm.default(x.contiguous(memory_format=suggest_memory_format(x)), *others)


def _group_norm_backward(gradient: torch.Tensor, x: torch.Tensor, *others: Any) -> Any:
    gradient, x = (tensor.contiguous(memory_format=suggest_memory_format(x)) for tensor in (gradient, x))
    return torch.ops.aten.native_group_norm_backward.default(gradient, x, *others)


def _partition(joint: fx.GraphModule, inputs: Any, **settings: Any) -> Any:
    """torch can rewind only its own devices' generators, so a checkpoint saves what random operators return."""
    from torch.utils.checkpoint import CheckpointPolicy

    for node in joint.graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random and partitioners().must_recompute(node):
            for result in (node, *(user for user in node.users if user.target is operator.getitem)):
                result.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return partitioners().default_partition(joint, inputs, **settings)


def device_of(graph: fx.Graph) -> torch.device:
    """The first npu that the graph uses, or else the CPU."""
    tensors = (tensor for node in graph.nodes for tensor in find(example(node), torch.Tensor))
    return next((resolve_device(tensor.device) for tensor in tensors if tensor.device.type == "npu"), CPU)


def _read_scalars_first(module: fx.GraphModule) -> None:
    """Dynamo passes a float that changes as a tensor. Reading it first leaves the rest of the graph in one piece."""
    placeholders = module.graph.find_nodes(op="placeholder")
    for node in module.graph.find_nodes(op="call_method", target="item"):
        if getattr(node.args[0].meta.get("grapharg"), "pass_arg_as_tensor", False):
            placeholders[-1].append(node)
    module.recompile()


def _needs_aot_autograd(graph: fx.Graph, inputs: Sequence[Any]) -> bool:
    """It takes seconds on a large model, so only gradients, tensor subclasses and function transforms go through it."""
    if any(map(is_wrapper_subclass, inputs)):
        return True
    for node in graph.nodes:
        if "_functorch" in (getattr(node.target, "__module__", None) or ""):
            return True
        if node.op == "output":
            made = [source for source in node.all_input_nodes if source.op != "placeholder"]
            tensors = find([example(source) for source in made], torch.Tensor)
            if any(tensor.requires_grad and (torch.is_grad_enabled() or not is_view(tensor)) for tensor in tensors):
                return True
        elif node.op != "placeholder" and any(t.grad_fn is not None for t in find(example(node), torch.Tensor)):
            return True
    return False


def _compile(
    module: fx.GraphModule,
    device: torch.device,
    options: Options,
    autocast: bool = True,
    starts: Collection[fx.Node] = (),
) -> Runner:
    def compile_segment(segment: fx.GraphModule) -> Runner:
        return Selector(_Capturer(segment, device, options, autocast), TAPES_KEPT)

    changing = changing_part(module.graph)
    return split(module, (), changing, compile_segment, starts) if changing or starts else compile_segment(module)


class _Capturer:
    """Answers a selector's misses."""

    def __init__(self, module: fx.GraphModule, device: torch.device, options: Options, autocast: bool) -> None:
        self._module, self._device, self._options, self._autocast = module, device, options, autocast
        self._in_segments: Runner | None = None
        self._is_first = True

    @collector_paused()
    def __call__(self, *args: Any) -> Runner:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        template = [torch.Tensor if isinstance(arg, torch.Tensor) else arg for arg in args]
        in_python = functools.partial(_call_with, self._module.forward, template)
        if not all(map(is_plain, tensors)):
            return in_python
        if self._in_segments is None:
            try:
                trace = self._trace(args)
                runner = make_runner(trace, tensors, self._device, self._options, in_python)
                report.note_operators(trace.checked.operators)
                return checking.reporting(runner, trace.checked.findings, self._module.graph)
            except Stuck as stuck:
                self._in_segments = self._split_at(stuck.node)
        return functools.partial(_call_with, self._in_segments, template)

    def _trace(self, args: Sequence[Any]) -> Any:
        trace = functools.partial(trace_graph, self._module, args, self._device, self._options)
        is_first, self._is_first = self._is_first, False
        with preserving_dispatch_keys():
            if not self._autocast:
                for device_type in {"cpu", self._device.type}:
                    torch.set_autocast_enabled(device_type, False)
            return saved.cached(self._module, args, self._options, trace) if is_first else trace()

    def _split_at(self, stuck: fx.Node) -> Runner:
        def compile_segment(segment: fx.GraphModule) -> Runner:
            return Selector(_Capturer(segment, self._device, self._options, self._autocast), TAPES_KEPT)

        # Other calls of such an operator would get stuck too, each at the price of another trace.
        needs_values = stuck.meta.get("unbacked_bindings") or stuck.target == "item"
        again = needs_values or getattr(stuck.target, "namespace", "aten") != "aten"
        alike = [node for node in self._module.graph.nodes if again and node.target == stuck.target]
        return split(self._module, {stuck, *alike}, (), compile_segment)


def _call_with(function: Runner, template: Sequence[Any], *tensors: torch.Tensor) -> Any:
    pending = iter(tensors)
    return function(*[next(pending) if item is torch.Tensor else item for item in template])

"""Traces on disk, keyed by Dynamo's graph, so that a later process need not run the graph to find its operators."""

import io
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

import foothill
from foothill.card import checks, chips, faults, rules
from foothill.graph.options import Options
from foothill.graph.trace import Trace, layout_of
from foothill.kernel import cache
from foothill.runtime.backing import is_gpu
from foothill.runtime.internals import OpOverload, OpOverloadPacket, allowed_attention_backends, outside_device_name
from foothill.runtime.schemas import operator_named

SMALLEST_SAVED = 50  # nodes; a smaller graph is traced as quickly as it is read
_OUR_NAMESPACES = ("aten", "prims", "npu", "mindiesd", "ops_multimodal_fusion")
_LAYOUTS_AND_FORMATS = (torch.layout, torch.memory_format)


def cached(module: fx.GraphModule, args: Sequence[Any], options: Options, trace: Callable[[], Trace]) -> Trace:
    nodes = module.graph.nodes
    are_plain = all(isinstance(arg, torch.Tensor | int | float) for arg in args)
    if len(nodes) < SMALLEST_SAVED or not are_plain or not all(map(_is_known_by_name, nodes)):
        return trace()
    made: list[Trace] = []

    def build() -> bytes:
        made.append(trace())
        _Pickler(stream := io.BytesIO()).dump(made[0])
        return stream.getvalue()

    content = cache.cached("graphs", _key(module, args, options), build)
    return made[0] if made else pickle.loads(content)


def _is_known_by_name(node: fx.Node) -> bool:
    """Whether the graph's text and the versions of torch and foothill say all that the node does."""
    if node.op in ("get_attr", "call_module"):
        return False
    if isinstance(node.target, OpOverload | OpOverloadPacket):
        return str(node.target).partition(".")[0] in _OUR_NAMESPACES
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    return isinstance(node.target, str) or package in ("torch", "_operator", "math", "builtins")


def _key(module: fx.GraphModule, args: Sequence[Any], options: Options) -> str:
    described = [(a.device, layout_of(a), a.requires_grad) if isinstance(a, torch.Tensor) else a for a in args]
    autocast = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in _device_types()]
    attention = allowed_attention_backends()
    state = (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), autocast, attention)
    card = (faults.is_on(rules.DOUBLE_CAST), checks.device.jit_compile())
    switches = (torch.are_deterministic_algorithms_enabled(), torch.backends.mkldnn.enabled, card)
    code = (torch.__version__, cache.source_digest(Path(foothill.__file__).parent), module.code)
    devices = (chips.current().key, is_gpu(), "npu" in _device_types() and torch.accelerator.current_device_index())
    return repr((code, described, state, switches, devices, options.fuse, sorted(options.unfused)))


def _device_types() -> tuple[str, ...]:
    return ("cpu", "npu") if outside_device_name() == "npu" else ("cpu",)


def _tensor(dtype: torch.dtype, shape: Any, strides: Any, device: torch.device, values: Any) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(
        torch.tensor(values, dtype=dtype).view(shape)
    )


def _torch_attribute(name: str) -> Any:
    return getattr(torch, name)


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, OpOverload):
            return operator_named, (item.name(),)
        if isinstance(item, torch.Tensor):  # a literal of the graph
            return _tensor, (item.dtype, tuple(item.shape), item.stride(), item.device, item.tolist())
        if isinstance(item, _LAYOUTS_AND_FORMATS):
            return _torch_attribute, (str(item).removeprefix("torch."),)
        return NotImplemented

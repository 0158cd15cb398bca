"""`torch.compile(model, backend=MindieSDBackend())`, and its settings."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from foothill.graph.options import Options

__all__ = ["CompilationConfig", "MindieSDBackend"]


@dataclasses.dataclass
class FusionPatterns:
    """Fusion here is general, so a switch that is off keeps its pattern's operators out of fused kernels."""

    enable_rms_norm: bool = True
    enable_rope: bool = True
    enable_adalayernorm: bool = True
    enable_fast_gelu: bool = True
    enable_mul_add: bool = True


_OPERATORS = {
    "enable_rms_norm": ("aten::rms_norm", "aten::rsqrt", "npu::npu_rms_norm", "npu::npu_add_rms_norm"),
    "enable_rope": ("aten::stack", "aten::cat", "npu::npu_rotary_mul"),
    "enable_adalayernorm": ("aten::native_layer_norm", "mindiesd::adaln", "mindiesd::layernorm"),
    "enable_fast_gelu": ("aten::gelu", "npu::npu_fast_gelu"),
    "enable_mul_add": ("aten::mul", "mindiesd::muls_add"),
}


class CompilationConfig:
    """The class attributes are the settings. Each graph reads them when it is compiled."""

    aclgraph_only: bool = False  # replay with no fusion, for eager's bits
    aclgraph_with_compile: bool = False  # fuse and replay, as by default; it overrides aclgraph_only
    safe_output_mode: bool = True  # False allows a replay to overwrite earlier outputs, which none here does
    enable_freezing: bool = True  # keep what is computed from a parameter alone until the parameter changes
    graph_log_url: str | None = None  # a folder, which gets the operators and the steps of each tape
    fusion_patterns: FusionPatterns = FusionPatterns()

    def __init__(self) -> None:
        raise RuntimeError("CompilationConfig has only class attributes: set them on the class itself")


class MindieSDBackend:
    def __call__(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        from foothill.graph.backend import compile_graph  # the kernel compiler is slow to import

        config = CompilationConfig
        off = [names for switch, names in _OPERATORS.items() if not getattr(config.fusion_patterns, switch)]
        options = Options(
            fuse=config.aclgraph_with_compile or not config.aclgraph_only,
            unfused=frozenset().union(*off),
            keep_weights=config.enable_freezing,
            log_folder=config.graph_log_url,
        )
        return compile_graph(graph, example_inputs, options)

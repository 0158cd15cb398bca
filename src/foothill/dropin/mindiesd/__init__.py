"""MindIE-SD's layers, caches and quantisation for diffusion models, on foothill's kernels."""

import importlib
from typing import TYPE_CHECKING, Any

import torch_npu  # noqa: F401
from mindiesd.cache_agent import CacheAgent, CacheConfig

if TYPE_CHECKING:
    from mindiesd.layers import (
        RMSNorm,
        attention_forward,
        attention_forward_varlen,
        fast_layernorm,
        get_activation_layer,
        layernorm_scale_shift,
        rotary_position_embedding,
        sparse_attention,
    )
    from mindiesd.quantization import TimestepManager, TimestepPolicyConfig, quantize

__all__ = [
    "CacheAgent",
    "CacheConfig",
    "RMSNorm",
    "TimestepManager",
    "TimestepPolicyConfig",
    "attention_forward",
    "attention_forward_varlen",
    "fast_layernorm",
    "get_activation_layer",
    "layernorm_scale_shift",
    "quantize",
    "rotary_position_embedding",
    "sparse_attention",
]


def __getattr__(name: str) -> Any:
    """The layers load at first use, since they define every fused operator, which takes a tenth of a second."""
    if name in (*__all__, "layers", "quantization"):
        for part in ("layers", "quantization"):
            module = importlib.import_module(f"mindiesd.{part}")
            globals().update({public: getattr(module, public) for public in module.__all__ if public in __all__})
        return globals()[name]
    raise AttributeError(f"module 'mindiesd' has no attribute {name!r}")

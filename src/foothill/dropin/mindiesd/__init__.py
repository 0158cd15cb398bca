"""MindIE-SD's layers, caches and quantisation for diffusion models, on foothill's kernels."""

import torch_npu  # noqa: F401
from mindiesd.cache_agent import CacheAgent, CacheConfig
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

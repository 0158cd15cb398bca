"""The layers of a diffusion transformer. Each checks its arguments and calls a fused operator."""

import torch
from mindiesd.layers.activation import get_activation_layer
from mindiesd.layers.flash_attn.attention_forward import attention_forward
from mindiesd.layers.flash_attn.attention_forward_varlen import attention_forward_varlen
from mindiesd.layers.flash_attn.sparse_flash_attn import sparse_attention
from mindiesd.layers.norm import RMSNorm, fast_layernorm, layernorm_scale_shift
from mindiesd.layers.rope import rotary_position_embedding

from foothill.fused import diffusion  # noqa: F401 (it defines torch.ops.mindiesd)

muls_add = torch.ops.mindiesd.muls_add.default

__all__ = [
    "RMSNorm",
    "attention_forward",
    "attention_forward_varlen",
    "fast_layernorm",
    "get_activation_layer",
    "layernorm_scale_shift",
    "muls_add",
    "rotary_position_embedding",
    "sparse_attention",
]

"""RMSNorm, LayerNorm, and LayerNorm modulated by a scale and a shift."""

import torch
from mindiesd._checks import check_choice, check_tensor, check_type
from mindiesd.utils.exception import ParametersInvalid
from torch import Tensor, nn

from foothill.fused.norms import rms_norm


class RMSNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size))
        self.variance_epsilon = eps

    def forward(self, hidden_states: Tensor, if_fused: bool = True) -> Tensor:
        check_tensor("hidden_states", hidden_states, 2, 3, 4, 5, 6, 7, 8)
        if if_fused:
            return torch.ops.npu.npu_rms_norm.default(hidden_states, self.weight, self.variance_epsilon)[0]
        # Unlike the fused operator, MindIE-SD's plain form lets the weight widen the result.
        dtype = torch.promote_types(hidden_states.dtype, self.weight.dtype)
        return rms_norm(hidden_states, self.weight, self.variance_epsilon)[0].to(dtype)


def fast_layernorm(norm: nn.LayerNorm, x: Tensor, impl_mode: int = 0, fused: bool = True) -> Tensor:
    """Apply `norm`. The card trades precision for speed in modes 1 and 2; here every mode computes in float32."""
    check_type("norm", norm, nn.LayerNorm)
    check_type("x", x, Tensor)
    check_type("fused", fused, bool)
    check_choice("impl_mode", impl_mode, (0, 1, 2))
    if impl_mode == 2 and any(part is not None and part.dtype != torch.float16 for part in (x, norm.weight, norm.bias)):
        raise ParametersInvalid("impl_mode 2 needs x and the parameters of norm to be float16.")
    if not fused:
        return norm(x)
    return torch.ops.mindiesd.layernorm.default(x, norm.normalized_shape, norm.weight, norm.bias, norm.eps)


def layernorm_scale_shift(
    layernorm: nn.LayerNorm, x: Tensor, scale: Tensor, shift: Tensor, fused: bool = True
) -> Tensor:
    """layernorm(x)·(1 + scale) + shift, where x is [B, S, H] and the others are [B, H], [B, 1, H] or [B, S, H]."""
    check_type("layernorm", layernorm, nn.LayerNorm)
    check_type("fused", fused, bool)
    check_tensor("x", x, 3)
    batch, tokens, width = x.shape
    for name, tensor in (("scale", scale), ("shift", shift)):
        check_tensor(name, tensor, 2, 3)
        fits_tokens = tensor.ndim == 2 or tensor.shape[1] == 1 or tensor.shape[1] == tokens
        if tensor.shape[0] != batch or tensor.shape[-1] != width or not fits_tokens:
            raise ParametersInvalid(
                f"{name} must be [B, H], [B, 1, H] or [B, S, H] for x of shape {list(x.shape)}, "
                f"but got {list(tensor.shape)}."
            )
    if not fused:
        scale, shift = (tensor[:, None] if tensor.ndim == 2 else tensor for tensor in (scale, shift))
        return layernorm(x) * (1 + scale) + shift
    if layernorm.normalized_shape != (width,):
        raise ParametersInvalid(
            f"layernorm must cover the last dimension of x, [{width}], but covers {list(layernorm.normalized_shape)}."
        )
    return torch.ops.mindiesd.adaln.default(x, scale, shift, layernorm.weight, layernorm.bias, layernorm.eps)

"""Activations, plain and gated."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from foothill.fused.checks import FLOATS, check_broadcast, check_choice, check_dim, check_tensor, require, unbuilt
from foothill.fused.define import fused_op
from foothill.fused.schema import Written


def halves(name: str, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The two halves of `x` along `dim`, in at least float32."""
    size = x.shape[check_dim("dim", dim, x.ndim)]
    require(size % 2 == 0, f"{name} must have an even size along dim {dim}, but has shape {list(x.shape)}")
    wide = torch.promote_types(x.dtype, torch.float32)
    return x.narrow(dim, 0, size // 2).to(wide), x.narrow(dim, size // 2, size // 2).to(wide)


@fused_op("fast_gelu", differentiable=True)
@fused_op(differentiable=True)
def npu_fast_gelu(self: Tensor) -> Tensor:
    """x·sigmoid(1.702x)."""
    check_tensor("self", self, FLOATS, range(9))
    x = self.float()
    return (x * torch.sigmoid(1.702 * x)).to(self.dtype)


@fused_op(differentiable=True)
def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    """SiLU of the first half, times the second half."""
    check_tensor("self", self, FLOATS, range(1, 9))
    gate, up = halves("self", self, dim)
    return (F.silu(gate) * up).to(self.dtype)


# diffusers calls this one whenever torch_npu is installed, wherever its tensors are.
@fused_op(differentiable=True, takes_cpu=True)
def npu_geglu(self: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False) -> tuple[Tensor, Tensor]:
    """One half times the GELU of the other, and that GELU."""
    check_tensor("self", self, (*FLOATS, torch.float64))
    check_choice("approximate", approximate, (0, 1))
    left, right = halves("self", self, dim)
    gate, up = (left, right) if activate_left else (right, left)
    gelu = F.gelu(gate, approximate="tanh" if approximate else "none")
    return (up * gelu).to(self.dtype), gelu.to(self.dtype)


@fused_op()
def npu_clipped_swiglu(
    x: Tensor, *, group_index: Tensor | None = None, dim: int = -1, alpha: float = 1.702, limit: float = 7.0,
    bias: float = 1.0, interleaved: bool = True,
) -> Tensor:  # fmt: skip
    """a·sigmoid(alpha·a)·(b + bias) of clamped inputs. Rows beyond the sum of `group_index` are zero."""
    check_tensor("x", x, FLOATS)
    check_tensor("group_index", group_index, [torch.int64], [1])
    dim = check_dim("dim", dim, x.ndim)
    gate, up = halves("x", x, dim)
    if interleaved:
        gate, up = (part.float() for part in x.unflatten(dim, (x.shape[dim] // 2, 2)).unbind(dim + 1))
    gate = gate.clamp(max=limit)
    y = gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + bias)
    if group_index is not None:
        rows = torch.arange(x.shape[:dim].numel(), device=x.device).view(*x.shape[:dim], *[1] * (x.ndim - dim))
        y = torch.where(rows < group_index.sum(), y, 0.0)
    return y.to(x.dtype)


@fused_op(differentiable=True)
def npu_gelu(self: Tensor, *, approximate: str = "none") -> Tensor:
    """GELU."""
    check_tensor("self", self, FLOATS)
    check_choice("approximate", approximate, ("none", "tanh"))
    return F.gelu(self.float(), approximate=approximate).to(self.dtype)


@fused_op()
def npu_gelu_mul(input: Tensor, *, approximate: str = "none") -> Tensor:
    """GELU of the first half, times the second half."""
    check_tensor("input", input, FLOATS)
    check_choice("approximate", approximate, ("none", "tanh"))
    gate, up = halves("input", input, -1)
    return (F.gelu(gate, approximate=approximate) * up).to(input.dtype)


@fused_op(differentiable=True)
def npu_silu(self: Tensor) -> Tensor:
    """SiLU."""
    check_tensor("self", self, FLOATS)
    return F.silu(self.float()).to(self.dtype)


@fused_op(differentiable=True)
def npu_scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float = 1.0, fixed_triu_mask: bool = False) -> Tensor:
    """The softmax of x·scale, with -10000 wherever the mask is True."""
    check_tensor("x", x, FLOATS, [4])
    check_tensor("mask", mask, [torch.bool])
    check_broadcast("mask", mask, x.shape)
    unbuilt(fixed_triu_mask=fixed_triu_mask)
    return (x.float() * scale).masked_fill(mask, -10000.0).softmax(-1).to(x.dtype)


@fused_op()
def npu_silu_(self: Written) -> Written:
    """SiLU, in place."""
    return self.copy_(npu_silu(self))


@fused_op(differentiable=True)
def npu_mish(self: Tensor) -> Tensor:
    """Mish."""
    check_tensor("self", self, FLOATS)
    return F.mish(self.float()).to(self.dtype)

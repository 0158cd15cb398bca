"""Activations, plain and gated."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from foothill.fused.checks import FLOATS, check_choice, check_dim, check_tensor, require
from foothill.fused.define import fused_op


def halves(name: str, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The two halves of `x` along `dim`, in at least float32."""
    size = x.shape[check_dim("dim", dim, x.ndim)]
    require(size % 2 == 0, f"{name} must have an even size along dim {dim}, but has shape {list(x.shape)}")
    wide = torch.promote_types(x.dtype, torch.float32)
    return x.narrow(dim, 0, size // 2).to(wide), x.narrow(dim, size // 2, size // 2).to(wide)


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

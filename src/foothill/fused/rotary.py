"""Rotary position embeddings."""

from __future__ import annotations

import torch
from torch import Tensor

from foothill.fused.checks import FLOATS, check_broadcast, check_choice, check_tensor, require
from foothill.fused.define import fused_op


def rope(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    """x·cos + rotate(x)·sin, with the dtype of `x`. `mode` says which elements of the last dimension are paired."""
    runs = {"half": 1, "quarter": 2, "interleave": x.shape[-1] // 2}[mode]
    multiple = 4 if mode == "quarter" else 2
    require(x.shape[-1] % multiple == 0, f"the last dimension must be a multiple of {multiple}, but is {x.shape[-1]}")

    def pairs(tensor: Tensor) -> tuple[Tensor, ...]:
        whole = tensor.expand(*tensor.shape[:-1], x.shape[-1])
        return tuple(part.float() for part in whole.unflatten(-1, (runs, 2, -1)).unbind(-2))

    (x1, x2), (cos1, cos2), (sin1, sin2) = pairs(x), pairs(cos), pairs(sin)
    rotated = [(x1 * cos1 - x2 * sin1).to(x.dtype), (x2 * cos2 + x1 * sin2).to(x.dtype)]
    return torch.stack(rotated, -2).flatten(-3)


@fused_op(differentiable=True)
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """x·r1 + rotate(x)·r2, where r1 holds the cosines and r2 the sines."""
    check_tensor("self", self, FLOATS, (3, 4))
    check_choice("rotary_mode", rotary_mode, ("half", "interleave"))
    for name, table in (("r1", r1), ("r2", r2)):
        check_tensor(name, table, FLOATS, [self.ndim])
        check_broadcast(name, table, self.shape)
    if rotate is None:
        return rope(self, r1, r2, rotary_mode)
    check_tensor("rotate", rotate, FLOATS, shape=[self.shape[-1]] * 2)
    x = self.float()
    return (x * r1.float() + (x @ rotate.float()) * r2.float()).to(self.dtype)

"""Rotary position embedding."""

import torch
from mindiesd._checks import check_choice, check_tensor, check_type
from mindiesd.utils.exception import ParametersInvalid
from torch import Tensor

from foothill.fused.rotary import rope

_MODES = {"rotated_half": "half", "rotated_interleaved": "interleave"}


def rotary_position_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    rotated_mode: str = "rotated_half",
    head_first: bool = False,
    fused: bool = True,
) -> Tensor:
    """x·cos + rotate(x)·sin. The tables are 4-D, or [S, D] for an x that is BSND, or BNSD if `head_first`."""
    check_tensor("x", x, 4)
    check_tensor("cos", cos, 2, 4)
    check_tensor("sin", sin, cos.ndim)
    check_choice("rotated_mode", rotated_mode, _MODES)
    check_type("head_first", head_first, bool)
    check_type("fused", fused, bool)
    if cos.ndim == 2:
        table = (x.shape[2 if head_first else 1], x.shape[3])
        if cos.shape != table or sin.shape != table:
            raise ParametersInvalid(
                f"cos and sin must be [S, D], which is {list(table)} for x of shape {list(x.shape)} and "
                f"head_first={head_first}, but got {list(cos.shape)} and {list(sin.shape)}."
            )
        shape = (1, 1, *table) if head_first else (1, table[0], 1, table[1])
        cos, sin = cos.view(shape), sin.view(shape)

    rotate = torch.ops.npu.npu_rotary_mul.default if fused else rope
    # MindIE-SD works in the type of the tables. The operator computes in float32 and rounds once, so float32
    # tables need no cast of x, in either direction.
    if cos.dtype in (x.dtype, torch.float32):
        return rotate(x, cos, sin, _MODES[rotated_mode])
    return rotate(x.to(cos.dtype), cos, sin, _MODES[rotated_mode]).to(x.dtype)

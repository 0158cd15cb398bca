"""Dense attention."""

import os
from typing import Any, NamedTuple

import torch
from mindiesd._checks import check_choice, check_type, warn_of_unknown
from mindiesd.layers.flash_attn.operands import HALVES, check_operands, visibility
from mindiesd.utils.get_platform import NPUDevice, get_npu_device
from torch import Tensor


class _Kernel(NamedTuple):
    """What one of the card's attention kernels accepts. Here they all run on the same code."""

    layouts: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...]
    chips: tuple[NPUDevice, ...]


_LAYOUTS = ("BNSD", "BSND", "BSH")
_KERNELS = {
    "fused_attn_score": _Kernel(_LAYOUTS, (*HALVES, torch.float32), (NPUDevice.A2, NPUDevice.A5)),
    "prompt_flash_attn": _Kernel(_LAYOUTS, HALVES, (NPUDevice.A2, NPUDevice.A5, NPUDevice.Duo)),
    "ascend_laser_attention": _Kernel(("BNSD",), HALVES, (NPUDevice.A2,)),
}
_SHORTEST_LASER_SEQUENCE = 2048


def attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    fused: bool = True,
    head_first: bool = False,
    **kwargs: Any,
) -> Tensor:
    """Attention over BSND tensors, or BNSD if `head_first`. A query attends where `attn_mask` is true."""
    heads, queries, keys = check_operands(query, key, value, head_first)
    check_type("fused", fused, bool)
    if scale is None:
        scale = query.shape[-1] ** -0.5
    check_type("scale", scale, float)
    warn_of_unknown("attention_forward", kwargs, ("opt_mode", "op_type", "layout"))
    visible = visibility(attn_mask, query.shape[0], heads, queries, keys)

    if fused and _has_kernel(query, min(queries, keys), kwargs):
        return torch.ops.mindiesd.attention.default(query, key, value, "BNSD" if head_first else "BSND", scale, visible)
    return _plain_attention(query, key, value, visible, scale, head_first)


def _has_kernel(query: Tensor, shortest: int, options: dict[str, Any]) -> bool:
    """Whether the card has a kernel for the call. If not, "runtime" falls back on PyTorch and the other modes raise."""
    mode = options.get("opt_mode", "runtime")
    check_choice("opt_mode", mode, ("runtime", "static", "manual"))
    chip = get_npu_device()
    on_chip = [name for name, kernel in _KERNELS.items() if chip in kernel.chips]
    if mode == "runtime":
        return not query.is_cpu and any(query.dtype in _KERNELS[name].dtypes for name in on_chip)

    name, layout = "prompt_flash_attn", "BNSD"
    if mode == "manual":
        override = os.environ.get("MINDIE_SD_FA_TYPE")
        name, layout = override or options.get("op_type", "fused_attn_score"), options.get("layout", "BNSD")
        if name == "ascend_laser_attention" and shortest < _SHORTEST_LASER_SEQUENCE:
            name = "fused_attn_score"
        check_choice("MINDIE_SD_FA_TYPE" if override else "op_type", name, on_chip)
    check_choice(f"The layout for {name}", layout, _KERNELS[name].layouts)
    check_choice(f"The dtype for {name}", query.dtype, _KERNELS[name].dtypes)
    return True


def _plain_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, scale: float, head_first: bool
) -> Tensor:
    dtype = torch.promote_types(query.dtype, torch.float32)
    q, k, v = ((x if head_first else x.transpose(1, 2)).to(dtype) for x in (query, key, value))
    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.transpose(2, 3) * scale
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    out = (torch._safe_softmax(scores, -1) @ v).to(query.dtype)  # zeros for a query that sees no key, as when fused
    return out if head_first else out.transpose(1, 2)

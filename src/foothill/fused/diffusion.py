"""The operators that MindIE-SD adds to the card's own, as `torch.ops.mindiesd`."""

from __future__ import annotations

import torch
from torch import Tensor

from foothill.fused.attention.core import Attention, attend
from foothill.fused.attention.layouts import check_heads, from_bnsd, join, spans, to_bnsd
from foothill.fused.attention.masks import UNLIMITED, Mask
from foothill.fused.checks import FLOATS, check_broadcast, check_choice, check_tensor, require
from foothill.fused.define import fused_op
from foothill.fused.dtypes import CARD_CODES
from foothill.fused.matmul import spread
from foothill.fused.norms import layer_norm
from foothill.fused.quantise import npu_dynamic_block_quant


@fused_op(namespace="mindiesd", differentiable=True, takes_cpu=True)
def muls_add(x: Tensor, y: Tensor, scale: float) -> Tensor:
    """x·scale + y, rounded once."""
    check_tensor("x", x, (*FLOATS, torch.float64))
    check_broadcast("y", y, x.shape)
    dtype = torch.promote_types(x.dtype, y.dtype)
    wide = torch.promote_types(dtype, torch.float32)
    return (x.to(wide) * scale + y.to(wide)).to(dtype)


@fused_op(namespace="mindiesd", differentiable=True)
def adaln(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """LayerNorm(x)·(1 + scale) + shift, where x is [B, S, H] and the others are [B, H] or broadcast to x."""
    check_tensor("x", x, FLOATS, [3])

    def modulation(name: str, tensor: Tensor) -> Tensor:
        check_tensor(name, tensor, FLOATS, (2, 3))
        tensor = tensor[:, None] if tensor.ndim == 2 else tensor
        check_broadcast(name, tensor, x.shape)
        return tensor.float()

    normalised = layer_norm(x.float(), [x.shape[-1]], weight, bias, epsilon)
    return (normalised * (1 + modulation("scale", scale)) + modulation("shift", shift)).to(x.dtype)


def _heads(query: Tensor, key: Tensor, value: Tensor, layout: str) -> list[Tensor]:
    check_tensor("query", query, FLOATS)
    check_tensor("key", key, [query.dtype])
    check_tensor("value", value, [query.dtype])
    heads = [to_bnsd(name, x, layout, 0) for name, x in (("query", query), ("key", key), ("value", value))]
    check_heads(heads[0], heads[1], heads[2], 768)
    return heads


@fused_op(namespace="mindiesd", differentiable=True)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: str,
    scale: float,
    visible: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """`npu_fusion_attention` without its softmax statistics, and with a mask that is true where a query attends."""
    check_choice("layout", layout, ("BNSD", "BSND"))
    query, key, value = _heads(query, key, value, layout)
    hidden = None
    if visible is not None:
        check_tensor("visible", visible, [torch.bool], shape=[None, None, query.shape[2], key.shape[2]])
        check_broadcast("visible", visible, [*query.shape[:3], key.shape[2]])
        hidden = ~visible
    mask = Mask(after=0 if causal else UNLIMITED, hidden=hidden)
    return from_bnsd(attend(Attention(query, key, value, scale, mask), layout).out, layout)


@fused_op(namespace="mindiesd")
def attend_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    chosen: Tensor,
    block_size: int,
    scale: float,
    visible: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """`attention` over BNSD tensors, within the `chosen` pairs of blocks: [B, N, query blocks, key blocks]."""
    query, key, value = _heads(query, key, value, "BNSD")
    check_tensor("visible", visible, [torch.bool], [4])
    bias = None if visible is None else torch.where(visible, query.new_zeros(()), -torch.inf)
    return torch.ops.foothill.flash_attention_in_blocks(query, key, value, bias, scale, causal, chosen, block_size)


@fused_op(namespace="mindiesd", differentiable=True, depends="lengths")
def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, query_ends: list[int], key_ends: list[int], scale: float, causal: bool
) -> Tensor:
    """Attention within each sequence of [T, N, D] tensors. A causal mask is aligned at the sequence's end."""
    query, key, value = _heads(query, key, value, "TND")
    require(len(query_ends) == len(key_ends), "query_ends and key_ends must have the same length")
    parts = []
    for rows, columns in zip(
        spans("query_ends", query_ends, query.shape[2]), spans("key_ends", key_ends, key.shape[2]), strict=True
    ):
        q, k, v = query[:, :, rows], key[:, :, columns], value[:, :, columns]
        mask = Mask(after=k.shape[2] - q.shape[2] if causal else UNLIMITED)
        parts.append(from_bnsd(attend(Attention(q, k, v, scale, mask), "TND").out, "TND"))
    return join(parts, 0, query.shape[2])


@fused_op(namespace="mindiesd")
def round_to_float8(x: Tensor, tokens: int) -> Tensor:
    """What remains of a BNSD tensor in float8_e4m3fn, with a scale for each block of `tokens` by 128 values."""
    check_tensor("x", x, ranks=[4])
    y, scale = npu_dynamic_block_quant(x.flatten(0, 1), dst_type=CARD_CODES["float8_e4m3fn"], row_block_size=tokens)
    scale = spread("scale", spread("scale", scale, 1, x.shape[2], tokens), 2, x.shape[3], 128)
    return (y.float() * scale).to(x.dtype).unflatten(0, x.shape[:2])

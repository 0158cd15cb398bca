"""Block-sparse attention: choose blocks of keys for each block of queries, and attend to those alone."""

from collections.abc import Sequence
from typing import Any

import torch
from mindiesd._checks import check_choice, check_type, warn_of_unknown
from mindiesd.layers.flash_attn import block_choice
from mindiesd.layers.flash_attn.operands import HALVES, check_operands, visibility
from mindiesd.utils.exception import ParametersInvalid
from torch import Tensor


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    is_causal: bool | None = False,
    head_num: int = 1,
    input_layout: str = "BNSD",
    inner_precise: int = 0,
    sparse_type: str | None = None,
    txt_len: int = 0,
    block_size: int = 128,
    latent_shape_q: Sequence[int] | None = None,
    latent_shape_k: Sequence[int] | None = None,
    keep_sink: bool | None = True,
    keep_recent: bool | None = True,
    cdf_threshold: float = 1.0,
    sparsity: float = 0.0,
    **kwargs: Any,
) -> Tensor:
    """Attention that skips about a `sparsity` share of its blocks, or none if `sparse_type` is None.

    A query attends where `attn_mask` is true. Softmax is computed in float32 for every `inner_precise`.
    """
    check_choice("input_layout", input_layout, ("BNSD", "BSND"))
    check_choice("sparse_type", sparse_type, (None, "rf_v2", "rf_v3", "ada_bsa"))
    check_type("inner_precise", inner_precise, int)
    warn_of_unknown("sparse_attention", kwargs)
    head_first = input_layout == "BNSD"
    heads, queries, keys = check_operands(q, k, v, head_first)
    if head_num != heads:
        raise ParametersInvalid(f"head_num is {head_num}, but q has {heads} heads in the layout {input_layout}.")
    visible = visibility(attn_mask, q.shape[0], heads, queries, keys)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    causal = bool(is_causal)
    if sparse_type is None:
        return torch.ops.mindiesd.attention.default(q, k, v, input_layout, scale, visible, causal)

    check_choice(f"The dtype for {sparse_type}", q.dtype, HALVES)
    if not isinstance(block_size, int) or block_size <= 0 or block_size % 128:
        raise ParametersInvalid(f"block_size must be a positive multiple of 128, but got {block_size!r}.")
    for name, share in (("sparsity", sparsity), ("cdf_threshold", cdf_threshold)):
        if not 0 <= share <= 1:
            raise ParametersInvalid(f"{name} must be between 0 and 1, but got {share}.")
    adaptive = sparse_type == "ada_bsa"
    if not adaptive:
        if latent_shape_k is None and keys == queries:
            latent_shape_k = latent_shape_q
        _check_video("latent_shape_q", latent_shape_q, txt_len, queries)
        _check_video("latent_shape_k", latent_shape_k, txt_len, keys)
    if (sparsity == 0 and (cdf_threshold == 1 or not adaptive)) or q.numel() == 0 or keys == 0:
        return torch.ops.mindiesd.attention.default(q, k, v, input_layout, scale, visible, causal)

    if not head_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if adaptive:
        query_order, key_order = torch.arange(queries, device=q.device), torch.arange(keys, device=q.device)
    else:
        query_order = block_choice.patch_order(latent_shape_q, txt_len, queries, q.device)
        key_order = block_choice.patch_order(latent_shape_k, txt_len, keys, q.device)
        q, k, v = q.index_select(2, query_order), k.index_select(2, key_order), v.index_select(2, key_order)
        if visible is not None:
            visible = visible.index_select(2, query_order).index_select(3, key_order)

    allowed = block_choice.allowed_blocks(visible, causal, query_order, key_order, block_size)
    if adaptive:
        mass = block_choice.estimate_mass(q, k, allowed, causal, block_size, scale)
        chosen = block_choice.by_mass(mass, allowed, cdf_threshold, sparsity, keep_sink, keep_recent and not causal)
    else:
        chosen = block_choice.by_mean_score(q, k, allowed, block_size, scale, sparsity)
        chosen |= block_choice.protected_blocks(latent_shape_q, txt_len, queries, block_size, q.device)[:, None]
        chosen |= block_choice.protected_blocks(latent_shape_k, txt_len, keys, block_size, q.device)
    if causal:
        chosen |= block_choice.own_blocks(query_order, key_order, block_size)
        if not adaptive:  # in the new order the mask is no triangle
            earlier = (key_order <= query_order[:, None])[None, None]
            visible, causal = earlier if visible is None else visible & earlier, False

    out = torch.ops.mindiesd.attend_blocks.default(q, k, v, chosen & allowed, block_size, scale, visible, causal)
    if not adaptive:
        out = out.index_select(2, block_choice.inverse(query_order))
    return out if head_first else out.transpose(1, 2).contiguous()


def _check_video(name: str, shape: Sequence[int] | None, text: int, tokens: int) -> None:
    if not isinstance(text, int) or not 0 <= text <= tokens:
        raise ParametersInvalid(f"txt_len must be between 0 and the number of tokens, {tokens}, but got {text!r}.")
    if shape is not None and (len(shape) != 3 or min(shape) < 1 or shape[0] * shape[1] * shape[2] != tokens - text):
        raise ParametersInvalid(
            f"{name} must be (t, h, w) of the {tokens - text} tokens after the text, but got {list(shape)}."
        )

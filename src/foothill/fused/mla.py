"""What comes before multi-head latent attention: projections, norms, rotation and the cache writes."""

from __future__ import annotations

import torch
from torch import Tensor

from foothill.fused.caches import nz_tokens, write_slots
from foothill.fused.checks import (
    HALVES,
    check_broadcast,
    check_choice,
    check_tensor,
    given,
    limit_on_910,
    require,
    unbuilt,
)
from foothill.fused.define import fused_op
from foothill.fused.matmul import scaled_product
from foothill.fused.norms import rms_norm
from foothill.fused.quantise import static, symmetric
from foothill.fused.rotary import deinterleaved_rope
from foothill.fused.schema import DtypeCode, Written


def _store(
    name: str,
    cache: Tensor,
    slots: Tensor,
    rows: Tensor,
    tiled: bool,
    scale: Tensor | None,
    offset: Tensor | None = None,
) -> None:
    """Write float32 [tokens, width] rows to a [blocks, block size, ...] cache, which is int8 if there is a scale."""
    check_tensor(name, cache, HALVES if scale is None else [torch.int8], [4])
    require(cache.shape[2:].numel() == rows.shape[1], f"{name} must hold {rows.shape[1]} values for each token")
    require(scale is not None or offset is None, f"the offset of {name} needs its scale")
    for factor in (scale, offset):
        if factor is not None:
            check_broadcast(f"the scale and offset of {name}", factor.flatten(), rows.shape[1:])
    stored = (
        rows.to(cache.dtype)
        if scale is None
        else static(rows, scale.flatten(), offset if offset is None else offset.flatten(), False)
    )
    write_slots(nz_tokens(cache, cache.shape[1]) if tiled else cache, slots, stored)


def _slots_of_blocks(name: str, blocks: Tensor, batch: int, length: int, block_size: int) -> Tensor:
    """Each token's slot, from the block that holds each run of `block_size` tokens."""
    count = -(-length // block_size)
    require(blocks.numel() == batch * count, f"{name} must name {count} blocks for each of the {batch} batches")
    slots = blocks.reshape(batch, count, 1) * block_size + torch.arange(block_size, device=blocks.device)
    return slots.flatten(1)[:, :length].flatten()


@fused_op()
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor, gamma: Tensor, cos: Tensor, sin: Tensor, index: Tensor, k_cache: Written, ckv_cache: Written, *,
    k_rope_scale: Tensor | None = None, c_kv_scale: Tensor | None = None, k_rope_offset: Tensor | None = None,
    c_kv_offset: Tensor | None = None, v: Tensor | None = None, epsilon: float = 1e-5, cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[Written, Written, Tensor, Tensor]:  # fmt: skip
    """Normalise the latent part of kv, rotate the rest, and cache both. The card returns them only with `is_output_kv`.

    With `v`, all of kv is normalised and its start rotated, and `v` goes to `ckv_cache` as it is.
    """
    check_choice("cache_mode", cache_mode, ("Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"))
    check_tensor("kv", kv, HALVES, [4])
    check_tensor("gamma", gamma, [kv.dtype], [1])
    check_tensor("cos", cos, [kv.dtype], [4])
    check_tensor("sin", sin, [kv.dtype], shape=cos.shape)
    check_tensor("index", index, [torch.int64])
    check_tensor("v", v, [kv.dtype], shape=[*kv.shape[:3], None])
    check_tensor("k_cache", k_cache, ranks=[4])
    batch, _, length, width = kv.shape
    rotary = cos.shape[3]
    check_broadcast("cos", cos, [*kv.shape[:3], rotary])
    require(
        width == len(gamma) + (rotary if v is None else 0),
        f"kv's last dimension, {width}, does not match gamma and cos",
    )
    limit_on_910(
        v is not None or (len(gamma), rotary) == (512, 64),
        f"gamma and cos must be 512 and 64 wide, but are {len(gamma)} and {rotary}",
    )
    latent, _ = rms_norm(kv[..., : len(gamma)], gamma, epsilon)
    if v is None:
        key = deinterleaved_rope(kv[..., len(gamma) :].float(), cos, sin)
    else:
        key = torch.cat([deinterleaved_rope(latent[..., :rotary], cos, sin), latent[..., rotary:]], -1)
        latent = v.float()

    caches = [cache.transpose(1, 2) if cache_mode == "Norm" else cache for cache in (k_cache, ckv_cache)]
    block_size = caches[0].shape[1]
    if "BLK" in cache_mode:
        slots = _slots_of_blocks("index", index // block_size, batch, length, block_size)
    else:
        require(index.numel() == batch * length, f"index must hold a slot for each of the {batch * length} tokens")
        slots = index.flatten()
    if cache_mode == "Norm":  # the index counts within each batch
        starts = torch.arange(batch, device=kv.device).repeat_interleave(length) * block_size
        slots = torch.where(slots < 0, -1, torch.where(slots < block_size, starts + slots, k_cache.numel()))
    tiled = cache_mode.endswith("NZ")
    _store(
        "k_cache", caches[0], slots, key.transpose(1, 2).flatten(2).flatten(0, 1), tiled, k_rope_scale, k_rope_offset
    )
    _store(
        "ckv_cache", caches[1], slots, latent.transpose(1, 2).flatten(2).flatten(0, 1), tiled, c_kv_scale, c_kv_offset
    )
    return k_cache, ckv_cache, key.to(kv.dtype).contiguous(), latent.to(kv.dtype, copy=True).contiguous()


def _project(name: str, x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor | None) -> Tensor:
    check_tensor(name, weight, [x.dtype], shape=[x.shape[1], None])
    if x.is_floating_point():
        return (x @ weight).float()
    return scaled_product(x, weight, given(f"the dequantisation scale of {name}", weight_scale), x_scale)


@fused_op()
def npu_mla_prolog_v3(
    token_x: Tensor, weight_dq: Tensor, weight_uq_qr: Tensor, weight_uk: Tensor, weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor, rmsnorm_gamma_ckv: Tensor, rope_sin: Tensor, rope_cos: Tensor, kv_cache: Written,
    kr_cache: Written, *, cache_index: Tensor | None = None, dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None, dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None, quant_scale_ckv: Tensor | None = None,
    quant_scale_ckr: Tensor | None = None, smooth_scales_cq: Tensor | None = None, actual_seq_len: Tensor | None = None,
    k_nope_clip_alpha: Tensor | None = None, rmsnorm_epsilon_cq: float = 1e-5, rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND", query_norm_flag: bool = False, weight_quant_mode: int = 0,
    kv_cache_quant_mode: int = 0, query_quant_mode: int = 0, ckvkr_repo_mode: int = 0, quant_scale_repo_mode: int = 0,
    tile_size: int = 128, qc_qr_scale: float = 1.0, kc_scale: float = 1.0, token_x_dtype: DtypeCode | None = None,
    weight_dq_dtype: DtypeCode | None = None, weight_uq_qr_dtype: DtypeCode | None = None,
    weight_dkv_kr_dtype: DtypeCode | None = None, kv_cache_dtype: DtypeCode | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Cache each token's latent and rotary keys, and return its absorbed, rotary and latent queries with scales."""
    check_choice("cache_mode", cache_mode, ("PA_BSND", "PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ", "BSND", "TND"))
    unbuilt(weight_quant_mode=weight_quant_mode not in (0, 1, 2), kv_cache_quant_mode=kv_cache_quant_mode not in (0, 2))
    unbuilt(
        query_quant_mode=query_quant_mode, ckvkr_repo_mode=ckvkr_repo_mode, quant_scale_repo_mode=quant_scale_repo_mode
    )
    unbuilt(actual_seq_len=actual_seq_len, k_nope_clip_alpha=k_nope_clip_alpha, token_x_dtype=token_x_dtype)
    unbuilt(weight_dq_dtype=weight_dq_dtype, weight_uq_qr_dtype=weight_uq_qr_dtype)
    unbuilt(weight_dkv_kr_dtype=weight_dkv_kr_dtype, kv_cache_dtype=kv_cache_dtype)
    dtype = torch.bfloat16
    check_tensor("token_x", token_x, [torch.int8 if weight_quant_mode == 2 else dtype], (2, 3))
    check_tensor("weight_uk", weight_uk, [dtype], [3])
    tokens, (heads, head_size, rank) = token_x.shape[:-1], weight_uk.shape
    check_tensor("rope_cos", rope_cos, [dtype], shape=[*tokens, None])
    check_tensor("rope_sin", rope_sin, [dtype], shape=rope_cos.shape)
    check_tensor("weight_uq_qr", weight_uq_qr, shape=[None, heads * (head_size + rope_cos.shape[-1])])
    check_tensor("weight_dkv_kr", weight_dkv_kr, shape=[None, rank + rope_cos.shape[-1]])
    limit_on_910(rank == 512, f"weight_uk's last dimension must be 512, but is {rank}")
    limit_on_910(rope_cos.shape[-1] == 64, f"rope_cos's last dimension must be 64, but is {rope_cos.shape[-1]}")
    limit_on_910(
        len(weight_uq_qr) in (1536, 2048), f"weight_uq_qr must have 1536 or 2048 rows, but has {len(weight_uq_qr)}"
    )
    x, cos, sin = (tensor.flatten(0, -2) for tensor in (token_x, rope_cos, rope_sin))
    x_scale = given("dequant_scale_x", dequant_scale_x) if weight_quant_mode == 2 else None

    latent = _project("weight_dq", x, x_scale, weight_dq, dequant_scale_w_dq)
    latent = rms_norm(latent, rmsnorm_gamma_cq, rmsnorm_epsilon_cq)[0] * qc_qr_scale
    latent_scale = latent.new_empty(0)
    if weight_quant_mode:
        latent, latent_scale = symmetric(latent if smooth_scales_cq is None else latent * smooth_scales_cq)
        latent_scale = latent_scale[:, None]
    else:
        latent = latent.to(dtype)
    query = _project("weight_uq_qr", latent, latent_scale, weight_uq_qr, dequant_scale_w_uq_qr).unflatten(
        1, (heads, -1)
    )
    absorbed = torch.bmm(query[..., :head_size].to(dtype).transpose(0, 1), weight_uk).transpose(0, 1)
    rotated = deinterleaved_rope(query[..., head_size:], cos[:, None], sin[:, None]).to(dtype)

    key = _project("weight_dkv_kr", x, x_scale, weight_dkv_kr, dequant_scale_w_dkv_kr)
    compressed = rms_norm(key[:, :rank], rmsnorm_gamma_ckv, rmsnorm_epsilon_ckv)[0] * kc_scale
    caches = [cache[None] if cache_mode == "TND" else cache for cache in (kv_cache, kr_cache)]
    slots = _prolog_slots(cache_mode, cache_index, token_x, caches[0])
    scales = (given("quant_scale_ckv", quant_scale_ckv), quant_scale_ckr) if kv_cache_quant_mode else (None, None)
    _store("kv_cache", caches[0], slots, compressed, cache_mode.endswith("NZ"), scales[0])
    _store(
        "kr_cache", caches[1], slots, deinterleaved_rope(key[:, rank:], cos, sin), cache_mode.endswith("NZ"), scales[1]
    )

    kept = (latent.unflatten(0, tokens), latent_scale) if query_norm_flag else (latent.new_empty(0), key.new_empty(0))
    return absorbed.unflatten(0, tokens), rotated.unflatten(0, tokens), key.new_empty(0), kept[0], kept[1]


def _prolog_slots(cache_mode: str, cache_index: Tensor | None, token_x: Tensor, cache: Tensor) -> Tensor:
    tokens = token_x.shape[:-1]
    if not cache_mode.startswith("PA"):
        require(cache.shape[:2].numel() == tokens.numel(), f"with cache_mode {cache_mode}, kv_cache must match token_x")
        return torch.arange(tokens.numel(), device=token_x.device)
    index = given("cache_index", cache_index)
    check_tensor("cache_index", index, [torch.int64])
    if "BLK" in cache_mode:
        check_tensor("token_x", token_x, ranks=[3])
        return _slots_of_blocks("cache_index", index, tokens[0], tokens[1], cache.shape[1])
    require(index.numel() == tokens.numel(), f"cache_index must hold a slot for each of the {tokens.numel()} tokens")
    return index.flatten()

"""Mixture-of-experts routing: choosing experts, sorting tokens by expert, and putting them back."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from foothill.fused.checks import FLOATS, INDICES, check_choice, check_tensor, given, limit, require, unbuilt
from foothill.fused.define import fused_op
from foothill.fused.dtypes import FLOAT8S
from foothill.fused.quantise import static, symmetric
from foothill.fused.rows import check_range
from foothill.fused.schema import DtypeCode


def best(scores: Tensor, k: int) -> Tensor:
    """The places of the k largest float32 scores of each row. Unlike in torch.topk, ties go to the first."""
    bits = scores.detach().view(torch.int32)
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
    return (ordered * 2**32 - torch.arange(scores.shape[-1], device=scores.device)).topk(k).indices


def _inverse(order: Tensor) -> Tensor:
    places = torch.arange(len(order), dtype=torch.int32, device=order.device)
    return torch.zeros_like(places).scatter(0, order, places)


@fused_op()
def npu_moe_gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """The k largest of each row's softmax, their experts, and their rows in k-major order."""
    check_tensor("x", x, FLOATS, (2, 3))
    check_tensor("finished", finished, [torch.bool], shape=x.shape[:-1])
    require(0 < k <= min(x.shape[-1], 1024), f"k must be from 1 to {min(x.shape[-1], 1024)}, but is {k}")
    experts = best(x.float(), k)
    weights = x.float().softmax(-1).gather(-1, experts)
    if finished is not None:
        experts = torch.where(finished[..., None], x.shape[-1], experts)
    rows = torch.arange(experts.numel(), dtype=torch.int32, device=x.device).view(k, *x.shape[:-1]).movedim(0, -1)
    return weights.to(x.dtype), experts.int(), rows


@fused_op(differentiable=True)
def npu_moe_gating_top_k(
    x: Tensor, k: int, *, bias: Tensor | None = None, input_ids: Tensor | None = None, tid2eid: Tensor | None = None,
    k_group: int = 1, group_count: int = 1, group_select_mode: int = 0, renorm: int = 0, norm_type: int = 0,
    out_flag: bool = False, routed_scaling_factor: float = 1.0, eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The k best experts of the best groups: weights, experts, and the scores, which need `out_flag` on the card."""
    check_tensor("x", x, FLOATS, [2])
    count = x.shape[1]
    check_tensor("bias", bias, FLOATS, shape=[count])
    check_choice("group_select_mode", group_select_mode, (0, 1))
    check_choice("renorm", renorm, (0, 1))
    unbuilt(input_ids=input_ids, tid2eid=tid2eid, norm_type=norm_type not in (0, 1))
    limit(count <= 2048, f"x must have at most 2048 experts, but has {count}")
    require(
        0 < k_group <= group_count and count % group_count == 0, "group_count must divide the experts and cover k_group"
    )
    require(
        0 < k <= count // group_count * k_group, f"k must be from 1 to {count // group_count * k_group}, but is {k}"
    )
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    choice = scores if bias is None else scores + bias.float()
    if k_group < group_count:
        groups = choice.unflatten(1, (group_count, -1))
        chosen = best(groups.topk(2).values.sum(-1) if group_select_mode else groups.amax(-1), k_group)
        is_chosen = (chosen[:, None, :] == torch.arange(group_count, device=x.device)[:, None]).any(-1, keepdim=True)
        choice = torch.where(is_chosen, groups, -torch.inf).flatten(1)
    experts = best(choice, k)
    weights = scores.gather(1, experts)
    if norm_type or renorm:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), experts.int(), scores.detach()


@fused_op(differentiable=True)
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """A copy of each token for each of its experts, sorted by expert, and where each copy went."""
    require(not padded_mode, "the card has no padded_mode")
    check_tensor("tokens", tokens, ranks=[2])
    check_tensor("indices", indices, INDICES, shape=[len(tokens), None][: max(indices.ndim, 1)])
    k = indices.shape[1] if indices.ndim == 2 else 1
    limit(k <= 512, f"indices must name at most 512 experts for each token, but names {k}")
    order = indices.flatten().argsort(stable=True)
    return tokens.index_select(0, order[: num_out_tokens or None] // max(k, 1)), _inverse(order)


@fused_op(differentiable=True)
def npu_moe_token_unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None = None, padded_mode: bool = False,
    restore_shape: list[int] | None = None,
) -> Tensor:  # fmt: skip
    """The weighted sum of each token's copies. A copy that `num_out_tokens` cut off counts as zero."""
    require(not padded_mode, "the card has no padded_mode")  # restore_shape is only for that mode
    check_tensor("permuted_tokens", permuted_tokens, FLOATS, [2])
    check_tensor("probs", probs, FLOATS, [2])
    check_tensor("sorted_indices", sorted_indices, INDICES, shape=[None if probs is None else probs.numel()])
    places = sorted_indices.view(len(sorted_indices), 1) if probs is None else sorted_indices.view(probs.shape)
    check_range("sorted_indices", places, 0, max(len(sorted_indices), len(permuted_tokens)))
    return torch.ops.foothill.sum_rows(permuted_tokens, places, probs, permuted_tokens.dtype)


@fused_op()
def npu_moe_init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens sorted by expert, where each of `row_idx` went, and the sorted experts."""
    check_tensor("x", x, FLOATS, [2])
    check_tensor("expert_idx", expert_idx, [torch.int32], shape=[len(x), None])
    check_tensor("row_idx", row_idx, [torch.int32], shape=expert_idx.shape)
    require(active_num >= 0, f"active_num must not be negative, but is {active_num}")
    experts, order = expert_idx.flatten().sort(stable=True)
    sources = row_idx.flatten().index_select(0, order).long()
    kept = min(active_num, len(x)) * expert_idx.shape[1]
    return x.index_select(0, sources[:kept] % max(len(x), 1)), _inverse(sources), experts


@fused_op()
def npu_moe_compute_expert_tokens(sorted_expert_for_source_row: Tensor, num_expert: int) -> Tensor:
    """Where each expert's run of rows ends."""
    check_tensor("sorted_expert_for_source_row", sorted_expert_for_source_row, [torch.int32], [1])
    experts = torch.arange(num_expert, dtype=torch.int32, device=sorted_expert_for_source_row.device)
    return torch.searchsorted(sorted_expert_for_source_row.contiguous(), experts, right=True, out_int32=True)


def _token_counts(counts: Tensor, kind: int, first: int, experts: int) -> Tensor:
    """Kind 0 is cumulative, 1 is the counts, and 2 is (expert, count) pairs of the busy experts, then zeros."""
    if kind < 2:
        return counts if kind else counts.cumsum(0)
    order = (counts == 0).argsort(stable=True)
    pairs = torch.stack([order + first, counts[order]], 1)
    return F.pad(pairs * (pairs[:, 1:] > 0), (0, 0, 0, experts - len(counts)))


@fused_op()
def npu_moe_init_routing_v2(
    x: Tensor, expert_idx: Tensor, *, scale: Tensor | None = None, offset: Tensor | None = None, active_num: int = -1,
    expert_capacity: int = -1, expert_num: int = -1, drop_pad_mode: int = 0, expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False, quant_mode: int = -1, active_expert_range: list[int] | None = None,
    row_idx_type: int = 0, x_dtype: DtypeCode | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The tokens of a range of experts sorted by expert and perhaps quantised, an index, the counts, and the scales.

    The card fills the counts only with `expert_tokens_num_flag`. `x_dtype` only names the bytes that are copied.
    """
    check_tensor("x", x, (*FLOATS, torch.int8, torch.uint8, *FLOAT8S) if quant_mode == -1 else FLOATS, [2])
    check_tensor("expert_idx", expert_idx, [torch.int32], shape=[len(x), None])
    check_choice("drop_pad_mode", drop_pad_mode, (0, 1))
    check_choice("row_idx_type", row_idx_type, (0,) if drop_pad_mode else (0, 1))
    check_choice("expert_tokens_num_type", expert_tokens_num_type, (0, 1, 2))
    unbuilt(quant_mode=quant_mode not in (-1, 0, 1))
    require(len(active_expert_range or ()) in (0, 2), "active_expert_range must be [start, end]")
    bounded = bool(active_expert_range) or expert_num > 0
    require(bounded or not (expert_tokens_num_flag or drop_pad_mode), "expert_num is required, and must be positive")
    first, end = active_expert_range or (0, max(expert_num, 0))
    require(
        0 <= first <= end and not 0 < expert_num < end, f"active_expert_range must lie within expert_num, {expert_num}"
    )
    k, span = max(expert_idx.shape[1], 1), end - first

    ids = expert_idx.flatten() - first
    inactive = (ids < 0) | (ids >= span) if bounded else ids < 0
    experts, order = torch.where(ids < 0, 2**31 - 1, ids).sort(stable=True)
    starts = torch.searchsorted(experts, torch.arange(span + 1, dtype=torch.int32, device=x.device))
    counts = starts.diff()
    places = _inverse(order)
    if drop_pad_mode:
        require(expert_capacity > 0 and len(order) > 0, "drop_pad_mode needs tokens and a positive expert_capacity")
        rank = places - starts[ids.clamp(0, span)]
        index = torch.where(inactive | (rank >= expert_capacity), -1, ids * expert_capacity + rank).int()
        seat = torch.arange(expert_capacity, device=x.device)
        empty = (seat >= counts[:, None]).flatten()
        order = order[torch.where(empty, 0, (starts[:-1, None] + seat).flatten())]
        experts = torch.arange(span, device=x.device).repeat_interleave(expert_capacity)
    else:
        index = order.int() if row_idx_type else torch.where(inactive, -1, places)
        order, experts = (part[: active_num if active_num > 0 else None] for part in (order, experts))

    sources = order // k
    experts = torch.where(experts >= (span if bounded else 2**31 - 1), 0, experts)  # for the rows that mean nothing
    rows, scales = _routed_rows(x, sources, experts, scale, offset, quant_mode)
    if drop_pad_mode:
        rows = rows.masked_fill(empty[:, None], 0).unflatten(0, (span, expert_capacity))
        scales = scales.masked_fill(empty, 0)
    kind = 1 if drop_pad_mode else expert_tokens_num_type
    return rows, index, _token_counts(counts, kind, first, max(expert_num, span)), scales


def _routed_rows(
    x: Tensor, sources: Tensor, experts: Tensor, scale: Tensor | None, offset: Tensor | None, quant_mode: int
) -> tuple[Tensor, Tensor]:
    unused = x.new_zeros(len(sources), dtype=torch.float32)
    if quant_mode == -1 or len(x) == 0:
        check_tensor("scale", scale if quant_mode == -1 else None, [torch.float32], shape=[len(x)])
        rows = x.index_select(0, sources).to(x.dtype if quant_mode == -1 else torch.int8)
        return rows, unused if scale is None or len(x) == 0 else scale.index_select(0, sources)
    if quant_mode == 0:
        for name, factor in (("scale", scale), ("offset", offset)):
            check_tensor(name, given(name, factor), [torch.float32], shape=[1])
        return static(x, given("scale", scale), offset, divide=False).index_select(0, sources), unused
    check_tensor("scale", scale, [torch.float32], shape=[None, x.shape[1]])
    if scale is None or len(scale) == 1:  # then each token is quantised once, and not once for each expert
        rows, scales = symmetric(x.float() if scale is None else x.float() * scale)
        return rows.index_select(0, sources), scales.index_select(0, sources)
    return symmetric(x.index_select(0, sources).float() * scale.index_select(0, experts))


@fused_op()
def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor, skip1: Tensor | None, skip2: Tensor | None, bias: Tensor | None,
    scales: Tensor | None, expanded_src_to_dst_row: Tensor, export_for_source_row: Tensor | None,
    drop_pad_mode: int | None = 0, k: int | None = 1,
) -> Tensor:  # fmt: skip
    """The residuals plus the weighted sum of each token's copies and their biases. Index -1 is a dropped copy."""
    check_choice("drop_pad_mode", drop_pad_mode, (None, 0, 1, 2, 3))
    check_tensor("expanded_permuted_rows", expanded_permuted_rows, FLOATS, (2, 3))
    check_tensor("scales", scales, FLOATS, [2])
    index = expanded_src_to_dst_row
    check_tensor("expanded_src_to_dst_row", index, [torch.int32], shape=[None if scales is None else scales.numel()])
    copies = (k or 1) if scales is None else scales.shape[1]
    require(copies > 0 and len(index) % copies == 0, f"k must divide the {len(index)} rows, but is {copies}")
    places = index.view(-1, copies) if drop_pad_mode in (2, 3) else index.view(copies, -1).T
    rows = expanded_permuted_rows.flatten(0, -2)
    check_range("expanded_src_to_dst_row", index, -1, len(rows))
    total = torch.ops.foothill.sum_rows(rows, places, scales, torch.float32)
    if bias is not None:
        experts = given("export_for_source_row", export_for_source_row)
        check_tensor("export_for_source_row", experts, [torch.int32], shape=places.shape)
        check_tensor("bias", bias, FLOATS, shape=[None, rows.shape[1]])
        check_range("export_for_source_row", experts, 0, len(bias))
        total = total + torch.ops.foothill.sum_rows(bias, experts, scales, torch.float32)
    for name, skip in (("skip1", skip1), ("skip2", skip2)):
        check_tensor(name, skip, [expanded_permuted_rows.dtype], shape=total.shape)
        total = total if skip is None else total + skip.float()
    return total.to(expanded_permuted_rows.dtype)

"""Sends each token to the ranks that hold its experts, and brings their results back.

Rank r holds experts r·L to (r + 1)·L - 1. It receives tokens in the order of (expert, source rank, token).
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from foothill.fused.checks import HALVES, check_choice, check_tensor, require, unbuilt
from foothill.fused.collective import group_named
from foothill.fused.define import fused_op, has_values
from foothill.fused.dtypes import dtype_of
from foothill.fused.quantise import symmetric
from foothill.fused.schema import DtypeCode

_ALGORITHMS = ("", "fullmesh", "fullmesh_v1", "fullmesh_v2", "hierarchy")  # the routes that the card's data takes
_ASSIST_WORDS = 128  # for each received row, in the second version's opaque result


@fused_op(depends="values")
def npu_moe_distribute_dispatch(
    x: Tensor, expert_ids: Tensor, group_ep: str, ep_world_size: int, ep_rank_id: int, moe_expert_num: int, *,
    scales: Tensor | None = None, x_active_mask: Tensor | None = None, expert_scales: Tensor | None = None,
    group_tp: str = "", tp_world_size: int = 0, tp_rank_id: int = 0, expert_shard_type: int = 0,
    shared_expert_num: int = 1, shared_expert_rank_num: int = 0, quant_mode: int = 0, global_bs: int = 0,
    expert_token_nums_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The tokens for this rank's experts, their scales and counts, and what the combine operator needs."""
    unbuilt(tp_world_size=tp_world_size > 1, shared_expert_rank_num=shared_expert_rank_num)
    unbuilt(quant_mode=quant_mode not in (0, 2))
    local = _local_experts(expert_ids, ep_world_size, moe_expert_num, tp_rank_id, expert_shard_type)
    check_tensor("x", x, HALVES, shape=[len(expert_ids), None])
    check_tensor("scales", scales, [torch.float32], shape=[moe_expert_num, x.shape[1]])
    check_tensor("expert_scales", expert_scales, [torch.float32], shape=expert_ids.shape)
    check_choice("expert_token_nums_type", expert_token_nums_type, (0, 1))
    require(scales is None or quant_mode == 2, "scales need quant_mode 2")
    require(global_bs == 0 or global_bs >= len(x) * ep_world_size, f"global_bs {global_bs} is below the ranks' tokens")

    capacity = (global_bs or len(x) * ep_world_size) * min(local, expert_ids.shape[1])
    rows = x.new_zeros(capacity, x.shape[1], dtype=torch.int8 if quant_mode else x.dtype)
    row_scales = x.new_zeros(capacity, dtype=torch.float32)
    weights = x.new_zeros(0 if expert_scales is None else capacity, dtype=torch.float32)
    places = expert_ids.new_zeros(expert_ids.numel())  # of each choice, among this rank's choices of that expert
    counts = x.new_zeros(ep_world_size, local, dtype=torch.int64)  # by source rank and expert
    if has_values(x):
        group = _group(group_ep, ep_world_size, ep_rank_id)
        experts, sent = _choices(expert_ids, x_active_mask, moe_expert_num)
        order = experts.argsort(stable=True)[: int(sent.sum())]
        places[order] = (torch.arange(len(order), device=x.device) - (sent.cumsum(0) - sent)[experts[order]]).int()
        dist.all_to_all_single(counts, sent.view(ep_world_size, local), group=group)
        arrival = _arrival_order(counts)
        require(len(arrival) <= capacity, f"{len(arrival)} tokens came, but global_bs leaves room for {capacity}")
        sizes = counts.sum(1).tolist(), sent.view(ep_world_size, local).sum(1).tolist()

        def deliver(target: Tensor, values: Tensor) -> None:
            received = values.new_empty(len(arrival), *values.shape[1:])
            dist.all_to_all_single(received, values, *sizes, group=group)
            target[: len(arrival)] = received[arrival]

        tokens = x[order // expert_ids.shape[1]]
        if quant_mode:
            tokens, token_scales = symmetric(tokens.float() * (1 if scales is None else scales[experts[order]]))
            deliver(row_scales, token_scales)
        deliver(rows, tokens)
        if expert_scales is not None:
            deliver(weights, expert_scales.flatten()[order])
    totals = counts.sum(0) if expert_token_nums_type else counts.sum(0).cumsum(0)
    ends = counts.T.flatten().cumsum(0).int()
    return rows, row_scales, places, totals, ends, ends[-1:].repeat(tp_world_size), weights


@fused_op(depends="values")
def npu_moe_distribute_dispatch_v2(
    x: Tensor, expert_ids: Tensor, group_ep: str, ep_world_size: int, ep_rank_id: int, moe_expert_num: int, *,
    scales: Tensor | None = None, x_active_mask: Tensor | None = None, expert_scales: Tensor | None = None,
    elastic_info: Tensor | None = None, performance_info: Tensor | None = None, group_tp: str = "",
    tp_world_size: int = 0, tp_rank_id: int = 0, expert_shard_type: int = 0, shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0, quant_mode: int = 0, global_bs: int = 0, expert_token_nums_type: int = 1,
    comm_alg: str = "", zero_expert_num: int = 0, copy_expert_num: int = 0, const_expert_num: int = 0,
    y_dtype: DtypeCode | None = None, x_dtype: DtypeCode | None = None, scales_dtype: DtypeCode | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """As npu_moe_distribute_dispatch, with a longer third result."""
    unbuilt(elastic_info=elastic_info, performance_info=performance_info, scales_dtype=scales_dtype is not None)
    unbuilt(zero_expert_num=zero_expert_num, copy_expert_num=copy_expert_num, const_expert_num=const_expert_num)
    check_choice("comm_alg", comm_alg, _ALGORITHMS)
    dtype = torch.int8 if quant_mode else x.dtype
    unbuilt(y_dtype=dtype_of("y_dtype", y_dtype, dtype) != dtype)
    unbuilt(x_dtype=dtype_of("x_dtype", x_dtype, x.dtype) != x.dtype)
    rows, row_scales, places, totals, ends, tp_counts, weights = npu_moe_distribute_dispatch(
        x, expert_ids, group_ep, ep_world_size, ep_rank_id, moe_expert_num, scales=scales, x_active_mask=x_active_mask,
        expert_scales=expert_scales, tp_world_size=tp_world_size, tp_rank_id=tp_rank_id,
        expert_shard_type=expert_shard_type, shared_expert_rank_num=shared_expert_rank_num, quant_mode=quant_mode,
        global_bs=global_bs, expert_token_nums_type=expert_token_nums_type,
    )  # fmt: skip
    assist = torch.cat([places, places.new_zeros(max(0, len(rows) * _ASSIST_WORDS - len(places)))])
    return rows, row_scales, assist, totals, ends, tp_counts, weights


@fused_op(depends="values")
def npu_moe_distribute_combine(
    expand_x: Tensor, expert_ids: Tensor, expand_idx: Tensor, ep_send_counts: Tensor, expert_scales: Tensor,
    group_ep: str, ep_world_size: int, ep_rank_id: int, moe_expert_num: int, *, tp_send_counts: Tensor | None = None,
    x_active_mask: Tensor | None = None, activation_scale: Tensor | None = None, weight_scale: Tensor | None = None,
    group_list: Tensor | None = None, expand_scales: Tensor | None = None, shared_expert_x: Tensor | None = None,
    group_tp: str = "", tp_world_size: int = 0, tp_rank_id: int = 0, expert_shard_type: int = 0,
    shared_expert_num: int = 1, shared_expert_rank_num: int = 0, global_bs: int = 0, out_dtype: int = 0,
    comm_quant_mode: int = 0, group_list_type: int = 0,
) -> Tensor:  # fmt: skip
    """Each token's results from its experts, weighted by `expert_scales` and summed, plus `shared_expert_x`."""
    unbuilt(tp_world_size=tp_world_size > 1, shared_expert_rank_num=shared_expert_rank_num, out_dtype=out_dtype)
    unbuilt(activation_scale=activation_scale, weight_scale=weight_scale, group_list=group_list)
    unbuilt(comm_quant_mode=comm_quant_mode, group_list_type=group_list_type)
    local = _local_experts(expert_ids, ep_world_size, moe_expert_num, tp_rank_id, expert_shard_type)
    check_tensor("expand_x", expand_x, HALVES, [2])
    check_tensor("expert_scales", expert_scales, [torch.float32], shape=expert_ids.shape)
    check_tensor("ep_send_counts", ep_send_counts, [torch.int32], shape=[moe_expert_num])
    check_tensor("expand_idx", expand_idx, [torch.int32], [1])
    require(len(expand_idx) >= expert_ids.numel(), "expand_idx is not what the dispatch of these expert_ids gave")
    shape = len(expert_ids), expand_x.shape[1]
    if not has_values(expand_x):
        return expand_x.new_empty(shape)

    group = _group(group_ep, ep_world_size, ep_rank_id)
    experts, sent = _choices(expert_ids, x_active_mask, moe_expert_num)
    counts = ep_send_counts.long().diff(prepend=sent.new_zeros(1)).view(local, ep_world_size).T
    arrival = _arrival_order(counts)
    results = expand_x.new_empty(len(arrival), shape[1]).index_copy_(0, arrival, expand_x[: len(arrival)])
    total = int(sent.sum())
    returned = expand_x.new_zeros(total + 1, shape[1])  # inactive choices read the last row
    sizes = sent.view(ep_world_size, local).sum(1).tolist(), counts.sum(1).tolist()
    dist.all_to_all_single(returned[:total], results, *sizes, group=group)
    starts = torch.cat([sent.new_zeros(1), sent.cumsum(0)])
    chosen = returned[starts[experts] + expand_idx[: len(experts)]].view(*expert_ids.shape, shape[1])
    weights = expert_scales.masked_fill(experts.view_as(expert_ids) == moe_expert_num, 0)
    y = (chosen.float() * weights[..., None]).sum(1)
    return (y if shared_expert_x is None else y + shared_expert_x.reshape(shape)).to(expand_x.dtype)


@fused_op(depends="values")
def npu_moe_distribute_combine_v2(
    expand_x: Tensor, expert_ids: Tensor, assist_info_for_combine: Tensor, ep_send_counts: Tensor,
    expert_scales: Tensor, group_ep: str, ep_world_size: int, ep_rank_id: int, moe_expert_num: int, *,
    tp_send_counts: Tensor | None = None, x_active_mask: Tensor | None = None, expand_scales: Tensor | None = None,
    shared_expert_x: Tensor | None = None, elastic_info: Tensor | None = None, ori_x: Tensor | None = None,
    const_expert_alpha_1: Tensor | None = None, const_expert_alpha_2: Tensor | None = None,
    const_expert_v: Tensor | None = None, performance_info: Tensor | None = None, group_tp: str = "",
    tp_world_size: int = 0, tp_rank_id: int = 0, expert_shard_type: int = 0, shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0, global_bs: int = 0, comm_quant_mode: int = 0, comm_alg: str = "",
    zero_expert_num: int = 0, copy_expert_num: int = 0, const_expert_num: int = 0,
) -> Tensor:  # fmt: skip
    """As npu_moe_distribute_combine, for the results of npu_moe_distribute_dispatch_v2."""
    unbuilt(elastic_info=elastic_info, performance_info=performance_info, ori_x=ori_x, const_expert_v=const_expert_v)
    unbuilt(const_expert_alpha_1=const_expert_alpha_1, const_expert_alpha_2=const_expert_alpha_2)
    unbuilt(zero_expert_num=zero_expert_num, copy_expert_num=copy_expert_num, const_expert_num=const_expert_num)
    check_choice("comm_alg", comm_alg, _ALGORITHMS)
    return npu_moe_distribute_combine(
        expand_x, expert_ids, assist_info_for_combine, ep_send_counts, expert_scales, group_ep, ep_world_size,
        ep_rank_id, moe_expert_num, x_active_mask=x_active_mask, shared_expert_x=shared_expert_x,
        tp_world_size=tp_world_size, tp_rank_id=tp_rank_id, expert_shard_type=expert_shard_type,
        shared_expert_rank_num=shared_expert_rank_num, comm_quant_mode=comm_quant_mode,
    )  # fmt: skip


def _local_experts(expert_ids: Tensor, ranks: int, experts: int, tp_rank_id: int, expert_shard_type: int) -> int:
    check_tensor("expert_ids", expert_ids, [torch.int32], [2])
    check_choice("tp_rank_id", tp_rank_id, [0])
    check_choice("expert_shard_type", expert_shard_type, [0])
    require(0 < ranks <= experts and experts % ranks == 0, f"{experts} experts cannot be divided among {ranks} ranks")
    return experts // ranks


def _group(name: str, size: int, rank: int) -> dist.ProcessGroup:
    group = group_named(name, size)
    require(rank == group.rank(), f"ep_rank_id is {rank}, but this is rank {group.rank()} of the group")
    return group


def _choices(expert_ids: Tensor, active: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """The expert of each choice, or `count` if it is inactive; and how many choices each expert has."""
    experts = expert_ids.long()
    outside = (experts < 0) | (experts >= count)
    if active is not None:
        check_tensor("x_active_mask", active, [torch.bool], (1, 2), expert_ids.shape[: active.ndim])
        active = active if active.ndim == 2 else active[:, None]
        experts, outside = experts.masked_fill(~active, count), outside & active
    require(not outside.any(), f"expert_ids must be in the range [0, {count - 1}]")
    return experts.flatten(), experts.flatten().bincount(minlength=count + 1)[:count]


def _arrival_order(counts: Tensor) -> Tensor:
    """For each row in the experts' order, where it is among the rows as they arrive: by source rank, then expert."""
    ranks, local = counts.shape
    experts = torch.arange(local, device=counts.device).repeat(ranks)
    return experts.repeat_interleave(counts.flatten()).argsort(stable=True)

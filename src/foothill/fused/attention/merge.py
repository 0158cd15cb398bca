"""Merging the results of attention over separate parts of the keys."""

from __future__ import annotations

import torch
from torch import Tensor

from foothill.fused.attention.layouts import from_bnsd, to_bnsd
from foothill.fused.checks import FLOATS, check_choice, check_tensor, limit_on_910, require, unbuilt
from foothill.fused.define import fused_op


def _weight(part: Tensor, whole: Tensor) -> Tensor:
    """exp(part - whole), where a part that saw no key counts for nothing."""
    return torch.where(part.isinf(), 0.0, torch.exp(part - whole))


@fused_op()
def npu_attention_update(lse: list[Tensor], local_out: list[Tensor], update_type: int) -> tuple[Tensor, Tensor]:
    """The parts weighted by their log-sum-exps and, if `update_type` is 1, the whole's log-sum-exp."""
    check_choice("update_type", update_type, (0, 1))
    require(1 <= len(lse) == len(local_out) <= 16, "lse and local_out must be equally long lists of 1 to 16 tensors")
    for part_lse, part in zip(lse, local_out, strict=True):
        check_tensor("local_out", part, FLOATS, [2], local_out[0].shape)
        check_tensor("lse", part_lse, [torch.float32], shape=part.shape[:1])
    size = local_out[0].shape[1]
    limit_on_910(size % 8 == 0 and size <= 512, f"local_out's rows must be a multiple of 8 up to 512 long, not {size}")
    whole = torch.stack([torch.where(part.isinf(), -torch.inf, part) for part in lse]).logsumexp(0)
    terms = [part.float() * _weight(part_lse, whole)[:, None] for part_lse, part in zip(lse, local_out, strict=True)]
    return sum(terms[1:], terms[0]).to(local_out[0].dtype), whole if update_type else whole.new_empty(0)


@fused_op()
def npu_ring_attention_update(
    prev_attn_out: Tensor, prev_softmax_max: Tensor, prev_softmax_sum: Tensor, cur_attn_out: Tensor,
    cur_softmax_max: Tensor, cur_softmax_sum: Tensor, *, actual_seq_qlen: Tensor | None = None,
    input_layout: str = "SBH", input_softmax_layout: str = "",
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Merge two results of `npu_fusion_attention`, with their statistics."""
    check_choice("input_layout", input_layout, ("SBH", "TND"))
    packed = input_layout == "TND"
    unbuilt(input_softmax_layout=packed and input_softmax_layout != "TND")  # only that order needs actual_seq_qlen
    check_tensor("prev_attn_out", prev_attn_out, FLOATS, [3])
    check_tensor("cur_attn_out", cur_attn_out, [prev_attn_out.dtype], shape=prev_attn_out.shape)
    check_tensor("prev_softmax_max", prev_softmax_max, ranks=[3 if packed else 4])
    previous, current = (
        to_bnsd("the output", x, input_layout, prev_softmax_max.shape[1]) for x in (prev_attn_out, cur_attn_out)
    )
    for statistic in (prev_softmax_max, prev_softmax_sum, cur_softmax_max, cur_softmax_sum):
        rows = prev_attn_out.shape[:2] if packed else previous.shape[:3]
        check_tensor("each softmax statistic", statistic, [torch.float32], shape=[*rows, 8])

    largest = torch.maximum(prev_softmax_max, cur_softmax_max)
    sums = prev_softmax_sum * _weight(prev_softmax_max, largest), cur_softmax_sum * _weight(cur_softmax_max, largest)
    total = sums[0] + sums[1]
    shares = (torch.where(total > 0, part / total, 0.0)[..., :1] for part in sums)
    first, second = (to_bnsd("a statistic", share, "TND" if packed else "BNSD", 1) for share in shares)
    out = previous.float() * first + current.float() * second
    return from_bnsd(out.to(prev_attn_out.dtype), input_layout), largest, total

"""The explicit backward of `npu_fusion_attention`.

It trusts the statistics and the output that it is given, since ring attention passes those of the whole ring.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from foothill.fused.attention.core import Attention, grouped_product, kernel_arguments, scores
from foothill.fused.attention.layouts import from_bnsd, join, to_bnsd
from foothill.fused.attention.masks import UNLIMITED
from foothill.fused.attention.training import Call, check_pse_type, host_ends
from foothill.fused.checks import check_tensor, given, unbuilt
from foothill.fused.define import fused_op, has_values
from foothill.fused.schema import HostTensor, SymInt


def _sequence_grads(problem: Attention, dy: Tensor, out: Tensor, lse: Tensor) -> tuple[list[Tensor], Tensor | None]:
    """The gradients of query, key and value, and of the bias if there is one."""
    inputs = problem.query, problem.key, problem.value
    if dy.numel() == 0 or problem.key.shape[2] == 0:
        return [torch.zeros_like(tensor) for tensor in inputs], problem.bias
    if problem.bias is None and problem.dropout is None:
        return list(torch.ops.foothill.flash_attention_backward(out, lse, dy, *kernel_arguments(problem))), None

    def summed_over_group(left: Tensor, right: Tensor) -> Tensor:
        return grouped_product(left.mT, right).unflatten(1, (problem.key.shape[1], -1)).sum(2)

    weights = torch.exp(scores(problem) - lse[..., None])
    keep = 1.0 if problem.dropout is None else problem.dropout
    mean = (dy.float() * out.float()).sum(-1, keepdim=True)
    d_scores = weights * (grouped_product(dy, problem.value.mT) * keep - mean)
    d_query = grouped_product(d_scores, problem.key) * problem.scale
    d_key = summed_over_group(d_scores, problem.query) * problem.scale
    return [grad.to(dy.dtype) for grad in (d_query, d_key, summed_over_group(weights * keep, dy))], d_scores


def _backward(
    call: Call, dy: Tensor, largest: Tensor | None, total: Tensor | None, out: Tensor | None, seed: int, offset: int
) -> Any:
    """The gradients of query, key, value, pse, query_rope, key_rope and sink; empty where there is no such input."""
    problems = call.with_dropout(call.sequences(), (seed, offset))
    check_tensor("dy", dy, [call.query.dtype])
    check_tensor("attention_in", given("attention_in", out), [dy.dtype], shape=dy.shape)
    dy, out = (to_bnsd("dy", tensor, call.layout, call.head_num) for tensor in (dy, given("attention_in", out)))
    sequence = call.layout.replace("T", "S").index("S")
    batch, heads, _, value_size = *problems[0].query.shape[:3], problems[0].value.shape[3]
    check_tensor("dy, as [B, N, S, D],", dy, shape=[batch, heads, call.query.shape[sequence], value_size])
    maxima = call.unpack_statistic("softmax_max", given("softmax_max", largest), problems)
    sums = call.unpack_statistic("softmax_sum", given("softmax_sum", total), problems)

    grads = []
    d_pse = call.query.new_empty(0)
    d_sink = call.query.new_empty(0) if call.sink is None else torch.zeros_like(call.sink)
    start = 0
    for problem, row_max, row_sum in zip(problems, maxima, sums, strict=True):
        rows = slice(start, start := start + problem.query.shape[2])
        lse = torch.where(row_sum > 0, row_max + row_sum.log(), 0.0)
        parts, d_bias = _sequence_grads(problem, dy[:, :, rows], out[:, :, rows], lse)
        grads.append(parts)
        if call.pse is not None and d_bias is not None:
            d_pse = (d_bias.sum_to_size(call.pse.shape) * (call.scale if call.pse_type == 1 else 1.0)).to(dy.dtype)
        if call.sink is not None:
            mean = (dy[:, :, rows].float() * out[:, :, rows].float()).sum(-1)
            d_sink = d_sink - (torch.exp(call.sink[:, None] - lse) * mean).sum((0, 2))

    d_query, d_key, d_value = (
        join(parts, 2, tensor.shape[sequence])
        for parts, tensor in zip(zip(*grads, strict=True), (call.query, call.key, call.value), strict=True)
    )
    size = to_bnsd("query", call.query, call.layout, heads).shape[3]
    plain = [from_bnsd(grad, call.layout) for grad in (d_query[..., :size], d_key[..., :size], d_value)]
    ropes = [
        call.query.new_empty(0) if call.query_rope is None else from_bnsd(grad[..., size:], call.layout).clone()
        for grad in (d_query, d_key)
    ]
    return *plain, d_pse, *ropes, d_sink


def _check_unused(padding_mask: Tensor | None, softmax_in: Tensor | None) -> None:
    """Callers hand back the forward's empty fourth result as `softmax_in`."""
    unbuilt(padding_mask=padding_mask, softmax_in=softmax_in is not None and softmax_in.numel() > 0)


@fused_op(depends="lengths")
def npu_fusion_attention_grad(
    query: Tensor, key: Tensor, value: Tensor, dy: Tensor, head_num: int, input_layout: str, *,
    pse: Tensor | None = None, padding_mask: Tensor | None = None, atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None, softmax_sum: Tensor | None = None, softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None, scale_value: float = 1.0, keep_prob: float = 1.0, pre_tockens: int = UNLIMITED,
    next_tockens: int = UNLIMITED, inner_precise: int = 0, seed: SymInt = 0, offset: SymInt = 0, numels: SymInt = 0,
    prefix: list[int] | None = None, actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None, sparse_mode: int = 0, gen_mask_parallel: bool = True, sync: bool = False,
    softmax_layout: str = "", sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of query, key, value, pse and sink."""
    _check_unused(padding_mask, softmax_in)
    call = Call(
        query, key, value, head_num, input_layout.upper(), pse, atten_mask, scale_value, keep_prob, pre_tockens,
        next_tockens, prefix, actual_seq_qlen, actual_seq_kvlen, sparse_mode, softmax_layout, sink,
    )  # fmt: skip
    d_query, d_key, d_value, d_pse, _, _, d_sink = _backward(
        call, dy, softmax_max, softmax_sum, attention_in, seed, offset
    )
    return d_query, d_key, d_value, d_pse, d_sink


@fused_op(depends="lengths")
def npu_fusion_attention_grad_v2(
    query: Tensor, key: Tensor, value: Tensor, dy: Tensor, head_num: int, input_layout: str, *,
    pse: Tensor | None = None, padding_mask: Tensor | None = None, atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None, softmax_sum: Tensor | None = None, softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None, query_rope: Tensor | None = None, key_rope: Tensor | None = None,
    scale_value: float = 1.0, keep_prob: float = 1.0, pre_tokens: int = UNLIMITED, next_tokens: int = UNLIMITED,
    inner_precise: int = 0, seed: SymInt = 0, offset: SymInt = 0, numels: SymInt = 0, prefix: list[int] | None = None,
    actual_seq_qlen: list[int] | None = None, actual_seq_kvlen: list[int] | None = None, sparse_mode: int = 0,
    gen_mask_parallel: bool = True, sync: bool = False, pse_type: int = 1, q_start_idx: list[int] | None = None,
    kv_start_idx: list[int] | None = None, softmax_layout: str = "", sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of query, key, value, pse, query_rope, key_rope and sink."""
    _check_unused(padding_mask, softmax_in)
    call = Call(
        query, key, value, head_num, input_layout.upper(), pse, atten_mask, scale_value, keep_prob, pre_tokens,
        next_tokens, prefix, actual_seq_qlen, actual_seq_kvlen, sparse_mode, softmax_layout, sink, query_rope, key_rope,
        check_pse_type(pse_type, q_start_idx, kv_start_idx),
    )  # fmt: skip
    return _backward(call, dy, softmax_max, softmax_sum, attention_in, seed, offset)


@fused_op(depends="values")
def npu_fusion_attention_grad_v3(
    query: Tensor, key: Tensor, value: Tensor, dy: Tensor, head_num: int, input_layout: str, *,
    pse: Tensor | None = None, padding_mask: Tensor | None = None, atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None, softmax_sum: Tensor | None = None, softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None, scale_value: float = 1.0, keep_prob: float = 1.0, pre_tockens: int = UNLIMITED,
    next_tockens: int = UNLIMITED, inner_precise: int = 0, seed: HostTensor | None = None,
    offset: HostTensor | None = None, prefix: list[int] | None = None, actual_seq_qlen: HostTensor | None = None,
    actual_seq_kvlen: HostTensor | None = None, sparse_mode: int = 0, gen_mask_parallel: bool = True,
    sync: bool = False, softmax_layout: str = "", sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """`npu_fusion_attention_grad` with tensors for the lengths, the seed and the offset."""
    seed_value, offset_value = (
        int(number) if number is not None and has_values(number) else 0 for number in (seed, offset)
    )
    return npu_fusion_attention_grad(
        query, key, value, dy, head_num, input_layout, pse=pse, padding_mask=padding_mask, atten_mask=atten_mask,
        softmax_max=softmax_max, softmax_sum=softmax_sum, softmax_in=softmax_in, attention_in=attention_in,
        scale_value=scale_value, keep_prob=keep_prob, pre_tockens=pre_tockens, next_tockens=next_tockens,
        seed=seed_value, offset=offset_value, prefix=prefix, actual_seq_qlen=host_ends(actual_seq_qlen, query),
        actual_seq_kvlen=host_ends(actual_seq_kvlen, key), sparse_mode=sparse_mode, softmax_layout=softmax_layout,
        sink=sink,
    )  # fmt: skip

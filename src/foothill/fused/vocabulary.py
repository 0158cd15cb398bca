"""A linear layer and its cross-entropy, with the vocabulary split among cards. The caller does the all-reduces."""

from __future__ import annotations

import torch
from torch import Tensor

from foothill.fused.checks import FLOATS, HALVES, INDICES, check_tensor, given, require
from foothill.fused.define import fused_op
from foothill.fused.dtypes import pack_bits, unpack_bits


def _check_layer(input: Tensor, weight: Tensor) -> None:
    check_tensor("input", input, HALVES, [2])
    check_tensor("weight", weight, [input.dtype], shape=[None, input.shape[1]])


def _softmax(logits: Tensor, logits_max: Tensor | None, sum_exp_logits: Tensor | None) -> Tensor:
    largest, total = given("logits_max", logits_max), given("sum_exp_logits", sum_exp_logits)
    check_tensor("logits_max", largest, [torch.float32], shape=logits.shape[:1])
    check_tensor("sum_exp_logits", total, [torch.float32], shape=logits.shape[:1])
    return (logits.float() - largest[:, None]).exp() / total[:, None]


@fused_op()
def npu_fused_linear_online_max_sum(
    input: Tensor, weight: Tensor, target: Tensor, vocab_start_index: int, vocab_end_index: int,
    return_logits: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:  # fmt: skip
    """Each row's largest logit, its sum of exponentials and its target's logit, both less the largest; a bit for
    each target that is on another card; the targets counted from this card's first word; and the logits."""
    _check_layer(input, weight)
    check_tensor("target", target, INDICES, shape=input.shape[:1])
    require(0 <= vocab_start_index <= vocab_end_index, "vocab_start_index must be from 0 to vocab_end_index")
    logits = input @ weight.T
    largest = logits.float().amax(1, keepdim=True)
    last = min(vocab_end_index, vocab_start_index + weight.shape[0] - 1)
    elsewhere = (target < vocab_start_index) | (target > last)
    local = (target - vocab_start_index).masked_fill(elsewhere, 0)
    predicted = (logits.gather(1, local[:, None].long()) - largest)[:, 0].masked_fill(elsewhere, 0.0)
    total = (logits - largest).exp().sum(1)
    return largest[:, 0], total, predicted, pack_bits(elsewhere, fill=True), local, logits if return_logits else None


@fused_op()
def npu_fused_cross_entropy_loss_with_max_sum(
    logits_max: Tensor, sum_exp_logits: Tensor, predicted_logits: Tensor, *, label_smoothing: float | None = 0.0,
    input: Tensor | None = None, weight: Tensor | None = None, vocab_parallel_logits: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Each row's loss from the statistics of all cards, and the softmax of this card's logits if they are given."""
    require(
        not label_smoothing and input is None and weight is None, "the card has no label_smoothing, input or weight"
    )
    check_tensor("logits_max", logits_max, [torch.float32], [1])
    check_tensor("sum_exp_logits", sum_exp_logits, [torch.float32], shape=logits_max.shape)
    check_tensor("predicted_logits", predicted_logits, [torch.float32], shape=logits_max.shape)
    check_tensor("vocab_parallel_logits", vocab_parallel_logits, FLOATS, [2])
    loss = sum_exp_logits.log() - predicted_logits
    return loss, None if vocab_parallel_logits is None else _softmax(vocab_parallel_logits, logits_max, sum_exp_logits)


@fused_op()
def npu_fused_linear_cross_entropy_loss_with_max_sum_backward(
    grad: Tensor, input: Tensor, weight: Tensor, target_mask: Tensor, masked_target: Tensor,
    label_smoothing: float = 0.0, logits_max: Tensor | None = None, sum_exp_logits: Tensor | None = None,
    softmax: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """This card's share of the gradient of input, and the gradient of weight, from the softmax or its statistics."""
    _check_layer(input, weight)
    rows, words = input.shape[0], weight.shape[0]
    require(not label_smoothing, "the card has no label_smoothing")
    check_tensor("grad", grad, [torch.float32], shape=[rows])
    check_tensor("masked_target", masked_target, INDICES, shape=[rows])
    check_tensor("softmax", softmax, [torch.float32], shape=[rows, words])
    if softmax is None:
        softmax = _softmax(input @ weight.T, logits_max, sum_exp_logits)
    is_here = ~unpack_bits("target_mask", target_mask, rows)
    is_target = (torch.arange(words, device=input.device) == masked_target[:, None]) & is_here[:, None]
    d_logits = ((softmax - is_target.float()) * grad[:, None]).to(input.dtype)
    return d_logits @ weight, d_logits.T @ input

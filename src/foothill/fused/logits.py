"""What is done with a model's logits: the loss, and filtering before sampling."""

from __future__ import annotations

import torch
from torch import Tensor

from foothill.fused.checks import FLOATS, check_choice, check_tensor, limit_on_910, require
from foothill.fused.define import fused_op, host_values


@fused_op(differentiable=True)
def npu_cross_entropy_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "mean", ignore_index: int = -100,
    label_smoothing: float = 0.0, lse_square_scale_for_zloss: float = 0.0, return_zloss: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Cross-entropy, the log-probabilities, and two empty tensors. A reduced loss has shape [1]."""
    check_tensor("input", input, FLOATS, [2])
    check_tensor("target", target, [torch.int64], shape=input.shape[:1])
    check_tensor("weight", weight, [torch.float32], shape=input.shape[1:])
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    require(0 <= label_smoothing < 1, f"label_smoothing must be in the range [0, 1), but is {label_smoothing}")
    require(
        not (lse_square_scale_for_zloss or return_zloss), "the card has no lse_square_scale_for_zloss or return_zloss"
    )
    x = input.float()
    largest = x.amax(1, keepdim=True).detach()
    log_sum = (x - largest).exp().sum(1, keepdim=True).log()
    log_prob = x - largest - log_sum
    counted = target != ignore_index
    classes = torch.where(counted, target, 0)
    shares = counted.float() if weight is None else counted * weight.index_select(0, classes)
    losses = (log_sum + largest - input.gather(1, classes[:, None]).float())[:, 0] * shares
    if label_smoothing:
        uniform = -(log_prob if weight is None else log_prob * weight).mean(1)
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform
    losses = torch.where(counted, losses, 0.0)
    if reduction != "none":
        losses = losses.sum(0, keepdim=True) / (shares.sum() if reduction == "mean" else 1)
    return losses.to(input.dtype), log_prob.detach().to(input.dtype), input.new_empty(0), input.new_empty(0)


@fused_op(depends="values")
def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    """-inf for all but each row's k largest logits, and then for all but the fewest that hold probability p."""
    check_tensor("logits", logits, FLOATS, [2])
    check_tensor("p", p, [logits.dtype], shape=logits.shape[:1])
    check_tensor("k", k, [torch.int32], shape=logits.shape[:1])
    require(p is not None or k is not None, "p and k must not both be None")
    counts = [] if k is None else host_values(k)
    require(
        all(0 < count <= logits.shape[1] for count in counts), f"k must be from 1 to {logits.shape[1]}, but is {counts}"
    )
    limit_on_910(max(counts, default=0) <= 1024, f"k must be at most 1024, but is {counts}")
    if logits.numel() == 0:
        return logits.clone()
    # Only the candidates are sorted.
    top = logits.topk(max(counts, default=logits.shape[1])).values
    if k is not None:
        least = top.gather(1, k[:, None].long() - 1)
        logits, top = (x.masked_fill(x < least, -torch.inf) for x in (logits, top))
    if p is None:
        return logits
    log_total = logits.float().logsumexp(1, keepdim=True)
    shares = (top.float() - log_total).exp()
    wanted = p.float()[:, None]
    last = ((shares.cumsum(1) - shares < wanted) & (shares > 0)).sum(1, keepdim=True).clamp(min=1) - 1
    cutoff = top.gather(1, last)
    # Of the logits equal to the cutoff, as many of the last are kept as p needs.
    missing = wanted - (shares * (top > cutoff)).sum(1, keepdim=True)
    ties = logits == cutoff
    after = ties.sum(1, keepdim=True) - ties.cumsum(1)
    keep = (logits > cutoff) | ties & (after < (missing / shares.gather(1, last)).clamp(min=1))
    return logits.masked_fill(~keep, -torch.inf)

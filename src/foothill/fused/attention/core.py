"""Attention over [batch, heads, sequence, head size] tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foothill.fused.attention.flash import flash
from foothill.fused.attention.layouts import memory_order
from foothill.fused.attention.masks import UNLIMITED, Mask
from foothill.runtime.internals import any_requires_grad


class Attention(NamedTuple):
    """dropout(softmax(scale·query·keyᵀ + bias)) · value, where key and value may have fewer heads than query."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    mask: Mask = Mask()
    bias: Tensor | None = None  # float32
    sink: Tensor | None = None  # one more score for each head, which has no value
    dropout: Tensor | None = None  # multiplies the probabilities


class Result(NamedTuple):
    """A row that sees no key has an output and a log-sum-exp of zero, and -inf for its largest score."""

    out: Tensor
    lse: Tensor  # [batch, heads, sequence] in float32
    largest: Tensor  # the same


def attend(problem: Attention, layout: str = "BNSD") -> Result:
    """The output is BNSD, but lies in memory so that `from_bnsd` to `layout` copies nothing."""
    query, key, value, bias, sink = problem.query, problem.key, problem.value, problem.bias, problem.sink
    learns = torch.is_grad_enabled() and any_requires_grad(query, key, value, bias, sink)
    is_empty = query.numel() == 0 or value.numel() == 0
    # The kernel gives no gradient to its bias, nor through its log-sum-exp.
    if (
        is_empty
        or problem.dropout is not None
        or learns
        and (sink is not None or bias is not None and bias.requires_grad)
    ):
        return _attend_unfused(problem)
    out, lse, largest = flash(kernel_arguments(problem), memory_order(layout), learns)
    if sink is None:
        return Result(out, lse, largest)
    sink = sink.float()[:, None]
    sees_nothing = largest == -torch.inf
    total = torch.logaddexp(lse.masked_fill(sees_nothing, -torch.inf), sink)
    share = torch.exp(lse - total).masked_fill(sees_nothing, 0.0)
    return Result((out.float() * share[..., None]).to(out.dtype), total, torch.maximum(largest, sink))


def kernel_arguments(problem: Attention) -> tuple[Any, ...]:
    """The kernel skips what is outside the band by itself. All else that is hidden goes into its bias."""
    mask, bias = problem.mask, problem.bias
    rest, band = (mask, Mask()) if mask.prefix else (Mask(hidden=mask.hidden), mask)
    hidden = rest.dense(problem.query.shape[2], problem.key.shape[2], problem.query.device)
    if hidden is not None:
        bias = torch.where(hidden, -torch.inf, problem.query.new_zeros(()) if bias is None else bias)
    edges = (max(min(edge, UNLIMITED), -UNLIMITED) for edge in (band.before, band.after))
    return problem.query, problem.key, problem.value, bias, problem.scale, *edges


def grouped_product(per_query_head: Tensor, per_key_head: Tensor) -> Tensor:
    """A batched product in float32, where consecutive heads on the left share a head on the right."""
    batch, heads, rows, inner = per_query_head.shape
    left = per_query_head.float().reshape(batch, per_key_head.shape[1], heads // per_key_head.shape[1] * rows, inner)
    return (left @ per_key_head.float()).view(batch, heads, rows, per_key_head.shape[3])


def scores(problem: Attention) -> Tensor:
    result = grouped_product(problem.query, problem.key.mT) * problem.scale
    if problem.bias is not None:
        result = result + problem.bias
    hidden = problem.mask.dense(result.shape[2], result.shape[3], result.device)
    return result if hidden is None else result.masked_fill(hidden, -torch.inf)


def _attend_unfused(problem: Attention) -> Result:
    logits = scores(problem)
    sink = logits.new_full([1], -torch.inf) if problem.sink is None else problem.sink.float()
    logits = torch.cat([logits, sink[:, None, None].expand(*logits.shape[:3], 1)], -1)
    weights = torch._safe_softmax(logits, -1)[..., :-1]
    if problem.dropout is not None:
        weights = weights * problem.dropout
    out = grouped_product(weights, problem.value).to(problem.query.dtype)
    largest = logits.detach().amax(-1)
    return Result(out, logits.detach().logsumexp(-1).masked_fill(largest == -torch.inf, 0.0), largest)

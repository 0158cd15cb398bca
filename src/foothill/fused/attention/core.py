"""Attention over [batch, heads, sequence, head size] tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foothill.fused.attention.masks import Mask

_SCORES_AT_ONCE = 2**22  # when only their maxima are wanted


@dataclass(frozen=True)
class Attention:
    """dropout(softmax(scale·query·keyᵀ + bias)) · value, where key and value may have fewer heads than query."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    mask: Mask = Mask()
    bias: Tensor | None = None  # float32
    sink: Tensor | None = None  # one more score for each head, which has no value
    dropout: Tensor | None = None  # multiplies the probabilities

    @property
    def hidden(self) -> Tensor | None:
        return self.mask.dense(self.query.shape[2], self.key.shape[2], self.query.device)


class Result(NamedTuple):
    out: Tensor
    lse: Tensor  # [batch, heads, sequence] in float32; -inf in a row that sees no key, whose output is zero


def attend(problem: Attention) -> Result:
    query, key, value = problem.query, problem.key, problem.value
    if query.numel() == 0 or key.shape[2] == 0:
        rows = query.shape[:3]
        return Result(query.new_zeros(*rows, value.shape[3]), query.new_full(rows, -torch.inf, dtype=torch.float32))
    # The fused kernel gives no gradient to its bias, nor through its lse.
    inputs = [tensor for tensor in (query, key, value, problem.sink) if tensor is not None]
    learned = [problem.bias] if problem.sink is None else [*inputs, problem.bias]
    if (
        problem.dropout is not None
        or any(t is not None and t.requires_grad for t in learned)
        and torch.is_grad_enabled()
    ):
        return _attend_unfused(problem)

    bias, causal, blind = kernel_mask(problem)
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *same_head_size(query, key, value), 0.0, causal, attn_mask=bias, scale=problem.scale
    )
    out = out[..., : value.shape[3]]
    if blind is not None:
        lse = lse.masked_fill(blind, -torch.inf)
    if problem.sink is None:
        return Result(out, lse)
    total = torch.logaddexp(lse, problem.sink.float()[:, None])
    return Result((out.float() * torch.exp(lse - total)[..., None]).to(out.dtype), total)


def kernel_mask(problem: Attention) -> tuple[Tensor | None, bool, Tensor | None]:
    """The fused kernel's `attn_mask` and `is_causal`, and which rows see no key."""
    if problem.mask.is_causal(problem.query.shape[2]):
        return problem.bias, True, None
    hidden = problem.hidden
    if hidden is None:
        return problem.bias, False, None
    bias = problem.query.new_zeros(()) if problem.bias is None else problem.bias
    return torch.where(hidden, -torch.inf, bias), False, hidden.all(-1)


def same_head_size(*tensors: Tensor) -> list[Tensor]:
    """The fused kernel wants one head size, and dense heads."""
    size = max(tensor.shape[3] for tensor in tensors)
    padded = [tensor if tensor.shape[3] == size else F.pad(tensor, (0, size - tensor.shape[3])) for tensor in tensors]
    return [tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in padded]


def grouped_product(per_query_head: Tensor, per_key_head: Tensor) -> Tensor:
    """A batched product in float32, where consecutive heads on the left share a head on the right."""
    batch, heads, rows, inner = per_query_head.shape
    left = per_query_head.float().reshape(batch, per_key_head.shape[1], heads // per_key_head.shape[1] * rows, inner)
    return (left @ per_key_head.float()).view(batch, heads, rows, per_key_head.shape[3])


def scores(problem: Attention, hidden: Tensor | None, rows: slice = slice(None)) -> Tensor:
    result = grouped_product(problem.query[:, :, rows], problem.key.mT) * problem.scale
    if problem.bias is not None:
        result = result + problem.bias.expand(-1, -1, problem.query.shape[2], -1)[:, :, rows]
    return result if hidden is None else result.masked_fill(hidden[..., rows, :], -torch.inf)


def _attend_unfused(problem: Attention) -> Result:
    logits = scores(problem, problem.hidden)
    if problem.sink is not None:
        logits = torch.cat([logits, problem.sink.float()[:, None, None].expand(*logits.shape[:3], 1)], -1)
    weights = torch._safe_softmax(logits, -1)[..., : problem.key.shape[2]]
    if problem.dropout is not None:
        weights = weights * problem.dropout
    return Result(grouped_product(weights, problem.value).to(problem.query.dtype), logits.detach().logsumexp(-1))


@torch.no_grad()
def softmax_statistics(problem: Attention, lse: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest score, and the sum of exp(score - largest)."""
    if lse.numel() == 0 or problem.key.shape[2] == 0:
        return lse, torch.zeros_like(lse)
    batch, heads, rows = lse.shape
    step = max(64, _SCORES_AT_ONCE // (batch * heads * problem.key.shape[2]))
    hidden = problem.hidden
    largest = torch.cat([scores(problem, hidden, slice(row, row + step)).amax(-1) for row in range(0, rows, step)], -1)
    if problem.sink is not None:
        largest = torch.maximum(largest, problem.sink.float()[:, None])
    return largest, torch.where(largest == -torch.inf, 0.0, torch.exp(lse - largest))

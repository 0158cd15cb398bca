"""`scaled_dot_product_attention` and its gradient, on flash kernels."""

from typing import Any

import torch

from foothill.kernel.pointwise import HALF_TYPES
from foothill.ops.attention.backward import differentiate
from foothill.ops.attention.forward import Outputs, attend
from foothill.ops.attention.problem import UNLIMITED, Problem
from foothill.ops.registry import lowers
from foothill.ops.tiling import empty_like
from foothill.runtime.tape import TapeBuilder, View, broadcasts_to

aten = torch.ops.aten


def _problem(query: View, key: View, value: View, mask: View | None, scale: float | None) -> Problem | None:
    """None for what torch should compute, or refuse."""
    if query.dtype not in (torch.float32, *HALF_TYPES):
        return None
    if any(view.ndim != 4 or view.dtype != query.dtype or not view.numel for view in (query, key, value)):
        return None
    batch, heads, rows, size = query.shape
    if key.shape[:3] != value.shape[:3] or (key.shape[0], key.shape[3]) != (batch, size) or heads % key.shape[1]:
        return None
    if mask is not None:
        shape = (batch, heads, rows, key.shape[2])
        fits = broadcasts_to(mask.shape, shape)
        if mask.ndim not in (2, 4) or not fits or mask.dtype not in (torch.float32, query.dtype):
            return None
        mask = mask.expand(shape)
    return Problem(query, key, value, mask, size**-0.5 if scale is None else scale)


def _by_token(tape: TapeBuilder, dtype: torch.dtype, shape: tuple[int, ...]) -> View:
    """[batch, heads, tokens, ...] with the heads of a token together, as torch lays these results out."""
    order = [0, 2, 1, *range(3, len(shape))]
    return tape.empty(dtype, [shape[axis] for axis in order]).permute(order)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu.default)
def flash_attention(
    tape: TapeBuilder,
    query: View,
    key: View,
    value: View,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: View | None = None,
    scale: float | None = None,
) -> Any:
    problem = _problem(query, key, value, attn_mask, scale)
    if problem is None or dropout_p or value.shape != key.shape:
        return NotImplemented
    outputs = Outputs(empty_like(tape, query), None, _by_token(tape, torch.float32, query.shape[:3]))
    attend(tape, problem._replace(after=0 if is_causal else UNLIMITED), outputs)
    return outputs.out, outputs.lse


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def flash_attention_backward(
    tape: TapeBuilder,
    grad_out: View,
    query: View,
    key: View,
    value: View,
    out: View,
    logsumexp: View,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: View | None = None,
    scale: float | None = None,
) -> Any:
    problem = _problem(query, key, value, attn_mask, scale)
    agree = grad_out.shape == out.shape == query.shape and logsumexp.shape == query.shape[:3]
    if problem is None or dropout_p or value.shape != key.shape or not agree:
        return NotImplemented
    first, second, third = (_by_token(tape, view.dtype, view.shape) for view in (query, key, value))
    problem = problem._replace(after=0 if is_causal else UNLIMITED)
    differentiate(tape, problem, out, logsumexp, grad_out, (first, second, third))
    return first, second, third

"""The flash attention kernels of `foothill.ops.attention`, as operators for compositions to call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from foothill.fused.checks import FLOATS, check_broadcast, check_tensor, require
from foothill.fused.define import fused_op, has_values
from foothill.ops.registry import lowers
from foothill.runtime.tape import TapeBuilder, View


def _check(query: Any, key: Any, value: Any, bias: Any) -> tuple[int, ...]:
    """Check tensors or views, and return the shape of the result."""
    check_tensor("query", query, FLOATS, [4])
    check_tensor("key", key, [query.dtype], shape=[query.shape[0], None, None, query.shape[3]])
    check_tensor("value", value, [query.dtype], shape=[*key.shape[:3], None])
    require(all((*query.shape, *value.shape)) and query.shape[1] % key.shape[1] == 0, "the heads do not fit")
    if bias is not None:
        check_tensor("bias", bias, (torch.float32, query.dtype))
        check_broadcast("bias", bias, (*query.shape[:3], key.shape[2]))
    return (*query.shape[:3], value.shape[3])


def _problem(query: View, key: View, value: View, bias: View | None, *numbers: Any) -> Any:
    from foothill.ops.attention.problem import Problem  # the kernels load when they are first needed

    return Problem(query, key, value, bias and bias.expand((*query.shape[:3], key.shape[2])), *numbers)


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(4)]


@fused_op(namespace="foothill", depends="values")
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    before: int,
    after: int,
    order: list[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The output permuted by `order`, and each row's log-sum-exp and largest score: 0 and -inf if it sees no key."""
    shape = _check(query, key, value, bias)
    require(not has_values(query), "only its kernel computes this operator")
    lse, largest = (query.new_empty(shape[:3], dtype=torch.float32) for _ in range(2))
    return query.new_empty([shape[axis] for axis in order]), lse, largest


@lowers(torch.ops.foothill.flash_attention.default)
def _forward(tape: TapeBuilder, query: View, key: View, value: View, bias: View | None, *rest: Any) -> Any:
    from foothill.ops.attention.forward import Outputs, attend

    shape = _check(query, key, value, bias)
    *numbers, order = rest
    out = tape.empty(query.dtype, [shape[axis] for axis in order])
    lse, largest = (tape.empty(torch.float32, shape[:3]) for _ in range(2))
    attend(tape, _problem(query, key, value, bias, *numbers), Outputs(out.permute(_inverse(order)), largest, lse))
    return out, lse, largest


def _check_blocks(query: Any, key: Any, chosen: Any, side: int) -> None:
    require(side > 0 and side % 128 == 0, f"the block size must be a multiple of 128, but is {side}")
    blocks = [-(-x.shape[2] // side) for x in (query, key)]
    check_tensor("chosen", chosen, [torch.bool], shape=[*query.shape[:2], *blocks])


@fused_op(namespace="foothill", depends="values")
def flash_attention_in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    causal: bool,
    chosen: Tensor,
    side: int,
) -> Tensor:
    """Attention over the squares of the score matrix that are `chosen`. A query that sees no key gives zeros."""
    shape = _check(query, key, value, bias)
    _check_blocks(query, key, chosen, side)
    require(not has_values(query), "only its kernel computes this operator")
    return query.new_empty(shape)


@lowers(torch.ops.foothill.flash_attention_in_blocks.default)
def _forward_in_blocks(
    tape: TapeBuilder, query: View, key: View, value: View, bias: View | None, scale: float, causal: bool, chosen: View,
    side: int,
) -> View:  # fmt: skip
    from foothill.ops.attention.forward import Outputs, Sparsity, attend

    shape = _check(query, key, value, bias)
    _check_blocks(query, key, chosen, side)
    problem = _problem(query, key, value, bias, scale)
    outputs = Outputs(tape.empty(query.dtype, shape), None, tape.empty(torch.float32, shape[:3]))
    attend(tape, problem._replace(after=0) if causal else problem, outputs, Sparsity(chosen, side))
    return outputs.out


def _check_saved(shape: tuple[int, ...], dtype: torch.dtype, out: Any, lse: Any, upstream: Any) -> None:
    check_tensor("out", out, [dtype], shape=shape)
    check_tensor("upstream", upstream, [dtype], shape=shape)
    check_tensor("lse", lse, [torch.float32], shape=shape[:3])


@fused_op(namespace="foothill", depends="values")
def flash_attention_backward(
    out: Tensor, lse: Tensor, upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None,
    scale: float, before: int, after: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of query, key and value."""
    _check_saved(_check(query, key, value, bias), query.dtype, out, lse, upstream)
    require(not has_values(query), "only its kernel computes this operator")
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


@lowers(torch.ops.foothill.flash_attention_backward.default)
def _backward(tape: TapeBuilder, out: View, lse: View, upstream: View, *arguments: Any) -> Any:
    from foothill.ops.attention.backward import differentiate

    _check_saved(_check(*arguments[:4]), arguments[0].dtype, out, lse, upstream)
    d_query, d_key, d_value = (tape.empty(view.dtype, view.shape) for view in arguments[:3])
    differentiate(tape, _problem(*arguments), out, lse, upstream, (d_query, d_key, d_value))
    return d_query, d_key, d_value


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        out, lse, largest = torch.ops.foothill.flash_attention.default(*arguments)
        ctx.save_for_backward(out, lse, *arguments[:4])
        *ctx.numbers, ctx.order = arguments[4:]
        ctx.mark_non_differentiable(lse, largest)
        return out, lse, largest

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *inputs = ctx.saved_tensors
        out, upstream = (tensor.permute(_inverse(ctx.order)) for tensor in (out, upstream))
        grads = torch.ops.foothill.flash_attention_backward.default(out, lse, upstream, *inputs, *ctx.numbers)
        return *grads, None, None, None, None, None


def flash(arguments: tuple[Any, ...], order: list[int], with_gradient: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`flash_attention`, whose output is [batch, heads, rows, size] and lies in memory in `order`."""
    out, lse, largest = (_Flash.apply if with_gradient else torch.ops.foothill.flash_attention.default)(
        *arguments, order
    )
    return out if order == sorted(order) else out.permute(_inverse(order)), lse, largest

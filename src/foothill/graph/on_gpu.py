"""Operators that torch calls on npu as it would on a CPU, from the kernels that it has for a GPU.

Importing this module registers them. Attention arrives as the CPU's operator, since torch's own choice of a GPU's
kernel needs CUDA tensors. Fake tensors and autograd therefore see the same operator on either backing.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foothill.graph.composition import lower_composition
from foothill.graph.results import FLOATS
from foothill.graph.trace import replace
from foothill.kernel.pointwise import HALF_TYPES
from foothill.kernel.target import current_target
from foothill.ops.matmul import operators
from foothill.ops.matmul.product import FEW_ROWS
from foothill.ops.registry import LOWERINGS
from foothill.runtime.internals import OpOverload
from foothill.runtime.tape import TapeBuilder, View

aten = torch.ops.aten
ALIGNMENT = 8  # elements, of a head and of every stride but the last
WIDEST_FLASH_HEAD = 192  # whose gradient every GPU from sm_80 has
NARROW_FACTOR = 64  # a product by a matrix this small is bound by memory, however many rows it has
STATISTICS_ALIGNMENT = 32  # the memory-efficient kernels pad each row of log-sum-exps to this


def _aligned(x: Tensor) -> Tensor:
    """Zeros after the last axis change no product."""
    if x.shape[-1] % ALIGNMENT:
        return F.pad(x, (0, -x.shape[-1] % ALIGNMENT)).contiguous()
    fits = x.stride(-1) == 1 and not any(stride % ALIGNMENT for stride in x.stride()[:-1])
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _by_token(x: Tensor) -> Tensor:
    """With the heads of a token side by side, as the gradient kernels assume."""
    return _aligned(x).transpose(1, 2).contiguous().transpose(1, 2)


def _suits_flash(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None) -> bool:
    """Its causal mask ends at the last key, and so is torch's only for a square."""
    fits = query.dtype in HALF_TYPES and query.shape[-1] <= WIDEST_FLASH_HEAD
    return fits and mask is None and (not is_causal or query.shape[2] == key.shape[2])


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return x if x.shape[1] == query.shape[1] else x.repeat_interleave(query.shape[1] // x.shape[1], 1)


def _bias(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    if mask is None:
        return None
    keys = key.shape[2]
    return _aligned(mask.to(query.dtype).expand(*mask.shape[:-1], keys))[..., :keys].expand(*query.shape[:3], keys)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0, is_causal: bool = False, *,
    attn_mask: Tensor | None = None, scale: float | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    q, k, v = map(_aligned, (query, key, value))
    if _suits_flash(query, key, is_causal, attn_mask):
        out, sums, *_ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=scale)
    else:
        out, sums, *_ = aten._scaled_dot_product_efficient_attention(
            q, _for_each_head(k, q), _for_each_head(v, q), _bias(attn_mask, q, k), True, 0.0, is_causal, scale=scale
        )
    return _laid_out_like(query, out[..., : query.shape[-1]]), _narrowed(sums, query.shape[2])


def _laid_out_like(query: Tensor, out: Tensor) -> Tensor:
    """As on the CPU, so that the same views can be taken of it."""
    wanted = torch.empty_like(query)
    return out if out.stride() == wanted.stride() else wanted.copy_(out)


def _differentiate(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, sums: Tensor, dropout: float,
    is_causal: bool, *, attn_mask: Tensor | None = None, scale: float | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    q, k, v = map(_aligned, (query, key, value))
    upstream, out = _by_token(upstream), _by_token(out)
    if _suits_flash(query, key, is_causal, attn_mask):
        seed = query.new_empty(2, dtype=torch.uint64)  # read only for dropout
        gradients = aten._scaled_dot_product_flash_attention_backward(
            upstream, q, k, v, out, sums.contiguous(), None, None, q.shape[2], k.shape[2], 0.0, is_causal, seed, seed,
            scale=scale,
        )  # fmt: skip
    else:
        seed = query.new_empty((), dtype=torch.int64)
        padded = F.pad(sums, (0, -sums.shape[2] % STATISTICS_ALIGNMENT), value=torch.inf).contiguous()
        d_query, *shared, _ = aten._scaled_dot_product_efficient_attention_backward(
            upstream, q, _for_each_head(k, q), _for_each_head(v, q), _bias(attn_mask, q, k), out, padded, seed, seed,
            0.0, [True, True, True, False], is_causal, scale=scale,
        )  # fmt: skip
        if k.shape[1] != q.shape[1]:
            shared = [gradient.unflatten(1, (k.shape[1], -1)).sum(2) for gradient in shared]
        gradients = (d_query, *shared)
    return tuple(_narrowed(gradient, query.shape[-1]) for gradient in gradients)


def _narrowed(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-1] == size else x[..., :size].clone(memory_format=torch.contiguous_format)


def _lower_attention(function: Callable[..., Any], first: int, tape: TapeBuilder, *args: Any, **kwargs: Any) -> Any:
    """`first` is the position of the query. A call that is left to torch runs on the host, which words any error."""
    query, key, value = operands = args[first : first + 3]
    dropout = next((arg for arg in args if isinstance(arg, float)), 0.0)
    if current_target() != "triton" or dropout or query.dtype not in FLOATS:
        return NotImplemented
    if any(x.ndim != 4 or x.dtype != query.dtype or not x.numel for x in operands) or key.shape != value.shape:
        return NotImplemented
    if query.shape[::3] != key.shape[::3] or query.shape[1] % key.shape[1]:
        return NotImplemented
    return lower_composition(tape, function, args, kwargs)


def _lower_contiguous(op: OpOverload, tape: TapeBuilder, *args: Any) -> Any:
    """torch hands npu channels-last tensors, and some versions of CUDA's kernel refuse them."""
    if all(view.is_contiguous() for view in args if isinstance(view, View)) or current_target() != "triton":
        return NotImplemented
    return lower_composition(tape, lambda *given: op(*replace(given, Tensor, lambda x: x.contiguous())), args, {})


def _lower_narrow_product(lowering: Callable[..., Any], tape: TapeBuilder, *args: View, **scales: Any) -> Any:
    """cuBLAS orders its sums by the number of rows, so padding would change a row's bits. Our kernel does not."""
    left, right = args[-2:]
    if left.dtype != torch.float32 or left.ndim != 2 or left.shape[0] < FEW_ROWS:
        return NotImplemented
    return lowering(tape, *args, **scales) if max(right.shape, default=0) <= NARROW_FACTOR else NotImplemented


LOWERINGS.update(
    {
        aten.mm.default: functools.partial(_lower_narrow_product, operators.mm),
        aten.addmm.default: functools.partial(_lower_narrow_product, operators.addmm),
        aten._scaled_dot_product_flash_attention_for_cpu.default: functools.partial(_lower_attention, _attend, 0),
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default: functools.partial(
            _lower_attention, _differentiate, 1
        ),
    }
)
for _op in (aten.native_group_norm.default, aten.native_group_norm_backward.default):
    LOWERINGS[_op] = functools.partial(_lower_contiguous, _op)

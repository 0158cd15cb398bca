"""Operators that torch has under other names. Models written for older releases of torch_npu call them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from foothill.fused.checks import FLOATS, check_dim, check_tensor, require, unbuilt
from foothill.fused.define import fused_op


def _fresh(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)


@fused_op(differentiable=True)
def npu_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weightᵀ + bias."""
    check_tensor("input", input, FLOATS, [2])
    check_tensor("weight", weight, [input.dtype], shape=[None, input.shape[1]])
    check_tensor("bias", bias, [input.dtype], shape=weight.shape[:1])
    return F.linear(input, weight, bias)


@fused_op(differentiable=True)
def npu_bmmV2(self: Tensor, mat2: Tensor, output_sizes: list[int]) -> Tensor:
    """`torch.matmul`, reshaped to `output_sizes` unless that is empty."""
    check_tensor("mat2", mat2, [self.dtype])
    product = self @ mat2
    return product.reshape(output_sizes) if output_sizes else product


@fused_op(differentiable=True)
def npu_softmax_cross_entropy_with_logits(self: Tensor, labels: Tensor) -> Tensor:
    """Each row's cross-entropy against a distribution."""
    check_tensor("self", self, FLOATS, [2])
    return -(labels.float() * self.float().log_softmax(1)).sum(1).to(self.dtype)


@fused_op()
def npu_transpose(self: Tensor, perm: list[int], require_contiguous: bool = True) -> Tensor:
    """A permuted copy. `require_contiguous` only chooses how the card reads its input."""
    return _fresh(self.permute(perm))


@fused_op(differentiable=True)
def npu_confusion_transpose(self: Tensor, perm: list[int], shape: list[int], transpose_first: bool) -> Tensor:
    """A copy that is permuted and reshaped, in either order."""
    return _fresh(self.permute(perm)).view(shape) if transpose_first else _fresh(self.reshape(shape).permute(perm))


@fused_op()
def npu_broadcast(self: Tensor, size: list[int]) -> Tensor:
    """An expanded copy."""
    return _fresh(self.expand(size))


@fused_op()
def npu_slice(self: Tensor, offsets: list[int], size: list[int]) -> Tensor:
    """A copy of a box. A size of -1 reaches to the end."""
    require(len(offsets) == len(size) == self.ndim, f"offsets and size must have {self.ndim} entries")
    for dim, (start, length) in enumerate(zip(offsets, size, strict=True)):
        self = self.narrow(dim, start, self.shape[dim] - start if length == -1 else length)
    return _fresh(self)


@fused_op()
def npu_indexing(
    self: Tensor, begin: list[int], end: list[int], strides: list[int], begin_mask: int = 0, end_mask: int = 0,
    ellipsis_mask: int = 0, new_axis_mask: int = 0, shrink_axis_mask: int = 0,
) -> Tensor:  # fmt: skip
    """A copy of a strided slice."""
    unbuilt(begin_mask=begin_mask, end_mask=end_mask, ellipsis_mask=ellipsis_mask, new_axis_mask=new_axis_mask)
    unbuilt(shrink_axis_mask=shrink_axis_mask, strides=min(strides, default=1) < 0)
    require(len(begin) == len(end) == len(strides) <= self.ndim, "begin, end and strides must be equally long")
    return _fresh(self[tuple(map(slice, begin, end, strides))])


@fused_op()
def npu_pad(input: Tensor, paddings: list[int]) -> Tensor:
    """Zeros before and after each dimension, from the first."""
    require(len(paddings) % 2 == 0 and len(paddings) <= 2 * input.ndim, "paddings must be a pair for each dimension")
    pairs = [paddings[2 * dim : 2 * dim + 2] or [0, 0] for dim in range(input.ndim)]
    return F.pad(input, [amount for pair in reversed(pairs) for amount in pair])


@fused_op()
def npu_sort_v2(self: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
    """The sorted values."""
    return self.sort(dim, descending).values


@fused_op("npu_max.dim", differentiable=True)
def npu_max(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """`torch.max`, with int32 indices."""
    values, indices = self.max(check_dim("dim", dim, self.ndim), keepdim)
    return values, indices.int()


@fused_op("npu_min.dim", differentiable=True)
def npu_min(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """`torch.min`, with int32 indices."""
    values, indices = self.min(check_dim("dim", dim, self.ndim), keepdim)
    return values, indices.int()


@fused_op()
def npu_one_hot(
    self: Tensor, num_classes: int = -1, depth: int = 1, on_value: float = 1.0, off_value: float = 0.0
) -> Tensor:
    """float32 rows of length `depth`. On the card `num_classes` is the axis that they lie along."""
    unbuilt(num_classes=num_classes not in (-1, self.ndim))
    is_on = self[..., None] == torch.arange(depth, device=self.device)
    return torch.full_like(is_on, off_value, dtype=torch.float32).masked_fill(is_on, on_value)

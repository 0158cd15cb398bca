"""Quantisation, alone and after a norm."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from foothill.fused import norms
from foothill.fused.checks import (
    FLOATS,
    HALVES,
    INDICES,
    check_broadcast,
    check_choice,
    check_dim,
    check_tensor,
    given,
    limit_on_910,
    require,
    unbuilt,
)
from foothill.fused.define import fused_op
from foothill.fused.dtypes import (
    FLOAT4,
    FLOAT8S,
    INT4,
    dtype_of,
    limits,
    narrow,
    pack_bits,
    pack_int4,
    power_of_two,
    truncated_to_19_bits,
    unpack_bits,
    unpack_float4,
    unpack_int4,
)
from foothill.fused.schema import DtypeCode, Written

_TARGETS = (torch.int8, INT4, *FLOAT8S)


def target_dtype(name: str, code: int | None, choices: tuple[torch.dtype, ...] = _TARGETS) -> torch.dtype:
    dtype = dtype_of(name, code, choices[0])
    check_choice(name, dtype, choices)
    return dtype


def symmetric(x: Tensor, dtype: torch.dtype = torch.int8, dims: int | list[int] = -1) -> tuple[Tensor, Tensor]:
    """Quantise float32 so that the largest size along `dims` becomes the dtype's. The scale drops those dimensions."""
    scale = x.abs().amax(dims, keepdim=True) / limits(dtype)[1]
    return narrow(x / torch.where(scale == 0, 1.0, scale), dtype), scale.squeeze(dims)


def static(x: Tensor, scale: Tensor, zero: Tensor | None, divide: bool, dtype: torch.dtype = torch.int8) -> Tensor:
    scaled = x.float() / scale.float() if divide else x.float() * scale.float()
    return narrow(scaled if zero is None else scaled + zero.float(), dtype)


def _smoothed(
    x: Tensor, smooth_scales: Tensor | None, group_index: Tensor | None, mode: str
) -> tuple[Tensor, list[int]]:
    """The input of a dynamic quantisation in float32, and the dimensions that share a scale."""
    check_tensor("input", x, HALVES, range(2, 9))
    check_choice("quant_mode", mode, ("pertoken", "perchannel", "pertensor"))
    require(x.shape[-1] > 0, "input's last dimension must not be empty")
    dims = {"pertoken": [-1], "perchannel": [-2], "pertensor": list(range(x.ndim))}[mode]
    if group_index is not None:
        check_tensor("group_index", group_index, INDICES, [1])
        table = given("smooth_scales", smooth_scales)
        check_tensor("smooth_scales", table, HALVES, shape=[len(group_index), x.shape[-1]])
        rows = torch.arange(x.shape[:-1].numel(), device=x.device)
        groups = (rows[:, None] >= group_index[:-1]).sum(-1)
        return x.float() * table.index_select(0, groups).view(x.shape).float(), dims
    if smooth_scales is None:
        return x.float(), dims
    by_row = mode == "perchannel"
    check_tensor("smooth_scales", smooth_scales, HALVES, shape=[x.shape[-2 if by_row else -1]])
    return x.float() * (smooth_scales[:, None] if by_row else smooth_scales).float(), dims


@fused_op()
def npu_dynamic_quant(
    input: Tensor, *, smooth_scales: Tensor | None = None, group_index: Tensor | None = None,
    dst_type: DtypeCode | None = None, quant_mode: str = "pertoken", dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Each row over its own scale, and the scales."""
    unbuilt(dst_type_max=dst_type_max)
    x, dims = _smoothed(input, smooth_scales, group_index, quant_mode)
    y, scale = symmetric(x, target_dtype("dst_type", dst_type), dims)
    return y, torch.atleast_1d(scale)


@fused_op()
def npu_dynamic_quant_asymmetric(
    input: Tensor, *, smooth_scales: Tensor | None = None, group_index: Tensor | None = None,
    dst_type: DtypeCode | None = None, quant_mode: str = "pertoken", dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Each row's range stretched over the dtype's, and the scales and offsets."""
    unbuilt(dst_type_max=dst_type_max)
    x, dims = _smoothed(input, smooth_scales, group_index, quant_mode)
    dtype = target_dtype("dst_type", dst_type)
    low, high = limits(dtype)
    largest = x.amax(dims, keepdim=True)
    scale = (largest - x.amin(dims, keepdim=True)) / (high - low)
    scale = torch.where(scale == 0, 1.0, scale)
    offset = high - largest / scale
    y = narrow(x / scale + offset, dtype)
    return y, torch.atleast_1d(scale.squeeze(dims)), torch.atleast_1d(offset.squeeze(dims))


@fused_op()
def npu_quantize(
    self: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: DtypeCode, axis: int = 1, div_mode: bool = True
) -> Tensor:
    """round(x / scales + zero_points), or x·scales without `div_mode`."""
    check_tensor("self", self, FLOATS, range(1, 9))
    check_tensor("scales", scales, FLOATS)
    if not div_mode:
        axis = -2 if axis == -2 else -1  # all that the card tells apart
    if scales.numel() > 1 or (zero_points is not None and zero_points.numel() > 1):
        axis = check_dim("axis", axis, self.ndim)

    def along_axis(name: str, factor: Tensor) -> Tensor:
        if factor.ndim == 1 and factor.numel() > 1:
            factor = factor.view(-1, *[1] * (self.ndim - 1 - axis))
        check_broadcast(name, factor, self.shape)
        return factor

    zero = None if zero_points is None else along_axis("zero_points", zero_points)
    target = target_dtype("dtype", dtype, (*_TARGETS, torch.uint8, torch.int32))
    return static(self, along_axis("scales", scales), zero, div_mode, target)


@fused_op(namespace="atb")
def _npu_quantize_per_tensor(x: Tensor, scale: Tensor, zero_point: Tensor, y: Written) -> None:
    """round(x / scale) + zero_point, as int8."""
    check_tensor("x", x, HALVES)
    check_tensor("y", y, [torch.int8], shape=x.shape)
    check_broadcast("scale", scale, x.shape)
    rounded = (x.float() / scale.float()).round()
    if zero_point.numel():
        check_broadcast("zero_point", zero_point, x.shape)
        rounded = rounded + zero_point
    y.copy_(narrow(rounded, torch.int8))


@fused_op()
def npu_anti_quant(
    x: Tensor, scale: Tensor, *, offset: Tensor | None = None, dst_dtype: DtypeCode | None = None,
    src_dtype: DtypeCode | None = None,
) -> Tensor:  # fmt: skip
    """(x + offset)·scale. An int32 holds eight int4."""
    check_tensor("x", x, (torch.int8, torch.int32, *FLOAT8S), range(1, 9))
    target_dtype("src_dtype", src_dtype, (INT4 if x.dtype == torch.int32 else x.dtype,))
    values = (unpack_int4(x) if x.dtype == torch.int32 else x).float()
    check_tensor("scale", scale, FLOATS, [1])
    check_tensor("offset", offset, [scale.dtype], shape=scale.shape)
    check_broadcast("scale", scale, values.shape)
    shifted = values if offset is None else values + offset.float()
    return (shifted * scale.float()).to(target_dtype("dst_dtype", dst_dtype, HALVES))


@fused_op()
def npu_trans_quant_param(scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0) -> Tensor:
    """Pack a scale's top 19 bits, and a 9-bit offset, into the int64 that the card's matmuls take."""
    check_tensor("scale", scale, [torch.float32], (1, 2))
    check_tensor("offset", offset, [torch.float32], (1, 2))
    check_choice("round_mode", round_mode, (0, 1, None))
    bits = truncated_to_19_bits(scale, nearest=bool(round_mode)).view(torch.int32)
    packed = bits.long() & 0xFFFFFFFF | 1 << 46
    return packed if offset is None else packed | (offset.round().clamp(-256, 255).long() & 0x1FF) << 37


@fused_op()
def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    """Eight values in [-8, 7] to each int32."""
    check_tensor("weight", weight, [torch.int32], (2, 3))
    unbuilt(inner_k_tiles=inner_k_tiles)
    return pack_int4(weight)


@fused_op()
def npu_dynamic_block_quant(
    x: Tensor, *, min_scale: float = 0.0, round_mode: str = "rint", dst_type: DtypeCode = 1, row_block_size: int = 1,
    col_block_size: int = 128, dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Each block of the last two dimensions over its own scale, and the scales."""
    check_tensor("x", x, HALVES, (2, 3))
    check_choice("round_mode", round_mode, ["rint"])
    require(row_block_size > 0 and col_block_size > 0, "row_block_size and col_block_size must be positive")
    unbuilt(dst_type_max=dst_type_max)
    dtype = target_dtype("dst_type", dst_type, (torch.int8, *FLOAT8S))
    limit_on_910(
        dtype != torch.int8 or (row_block_size, col_block_size) == (1, 128),
        f"row_block_size and col_block_size must be 1 and 128, but are {row_block_size} and {col_block_size}",
    )
    rows, columns = x.shape[-2:]
    padding = (0, -columns % col_block_size, 0, -rows % row_block_size)
    padded = F.pad(x, padding) if any(padding) else x
    blocks = padded.float().unflatten(-1, (-1, col_block_size)).unflatten(-3, (-1, row_block_size))
    scale = (blocks.abs().amax((-3, -1), keepdim=True) / limits(dtype)[1]).clamp(min=min_scale)
    y = narrow(blocks / torch.where(scale == 0, 1.0, scale), dtype)
    return y.view(padded.shape)[..., :rows, :columns], scale.squeeze((-3, -1))


@fused_op()
def npu_dynamic_mx_quant(
    input: Tensor, *, axis: int = -1, round_mode: str = "rint", dst_type: DtypeCode = 296, block_size: int = 32,
    scale_alg: int | None = 0, dst_type_max: float = 0.0, max_low_bound: float = 0.0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Microscaling: each block along `axis` over a power of two. The e8m0 scales come in pairs, as uint8."""
    check_tensor("input", input, FLOATS, range(1, 8))
    axis = check_dim("axis", axis, input.ndim)
    require(0 < block_size <= 1024 and block_size % 32 == 0, "block_size must be a multiple of 32, up to 1024")
    unbuilt(round_mode=round_mode != "rint", scale_alg=scale_alg not in (None, 0, 1))
    unbuilt(dst_type_max=dst_type_max, max_low_bound=max_low_bound)
    dtype = target_dtype("dst_type", dst_type, (FLOAT4, *FLOAT8S))
    length, largest = input.shape[axis], limits(dtype)[1]
    blocks = F.pad(input.movedim(axis, -1).float(), (0, -length % (2 * block_size))).unflatten(-1, (-1, block_size))
    size = blocks.abs().amax(-1, keepdim=True)
    if scale_alg:  # the least power of two at which nothing saturates
        exponent = (size / largest).view(torch.int32) + 0x7FFFFF >> 23
    else:
        exponent = (size.view(torch.int32) >> 23) - math.floor(math.log2(largest))
    scale = torch.where(size.isfinite(), exponent.clamp(0, 254), 255).to(torch.uint8)
    scaled = (blocks / power_of_two(scale)).flatten(-2)[..., :length].movedim(-1, axis)
    return narrow(scaled, dtype), scale.squeeze(-1).unflatten(-1, (-1, 2)).movedim(-2, axis)


@fused_op()
def npu_kronecker_quant(
    x: Tensor, kronecker_p1: Tensor, kronecker_p2: Tensor, clip_ratio: float | None = None,
    dst_dtype: DtypeCode | None = None, dst_type_max: float | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """p1 @ x @ p2 for each matrix of x, as packed int4 with one scale."""
    check_tensor("x", x, HALVES, [3])
    check_tensor("kronecker_p1", kronecker_p1, [x.dtype], shape=[x.shape[1]] * 2)
    check_tensor("kronecker_p2", kronecker_p2, [x.dtype], shape=[x.shape[2]] * 2)
    require(clip_ratio is None or 0 < clip_ratio <= 1, f"clip_ratio must be in the range (0, 1], but is {clip_ratio}")
    unbuilt(dst_dtype=dtype_of("dst_dtype", dst_dtype, torch.int32) not in (torch.int32, INT4))
    unbuilt(dst_type_max=dst_type_max)
    y = (kronecker_p1 @ (x @ kronecker_p2)).float()
    scale = y.abs().amax((1, 2), keepdim=True) / (7 * (clip_ratio or 1.0))
    return narrow(y / torch.where(scale == 0, 1.0, scale), INT4), scale.flatten()


def _add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> tuple[Tensor, Tensor]:
    check_tensor("x1", x1, HALVES)
    check_tensor("gamma", gamma, [x1.dtype])
    check_tensor("beta", beta, [x1.dtype], shape=gamma.shape)
    total = norms.residual_sum(x1, x2)
    y, _ = norms.rms_norm(total, gamma, epsilon)
    return y if beta is None else y + beta.float(), total.to(x1.dtype)


@fused_op()
def npu_add_rms_norm_quant(
    x1: Tensor, x2: Tensor, gamma: Tensor, scales1: Tensor, zero_points1: Tensor | None, beta: Tensor | None = None,
    scales2: Tensor | None = None, zero_points2: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-6,
    div_mode: bool = True, dst_type: DtypeCode | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """RMSNorm of x1 + x2 under each of two given scales, and the sum. Without `scales2` the second is zero."""
    check_choice("axis", axis, (-1, x1.ndim - 1))
    y, total = _add_rms_norm(x1, x2, gamma, beta, epsilon)
    factors = {"scales1": scales1, "zero_points1": zero_points1, "scales2": scales2, "zero_points2": zero_points2}
    for name, factor in factors.items():
        if factor is not None:
            check_broadcast(name, factor, gamma.shape)
    dtype = target_dtype("dst_type", dst_type, (torch.int8, *FLOAT8S))
    first = static(y, scales1, zero_points1, div_mode, dtype)
    return (
        first,
        torch.zeros_like(first) if scales2 is None else static(y, scales2, zero_points2, div_mode, dtype),
        total,
    )


@fused_op()
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor, x2: Tensor, gamma: Tensor, *, smooth_scale1: Tensor | None = None, smooth_scale2: Tensor | None = None,
    beta: Tensor | None = None, epsilon: float = 1e-6, output_mask: list[bool] | None = None,
    y_dtype: DtypeCode | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """RMSNorm of x1 + x2 quantised by row up to twice, the sum, and the scales. An unwanted result is one zero."""
    check_tensor("x1", x1, ranks=range(2, 9))
    check_tensor("gamma", gamma, ranks=[1])
    y, total = _add_rms_norm(x1, x2, gamma, beta, epsilon)
    wanted = output_mask or [True, smooth_scale2 is not None]
    require(len(wanted) == 2, f"output_mask must have two entries, but is {output_mask}")
    dtype = target_dtype("y_dtype", y_dtype)

    def quantised(name: str, smooth: Tensor | None, is_wanted: bool) -> tuple[Tensor, Tensor]:
        check_tensor(name, smooth, [x1.dtype], shape=gamma.shape)
        if not is_wanted:
            return y.new_zeros((), dtype=torch.int32 if dtype == INT4 else dtype), y.new_zeros(())
        return symmetric(y if smooth is None else y * smooth.float(), dtype)

    y1, scale1 = quantised("smooth_scale1", smooth_scale1, wanted[0])
    y2, scale2 = quantised("smooth_scale2", smooth_scale2, wanted[1])
    return y1, y2, total, scale1, scale2


@fused_op(differentiable=True, autograd="steps")  # a cast need save nothing
def npu_dtype_cast(self: Tensor, dtype: DtypeCode, input_dtype: DtypeCode | None = None) -> Tensor:
    """A conversion that also knows float4, which it holds two to a uint8."""
    source = dtype_of("input_dtype", input_dtype, self.dtype)
    unbuilt(input_dtype=source not in (self.dtype, FLOAT4))
    values = unpack_float4(self) if source == FLOAT4 else self
    target = dtype_of("dtype", dtype)
    unbuilt(dtype=target == INT4)
    return narrow(values.float(), target) if target == FLOAT4 else values.to(target, copy=True)


@fused_op(differentiable=True, autograd="steps")
def _npu_dtype_cast(self: Tensor, dtype: torch.dtype) -> Tensor:
    """A conversion."""
    return self.to(dtype, copy=True)


@fused_op(namespace="atb")
def _npu_quant_rms_norm(
    self: Tensor, gamma: Tensor, beta: Tensor, scale: Tensor, offset: Tensor, output: Written, eps: float = 1e-5
) -> None:
    """(RMSNorm + beta) / scale + offset, written to the int8 `output`."""
    check_tensor("self", self, HALVES, range(1, 9))
    check_tensor("beta", beta, [self.dtype], shape=gamma.shape)
    check_tensor("scale", scale, [self.dtype], shape=[1])
    check_tensor("offset", offset, [torch.int8], shape=[1])
    check_tensor("output", output, [torch.int8], shape=self.shape)
    y, _ = norms.rms_norm(self, gamma.flatten(), eps)
    output.copy_(static(y + beta.flatten(), scale, offset, True, torch.int8))


@fused_op()
def npu_sign_bits_pack(self: Tensor, size: int) -> Tensor:
    """A bit for each element, set unless it is negative, as `size` rows of bytes."""
    check_tensor("self", self, FLOATS, [1])
    return _as_rows(pack_bits(~(self < 0)), size)


@fused_op()
def npu_sign_bits_unpack(input: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """1 for each set bit and -1 for each other, as `size` rows."""
    check_tensor("input", input, ranks=[1])
    check_choice("dtype", dtype, (torch.float16, torch.float32))
    return _as_rows(unpack_bits("input", input, input.numel() * 8).to(dtype) * 2 - 1, size)


def _as_rows(x: Tensor, size: int) -> Tensor:
    require(size > 0 and x.numel() % size == 0, f"size must divide the result's {x.numel()} elements, but is {size}")
    return x.view(size, x.numel() // size)

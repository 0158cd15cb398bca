"""Matrix products of quantised operands."""

from __future__ import annotations

import torch
from torch import Tensor

from foothill.fused.checks import (
    FLOATS,
    HALVES,
    check_broadcast,
    check_choice,
    check_tensor,
    given,
    limit,
    limit_on_910,
    require,
    unbuilt,
)
from foothill.fused.define import fused_op
from foothill.fused.dtypes import (
    FLOAT4,
    FLOAT8S,
    dtype_of,
    narrow,
    power_of_two,
    scale_offset,
    scale_values,
    truncated_to_19_bits,
    unpack_float4,
    unpack_int4,
)
from foothill.fused.quantise import target_dtype
from foothill.fused.schema import DtypeCode, Written

_E8M0 = torch.float8_e8m0fnu


def unpacked_weight(name: str, weight: Tensor, depth: int, float4: bool = False) -> Tensor:
    """A [..., depth, n] weight. A 4-bit one is packed along n, unless it is the transpose of one packed along depth."""
    if float4 or weight.dtype == torch.int32:
        unpack = unpack_float4 if float4 else unpack_int4
        weight = unpack(weight, -1 if weight.shape[-2] == depth else -2)
    require(weight.shape[-2] == depth, f"{name} must have {depth} rows to match the input, but has {weight.shape[-2]}")
    return weight


def integer_product(x: Tensor, weight: Tensor) -> Tensor:
    """The exact int32 product of int8 operands, whose batch dimensions broadcast."""
    if weight.ndim == 2:
        rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
        return torch._int_mm(rows, weight).view(*x.shape[:-1], weight.shape[1])
    batch = torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2])
    left, right = (operand.expand(*batch, -1, -1).flatten(0, -3) for operand in (x, weight))
    return torch.stack([torch._int_mm(a, b) for a, b in zip(left, right, strict=True)]).unflatten(0, batch)


def spread(name: str, factor: Tensor, dim: int, size: int, group: int = 0) -> Tensor:
    """Repeat each group's factor to `size` along `dim`. Without `group`, the groups divide `size` evenly."""
    count = factor.shape[dim]
    group = group or -(-size // max(count, 1))
    require(count == -(-size // max(group, 1)), f"{name} of shape {list(factor.shape)} does not cover {size} in groups")
    return factor if count == 1 else factor.repeat_interleave(group, dim).narrow(dim, 0, size)


def dequantised_weight(name: str, weight: Tensor, scale: Tensor, offset: Tensor | None, group: int = 0) -> Tensor:
    """(weight + offset)·scale in float32, with factors for the tensor, each column, or each column's groups."""
    check_tensor(name, scale, ranks=(1, 2))
    check_tensor(f"the offset of {name}", offset, shape=scale.shape)
    depth, width = weight.shape[-2:]

    def expanded(factor: Tensor) -> Tensor:
        factor = torch.atleast_2d(factor)
        check_broadcast(name, factor[0], [width])
        return spread(name, factor, 0, depth, group if len(factor) > 1 else 0)

    shifted = weight.float() if offset is None else weight.float() + expanded(offset.float())
    return shifted * expanded(scale_values(name, scale))


def scaled_product(
    x: Tensor, weight: Tensor, scale: Tensor, token_scale: Tensor | None = None, bias: Tensor | None = None,
    group: int = 0,
) -> Tensor:  # fmt: skip
    """(x @ weight + int32 bias)·scale·token_scale + float bias in float32, for int8 and packed int4 operands.

    With int8 rows and an int4 weight, the card splits each row into two int4 halves and computes with x - 8. Its
    callers pass a float bias that puts this right, and that is added before `token_scale`.
    """
    mixed = x.dtype == torch.int8 and weight.dtype == torch.int32
    x = unpack_int4(x) if x.dtype == torch.int32 else x
    weight = unpacked_weight("the weight", weight, x.shape[-1])
    shape = (*torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2]), x.shape[-2], weight.shape[-1])
    if bias is not None:
        check_broadcast("bias", bias, shape)
    if mixed or (scale.ndim == 2 and len(scale) > 1):
        y = (x.float() - 8 * mixed) @ dequantised_weight("scale", weight, scale, None, group)
        if mixed and bias is not None:
            y, bias = y + bias.float(), None
        require(bias is None or bias.is_floating_point(), "bias cannot be int32 with a scale for each group")
    else:
        check_broadcast("scale", scale, [1, shape[-1]])
        total = integer_product(x, weight)
        if bias is not None and not bias.is_floating_point():
            total, bias = total + bias, None
        y = total.float() * scale_values("scale", scale)
    if token_scale is not None:
        y = y * _column("the per-token scale", token_scale, shape)
    return y if bias is None else y + bias.float()


def _column(name: str, token_scale: Tensor, shape: tuple[int, ...]) -> Tensor:
    check_tensor(name, token_scale, [torch.float32])
    count = token_scale.numel()
    require(count in (1, shape[-2]), f"{name} must hold one value for each of the {shape[-2]} rows, but holds {count}")
    return token_scale.reshape(count, 1)


def finish(y: Tensor, dtype: torch.dtype, scale: Tensor, offset: Tensor | None = None) -> Tensor:
    """Round a scaled product to the output dtype. An int8 one is shifted by `offset`, or by the one in `scale`."""
    if dtype != torch.int8:
        require(offset is None, "offset is only for an int8 output")
        return y.to(dtype)
    if not scale.is_floating_point():
        return narrow(y + scale_offset(scale), dtype)
    if offset is not None:
        check_broadcast("offset", offset, [1, y.shape[-1]])
    return narrow(y if offset is None else y + offset.float().round(), dtype)


def _float_operand(name: str, x: Tensor, scale: Tensor | None, code: int | None, dim: int, groups: list[int]) -> Tensor:
    """A float8 or float4 operand times its scales. `dim` is the one summed over; `groups` are the block's sides."""
    values = x.float()
    if scale is None:
        return values
    if dtype_of(f"the dtype of {name}", code, scale.dtype) == _E8M0:
        factors = power_of_two(scale)
        if factors.ndim == values.ndim + 1:  # in pairs, as npu_dynamic_mx_quant gives them
            factors = factors.movedim(-1, dim).flatten(dim - 1, dim)
        blocks = min(-(-values.shape[dim] // 32), factors.shape[dim])
        factors = spread(name, factors.narrow(dim, 0, blocks), dim, values.shape[dim], 32)
    elif scale.ndim == 1:
        factors = scale_values(name, scale).unsqueeze(dim)
    else:
        factors = spread(name, scale_values(name, scale), -2, values.shape[-2], groups[0])
        factors = spread(name, factors, -1, values.shape[-1], groups[1])
    check_broadcast(name, factors, values.shape)
    return values * factors


@fused_op()
def npu_quant_matmul(
    x1: Tensor, x2: Tensor, scale: Tensor, *, offset: Tensor | None = None, pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None, output_dtype: DtypeCode | None = None, x1_dtype: DtypeCode | None = None,
    x2_dtype: DtypeCode | None = None, pertoken_scale_dtype: DtypeCode | None = None,
    scale_dtype: DtypeCode | None = None, group_sizes: list[int] | None = None, y_scale: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The scaled product of int8, int4, float8 or float4 operands."""
    check_tensor("x1", x1, ranks=range(2, 7))
    check_tensor("x2", x2, ranks=range(2, 7))
    check_tensor("bias", bias, (torch.int32, *FLOATS), (1, 2, 3))
    limit(max(x1.shape[-1], x2.shape[-1]) <= 65535, "the last dimensions of x1 and x2 must be at most 65535")
    require(group_sizes is None or len(group_sizes) == 3, f"group_sizes must be [m, n, k], but is {group_sizes}")
    unbuilt(y_scale=y_scale)
    dtype = target_dtype("output_dtype", output_dtype, (torch.int8, torch.int32, *FLOATS))
    left, right = dtype_of("x1_dtype", x1_dtype, x1.dtype), dtype_of("x2_dtype", x2_dtype, x2.dtype)
    group_m, group_n, group_k = group_sizes or (0, 0, 0)

    if left in (FLOAT4, *FLOAT8S):
        check_choice("x2's dtype", right, (FLOAT4, *FLOAT8S))
        require(dtype != torch.int32, "an int32 output_dtype is for int8 operands")
        x1 = unpack_float4(x1) if left == FLOAT4 else x1.view(left)
        x2 = unpacked_weight("x2", x2 if right == FLOAT4 else x2.view(right), x1.shape[-1], right == FLOAT4)
        rows = _float_operand("pertoken_scale", x1, pertoken_scale, pertoken_scale_dtype, -1, [group_m, group_k])
        y = rows @ _float_operand("scale", x2, scale, scale_dtype, -2, [group_k, group_n])
        return finish(y if bias is None else y + bias.float(), dtype, scale, offset)

    check_tensor("x1", x1, (torch.int8, torch.int32))
    check_tensor("x2", x2, (torch.int8, torch.int32) if x1.dtype == torch.int8 else [torch.int32])
    check_tensor("scale", scale, (torch.float32, torch.bfloat16, torch.int64, torch.uint64))
    unbuilt(x1_dtype=left != x1.dtype, x2_dtype=right != x2.dtype, group_sizes=group_m > 1 or group_n > 1)
    if dtype == torch.int32:  # the card then applies no scale
        check_tensor("x2", x2, [torch.int8])
        check_tensor("bias", bias, [torch.int32])
        require(pertoken_scale is None and offset is None, "an int32 output takes no pertoken_scale or offset")
        total = integer_product(x1, unpacked_weight("x2", x2, x1.shape[-1]))
        return total if bias is None else total + bias
    if x1.dtype != x2.dtype:
        require(bias is None, "int8 by int4 takes its bias as offset")
        check_choice("output_dtype, for int8 by int4,", dtype, FLOATS)
        return scaled_product(x1, x2, scale, pertoken_scale, offset, group_k).to(dtype)
    if offset is not None and offset.ndim == 2 and x1.dtype == torch.int32:  # the zero point of each group of weights
        check_choice("output_dtype, with an offset for each group,", dtype, FLOATS)
        rows = unpack_int4(x1).float()
        y = rows @ dequantised_weight("scale", unpacked_weight("x2", x2, rows.shape[-1]), scale, -offset, group_k)
        require(bias is None, "int4 with an offset for each group takes no bias")
        return (y * _column("pertoken_scale", given("pertoken_scale", pertoken_scale), y.shape)).to(dtype)
    if scale.dtype == torch.float32 and pertoken_scale is None and dtype in (torch.int8, torch.float16):
        scale = truncated_to_19_bits(scale)
    return finish(scaled_product(x1, x2, scale, pertoken_scale, bias, group_k), dtype, scale, offset)


@fused_op()
def npu_weight_quant_batchmatmul(
    x: Tensor, weight: Tensor, antiquant_scale: Tensor, antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None, quant_offset: Tensor | None = None, bias: Tensor | None = None,
    antiquant_group_size: int = 0, inner_precise: int = 0, weight_dtype: DtypeCode | None = None,
) -> Tensor:  # fmt: skip
    """x @ ((weight + offset)·scale) + bias, as int8 if `quant_scale` is given."""
    check_tensor("x", x, HALVES, [2])
    check_tensor("weight", weight, (torch.int8, torch.int32, *FLOAT8S), [2])
    check_tensor("antiquant_scale", antiquant_scale, (x.dtype, torch.int64))
    check_tensor("bias", bias, FLOATS)
    unbuilt(weight_dtype=dtype_of("weight_dtype", weight_dtype, weight.dtype) != weight.dtype)
    weight = unpacked_weight("weight", weight, x.shape[1])
    limit(max(weight.shape) <= 65535, f"weight's sizes must be at most 65535, but are {list(weight.shape)}")
    weight = dequantised_weight("antiquant_scale", weight, antiquant_scale, antiquant_offset, antiquant_group_size)
    if bias is not None:
        check_broadcast("bias", bias, [1, weight.shape[1]])
    y = float_product(x, weight.to(x.dtype), bias)
    if quant_scale is None:
        require(quant_offset is None, "quant_offset needs quant_scale")
        return y
    check_broadcast("quant_scale", quant_scale, [1, weight.shape[1]])
    return finish(y.float() * scale_values("quant_scale", quant_scale), torch.int8, quant_scale, quant_offset)


def float_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None or bias.dtype == x.dtype:
        return torch.nn.functional.linear(x, weight.T, None if bias is None else bias.flatten())
    return ((x @ weight).float() + bias.float()).to(x.dtype)


def _permuted_operands(x1: Tensor, x2: Tensor, *perms: list[int] | None) -> tuple[Tensor, Tensor]:
    perm_x1, perm_x2, perm_y = (
        list(perm or default) for perm, default in zip(perms, ([0, 1, 2], [0, 1, 2], [1, 0, 2]), strict=True)
    )
    check_choice("perm_x1", perm_x1, ([0, 1, 2], [1, 0, 2]))
    check_choice("perm_x2", perm_x2, ([0, 1, 2], [0, 2, 1]))
    check_choice("perm_y", perm_y, ([1, 0, 2],))
    x1, x2 = x1.permute(perm_x1), x2.permute(perm_x2)
    check_tensor("the second operand, permuted,", x2, shape=[x1.shape[0], x1.shape[2], None])
    return x1, x2


def _split_batches(y: Tensor, factor: int | None) -> Tensor:
    """[B, M, N] as [M, B, N], or as [factor, M, B·N / factor]."""
    if factor in (None, 1):
        return y.transpose(0, 1)
    require(factor and factor > 0 and len(y) % factor == 0, f"batch_split_factor must divide {len(y)}, but is {factor}")
    return y.unflatten(0, (factor, -1)).transpose(1, 2).flatten(2)


@fused_op()
def npu_transpose_batchmatmul(
    input: Tensor, weight: Tensor, *, bias: Tensor | None = None, scale: Tensor | None = None,
    perm_x1: list[int] | None = None, perm_x2: list[int] | None = None, perm_y: list[int] | None = None,
    batch_split_factor: int | None = 1,
) -> Tensor:  # fmt: skip
    """A batched product as [M, B, N], or with `scale` as int8 [M, 1, B·N]."""
    check_tensor("input", input, FLOATS, [3])
    check_tensor("weight", weight, [input.dtype], [3])
    require(bias is None, "the card takes no bias")
    limit_on_910(
        weight.shape[1] % 16 == weight.shape[2] % 16 == 0,
        f"weight's last two dimensions must be multiples of 16, but its shape is {list(weight.shape)}",
    )
    y = _split_batches(torch.bmm(*_permuted_operands(input, weight, perm_x1, perm_x2, perm_y)), batch_split_factor)
    if scale is None:
        return y
    require(batch_split_factor in (None, 1), "batch_split_factor must be 1 with scale")
    check_tensor("scale", scale, (torch.int64, torch.uint64), shape=[y.shape[1] * y.shape[2]])
    return finish(y.flatten(1).unsqueeze(1).float() * scale_values("scale", scale), torch.int8, scale)


@fused_op()
def npu_transpose_quant_batchmatmul(
    x1: Tensor, x2: Tensor, dtype: DtypeCode, *, bias: Tensor | None = None, x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None, group_sizes: list[int] | None = None, perm_x1: list[int] | None = None,
    perm_x2: list[int] | None = None, perm_y: list[int] | None = None, batch_split_factor: int | None = 1,
    x1_dtype: DtypeCode | None = None, x2_dtype: DtypeCode | None = None,
) -> Tensor:  # fmt: skip
    """A batched product of float8 operands as [M, B, N], with a scale for each row and column, or microscales."""
    check_tensor("x1", x1, FLOAT8S, [3])
    check_tensor("x2", x2, FLOAT8S, [3])
    require(bias is None, "the card takes no bias")
    unbuilt(x1_dtype=dtype_of("x1_dtype", x1_dtype, x1.dtype) != x1.dtype)
    unbuilt(x2_dtype=dtype_of("x2_dtype", x2_dtype, x2.dtype) != x2.dtype)
    unbuilt(group_sizes=any(size not in (0, fixed) for size, fixed in zip(group_sizes or (), (1, 1, 32), strict=False)))
    left, right = _permuted_operands(x1, x2, perm_x1 or [1, 0, 2], perm_x2, perm_y)
    # Microscales are laid out like their operand.
    x1_scale, x2_scale = (
        scale.permute(*perm, 3).view(_E8M0) if scale is not None and scale.ndim == 4 else scale
        for scale, perm in ((x1_scale, perm_x1 or [1, 0, 2]), (x2_scale, perm_x2 or [0, 1, 2]))
    )
    y = _float_operand("x1_scale", left, x1_scale, None, -1, [0, 0]) @ _float_operand(
        "x2_scale", right, x2_scale, None, -2, [0, 0]
    )
    return _split_batches(y.to(target_dtype("dtype", dtype, HALVES)), batch_split_factor)


@fused_op(namespace="atb")
def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, C: Written) -> None:
    """C += xᵀ @ weight, accumulated in float32."""
    check_tensor("x", x, HALVES, [2])
    check_tensor("weight", weight, [x.dtype], shape=[len(x), None])
    check_tensor("C", C, [torch.float32], shape=[x.shape[1], weight.shape[1]])
    C.addmm_(x.T.float(), weight.float())

"""Grouped matrix products: each expert's weight for its own run of rows. Rows beyond the last group give zeros."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foothill.fused.activations import halves, npu_fast_gelu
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
from foothill.fused.define import fused_op, has_values
from foothill.fused.dtypes import CARD_CODES, dtype_of
from foothill.fused.matmul import (
    dequantised_weight,
    finish,
    float_product,
    integer_product,
    scaled_product,
    unpacked_weight,
)
from foothill.fused.quantise import static, symmetric
from foothill.fused.schema import DtypeCode

_FACTORS = "bias", "scale", "offset", "antiquant_scale", "antiquant_offset"
_ACTIVATIONS: dict[int | None, Callable[[Tensor], Tensor]] = {
    None: lambda y: y,
    0: lambda y: y,
    1: F.relu,
    2: lambda y: F.gelu(y, approximate="tanh"),
    4: npu_fast_gelu,
    5: F.silu,
}


def _groups(group_list: Tensor | list[int], kind: int | None, experts: int, total: int) -> list[tuple[int, slice]]:
    """Each group's expert and rows. Kind 0 lists where groups end, 1 their sizes, and 2 (expert, size) pairs."""
    check_choice("group_list_type", kind, (None, 0, 1, 2))
    if isinstance(group_list, Tensor):
        check_tensor("group_list", group_list, [torch.int64], shape=[None, 2] if kind == 2 else [None])
    require(kind == 2 or len(group_list) == experts, f"group_list must have an entry for each of the {experts} weights")
    if isinstance(group_list, Tensor) and not has_values(group_list):
        return [(0, slice(0, total)), *((expert, slice(total, total)) for expert in range(1, experts))]
    entries: list[Any] = group_list.tolist() if isinstance(group_list, Tensor) else group_list
    owners = [entry[0] for entry in entries] if kind == 2 else range(experts)
    sizes = [entry[1] for entry in entries] if kind == 2 else entries
    bounds = list(pairwise([0, *(accumulate(sizes) if kind else sizes)]))
    require(
        all(start <= end <= total for start, end in bounds) and all(0 <= owner < experts for owner in owners),
        f"group_list {entries} does not describe groups of {total} rows with group_list_type {kind or 0}",
    )
    return [(owner, slice(start, end)) for owner, (start, end) in zip(owners, bounds, strict=True)]


def _by_rows(groups: list[tuple[int, slice]], total: int, compute: Callable[[int, slice], Tensor]) -> Tensor:
    parts = [compute(expert, rows) for expert, rows in groups if rows.stop > rows.start] or [compute(0, slice(0, 0))]
    missing = total - sum(len(part) for part in parts)
    return torch.cat([*parts, parts[0].new_zeros(missing, *parts[0].shape[1:])])


def _each(name: str, tensors: list[Tensor] | None, count: int, stacked: bool) -> Sequence[Tensor | None] | Tensor:
    """One tensor for each expert, from a list of them or a list of their stack."""
    if not tensors:
        return [None] * count
    result = tensors[0] if stacked and len(tensors) == 1 and tensors[0].ndim else tensors
    require(len(result) == count, f"{name} must have an entry for each of the {count} weights, but has {len(result)}")
    return result


def _grouped_matmul(
    x: list[Tensor], weight: list[Tensor], factors: dict[str, list[Tensor] | None], token_scale: list[Tensor] | None,
    group_list: Tensor | list[int] | None, split_item: int | None, list_type: int | None, act_type: int | None,
    dtype: torch.dtype | None,
) -> list[Tensor]:  # fmt: skip
    check_choice("split_item", split_item, (None, 0, 1, 2, 3))
    check_choice("act_type", act_type, _ACTIVATIONS)
    limit(len(x) <= 128 and len(weight) <= 128, "x and weight must have at most 128 tensors")
    for name, tensor in (*(("x", part) for part in x), *(("weight", part) for part in weight)):
        # Of a transposed matrix, the card limits the other dimension.
        inner = -2 if tensor.ndim > 1 and tensor.stride(-2) < tensor.stride(-1) else -1
        limit_on_910(tensor.ndim == 0 or tensor.shape[inner] < 65536, f"{name}'s inner dimension must be below 65536")
    stacked = len(weight) == 1 and weight[0].ndim == 3
    count = len(weight[0]) if stacked else len(weight)
    weights = _each("weight", weight, count, stacked)
    bias, scale, _, antiquant_scale, antiquant_offset = (_each(*item, count, stacked) for item in factors.items())
    unbuilt(offset=bool(factors["offset"]))
    out_dtype = dtype or x[0].dtype

    def product(expert: int, rows: Tensor, row_scale: Tensor | None) -> Tensor:
        matrix, added = given("weight", weights[expert]), bias[expert]
        check_tensor("each weight", matrix, ranks=[2])
        if rows.is_floating_point():
            check_tensor("x", rows, FLOATS)
            require(row_scale is None and not factors["scale"], "scale and per_token_scale are for an int8 or int4 x")
            matrix = unpacked_weight("weight", matrix, rows.shape[-1])
            if not matrix.is_floating_point():
                factor = given("antiquant_scale", antiquant_scale[expert])
                matrix = dequantised_weight("antiquant_scale", matrix, factor, antiquant_offset[expert]).to(rows.dtype)
            else:
                is_plain = antiquant_scale[expert] is None and antiquant_offset[expert] is None
                require(is_plain, "antiquant_scale and its offset are for an int8 or int4 weight")
            check_choice("output_dtype, for a float x,", out_dtype, FLOATS)
            check_tensor("weight", matrix, [rows.dtype])
            check_tensor("bias", added, FLOATS, shape=matrix.shape[1:])
            return _ACTIVATIONS[act_type](float_product(rows, matrix, added)).to(out_dtype)
        check_tensor("x", rows, (torch.int8, torch.int32))
        check_tensor("weight", matrix, (torch.int8, torch.int32))
        if dtype == torch.int32:
            require(not act_type, "an int32 output takes no act_type")
            total = integer_product(rows, unpacked_weight("weight", matrix, rows.shape[-1]))
            return total if added is None else total + added
        factor = given("scale", scale[expert])
        return finish(_ACTIVATIONS[act_type](scaled_product(rows, matrix, factor, row_scale, added)), out_dtype, factor)

    if len(x) == count and (len(x) > 1 or group_list is None):
        row_scales = _each("per_token_scale", token_scale, count, stacked=False)
        parts = [product(expert, rows, row_scales[expert]) for expert, rows in enumerate(x)]
        return [torch.cat(parts)] if split_item in (2, 3) else parts

    require(len(x) == 1, f"x must have one tensor, or one for each of the {count} weights, but has {len(x)}")
    check_tensor("x", x[0], ranks=[2])
    groups = _groups(given("group_list", group_list), list_type, count, len(x[0]))
    require(
        not token_scale or token_scale[0].shape[:1] == x[0].shape[:1],
        f"per_token_scale must have one value for each of the {len(x[0])} rows",
    )

    def compute(expert: int, rows: slice) -> Tensor:
        return product(expert, x[0][rows], token_scale[0][rows] if token_scale else None)

    if split_item in (2, 3):
        return [_by_rows(groups, len(x[0]), compute)]
    require(isinstance(group_list, list), "with one x and a tensor for group_list, split_item must be 2 or 3")
    return [compute(expert, rows) for expert, rows in groups]


def _grouped_along_depth(x: Tensor, weight: list[Tensor], group_list: Tensor, kind: int | None) -> Tensor:
    """[groups, m, n], each from its own run of the summed dimension. It is a weight's gradient."""
    whole = weight[0] if len(weight) == 1 else torch.cat(weight)
    check_tensor("x", x, FLOATS, [2])
    check_tensor("weight", whole, [x.dtype], shape=[x.shape[1], None])
    check_choice("group_list_type", kind, (None, 0, 1))
    return torch.stack([x[:, run] @ whole[run] for _, run in _groups(group_list, kind, len(group_list), len(whole))])


# tuning_config only guides the card's tiling.
@fused_op(depends="values")
def npu_grouped_matmul(
    x: list[Tensor], weight: list[Tensor], *, bias: list[Tensor] | None = None, scale: list[Tensor] | None = None,
    offset: list[Tensor] | None = None, antiquant_scale: list[Tensor] | None = None,
    antiquant_offset: list[Tensor] | None = None, per_token_scale: list[Tensor] | None = None,
    group_list: Tensor | None = None, activation_input: list[Tensor] | None = None,
    activation_quant_scale: list[Tensor] | None = None, activation_quant_offset: list[Tensor] | None = None,
    split_item: int | None = 0, group_type: int | None = None, group_list_type: int | None = 0,
    act_type: int | None = 0, tuning_config: list[int] | None = None, output_dtype: DtypeCode | None = None,
    x_dtype: DtypeCode | None = None, weight_dtype: DtypeCode | None = None, scale_dtype: DtypeCode | None = None,
    per_token_scale_dtype: DtypeCode | None = None,
) -> list[Tensor]:  # fmt: skip
    """A product for each group, in float, with a quantised weight, or wholly quantised."""
    require(x and weight, "x and weight must not be empty")
    require(group_type is not None, "Requires manual passing group_type: -1 (no groups), 0 (rows) or 2 (depth)")
    require(group_type in (-1, 0, 2), f"The group type must be -1, 0 or 2, but group_type is {group_type}")
    unbuilt(activation_input=activation_input, activation_quant_scale=activation_quant_scale)
    unbuilt(activation_quant_offset=activation_quant_offset, x_dtype=x_dtype, weight_dtype=weight_dtype)
    unbuilt(scale_dtype=scale_dtype, per_token_scale_dtype=per_token_scale_dtype)
    factors = dict(zip(_FACTORS, (bias, scale, offset, antiquant_scale, antiquant_offset), strict=True))
    dtype = None if output_dtype is None else dtype_of("output_dtype", output_dtype)
    if group_type != 2:
        return _grouped_matmul(
            x, weight, factors, per_token_scale, group_list, split_item, group_list_type, act_type, dtype
        )
    unbuilt(**factors, per_token_scale=per_token_scale, act_type=act_type, split_item=split_item not in (2, 3))
    require(len(x) == 1, "x must be one tensor with group_type 2")
    y = _grouped_along_depth(x[0], weight, given("group_list", group_list), group_list_type)
    return [y.to(dtype or y.dtype)]


@fused_op("npu_grouped_matmul.List", depends="lengths")
def _npu_grouped_matmul_by_list(
    x: list[Tensor], weight: list[Tensor], *, bias: list[Tensor] | None = None, scale: list[Tensor] | None = None,
    offset: list[Tensor] | None = None, antiquant_scale: list[Tensor] | None = None,
    antiquant_offset: list[Tensor] | None = None, per_token_scale: list[Tensor] | None = None,
    group_list: list[int] | None = None, activation_input: list[Tensor] | None = None,
    activation_quant_scale: list[Tensor] | None = None, activation_quant_offset: list[Tensor] | None = None,
    split_item: int | None = 0, group_type: int | None = None, group_list_type: int | None = 0,
    act_type: int | None = 0, output_dtype: torch.dtype | None = None,
) -> list[Tensor]:  # fmt: skip
    """The same, with `group_list` on the host."""
    require(x and weight, "x and weight must not be empty")
    unbuilt(activation_input=activation_input, activation_quant_scale=activation_quant_scale)
    unbuilt(activation_quant_offset=activation_quant_offset, group_type=group_type == 2)
    factors = dict(zip(_FACTORS, (bias, scale, offset, antiquant_scale, antiquant_offset), strict=True))
    return _grouped_matmul(
        x, weight, factors, per_token_scale, group_list, split_item, group_list_type, act_type, output_dtype
    )


def _untiled(weight: Tensor) -> Tensor:
    """[experts, k, n] from that, or from the [experts, n / n0, k / 16, 16, n0] tiles of FRACTAL_NZ written out."""
    return weight.permute(0, 2, 3, 1, 4).flatten(3).flatten(1, 2) if weight.ndim == 5 else weight


@fused_op(depends="values")
def npu_grouped_matmul_swiglu_quant_v2(
    x: Tensor, weight: list[Tensor], weight_scale: list[Tensor], x_scale: Tensor, group_list: Tensor, *,
    smooth_scale: Tensor | None = None, weight_assist_matrix: list[Tensor] | None = None, bias: Tensor | None = None,
    dequant_mode: int | None = 0, dequant_dtype: DtypeCode | None = 0, quant_mode: int | None = 0,
    quant_dtype: DtypeCode | None = 1, group_list_type: int | None = 0, tuning_config: list[int] | None = None,
    x_dtype: DtypeCode | None = None, weight_dtype: DtypeCode | None = None,
    weight_scale_dtype: DtypeCode | None = None, x_scale_dtype: DtypeCode | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """A quantised grouped product, SwiGLU, and int8 quantisation by row."""
    unbuilt(bias=bias, dequant_mode=dequant_mode not in (None, 0, 1), quant_mode=quant_mode)
    unbuilt(dequant_dtype=dtype_of("dequant_dtype", dequant_dtype or None, torch.float32) != torch.float32)
    unbuilt(quant_dtype=dtype_of("quant_dtype", quant_dtype or None, torch.int8) != torch.int8)
    unbuilt(
        x_dtype=x_dtype, weight_dtype=weight_dtype, weight_scale_dtype=weight_scale_dtype, x_scale_dtype=x_scale_dtype
    )
    require(weight and weight_scale, "weight and weight_scale must not be empty")
    (y,) = npu_grouped_matmul(
        [x], [_untiled(part) for part in weight], bias=weight_assist_matrix, scale=weight_scale,
        per_token_scale=[x_scale], group_list=group_list, split_item=2, group_type=0, group_list_type=group_list_type,
        output_dtype=CARD_CODES["float32"],
    )  # fmt: skip
    gate, up = halves("the product", y, -1)
    hidden = F.silu(gate) * up
    if smooth_scale is not None:
        factors = smooth_scale.reshape(len(smooth_scale), -1)
        check_broadcast("smooth_scale", factors[0], hidden.shape[1:])
        groups = _groups(group_list, group_list_type, len(factors), len(x))
        hidden = _by_rows(groups, len(x), lambda expert, rows: hidden[rows] * factors[expert])
    return symmetric(hidden)


@fused_op(depends="values")
def npu_grouped_matmul_swiglu_quant(
    x: Tensor, weight: Tensor, group_list: Tensor, weight_scale: Tensor, x_scale: Tensor, *,
    bias: Tensor | None = None, offset: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The first form of `npu_grouped_matmul_swiglu_quant_v2`. Its third result is unused."""
    unbuilt(offset=offset)
    assist = None if bias is None else [bias]
    y, scale = npu_grouped_matmul_swiglu_quant_v2(
        x, [weight], [weight_scale], x_scale, group_list, weight_assist_matrix=assist
    )
    return y, scale, scale.new_zeros(())


@fused_op(depends="values")
def npu_quant_grouped_matmul_dequant(
    x: Tensor, quantized_weight: Tensor, weight_scale: Tensor, group_list: Tensor, *, bias: Tensor | None = None,
    x_scale: Tensor | None = None, x_offset: Tensor | None = None, smooth_scale: Tensor | None = None,
    quant_mode: str | None = "pertoken",
) -> Tensor:  # fmt: skip
    """Quantise x, multiply each group by its [n, k] weight, and return to x's dtype."""
    check_tensor("x", x, HALVES, [2])
    check_tensor("quantized_weight", quantized_weight, [torch.int8], [3])
    check_tensor("smooth_scale", smooth_scale, [x.dtype], shape=x.shape[1:])
    check_choice("quant_mode", quant_mode, ("pertoken", "pertensor", None))
    unbuilt(bias=bias, x_offset=x_offset)
    smooth = x.float() if smooth_scale is None else x.float() * smooth_scale.float()
    if x_scale is None:
        require(quant_mode != "pertensor", "x_scale is required with quant_mode 'pertensor'")
        rows, x_scale = symmetric(smooth)
    else:
        check_tensor("x_scale", x_scale, [torch.float32], shape=[1 if quant_mode == "pertensor" else len(x)])
        rows = static(smooth, x_scale[:, None], None, divide=True)
    return npu_grouped_matmul(
        [rows], [quantized_weight.mT], scale=[weight_scale], per_token_scale=[x_scale.expand(len(x))],
        group_list=group_list, split_item=2, group_type=0,
        output_dtype=CARD_CODES[str(x.dtype).removeprefix("torch.")],
    )[0]  # fmt: skip

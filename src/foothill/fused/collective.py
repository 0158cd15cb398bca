"""Matrix products joined to a collective. `hcom` names the group: it is what `get_hccl_comm_name` returns."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from foothill.fused.checks import HALVES, check_choice, check_tensor, given, limit_on_910, refuse, require, unbuilt
from foothill.fused.define import fused_op, has_values
from foothill.fused.dtypes import dtype_of
from foothill.fused.matmul import scaled_product
from foothill.fused.quantise import target_dtype
from foothill.fused.schema import DtypeCode
from foothill.runtime.internals import resolve_group

_COMM_MODES = (None, "", "ai_cpu", "aiv", "ccu")  # which of the card's engines moves the data


def group_named(name: str, size: int | None = None) -> dist.ProcessGroup:
    try:
        group = resolve_group(name)
    except RuntimeError:
        refuse(f"no group has the name {name!r}: take it from the backend's get_hccl_comm_name")
    require(size in (None, group.size()), f"the world size is given as {size}, but the group has {group.size()} ranks")
    return group


@fused_op(depends="values")
def npu_mm_all_reduce_base(
    x1: Tensor, x2: Tensor, hcom: str, *, reduce_op: str = "sum", bias: Tensor | None = None,
    antiquant_scale: Tensor | None = None, antiquant_offset: Tensor | None = None, x3: Tensor | None = None,
    dequant_scale: Tensor | None = None, pertoken_scale: Tensor | None = None,
    comm_quant_scale_1: Tensor | None = None, comm_quant_scale_2: Tensor | None = None, antiquant_group_size: int = 0,
    comm_turn: int = 0, group_sizes: list[int] | None = None, y_dtype: DtypeCode | None = None,
    x1_dtype: DtypeCode | None = None, x2_dtype: DtypeCode | None = None, dequant_scale_dtype: DtypeCode | None = None,
    pertoken_scale_dtype: DtypeCode | None = None, comm_quant_mode: int = 0, comm_mode: str | None = None,
) -> Tensor:  # fmt: skip
    """The sum over the ranks of x1 @ x2 + bias + x3. The weight, or both operands, may be int8."""
    check_tensor("x1", x1, (*HALVES, torch.int8), (2, 3))
    check_tensor("x2", x2, (x1.dtype, torch.int8), shape=[x1.shape[-1], None])
    _check_options(reduce_op, comm_turn, comm_mode)
    unbuilt(comm_quant_scale_1=comm_quant_scale_1, comm_quant_scale_2=comm_quant_scale_2, group_sizes=group_sizes)
    unbuilt(comm_quant_mode=comm_quant_mode, dequant_scale_dtype=dequant_scale_dtype is not None)
    unbuilt(x1_dtype=dtype_of("x1_dtype", x1_dtype, x1.dtype) != x1.dtype)
    unbuilt(x2_dtype=dtype_of("x2_dtype", x2_dtype, x2.dtype) != x2.dtype)
    unbuilt(pertoken_scale_dtype=pertoken_scale_dtype is not None)
    rows = x1.flatten(0, -2)
    if x1.dtype != x2.dtype:
        require(dequant_scale is None and pertoken_scale is None, "dequant_scale and pertoken_scale need an int8 x1")
        scale = given("antiquant_scale", antiquant_scale)
        y = torch.ops.npu.npu_weight_quant_batchmatmul(
            rows, x2, scale, antiquant_offset, bias=bias, antiquant_group_size=antiquant_group_size
        )
    else:
        weight_only = antiquant_scale is not None or antiquant_offset is not None or antiquant_group_size
        require(not weight_only, "the antiquant arguments need a floating x1 and an int8 x2")
        usual = torch.bfloat16 if dequant_scale is not None and dequant_scale.dtype == torch.bfloat16 else torch.float16
        dtype = usual if y_dtype is None else target_dtype("y_dtype", y_dtype, (*HALVES, torch.float32))
        y = _product(rows, x2, bias, pertoken_scale, dequant_scale, dtype)
    y = y.unflatten(0, x1.shape[:-1]).contiguous()
    if x3 is not None:
        check_tensor("x3", x3, [y.dtype], shape=y.shape)
        y += x3
    if has_values(y):
        dist.all_reduce(y, group=group_named(hcom))
    return y


@fused_op(depends="values")
def npu_mm_reduce_scatter_base(
    self: Tensor, x2: Tensor, hcom: str, world_size: int, *, reduce_op: str = "sum", bias: Tensor | None = None,
    x1_scale: Tensor | None = None, x2_scale: Tensor | None = None, comm_turn: int = 0,
    output_dtype: torch.dtype | None = None, comm_mode: str | None = None,
) -> Tensor:  # fmt: skip
    """This rank's rows of the sum over the ranks of self @ x2 + bias."""
    _check_operands(self, x2, world_size)
    _check_options(reduce_op, comm_turn, comm_mode)
    require(len(self) % world_size == 0, f"{len(self)} rows cannot be divided among {world_size} ranks")
    limit_on_910(256 <= len(x2) < 65535, f"x2 must have from 256 to 65534 rows, but has {len(x2)}")
    whole = _product(self, x2, bias, x1_scale, x2_scale, _scaled_dtype(x2_scale, output_dtype)).contiguous()
    part = whole.new_empty(len(whole) // world_size, whole.shape[1])
    if has_values(part):
        dist.reduce_scatter(part, list(whole.tensor_split(world_size)), group=group_named(hcom, world_size))
    return part


@fused_op(depends="values")
def npu_all_gather_base_mm(
    self: Tensor, x2: Tensor, hcom: str, world_size: int, *, bias: Tensor | None = None,
    x1_scale: Tensor | None = None, x2_scale: Tensor | None = None, gather_index: int = 0, gather_output: bool = True,
    comm_turn: int = 0, output_dtype: torch.dtype | None = None, comm_mode: str | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Every rank's rows @ x2 + bias, and those rows."""
    _check_operands(self, x2, world_size)
    _check_options("sum", comm_turn, comm_mode)
    check_choice("gather_index", gather_index, [0])

    def gathered(part: Tensor) -> Tensor:
        whole = part.new_empty(len(part) * world_size, *part.shape[1:])
        if has_values(part):
            dist.all_gather(list(whole.tensor_split(world_size)), part.contiguous(), group_named(hcom, world_size))
        return whole

    rows, row_scales = gathered(self), None if x1_scale is None else gathered(x1_scale)
    y = _product(rows, x2, bias, row_scales, x2_scale, _scaled_dtype(x2_scale, output_dtype))
    return y, rows if gather_output else rows.new_empty(0)


def _check_operands(x: Tensor, weight: Tensor, world_size: int) -> None:
    check_tensor("self", x, (*HALVES, torch.int8), [2])
    check_tensor("x2", weight, [x.dtype], shape=[x.shape[1], None])
    require(world_size > 0, f"world_size must be positive, but is {world_size}")


def _check_options(reduce_op: str, comm_turn: int, comm_mode: str | None) -> None:
    check_choice("reduce_op", reduce_op, ["sum"])
    check_choice("comm_turn", comm_turn, [0])
    check_choice("comm_mode", comm_mode, _COMM_MODES)


def _scaled_dtype(scale: Tensor | None, asked: torch.dtype | None) -> torch.dtype:
    return torch.float16 if scale is not None and scale.dtype == torch.int64 else asked or torch.bfloat16


def _product(
    x: Tensor, weight: Tensor, bias: Tensor | None, row_scale: Tensor | None, scale: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`dtype` is that of an int8 product. A floating one keeps its operands'."""
    check_tensor("bias", bias, shape=[weight.shape[1]])
    if x.dtype != torch.int8:
        require(row_scale is None and scale is None, "only int8 operands take scales")
        return x @ weight if bias is None else torch.addmm(bias.to(x.dtype), x, weight)
    scale = given("the weight's scale", scale).flatten()
    return scaled_product(x, weight, scale, None if row_scale is None else row_scale.flatten(), bias).to(dtype)

"""The kernels of `foothill.ops.rows`, as operators for compositions to call. Fusion cannot derive an indexed access."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foothill.fused.checks import FLOATS, INDICES, check_tensor, require
from foothill.fused.define import fused_op, has_values
from foothill.fused.schema import Written
from foothill.ops.registry import lowers
from foothill.runtime.tape import TapeBuilder, View


def _check_write(target: Any, slots: Any, rows: Any) -> int:
    depth = target.ndim - rows.ndim + 1
    require(0 < depth <= target.ndim, "a row must have fewer dimensions than its target")
    check_tensor("slots", slots, INDICES, [1])
    check_tensor("rows", rows, [target.dtype], shape=[slots.shape[0], *target.shape[depth:]])
    return depth


@fused_op(namespace="foothill", depends="values")
def write_rows(target: Written, slots: Tensor, rows: Tensor) -> None:
    """Put each row at its slot, which counts through those leading axes of `target` that a row lacks."""
    leading = target.shape[: _check_write(target, slots, rows)]
    if has_values(target):  # the kernel is not used when `rows` share the target's memory
        inside = (slots >= 0) & (slots < leading.numel())
        target[torch.unravel_index(slots[inside], leading)] = rows[inside]


@lowers(torch.ops.foothill.write_rows.default)
def _write_rows(tape: TapeBuilder, target: View, slots: View, rows: View) -> None:
    from foothill.ops.rows import write_rows  # the kernels load when they are first needed

    _check_write(target, slots, rows)
    write_rows(tape, target, slots, rows)


def _check_sum(rows: Any, places: Any, weights: Any, dtype: torch.dtype) -> None:
    check_tensor("rows", rows, FLOATS, [2])
    check_tensor("places", places, INDICES, [2])
    check_tensor("weights", weights, FLOATS, shape=places.shape)
    require(dtype in FLOATS, f"dtype must be a float type, but is {dtype}")


@fused_op(namespace="foothill", differentiable=True)
def sum_rows(rows: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    """out[t] is the sum over k of rows[places[t, k]]·weights[t, k], where a place out of range counts for nothing."""
    _check_sum(rows, places, weights, dtype)
    inside = torch.where((places >= 0) & (places < len(rows)), places, len(rows))
    copies = F.pad(rows, (0, 0, 0, 1)).index_select(0, inside.flatten()).unflatten(0, places.shape).float()
    return (copies if weights is None else copies * weights.float()[..., None]).sum(1).to(dtype)


@lowers(torch.ops.foothill.sum_rows.default)
def _sum_rows(tape: TapeBuilder, rows: View, places: View, weights: View | None, dtype: torch.dtype) -> Any:
    from foothill.ops.rows import sum_rows

    _check_sum(rows, places, weights, dtype)
    return sum_rows(tape, rows, places, weights, dtype)


def check_range(name: str, index: Tensor, low: int | None, end: int) -> None:
    """Fail when the call runs, unless low <= index < end."""
    if index.numel():
        inside = index < end if low is None else (index >= low) & (index < end)
        bounds = f"below {end}" if low is None else f"from {low} to {end - 1}"
        torch._assert_async(inside.all(), f"{name} is out of range: it must be {bounds}")

"""What the passes over a whole program share."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from foothill.kernel import ir
from foothill.kernel.bounds import Bounds
from foothill.kernel.rewrite import Rewriter, remove_unused
from foothill.runtime.tape import dense_strides


class ProgramRewriter(Rewriter):
    """Leaves buffers and arguments as they are, since separate statements must go on naming the same ones."""

    def _content(self, item: object) -> object:
        return item if isinstance(item, ir.Buffer | ir.Argument) else super()._content(item)


def tidied(function: ir.Function, body: list[ir.Node]) -> ir.Function:
    return remove_unused(dataclasses.replace(function, body=body))


def largest(shape: Sequence[ir.Dim]) -> list[int]:
    """The most that each size can be."""
    bounds = _Unbound({})
    return [int(bounds.upper(size)) for size in shape]


class _Unbound(Bounds):
    def _derive(self, value: ir.Value) -> tuple[float, float]:
        return (-math.inf, math.inf) if isinstance(value, ir.Argument) else super()._derive(value)


def new_home(dtype: torch.dtype, shape: Sequence[ir.Dim], at_top: bool) -> ir.Window:
    """Memory for a tile: shared between kernels at the top level, and private to a task inside a loop."""
    sizes = [max(size, 1) for size in largest(shape)]
    buffer = (ir.Temporary if at_top else ir.Local)("kept", dtype, math.prod(sizes))
    return ir.Window(buffer, 0, tuple(shape), dense_strides(sizes))


def placed_inputs(node: ir.Node) -> list[ir.Value]:
    """The values with a place that a node, or anything in its body, names directly or through scalar arithmetic."""
    inside = list(ir.walk([node]))
    seen, found = set(inside), []
    pending = [named for item in inside for named in ir.references(item)]
    while pending:
        if (named := pending.pop()) not in seen:
            seen.add(named)
            if isinstance(named, ir.Value) and ir.has_place(named):
                found.append(named)
            else:
                pending.extend(ir.references(named))
    return found


def product_of(node: ir.Node) -> ir.Dot | None:
    """The dot of a statement that only stores one, perhaps rounded."""
    value = node.value if isinstance(node, ir.Store) else None
    if isinstance(value, ir.Pointwise) and value.op == "cast":
        value = value.operands[0]
    return value if isinstance(value, ir.Dot) else None

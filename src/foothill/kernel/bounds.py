"""The range of each integer scalar, given a launch's arguments. Scratch memory and task counts come from here."""

import math
from collections.abc import Mapping
from typing import Any

from foothill.kernel import ir

Range = tuple[float, float]
ANY: Range = (-math.inf, math.inf)


class Bounds:
    def __init__(self, arguments: Mapping[Any, Any]) -> None:
        self._arguments = arguments
        self._known: dict[ir.Value, Range] = {}

    def upper(self, dim: ir.Dim) -> float:
        """The most that a size can be: infinite if it depends on data and nothing limits it."""
        return max(self.range(dim)[1], 0)

    def local_size(self, buffer: ir.Local, function: ir.Function) -> int:
        if not math.isfinite(size := self.upper(buffer.size)):
            raise ir.KernelError(f"kernel {function.name} keeps a tile whose size depends on data; cap it with minimum")
        return int(size)

    def task_count(self, function: ir.Function) -> int:
        tasks = ir.task_loop(function)
        counts = [self.range(index.count) for index in tasks.indices] if tasks else []
        if any(low != high for low, high in counts):
            raise ir.KernelError(
                f"the parallel loop of kernel {function.name} must count by arithmetic on its arguments"
            )
        return math.prod(max(int(count), 0) for count, _ in counts)

    def range(self, dim: ir.Dim) -> Range:
        if isinstance(dim, int):
            return dim, dim
        if dim not in self._known:
            self._known[dim] = ANY if dim.dtype.is_floating_point else self._derive(dim)
        return self._known[dim]

    def _derive(self, value: ir.Value) -> Range:
        match value:
            case ir.Constant():
                return value.value, value.value
            case ir.Argument():
                return self._arguments[value], self._arguments[value]
            case ir.Index():
                return 0, max(self.range(value.count)[1] - 1, 0)
            case ir.Pointwise() if value.dtype.itemsize == 8:  # narrower arithmetic may wrap
                low, high = _combine(value.op, *map(self.range, value.operands))
                may_wrap = value.op in ("neg", "add", "sub", "mul") and not -(2**63) <= low <= high < 2**63
                return ANY if may_wrap else (low, high)
        return ANY


def _combine(op: str, *ranges: Range) -> Range:
    match op, ranges:
        case "cast", [only]:
            return only
        case "neg", [(low, high)]:
            return -high, -low
        case "add", [(a, b), (c, d)]:
            return a + c, b + d
        case "sub", [(a, b), (c, d)]:
            return a - d, b - c
        case "mul", [first, second]:
            products = [x * y if x and y else 0 for x in first for y in second]
            return min(products), max(products)
        case "floordiv", [first, (c, d)] if c > 0 and math.isfinite(d):
            quotients = [x // y if math.isfinite(x) else x for x in first for y in (c, d)]
            return min(quotients), max(quotients)
        case (("floordiv" | "mod"), [_, (0, 0)]):
            return 0, 0
        case "mod", [(a, b), (c, d)] if c > 0:
            return (a % c, a % c) if a == b and c == d else (0, d - 1)
        case "minimum", [(a, b), (c, d)]:
            return min(a, c), min(b, d)
        case "maximum", [(a, b), (c, d)]:
            return max(a, c), max(b, d)
        case "where", [_, (a, b), (c, d)]:
            return min(a, c), max(b, d)
    return ANY

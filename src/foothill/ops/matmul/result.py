"""What becomes of a finished sum: scales, bias, epilogue and one rounding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from foothill.kernel import language as tl
from foothill.ops.registry import Epilogue
from foothill.runtime.tape import View

Function = Callable[..., tl.Tile] | None


@dataclass(frozen=True)
class Result:
    """out = epilogue(alpha * sum + beta * bias). Every view has the shape of `out`."""

    out: View
    bias: View | None = None
    epilogue: Epilogue | None = None
    alpha: float = 1.0
    beta: float = 1.0

    @property
    def function(self) -> Function:
        return self.epilogue.function if self.epilogue else None

    @property
    def is_plain(self) -> bool:
        """Whether a sum is only rounded."""
        return self.bias is None and self.epilogue is None and self.alpha == 1

    @property
    def views(self) -> list[View]:
        operands = self.epilogue.operands if self.epilogue else ()
        return [view for view in (self.out, self.bias, *operands) if isinstance(view, View)]

    def map(self, change: Callable[[View], View]) -> Result:
        """The same result, with each of its views changed alike."""
        epilogue = self.epilogue
        if epilogue:
            operands = tuple(change(item) if isinstance(item, View) else item for item in epilogue.operands)
            epilogue = epilogue._replace(operands=operands)
        return replace(self, out=change(self.out), bias=self.bias and change(self.bias), epilogue=epilogue)

    def arguments(self) -> tuple[Any, ...]:
        """For a kernel to pass on to `finish`."""
        scales = None if self.alpha == self.beta == 1 else (float(self.alpha), float(self.beta))
        return self.out, self.bias, scales, self.epilogue.operands if self.epilogue else ()


def finish(total: tl.Tile, result: Sequence[Any], where: tuple[Any, ...], function: Function) -> None:
    """Inside a kernel: complete the part `where` of a result, given its `arguments`."""
    out, bias, scales, operands = result
    if scales:
        total = total * scales[0]
    if bias is not None:
        total = total + (bias[where].load() * scales[1] if scales else bias[where].load())
    if function:
        total = function(total, *(item[where].load() if isinstance(item, tl.Ref) else item for item in operands))
    out[where].store(total)

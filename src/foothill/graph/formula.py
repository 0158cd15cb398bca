"""The arithmetic of a fused loop, apart from where its operands lie."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from foothill.kernel.language import HALF_TYPES, Tile, as_tile


class Operation(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[int, ...]  # leaf i is i, and the result of operation i is ~i
    compute: torch.dtype | None
    dtype: torch.dtype
    is_exact: bool


@dataclass(frozen=True)
class Formula:
    """Called with a tile or a scalar for each leaf. It is hashable, so kernels are specialised on it."""

    operations: tuple[Operation, ...]
    result: int

    def __call__(self, *leaves: Tile) -> Tile:
        values: list[Tile] = []
        for function, positions, compute, dtype, is_exact in self.operations:
            operands = [leaves[i] if i >= 0 else values[~i] for i in positions]
            value = as_tile(function(*(operands if compute is None else [item.to(compute) for item in operands])))
            stays_wide = dtype in HALF_TYPES and not is_exact and value.dtype == torch.float32
            values.append(value if stays_wide else value.to(dtype))
        return leaves[self.result] if self.result >= 0 else values[~self.result]

    def leading(self, leaf: int) -> "Formula":
        """The same, with `leaf` passed first."""

        def moved(position: int) -> int:
            return 0 if position == leaf else position + (0 <= position < leaf)

        operations = tuple(step._replace(operands=tuple(map(moved, step.operands))) for step in self.operations)
        return Formula(operations, moved(self.result))

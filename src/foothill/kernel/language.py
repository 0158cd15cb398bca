"""The tile language: all that a kernel's author needs.

    @tl.kernel
    def softmax(x: tl.Ref, out: tl.Ref, scale: tl.Tile, *, rows_per_task: int) -> None:
        for rows in tl.parallel(tl.Blocks(x.shape[0], rows_per_task)):
            scores = x[rows].load() * scale
            weights = tl.exp(scores - scores.max(1, keepdim=True))
            out[rows].store(weights / weights.sum(1, keepdim=True))

    softmax.launch(tape, x_view, out_view, 0.125, rows_per_task=4)

Tiles are logical and of any size. A target keeps in scratch memory only those that it cannot recompute cheaply, and
runs each reduction and store as one pass over the tile, so a tile that is passed over twice should fit the cache.
"""

# ruff: noqa: F401 (this module gathers the names)

from collections.abc import Callable, Sequence

import torch

from foothill.kernel import ir, tracing
from foothill.kernel.control import Blocks, ceil_div, loop, parallel, when
from foothill.kernel.ir import KernelError, Source
from foothill.kernel.launch import Baked, Kernel, kernel
from foothill.kernel.memory import Ref, Span, arange, local, reshape, variable
from foothill.kernel.panels import PanelFormat, Panels, panel_format
from foothill.kernel.pointwise import HALF_TYPES
from foothill.kernel.tiles import Operand, Size, Tile, apply, as_tile, to_dim, where
from foothill.kernel.tracing import at


def _function(op: str) -> Callable[..., Tile]:
    return lambda *operands: apply(op, *operands)


maximum, minimum, fma, copysign = map(_function, ("maximum", "minimum", "fma", "copysign"))
floor, ceil, trunc, round_even = map(_function, ("floor", "ceil", "trunc", "round"))
exp, expm1, log, log1p, sqrt, power = map(_function, ("exp", "expm1", "log", "log1p", "sqrt", "pow"))
exp2, tanh, erf, sin, cos = map(_function, ("exp2", "tanh", "erf", "sin", "cos"))


def rsqrt(x: Tile) -> Tile:
    return 1.0 / sqrt(x)


def sigmoid(x: Tile) -> Tile:
    return 1.0 / (1.0 + exp(-x))


def full(shape: Sequence[Size], value: Operand, dtype: torch.dtype) -> Tile:
    return as_tile(value).to(dtype).expand(shape)


def dot(left: Tile, right: Tile | Panels, start: Tile | None = None, upcoming: Ref | None = None) -> Tile:
    """`start + left @ right` for 2-D tiles. Float types accumulate in float32, and int8 in int32.

    Each element is summed in the order of the depth, whatever the sizes. The operands should fit the second cache.
    `upcoming` is a hint: a matrix to fetch into that cache meanwhile. It is never read, so it may lie out of bounds.
    """
    if isinstance(right, Panels):
        if left.ndim != 2 or left.dtype not in (right.ref.dtype, right.format.left):
            raise tracing.error(f"panels of {right.ref.dtype} take a 2-D left operand of that type")
        columns, right = right.columns, right.ref.load()
    else:
        _check_factors(left, right)
        columns = right.shape[1]
    dtype = torch.float32 if left.dtype.is_floating_point else torch.int32
    addend = None if start is None else start.to(dtype).expand((left.shape[0], columns)).value
    shape = (left.value.shape[0], to_dim(columns))
    return Tile(
        tracing.current().add(
            ir.Dot(dtype, shape, left.value, right.value, addend, upcoming.window() if upcoming else None)
        )
    )


def _check_factors(left: Tile, right: Tile) -> None:
    if left.ndim != 2 or right.ndim != 2:
        raise tracing.error(f"dot takes 2-D tiles, not ranks {left.ndim} and {right.ndim}")
    depths = (left.value.shape[1], right.value.shape[0])
    if all(isinstance(depth, int) for depth in depths) and depths[0] != depths[1]:
        raise tracing.error(f"dot cannot contract size {depths[0]} with size {depths[1]}")
    types = {left.dtype, right.dtype}
    if types != {torch.int8} and not types <= {torch.float32, *HALF_TYPES}:
        raise tracing.error(f"dot takes float32, float16, bfloat16 or int8, not {left.dtype} and {right.dtype}")

"""Sums, extremes and moments."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from foothill.graph.decompose.table import aten, decomposes
from foothill.graph.nodes import Strided, apply, fold_last
from foothill.graph.results import Layout
from foothill.graph.strides import is_dense, order_of
from foothill.kernel import language as tl
from foothill.kernel.pointwise import compute_type
from foothill.ops.pooling import MOST_TAPS

Axes = Sequence[int] | int | None

# A longer run is folded in two stages, which bounds the rounding error and gives each thread a share. A column, whose
# elements are far apart, has one accumulator where a row has many.
LONGEST_ROW, ROW_PIECE = 8192, 4096
LONGEST_COLUMN, COLUMN_PIECE = 1024, 128
MANY_SHORT_ROWS = 1024  # elements; neighbours are then combined in pairs, with many rows to a vector
NARROW, WIDENED = 15, 16  # columns too few to fill a vector, and how many of their rows are then folded as one


def _added(first: tl.Tile, second: tl.Tile) -> tl.Tile:
    return first + second + 0  # a sum starts from zero, so it is never -0


_COMBINE: dict[str, Callable[..., Any]] = {
    "sum": _added,
    "prod": tl.Tile.__mul__,
    "max": tl.maximum,
    "min": tl.minimum,
}


def axes_of(x: Strided, axes: Axes) -> list[int]:
    """No axes means all of them."""
    listed = [axes] if isinstance(axes, int) else axes
    return sorted({axis % x.ndim for axis in listed or range(x.ndim)}) if x.ndim else []


def count_of(x: Strided, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(x, axes))


def reduce(fold: str, x: Strided, axes: Axes) -> Strided:
    """Fold `axes`, which stay with size 1. Half types give float32."""
    folded = axes_of(x, axes)
    result_shape = [1 if axis in folded else size for axis, size in enumerate(x.shape)]
    kept = [axis for axis in range(x.ndim) if axis not in folded]
    sizes: list[int] = []
    strides: list[int] = []
    for axis in order_of(x.strides):
        if axis in folded and x.shape[axis] > 1:
            adjacent = strides and strides[-1] == x.strides[axis] * x.shape[axis]
            sizes.append(x.shape[axis] * (sizes.pop() if adjacent else 1))
            strides[len(sizes) - 1 :] = [x.strides[axis]]
    x = x.view([x.shape[axis] for axis in kept] + sizes, [x.strides[axis] for axis in kept] + strides)
    for _ in sizes:
        x = _fold_in_stages(fold, x)
    return x.reshape(result_shape)


def _fold_in_stages(fold: str, x: Strided) -> Strided:
    *outer, length = x.shape
    stride, dtype = x.strides[-1], compute_type(x.dtype)
    is_column = any(0 < abs(step) < abs(stride) and size > 1 for size, step in zip(x.shape, x.strides, strict=True))
    longest, piece = (LONGEST_COLUMN, COLUMN_PIECE) if is_column else (LONGEST_ROW, ROW_PIECE)
    if length in (2, 4) and stride == 1 and x.numel >= MANY_SHORT_ROWS and is_dense(x.shape, x.strides):
        even, odd = (x.view([*outer, length // 2], [*x.strides[:-1], 2], skip) for skip in (0, 1))
        pairs = apply(_COMBINE[fold], even, odd, dtype=dtype).kept()
        return pairs.reshape(outer) if length == 2 else _fold_in_stages(fold, pairs)
    if is_column and 0 < stride <= NARROW and length >= 4 * WIDENED:
        count, rest = divmod(length, WIDENED)
        widened = x.view([*outer, WIDENED, count], [*x.strides, WIDENED * stride])
        total = fold_last(fold, _fold_in_stages(fold, widened), dtype)
    elif length <= longest:
        return fold_last(fold, x, dtype)
    else:
        piece = piece if is_column else _even_piece(length)
        count, rest = divmod(length, piece)
        pieces = x.view([*outer, count, piece], [*x.strides[:-1], piece * stride, stride])
        total = _fold_in_stages(fold, fold_last(fold, pieces, dtype))
    if not rest:
        return total
    return apply(_COMBINE[fold], total, fold_last(fold, x.narrow(-1, length - rest, rest), dtype), dtype=dtype)


def _even_piece(length: int) -> int:
    """One that leaves no rest, if there is one, since a second loop over a costly source has it stored."""
    return next((piece for piece in range(LONGEST_ROW, ROW_PIECE // 4, -1) if length % piece == 0), ROW_PIECE)


def mean(x: Strided, axes: Axes) -> Strided:
    return reduce("sum", x, axes) / float(count_of(x, axes))


def _square(x: tl.Tile) -> tl.Tile:
    return x * x


def sum_of_squares(x: Strided, axes: Axes) -> Strided:
    return reduce("sum", apply(_square, x, dtype=compute_type(x.dtype)), axes)


def _accumulating(fold: str) -> Callable[..., Any]:
    def decompose(out: Layout, x: Strided, axes: Axes = None, keepdim: bool = False, *, dtype: Any) -> Any:
        return NotImplemented if out.dtype == torch.bool else reduce(fold, x.to(out.dtype), axes)

    return decompose


def _extreme(fold: str) -> Callable[..., Any]:
    return lambda out, x, axes=None, keepdim=False: reduce(fold, x.exactly(), axes)


def _truth(fold: str) -> Callable[..., Any]:
    def decompose(out: Layout, x: Strided, axes: Axes = None, keepdim: bool = False) -> Strided:
        return x.to(torch.bool) if axes == [] else reduce(fold, x.to(torch.bool), axes)

    return decompose


decomposes(aten.sum.default, aten.sum.dim_IntList)(_accumulating("sum"))
decomposes(aten.prod.default, aten.prod.dim_int)(_accumulating("prod"))
decomposes(aten.amax.default, aten.max.default)(_extreme("max"))
decomposes(aten.amin.default, aten.min.default)(_extreme("min"))
decomposes(aten.any.default, aten.any.dim, aten.any.dims)(_truth("max"))
decomposes(aten.all.default, aten.all.dim, aten.all.dims)(_truth("min"))


@decomposes(aten.mean.default, aten.mean.dim)
def _mean(out: Layout, x: Strided, axes: Axes = None, keepdim: bool = False, *, dtype: Any) -> Strided:
    return mean(x.to(out.dtype), axes)


def corrected_variance(squares: tl.Tile, drift: tl.Tile, count: tl.Tile, freedom: tl.Tile) -> tl.Tile:
    """From the sums of the values and of their squares, both taken about any point near the mean."""
    has_overflowed = (squares == math.inf) & (abs(drift) < math.inf)  # an infinite value gives NaN instead
    correction = tl.where(has_overflowed, 0.0, drift / count * drift)
    return tl.maximum(squares - correction, 0.0) / freedom


def finite_or_zero(x: tl.Tile) -> tl.Tile:
    return tl.where(abs(x) == math.inf, 0.0, x)


def wide_moments(x: Strided, axes: Axes, freedom: float) -> tuple[Strided, Strided]:
    """The variance and the mean in float64, as torch computes them: no square of a narrower float leaves its range.

    The spare digits also let one pass do, about the first element.
    """
    first, count = x, float(count_of(x, axes))
    for axis in axes_of(x, axes):
        first = first.narrow(axis, 0, 1)
    origin = apply(finite_or_zero, first, dtype=torch.float64, is_costly=True)
    squares, drift = sum_of_squares(x - origin, axes), reduce("sum", x - origin, axes)
    variance = apply(corrected_variance, squares, drift, count, float(freedom), dtype=torch.float64, is_costly=True)
    return variance, origin + drift / count


@decomposes(aten.var_mean.correction)
def _var_mean(out: Layout, x: Strided, axes: Axes, correction: float | None, keepdim: bool) -> Any:
    freedom = count_of(x, axes) - (1 if correction is None else correction)
    if not freedom > 0 or x.dtype == torch.float64:  # torch warns of the first, and no type is wider than the second
        return NotImplemented
    return wide_moments(x, axes, freedom)


@decomposes(aten.var.correction)
def _var(*args: Any, **kwargs: Any) -> Any:
    moments = _var_mean(*args, **kwargs)
    return moments if moments is NotImplemented else moments[0]


@decomposes(aten.std.correction)
def _std(*args: Any, **kwargs: Any) -> Any:
    variance = _var(*args, **kwargs)
    return variance if variance is NotImplemented else apply(tl.sqrt, variance, dtype=variance.dtype, is_costly=True)


@decomposes(aten.linalg_vector_norm.default)
def _vector_norm(out: Layout, x: Strided, order: float, axes: Axes, keepdim: bool, dtype: Any) -> Any:
    wide = compute_type(out.dtype)
    if order == 2 and count_of(x, axes) != 1:  # torch does not square a single element, which might leave the range
        return apply(tl.sqrt, sum_of_squares(x.to(out.dtype), axes), dtype=wide, is_costly=True)
    if order in (1, 2, math.inf):
        return reduce("sum" if order == 1 else "max", apply(abs, x, dtype=wide), axes)
    return NotImplemented


@decomposes(aten._adaptive_avg_pool2d.default)
def _adaptive_avg_pool(out: Layout, x: Strided, size: Sequence[int]) -> Any:
    *outer, height, width = x.shape
    if height % size[0] or width % size[1]:
        return NotImplemented
    return mean(x.reshape([*outer, size[0], height // size[0], size[1], width // size[1]]), [-3, -1])


@decomposes(aten.avg_pool2d.default)
def _avg_pool(
    out: Layout, x: Strided, taps: Sequence[int], strides: Sequence[int], padding: Sequence[int], *settings: Any
) -> Any:
    """Windows that lie wholly inside the image, as a sum of shifted views."""
    rounds_up, _, divisor = settings
    (rows, columns), (down, across) = ((pair[0], pair[-1]) for pair in (taps, strides or taps))
    if any(padding) or rounds_up or rows * columns > MOST_TAPS or not out.dtype.is_floating_point:
        return NotImplemented
    *outer, row, column = x.strides
    corners = (i * row + j * column for i in range(rows) for j in range(columns))
    shifted = (x.view(out.shape, [*outer, down * row, across * column], corner) for corner in corners)
    return functools.reduce(operator.add, shifted) / float(divisor or rows * columns)

"""Copies, fills, and operators that only move elements."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from foothill.graph.decompose.pointwise import fits, where
from foothill.graph.decompose.table import aten, decomposes
from foothill.graph.nodes import Given, Operand, Strided, apply, arange, as_tensor, assemble
from foothill.graph.results import Layout
from foothill.kernel.language import Tile

MOST_PIECES = 64  # each piece is a loop of its own
SHORT_ROW = 64  # elements; it is quicker to fill such rows whole than to visit each of their ends


@decomposes(aten.clone.default, aten.contiguous.default, aten._to_copy.default, aten.alias_copy.default)
def _copy(out: Layout, x: Strided, *_: Any, **__: Any) -> Strided:
    return x.to(out.dtype)


@decomposes(aten.copy.default, aten.fill.Tensor, aten.fill.Scalar, aten.full_like.default)
def _overwritten(out: Layout, _: Any, value: Operand, *__: Any, **___: Any) -> Any:
    return as_tensor(value, out.dtype) if fits(value, out.dtype) else NotImplemented


@decomposes(aten.full.default, aten.new_full.default, aten.scalar_tensor.default)
def _full(out: Layout, *args: Any, **_: Any) -> Any:
    return _overwritten(out, None, args[-1])


@decomposes(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)
def _zeros(out: Layout, *_: Any, **__: Any) -> Strided:
    return as_tensor(0, out.dtype)


@decomposes(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def _ones(out: Layout, *_: Any, **__: Any) -> Strided:
    return as_tensor(1, out.dtype)


@decomposes(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)
def _empty(out: Layout, *_: Any, **__: Any) -> Strided:
    return assemble(out.dtype, out.shape, [])


def _progression(index: Tile, start: Tile, step: Tile) -> Tile:
    return start + index * step


@decomposes(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(out: Layout, *args: Any, **_: Any) -> Any:
    start, step = args[0] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
    is_integral = isinstance(start, int) and isinstance(step, int)
    if not is_integral and not out.dtype.is_floating_point:
        return NotImplemented
    wide = torch.int64 if is_integral else torch.float64
    return apply(_progression, arange(out.shape[0]), start, step, dtype=wide).to(out.dtype)


def _corner(rank: int, axis: int, start: int) -> list[int]:
    return [start if other == axis else 0 for other in range(rank)]


@decomposes(aten.cat.default)
def _cat(out: Layout, tensors: Sequence[Strided], axis: int) -> Any:
    if len(tensors) > MOST_PIECES:
        return NotImplemented
    rank, start, pieces = len(out.shape), 0, []
    for tensor in tensors:
        if tensor.numel:
            pieces.append((_corner(rank, axis % rank, start), tensor.to(out.dtype)))
            start += tensor.shape[axis]
    return pieces[0][1] if len(pieces) == 1 else assemble(out.dtype, out.shape, pieces)


@decomposes(aten.stack.default)
def _stack(out: Layout, tensors: Sequence[Strided], axis: int) -> Any:
    shape = list(out.shape)
    shape[axis] = 1
    return _cat(out, [tensor.reshape(shape) for tensor in tensors], axis)


def _surrounded(out: Layout, x: Strided, corner: Sequence[int], around: Strided) -> Strided:
    """`x` at `corner`, and `around` everywhere else."""
    pieces = [(list(corner), x)]
    rest, start = around.expand(out.shape), [0] * x.ndim
    for axis, (before, size) in enumerate(zip(corner, x.shape, strict=True)):
        for begin, length in ((0, before), (before + size, out.shape[axis] - before - size)):
            pieces.append(([*start[:axis], begin, *start[axis + 1 :]], rest.narrow(axis, begin, length)))
        rest, start[axis] = rest.narrow(axis, before, size), before
    return assemble(out.dtype, out.shape, pieces)


@decomposes(aten.constant_pad_nd.default)
def _pad(out: Layout, x: Strided, padding: Sequence[int], value: Operand) -> Any:
    corner = [0] * x.ndim
    for axis, before, after in zip(reversed(range(x.ndim)), padding[::2], padding[1::2], strict=False):
        x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        corner[axis] = max(before, 0)
    if not fits(value, out.dtype) or min(x.shape, default=1) <= 0:
        return NotImplemented
    if x.shape == out.shape:
        return x
    around = as_tensor(value, out.dtype)
    if x.shape[-1:] < out.shape[-1:] <= (SHORT_ROW,):
        return assemble(out.dtype, out.shape, [([0] * x.ndim, around.expand(out.shape)), (corner, x)])
    return _surrounded(out, x, corner, around)


@decomposes(aten.slice_scatter.default)
def _slice_scatter(out: Layout, base: Strided, x: Strided, axis: int, start: Any, end: Any, step: int) -> Any:
    """torch checks the arguments of these only when it has values, so what does not fit is left to it."""
    if step != 1 or not -len(out.shape) <= axis < len(out.shape):
        return NotImplemented
    shape, covered = list(out.shape), range(out.shape[axis])[start:end]
    shape[axis] = len(covered)
    if list(x.shape) != shape:
        return NotImplemented
    return _surrounded(out, x.to(out.dtype), _corner(x.ndim, axis % x.ndim, covered.start), base)


@decomposes(aten.select_scatter.default)
def _select_scatter(out: Layout, base: Strided, x: Strided, axis: int, index: int) -> Any:
    if not -len(out.shape) <= axis < len(out.shape):
        return NotImplemented
    shape = list(x.shape)
    shape.insert(axis % len(out.shape), 1)
    return _slice_scatter(out, base, x.reshape(shape), axis, index, index + 1 or None, 1)


@decomposes(aten.slice_backward.default)
def _slice_backward(out: Layout, x: Strided, shape: Any, *where: Any) -> Any:
    return _slice_scatter(out, as_tensor(0, out.dtype), x, *where)


@decomposes(aten.select_backward.default)
def _select_backward(out: Layout, x: Strided, shape: Any, *where: Any) -> Any:
    return _select_scatter(out, as_tensor(0, out.dtype), x, *where)


@decomposes(aten.roll.default)
def _roll(out: Layout, x: Strided, shifts: Sequence[int], axes: Sequence[int]) -> Any:
    if len(shifts) != len(axes):
        return NotImplemented
    for shift, axis in zip(shifts, axes, strict=True):
        cut = -shift % x.shape[axis]
        x = _cat(out, [x.narrow(axis, cut, x.shape[axis] - cut), x.narrow(axis, 0, cut)], axis)
    return x


@decomposes(aten.flip.default)
def _flip(out: Layout, x: Strided, axes: Sequence[int]) -> Strided:
    for axis in axes if x.ndim else ():
        strides = list(x.strides)
        strides[axis] = -strides[axis]
        x = x.view(x.shape, strides, (x.shape[axis] - 1) * x.strides[axis])
    return x


def _repeated(x: Strided, counts: Sequence[int], each_element: bool) -> Strided:
    """Repeat along each axis: every element on its own, or the whole axis."""
    axes = [[(size, stride), (count, 0)] for size, stride, count in zip(x.shape, x.strides, counts, strict=True)]
    flat = [axis for pair in axes for axis in (pair if each_element else reversed(pair))]
    spread = x.view([size for size, _ in flat], [stride for _, stride in flat])
    return spread.reshape([size * count for size, count in zip(x.shape, counts, strict=True)])


@decomposes(aten.repeat.default)
def _repeat(out: Layout, x: Strided, counts: Sequence[int]) -> Strided:
    return _repeated(x.reshape((1,) * (len(counts) - x.ndim) + x.shape), counts, each_element=False)


@decomposes(aten.upsample_nearest1d.default, aten.upsample_nearest2d.default, aten.upsample_nearest3d.default)
def _upsample_nearest(out: Layout, x: Strided, size: Sequence[int], *scales: float | None) -> Any:
    # Only a power of two has an exact reciprocal, which torch's choice of source element depends on.
    counts = [new / old for new, old in zip(size, x.shape[2:], strict=True)]
    if any(
        count not in (1, 2, 4, 8) or scale not in (None, count) for count, scale in zip(counts, scales, strict=True)
    ):
        return NotImplemented
    if isinstance(x.node, Given) and x.strides[1] != 1:
        return NotImplemented  # there is no producer to fuse, and the library's kernel is quicker along rows
    return _repeated(x, [1, 1, *map(int, counts)], each_element=True)


def _triangle(keeps: Any) -> Any:
    def decompose(out: Layout, x: Strided, diagonal: int) -> Strided:
        rows, columns = x.shape[-2:]
        distance = arange(columns) - arange(rows).reshape([rows, 1])
        return where(out, apply(keeps, distance, diagonal, dtype=torch.bool, compute=torch.int64), x, 0)

    return decompose


decomposes(aten.tril.default)(_triangle(operator.le))
decomposes(aten.triu.default)(_triangle(operator.ge))

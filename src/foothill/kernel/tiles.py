"""Tiles as Python objects: arithmetic, type promotion, broadcasting and reductions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from foothill.kernel import ir, tracing
from foothill.kernel.pointwise import OPERATIONS, Typing, compute_type


def _binary(op: str, swap: bool = False) -> Callable[[Tile, Operand], Any]:
    return lambda tile, other: apply(op, other, tile) if swap else apply(op, tile, other)


class Tile:
    """A tile or a scalar inside a kernel.

    Half types are widened to float32 by any arithmetic. Python numbers, scalar arguments and loop indices are `weak`:
    they take the type of what they meet. Axes of the known size 1 broadcast; run-time sizes are taken to agree.
    """

    def __init__(self, value: ir.Value, weak: bool = False) -> None:
        self.value = value
        self.weak = weak

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(map(from_dim, self.value.shape))

    @property
    def ndim(self) -> int:
        return len(self.value.shape)

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", swap=True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", swap=True)
    __and__, __rand__ = _binary("and"), _binary("and", swap=True)
    __or__, __ror__ = _binary("or"), _binary("or", swap=True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", swap=True)
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)

    def __eq__(self, other: Any) -> Any:
        return apply("eq", self, other)

    def __ne__(self, other: Any) -> Any:
        return apply("ne", self, other)

    def __neg__(self) -> Tile:
        return apply("neg", self)

    def __abs__(self) -> Tile:
        return apply("abs", self)

    def __invert__(self) -> Tile:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise tracing.error("this value is known only when the kernel runs, so Python cannot branch on it")

    def to(self, dtype: torch.dtype) -> Tile:
        if dtype == self.dtype:
            return Tile(self.value)
        if isinstance(self.value, ir.Constant) and self.weak:
            return Tile(tracing.current().constant(self.value.value, dtype))
        return Tile(_pointwise("cast", dtype, [self]))

    def bitcast(self, dtype: torch.dtype) -> Tile:
        if dtype.itemsize != self.dtype.itemsize or torch.bool in (dtype, self.dtype):
            raise tracing.error(f"cannot read {self.dtype} as {dtype}")
        return Tile(_pointwise("bitcast", dtype, [self]))

    def expand(self, shape: Sequence[Size]) -> Tile:
        target = tuple(map(to_dim, shape))
        lead = len(target) - self.ndim
        if lead < 0:
            raise tracing.error(f"cannot broadcast a tile of rank {self.ndim} to rank {len(target)}")
        axes: list[int | None] = []
        for axis, size in enumerate(self.value.shape, lead):
            if isinstance(size, int) and isinstance(target[axis], int) and size not in (1, target[axis]):
                raise tracing.error(f"cannot broadcast size {size} to {target[axis]} on axis {axis}")
            axes.append(None if size == 1 and target[axis] != 1 else axis)
        return self._rearrange(target, axes)

    def permute(self, *order: int) -> Tile:
        return self._rearrange([self.value.shape[axis] for axis in order], [order.index(i) for i in range(self.ndim)])

    def unsqueeze(self, axis: int) -> Tile:
        axis %= self.ndim + 1
        shape = self.value.shape
        return self._rearrange((*shape[:axis], 1, *shape[axis:]), [i + (i >= axis) for i in range(self.ndim)])

    def squeeze(self, axis: int) -> Tile:
        """Drop an axis, keeping its first element."""
        axis %= self.ndim
        shape = self.value.shape
        axes = [None if i == axis else i - (i > axis) for i in range(self.ndim)]
        return self._rearrange((*shape[:axis], *shape[axis + 1 :]), axes)

    def _rearrange(self, shape: Sequence[ir.Dim], axes: Sequence[int | None]) -> Tile:
        if tuple(shape) == self.value.shape and list(axes) == list(range(self.ndim)):
            return self
        return Tile(tracing.current().add(ir.Rearrange(self.dtype, tuple(shape), self.value, tuple(axes))), self.weak)

    def sum(self, axis: Axes = None, keepdim: bool = False) -> Tile:
        return self._reduce("add", axis, keepdim)

    def prod(self, axis: Axes = None, keepdim: bool = False) -> Tile:
        return self._reduce("mul", axis, keepdim)

    def max(self, axis: Axes = None, keepdim: bool = False) -> Tile:
        return self._reduce("maximum", axis, keepdim)

    def min(self, axis: Axes = None, keepdim: bool = False) -> Tile:
        return self._reduce("minimum", axis, keepdim)

    def _reduce(self, op: str, axis: Axes, keepdim: bool) -> Tile:
        counts = self.dtype == torch.bool and op in ("add", "mul")
        operand = self.to(torch.int64 if counts else compute_type(self.dtype))
        listed = range(self.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
        if any(not -self.ndim <= i < self.ndim for i in listed):
            raise tracing.error(f"a tile of rank {self.ndim} has no axis {axis}")
        axes = tuple(sorted({i % self.ndim for i in listed}))
        if not axes:
            return operand
        shape = tuple(size for i, size in enumerate(self.value.shape) if i not in axes)
        result = Tile(tracing.current().add(ir.Reduce(operand.dtype, shape, op, operand.value, axes)))
        return functools.reduce(Tile.unsqueeze, axes, result) if keepdim else result


Size = int | Tile
Operand = Tile | bool | int | float
Axes = int | Sequence[int] | None


def from_dim(dim: ir.Dim) -> Size:
    return dim if isinstance(dim, int) else Tile(dim, weak=True)


def to_dim(size: Size) -> ir.Dim:
    if not isinstance(size, Tile):
        return operator.index(size)
    if size.ndim or size.dtype.is_floating_point:
        raise tracing.error("a size, stride or offset must be an integer scalar")
    value = size.to(torch.int64).value
    return int(value.value) if isinstance(value, ir.Constant) else value


def as_tile(operand: Operand) -> Tile:
    if isinstance(operand, Tile):
        return operand
    dtype = torch.bool if isinstance(operand, bool) else torch.int64 if isinstance(operand, int) else torch.float64
    return Tile(tracing.current().constant(operand, dtype), weak=True)


def broadcast_shape(tiles: Sequence[Tile]) -> tuple[Size, ...]:
    rank = max(tile.ndim for tile in tiles)
    padded = [(1,) * (rank - tile.ndim) + tile.value.shape for tile in tiles]
    return tuple(from_dim(next((size for size in sizes if size != 1), 1)) for sizes in zip(*padded, strict=True))


def spread(tile: Tile, shape: Sequence[Size]) -> ir.Value:
    """The tile as an operand of a node of this shape."""
    return (tile.expand(shape) if tile.ndim else tile).value


def _pointwise(op: str, dtype: torch.dtype, tiles: Sequence[Tile]) -> ir.Value:
    trace = tracing.current()
    shape = broadcast_shape(tiles)
    values = tuple(spread(tile, shape) for tile in tiles)
    if shape:
        return trace.add(ir.Pointwise(dtype, tuple(map(to_dim, shape)), op, values))
    return trace.scalar((op, dtype, values), lambda: ir.Pointwise(dtype, (), op, values, source=trace.position()))


def _common_type(tiles: Sequence[Tile]) -> torch.dtype:
    every = functools.reduce(torch.promote_types, [tile.dtype for tile in tiles])
    strong = [tile.dtype for tile in tiles if not tile.weak]
    if not strong:
        return every
    dtype = functools.reduce(torch.promote_types, strong)
    if every.is_floating_point and not dtype.is_floating_point:
        return torch.float32
    return every if dtype == torch.bool else dtype


def _simplified(op: str, tiles: Sequence[Tile]) -> Tile | None:
    """Integer identities, which keep known strides known."""
    left, right = (tile.value.value if isinstance(tile.value, ir.Constant) else None for tile in tiles)
    if (op in ("add", "sub") and right == 0) or (op in ("mul", "floordiv") and right == 1):
        return tiles[0]
    if (op == "add" and left == 0) or (op == "mul" and left == 1):
        return tiles[1]
    if op == "mul" and 0 in (left, right) and not any(tile.ndim for tile in tiles):
        return tiles[0] if left == 0 else tiles[1]
    return None


def apply(op: str, *operands: Operand) -> Tile:
    """An operation of `pointwise.OPERATIONS`, with promotion and broadcasting."""
    typing = OPERATIONS[op].typing
    tiles = [as_tile(operand) for operand in operands]
    weak = all(tile.weak for tile in tiles)
    dtype = compute_type(_common_type(tiles))
    if typing is Typing.FLOAT and not dtype.is_floating_point:
        dtype = torch.float64 if weak else torch.float32
    if typing is Typing.INTEGER and dtype.is_floating_point:
        raise tracing.error(f"{op} takes integers, not {dtype}")
    tiles = [tile.to(dtype) for tile in tiles]
    if len(tiles) == 2 and not dtype.is_floating_point and (simple := _simplified(op, tiles)) is not None:
        return Tile(simple.value, weak)
    return Tile(_pointwise(op, torch.bool if typing is Typing.COMPARE else dtype, tiles), weak)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Tile:
    test, choices = as_tile(condition).to(torch.bool), [as_tile(if_true), as_tile(if_false)]
    dtype, weak = _common_type(choices), all(choice.weak for choice in choices)
    if any(choice.weak for choice in choices):
        dtype = compute_type(dtype)
    if weak and test.ndim and dtype.is_floating_point:
        dtype, weak = torch.float32, False
    return Tile(_pointwise("where", dtype, [test, *(choice.to(dtype) for choice in choices)]), weak)

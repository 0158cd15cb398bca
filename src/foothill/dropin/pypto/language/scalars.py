"""Numbers that exist only when the kernel runs: loop indices, elements of tensors, and arithmetic on them."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from pypto.errors import DTypeError, NotConcreteError, ShapeError
from pypto.language.builder import current

from foothill.kernel import language as tl
from foothill.kernel.tiles import Size, from_dim, to_dim


def _counted(tile: tl.Tile) -> tl.Tile:
    """In arithmetic, a truth value is 0 or 1, as in Python."""
    return tl.Tile(tile.to(torch.int64).value, weak=True) if tile.dtype == torch.bool else tile


def _method(combine: Callable[[Any, Any], tl.Tile], swap: bool = False) -> Callable[[SymbolicScalar, Any], Any]:
    def method(self: SymbolicScalar, other: Any) -> Any:
        if not is_scalar(other):
            return NotImplemented
        operands = (self.tile if combine in (operator.and_, operator.or_) else _counted(self.tile), operand(other))
        return SymbolicScalar(combine(*operands[:: -1 if swap else 1]))

    return method


class SymbolicScalar:
    """A number that is known only when the kernel runs. As an annotation, it marks an int argument as one."""

    def __init__(self, tile: tl.Tile) -> None:
        self.tile = tl.Tile(tile.value, weak=True)

    __add__, __radd__ = _method(operator.add), _method(operator.add, swap=True)
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, swap=True)
    __mul__, __rmul__ = _method(operator.mul), _method(operator.mul, swap=True)
    __truediv__, __rtruediv__ = _method(operator.truediv), _method(operator.truediv, swap=True)
    __floordiv__, __rfloordiv__ = _method(operator.floordiv), _method(operator.floordiv, swap=True)
    __mod__, __rmod__ = _method(operator.mod), _method(operator.mod, swap=True)
    __and__ = __rand__ = _method(operator.and_)
    __or__ = __ror__ = _method(operator.or_)
    __lt__, __le__, __gt__, __ge__ = map(_method, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _method(operator.eq), _method(operator.ne)  # type: ignore[assignment]
    __hash__ = object.__hash__

    def min(self, other: Scalar) -> SymbolicScalar:
        return SymbolicScalar(tl.minimum(self.tile, operand(other)))

    def max(self, other: Scalar) -> SymbolicScalar:
        return SymbolicScalar(tl.maximum(self.tile, operand(other)))

    def __neg__(self) -> SymbolicScalar:
        return SymbolicScalar(-_counted(self.tile))

    def __abs__(self) -> SymbolicScalar:
        return SymbolicScalar(abs(self.tile))

    def __invert__(self) -> SymbolicScalar:
        return SymbolicScalar(~self.tile)

    def __bool__(self) -> NoReturn:
        raise NotConcreteError(
            "Not concrete value: Python cannot branch on a value that is known only when the kernel runs. "
            "Use `with pypto.when(...)` for `if`, `&` and `|` for `and` and `or`, and `a.min(b)` for `min(a, b)`"
        )

    def __index__(self) -> NoReturn:
        raise NotConcreteError(
            "Not concrete value: this must be a Python int, but is known only when the kernel runs. "
            "Give a constant shape and put this size in `valid_shape`; loop with `pypto.loop`, not `range`"
        )

    __int__ = __float__ = __index__

    def __repr__(self) -> str:
        return "SymbolicScalar"


Scalar = SymbolicScalar | bool | int | float


def is_scalar(value: Any) -> bool:
    return isinstance(value, SymbolicScalar | numbers.Real)


def operand(value: Any) -> tl.Operand:
    if isinstance(value, SymbolicScalar):
        return value.tile
    if not isinstance(value, numbers.Real):
        raise DTypeError(f"expected a number, not {type(value).__name__}")
    if isinstance(value, numbers.Integral) and not -(2**63) <= int(value) < 2**63:
        raise DTypeError(f"{value} does not fit in 64 bits")
    return value if isinstance(value, bool) else int(value) if isinstance(value, numbers.Integral) else float(value)


def integer(value: Any, what: str) -> Size:
    """An offset, a bound or a valid size."""
    number = operand(value) if is_scalar(value) else None
    if isinstance(number, tl.Tile) and not number.dtype.is_floating_point:
        return from_dim(to_dim(number))
    if not isinstance(number, int):
        raise DTypeError(f"{what} must be an integer or an integer SymbolicScalar, not {value!r}")
    return int(number)


def integers(values: Any, rank: int, what: str) -> tuple[Size, ...]:
    if not isinstance(values, Sequence) or len(values) != rank:
        raise ShapeError(f"{what} must be a list with one entry for each of {rank} axes, not {values!r}")
    return tuple(integer(value, f"each of {what}") for value in values)


def static_shape(shape: Iterable[Any]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise ShapeError(f"a shape must be a list of ints, not {shape!r}") from None
    if any(size < 1 for size in sizes):
        raise ShapeError(f"every size must be at least 1, but the shape is {list(sizes)}")
    return sizes


def public(size: Size) -> SymbolicScalar | int:
    return size if isinstance(size, int) else SymbolicScalar(size)


def from_element(tile: tl.Tile) -> SymbolicScalar:
    return SymbolicScalar(tile if tile.dtype == torch.bool else tile.to(torch.int64))


def smaller(first: Size, second: Size) -> Size:
    """The minimum. It is one of the two wherever that is plain, so that equal sizes stay the same node."""
    builder = current()
    for one, other in sorted([(first, second), (second, first)], key=lambda pair: not isinstance(pair[0], int)):
        # A target sizes its scratch memory by ranges alone, so the range must not grow.
        highest = [builder.bounds.range(to_dim(size))[1] for size in (one, other)]
        if highest[0] <= highest[1] and builder.at_most(one, other):
            return one
    return tl.minimum(first, second)


def larger(size: Size, floor: int) -> Size:
    if isinstance(size, int):
        return max(size, floor)
    return size if current().at_most(floor, size) else tl.maximum(size, floor)


def clamped(size: Size, limit: int) -> Size:
    """A valid size between 0 and `limit`."""
    return smaller(larger(size, 0), limit)

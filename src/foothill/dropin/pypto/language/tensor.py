"""Tensors, their operators and their subscripts."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from pypto.dtypes import DataType, DType, data_type, type_name
from pypto.errors import DTypeError, NotConcreteError, ScopeError, ShapeError
from pypto.language import hints, scalars
from pypto.language.builder import current
from pypto.language.memory import Place, computed
from pypto.language.scalars import Scalar, SymbolicScalar, integer, smaller

from foothill.kernel import language as tl
from foothill.kernel.affine import Linear, Prover
from foothill.kernel.tiles import Size

DYNAMIC = -1  # in an annotation: any size
Accepts = tuple[str, Callable[[torch.dtype], bool]]
ANY: Accepts = ("any type", lambda dtype: True)
NUMBERS: Accepts = ("numbers", lambda dtype: dtype != torch.bool)
FLOATS: Accepts = ("float types", lambda dtype: dtype.is_floating_point)
INTEGERS: Accepts = ("integer types and DT_BOOL", lambda dtype: not dtype.is_floating_point)
WHOLE: Accepts = ("integer types", lambda dtype: not dtype.is_floating_point and dtype != torch.bool)


def _operators(name: str, compute: Callable[..., tl.Tile], accepts: Accepts) -> tuple[Callable[..., Tensor], ...]:
    """The plain, the reflected and the in-place method."""

    def in_place(self: Tensor, other: Operand) -> Tensor:
        self[...] = elementwise(name, compute, accepts, self, other)
        return self

    return (
        lambda self, other: elementwise(name, compute, accepts, self, other),
        lambda self, other: elementwise(name, compute, accepts, other, self),
        in_place,
    )


def _comparison(compute: Callable[..., tl.Tile]) -> Callable[..., Any]:
    return lambda self, other: elementwise(compute.__name__, compute, ANY, self, other)


class Tensor:
    """`Tensor(shape, dtype)` declares a kernel's argument or result. Inside a kernel, operations return these too."""

    __slots__ = ("_place", "dims", "dtype", "name")

    def __init__(self, shape: Sequence[int], dtype: DType, name: str = "") -> None:
        try:
            self.dims = tuple(shape)
        except TypeError:
            raise ShapeError(f"a shape must be a list of ints, not {shape!r}") from None
        self.dtype: DataType = data_type(dtype)
        self.name = name
        self._place: Place | None = None

    @staticmethod
    def of(place: Place) -> Tensor:
        tensor = Tensor(place.shape, place.dtype, place.storage.name)
        tensor._place = place
        return tensor

    @property
    def shape(self) -> list[int]:
        return list(self.dims)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def valid_shape(self) -> list[SymbolicScalar | int]:
        return [scalars.public(size) for size in place_of(self).valid]

    __add__, __radd__, __iadd__ = _operators("add", operator.add, NUMBERS)
    __sub__, __rsub__, __isub__ = _operators("sub", operator.sub, NUMBERS)
    __mul__, __rmul__, __imul__ = _operators("mul", operator.mul, NUMBERS)
    __truediv__, __rtruediv__, __itruediv__ = _operators("div", operator.truediv, FLOATS)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("//", operator.floordiv, WHOLE)
    __mod__, __rmod__, __imod__ = _operators("%", operator.mod, WHOLE)
    __and__, __rand__, __iand__ = _operators("&", operator.and_, INTEGERS)
    __or__, __ror__, __ior__ = _operators("|", operator.or_, INTEGERS)
    __xor__, __rxor__, __ixor__ = _operators("^", operator.xor, INTEGERS)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __hash__ = object.__hash__
    __array_ufunc__ = None  # so that a NumPy number on the left leaves the operator to this class

    def __neg__(self) -> Tensor:
        return elementwise("neg", operator.neg, NUMBERS, self)

    def __abs__(self) -> Tensor:
        return elementwise("abs", abs, NUMBERS, self)

    def __invert__(self) -> Tensor:
        return elementwise("~", operator.invert, INTEGERS, self)

    def __bool__(self) -> NoReturn:
        raise NotConcreteError(
            "Not concrete value: Python cannot branch on a tensor. Use pypto.where, or `with pypto.when(...)`"
        )

    def __iter__(self) -> NoReturn:
        raise NotConcreteError("Not concrete value: Python cannot iterate over a tensor. Use pypto.loop")

    def __getitem__(self, key: Any) -> Any:
        """A view, or a SymbolicScalar for one element of an integer tensor."""
        place = _subscript(place_of(self), key, "view")
        if place.shape or place.dtype.is_floating_point:
            return Tensor.of(place)
        return scalars.from_element(place.load())

    def __setitem__(self, key: Any, value: Operand) -> None:
        assign(_subscript(place_of(self), key, "write"), value)

    def __repr__(self) -> str:
        return f"Tensor({self.shape}, {self.dtype})"


Operand = Tensor | Scalar


def place_of(tensor: Any) -> Place:
    builder = current()
    if not isinstance(tensor, Tensor):
        kind = f"{type(tensor).__module__}.{type(tensor).__name__}".removeprefix("builtins.")
        hint = ": pass it to the kernel as an argument" if isinstance(tensor, torch.Tensor) else ""
        raise DTypeError(f"expected a pypto tensor, not {kind}{hint}")
    place = tensor._place or builder.declared.get(id(tensor))
    if place is None:
        raise ScopeError(f"{tensor} is only a declaration. Make it an argument, or call pypto.tensor in the kernel")
    place.check_scope()
    return place


def axis_of(dim: Any, rank: int) -> int:
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise ShapeError(f"dim must be one int from {-rank} to {rank - 1}, not {dim!r}")
    return dim % rank


def common_type(name: str, accepts: Accepts, operands: Sequence[Operand]) -> torch.dtype:
    """Tensors must be of one type, and numbers must fit it."""
    types = list(dict.fromkeys(place_of(item).dtype for item in operands if not scalars.is_scalar(item)))
    if not types:
        raise DTypeError(f"{name} needs at least one tensor")
    if len(types) > 1:
        raise DTypeError(f"{name} takes tensors of one type, not {' and '.join(map(type_name, types))}: use pypto.cast")
    if not accepts[1](types[0]):
        raise DTypeError(f"{name} takes {accepts[0]}, not {type_name(types[0])}: use pypto.cast")
    for number in filter(scalars.is_scalar, operands):
        check_fits(name, number, types[0])
    return types[0]


def check_fits(name: str, number: Any, dtype: torch.dtype) -> None:
    value = scalars.operand(number)
    if dtype.is_floating_point:
        return
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if tl.as_tile(value).dtype.is_floating_point or (isinstance(value, int) and not low <= value <= high):
        raise DTypeError(f"{name} got {number!r}, which is not a value of {type_name(dtype)}")


def broadcast(name: str, operands: Sequence[Operand]) -> tuple[list[Any], list[int], list[Size]]:
    """Load the operands. Returns them, their common shape, and the part of it that is valid in them all."""
    places = [place_of(item) for item in operands if isinstance(item, Tensor)]
    shape: list[int] = []
    valid: list[Size] = []
    for axis in range(-max(len(place.shape) for place in places), 0):
        present = [place for place in places if len(place.shape) >= -axis]
        shape.append(max(place.shape[axis] for place in present))
        if any(place.shape[axis] not in (1, shape[-1]) for place in present):
            shapes = " and ".join(str(list(place.shape)) for place in places)
            raise ShapeError(f"{name} cannot broadcast shapes {shapes}")
        valid.append(functools.reduce(smaller, [place.valid_along(axis, shape[-1]) for place in present]))

    def load(place: Place) -> tl.Tile:
        axes = range(-len(place.shape), 0)
        return place.narrowed([valid[axis] if place.shape[axis] == shape[axis] else 1 for axis in axes]).load()

    hints.note_vector_operation(name, shape)
    return (
        [load(place_of(item)) if isinstance(item, Tensor) else scalars.operand(item) for item in operands],
        shape,
        valid,
    )


def elementwise(name: str, compute: Callable[..., tl.Tile], accepts: Accepts, *operands: Operand) -> Tensor:
    dtype = common_type(name, accepts, operands)
    tiles, shape, valid = broadcast(name, operands)
    result = compute(*tiles)
    return Tensor.of(computed(result, torch.bool if result.dtype == torch.bool else dtype, shape, valid))


def assign(target: Place, value: Any) -> None:
    """Write the elements that are valid on both sides."""
    if scalars.is_scalar(value):
        check_fits("the assignment", value, target.dtype)
        return target.store(scalars.operand(value))
    source = with_rank(place_of(value), len(target.shape))
    if source.shape != target.shape:
        raise ShapeError(f"cannot write a tensor of shape {value.shape} to a place of shape {list(target.shape)}")
    if source.dtype != target.dtype:
        raise DTypeError(
            f"cannot write {value.dtype} to {target.storage.name}, which is {type_name(target.dtype)}: use pypto.cast"
        )
    valid = list(map(smaller, source.valid, target.valid))
    target.narrowed(valid).store(source.narrowed(valid).load())


def with_rank(place: Place, rank: int) -> Place:
    """With leading axes of size 1 added, or dropped where there are some, to reach `rank`."""
    extra = len(place.shape) - rank
    if extra > 0 and not all(
        isinstance(valid, int) and valid == 1 for valid in (*place.valid[:extra], *place.shape[:extra])
    ):
        return place
    return place.arranged([None] * -extra + list(range(max(extra, 0), len(place.shape))))


def _subscript(place: Place, key: Any, action: str) -> Place:
    parts = list(key) if isinstance(key, tuple) else [key]
    missing = len(place.shape) - sum(part is not None and part is not ... for part in parts)
    if missing < 0 and not (not place.shape and parts == [slice(None)]):
        raise ShapeError(f"too many subscripts for a tensor of shape {list(place.shape)}")
    if missing < 0:
        return place
    gap = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    parts[gap : gap + 1] = [slice(None)] * missing
    order: list[int | None] = []
    runs: list[tuple[Size, int]] = []
    for part in parts:
        axis = len(runs)
        if part is None:
            order.append(None)
        elif isinstance(part, slice):
            order.append(axis)
            runs.append(_run(part, place.shape[axis]))
        else:
            place = place.at(axis, _position(part, place.shape[axis]), action)
            runs.append((0, 1))
    lengths = [length for _, length in runs]
    return place.window(lengths, [start for start, _ in runs], lengths, action).arranged(order)


def _position(index: Any, size: int) -> Size:
    position = integer(index, "a subscript")
    return position + size if isinstance(position, int) and position < 0 else position


def _run(part: slice, size: int) -> tuple[Size, int]:
    """A slice's start and length. Unlike Python's, it is not cut short at the end of the axis."""
    if part.step is not None and not (isinstance(part.step, int) and part.step == 1):
        raise ShapeError("a slice with a step is not supported: reshape, and then subscript the last axis")
    start = 0 if part.start is None else _position(part.start, size)
    stop = size if part.stop is None else _position(part.stop, size)
    length = _as_written(stop) - _as_written(start)
    if length.terms:
        raise NotConcreteError(
            "Not concrete value: a slice's length must be a constant. For a tail, use pypto.view with `valid_shape`"
        )
    if length.constant < 1:
        raise ShapeError(f"a slice must hold at least one element, not {length.constant}")
    return start, int(length.constant)


def _as_written(size: Size) -> Linear:
    """Takes no arithmetic to wrap. That is safe here, since only a slice's start is used as an offset."""
    return Prover(may_wrap=False).linear(tl.to_dim(size))

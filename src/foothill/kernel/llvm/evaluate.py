"""The code for one element, or one vector of elements, of an IR value."""

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Sequence

import torch

from foothill.kernel import ir
from foothill.kernel.llvm.access import Axis, Place, Position, Ramp
from foothill.kernel.llvm.arithmetic import cast, compute
from foothill.kernel.llvm.assembly import Assembly, Reg, constant

Point = tuple[Position, ...]  # a position on each axis of a tile
ZERO = constant(0)
_INDEX_TYPES = (torch.int32, torch.int64)


class Evaluator:
    def __init__(self, asm: Assembly, streamed: frozenset[ir.Buffer]) -> None:
        self.asm = asm
        self.addresses: dict[ir.Buffer, str] = {}
        self.streamed = streamed  # the buffers that are written past the cache
        self.tail: Reg | None = None  # the lanes that lie inside the tile, while a partial vector is computed
        self._known: ChainMap[tuple[ir.Value, Point], Position] = ChainMap()

    def define(self, value: ir.Value, register: Reg, point: Point = ()) -> None:
        self._known[value, point] = register

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Forget afterwards what was computed inside, since that code may not have run."""
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    @contextlib.contextmanager
    def loop(self, start: Reg, stop: Reg, step: int = 1) -> Iterator[Reg]:
        with self.asm.loop(start, stop, step) as index, self.scope():
            yield index

    @contextlib.contextmanager
    def when(self, test: Reg) -> Iterator[None]:
        with self.asm.when(test), self.scope():
            yield

    @contextlib.contextmanager
    def loops(self, sizes: Sequence[ir.Dim]) -> Iterator[list[Reg]]:
        with contextlib.ExitStack() as nest:
            yield [ZERO if size == 1 else nest.enter_context(self.loop(ZERO, self.dim(size))) for size in sizes]

    def dim(self, dim: ir.Dim) -> Reg:
        return constant(dim) if isinstance(dim, int) else self.value(dim, ())

    def address(self, window: ir.Window, point: Sequence[Reg] = ()) -> str:
        """Of the element at `point`, whose missing axes count as 0."""
        offset = self.dim(window.offset)
        for position, stride in zip(point, window.strides, strict=False):
            offset = self.asm.binary("add", offset, self.asm.binary("mul", position, self.dim(stride)))
        return self.asm.advance(self.addresses[window.buffer], offset, window.buffer.dtype)

    def place(self, window: ir.Window, point: Sequence[Position], sized: bool = False) -> Place:
        axes = [
            Axis(position, stride if isinstance(stride, int) else self.dim(stride), self.dim(size) if sized else None)
            for position, size, stride in zip(point, window.shape, window.strides, strict=True)
        ]
        return Place(self.asm, self.address(window), window.buffer.dtype, axes)

    def mask(self, condition: ir.Value | None, point: Point) -> Reg | None:
        """The lanes that an access at `point` may touch."""
        tail = self.tail if any(position.lanes > 1 for position in point) else None
        if condition is None:
            return tail
        test = self.value(condition, point)
        return test if tail is None else self.asm.binary("and", test, tail)

    def value(self, value: ir.Value, point: Point) -> Reg:
        result = self.position(value, point)
        return result.values(self.asm) if isinstance(result, Ramp) else result

    def position(self, value: ir.Value, point: Point) -> Position:
        """Like `value`, but evenly spaced integers stay a ramp."""
        key = (value, point if value.shape else ())
        if key not in self._known:
            self._known[key] = self._compute(*key)
        return self._known[key]

    def hoist(self, value: ir.Value, point: Point, moving: Position, visited: set[tuple[ir.Value, Point]]) -> None:
        """Compute the parts of a tile that do not depend on `moving`. LLVM would not move their loads out of a loop."""
        if not value.shape or moving not in point:
            self.position(value, point)
        elif (value, point) not in visited:
            visited.add((value, point))
            for operand in ir.operands(value):
                self.hoist(operand, _operand_point(value, point), moving, visited)

    def _compute(self, value: ir.Value, point: Point) -> Position:
        match value:
            case ir.Constant():
                return constant(value.value, value.dtype)
            case ir.Iota():
                return self._cast(point[0], value.dtype)
            case ir.Rearrange():
                return self.position(value.operand, _operand_point(value, point))
            case ir.Load():
                varies = any(p.lanes > 1 and stride != 0 for p, stride in zip(point, value.window.strides, strict=True))
                place = self.place(value.window, point)
                if value.streams:
                    place.fetch_ahead()
                return place.load(self.tail if varies else None)
            case ir.Gather():
                indices = [self.position(index, point) for index in value.indices]
                return self.place(value.window, indices, sized=True).load(self.mask(value.mask, point))
            case ir.Pointwise():
                return self._ramp(value, point) or compute(
                    self.asm, value.op, value.dtype, *(self.value(operand, point) for operand in value.operands)
                )
        raise ir.KernelError(f"the LLVM target cannot compute a {type(value).__name__} here", value.source)

    def _cast(self, position: Position, dtype: torch.dtype) -> Position:
        if not isinstance(position, Ramp):
            return cast(self.asm, position, dtype)
        if dtype not in _INDEX_TYPES:
            return cast(self.asm, position.values(self.asm), dtype)
        return position._replace(start=cast(self.asm, position.start, dtype))

    def _ramp(self, value: ir.Pointwise, point: Point) -> Position | None:
        """The result of linear arithmetic on ramps and scalars."""
        parts = [self.position(operand, point) for operand in value.operands]
        ramps = [part for part in parts if isinstance(part, Ramp)]
        if not ramps or any(isinstance(part, Reg) and part.lanes > 1 for part in parts):
            return None
        steps = [part.step if isinstance(part, Ramp) else 0 for part in parts]
        factors = [operand.value for operand in value.operands if isinstance(operand, ir.Constant)]
        match value.op:
            case "cast":
                return self._cast(parts[0], value.dtype)
            case "add":
                step = sum(steps)
            case "sub":
                step = steps[0] - steps[1]
            case "neg":
                step = -steps[0]
            case "mul" if factors:
                step = sum(steps) * int(factors[0])
            case _:
                return None
        starts = [part.start if isinstance(part, Ramp) else part for part in parts]
        start = compute(self.asm, value.op, value.dtype, *starts)
        return Ramp(start, step, ramps[0].lanes) if step else start


def _operand_point(value: ir.Value, point: Point) -> Point:
    if isinstance(value, ir.Rearrange):
        return tuple(ZERO if axis is None else point[axis] for axis in value.axes)
    return point

"""One pass over a tile: loops over its outer axes, whole vectors along the last, and one masked vector at the end."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch

from foothill.kernel import ir
from foothill.kernel.llvm.access import Position, Ramp
from foothill.kernel.llvm.arithmetic import compute, fold_lanes
from foothill.kernel.llvm.assembly import Cell, Reg, constant
from foothill.kernel.llvm.evaluate import ZERO, Evaluator, Point
from foothill.kernel.lowering.layouts import lane_axis
from foothill.kernel.lowering.materialize import own_cost
from foothill.kernel.lowering.merge import inlined
from foothill.kernel.pointwise import identity

Stores = Sequence[ir.Store | ir.Scatter]
WORTH_ALIGNING = 400  # elements of a row
_MOVING = Reg("poison", torch.int64)  # stands for the counter of a loop that has not begun


def computed_tiles(stores: Stores) -> set[ir.Value]:
    return {value for store in stores for value, _ in inlined(store)}


def emit_sweep(code: Evaluator, shape: tuple[ir.Dim, ...], stores: Stores) -> None:
    axis = lane_axis(shape)
    if axis and _suits_strips(stores, axis):
        with code.loops(shape[: axis - 1]) as outer, code.scope():
            _Strips(code, stores, outer, shape).emit()
        return
    for store in stores:
        if isinstance(fold := store.value, ir.Reduce) and not _folds_whole_rows(fold, axis):
            start = ir.Constant(fold.dtype, (), identity(fold.op, fold.dtype))
            emit_sweep(code, store.window.shape, [ir.Store(store.window, start)])
    with code.loops([1 if i == axis else size for i, size in enumerate(shape)]) as outer, code.scope():
        if axis is None:
            for store in stores:
                _emit_store(code, store, tuple(outer))
        else:
            _Row(code, stores, outer, axis, code.dim(shape[axis])).emit()


def _suits_strips(stores: Stores, axis: int) -> bool:
    """Whether the sweep only folds columns."""
    return {store.value.axes for store in stores if isinstance(store.value, ir.Reduce)} == {(axis - 1,)}


def _folds_whole_rows(fold: ir.Reduce, axis: int | None) -> bool:
    """Whether each result comes from one run of the innermost loop."""
    return [i for i in fold.axes if fold.operand.shape[i] != 1] == [axis]


def _result_point(fold: ir.Reduce, point: Sequence[Position]) -> Point:
    return tuple(position for axis, position in enumerate(point) if axis not in fold.axes)


def _emit_store(code: Evaluator, store: ir.Store | ir.Scatter, point: Point) -> None:
    if isinstance(store, ir.Scatter):
        place = code.place(store.window, [code.position(index, point) for index in store.indices])
        place.store(code.value(store.value, point), code.mask(store.mask, point))
    elif isinstance(fold := store.value, ir.Reduce):
        _fold_into(code, store.window, fold, code.value(fold.operand, point), _result_point(fold, point))
    else:
        code.place(store.window, point).store(
            code.value(store.value, point), code.tail, store.window.buffer in code.streamed
        )


def _hand_on(code: Evaluator, store: ir.Store | ir.Scatter, later: Stores, point: Point) -> None:
    """Later stores of the sweep take a local's new value from its register. LLVM cannot tell locals apart."""
    if isinstance(store, ir.Scatter) or isinstance(store.value, ir.Reduce):
        return
    if isinstance(store.window.buffer, ir.Local):
        for tile in computed_tiles(later):
            if isinstance(tile, ir.Load) and tile.window.same_as(store.window):
                code.define(tile, code.value(store.value, point), point)


def _fold_into(code: Evaluator, window: ir.Window, fold: ir.Reduce, value: Reg, point: Point) -> None:
    place = code.place(window, point)
    place.store(compute(code.asm, fold.op, fold.dtype, place.load(code.tail), value), code.tail)


def _is_strided(tile: ir.Value) -> bool:
    return isinstance(tile, ir.Load) and own_cost(tile) > 1


def _vectors_per_step(stores: Stores, folds: bool, registers: int) -> int:
    """A reduction needs independent accumulators to hide latency, and half types need two vectors to fill a load."""
    tiles = computed_tiles(stores)
    cost = sum(map(own_cost, tiles))
    if cost > 150 or any(isinstance(tile, ir.Gather) or _is_strided(tile) for tile in tiles):
        return 1
    is_long_chain = 24 <= cost <= 64 and registers >= 32  # such as exp, whose steps wait for each other
    return 4 if is_long_chain or (folds and cost < 12) else 2


class _Folding:
    """Steps of a sweep whose reductions over `axis` are kept in registers."""

    def __init__(self, code: Evaluator, stores: Stores, axis: int) -> None:
        self.code, self.stores = code, stores
        self.folds = {s: s.value for s in stores if isinstance(s.value, ir.Reduce) and axis in s.value.axes}
        self.wide = code.asm.processor.lanes * _vectors_per_step(stores, bool(self.folds), code.asm.processor.registers)

    def accumulators(self, lanes: int) -> dict[ir.Node, Cell]:
        starts = {store: constant(identity(f.op, f.dtype), f.dtype, lanes) for store, f in self.folds.items()}
        return {store: Cell(self.code.asm, start) for store, start in starts.items()}

    def vectors(self, length: Reg, step: Callable[[Ramp, bool], None], first: Reg = ZERO) -> None:
        """Cover `first` to `length`: `step(ramp, True)` several vectors at once, then the rest under a mask."""
        code, asm, lanes = self.code, self.code.asm, self.code.asm.processor.lanes
        whole = asm.binary("and", asm.maximum(asm.binary("sub", length, first), 0), -self.wide)
        split = asm.binary("add", first, whole)
        with code.loop(first, split, self.wide) as start:
            step(Ramp(start, 1, self.wide), True)
        with code.loop(split, length, lanes) as start:
            code.tail = asm.first_lanes(asm.binary("sub", length, start), lanes)
            step(Ramp(start, 1, lanes), False)
            code.tail = None

    def hoist(self, point: Point, moving: Position) -> None:
        visited: set[tuple[ir.Value, Point]] = set()
        for store in self.stores:
            for operand in ir.operands(store.value if isinstance(store.value, ir.Reduce) else store):
                self.code.hoist(operand, point, moving, visited)

    def step(self, point: Point, accumulators: dict[ir.Node, Cell]) -> None:
        code = self.code
        for position, store in enumerate(self.stores):
            if store not in self.folds:
                _emit_store(code, store, point)
                _hand_on(code, store, self.stores[position + 1 :], point)
                continue
            fold, before = self.folds[store], accumulators[store].get()
            after = compute(code.asm, fold.op, fold.dtype, before, code.value(fold.operand, point))
            accumulators[store].set(after if code.tail is None else code.asm.select(code.tail, after, before))


class _Strips(_Folding):
    """The two innermost loops, exchanged: down each strip of columns in turn."""

    def __init__(self, code: Evaluator, stores: Stores, outer: list[Reg], shape: tuple[ir.Dim, ...]) -> None:
        super().__init__(code, stores, len(outer))
        self.outer, self.shape = outer, shape

    def emit(self) -> None:
        self.vectors(self.code.dim(self.shape[len(self.outer) + 1]), self._strip)

    def _strip(self, columns: Ramp, is_whole: bool) -> None:
        code, height = self.code, self.code.dim(self.shape[len(self.outer)])
        after: Point = (columns, *[ZERO] * (len(self.shape) - len(self.outer) - 2))
        totals = self.accumulators(columns.lanes)
        with code.when(code.asm.binary("icmp sgt", height, 0)):
            self.hoist((*self.outer, _MOVING, *after), _MOVING)
            with code.loop(ZERO, height) as row:
                self.step((*self.outer, row, *after), totals)
        for store in self.folds:
            code.place(store.window, (*self.outer, *after)).store(totals[store].get(), code.tail)


class _Row(_Folding):
    """The innermost loop."""

    def __init__(self, code: Evaluator, stores: Stores, outer: list[Reg], axis: int, length: Reg) -> None:
        super().__init__(code, stores, axis)
        self.outer, self.axis, self.length = outer, axis, length

    def emit(self) -> None:
        code = self.code
        bulk, rest = self.accumulators(self.wide), self.accumulators(code.asm.processor.lanes)
        with code.when(code.asm.binary("icmp sgt", self.length, 0)):
            self.hoist(self._point(_MOVING), _MOVING)
            with self._parts() as (first, stop):
                self.vectors(stop, lambda ramp, whole: self.step(self._point(ramp), bulk if whole else rest), first)
        for store, fold in self.folds.items():
            self._finish(store.window, fold, bulk[store].get(), rest[store].get())

    @contextlib.contextmanager
    def _parts(self) -> Iterator[tuple[Reg, Reg]]:
        """A streamed row is cut where it reaches a cache line, unless that would change a reduction's bits."""
        code, asm, store = self.code, self.code.asm, self.stores[0]
        if self.folds or not isinstance(store, ir.Store) or store.window.buffer not in code.streamed:
            yield ZERO, self.length
            return
        head = code.place(store.window, self._point(Ramp(ZERO, 1, 2))).lanes_to_boundary()
        head = asm.select(asm.binary("icmp sgt", self.length, WORTH_ALIGNING), head, 0)
        with code.loop(asm.convert("zext", asm.binary("icmp eq", head, 0), torch.int64), constant(2)) as part:
            is_head = asm.binary("icmp eq", part, 0)
            yield asm.select(is_head, 0, head), asm.select(is_head, head, self.length)

    def _point(self, position: Position) -> Point:
        return (*self.outer[: self.axis], position, *self.outer[self.axis + 1 :])

    def _finish(self, window: ir.Window, fold: ir.Reduce, bulk: Reg, rest: Reg) -> None:
        total = fold_lanes(self.code.asm, fold.op, bulk, rest)
        point = _result_point(fold, self.outer)
        if _folds_whole_rows(fold, self.axis):
            self.code.place(window, point).store(total, None)
        else:
            _fold_into(self.code, window, fold, total, point)

"""A lowered kernel as the source of a Triton function.

A program runs one task, or several in turn. Each sweep loops over blocks of its tile, so a tile may have any size,
and the tiles that are kept lie in the program's own part of global memory.
"""

import contextlib
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from foothill.kernel import ir
from foothill.kernel.lowering.layouts import window_of
from foothill.kernel.lowering.merge import is_scalar_read, stores_of, swept_shape
from foothill.kernel.pointwise import identity
from foothill.kernel.triton.arithmetic import compute, fold
from foothill.kernel.triton.blocks import Shapes, Side
from foothill.kernel.triton.source import Source, Term, stored_type, type_name

HEADER = """import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def product(a, b):
    return a * b


@triton.jit
"""


class Position(NamedTuple):
    """The indices of a block along one axis, and which of them lie inside the tile."""

    at: Term
    inside: Term | None


Point = tuple[Position, ...]


def emit_source(function: ir.Function, shapes: Shapes, takes_turns: bool) -> str:
    """The kernel takes the function's parameters, then each local and its size for one program, then the tasks.

    Unless it `takes_turns`, it must be launched with a program for each task.
    """
    emitter = _Emitter(function, shapes, takes_turns)
    return HEADER + "\n".join([f"def kernel({', '.join(emitter.parameters)}):", *emitter.source.lines, ""])


class _Emitter:
    def __init__(self, function: ir.Function, shapes: Shapes, takes_turns: bool) -> None:
        self.source, self.shapes = Source(), shapes
        self.parameters: list[str] = []
        self.pointers: dict[ir.Buffer, str] = {}
        self.known: ChainMap[tuple[ir.Value, Point], Term] = ChainMap()
        self.shared = _touched_again(function)
        self.zero = self.source.constant(0)
        program = self.source.let("tl.program_id(0).to(tl.int64)", torch.int64)
        for node in function.parameters:
            if isinstance(node, ir.Buffer):
                self.pointers[node] = self._parameter()
            else:
                self.known[node, ()] = compute(self.source, "bitcast", node.dtype, self._integer_parameter())
        for buffer in ir.locals_of(function):
            start = f"{self._parameter()} + {program} * {self._integer_parameter()}"
            self.pointers[buffer] = self.source.let(start, buffer.dtype).name
        programs = self.source.let("tl.num_programs(0).to(tl.int64)", torch.int64)
        tasks, total = ir.task_loop(function), self._integer_parameter()
        with self.loop(program, total, programs) if takes_turns else contextlib.nullcontext(program) as task:
            for index in reversed(tasks.indices[1:]) if tasks else ():
                count = self.dim(index.count)
                self.known[index, ()] = self.source.let(f"{task} % {count}", torch.int64)
                task = self.source.let(f"{task} // {count}", torch.int64)
            if tasks and tasks.indices:
                self.known[tasks.indices[0], ()] = task
            self.block((tasks or function).body)

    def _parameter(self) -> str:
        self.parameters.append(f"p{len(self.parameters)}")
        return self.parameters[-1]

    def _integer_parameter(self) -> Term:
        return self.source.let(f"{self.zero} + {self._parameter()}", torch.int64)  # Triton makes a constant of 1

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    @contextlib.contextmanager
    def loop(self, start: Term, stop: Term, step: Term | int) -> Iterator[Term]:
        with self.source.loop(start, stop, step) as counter, self.scope():
            yield counter

    @contextlib.contextmanager
    def once_below(self, stop: Term) -> Iterator[Term]:
        with self.source.block(f"if {self.zero} < {stop}:"), self.scope():
            yield self.zero

    def block(self, block: list[ir.Node]) -> None:
        for node in block:
            match node:
                case ir.Loop():
                    with contextlib.ExitStack() as nest:
                        for index in node.indices:
                            counter = nest.enter_context(self.loop(self.zero, self.dim(index.count), 1))
                            self.known[index, ()] = counter
                        self.block(node.body)
                case ir.When():
                    with self.source.block(f"if {self.value(node.condition, ())}:"), self.scope():
                        self.block(node.body)
                case ir.Sweep():
                    for stores in _by_folded_axes(stores_of(node)):
                        self.sweep(stores)
                    self.block(list(filter(is_scalar_read, node.body)))
                case ir.Store(value=ir.Dot() as dot):
                    self.dot(node, dot)
                case ir.Store():
                    self.sweep([node])
                case ir.Value() if is_scalar_read(node):
                    self.value(node, ())

    @contextlib.contextmanager
    def along(self, size: ir.Dim, side: Side) -> Iterator[tuple[Term, Term]]:
        """Loop over the blocks of one axis. Yields their indices, and which of those are below `size`."""
        stop = self.dim(size)
        with self.once_below(stop) if side.covers else self.loop(self.zero, stop, side.length) as start:
            indices = self.source.let(f"{start} + tl.arange(0, {side.length})", torch.int64)
            yield indices, self.source.let(f"{indices} < {stop}", torch.bool)

    def on_axis(self, terms: tuple[Term, Term], axis: int, rank: int) -> Position:
        subscript = ", ".join(":" if other == axis else "None" for other in range(rank))
        return Position(*(self.source.let(f"{term}[{subscript}]", term.dtype) for term in terms))

    def sweep(self, stores: Sequence[ir.Store | ir.Scatter]) -> None:
        source, shape, sides = self.source, swept_shape(stores[0]), self.shapes[stores[0]]
        folds = {store: store.value for store in stores if isinstance(store.value, ir.Reduce)}
        folded = next((reduction.axes for reduction in folds.values()), ())
        positions: dict[int, Position] = {}

        def enter(axes: Sequence[int], nest: contextlib.ExitStack) -> Point:
            for axis in axes:
                positions[axis] = self.on_axis(
                    nest.enter_context(self.along(shape[axis], sides[axis])), axis, len(shape)
                )
            return tuple(positions[axis] for axis in sorted(positions))

        with contextlib.ExitStack() as outer, self.scope() if not shape else contextlib.nullcontext():
            kept = enter([axis for axis in range(len(shape)) if axis not in folded], outer)
            starts = {store: source.constant(identity(f.op, f.dtype), f.dtype) for store, f in folds.items()}
            lengths = [side.length for side in sides]
            totals = {s: source.let(f"tl.broadcast_to({x}, {lengths})", x.dtype) for s, x in starts.items()}
            with contextlib.ExitStack() as inner:
                point = enter(folded, inner)
                for store in stores:
                    if store in folds:
                        self.accumulate(totals[store], folds[store], point)
                    elif isinstance(store, ir.Scatter):
                        indices = [self.value(index, point) for index in store.indices]
                        self.store(store.window, indices, self.value(store.value, point), self.mask(point, store.mask))
                    else:
                        indices = [position.at for position in point]
                        self.store(store.window, indices, self.value(store.value, point), self.mask(point))
            for store, total in totals.items():
                for axis in folded:
                    total = fold(source, folds[store].op, total, axis)
                self.store(store.window, [position.at for position in kept], total, self.mask(kept))

    def accumulate(self, total: Term, reduction: ir.Reduce, point: Point) -> None:
        after = compute(self.source, reduction.op, total.dtype, total, self.value(reduction.operand, point))
        self.source.emit(f"{total} = tl.where({self.mask(point)}, {after}, {total})")

    def dot(self, store: ir.Store, dot: ir.Dot) -> None:
        source, (height, width, depth) = self.source, self.shapes[store]
        # Half types fit the 10 bits that tensor cores keep of a float32.
        precision = "ieee" if torch.float32 in (dot.left.dtype, dot.right.dtype) else "tf32"
        with self.along(dot.shape[0], height) as rows, self.along(dot.shape[1], width) as columns:
            row, column = self.on_axis(rows, 0, 2), self.on_axis(columns, 1, 2)
            start = source.constant(0, dot.dtype) if dot.start is None else self.value(dot.start, (row, column))
            total = source.let(f"tl.broadcast_to({start}, [{height.length}, {width.length}])", dot.dtype)
            with self.along(dot.left.shape[1], depth) as steps:
                left = self.dot_operand(dot.left, (row, self.on_axis(steps, 1, 2)))
                right = self.dot_operand(dot.right, (self.on_axis(steps, 0, 2), column))
                options = f'input_precision="{precision}", out_dtype={type_name(dot.dtype)}'
                source.emit(f"{total} = tl.dot({left}, {right}, {total}, {options})")
            self.store(store.window, [row.at, column.at], total, self.mask((row, column)))

    def dot_operand(self, tile: ir.Value, point: Point) -> Term:
        indices = [position.at for position in point]
        if len(tile.shape) == 3:  # panels
            panel, within = (self.source.let(f"{indices[1]} {op} {tile.shape[2]}", torch.int64) for op in ("//", "%"))
            indices = [panel, indices[0], within]
        loaded = self.load(window_of(tile), indices, self.mask(point))
        return self.source.cast(loaded, torch.float32) if tile.dtype.is_floating_point else loaded

    def dim(self, dim: ir.Dim) -> Term:
        return self.source.constant(dim) if isinstance(dim, int) else self.value(dim, ())

    def value(self, value: ir.Value, point: Point) -> Term:
        key = (value, point if value.shape else ())
        if key not in self.known:
            self.known[key] = self._compute(*key)
        return self.known[key]

    def _compute(self, value: ir.Value, point: Point) -> Term:
        match value:
            case ir.Constant():
                return self.source.constant(value.value, value.dtype)
            case ir.Iota():
                return self.source.cast(point[0].at, value.dtype)
            case ir.Rearrange():
                first = Position(self.zero, None)
                return self.value(value.operand, tuple(first if axis is None else point[axis] for axis in value.axes))
            case ir.Load():
                moving = tuple(p for p, stride in zip(point, value.window.strides, strict=True) if stride != 0)
                return self.load(value.window, [position.at for position in point], self.mask(moving))
            case ir.Gather():
                indices = [self.value(index, point) for index in value.indices]
                return self.load(value.window, indices, self.mask(point, value.mask))
            case ir.Pack():
                panel, row, within = point
                column = self.source.let(f"{panel.at} * {value.shape[2]} + {within.at}", torch.int64)
                inside = self.source.let(
                    f"{self.mask(point)} & ({column} < {self.dim(value.operand.shape[1])})", torch.bool
                )
                return self.value(value.operand, (row, Position(column, inside)))
            case ir.Pointwise():
                return compute(self.source, value.op, value.dtype, *(self.value(x, point) for x in value.operands))
        raise ir.KernelError(f"the Triton target cannot compute a {type(value).__name__}", value.source)

    def mask(self, point: Point, condition: ir.Value | None = None) -> Term | None:
        tests = [position.inside for position in point if position.inside]
        tests += [] if condition is None else [self.value(condition, point)]
        return self.source.let(" & ".join(map(str, tests)), torch.bool) if tests else None

    def address(self, window: ir.Window, indices: Sequence[Term], *others: Term | None) -> str:
        """Broadcast to the shape of `others`, as Triton's loads and stores demand."""
        terms = [self.pointers[window.buffer], str(self.dim(window.offset))]
        for index, stride in zip(indices, window.strides, strict=True):
            if stride != 0:
                terms.append(f"{index}.to(tl.int64)" + ("" if stride == 1 else f" * {self.dim(stride)}"))
        terms += [f"tl.full({other}.shape, 0, tl.int64)" for other in others if other]
        return " + ".join(terms)

    def load(self, window: ir.Window, indices: Sequence[Term], mask: Term | None) -> Term:
        dtype = window.buffer.dtype
        masking = f", mask={mask}, other=0" if mask else ""
        loaded = self.source.let(f"tl.load({self.address(window, indices, mask)}{masking})", stored_type(dtype))
        return self.source.cast(loaded, dtype) if dtype == torch.bool else loaded._replace(dtype=dtype)

    def store(self, window: ir.Window, indices: Sequence[Term], value: Term, mask: Term | None) -> None:
        stored = self.source.cast(value, torch.uint8) if value.dtype == torch.bool else value
        line = f"tl.store({self.address(window, indices, mask, value)}, {stored}, mask={mask})"
        for step in ("tl.debug_barrier()", line, "tl.debug_barrier()") if window.buffer in self.shared else (line,):
            self.source.emit(step)


def _touched_again(function: ir.Function) -> set[ir.Buffer]:
    """Where one thread of a program may read or overwrite what another wrote, so that stores need barriers."""
    nodes = list(ir.walk((ir.task_loop(function) or function).body))
    stores = Counter(node.window.buffer for node in nodes if isinstance(node, ir.Write))
    read = {node.window.buffer for node in ir.walk(function.body) if isinstance(node, ir.Read)}
    looped = {buffer for node in nodes if isinstance(node, ir.Loop) for buffer in ir.written_buffers(node.body)}
    return {buffer for buffer, count in stores.items() if count > 1 or buffer in read or buffer in looped}


def _by_folded_axes(stores: Sequence[ir.Store | ir.Scatter]) -> Iterator[list[ir.Store | ir.Scatter]]:
    """Runs of stores whose reductions agree on their axes, so that one order of loops serves them."""
    run: list[ir.Store | ir.Scatter] = []
    for store in stores:
        if len({each.value.axes for each in (*run, store) if isinstance(each.value, ir.Reduce)}) > 1:
            yield run
            run = []
        run.append(store)
    yield run

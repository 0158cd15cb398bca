"""From a group of nests to a kernel on the tape.

The kernel is specialised on the formulas, the types and the strides that are 0, 1 or 2. All else is an argument.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from foothill.graph.formula import Formula
from foothill.graph.group import SMALL_TASK, Group
from foothill.graph.nest import POSITIONS, Access, Nest
from foothill.graph.strides import footprint, order_of
from foothill.kernel import language as tl
from foothill.kernel.pointwise import compute_type
from foothill.kernel.target import current_target
from foothill.ops.copy import copy
from foothill.runtime.tape import Slot, TapeBuilder, View

TASK_ELEMENTS = 2048
SHORTEST_RUN = 64  # elements in a row that a tile takes from an axis that is dense but not its innermost
GPU_RUN = 16  # the same on a GPU, which reads its memory 32 bytes at a time


class Word(NamedTuple):
    """Stands for an argument of the kernel."""

    position: int


Number = int | Word


class Place(NamedTuple):
    buffer: int | None  # the private ones come after those that the kernel is given; None is `POSITIONS`
    offset: Number
    task_strides: tuple[Number, ...]
    strides: tuple[Number, ...]


class TileAxis(NamedTuple):
    size: Number
    task_axis: int | None  # the size is multiplied by the length of this axis's block
    is_folded: bool


class Loop(NamedTuple):
    axes: tuple[TileAxis, ...]
    formula: Formula
    leaves: tuple[Place | Word, ...]
    store: Place
    fold: str | None


class Shape(NamedTuple):
    """All that a fused kernel is specialised on."""

    tasks: tuple[tuple[Number, Word | None], ...]  # the size of each axis, and of its blocks
    private: tuple[tuple[torch.dtype, Word], ...]
    loops: tuple[Loop, ...]


@tl.kernel
def fused(buffers: tuple[tl.Ref, ...], words: tuple[tl.Tile, ...], *, shape: Shape) -> None:
    def value(number: Number) -> Any:
        return words[number.position] if isinstance(number, Word) else number

    axes = [value(size) if block is None else tl.Blocks(value(size), value(block)) for size, block in shape.tasks]
    for task in tl.parallel(*(axes or [1])):
        steps = (task if isinstance(task, tuple) else (task,))[: len(axes)]
        memory = [*buffers, *(tl.local(dtype, [value(size)]) for dtype, size in shape.private)]
        for loop in shape.loops:
            _emit(loop, memory, steps, value)


def _emit(loop: Loop, memory: list[tl.Ref], steps: tuple[Any, ...], value: Any) -> None:
    sizes = [value(size) * (1 if axis is None else steps[axis].length) for size, axis, _ in loop.axes]
    starts = [step.start if isinstance(step, tl.Span) else step for step in steps]

    def origin(place: Place) -> Any:
        return sum(
            (start * value(step) for start, step in zip(starts, place.task_strides, strict=True)), value(place.offset)
        )

    def window(place: Place) -> tl.Ref:
        assert place.buffer is not None
        extents = [1 if step == 0 else size for size, step in zip(sizes, place.strides, strict=True)]
        return memory[place.buffer].as_strided(extents, list(map(value, place.strides)), origin(place))

    def leaf(place: Place | Word) -> tl.Tile:
        if isinstance(place, Word):
            return value(place)
        if place.buffer is not None:
            return window(place).load()
        position = tl.full([1] * len(sizes), origin(place), torch.int64)
        for axis, (size, step) in enumerate(zip(sizes, place.strides, strict=True)):
            if step != 0:
                along = tl.arange(size).expand([1] * (len(sizes) - 1) + [size])
                order = list(range(len(sizes) - 1))
                position = position + along.permute(*order[:axis], len(order), *order[axis:]) * value(step)
        return position

    result = loop.formula(*map(leaf, loop.leaves))
    if loop.fold:
        folded = [position for position, axis in enumerate(loop.axes) if axis.is_folded]
        result = getattr(result.expand(sizes), loop.fold)(folded, keepdim=True)
    window(loop.store).store(result)


def launch(tape: TapeBuilder, group: Group) -> None:
    only = group.nests[0]
    if len(group.nests) == 1 and only.is_copy() and only.loads[0].slot is not only.store.slot:
        copy(tape, only.view(only.loads[0]), only.view(only.store))
        return
    _coalesce_tasks(group)
    blocks = _choose_blocks(group)
    launcher = _Launcher(group, blocks)
    shape = launcher.describe()
    fused.launch(tape, launcher.buffers, launcher.words, shape=shape)


def _coalesce_tasks(group: Group) -> None:
    for axis in reversed(range(group.rank - 1)):
        if all(nest.continues(axis, axis + 1) for nest in group.nests):
            group.rank -= 1
            for nest in group.nests:
                nest.merge(axis)


def _choose_blocks(group: Group) -> list[int | None]:
    """How many steps of each task axis a task takes, or None for one. Short axes at the end stop being task axes."""

    def inner_size() -> int:
        return max(nest.inner_size(group.rank) for nest in group.nests)

    while group.rank > 1 and inner_size() * group.sizes[-1] <= TASK_ELEMENTS:
        group.rank -= 1
    for nest in group.nests:
        nest.coalesce(group.rank)
    blocks: list[int | None] = [None] * group.rank
    is_for_gpu = current_target() == "triton"  # which needs hundreds of tasks
    for nest in group.nests:
        # Filling the vectors of a row's few statistics is not worth tasks so large that threads go without.
        is_minor = nest.inner_size(group.rank) * SHORTEST_RUN <= inner_size()
        if is_for_gpu:
            longest: float = 1 if is_minor else GPU_RUN
        else:
            longest = max(1, SMALL_TASK // inner_size()) if is_minor else math.inf
        for access in nest.accesses:
            if access.slot is not POSITIONS and footprint(nest.sizes, access.strides) == nest.inner_size(0):
                _lengthen_runs(blocks, nest, access, longest)
    if blocks:
        elements = inner_size() * math.prod(block or 1 for block in blocks[:-1])
        blocks[-1] = max(blocks[-1] or 1, TASK_ELEMENTS // elements)
    return blocks


def _lengthen_runs(blocks: list[int | None], nest: Nest, access: Access, longest: float) -> None:
    """Make a task touch whole cache lines, and fill whole vectors, where a task axis is among the densest."""
    run = 1
    for axis in reversed(order_of(access.strides)):
        if abs(access.strides[axis]) != run or run >= SHORTEST_RUN:
            return
        if axis < len(blocks):
            whole_vectors = 16 // math.gcd(run, 16)
            wanted = tl.ceil_div(SHORTEST_RUN, run * whole_vectors) * whole_vectors
            blocks[axis] = max(blocks[axis] or 1, int(min(wanted, longest)))
        run *= nest.sizes[axis]


class _Launcher:
    def __init__(self, group: Group, blocks: list[int | None]) -> None:
        self.buffers: list[View] = []
        self.words: list[int | float] = []
        self._group, self._blocks = group, blocks
        self._positions: dict[Hashable, Word] = {}
        self._numbers: dict[tuple[Slot, torch.dtype], int] = {}
        self._digits: dict[Slot, list[tuple[int, int, int]]] = {}  # of a private slot: stride, size and block

    def describe(self) -> Shape:
        self._declare_buffers()
        private = self._declare_private()
        tasks = tuple(
            (self._word(size), None if block is None else self._word(min(block, size)))
            for size, block in zip(self._group.sizes, self._blocks, strict=True)
        )
        return Shape(tasks, private, tuple(map(self._loop, self._group.nests)))

    def _word(self, number: int | float, key: Hashable = None) -> Word:
        """Words with one key are one argument, which lets the target see that two loops or windows agree."""
        if key is None or key not in self._positions:
            self._positions[key] = Word(len(self.words))
            self.words.append(number)
        return self._positions[key]

    def _declare_buffers(self) -> None:
        """One for each slot, which spans all that is touched of it."""
        spans: dict[tuple[Slot, torch.dtype], tuple[int, int]] = {}
        for nest in self._group.nests:
            for access in nest.accesses:
                if access.slot is not POSITIONS and access.slot not in self._group.private:
                    reaches = [(size - 1) * step for size, step in zip(nest.sizes, access.strides, strict=True)]
                    low = access.offset + sum(reach for reach in reaches if reach < 0)
                    high = access.offset + sum(reach for reach in reaches if reach > 0)
                    known = spans.get((access.slot, access.dtype), (low, high))
                    spans[access.slot, access.dtype] = min(low, known[0]), max(high, known[1])
        for (slot, dtype), (low, high) in spans.items():
            self._numbers[slot, dtype] = len(self.buffers)
            self.buffers.append(View(slot, dtype, (high + 1 - low,), (1,), low))

    def _declare_private(self) -> tuple[tuple[torch.dtype, Word], ...]:
        """A task holds only its own part of a private slot, and does not round it."""
        private: list[tuple[torch.dtype, Word]] = []
        for nest in self._group.nests:
            store = nest.store
            if store.slot in self._group.private and store.slot not in self._digits:
                self._numbers[store.slot, store.dtype] = len(self.buffers) + len(private)
                digits = zip(store.strides, self._group.sizes, self._blocks, strict=False)
                self._digits[store.slot] = sorted(((s, n, min(b or 1, n)) for s, n, b in digits), reverse=True)
                size = self._in_task(store.slot, store.node.numel)
                private.append((store.dtype if store.node.is_exact else compute_type(store.dtype), self._word(size)))
        return tuple(private)

    def _in_task(self, slot: Slot, address: int) -> int:
        for stride, size, block in self._digits[slot]:
            high, low = divmod(address, stride * size)
            address = high * stride * block + low
        return address

    def _loop(self, nest: Nest) -> Loop:
        rank, leading = self._group.rank, nest.leading().strides
        axes = [axis for axis in range(len(nest.sizes)) if axis >= rank or self._blocks[axis] is not None]
        axes.sort(key=lambda axis: -abs(leading[axis]) if leading[axis] else -math.inf)
        strides = {access: self._strides(access) for access in nest.accesses}
        tile: list[tuple[int, int | None, int]] = []  # size, task axis, and the axis that gives the stride
        for axis in axes:
            size = nest.sizes[axis]
            if axis >= rank and tile and all(row[tile[-1][2]] == row[axis] * size for row in strides.values()):
                tile[-1] = tile[-1][0] * size, tile[-1][1], axis
            else:
                tile.append((size, None, axis) if axis >= rank else (1, axis, axis))
        extents = tuple(size for size, _, _ in tile)
        tile_axes = tuple(
            TileAxis(1 if size == 1 else self._word(size, (extents, i)), task_axis, not nest.store.strides[axis])
            for i, (size, task_axis, axis) in enumerate(tile)
        )

        def place(access: Access) -> Place:
            return self._place(access, [strides[access][axis] for _, _, axis in tile])

        leaves = tuple(place(leaf) if isinstance(leaf, Access) else self._word(leaf) for leaf in nest.leaves)
        return Loop(tile_axes, nest.formula, leaves, place(nest.store), nest.fold)

    def _strides(self, access: Access) -> list[int]:
        if access.slot in self._digits:
            return [self._in_task(access.slot, stride) for stride in access.strides]
        return access.strides

    def _place(self, access: Access, strides: list[int]) -> Place:
        slot, offset, task_strides = access.slot, access.offset, access.strides[: self._group.rank]
        buffer = None if slot is POSITIONS else self._numbers[slot, access.dtype]
        if slot in self._digits:
            offset, task_strides = self._in_task(slot, offset), [0] * len(task_strides)
        elif buffer is not None:
            offset -= self.buffers[buffer].offset

        def number(amount: int, known: tuple[int, ...], *role: Hashable) -> Number:
            return amount if amount in known else self._word(amount, (buffer, amount, *role))

        last = len(strides) - 1
        return Place(
            buffer,
            number(offset, (0,), "offset"),
            tuple(number(step, (0,), "task", i) for i, step in enumerate(task_strides)),
            tuple(number(step, (0, 1, 2, -1) if i == last else (0, 1), "tile", i) for i, step in enumerate(strides)),
        )

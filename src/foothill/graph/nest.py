"""A loop nest: one stored node, with everything inlined that leads up to it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from foothill.graph.formula import Formula, Operation
from foothill.graph.nodes import Iota, Map, Node, Strided, identity
from foothill.graph.strides import Ints, Split, Unaligned, footprint, order_of, same, translate
from foothill.runtime.tape import Slot, SlotKind, View

POSITIONS = Slot(SlotKind.CONSTANT)  # stands for memory whose element i is i, as `arange` reads it
_UNPLACED = Slot(SlotKind.FRESH)


@dataclass(eq=False, slots=True)
class Access:
    """The element that each step of the loops touches."""

    slot: Slot
    dtype: torch.dtype
    strides: list[int]
    offset: int
    node: Node


Leaf = Access | int | float


class NeedsMemory(Exception):
    """A view cuts across the node's axes, so the node must lie in memory as eager would have it."""

    def __init__(self, node: Node) -> None:
        self.node = node


@dataclass(eq=False, slots=True)
class Nest:
    """`store = formula(*leaves)` at each point of `sizes`, or its `fold` along axes where the store stands still."""

    sizes: list[int]
    formula: Formula
    leaves: list[Leaf]
    store: Access
    fold: str | None = None
    epoch: int = 0
    loads: list[Access] = field(init=False)
    accesses: list[Access] = field(init=False)

    def __post_init__(self) -> None:
        leaves = [leaf for leaf in self.leaves if isinstance(leaf, Access)]
        self.loads = [leaf for leaf in leaves if leaf.slot is not POSITIONS]
        self.accesses = [self.store, *leaves]

    def split(self, axis: int, inner: int) -> None:
        self.sizes[axis : axis + 1] = self.sizes[axis] // inner, inner
        for access in self.accesses:
            access.strides.insert(axis, access.strides[axis] * inner)

    def permute(self, order: Sequence[int]) -> None:
        self.sizes = [self.sizes[axis] for axis in order]
        for access in self.accesses:
            access.strides = [access.strides[axis] for axis in order]

    def continues(self, outer: int, inner: int) -> bool:
        """Whether the two axes could be one."""
        size = self.sizes[inner]
        return all(access.strides[outer] == access.strides[inner] * size for access in self.accesses)

    def merge(self, outer: int) -> None:
        self.sizes[outer] *= self.sizes.pop(outer + 1)
        for access in self.accesses:
            del access.strides[outer]

    def coalesce(self, first: int = 0) -> None:
        for axis in reversed(range(first, len(self.sizes) - 1)):
            if self.continues(axis, axis + 1):
                self.merge(axis)

    def largest_load(self) -> Access | None:
        """Among equals, the one that was computed last."""
        return max(self.loads, key=lambda load: (footprint(self.sizes, load.strides), load.node.position), default=None)

    def leading(self) -> Access:
        """The access whose layout the loops should follow."""
        return (self.fold and self.largest_load()) or self.store

    def sort_axes(self) -> None:
        """Outermost first, with the folded axes last."""
        folded = [axis for axis in order_of(self.leading().strides) if not self.store.strides[axis]]
        self.permute([axis for axis in order_of(self.store.strides) if self.store.strides[axis]] + folded)
        self.coalesce()

    def is_copy(self) -> bool:
        """Whether it moves one operand, with at most one cast."""
        if self.fold or len(self.leaves) != 1 or not self.loads or min(self.loads[0].strides, default=0) < 0:
            return False
        ends = (self.loads[0].dtype, self.store.dtype)
        return all(step.function is identity and step.dtype in ends for step in self.formula.operations)

    def inner_size(self, first: int) -> int:
        return math.prod(self.sizes[first:])

    def view(self, access: Access) -> View:
        return View(access.slot, access.dtype, tuple(self.sizes), tuple(access.strides), access.offset)


def inline(
    source: Strided, target: Strided, fold: str | None, root: Node | None, memory_of: Callable[..., Any]
) -> Nest:
    """The nest that computes `source`, through `root` and all nodes that are not kept.

    Its store counts in the strides of `target`'s node, and has no slot yet. `memory_of(tensor)` says where a kept
    node lies.
    """
    axes = [axis for axis, size in enumerate(source.shape) if size > 1]
    sizes, reads, writes = ([row[axis] for axis in axes] for row in (source.shape, source.strides, target.strides))
    while True:
        inliner = _Inliner(tuple(sizes), root, memory_of)
        try:
            result = inliner.value(source, tuple(reads), source.offset)
        except Split as split:
            axis, inner = split.axis, split.inner
            sizes[axis : axis + 1] = sizes[axis] // inner, inner
            for strides in (reads, writes):
                strides.insert(axis, strides[axis] * inner)
        else:
            store = Access(_UNPLACED, target.dtype, writes, target.offset, target.node)
            return Nest(sizes, Formula(tuple(inliner.operations), result), inliner.leaves, store, fold)


class _Inliner:
    def __init__(self, sizes: Ints, root: Node | None, memory_of: Callable[[Strided], View]) -> None:
        self.leaves: list[Leaf] = []
        self.operations: list[Operation] = []
        self._sizes, self._root, self._memory_of = sizes, root, memory_of
        self._known: dict[tuple[Any, ...], int] = {}

    def value(self, tensor: Strided, strides: Ints, offset: int) -> int:
        """The formula's name for the elements of `tensor`'s node that the loops reach by `strides` and `offset`."""
        node = tensor.node
        key = (node, tensor.dtype, strides, offset)
        if key not in self._known:
            if isinstance(node, Map) and (not node.is_kept or node is self._root):
                self._known[key] = self._operation(node, strides, offset)
            elif isinstance(node, Iota) and (not node.is_kept or node is self._root):
                self._known[key] = self._leaf(Access(POSITIONS, node.dtype, list(strides), offset, node))
            else:
                memory = self._memory_of(tensor)
                strides, offset = self._through(node, strides, offset, memory.strides)
                self._known[key] = self._leaf(
                    Access(memory.slot, tensor.dtype, list(strides), memory.offset + offset, node)
                )
        return self._known[key]

    def _through(self, node: Node, strides: Ints, offset: int, target: Ints) -> tuple[Ints, int]:
        if same(node.shape, node.strides, target):
            return strides, offset
        try:
            return translate(self._sizes, strides, offset, node.shape, node.strides, target)
        except Unaligned:
            raise NeedsMemory(node) from None

    def _operation(self, node: Map, strides: Ints, offset: int) -> int:
        positions = []
        for operand in node.operands:
            if isinstance(operand, Strided):
                steps, start = self._through(node, strides, offset, operand.strides)
                positions.append(self.value(operand, steps, start + operand.offset))
            else:
                positions.append(self._leaf(operand))
        self.operations.append(Operation(node.function, tuple(positions), node.compute, node.dtype, node.is_exact))
        return -len(self.operations)

    def _leaf(self, leaf: Leaf) -> int:
        self.leaves.append(leaf)
        return len(self.leaves) - 1

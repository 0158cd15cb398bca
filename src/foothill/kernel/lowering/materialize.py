"""Decides which tiles are kept in scratch memory. Every other tile is recomputed wherever it is used.

    w = exp(load(x))                 store(m0, exp(load(x)))
    s = reduce(w)          ->        store(m1, reduce(load(m0)))
    store(y, w / s)                  store(y, load(m0) / load(m1))

Afterwards a reduction or a dot is always the whole value of a store, a dot's operands are loads, and a load may be
put off until its uses, since nothing in between writes what it reads.
"""

import bisect
from collections import defaultdict
from typing import NamedTuple

from foothill.kernel import ir, tracing
from foothill.kernel.lowering.layouts import as_window, is_transposed, keeps_positions, lane_axis
from foothill.kernel.memory import local
from foothill.kernel.pointwise import OPERATIONS
from foothill.kernel.rewrite import Rewriter
from foothill.kernel.tiles import from_dim

WORTH_SHARING = 12  # the cost above which two passes share a tile through memory
WORTH_REPEATING = 3  # the same, for a tile that is broadcast or used inside a loop
DEEPEST_INLINING = 60  # keeps the emitter's recursion shallow


class _Use(NamedTuple):
    root: ir.Node  # the pass that computes the tile
    aligned: bool  # each element is used at its own position alone
    broadcast: bool


def materialize(function: ir.Function) -> ir.Function:
    with tracing.record():
        return _Keeper(_Analysis(function).kept).function(function)


def own_cost(value: ir.Value) -> int:
    """About how many vector instructions a tile adds to those of its operands."""
    if isinstance(value, ir.Pointwise):
        return OPERATIONS[value.op].cost
    if isinstance(value, ir.Load):
        axis = lane_axis(value.shape)
        return 1 if axis is None or value.window.strides[axis] in (0, 1, 2) else 24
    return 6 if isinstance(value, ir.Gather) else 0


def _broadcasts(node: ir.Node) -> bool:
    return isinstance(node, ir.Rearrange) and any(n != 1 and i not in node.axes for i, n in enumerate(node.shape))


def _turns_lanes(node: ir.Node) -> bool:
    """Whether a rearrangement makes the lanes run along another axis of its operand."""
    if not isinstance(node, ir.Rearrange) or (axis := lane_axis(node.shape)) is None:
        return False
    return axis in node.axes and node.axes.index(axis) != lane_axis(node.operand.shape)


class _Analysis:
    def __init__(self, function: ir.Function) -> None:
        self.order = list(ir.walk(function.body))
        self.position = {node: position for position, node in enumerate(self.order)}
        self.loops: dict[ir.Node, tuple[ir.Loop, ...]] = {}
        self._note_loops(function.body, ())
        self.writes: dict[ir.Buffer, list[int]] = defaultdict(list)
        self.users: dict[ir.Value, list[ir.Node]] = defaultdict(list)
        for position, node in enumerate(self.order):
            if isinstance(node, ir.Write):
                self.writes[node.window.buffer].append(position)
            for operand in ir.operands(node):
                self.users[operand].append(node)
        self.kept: set[ir.Value] = set()
        self.cost: dict[ir.Value, int] = {}
        self._keep_what_must_be_kept()
        self._keep_what_is_unsafe_or_slow_to_recompute()

    def _note_loops(self, block: list[ir.Node], loops: tuple[ir.Loop, ...]) -> None:
        for node in block:
            self.loops[node] = loops
            if isinstance(node, ir.Compound):
                self._note_loops(node.body, (*loops, node) if isinstance(node, ir.Loop) else loops)

    def _keep_what_must_be_kept(self) -> None:
        depth: dict[ir.Value, int] = {}
        for node in self.order:
            if not isinstance(node, ir.Value):
                continue
            inlined = [operand for operand in ir.operands(node) if operand.shape and operand not in self.kept]
            depth[node] = 1 + max((depth[operand] for operand in inlined), default=0)
            self.cost[node] = 1 if _broadcasts(node) else own_cost(node) + sum(self.cost[item] for item in inlined)
            if self._must_keep(node) or (node.shape and depth[node] > DEEPEST_INLINING):
                self.kept.add(node)

    def _must_keep(self, value: ir.Value) -> bool:
        users = self.users[value]
        if isinstance(value, ir.Dot):
            return not self._is_stored_at_once(value)
        if isinstance(value, ir.Reduce | ir.Pack):
            return isinstance(value, ir.Reduce)
        if (window := as_window(value)) is not None:
            return is_transposed(window) and not all(map(self._takes_any_window, users))
        if _turns_lanes(value):  # its operand is kept, by the rule below, which makes this a transposing copy
            return not all(map(self._takes_any_window, users))
        return bool(value.shape) and any(
            isinstance(user, ir.Dot | ir.Pack)
            or _turns_lanes(user)
            or (isinstance(user, ir.Store) and is_transposed(user.window))
            for user in users
        )

    def _takes_any_window(self, user: ir.Node) -> bool:
        return isinstance(user, ir.Store | ir.Dot | ir.Pack | ir.Rearrange)

    def _is_stored_at_once(self, dot: ir.Dot) -> bool:
        between = self.order[self.position[dot] + 1 : self.position[dot] + 3]
        store = next((node for node in between if isinstance(node, ir.Store)), None)
        if store is None or store.window.strides[-1:] != (1,) or self.loops[store] != self.loops[dot]:
            return False
        return self.users[dot] == [store]

    def _keep_what_is_unsafe_or_slow_to_recompute(self) -> None:
        uses: dict[ir.Node, set[_Use]] = defaultdict(set)
        for node in reversed(self.order):
            is_tile = isinstance(node, ir.Value) and bool(node.shape)
            if isinstance(node, ir.Value) and is_tile and self._should_keep(node, uses[node]):
                self.kept.add(node)
            inherited = uses.pop(node, set()) if is_tile and node not in self.kept else {_Use(node, True, False)}
            for operand in ir.operands(node):
                aligned, broadcast = _is_aligned(node, operand), _broadcasts(node)
                uses[operand] |= {_Use(root, aligned and was, broadcast or wide) for root, was, wide in inherited}

    def _should_keep(self, value: ir.Value, uses: set[_Use]) -> bool:
        if isinstance(value, ir.Read) and any(self._is_overwritten(value, use) for use in uses):
            return True
        if as_window(value) is not None and any(isinstance(user, ir.Dot | ir.Pack) for user in self.users[value]):
            return False
        if any(use.broadcast or self.loops[use.root] != self.loops[value] for use in uses):
            return self.cost[value] > WORTH_REPEATING and not _broadcasts(value)
        return len({use.root for use in uses}) > 1 and self.cost[value] > WORTH_SHARING

    def _is_overwritten(self, read: ir.Load | ir.Gather, use: _Use) -> bool:
        """Whether the memory may have changed by the time that the root reads it."""
        root = use.root
        entered = self.loops[root][len(self.loops[read]) :]
        if entered:
            last = self.position[entered[0]] + sum(1 for _ in ir.walk(entered[0].body))
        else:
            in_place = isinstance(read, ir.Load) and isinstance(root, ir.Store) and root.window.same_as(read.window)
            last = self.position[root] - (in_place and use.aligned)
        writes = self.writes[read.window.buffer]
        return bisect.bisect(writes, self.position[read]) < bisect.bisect(writes, last)


def _is_aligned(node: ir.Node, operand: ir.Value) -> bool:
    if isinstance(node, ir.Dot):
        return operand is not node.left and operand is not node.right
    return keeps_positions(node) if isinstance(node, ir.Rearrange) else not isinstance(node, ir.Pack)


class _Keeper(Rewriter):
    def __init__(self, kept: set[ir.Value]) -> None:
        super().__init__()
        self._kept = kept

    def visit(self, node: ir.Node) -> list[ir.Node]:
        if not isinstance(node, ir.Value) or node not in self._kept:
            return super().visit(node)
        value = self.copy(node)
        home = local(value.dtype, [from_dim(size) for size in value.shape]).window()
        self.replaced[node] = load = ir.Load(value.dtype, value.shape, home, source=value.source)
        return [value, ir.Store(home, value, source=value.source), load]

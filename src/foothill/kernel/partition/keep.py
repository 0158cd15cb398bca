"""Gives memory to the tiles that cannot, or should not, be computed again by the statement that uses them.

    s = reduce(load(x))                 store(m0, reduce(load(x)))
    store(y, load(x) / s)      ->       store(y, load(x) / load(m0))         where x is too large for one task

Afterwards a top-level or large statement may be given its own copy of every value that it needs, at its own place.
"""

from collections import defaultdict
from collections.abc import Iterator

from foothill.kernel import ir
from foothill.kernel.lowering.layouts import as_window
from foothill.kernel.partition.common import ProgramRewriter, new_home, placed_inputs, product_of, tidied
from foothill.kernel.partition.plan import LARGEST_TILE, Plan
from foothill.kernel.pointwise import OPERATIONS

WORTH_KEEPING = 24  # the cost above which two statements share a tile through memory
LARGE = 1 << 16  # elements; inside a loop, smaller tiles stay as their author cut them


def keep_shared_tiles(function: ir.Function) -> ir.Function:
    # Each tile that is kept makes a new statement, with needs of its own.
    while kept := set(_choose(function.body, at_top=True)):
        function = tidied(function, _Keeper(kept, set(function.body)).block(function.body))
    return function


def plan_of(node: ir.Node, at_top: bool) -> Plan | None:
    """The tiles of a store that is to be cut."""
    if not isinstance(node, ir.Store) or product_of(node):
        return None
    plan = Plan(node.value, node.window.shape, node.window)
    return plan if at_top or plan.whole_footprint > LARGE else None


def _choose(block: list[ir.Node], at_top: bool) -> Iterator[ir.Value]:
    statements = [node for node in block if not isinstance(node, ir.Value)]
    plans = {node: plan_of(node, at_top) for node in statements}
    moved = [node for node in statements if at_top or plans[node]]
    shared = _shared(block, set(moved))
    yield from shared
    for node in moved if not shared else ():
        yield from _blocking(block, node, plans[node])
    for node in statements:
        if isinstance(node, ir.Compound):
            yield from _choose(node.body, at_top=False)


def _shared(block: list[ir.Node], moved: set[ir.Node]) -> list[ir.Value]:
    """The costly values that several statements use, of which one is to get its own copy."""
    inputs = {node: placed_inputs(node) for node in block}
    costs: dict[ir.Node, int] = defaultdict(int)
    for node in block:
        own = OPERATIONS[node.op].cost if isinstance(node, ir.Pointwise) else 0
        folds = isinstance(node, ir.Reduce | ir.Dot)
        costs[node] = WORTH_KEEPING + 1 if folds else own + sum(costs[value] for value in inputs[node])
    users: dict[ir.Node, set[ir.Node]] = defaultdict(set)
    shared = []
    for node in reversed(block):
        if not isinstance(node, ir.Value):
            users[node] = {node}
        elif len(users[node]) > 1 and users[node] & moved and costs[node] > WORTH_KEEPING and not _only_moves(node):
            shared.append(node)
            users[node] = {node}
        for value in inputs[node]:
            users[value] |= users[node]
    return shared


def _only_moves(value: ir.Value) -> bool:
    return isinstance(value, ir.Rearrange | ir.Load)


def _blocking(block: list[ir.Node], statement: ir.Node, plan: Plan | None) -> list[ir.Value]:
    """The values that stop a statement from computing all that it needs, tile by tile."""
    needed = _needed(block, statement)
    own = product_of(statement)
    if dots := [value for value in needed if isinstance(value, ir.Dot) and value is not own]:
        return list(dots)
    if own and (computed := [operand for operand in ir.operands(own) if as_window(operand) is None]):
        return computed
    if stale := [value for value in needed if _is_overwritten(block, value, statement, plan)]:
        return stale
    reductions = [value for value in needed if isinstance(value, ir.Reduce)]
    if plan is None or not isinstance(statement, ir.Store):
        return list(reductions)
    inner: list[ir.Value] = [value for value in reductions if value is not statement.value]
    if plan.footprint <= LARGEST_TILE:
        return [value for value in inner if not value.shape]  # a scalar is not cut, so each tile would repeat it
    return inner or [use.value for use in plan.rereads()]


def _needed(block: list[ir.Node], statement: ir.Node) -> list[ir.Value]:
    reached = ir.reachable(list(ir.walk([statement])))
    return [node for node in block if isinstance(node, ir.Value) and node in reached]


def _is_overwritten(block: list[ir.Node], value: ir.Value, statement: ir.Node, plan: Plan | None) -> bool:
    if not isinstance(value, ir.Read):
        return False
    planned = plan is not None and any(use.value is value for use in plan.rereads())  # the plan allows for these
    last = block.index(statement) + (not planned)
    return value.window.buffer in ir.written_buffers(block[block.index(value) : last])


class _Keeper(ProgramRewriter):
    def __init__(self, kept: set[ir.Value], top: set[ir.Node]) -> None:
        super().__init__()
        self._kept, self._top = kept, top

    def visit(self, node: ir.Node) -> list[ir.Node]:
        if not isinstance(node, ir.Value) or node not in self._kept:
            return super().visit(node)
        value = self.copy(node)
        home = new_home(value.dtype, value.shape, at_top=node in self._top)
        self.replaced[node] = load = ir.Load(value.dtype, value.shape, home, source=value.source)
        return [value, ir.Store(home, value, source=value.source), load]

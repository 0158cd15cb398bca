"""Groups stores into sweeps. Neighbours over one shape share a sweep where that changes no result.

store(m0, exp(load(x)))                sweep:
store(m1, reduce(load(m0)))     ->       store(m0, exp(load(x)))
                                         store(m1, reduce(load(m0)))
"""

import dataclasses
from typing import NamedTuple

from foothill.kernel import ir
from foothill.kernel.lowering.layouts import keeps_positions, transposing_source

MOST_STORES = 12  # more streams than this run out of registers


class _Access(NamedTuple):
    window: ir.Window
    writes: bool
    aligned: bool  # each step of the sweep touches the element at its own position alone


def merge_sweeps(function: ir.Function) -> ir.Function:
    return dataclasses.replace(function, body=_merge(function.body))


def stores_of(sweep: ir.Sweep) -> list[ir.Store | ir.Scatter]:
    return [node for node in sweep.body if isinstance(node, ir.Write)]


def swept_shape(store: ir.Store | ir.Scatter) -> tuple[ir.Dim, ...]:
    if isinstance(store.value, ir.Reduce):
        return store.value.operand.shape
    return store.window.shape if isinstance(store, ir.Store) else store.value.shape


def inlined(root: ir.Node) -> dict[tuple[ir.Value, bool], None]:
    """The tiles that `root` computes, each with whether it is used at its own position."""
    found: dict[tuple[ir.Value, bool], None] = {}
    pending = [(operand, True) for operand in ir.operands(root)]
    while pending:
        value, aligned = entry = pending.pop()
        if (value.shape or isinstance(value, ir.Reduce)) and entry not in found:
            found[entry] = None
            aligned = aligned and (not isinstance(value, ir.Rearrange) or keeps_positions(value))
            pending.extend((operand, aligned) for operand in ir.operands(value))
    return found


def _accesses(node: ir.Node) -> list[_Access]:
    reads = [(value, aligned) for value, aligned in [*inlined(node), (node, False)] if isinstance(value, ir.Read)]
    found = [_Access(read.window, False, aligned and isinstance(read, ir.Load)) for read, aligned in reads]
    if isinstance(node, ir.Write):
        found.append(_Access(node.window, True, isinstance(node, ir.Store) and not isinstance(node.value, ir.Reduce)))
    return found


def _conflict(first: _Access, second: _Access) -> bool:
    if first.window.is_apart_from(second.window) or not (first.writes or second.writes):
        return False
    return not (first.aligned and second.aligned and first.window.same_as(second.window))


def is_scalar_read(node: ir.Node) -> bool:
    """A scalar that stands in a block. Inside a sweep, it is read once the sweep is done."""
    return isinstance(node, ir.Value) and not node.shape and not isinstance(node, ir.Reduce)


def _can_join(sweep: ir.Sweep, store: ir.Store | ir.Scatter) -> bool:
    stores = stores_of(sweep)
    if swept_shape(store) != sweep.shape or len(stores) >= MOST_STORES:
        return False
    scalars = [node for node in sweep.body if is_scalar_read(node)]
    if scalars and not ir.reachable([store]).keys().isdisjoint(scalars):
        return False
    earlier = [access for node in stores for access in _accesses(node)]
    earlier += [access._replace(aligned=False) for node in scalars for access in _accesses(node)]
    return not any(_conflict(first, second) for second in _accesses(store) for first in earlier)


def _merge(block: list[ir.Node]) -> list[ir.Node]:
    merged: list[ir.Node] = []
    for node in block:
        sweep = merged[-1] if merged and isinstance(merged[-1], ir.Sweep) else None
        if isinstance(node, ir.Compound):
            merged.append(dataclasses.replace(node, body=_merge(node.body)))
        elif isinstance(node, ir.Value):
            (sweep.body if sweep else merged).append(node)
        elif not isinstance(node, ir.Write) or isinstance(node.value, ir.Dot | ir.Pack) or transposing_source(node):
            merged.append(node)
        elif sweep and _can_join(sweep, node):
            sweep.body.append(node)
        else:
            merged.append(ir.Sweep(swept_shape(node), [node], source=node.source))
    return merged

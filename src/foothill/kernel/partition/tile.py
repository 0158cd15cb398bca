"""Cuts each large store into a parallel loop over tiles. A reduction along a very long axis is done in two steps.

store(y, exp(load(x)))        ->        parallel i:
                                          store(y[i], exp(load(x[i])))
"""

import dataclasses
from collections.abc import Iterator, Sequence

from foothill.kernel import ir, tracing
from foothill.kernel.control import ceil_div, parallel
from foothill.kernel.memory import Span, arange
from foothill.kernel.partition.common import new_home, tidied
from foothill.kernel.partition.keep import plan_of
from foothill.kernel.partition.plan import LARGEST_TILE, Plan, Use, operand_use
from foothill.kernel.tiles import Size, apply, from_dim, to_dim

Spans = Sequence[Span | None]  # for each axis: the part that is wanted, or None for all of it


def tile_large_stores(function: ir.Function) -> ir.Function:
    return tidied(function, _tile_block(function.body, at_top=True))


def _tile_block(block: list[ir.Node], at_top: bool) -> list[ir.Node]:
    tiled: list[ir.Node] = []
    for node in block:
        if isinstance(node, ir.Compound):
            tiled.append(dataclasses.replace(node, body=_tile_block(node.body, at_top=False)))
        elif isinstance(node, ir.Store):
            with tracing.record() as nodes, tracing.at(node.source):
                _tile_store(node, at_top)
            tiled += nodes
        else:
            tiled.append(node)
    return tiled


def _tile_store(store: ir.Store, at_top: bool) -> None:
    plan, trace = plan_of(store, at_top), tracing.current()
    is_too_long = plan is not None and plan.footprint > LARGEST_TILE
    if is_too_long and isinstance(store.value, ir.Reduce) and _reduce_in_parts(store, store.value, at_top):
        return
    if plan is None or plan.tile == plan.shape:
        trace.blocks[-1].append(store)
        return
    for _, spans in _each_tile(plan, store.window.shape):
        trace.add(ir.Store(_cut_window(store.window, spans), _cut(plan, spans)))


def _reduce_in_parts(store: ir.Store, fold: ir.Reduce, at_top: bool) -> bool:
    """Fold each tile on its own, and then fold those results. False if no folded axis would be cut."""
    plan, trace = Plan(fold.operand, fold.operand.shape, None, folded=fold.axes), tracing.current()
    parts = [ceil_div(plan.shape[axis], plan.tile[axis]) for axis in fold.axes]
    if set(parts) == {1}:
        return False
    home = new_home(fold.dtype, (*parts, *fold.shape), at_top)
    for counters, spans in _each_tile(plan, fold.operand.shape):
        kept = [span for axis, span in enumerate(spans) if axis not in fold.axes]
        place = _cut_window(home, [*(Span(counters[axis], 1) for axis in fold.axes), *kept])
        place = ir.Window(place.buffer, place.offset, place.shape[len(parts) :], place.strides[len(parts) :])
        trace.add(ir.Store(place, trace.add(ir.Reduce(fold.dtype, place.shape, fold.op, _cut(plan, spans), fold.axes))))
    partial = trace.add(ir.Load(fold.dtype, home.shape, home))
    total = trace.add(ir.Reduce(fold.dtype, fold.shape, fold.op, partial, tuple(range(len(parts)))))
    _tile_store(dataclasses.replace(store, value=total), at_top)
    return True


def _each_tile(plan: Plan, shape: Sequence[ir.Dim]) -> Iterator[tuple[list[Size], Spans]]:
    """A parallel loop, which yields each axis's counter and span. Its counts are known even if `shape` is not."""
    cut = [axis for axis, size in enumerate(plan.shape) if plan.tile[axis] < size]
    for indices in parallel(*(ceil_div(plan.shape[axis], plan.tile[axis]) for axis in cut)):
        counters: list[Size] = [0] * len(shape)
        spans: list[Span | None] = [None] * len(shape)
        for axis, index in zip(cut, indices if len(cut) > 1 else [indices], strict=True):
            total, length = from_dim(shape[axis]), plan.tile[axis]
            counters[axis], start = index, index * length
            if isinstance(total, int) and total % length == 0:
                spans[axis] = Span(start, length)
            else:
                spans[axis] = Span(start, apply("minimum", apply("maximum", total - start, 0), length))
        yield counters, spans


def _cut_shape(shape: Sequence[ir.Dim], spans: Spans) -> tuple[ir.Dim, ...]:
    return tuple(size if span is None else to_dim(span.length) for size, span in zip(shape, spans, strict=True))


def _cut_window(window: ir.Window, spans: Spans) -> ir.Window:
    steps = [span.start * from_dim(stride) for span, stride in zip(spans, window.strides, strict=True) if span]
    offset = sum(steps, from_dim(window.offset))
    return ir.Window(window.buffer, to_dim(offset), _cut_shape(window.shape, spans), window.strides)


def _cut(plan: Plan, spans: Spans) -> ir.Value:
    """The part of the plan's value that lies in `spans`, computed from the same parts of its operands."""
    made: dict[Use, ir.Value] = {}
    for use in plan.uses:
        value, own = use.value, [None if axis is None else spans[axis] for axis in use.follows]
        if not value.shape:
            continue  # a scalar is used as it is

        def part(operand: ir.Value, use: Use = use) -> ir.Value:
            return made.get(operand_use(use, operand), operand)

        shape = _cut_shape(value.shape, own)
        match value:
            case ir.Iota() if own[0]:
                made[use] = (arange(own[0].length) + own[0].start).to(value.dtype).value
                continue
            case ir.Load():
                changes: dict[str, object] = {"window": _cut_window(value.window, own)}
            case ir.Pointwise():
                changes = {"operands": tuple(map(part, value.operands))}
            case ir.Gather():
                changes = {"indices": tuple(map(part, value.indices)), "mask": value.mask and part(value.mask)}
            case ir.Rearrange() | ir.Reduce():
                changes = {"operand": part(value.operand)}
            case _:
                changes = {}
        made[use] = type(value)(**{**vars(value), **changes, "shape": shape})
        tracing.current().blocks[-1].append(made[use])
    return made.get(Use(plan.value, tuple(range(len(spans)))), plan.value)

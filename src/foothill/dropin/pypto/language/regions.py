"""Which elements a kernel touches: what is surely written, and whether iterations stay clear of each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from foothill.kernel import ir
from foothill.kernel import language as tl
from foothill.kernel.affine import Linear, Prover
from foothill.runtime.tape import dense_strides


@dataclass(frozen=True)
class Region:
    """A box in a buffer that is seen as a tensor of shape `layout` with `strides`."""

    buffer: ir.Buffer
    layout: tuple[int, ...]
    strides: tuple[int, ...]
    spans: tuple[tuple[Linear, Linear], ...]  # start and end on each axis

    @staticmethod
    def whole(buffer: ir.Buffer, layout: tuple[int, ...]) -> Region:
        return Region(buffer, layout, dense_strides(layout), tuple((Linear(0), Linear(size)) for size in layout))

    def with_span(self, axis: int, start: Linear, end: Linear) -> Region:
        return replace(self, spans=(*self.spans[:axis], (start, end), *self.spans[axis + 1 :]))


def covers(prover: Prover, outer: Region, inner: Region) -> bool:
    if outer.layout != inner.layout:
        inner = Region.whole(outer.buffer, outer.layout)
    return all(
        prover.at_most(start, inner_start) and prover.at_most(inner_end, end)
        for (start, end), (inner_start, inner_end) in zip(outer.spans, inner.spans, strict=True)
    )


def joined(prover: Prover, one: Region, other: Region) -> Region | None:
    """The two as one box, if they are alike on every axis but one and meet on that."""
    if one.layout != other.layout:
        return None
    differing = [axis for axis, span in enumerate(one.spans) if span != other.spans[axis]]
    if len(differing) != 1:
        return None
    axis = differing[0]
    for (start, end), (next_start, next_end) in _both_orders(one.spans[axis], other.spans[axis]):
        if prover.at_most(next_start, end) and prover.at_most(start, next_start) and prover.at_most(end, next_end):
            return one.with_span(axis, start, next_end)
    return None


def _both_orders(one: tuple[Linear, Linear], other: tuple[Linear, Linear]) -> tuple[tuple, tuple]:
    return (one, other), (other, one)


def _varies_in(loop: ir.Loop) -> Callable[[ir.Value], bool]:
    nodes = list(ir.walk([loop]))
    inside = {*nodes, *(index for node in nodes if isinstance(node, ir.Loop) for index in node.indices)}
    return lambda atom: not inside.isdisjoint(ir.reachable([atom]))


def swept(prover: Prover, loop: ir.Loop, regions: Iterable[Region]) -> list[Region]:
    """What a whole loop surely writes, if each iteration writes `regions`."""
    (index,), varies = loop.indices, _varies_in(loop)
    if not isinstance(index.count, int):
        return []
    found = []
    for region in regions:
        moving = [axis for axis, span in enumerate(region.spans) if any(varies(a) for end in span for a in end.terms)]
        if not moving:
            found.append(region)
        elif len(moving) == 1 and (span := _swept_span(prover, index, varies, region, moving[0])):
            found.append(region.with_span(moving[0], *span))
    return found


def _swept_span(
    prover: Prover, index: ir.Index, varies: Callable[[ir.Value], bool], region: Region, axis: int
) -> tuple[Linear, Linear] | None:
    (start, end), size = region.spans[axis], region.layout[axis]
    step, first = int(start.terms.get(index, 0)), start.only(lambda atom: atom is not index)
    if step <= 0 or any(map(varies, first.terms)):
        return None
    last = first + prover.linear(index.count) * step
    if prover.at_most(start + step, end):
        return first, last
    if not first.terms:  # the last tile may stop at the end of the axis
        wanted = tl.minimum((tl.Tile(index) + 1) * step + int(first.constant), size)
        if prover.at_most(prover.linear(wanted.value), end):
            return first, Linear(min(last.constant, size))
    return None


def is_parallel(prover: Prover, loop: ir.Loop, touched: Iterable[Region], written: set[ir.Buffer]) -> bool:
    """Whether no iteration touches an element that another one writes."""
    by_buffer: dict[ir.Buffer, list[Region]] = defaultdict(list)
    for region in touched:
        if region.buffer in written:
            by_buffer[region.buffer].append(region)
    varies = _varies_in(loop)
    return all(_are_apart(prover, loop.indices[0], varies, regions) for regions in by_buffer.values())


def _are_apart(prover: Prover, index: ir.Index, varies: Callable[[ir.Value], bool], regions: list[Region]) -> bool:
    """An element must tell which iteration touches it: by the counter itself, or by its quotient and remainder."""
    if len({(region.layout, region.strides) for region in regions}) > 1:
        return False
    told: set[ir.Value] = set()
    for axis, (start, _) in enumerate(regions[0].spans):
        for atom, step in start.terms.items():
            base = start.only(lambda other, atom=atom: other is atom or not varies(other))  # type: ignore[misc]
            low = min(prover.least(region.spans[axis][0] - base) for region in regions)
            high = max(prover.greatest(region.spans[axis][1] - base) for region in regions)
            if high - low <= max(step, -step):
                told.add(atom)
    return _tells(told, index)


def _tells(told: set[ir.Value], value: ir.Value) -> bool:
    """Whether `value` follows from the atoms that are `told`."""
    divisions = [
        node for node in ir.reachable(list(told)) if isinstance(node, ir.Pointwise) and len(node.operands) == 2
    ]
    parts = {(n.op, n.operands[1]): n for n in divisions if n.operands[0] is value and _is_divisor(n.operands[1])}
    return value in told or any(
        op == "floordiv" and ("mod", divisor) in parts and _tells(told, node) and _tells(told, parts["mod", divisor])
        for (op, divisor), node in parts.items()
    )


def _is_divisor(value: ir.Value) -> bool:
    return isinstance(value, ir.Constant) and value.value > 0

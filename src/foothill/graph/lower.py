"""Gives the nodes memory and puts their work on a tape."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from foothill.graph import codegen, keep, layout
from foothill.graph.build import build
from foothill.graph.group import Fixed, group
from foothill.graph.nest import Access, NeedsMemory, Nest, inline
from foothill.graph.nodes import Assembly, Extern, Given, Iota, Map, Need, Node, Reduce, Result, Strided, Write
from foothill.graph.options import Options
from foothill.graph.strides import Ints, channels_last, dense, is_dense, order_of, same, translate, try_translate
from foothill.graph.trace import Trace, find, replace
from foothill.graph.weights import WeightCopies
from foothill.ops.copy import copy
from foothill.ops.registry import FIRST_RESULT_ONLY, TAKES_EPILOGUE, Epilogue
from foothill.runtime.schemas import leaves
from foothill.runtime.tape import AtenCall, TapeBuilder, View

aten = torch.ops.aten
# Runs shorter than a vector are added one after another, which is slow and gathers rounding error.
SHORTEST_RUN, MOST_SHORT_RUNS = 16, 256


def lower_trace(tape: TapeBuilder, trace: Trace, inputs: Sequence[View], options: Options) -> Any:
    """Add the trace's work to the tape. Returns its result, with a view for each tensor."""
    given: Mapping[int, View] = dict(enumerate(inputs)) | {n: tape.constant(t) for n, t in trace.constants.items()}
    return lower_nodes(tape, *build(trace, given, options), fuses=options.fuse)


def lower_nodes(tape: TapeBuilder, nodes: Sequence[Node], result: Any, fuses: bool = True) -> Any:
    keep.decide(nodes, fuses)
    lowerer = _Lowerer(set(nodes), fuses)
    for node in nodes:
        lowerer.visit(node)
    result = replace(result, Strided, lowerer.view)
    for item in group(lowerer.items, {view.slot for view in find(result, View)}):
        if isinstance(item, Fixed):
            tape.steps += item.steps
        else:
            codegen.launch(tape, item)
    return result


class _Lowerer:
    def __init__(self, live: set[Node], fuses: bool) -> None:
        self.items: list[list[Nest] | Fixed] = []
        self._live, self._fuses = live, fuses
        self._tape = TapeBuilder()  # its steps move to `items` as soon as they are made
        self._waiting: dict[Node, Extern] = {}  # calls that have been put off, by their results
        self._weights = WeightCopies()

    def visit(self, node: Node) -> None:
        if isinstance(node, Extern):
            self._call(node)
        elif isinstance(node, Write):
            self._write(node)
        elif node.is_kept and node.memory is None and not isinstance(node, Given | Result):
            self._store(node)

    def view(self, tensor: Strided, need: Need = Need.EAGER) -> View:
        node = tensor.node
        found = None if need is Need.EAGER else layout.restrided(tensor, node.stored.strides)
        if found is None or tensor.dtype != node.dtype:
            memory, found = self._as_in_eager(tensor), (tensor.strides, tensor.offset)
        else:
            memory = node.stored
        return View(memory.slot, tensor.dtype, tensor.shape, found[0], memory.offset + found[1])

    def _as_in_eager(self, tensor: Strided) -> View:
        """The node's memory in eager's layout, with the offset counted in the view's type."""
        node = tensor.node
        if node in self._waiting:
            self._run(self._waiting[node])
        memory = node.stored
        start, odd = divmod(memory.offset * node.dtype.itemsize, tensor.dtype.itemsize)
        if odd or not (same(node.shape, node.strides, memory.strides) or not node.numel):
            node.memory, start = self._tape.empty(node.dtype, node.shape, node.strides), 0
            copy(self._tape, memory, node.memory)
            self._flush([memory])
        return node.stored if start == node.stored.offset else dataclasses.replace(node.stored, offset=start)

    def _memory_of(self, tensor: Strided) -> View:
        return tensor.node.stored if tensor.dtype == tensor.node.dtype else self._as_in_eager(tensor)

    def _flush(self, reads: Sequence[View]) -> None:
        self.items.append(Fixed(self._weights.supply(self._tape.steps), [view.slot for view in reads]))
        self._tape.steps = []

    def _nest(self, source: Strided, target: Strided, fold: str | None = None, root: Node | None = None) -> Nest:
        while True:
            try:
                return inline(source, target, fold, root, self._memory_of)
            except NeedsMemory as awkward:
                node = awkward.node
            if node.memory is None:
                node.is_kept = True
                node.needs.append((node.whole(), Need.EAGER))
                self._store(node, takes_epilogue=False)
            self._as_in_eager(node.whole())

    def _ready_nest(self, *args: Any, **kwargs: Any) -> Nest:
        """A nest that waits for no call."""
        while waiting := self._waited_for(nest := self._nest(*args, **kwargs)):
            for result in waiting:
                self._run(self._waiting[result])
        return nest

    def _waited_for(self, nest: Nest) -> list[Node]:
        return sorted(self._waiting.keys() & {load.node for load in nest.loads}, key=lambda node: node.position)

    def _store(self, node: Node, takes_epilogue: bool = True) -> None:
        if isinstance(node, Reduce):
            nests = [self._folding_nest(node)]
        elif isinstance(node, Assembly):
            pieces = [(x, _box(node, start, x.shape)) for x, start in zip(node.inputs, node.starts, strict=True)]
            if self._waiting and self._assemble_in_calls(node, pieces):
                return
            nests = [self._ready_nest(*piece) for piece in pieces]
        else:
            assert isinstance(node, Map | Iota)
            if takes_epilogue and self._waiting and self._as_epilogue(node):
                return
            nests = [self._ready_nest(node.whole(), node.whole(), root=node)]
        self._allocate(node, nests)
        if nests and not (isinstance(node, Map) and self._spares_copy(node, nests[0])):
            self._add(nests, node)

    def _folding_nest(self, node: Reduce) -> Nest:
        """Inlining may cut the folded axis. If its pieces are too short for vectors, the source is stored instead."""
        (source,) = node.inputs
        arguments = source, node.whole().view(source.shape, (*node.strides, 0)), node.fold
        nest = self._ready_nest(*arguments)
        runs = [size for size, step in zip(nest.sizes, nest.store.strides, strict=True) if not step]
        if len(runs) < 2 or runs[-1] >= SHORTEST_RUN or math.prod(runs[:-1]) <= MOST_SHORT_RUNS:
            return nest
        if source.node.memory is None:
            source.kept().node.needs.append((source, Need.EAGER))
            self._store(source.node, takes_epilogue=False)
        self._as_in_eager(source)
        return self._ready_nest(*arguments)

    def _allocate(self, node: Node, nests: list[Nest]) -> None:
        """Choose the node's layout, and point the nests' stores at it."""
        largest = max(nests, key=lambda nest: nest.inner_size(0), default=None)
        strides = layout.choose(node, layout.following(node, largest)) if largest else node.strides
        node.memory = self._tape.empty(node.dtype, node.shape, strides)
        for nest in nests:
            _aim(nest, node)

    def _spares_copy(self, node: Node, nest: Nest) -> bool:
        """If the nest only copies, let its source serve as it is, or leave a weight's copy to its packing."""
        if not nest.is_copy() or node.has_fixed_layout:
            return False
        (load,) = nest.loads
        if load.dtype == node.dtype and load.strides == nest.store.strides and not load.node.is_written:
            node.memory = dataclasses.replace(node.stored, slot=load.slot, offset=load.offset)
            return True
        return self._weights.put_off(node, nest.view(load), nest.view(nest.store))

    def _add(self, nests: list[Nest], node: Node) -> None:
        for nest in nests:
            nest.epoch = node.epoch
            nest.sort_axes()
        self.items.append(nests)

    def _write(self, node: Write) -> None:
        source, target = node.inputs
        memory = self._as_in_eager(target)
        while True:
            nest = self._ready_nest(source, target)
            store = nest.store
            store.slot, store.offset = memory.slot, store.offset + memory.offset
            own = [(load.dtype, load.strides, load.offset) for load in nest.loads if load.slot is store.slot]
            if all(read == (store.dtype, store.strides, store.offset) for read in own):
                return self._add([nest], node)
            self._store(source.kept().node, takes_epilogue=False)  # it reads elements that other steps write

    def _call(self, call: Extern) -> None:
        result = call.results[0] if len(call.results) == 1 else None
        if self._fuses and result is not None and result.numel and keep.can_wait(result):
            result.memory = self._tape.empty(result.dtype, result.shape, _natural_strides(result))
            self._waiting[result] = call
        else:
            self._run(call)

    def _arguments(self, call: Extern, lowered: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
        is_free = self._fuses and (
            (lowered and not call.writes) or call.op in keep.FOLLOW_LAYOUT or call.op in TAKES_EPILOGUE
        )
        need = Need.ANY if is_free else Need.EAGER
        return replace((call.args, call.kwargs), Strided, lambda tensor: self.view(tensor, need))

    def _run(self, call: Extern) -> None:
        results = [result if result in self._live else None for result in call.results]
        if results and results[0] is not None:
            self._waiting.pop(results[0], None)
        args, kwargs = self._arguments(call, lowered=call.lowering is not None)
        returned: Any = NotImplemented
        if call.lowering and self._fuses and call.op in TAKES_EPILOGUE and (only := results[0]) and only.numel:
            out = self._tape.empty(only.dtype, only.shape, layout.choose(only, _natural_strides(only)))
            returned = call.lowering(self._tape, *args, **kwargs, out=out, epilogue=None)
        if self._fuses and call.op in FIRST_RESULT_ONLY and results[0] and not any(results[1:]):
            first = FIRST_RESULT_ONLY[call.op](self._tape, *args, **kwargs)
            returned = first if first is NotImplemented else (first, *results[1:])
        if call.lowering and returned is NotImplemented:
            returned = call.lowering(self._tape, *args, **kwargs)
        if returned is NotImplemented:
            args, kwargs = self._arguments(call, lowered=False)
            views = [
                None if result is None else self._tape.result(result.dtype, result.shape, _aten_strides(result, args))
                for result in results
            ]
            self._tape.steps.append(AtenCall(call.op, args, kwargs, tuple(views)))
        else:
            views = list(leaves(returned)) if results else []
        self._flush(find((args, kwargs), View))
        for result, view in zip(results, views, strict=True):
            if result is not None:
                result.memory = view
                if result.has_fixed_layout or not is_dense(result.shape, result.strides):
                    self._as_in_eager(result.whole())

    def _as_epilogue(self, node: Node) -> bool:
        """Compute the node inside the last call that it waits for, if its loop runs over just that call's result."""
        nest = self._nest_over_call(node.whole(), node.whole(), root=node)
        if nest is None:
            return False
        self._allocate(node, [nest])
        if not (is_done := self._finish_in_call(nest)):
            node.memory = None
        return is_done

    def _assemble_in_calls(self, node: Assembly, pieces: Sequence[tuple[Strided, Strided]]) -> bool:
        """If pieces wait for calls, let those write into place, as a convolution does before padding."""
        nests = [self._nest(*piece) for piece in pieces]
        if not any(result.numel == nest.inner_size(0) for nest in nests for result in self._waited_for(nest)):
            return False
        self._allocate(node, nests)
        for piece in pieces:
            nest = self._nest_over_call(*piece)
            if nest is None or not self._finish_in_call(_aim(nest, node)):
                self._add([_aim(self._ready_nest(*piece), node)], node)
                self._flush([node.stored])  # it fills only a part, so no reader's kernel may take it for the whole
        return True

    def _nest_over_call(self, source: Strided, target: Strided, root: Node | None = None) -> Nest | None:
        """The nest, if it runs over just the result of the last call that it waits for. Earlier calls are run."""
        while len(waiting := self._waited_for(nest := self._nest(source, target, root=root))) > 1:
            self._run(self._waiting[waiting[0]])
        own = [leaf for leaf in nest.loads if leaf.node in waiting]
        fits = len(own) == 1 and len(nest.accesses) == len(nest.loads) + 1 and source.numel == waiting[0].numel
        return nest if fits else None

    def _finish_in_call(self, nest: Nest) -> bool:
        (load,) = (leaf for leaf in nest.loads if leaf.node in self._waiting)
        result, call = load.node, self._waiting[load.node]
        assert call.lowering is not None
        others = [leaf for leaf in nest.leaves if leaf is not load]
        out, *operands = (_shaped_like(result, load, nest, leaf) for leaf in (nest.store, *others))
        if out is None or None in operands or not _runs_alike(out, result.stored):
            return False
        args, kwargs = self._arguments(call, lowered=True)
        epilogue = Epilogue(nest.formula.leading(nest.leaves.index(load)), tuple(operands))
        if call.lowering(self._tape, *args, **kwargs, out=out, epilogue=epilogue) is NotImplemented:
            return False
        del self._waiting[result]
        self._flush(find((args, kwargs, operands), View))
        return True


def _aim(nest: Nest, node: Node) -> Nest:
    """Point the nest's store at the node's memory."""
    store, memory = nest.store, node.stored
    steps, store.offset = translate(
        tuple(nest.sizes), tuple(store.strides), store.offset, node.shape, node.strides, memory.strides
    )
    store.slot, store.strides = memory.slot, list(steps)
    return nest


def _runs_alike(view: View, other: View) -> bool:
    """Whether their axes lie in the same order, and the innermost has the same stride."""
    ours, theirs = ([x.strides[axis] for axis, size in enumerate(view.shape) if size > 1] for x in (view, other))
    return order_of(ours) == order_of(theirs) and min(ours, default=1) == min(theirs, default=1)


def _box(node: Node, start: Ints, shape: Ints) -> Strided:
    skip = sum(index * stride for index, stride in zip(start, node.strides, strict=True))
    return node.whole().view(shape, node.strides, skip)


def _natural_strides(result: Result) -> Ints:
    return channels_last(result.shape) if result.call.op is aten.convolution.default else dense(result.shape)


def _aten_strides(result: Result, args: tuple[Any, ...]) -> Ints:
    if result.call.op in keep.FOLLOW_LAYOUT and len(result.shape) == 4 and not result.has_fixed_layout:
        source = args[0]
        if same(source.shape, source.strides, channels_last(source.shape)):
            return channels_last(result.shape)
    return result.strides


def _shaped_like(result: Node, load: Access, nest: Nest, leaf: Access | int | float) -> Any:
    """The leaf as a view of the result's shape, given how the nest loads the result. None if there is no such view."""
    if not isinstance(leaf, Access):
        return leaf
    sizes, steps = tuple(nest.sizes), tuple(load.strides)
    if min((*steps, *leaf.strides), default=0) < 0 or not is_dense(sizes, steps):
        return None
    found = try_translate(result.shape, result.stored.strides, 0, sizes, steps, tuple(leaf.strides))
    return found and View(leaf.slot, leaf.dtype, result.shape, found[0], leaf.offset)

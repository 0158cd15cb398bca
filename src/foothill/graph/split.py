"""Cuts an FX graph into segments, with Python between them.

Python runs what a tape cannot hold, such as `.item()` and `cond`. A large graph of which only a small part has
changing sizes is also cut, so that a new size captures only that part again. A backward graph is cut into stages,
since a tape holds all its inputs and outputs while it runs.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import fx

from foothill.graph.trace import find
from foothill.runtime.internals import (
    OpOverload,
    enter_autocast,
    enter_inference_mode,
    exit_autocast,
    exit_inference_mode,
    packet_name,
    set_deterministic_algorithms,
    set_grad_enabled,
)

SMALLEST_WORTH_CUTTING = 200  # nodes
MOST_STAGES = 8
SMALLEST_STAGE = 1 << 20  # bytes of saved tensors
_STARTS_STAGE = ("mm", "bmm", "addmm", "convolution_backward")  # nothing that comes before is fused with these
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SET_STATE = (
    set_grad_enabled,
    set_deterministic_algorithms,
    enter_autocast,
    exit_autocast,
    enter_inference_mode,
    exit_inference_mode,
)


def example(node: fx.Node) -> Any:
    """What Dynamo or AOTAutograd expects the node to give."""
    return node.meta.get("example_value", node.meta.get("val"))


def changing_part(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that see a symbolic size or scalar, if they are few enough to be captured apart from the rest."""

    def is_symbolic(node: fx.Node) -> bool:
        values = find(example(node), (torch.Tensor, *_SYMBOLIC))
        sizes = (size for value in values for size in (value.shape if isinstance(value, torch.Tensor) else [value]))
        return any(isinstance(size, _SYMBOLIC) and size.node.expr.free_symbols for size in sizes)

    work = [node for node in graph.nodes if node.op.startswith("call")]
    if len(work) < SMALLEST_WORTH_CUTTING:
        return set()
    symbolic = set(filter(is_symbolic, graph.nodes))
    changing = {node for node in work if node in symbolic or not symbolic.isdisjoint(node.all_input_nodes)}
    return changing if 2 * len(changing) < len(work) else set()


def stage_starts(graph: fx.Graph) -> set[fx.Node]:
    """Where to cut a backward graph, so that each stage is done with about as many bytes of its inputs."""
    last_uses = {source: node for node in graph.nodes for source in node.all_input_nodes if source.op == "placeholder"}
    released: Counter[fx.Node] = Counter()
    for source, node in last_uses.items():
        for tensor in find(example(source), torch.Tensor):
            count = tensor.numel()
            released[node] += tensor.itemsize * ((count.node.hint or 0) if isinstance(count, torch.SymInt) else count)
    wanted = max(released.total() // MOST_STAGES, SMALLEST_STAGE)
    starts, pending = set(), 0
    for node in graph.nodes:
        if pending >= wanted and isinstance(node.target, OpOverload) and packet_name(node.target) in _STARTS_STAGE:
            starts.add(node)
            pending = 0
        pending += released[node]
    return starts


def split(
    module: fx.GraphModule,
    in_python: Collection[fx.Node],
    apart: Collection[fx.Node],
    compile_segment: Callable[[fx.GraphModule], Callable[..., Any]],
    starts: Collection[fx.Node] = (),
) -> Callable[..., Any]:
    """`module`, with each run of nodes between those `in_python` compiled. Those `apart` make runs of their own.

    With `starts`, each of them begins a run. The function then takes one list, and empties it, so that each argument
    is freed after the last run that reads it.
    """
    outer = fx.Graph()
    values: dict[fx.Node, fx.Node] = {}
    compiled: dict[Hashable, Callable[..., Any]] = {}  # layers repeat, and equal segments share their tapes
    state_changes = 0
    kinds = _classify(module.graph, in_python, apart)
    if starts:
        given = outer.placeholder("arguments")
        for node in reversed(module.graph.find_nodes(op="placeholder")):
            values[node] = outer.call_method("pop", (given,))
            del kinds[node]
    stages = dict(zip(kinds, itertools.accumulate(node in starts for node in kinds), strict=True))
    for (kind, _), run in itertools.groupby(kinds, key=lambda node: (kinds[node], stages[node])):
        nodes = list(run)
        if kind == "python":
            state_changes += any(node.target in _SET_STATE for node in nodes)
            for node in nodes:
                values[node] = outer.node_copy(node, values.__getitem__)
            continue
        segment, inputs, outputs, key = _extract(module, nodes)
        if (key, state_changes) not in compiled:
            compiled[key, state_changes] = _named(compile_segment(segment))
        call = outer.call_function(compiled[key, state_changes], tuple(values[node] for node in inputs))
        for position, node in enumerate(outputs):
            values[node] = outer.call_function(operator.getitem, (call, position))
    return fx.GraphModule(module, outer).forward


def _classify(graph: fx.Graph, in_python: Collection[fx.Node], apart: Collection[fx.Node]) -> dict[fx.Node, str]:
    """Each node with its kind of run. Only tensors and scalars may cross between runs, so lists are opened at once."""
    kinds: dict[fx.Node, str] = {}

    def add(node: fx.Node, kind: str) -> None:
        kinds[node] = kind
        if isinstance(example(node), list | tuple):
            for user in node.users:
                if user.target is operator.getitem and len(user.all_input_nodes) == 1:
                    add(user, kind)

    for node in sorted(graph.nodes, key=lambda node: node.op not in ("placeholder", "get_attr")):
        if node not in kinds:
            takes_list = any(isinstance(example(source), list | tuple) for source in node.all_input_nodes)
            stays = node in in_python or node.target in _SET_STATE or not node.op.startswith("call") or takes_list
            add(node, "python" if stays else "apart" if node in apart else "tape")
    return kinds


def _extract(module: fx.GraphModule, nodes: list[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node], Any]:
    """The nodes as a graph of their own, what it takes and returns, and a key that equal graphs share."""
    inside = set(nodes)
    inputs = list({source: None for node in nodes for source in node.all_input_nodes if source not in inside})
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{position}") for position, node in enumerate(inputs)}
    for position, node in enumerate(nodes):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, f"value_{position}")
    for node, copy in copies.items():
        copy.meta = node.meta
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(module, graph), inputs, outputs, (str(graph), tuple(node.target for node in nodes))


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """FX calls only what has a name."""

    def segment(*args: Any) -> Any:
        return function(*args)

    return segment

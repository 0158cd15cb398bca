"""Decides which pointwise nodes are stored. Every other one is computed again in each loop that reads it."""

from collections.abc import Hashable, Sequence

import torch

from foothill.graph.nodes import Assembly, Extern, Map, Need, Node, Result
from foothill.graph.strides import footprint
from foothill.kernel.pointwise import HALF_TYPES
from foothill.ops.registry import TAKES_EPILOGUE

aten = torch.ops.aten
MOST_INLINED = 96  # operations and loads in one loop

# torch's kernels for these are quicker on channels-last operands, and then give channels-last results.
FOLLOW_LAYOUT = {
    aten.max_pool2d_with_indices.default,
    aten.avg_pool2d.default,
    aten._adaptive_avg_pool2d.default,
}


def decide(nodes: Sequence[Node], fuses: bool) -> None:
    """Fills in `is_kept`, `epoch`, `readers` and `needs`."""
    _keep_across_writes(nodes)
    _find_readers(nodes, fuses)
    if _keep_large_expressions(nodes):
        for node in nodes:
            node.readers, node.needs = set(), []
        _find_readers(nodes, fuses)


def _find_readers(nodes: Sequence[Node], fuses: bool) -> None:
    """Going backwards, keep what would be costly to compute in several loops, or several times in one."""
    broadcast: set[Node] = set()
    for node in reversed(nodes):
        if isinstance(node, Map) and (len(node.readers) > 1 or node in broadcast) and not _is_light(node):
            node.is_kept = True
        for place, tensor in enumerate(node.inputs):
            readers: set[Hashable] = {(node, place) if isinstance(node, Assembly) else node}
            tensor.node.readers |= readers if node.is_kept else node.readers
            if isinstance(node, Extern):
                tensor.node.needs.append((tensor, _need(node, place) if fuses else Need.EAGER))
                tensor.kept()
            elif footprint(tensor.shape, tensor.strides) < tensor.numel or (node in broadcast and not node.is_kept):
                broadcast.add(tensor.node)


def _need(call: Extern, place: int) -> Need:
    if call.op is aten.convolution.default and place == 0 and call.op in TAKES_EPILOGUE:
        return Need.CHANNELS_LAST
    return Need.ANY if (call.lowering and not call.writes) or call.op in FOLLOW_LAYOUT else Need.EAGER


def _is_light(node: Map) -> bool:
    """Whether computing it again costs little, and loads no more than loading it would."""
    large = {tensor.node for tensor in node.inputs if footprint(tensor.shape, tensor.strides) == node.numel}
    return not node.is_costly and len(large) <= 1


def _keep_across_writes(nodes: Sequence[Node]) -> None:
    """What reads memory that is written in place must do so before the next write."""
    epoch = 0
    volatile: set[Node] = set()
    for node in nodes:
        node.epoch = epoch
        for tensor in node.inputs:
            source = tensor.node
            if source in volatile and source.epoch != epoch:
                source.is_kept = True
            if source.is_written or (source in volatile and not source.is_kept):
                volatile.add(node)
        epoch += node.writes


def _keep_large_expressions(nodes: Sequence[Node]) -> bool:
    """Whether there were any."""
    sizes: dict[Node, int] = {}
    for node in nodes:
        if isinstance(node, Map) and not node.is_kept:
            size = 1 + sum(sizes.get(tensor.node, 1) for tensor in node.inputs)
            node.is_kept = size > MOST_INLINED
            sizes[node] = 1 if node.is_kept else size
    return any(node.is_kept for node in sizes)


def can_wait(result: Result) -> bool:
    """Whether the call may be put off until the one loop that reads it, to take that loop as its epilogue."""
    call = result.call
    if call.op not in TAKES_EPILOGUE or call.lowering is None or len(result.readers) != 1:
        return False
    (loop,) = result.readers
    reader = loop[0] if isinstance(loop, tuple) else loop
    may_stay_wide = result.dtype in (torch.float32, torch.int32) or (result.dtype in HALF_TYPES and not result.is_exact)
    is_pointwise = isinstance(reader, Map | Assembly) and reader.epoch == call.epoch
    return may_stay_wide and is_pointwise and not result.has_fixed_layout

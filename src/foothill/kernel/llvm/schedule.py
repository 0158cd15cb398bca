"""How a launch uses threads and caches, from an estimate of its work. No timing enters, and no result depends on it."""

import math
from collections.abc import Mapping

import torch

from foothill.kernel import ir
from foothill.kernel.caches import LAST_CACHE
from foothill.kernel.llvm.sweep import computed_tiles
from foothill.kernel.lowering.layouts import transposing_source
from foothill.kernel.lowering.materialize import own_cost
from foothill.kernel.lowering.merge import stores_of
from foothill.runtime.tape import View

# Work is counted in operations on one element, of which a core does some 50 in a nanosecond.
WORTH_A_THREAD = 100_000
WORTH_REBALANCING = 10_000_000  # a thread's share is cut in runs of this much, so that a slow thread takes fewer
MOST_RUNS = 8
MEMORY_COST = 2  # of a byte that is read or written outside scratch memory
UNKNOWN_SIZE = 64  # stands for one that depends on data
CACHED_BYTES = LAST_CACHE  # what a launch can touch and still find in the last cache afterwards

Term = tuple[float, tuple[ir.Dim, ...]]  # a cost, and the sizes that multiply it


def work_terms(block: list[ir.Node], repeats: tuple[ir.Dim, ...] = ()) -> list[Term]:
    terms: list[Term] = []
    for node in block:
        match node:
            case ir.Loop():
                terms += work_terms(node.body, (*repeats, *(index.count for index in node.indices)))
            case ir.When():
                terms += work_terms(node.body, repeats)
            case ir.Sweep():
                tiles = computed_tiles(stores := stores_of(node))
                buffers = [item.window.buffer for item in (*tiles, *stores) if isinstance(item, ir.Read | ir.Write)]
                traffic = sum(buffer.dtype.itemsize for buffer in buffers if not isinstance(buffer, ir.Local))
                terms.append((1 + sum(map(own_cost, tiles)) + MEMORY_COST * traffic, (*repeats, *node.shape)))
            case ir.Store(value=ir.Dot() as dot):
                terms.append((0.5, (*repeats, *dot.shape, dot.left.shape[1])))
                terms.append((MEMORY_COST * dot.right.dtype.itemsize, (*repeats, *dot.right.shape)))
            case ir.Store():
                terms.append((4 + 2 * MEMORY_COST * node.value.dtype.itemsize, (*repeats, *node.window.shape)))
    return terms


def tasks_per_run(tasks: int, work: float) -> int:
    threads = max(1, min(torch.get_num_threads(), int(work // WORTH_A_THREAD)))
    runs = threads * max(1, min(MOST_RUNS, int(work / threads // WORTH_REBALANCING))) if threads > 1 else 1
    # Short runs round down, or the last one would leave the other threads waiting for most of a run.
    return max(1, tasks // runs if runs > threads else math.ceil(tasks / runs))


def streamable_buffers(function: ir.Function) -> set[ir.Buffer]:
    """Those that a kernel bound by memory only writes, in long runs."""
    nodes = list(ir.walk(function.body))
    if any(isinstance(node, ir.Dot | ir.Pack) for node in nodes):
        return set()
    written = {buffer for buffer in ir.written_buffers(function.body) if not isinstance(buffer, ir.Local)}
    transposed = {node.window.buffer for node in nodes if isinstance(node, ir.Store) and transposing_source(node)}
    return written - transposed - {node.window.buffer for node in nodes if isinstance(node, ir.Read)}


def streamed_buffers(
    candidates: set[ir.Buffer], arguments: Mapping[ir.Buffer | ir.Argument, object]
) -> frozenset[ir.Buffer]:
    """The results that would leave the cache before anything reads them, so are best written past it."""
    sizes = {parameter: _distinct_bytes(word) for parameter, word in arguments.items() if isinstance(word, View)}
    if sum(sizes.values()) <= CACHED_BYTES:
        return frozenset()
    return frozenset(buffer for buffer in candidates if sizes[buffer] >= CACHED_BYTES // 4)


def _distinct_bytes(view: View) -> int:
    return view.dtype.itemsize * math.prod(
        size for size, stride in zip(view.shape, view.strides, strict=True) if stride
    )

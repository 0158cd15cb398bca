"""How the time to compile grows with the graph.

Each figure is the processor time of a first call, in a forked process with empty caches of kernels and graphs.
"""

import gc
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
import torch_npu  # noqa: F401
from mindiesd.compilation import MindieSDBackend

from benchmarks.harness import duration, print_table, selected, settings

SLOW = True
MOST_RATIO = 12
WIDTH = 64
_UNARY = (torch.tanh, torch.abs, torch.sigmoid, torch.neg, torch.relu)


def chain(x: torch.Tensor, weights: list[torch.Tensor], size: int) -> Any:
    for step in range(size):
        x = _UNARY[step % len(_UNARY)](x * 0.5) + 0.25
    return x


def wide(x: torch.Tensor, weights: list[torch.Tensor], size: int) -> Any:
    """All the branches are alive at once."""
    branches = [(x * (step + 2.0)).softmax(-1) for step in range(size)]
    return torch.stack(branches).sum(0), branches[::2]


def in_place(x: torch.Tensor, weights: list[torch.Tensor], size: int) -> Any:
    total = x.new_zeros(size, WIDTH)
    for step in range(size):
        total[step] += (x * total[step - 1]).mean(0).cos()
    return total


def blocks(x: torch.Tensor, weights: list[torch.Tensor], size: int) -> Any:
    for weight in weights[:size]:
        hidden = F.linear(F.layer_norm(x, [WIDTH]), weight).view(1, -1, 2, WIDTH // 2).transpose(1, 2)
        x = x + F.scaled_dot_product_attention(hidden, hidden, hidden).transpose(1, 2).reshape(x.shape)
        x = x + F.linear(F.gelu(F.linear(F.layer_norm(x, [WIDTH]), weight)), weight)
    return x


# The program, its smaller size, and whether it is differentiated.
CASES = {
    "chain": (chain, 300, False),
    "wide": (wide, 300, False),
    "writes in place": (in_place, 100, False),
    "repeated blocks": (blocks, 40, False),
    "repeated blocks, with backward": (blocks, 10, True),
}


def first_call(program: Callable[..., Any], size: int, backward: bool) -> tuple[int, float, float]:
    """The graph's nodes, the time of the whole call, and the part of it that is not Dynamo's."""
    weights = [torch.nn.Parameter(torch.randn(WIDTH, WIDTH, device="npu") / WIDTH) for _ in range(size)]
    x, nodes, ours = torch.randn(16, WIDTH, device="npu"), [], []

    def timed(function: Callable[..., Any], *args: Any) -> Any:
        start = time.process_time()
        result = function(*args)
        ours.append(time.process_time() - start)
        return result

    def backend(graph: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        nodes.append(len(graph.graph.nodes))
        runner = timed(MindieSDBackend(), graph, inputs)
        return lambda *args: timed(runner, *args)

    with tempfile.TemporaryDirectory() as cache, torch.set_grad_enabled(backward):
        os.environ["FOOTHILL_CACHE_DIR"] = cache
        gc.collect()
        start = time.process_time()
        result = torch.compile(program, backend=backend, fullgraph=True, dynamic=False)(x, weights, size)
        if backward:
            timed(result.sum().backward)
        whole = time.process_time() - start
        torch.testing.assert_close(result, program(x, weights, size), rtol=1e-3, atol=1e-3)
    return sum(nodes), whole, sum(ours)


def in_a_child(*arguments: Any) -> tuple[int, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(first_call, *arguments).result()


def main() -> None:
    # This imports all that compiling needs, which would otherwise pad the smaller figure.
    warm_up = torch.compile(torch.sin, backend=MindieSDBackend())
    warm_up(torch.ones(4, device="npu", requires_grad=True)).sum().backward()
    rows, steep = [["graph", "nodes", "first call", "ratio", "without Dynamo", "ratio"]], []
    for name, (program, size, backward) in CASES.items():
        if not selected(name):
            continue
        sizes = (2, 3) if settings.check_only else (size, 10 * size)
        nodes, *times = zip(*(in_a_child(program, each, backward) for each in sizes), strict=True)
        rows.append([name, f"{nodes[0]:,} and {nodes[1]:,}"])
        for small, large in times:
            rows[-1] += [f"{duration(small)} and {duration(large)}", f"{large / small:.1f}×"]
        if any(large > MOST_RATIO * small for small, large in times):
            steep.append(name)
    print("\n## Compiling a graph, and one ten times as large\n")
    print_table(rows)
    if steep:
        raise SystemExit(f"compiling grows faster than the graph in: {'; '.join(steep)}")

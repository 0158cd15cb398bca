"""Whether memory stays flat in a long run. Each case first fills the caches that it meets, and is then measured."""

import gc
import itertools
import os
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import pypto
import torch
import torch.nn.functional as F
import torch_npu
from mindiesd.compilation import MindieSDBackend

from benchmarks.harness import print_table, selected, settings

SLOW = True
MOST_GROWTH = 4 << 20  # bytes; what the system's allocator may wander by
WIDTH = 64

Step = Callable[[], object]


def resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def new_shapes() -> Iterator[tuple[int, int]]:
    """None comes twice, and they do not grow, so that the largest tensor is met early."""
    shapes = list(itertools.product(range(2, 130), range(17, 145)))
    random.Random(0).shuffle(shapes)
    return iter(shapes)


def ones(*shape: int) -> torch.Tensor:
    return torch.ones(shape, device="npu")


def block(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    hidden = F.gelu(F.linear(F.layer_norm(x, x.shape[-1:]), weight))
    hidden = torch_npu.npu_rms_norm(hidden, weight[:, 0].contiguous())[0]
    scores = F.scaled_dot_product_attention(*[hidden[None, None]] * 3)[0, 0]
    return (scores @ weight + x).t().contiguous().softmax(0)


def eager_calls() -> Step:
    x, gain, scalars = ones(8, WIDTH), ones(WIDTH), itertools.count()
    tiled = torch_npu.npu_format_cast(x.half(), torch_npu.Format.FRACTAL_NZ)
    calls = [
        lambda: x + x,
        lambda: x * float(next(scalars)),
        lambda: x.sum().item(),
        lambda: x.t().contiguous(),
        lambda: x @ x.t(),
        lambda: x.cpu(),
        lambda: torch.rand(4, device="npu"),
        lambda: torch_npu.npu_rms_norm(x, gain),
    ]
    turns = itertools.cycle([*calls * 12, tiled.neg])
    return lambda: next(turns)()


def compiled_replays() -> Step:
    compiled, x, weight = torch.compile(block, backend=MindieSDBackend()), ones(16, WIDTH), ones(WIDTH, WIDTH)
    return lambda: compiled(x, weight)


def training_replays() -> Step:
    compiled, x = torch.compile(block, backend=MindieSDBackend()), ones(16, WIDTH)
    optimizer = torch.optim.SGD([weight := torch.nn.Parameter(ones(WIDTH, WIDTH))], lr=0.01)

    def step() -> None:
        compiled(x, weight).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def captured_replays() -> Step:
    graph, x, weight = torch.npu.NPUGraph(), ones(16, WIDTH), ones(WIDTH, WIDTH)
    with torch.npu.graph(graph):
        result = block(x, weight)
    return lambda: (graph.replay(), result, x, weight)


def on_new_shapes(function: Callable[[torch.Tensor, torch.Tensor], object]) -> Step:
    shapes = new_shapes()

    def step() -> None:
        rows, columns = next(shapes)
        function(ones(rows, columns), ones(WIDTH, columns))

    return step


def capture_once(x: torch.Tensor, weight: torch.Tensor) -> None:
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        block(x, weight)
    graph.replay()


@pypto.frontend.jit
def normalise(x):
    pypto.set_vec_tile_shapes(1, 4096)
    return x * pypto.reciprocal(pypto.sum(x, dim=1, keepdim=True))


def pypto_replays() -> Step:
    x = ones(16, WIDTH)
    return lambda: normalise(x)


def compiled_on_new_shapes() -> Step:
    return on_new_shapes(torch.compile(block, backend=MindieSDBackend(), dynamic=True))


# What makes a step, the steps that fill the caches, and the steps that are measured.
CASES: dict[str, tuple[Callable[[], Step], int, int]] = {
    "eager calls": (eager_calls, 100_000, 1_000_000),
    "replays, compiled": (compiled_replays, 1000, 10_000),
    "replays, compiled with backward": (training_replays, 1000, 10_000),
    "replays, NPUGraph": (captured_replays, 1000, 10_000),
    "replays, pypto": (pypto_replays, 1000, 10_000),
    "shapes, eager": (lambda: on_new_shapes(block), 3000, 1000),
    "shapes, compiled": (compiled_on_new_shapes, 3000, 1000),
    "shapes, NPUGraph": (lambda: on_new_shapes(capture_once), 1000, 1000),
    "shapes, pypto": (lambda: on_new_shapes(lambda x, _: normalise(x)), 1000, 1000),
}


def main() -> None:
    rows, growing = [["case", "steps to fill", "adds", "steps after that", "add"]], []
    for name, (make_step, filling, measured) in CASES.items():
        if not selected(name):
            continue
        step = make_step()
        step()
        rows.append([name])
        for count in (2, 2) if settings.check_only else (filling, measured):
            before = resident_bytes()
            for _ in range(count):
                step()
            growth = resident_bytes() - before
            rows[-1] += [f"{count:,}", f"{growth / 2**20:.1f} MiB"]
        print(*rows[-1], sep="; ", file=sys.stderr, flush=True)  # the table is minutes away
        if growth > MOST_GROWTH and not settings.check_only:
            growing.append(name)
    print("\n## Resident memory in long runs\n")
    print_table(rows)
    if growing:
        raise SystemExit(f"memory still grows in: {'; '.join(growing)}")

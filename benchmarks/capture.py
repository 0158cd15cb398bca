"""A replayed NPUGraph beside the same calls made from Python, on the device and on the CPU."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
import torch_npu  # noqa: F401

from benchmarks.harness import Case, compare


def main() -> None:
    with torch.no_grad():
        compare("NPUGraph, eight residual blocks", _cases())


class _Block(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)
        self.up, self.down = torch.nn.Linear(width, 2 * width), torch.nn.Linear(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(torch.nn.functional.silu(self.up(self.norm(x))))


def _replay(graph: "torch.npu.NPUGraph", result: torch.Tensor) -> torch.Tensor:
    graph.replay()
    return result


def _cases() -> Iterator[Case]:
    for rows, width in ((1, 64), (16, 256), (256, 512)):
        model, x = torch.nn.Sequential(*(_Block(width) for _ in range(8))), torch.randn(rows, width)
        eager, graph = partial(copy.deepcopy(model).npu(), x.npu()), torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            result = eager()
        yield Case(
            f"{rows}×{width}",
            {"foothill": partial(_replay, graph, result), "CPU": partial(model, x), "npu eager": eager},
        )

"""Matrix products on the device, against the machine's measured peak and against torch on the CPU."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import _peak
from benchmarks._products import DTYPES, Problem, against_peak, against_torch, compiled, eager
from benchmarks.harness import Case, compare, selected

# rows, depth, columns
MODEL_SIZES = ((1024, 1152, 4608), (256, 384, 1536), (197, 3072, 768), (128, 768, 768))
ODD_SIZES = ((1, 1, 1), (4, 4, 4), (1, 64, 10), (7, 13, 5), (16, 16, 16), (33, 65, 17), (100, 100, 100), (1, 5000, 1))
ODD_SIZES += (
    (5000, 3, 3),
    (3000, 300, 1),
    (2000, 1, 500),
    (8, 20000, 8),
    (2000, 64, 7),
    (5, 1000, 1000),
    (64, 8000, 64),
)
BATCHED_SIZES = ((4000, 3, 3, 3), (500, 1, 64, 1), (96, 1, 64, 200), (96, 50, 32, 50), (12, 197, 197, 64))
DECODE_SIZES = ((1, 576, 1536), (1, 4096, 4096), (4, 2048, 2048))
STREAMED_BYTES = 256 << 20  # of weights that a decode case goes through, so that none is still in cache


def linear(rows: int, depth: int, columns: int) -> Problem:
    shapes = ((rows, depth), (columns, depth), (columns,))
    name, work = f"linear {rows}×{depth}×{columns}", 2e-9 * rows * depth * columns
    return Problem(name, F.linear, lambda: [torch.randn(shape) for shape in shapes], work)


def matmul(sizes: Sequence[int], turned: str = "NN") -> Problem:
    """`turned` has a T for each operand that is stored transposed."""
    *batch, rows, depth, columns = sizes

    def matrix(height: int, width: int, order: str) -> torch.Tensor:
        return torch.randn(*batch, width, height).mT if order == "T" else torch.randn(*batch, height, width)

    name, work = f"{'bmm' if batch else 'mm'} {turned} {'×'.join(map(str, sizes))}", 2e-9 * torch.Size(sizes).numel()
    return Problem(
        name, torch.matmul, lambda: [matrix(rows, depth, turned[0]), matrix(depth, columns, turned[1])], work
    )


def through_layers(x: torch.Tensor, *weights: torch.Tensor) -> list[torch.Tensor]:
    return [F.linear(x, weight) for weight in weights]


def decode_cases(title: str, ours: Any) -> Iterator[Case]:
    for rows, depth, columns in DECODE_SIZES:
        for dtype in DTYPES:
            name = f"{rows}×{depth}×{columns}, {str(dtype).removeprefix('torch.')}"
            if selected(f"{title} {name}"):
                x, weight = torch.randn(rows, depth).to(dtype), torch.randn(columns, depth).to(dtype)
                tensors = [x, *(weight.clone() for _ in range(STREAMED_BYTES // weight.nbytes))]
                problem = Problem(name, through_layers, list, 0)
                contenders = {
                    "foothill": ours(problem, tensors, "npu", dtype),
                    "eager": eager(problem, tensors, "cpu", dtype),
                }
                yield Case(name, contenders, work=((len(tensors) - 1) * weight.nbytes / 1e9, "GB"), peak=_peak.reads())


def main() -> None:
    layers = [linear(*sizes) for sizes in MODEL_SIZES]
    against_peak("Products, eager", [*layers, *(matmul((512, 1536, 384), turned) for turned in ("NN", "TN", "TT"))])
    against_peak("Products, compiled", layers, compiled)
    for title, ours in (("Decoding, eager", eager), ("Decoding, compiled", compiled)):
        compare(title, decode_cases(title, ours))
    odd = [problem for sizes in ODD_SIZES for problem in (linear(*sizes), matmul(sizes))]
    against_torch(
        "Products, tiny and odd", [*odd, *(matmul(sizes, turned) for sizes in BATCHED_SIZES for turned in ("NN", "NT"))]
    )

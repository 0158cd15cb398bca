"""What the suites for matrix products and for convolutions share."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from mindiesd.compilation import MindieSDBackend

from benchmarks import _peak
from benchmarks.harness import Call, Case, compare, selected

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Problem(NamedTuple):
    name: str
    function: Callable[..., Any]
    make: Callable[[], Sequence[torch.Tensor]]  # its float32 arguments; all but the first are weights
    gigaflop: float


def _moved(tensors: Sequence[torch.Tensor], device: str, dtype: torch.dtype) -> list[torch.Tensor]:
    return [tensor.detach().to(device, dtype).requires_grad_(tensor.requires_grad) for tensor in tensors]


def eager(problem: Problem, tensors: Sequence[torch.Tensor], device: str, dtype: torch.dtype) -> Call:
    return functools.partial(problem.function, *_moved(tensors, device, dtype))


def compiled(problem: Problem, tensors: Sequence[torch.Tensor], device: str, dtype: torch.dtype) -> Call:
    torch.compiler.reset()
    x, *weights = _moved(tensors, device, dtype)
    function = torch.compile(lambda *args: problem.function(*args), backend=MindieSDBackend(), fullgraph=True)
    return functools.partial(function, x, *(torch.nn.Parameter(weight, requires_grad=False) for weight in weights))


def against_peak(title: str, problems: Iterable[Problem], ours: Callable[..., Call] = eager) -> None:
    """float16 meets torch's float32, since torch's own float16 kernels would take seconds."""

    def cases() -> Iterable[Case]:
        for problem, dtype in _selected(title, problems):
            tensors, name = [tensor.to(dtype) for tensor in problem.make()], _name(problem, dtype)
            peer = eager(problem, tensors, "cpu", torch.float32 if dtype == torch.float16 else dtype)
            contenders = {"foothill": ours(problem, tensors, "npu", dtype), "eager": peer}
            yield Case(name, contenders, work=(problem.gigaflop, "GFLOP"), peak=_peak.multiply_adds(dtype))

    compare(title, cases())


def against_torch(title: str, problems: Iterable[Problem]) -> None:
    def cases() -> Iterable[Case]:
        for problem, dtype in _selected(title, problems):
            tensors, devices = problem.make(), {"foothill": "npu", "eager": "cpu"}
            contenders = {name: eager(problem, tensors, device, dtype) for name, device in devices.items()}
            yield Case(_name(problem, dtype), contenders)

    compare(title, cases(), seconds=0.02)


def _name(problem: Problem, dtype: torch.dtype) -> str:
    return f"{problem.name}, {str(dtype).removeprefix('torch.')}"


def _selected(title: str, problems: Iterable[Problem]) -> list[tuple[Problem, torch.dtype]]:
    pairs = [(problem, dtype) for problem in problems for dtype in DTYPES]
    return [pair for pair in pairs if selected(f"{title} {_name(*pair)}")]

"""Whole compiled models beside eager, Inductor, ONNX Runtime and OpenVINO. It needs foothill's `bench` extra.

A first run is slow, mostly for Inductor and the ONNX exports; `-k BERT-base` picks one model.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from mindiesd.compilation import MindieSDBackend
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import _peak
from benchmarks.harness import Call, Case, compare, selected

DOWNLOADS = True  # its packages

# Through dozens of layers, relative to the largest value of the float32 result.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-1, torch.float16: 2e-2}


def runner(
    model: Any, inputs: Sequence[torch.Tensor], device: str, dtype: torch.dtype, trains: bool, **how: Any
) -> Call:
    """A call of a copy of the model, which is compiled if `how` says how."""
    model = copy.deepcopy(model).to(device, dtype)
    inputs = [tensor.to(device, dtype if tensor.is_floating_point() else None) for tensor in inputs]
    forward = torch.compile(model, fullgraph=True, dynamic=False, **how) if how else model
    parameters = list(model.parameters())
    if trains:
        return lambda: torch.autograd.grad(forward(*inputs), parameters)[-2]
    return torch.no_grad()(functools.partial(forward, *inputs))


def cases(title: str, models: Mapping[str, Callable[[], Any]], dtype: torch.dtype) -> Iterator[Case]:
    from benchmarks import _runtimes, _zoo

    for name, make in models.items():
        if not selected(f"{title} {name}"):
            continue
        torch.compiler.reset()
        torch.manual_seed(0)
        (model, inputs), trains = make(), make is _zoo.training
        run = functools.partial(runner, model.eval(), inputs, trains=trains)
        with (
            FlopCounterMode(display=False) as counter,
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        ):
            expected = run("cpu", torch.float32)()
        contenders = {"foothill": run("npu", dtype, backend=MindieSDBackend())}
        if dtype == torch.float16:  # no peer has usable float16 kernels
            contenders["foothill in float32"] = run("npu", torch.float32, backend=MindieSDBackend())
        else:
            contenders["eager"] = run("cpu", dtype)
            contenders["Inductor"] = run("cpu", dtype, options={"freezing": not trains})
        if dtype != torch.float16 and not trains:
            path = _runtimes.exported(make.__name__, model, inputs)
            contenders["ONNX Runtime"] = _runtimes.onnx_runtime(path, inputs)  # it has float32 kernels alone
            contenders["OpenVINO"] = _runtimes.open_vino(path, inputs, dtype)
        work = counter.get_total_flops() / 1e9, "GFLOP"
        yield Case(name, contenders, expected, TOLERANCES[dtype], work=work, peak=_peak.multiply_adds(dtype))


def main() -> None:
    from benchmarks import _zoo

    for kind, models in (("Models", _zoo.MODELS), ("Further models", _zoo.FURTHER_MODELS)):
        for dtype in TOLERANCES:
            title = f"{kind} in {str(dtype).removeprefix('torch.')}:"
            compare(title, cases(title, models, dtype), seconds=0.5)

"""Compiled pointwise, norm and softmax work, beside eager and Inductor on the CPU."""

import functools
import math
import types
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from mindiesd.compilation import MindieSDBackend

from benchmarks import harness
from benchmarks.harness import Case, compare

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SHAPES = ((4, 4096), (257, 1022), (1365, 3074), (4096, 4096))  # 16 K to 16 M elements


def multiply_add(x, y):
    return x * 1.5 + y


def gated_gelu(x, y):
    return F.gelu(x, approximate="tanh") * y


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def adaptive_norm(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def softmax(x, bias):
    return (x * 0.125 + bias).softmax(-1)


def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


# Each function, with how many of its operands have the whole shape. The others are rows.
WORK = {multiply_add: 2, gated_gelu: 2, rms_norm: 1, adaptive_norm: 1, softmax: 1, rotary: 1}


EAGER_CALLS = {
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6),
    "group_norm": lambda x: F.group_norm(x, 8),
    "softmax": lambda x: x.softmax(-1),
    "gelu": F.gelu,
    "silu": F.silu,
    "add": lambda x: x + x,
    "mean": lambda x: x.mean(-1),
}


def compiled(function: Callable, backend: object) -> Callable:
    """Dynamo caches by code object, so each contender gets a copy: none then pays for another's guards."""
    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(copy, backend=backend, dynamic=False, fullgraph=True)


def do_nothing(graph, example_inputs):
    return lambda *inputs: inputs[:1]


def operands(function: Callable, dtype: torch.dtype, shape: tuple[int, int]) -> list[torch.Tensor]:
    count = function.__code__.co_argcount
    return [torch.randn(shape if i < WORK[function] else shape[1:]).to(dtype) for i in range(count)]


def name_of(function: Callable, dtype: torch.dtype, shape: tuple[int, int]) -> str:
    return f"{function.__name__} {str(dtype).removeprefix('torch.')} {shape[0]}×{shape[1]}"


def call_of(function: Callable, backend: object, inputs: list[torch.Tensor]) -> Callable:
    return functools.partial(compiled(function, backend), *inputs)


def fused_cases() -> Iterator[Case]:
    for function in WORK:
        for dtype in DTYPES:
            for shape in SHAPES:
                if not wanted(name := name_of(function, dtype, shape)):
                    continue
                torch._dynamo.reset()
                inputs = operands(function, dtype, shape)
                contenders = {
                    "foothill": call_of(function, MindieSDBackend(), [tensor.npu() for tensor in inputs]),
                    "eager": functools.partial(function, *inputs),
                    "Inductor": call_of(function, "inductor", inputs),
                }
                expected = function(*(tensor.float() for tensor in inputs))
                yield Case(name, contenders, expected, charges={"eager": call_of(function, do_nothing, inputs)})


def bandwidth_case(name: str, dtype: torch.dtype, shape: tuple[int, int]) -> Case:
    """The copy moves as many bytes as multiply-add does, between tensors that exist already.

    It also runs inside a compiled call, since Dynamo's own Python is several times slower after the caches were swept.
    """
    torch._dynamo.reset()
    inputs = operands(multiply_add, dtype, shape)
    source = torch.randn(inputs[0].numel() * 3 // 2).to(dtype)
    target = torch.empty_like(source)
    calls = {
        "foothill": call_of(multiply_add, MindieSDBackend(), [tensor.npu() for tensor in inputs]),
        "copy": lambda: target.copy_(source),
        "copy in a compiled call": call_of(multiply_add, lambda *_: lambda *_: [target.copy_(source)], inputs),
    }
    torch.testing.assert_close(calls["foothill"]().cpu(), multiply_add(*(x.float() for x in inputs)).to(dtype))
    contenders = {label: lambda call=call: call().dtype for label, call in calls.items()}
    return Case(name, contenders, work=(3 * inputs[0].nbytes / 1e9, "GB"))


def bandwidth_cases() -> Iterator[Case]:
    for dtype in DTYPES:
        for shape in SHAPES[2:]:
            if wanted(name := f"bandwidth {name_of(multiply_add, dtype, shape)}"):
                yield bandwidth_case(name, dtype, shape)


def eager_cases() -> Iterator[Case]:
    """Single calls, with nothing compiled."""
    for label, function in EAGER_CALLS.items():
        for dtype in DTYPES:
            for shape in ((64, 32, 32), (64, 64, 1001)):
                if wanted(name := f"uncompiled {label} {str(dtype).removeprefix('torch.')} {math.prod(shape)}"):
                    x = torch.randn(shape).to(dtype)
                    contenders = {
                        "foothill": functools.partial(function, x.npu()),
                        "CPU": functools.partial(function, x),
                    }
                    yield Case(name, contenders, function(x.float()))


def wanted(name: str) -> bool:
    """Large operands are slow to make, so the cases that `-k` leaves out are not even built."""
    return harness.settings.only in name


def main() -> None:
    torch.manual_seed(0)
    compare("Compiled", fused_cases())
    compare("Multiply-add against a copy", bandwidth_cases(), seconds=0.4)  # the last cache is slow to settle
    compare("Eager calls", eager_cases())

"""The kernels of the pypto tutorial, against eager torch and against foothill's library kernels."""

import contextlib
import io
import re
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pypto
import torch
import torch.nn.functional as F
import torch_npu

from benchmarks.harness import Call, Case, compare, duration, print_table, settings
from foothill.graph.composition import lower_composition
from foothill.runtime.replay import Replay
from foothill.runtime.tape import TapeBuilder

TUTORIAL = Path(__file__).parents[1] / "docs" / "pypto.md"
TYPES = {torch.float32: ("fp32", pypto.DT_FP32), torch.bfloat16: ("bf16", pypto.DT_BF16)}


def tutorial() -> SimpleNamespace:
    names: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        for block in re.findall(r"```python\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
            exec(block, names)
    return SimpleNamespace(**names)


def case(name: str, kernel: Any, library: Any, eager: Any, *tensors: torch.Tensor) -> Case:
    on_npu = [tensor.npu() for tensor in tensors]
    contenders: dict[str, Call] = {
        "pypto": lambda: kernel(*on_npu),
        "eager": lambda: eager(*tensors),
        "library": lambda: library(*on_npu),
    }
    return Case(f"{name} {TYPES[tensors[0].dtype][0]} {list(tensors[0].shape)}", contenders)


def gated_residual(gate: torch.Tensor, up: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up * 0.5 + residual


def softmax(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(1)


def fused(function: Any, *examples: torch.Tensor) -> Any:
    """What the graph compiler makes of a function, as a bare tape, so that no cost of Dynamo's counts against it."""
    tape = TapeBuilder()
    views = [tape.input(tensor.dtype, tensor.shape, tensor.stride()) for tensor in examples]
    return Replay(tape.finish([lower_composition(tape, function, views, {})]), "npu")


def row_kernels(kernels: SimpleNamespace) -> Iterator[Case]:
    for dtype, (_, data_type) in TYPES.items():
        for shape in ((256, 1024), (4096, 1024), (1024, 3072)):
            x, up, residual = torch.randn(3, *shape).to(dtype)
            yield case("softmax", kernels.softmax, fused(softmax, x), softmax, x)
            yield case(
                "RMSNorm",
                kernels.make_rms_norm(shape[1], data_type),
                lambda x, weight: torch_npu.npu_rms_norm(x, weight)[0],
                lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
                x,
                up[0],
            )
            gated = lambda *tensors: kernels.gated_residual(*tensors, 0.5)  # noqa: E731
            library = fused(gated_residual, x, up, residual)
            yield case("gated residual", gated, library, gated_residual, x, up, residual)


def products(kernels: SimpleNamespace) -> Iterator[Case]:
    for dtype in TYPES:
        for rows, depth, columns in ((512, 512, 512), (1024, 1152, 2304)):
            a, b = torch.randn(rows, depth).to(dtype), torch.randn(depth, columns).to(dtype)
            yield case("matmul", kernels.matmul, torch.mm, torch.mm, a, b)
        for causal in (False, True):

            def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = causal) -> torch.Tensor:
                return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=causal)[0]

            kernel = lambda *tensors, causal=causal: kernels.attention(*tensors, causal)  # noqa: E731
            name = "causal attention" if causal else "attention"
            yield case(name, kernel, attend, attend, *torch.randn(3, 8, 1024, 64).to(dtype))


def overheads(kernels: SimpleNamespace) -> Iterator[Case]:
    x, weight, rows = torch.randn(4, 16), torch.randn(16), torch.tensor([2, 0])

    @pypto.frontend.jit
    def pick(x: pypto.Tensor, rows: pypto.Tensor) -> pypto.Tensor:
        return pypto.index_select(x, 0, rows)

    def decorated_again(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return kernels.make_rms_norm(16, pypto.DT_FP32)(x, weight)

    def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x, weight.shape, weight, 1e-6)

    def index(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return x.index_select(0, rows)

    yield case("add", kernels.add, torch.add, torch.add, weight, weight)
    yield case("decorated again", decorated_again, rms_norm, rms_norm, x, weight)
    yield case("checked as it runs", pick, index, index, x, rows)


def first_calls(kernels: SimpleNamespace) -> None:
    """Sizes are compiled in, so sizes that differ from run to run make the disk cache miss."""
    odd = 1001 + time.time_ns() % 997 * 4

    def compile_only(rows: int) -> None:
        x = torch.empty(1, odd).expand(rows, odd)
        kernels.softmax.prepare([x], {})[0].runner(x)

    calls: dict[str, Call] = {
        "softmax": partial(kernels.softmax, torch.randn(64, odd)),
        "matmul": partial(kernels.matmul, torch.randn(200, odd), torch.randn(odd, 300)),
        "causal attention": partial(kernels.attention, *torch.randn(3, 1, odd, 64), True),
        "compiling softmax for 16 iterations": partial(compile_only, 16 * kernels.ROWS),
        "compiling softmax for 16,000,000": partial(compile_only, 16_000_000 * kernels.ROWS),
    }
    rows = [["first call with a new shape", "time"]]
    for name, call in calls.items():
        start = time.perf_counter()
        call()
        rows.append([name, duration(time.perf_counter() - start)])
    print()
    print_table(rows)


def main() -> None:
    kernels = tutorial()
    compare("pypto: softmax, norm and pointwise", row_kernels(kernels))
    compare("pypto: matmul and attention", products(kernels))
    compare("pypto: the cost of a call", overheads(kernels))
    if not settings.check_only and settings.only in "pypto: first calls":
        first_calls(kernels)

"""The CUDA backing on a GPU: large fused kernels against measured bandwidth, and a DiT-S/2 step beside its peers.

Each contender has a process of its own with empty caches, since torch has one accelerator in a process and first calls
are timed. `--dry-run` runs the same code on the CPU at a tiny size, and its times mean nothing.
"""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.harness import Case, check, duration, measure, print_table
from foothill import activation
from foothill.runtime.build import library_path

CONTENDERS = ("foothill", "eager", "Inductor reduce-overhead")
CALLS = 20  # between two waits for the GPU


class Block(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation, self.project = torch.nn.Linear(width, 6 * width), torch.nn.Linear(width, 3 * width)
        self.out, self.widen = torch.nn.Linear(width, width), torch.nn.Linear(width, 4 * width)
        self.narrow = torch.nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
        shift, scale, gate, next_shift, next_scale, next_gate = self.modulation(F.silu(condition)).chunk(6, -1)
        q, k, v = self.project(_modulated(x, shift, scale)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + gate * self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        hidden = F.gelu(self.widen(_modulated(x, next_shift, next_scale)), approximate="tanh")
        return x + next_gate * self.narrow(hidden)


def _modulated(x: torch.Tensor, shift: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


class DiT(torch.nn.Module):
    """DiT with patches of 2, written out so that this suite needs no package but torch and Triton."""

    def __init__(self, width: int, depth: int, side: int) -> None:
        super().__init__()
        self.patches, self.labels = torch.nn.Conv2d(4, width, 2, stride=2), torch.nn.Embedding(1000, width)
        self.positions = torch.nn.Parameter(torch.randn((side // 2) ** 2, width))
        self.time = torch.nn.Sequential(torch.nn.Linear(256, width), torch.nn.SiLU(), torch.nn.Linear(width, width))
        self.blocks = torch.nn.ModuleList(Block(width) for _ in range(depth))
        self.modulation, self.out = torch.nn.Linear(width, 2 * width), torch.nn.Linear(width, 32)

    def forward(self, latent: torch.Tensor, step: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        angles = step[:, None] * torch.exp(torch.arange(128, device=step.device) * (-9.21 / 128))
        waves = torch.cat([angles.cos(), angles.sin()], -1).to(latent.dtype)
        condition = (self.time(waves) + self.labels(label))[:, None]
        x = self.patches(latent).flatten(2).transpose(1, 2) + self.positions
        for block in self.blocks:
            x = block(x, condition)
        x = self.out(_modulated(x, *self.modulation(F.silu(condition)).chunk(2, -1)))
        return F.pixel_shuffle(x.transpose(1, 2).unflatten(2, (latent.shape[2] // 2, -1)), 2)


def seconds_each(calls: dict[str, Callable[[], Any]], device: str, tiny: bool) -> dict[str, float]:
    def batch(call: Callable[[], Any]) -> None:
        for _ in range(1 if tiny else CALLS):
            call()
        torch.get_device_module(device).synchronize()

    times = measure({name: functools.partial(batch, call) for name, call in calls.items()}, 0.01 if tiny else 0.5)
    return {name: seconds / (1 if tiny else CALLS) for name, seconds in times.items()}


def step(contender: str, tiny: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    width, depth, side = (64, 1, 4) if tiny else (384, 12, 32)
    model, inputs = DiT(width, depth, side), (torch.randn(1, 4, side, side), torch.tensor([500]), torch.tensor([7]))
    expected = model(*inputs)
    device = "npu" if contender == "foothill" else "cpu" if tiny else "cuda"
    model = model.to(device, torch.float16)
    inputs = tuple(x.to(device, torch.float16 if x.is_floating_point() else None) for x in inputs)
    model(*inputs).cpu()  # loads cuBLAS and cuDNN, which is no compiler's cost
    if contender != "eager":
        mode = {"mode": "reduce-overhead"} if contender != "foothill" and not tiny else {}
        backend = _our_backend() if contender == "foothill" else "aot_eager" if tiny else "inductor"
        model = torch.compile(model, backend=backend, fullgraph=True, dynamic=False, **mode)
    call = functools.partial(model, *inputs)
    start = time.perf_counter()
    call().cpu()
    first = time.perf_counter() - start
    for _ in range(3):  # the last is a replay, for either compiler
        check(Case("DiT-S/2", {contender: call}, expected, 2e-2))
    return {"first": first, "step": seconds_each({"step": call}, device, tiny)["step"]}


def _our_backend() -> Any:
    from mindiesd.compilation import MindieSDBackend

    return MindieSDBackend()


def kernels(tiny: bool) -> list[list[str]]:
    """Bandwidth is the better of torch's copy and its addition, in the same rounds."""
    from benchmarks import fusion

    shape, rows = (4, 64) if tiny else (16384, 4096), [["kernel", "time", "GB/s", "of measured bandwidth"]]
    for dtype in (torch.float32, torch.bfloat16):
        a, b, out = (torch.randn(shape, dtype=dtype, device="npu") for _ in range(3))
        peers = {"copy": functools.partial(out.copy_, a), "add": functools.partial(torch.add, a, b, out=out)}
        for function, whole in fusion.WORK.items():
            name = f"{function.__name__} {str(dtype).removeprefix('torch.')}"
            count = function.__code__.co_argcount
            operands = [torch.randn(shape[i >= whole :], dtype=dtype, device="npu") for i in range(count)]
            call = functools.partial(fusion.compiled(function, _our_backend()), *operands)
            sample = [x[::97].cpu().double() if x.ndim == 2 else x.cpu().double() for x in operands]
            check(Case(name, {"foothill": lambda call=call: call()[::97]}, function(*sample)))
            times = seconds_each({"ours": call, **peers}, "npu", tiny)
            rate, peak = (whole + 1) / times["ours"], max(2 / times["copy"], 3 / times["add"])
            rows.append([name, duration(times["ours"]), f"{rate * a.nbytes / 1e9:.0f}", f"{rate / peak:.0%}"])
    return rows


def in_process(job: str, tiny: bool) -> Any:
    is_ours = job in ("foothill", "kernels")
    with tempfile.TemporaryDirectory() as folder:
        settings = {f"{name}_CACHE_DIR": f"{folder}/{name}" for name in ("FOOTHILL", "TRITON", "TORCHINDUCTOR")}
        settings |= {"FOOTHILL": "on" if is_ours else "off", "FOOTHILL_BACKING": "cpu" if tiny else "cuda"}
        if is_ours:  # the glue is built once for a machine, not for a model
            Path(folder, "FOOTHILL").mkdir(0o700)
            (glue := Path(folder, "FOOTHILL/glue")).mkdir(0o700)
            shutil.copy(library_path(), glue)
        command = [sys.executable, "-m", __spec__.name, "--job", job, f"{folder}/answer", *["--dry-run"] * tiny]
        if subprocess.run(command, env=os.environ | settings).returncode:
            sys.exit(f"the run of {job} failed")
        return torch.load(f"{folder}/answer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    tiny = arguments.dry_run
    if arguments.job:
        job, answer = arguments.job
        if job in ("foothill", "kernels"):
            activation.install()
            import torch_npu  # noqa: F401
        with torch.no_grad():
            return torch.save(kernels(tiny) if job == "kernels" else step(job, tiny), answer)
    if not tiny and not torch.cuda.is_available():
        sys.exit("torch finds no NVIDIA GPU. `--dry-run` checks this suite's code on the CPU.")
    place = "a dry run on the CPU" if tiny else torch.cuda.get_device_name()
    print(f"\n## Large fused kernels ({place})\n", flush=True)
    print_table(in_process("kernels", tiny))
    print(f"\n## One step of DiT-S/2, float16, batch 1 ({place})\n", flush=True)
    results = {contender: in_process(contender, tiny) for contender in CONTENDERS}
    rows = [["contender", "step", "over foothill's", "first call", "over foothill's"]]
    for contender, times in results.items():
        cells = [(duration(times[key]), f"{times[key] / results['foothill'][key]:.2f}×") for key in ("step", "first")]
        rows.append([contender, *cells[0], *cells[1]])
    print_table(rows)


if __name__ == "__main__":
    main()

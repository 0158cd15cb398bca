"""Peak memory of long attention, and of compiled models. It needs foothill's `bench` extra."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from mindiesd.compilation import MindieSDBackend

from benchmarks.harness import Call, print_table, selected

DOWNLOADS = True  # its packages
LENGTHS = (4096, 8192, 16384)
HEADS, HEAD_SIZE = 4, 64


def _megabytes(count: int) -> str:
    return f"{count / 1e6:.0f} MB"


def _resident_growth(call: Call) -> int:
    """Of the whole process, so that the kernels' scratch memory counts too."""

    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    torch.npu.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    call()
    return peak() - before


def _attention_row(tokens: int) -> list[str]:
    operands = [torch.randn(1, HEADS, tokens, HEAD_SIZE).npu().requires_grad_() for _ in range(3)]

    def forward() -> torch.Tensor:
        return F.scaled_dot_product_attention(*operands, is_causal=True)

    growths = map(_resident_growth, (forward, lambda: torch.autograd.grad(forward(), operands, operands[0])))
    return [str(tokens), *map(_megabytes, (*growths, 4 * HEADS * tokens**2))]


def _weights_and_peaks(model: torch.nn.Module, step: Callable[[Any], object]) -> list[str]:
    """The peaks are those of `step` on the model as it is, and compiled."""
    torch.compiler.reset()
    counts = [sum(parameter.nbytes for parameter in model.parameters())]
    for forward in (model, torch.compile(model, backend=MindieSDBackend(), fullgraph=True)):
        gc.collect()
        torch.npu.reset_peak_memory_stats()
        for _ in range(2):
            step(forward)
            model.zero_grad()
        counts.append(torch.npu.max_memory_allocated())
    return list(map(_megabytes, counts))


@torch.no_grad()
def _unet_row(dtype: torch.dtype) -> list[str]:
    from benchmarks import _zoo

    model, (image, time) = _zoo.unet()
    inputs = image.to("npu", dtype), time.npu()
    peaks = _weights_and_peaks(model.eval().to("npu", dtype), lambda forward: forward(*inputs))
    return [str(dtype).removeprefix("torch."), *peaks]


def _training_row(texts: int) -> list[str]:
    from benchmarks import _zoo

    model, inputs = _zoo.training()
    model, inputs = model.eval().npu(), [torch.cat([tensor] * (texts // len(tensor))).npu() for tensor in inputs]
    return [str(texts), *_weights_and_peaks(model, lambda forward: forward(*inputs).backward())]


def main() -> None:
    if selected(title := f"Causal attention in float32, {HEADS} heads of {HEAD_SIZE}: growth of the process"):
        print(f"\n## {title}\n")
        _attention_row(256)  # compiles the kernels
        print_table([["tokens", "forward", "with gradients", "the scores would take"], *map(_attention_row, LENGTHS)])
    if selected(title := "BERT training step: peak memory of the device"):
        print(f"\n## {title}\n")
        print_table([["texts of 64 tokens", "weights", "eager", "compiled"], *map(_training_row, (8, 64))])
    if selected(title := "DDPM UNet: peak memory of the device"):
        print(f"\n## {title}\n")
        print_table([["type", "weights", "eager", "compiled"], *map(_unet_row, (torch.float32, torch.float16))])

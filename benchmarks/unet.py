"""One step of the google/ddpm-cifar10-32 UNet, compiled, beside eager and Inductor on the CPU.

The first calls are cold if FOOTHILL_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR name empty folders.
"""

import copy
import functools
import time

import torch
from mindiesd.compilation import MindieSDBackend

from benchmarks.harness import Case, compare, duration

DOWNLOADS = True


def step(model, sample, timestep):
    return model(sample, timestep).sample


@torch.no_grad()
def main() -> None:
    from diffusers import UNet2DModel

    model = UNet2DModel.from_pretrained("google/ddpm-cifar10-32").eval()
    torch.manual_seed(0)
    inputs = (torch.randn(1, 3, 32, 32), torch.tensor(500))
    on_npu = torch.compile(copy.deepcopy(model).npu(), backend=MindieSDBackend(), fullgraph=True)
    contenders = {
        "foothill": functools.partial(step, on_npu, *(tensor.npu() for tensor in inputs)),
        "eager": functools.partial(step, model, *inputs),
        "Inductor": functools.partial(step, torch.compile(model, fullgraph=True), *inputs),
    }
    for name in ("foothill", "Inductor"):
        start = time.perf_counter()
        contenders[name]()
        print(f"first call of {name}: {duration(time.perf_counter() - start)}", flush=True)
    compare("DDPM UNet", [Case("float32, batch 1", contenders, work=(12.1, "GFLOP"))], seconds=1)

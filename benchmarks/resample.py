"""`F.interpolate` and `upsample_linear1d`, called eagerly on the device."""

import functools
from collections.abc import Iterator

import ops_multimodal_fusion  # noqa: F401
import torch
import torch.nn.functional as F

from benchmarks.harness import Case, compare

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The outputs have from 16 K to 16 M elements.
WORK = (
    ("linear", (2, 8, 1024), 2),
    ("linear", (8, 64, 4096), 2),
    ("linear", (3, 37, 1531), 1.7),
    ("nearest", (1, 256, 16, 16), 2),
    ("bilinear", (1, 3, 481, 643), 0.6),
    ("bilinear", (4, 64, 128, 128), 2),
    ("bicubic", (2, 3, 199, 251), 2.3),
    ("trilinear", (1, 8, 15, 33, 31), 2),
)


def cases() -> Iterator[Case]:
    for mode, shape, factor in WORK:
        for dtype in DTYPES:
            x = torch.randn(shape).to(dtype)
            on_device = x.npu()

            def eager(x: torch.Tensor, mode: str = mode, factor: float = factor) -> torch.Tensor:
                return F.interpolate(x, scale_factor=factor, mode=mode)

            ours = functools.partial(eager, on_device)
            if mode == "linear":
                operator = torch.ops.ops_multimodal_fusion.upsample_linear1d
                ours = functools.partial(operator, on_device, int(shape[-1] * factor), False, factor)
            torch.compiler.reset()
            inductor = torch.compile(eager, dynamic=False)
            contenders = {
                "foothill": ours,
                "eager": functools.partial(eager, x),
                "Inductor": functools.partial(inductor, x),
            }
            name = f"{mode} ×{factor}, {str(dtype).removeprefix('torch.')}, {'×'.join(map(str, shape))}"
            yield Case(name, contenders, expected=eager(x.float()), tolerance=1e-3 if dtype == torch.float32 else None)


def main() -> None:
    compare("Resampling", cases())

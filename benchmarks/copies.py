"""Transposing copies and format conversions of a million elements or more."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch_npu

from benchmarks.harness import Case, compare
from foothill.runtime.storage import backing_alias

Function = Callable[[torch.Tensor], torch.Tensor]
PERMUTATIONS = (
    ((1024, 1024), (1, 0), torch.float32),
    ((1531, 2049), (1, 0), torch.float16),
    ((4096, 4096), (1, 0), torch.bfloat16),
    ((8, 64, 56, 56), (0, 2, 3, 1), torch.float32),
    ((4, 128, 128, 64), (0, 3, 1, 2), torch.float16),
    ((4, 1024, 16, 64), (0, 2, 1, 3), torch.bfloat16),
)
# The same bytes as the format, written as torch would write them.
FORMATS: tuple[tuple[str, tuple[int, ...], torch.dtype, Function], ...] = (
    ("FRACTAL_NZ", (1024, 1024), torch.float16, lambda x: x.unflatten(1, (-1, 16)).transpose(0, 1)),
    ("FRACTAL_NZ", (4096, 4096), torch.float16, lambda x: x.unflatten(1, (-1, 16)).transpose(0, 1)),
    ("FRACTAL_NZ", (2048, 2048), torch.int8, lambda x: x.unflatten(1, (-1, 32)).transpose(0, 1)),
    ("NC1HWC0", (8, 64, 56, 56), torch.float16, lambda x: x.unflatten(1, (-1, 16)).permute(0, 1, 3, 4, 2)),
    ("FRACTAL_Z", (512, 512, 3, 3), torch.float32, lambda x: x.unflatten(1, (-1, 16)).permute(1, 3, 4, 0, 2)),
)


def _case(name: str, x: torch.Tensor, ours: Callable[[], torch.Tensor], view: Function) -> Case:
    def eager(x: torch.Tensor) -> torch.Tensor:
        return view(x).contiguous()

    torch.compiler.reset()
    peers = {"eager": eager, "Inductor": torch.compile(eager, dynamic=False)}
    contenders = {"foothill": ours, **{peer: functools.partial(call, x) for peer, call in peers.items()}}
    name = f"{name}, {str(x.dtype).removeprefix('torch.')}, {'×'.join(map(str, x.shape))}"
    return Case(name, contenders, tolerance=0, work=(2 * x.nbytes / 1e9, "GB"))


def _cast(x: torch.Tensor, code: int, physical: torch.Size, strides: tuple[int, ...]) -> torch.Tensor:
    return backing_alias(torch_npu.npu_format_cast(x, code)).as_strided(physical, strides)


def cases() -> Iterator[Case]:
    for shape, order, dtype in PERMUTATIONS:
        x = torch.randn(shape).to(dtype)
        view = functools.partial(torch.permute, dims=order)
        yield _case(f"permute{order}", x, view(x.npu()).contiguous, view)
    for name, shape, dtype, tile in FORMATS:
        x = (torch.randn(shape) * 20).to(dtype)
        tiles = tile(x).contiguous()
        ours = functools.partial(_cast, x.npu(), torch_npu.Format[name], tiles.shape, tiles.stride())
        yield _case(f"to {name}", x, ours, tile)


def main() -> None:
    compare("Transposes and formats", cases())

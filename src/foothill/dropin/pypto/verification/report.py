"""Finding the elements that differ from golden data, and saying where they came from."""

from __future__ import annotations

import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from pypto.errors import quoted
from pypto.verification.settings import Options

from foothill.kernel import ir

_RTOL = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_MARKS = ".X?"
_COLOURS = torch.tensor([[225, 225, 225], [200, 30, 30], [40, 90, 220]], dtype=torch.uint8, device="cpu")
TEXT_SIZE, IMAGE_SIZE = (16, 64), (512, 512)  # rows and columns


def differing(got: torch.Tensor, want: torch.Tensor, options: Options) -> torch.Tensor:
    """NaN agrees with NaN alone. By default, an element may be off by `rtol` of itself and of a typical element."""
    if not want.is_floating_point():
        return got != want
    rtol, atol = _RTOL[want.dtype] if options.rtol is None else options.rtol, options.atol
    if atol is None:
        sizes = want.double().abs()
        sizes = sizes[sizes.isfinite() & (sizes > 0)]
        atol = rtol * float(sizes.median()) if len(sizes) else 0.0
    return ~torch.isclose(got.double(), want.double(), rtol, atol, equal_nan=True)


@dataclass
class Mismatch:
    tensor: str
    got: torch.Tensor
    want: torch.Tensor
    wrong: torch.Tensor  # includes the elements that are unwritten
    unwritten: torch.Tensor
    source: ir.Source | None = None  # of the statement that wrote the worst element
    iteration: str = ""

    @property
    def count(self) -> int:
        return int(self.wrong.sum())

    @property
    def worst(self) -> tuple[int, ...]:
        """The position of the largest error, among the elements that were written if any of those is wrong."""
        written = self.wrong & ~self.unwritten
        error = (self.got.double() - self.want.double()).abs().nan_to_num(math.inf, math.inf)
        flat = int(error.masked_fill(~(written if written.any() else self.wrong), -1).argmax())
        return tuple(flat // math.prod(error.shape[axis + 1 :]) % size for axis, size in enumerate(error.shape))

    def __str__(self) -> str:
        lines = [f"{self.tensor}: {self.count} of {self.wrong.numel()} elements differ, within {_box(self.wrong)}."]
        if self.unwritten.any():
            lines.append(f"{int(self.unwritten.sum())} of them were never written, within {_box(self.unwritten)}.")
        if not self.unwritten[worst := self.worst]:
            got, want = (
                f"{v:.7g}" if isinstance(v := side[worst].item(), float) else v for side in (self.got, self.want)
            )
            lines.append(f"The worst is at {list(worst)}: got {got}, expected {want}.")
        if self.source:
            lines.append(f"It was written at {self.source}{self.iteration}:{quoted(self.source)}")
        return "\n".join(lines)

    def picture(self) -> str:
        """The last axis runs across, and the others down. X is wrong and ? was never written."""
        return "\n".join("".join(_MARKS[cell] for cell in row) for row in self._cells(TEXT_SIZE).tolist())

    def draw(self, path: Path) -> None:
        """The same as a PNG image, in which red is wrong and blue was never written."""
        cells = self._cells(IMAGE_SIZE)
        for axis, most in enumerate(IMAGE_SIZE):
            cells = cells.repeat_interleave(min(most // cells.shape[axis], 16), axis)
        rows = b"".join(b"\0" + row.tobytes() for row in _COLOURS[cells].numpy())
        header = struct.pack(">IIBBBBB", cells.shape[1], cells.shape[0], 8, 2, 0, 0, 0)  # 8-bit RGB
        chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
        framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
        with open(path, "wb") as file:
            file.write(b"\x89PNG\r\n\x1a\n" + b"".join(framed))

    def _cells(self, most: tuple[int, int]) -> torch.Tensor:
        kinds = (self.wrong.float() + self.unwritten.float()).reshape(1, -1, (self.wrong.shape or (1,))[-1])
        size = [min(pair) for pair in zip(kinds.shape[1:], most, strict=True)]
        return torch.nn.functional.adaptive_max_pool2d(kinds, size)[0].long()


def _box(marked: torch.Tensor) -> str:
    spans = []
    for axis in range(marked.ndim):
        along = marked.movedim(axis, 0).reshape(marked.shape[axis], -1).any(1).nonzero()
        spans.append(f"{int(along[0])}:{int(along[-1]) + 1}")
    return f"[{', '.join(spans)}]"


class VerifyError(ir.KernelError, AssertionError):
    """`stage` is the first that went wrong: "as traced", the name of a pass, or "native"."""

    def __init__(self, message: str, stage: str = "", mismatches: list[Mismatch] | None = None) -> None:
        super().__init__(message)
        self.stage, self.mismatches = stage, mismatches or []
        self.source = self.mismatches[0].source if self.mismatches else None

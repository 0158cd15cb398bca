"""The Python text of a Triton kernel, written one assignment at a time."""

import contextlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch


class Term(NamedTuple):
    """A variable of the kernel: a scalar, or a block whose axes broadcast."""

    name: str
    dtype: torch.dtype

    def __str__(self) -> str:
        return self.name


def stored_type(dtype: torch.dtype) -> torch.dtype:
    """bfloat16 travels as its bits, since Triton's interpreter does not round to it."""
    return {torch.bool: torch.uint8, torch.bfloat16: torch.int16}.get(dtype, dtype)


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{str(stored_type(dtype)).removeprefix('torch.')}"


def float64_bits(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1
        self._names = 0

    def emit(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    def let(self, expression: str, dtype: torch.dtype) -> Term:
        self._names += 1
        self.emit(f"t{self._names} = {expression}")
        return Term(f"t{self._names}", dtype)

    def constant(self, value: bool | int | float, dtype: torch.dtype = torch.int64) -> Term:
        """Floats go by their bits, which keeps NaN, infinity and the sign of zero."""
        if not dtype.is_floating_point:
            wrapped = bool(value) if dtype == torch.bool else np.int64(value).astype(str(dtype).removeprefix("torch."))
            return self.let(f"tl.full([], {int(wrapped)}, {type_name(dtype)})", dtype)
        if dtype == torch.float64:
            return self.let(f"{self.constant(float64_bits(value))}.to(tl.float64, bitcast=True)", dtype)
        with np.errstate(over="ignore"):
            bits = self.constant(int(np.float32(value).view(np.int32)), torch.int32)
        return self.cast(self.let(f"{bits}.to(tl.float32, bitcast=True)", torch.float32), dtype)

    def cast(self, x: Term, dtype: torch.dtype) -> Term:
        if x.dtype == dtype:
            return x
        if x.dtype == torch.bfloat16:
            return self.cast(self.let(f"({x}.to(tl.int32) << 16).to(tl.float32, bitcast=True)", torch.float32), dtype)
        if dtype == torch.bool:
            return self.let(f"{x} != 0", dtype)
        if dtype in (torch.float16, torch.bfloat16):
            x = self.cast(x, torch.float32)
        if dtype == torch.bfloat16:
            bits = self.let(f"{x}.to(tl.int32, bitcast=True)", torch.int32)
            rounded = f"({bits} + 0x7FFF + (({bits} >> 16) & 1)) >> 16"
            return self.let(f"tl.where({x} != {x}, 0x7FC0, {rounded}).to(tl.int16)", dtype)
        if x.dtype.is_floating_point and not dtype.is_floating_point and dtype.itemsize < 4:
            x = self.cast(x, torch.int32)
        return self.let(f"{x}.to({type_name(dtype)})", dtype)

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.emit(header)
        self._depth += 1
        length = len(self.lines)
        yield
        if len(self.lines) == length:
            self.emit("pass")
        self._depth -= 1

    @contextlib.contextmanager
    def loop(self, start: Term, stop: Term, step: Term | int) -> Iterator[Term]:
        """A `while`, since the interpreter's `range` does not take a kernel's scalars under every NumPy."""
        counter = self.let(str(start), torch.int64)
        with self.block(f"while {counter} < {stop}:"):
            yield counter
            self.emit(f"{counter} = {counter} + {step}")

"""LLVM's textual IR, written one instruction at a time. llvmlite's own builder is several times slower."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_type_hints

import numpy as np
import torch

from foothill.kernel.llvm.processor import Processor

# Half types travel as their bits, and only a cast gives them a meaning.
_ELEMENTS = {torch.bool: "i1", torch.float32: "float", torch.float64: "double"}


def type_name(dtype: torch.dtype, lanes: int = 1) -> str:
    element = _ELEMENTS.get(dtype) or f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Reg(NamedTuple):
    """An LLVM value. With one lane it is a scalar, and stands for the same value in every lane."""

    name: str
    dtype: torch.dtype
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def _float_literal(value: float, dtype: torch.dtype) -> str:
    """Rounded without torch, since a kernel may be compiled under any dispatch mode."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
        if dtype == torch.float16:
            return str(np.float16(single).view(np.int16))
    if dtype == torch.bfloat16:
        bits = int(single.view(np.int32))
        return str(0x7FC0 if np.isnan(single) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return "0x" + struct.pack(">d", float(single) if dtype == torch.float32 else value).hex()


def constant(value: bool | int | float, dtype: torch.dtype = torch.int64, lanes: int = 1) -> Reg:
    if dtype.is_floating_point:
        text = _float_literal(value, dtype)
    else:
        half = 1 << (8 * dtype.itemsize - 1)
        text = str(bool(value)).lower() if dtype == torch.bool else str((int(value) + half) % (2 * half) - half)
    return Reg(text if lanes == 1 else f"splat ({type_name(dtype)} {text})", dtype, lanes)


def vector(values: Sequence[int], dtype: torch.dtype = torch.int32) -> Reg:
    return Reg(f"<{', '.join(str(constant(value, dtype)) for value in values)}>", dtype, len(values))


class Cell:
    """A variable, which LLVM keeps in a register."""

    def __init__(self, asm: Assembly, initial: Reg) -> None:
        self._asm, self._like = asm, initial
        self._address = asm.stack(initial.type)
        self.set(initial)

    def get(self) -> Reg:
        return self._asm.value(f"load {self._like.type}, ptr {self._address}", self._like.dtype, self._like.lanes)

    def set(self, value: Reg) -> None:
        self._asm.emit(f"store {value}, ptr {self._address}")


class Assembly:
    """The body of one function. Addresses are plain names, as LLVM's pointers have no element type."""

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._names = 0

    def text(self, signature: str) -> str:
        body = [*self._stack, *self._lines, "ret void"]
        return "\n".join([*self._declarations, f"define void {signature} nounwind {{", *body, "}"])

    def declare(self, function: str, parameters: str) -> str:
        """Make a function of the process known. Intrinsics need no declaration."""
        self._declarations[f"declare {function}({parameters}) nounwind"] = None
        return function

    def parameters(self, kind: Any) -> Any:
        """A routine's own parameters, as a named tuple whose fields are int64 registers or, for a str, addresses."""
        fields = get_type_hints(kind).items()
        return kind(*(f"%{name}" if hint is str else Reg(f"%{name}", torch.int64) for name, hint in fields))

    def call_text(self, routine: str, arguments: Sequence[Reg | str]) -> str:
        return f"@{routine}({', '.join(f'ptr {item}' if isinstance(item, str) else str(item) for item in arguments)})"

    def call(self, routine: str, arguments: Sequence[Reg | str]) -> None:
        self.declare(f"void @{routine}", ", ".join("ptr" if isinstance(item, str) else item.type for item in arguments))
        self.emit(f"call void {self.call_text(routine, arguments)}")

    def _fresh(self) -> str:
        self._names += 1
        return f"t{self._names}"

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def named(self, instruction: str) -> str:
        name = "%" + self._fresh()
        self.emit(f"{name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: torch.dtype, lanes: int = 1) -> Reg:
        return Reg(self.named(instruction), dtype, lanes)

    def stack(self, kind: str) -> str:
        name = "%" + self._fresh()
        self._stack.append(f"{name} = alloca {kind}")
        return name

    def intrinsic(self, name: str, dtype: torch.dtype, lanes: int, *args: Reg | str) -> Reg:
        return self.value(f"call {type_name(dtype, lanes)} @llvm.{name}({', '.join(map(str, args))})", dtype, lanes)

    def splat(self, value: Reg, lanes: int) -> Reg:
        if value.lanes == lanes:
            return value
        if not value.name.startswith("%"):
            return Reg(f"splat ({value})", value.dtype, lanes)
        kind = type_name(value.dtype, lanes)
        first = self.value(f"insertelement {kind} poison, {value}, i32 0", value.dtype, lanes)
        return self.shuffle(first, first, [0] * lanes)

    def level(self, *values: Reg | int | float) -> list[Reg]:
        """The values with one number of lanes. Python numbers take the type of the first register."""
        registers = [value for value in values if isinstance(value, Reg)]
        lanes = max(register.lanes for register in registers)
        return [self.splat(v, lanes) if isinstance(v, Reg) else constant(v, registers[0].dtype, lanes) for v in values]

    def binary(self, opcode: str, left: Reg | int | float, right: Reg | int | float) -> Reg:
        a, b = self.level(left, right)
        dtype = torch.bool if opcode.startswith(("icmp", "fcmp")) else a.dtype
        return self.value(f"{opcode} {a}, {b.name}", dtype, a.lanes)

    def minimum(self, left: Reg, right: Reg | int) -> Reg:
        return self.intrinsic("smin", left.dtype, left.lanes, *self.level(left, right))

    def maximum(self, left: Reg, right: Reg | int) -> Reg:
        return self.intrinsic("smax", left.dtype, left.lanes, *self.level(left, right))

    def select(self, test: Reg, if_true: Reg | int | float, if_false: Reg | int | float) -> Reg:
        test, a, b = self.level(test, *self.level(if_true, if_false))
        return self.value(f"select {test}, {a}, {b}", a.dtype, a.lanes)

    def convert(self, opcode: str, value: Reg, dtype: torch.dtype, lanes: int | None = None) -> Reg:
        lanes = lanes or value.lanes
        return self.value(f"{opcode} {value} to {type_name(dtype, lanes)}", dtype, lanes)

    def shuffle(self, first: Reg, second: Reg, picks: Sequence[int]) -> Reg:
        """Lanes of two vectors, numbered through both."""
        if len(picks) == 1:
            source = second if picks[0] >= first.lanes else first
            return self.value(f"extractelement {source}, i32 {picks[0] % first.lanes}", first.dtype)
        return self.value(f"shufflevector {first}, {second}, {vector(picks)}", first.dtype, len(picks))

    def part(self, value: Reg, start: int, lanes: int) -> Reg:
        return value if value.lanes == 1 else self.shuffle(value, value, range(start, start + lanes))

    def any(self, mask: Reg) -> Reg:
        return mask if mask.lanes == 1 else self.intrinsic("vector.reduce.or", torch.bool, 1, mask)

    def first_lanes(self, count: Reg, lanes: int) -> Reg:
        """The mask of the lanes below `count`, which may be any int64."""
        capped = self.intrinsic("smin", torch.int64, 1, count, constant(lanes))
        capped = self.intrinsic("smax", torch.int64, 1, capped, constant(0))
        if self.processor.name == "avx512" and lanes < 64:  # masks are integers there
            bits = self.binary("sub", self.binary("shl", 1, capped), 1)
            narrow = self.named(f"trunc {bits} to i{lanes}")
            return self.value(f"bitcast i{lanes} {narrow} to <{lanes} x i1>", torch.bool, lanes)
        return self.binary("icmp slt", vector(range(lanes)), self.convert("trunc", capped, torch.int32))

    def advance(self, address: str, elements: Reg, dtype: torch.dtype) -> str:
        """The address, or the vector of addresses, that lies `elements` further on."""
        return self.named(f"getelementptr i{8 * dtype.itemsize}, ptr {address}, {elements}")

    @contextlib.contextmanager
    def when(self, test: Reg) -> Iterator[None]:
        body, after = self._fresh(), self._fresh()
        self.emit(f"br {test}, label %{body}, label %{after}\n{body}:")
        yield
        self.emit(f"br label %{after}\n{after}:")

    @contextlib.contextmanager
    def loop(self, start: Reg, stop: Reg, step: int = 1) -> Iterator[Reg]:
        counter = Cell(self, start)
        head = self._fresh()
        self.emit(f"br label %{head}\n{head}:")
        index = counter.get()
        body, after = self._fresh(), self._fresh()
        self.emit(f"br {self.binary('icmp slt', index, stop)}, label %{body}, label %{after}\n{body}:")
        yield index
        counter.set(self.binary("add nsw", index, step))
        self.emit(f"br label %{head}\n{after}:")

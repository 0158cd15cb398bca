"""The routine that lays a right operand out in panels: [panel][group of the depth][column][element of the group].

The last group is filled with zeros. Past the last column a panel holds anything, since those sums are never stored.
"""

from typing import NamedTuple

import torch

from foothill.kernel.llvm import products
from foothill.kernel.llvm.access import prefetch, read, write
from foothill.kernel.llvm.arithmetic import join
from foothill.kernel.llvm.assembly import Assembly, Reg, constant
from foothill.kernel.llvm.processor import Processor
from foothill.kernel.llvm.transpose import BITS, transposed

ROWS_AHEAD = 16  # a panel takes too little of each row for the processor to see the next one coming
_ZERO = constant(0)


class Operands(NamedTuple):
    """The routine's arguments. A str is an address, and strides count elements."""

    depth: Reg
    columns: Reg
    source: str
    stride: Reg  # of the source's axis that is not dense
    target: str
    target_panel: Reg


class Pack(NamedTuple):
    itemsize: int
    group: int
    dense_depth: bool  # whether the source is dense along the depth, or else along the columns
    narrows: bool = False  # whether rows of float32 become pairs of bfloat16

    @property
    def name(self) -> str:
        return (
            f"pack.{self.group}x{self.itemsize}.{'columns' if self.dense_depth else 'rows'}{'.narrow' * self.narrows}"
        )

    def module(self, processor: Processor) -> str:
        asm = Assembly(processor)
        given = asm.parameters(Operands)
        (self._emit_from_columns if self.dense_depth else self._emit_from_rows)(asm, given)
        return asm.text(asm.call_text(self.name, given))

    def _write_at(self, asm: Assembly, given: Operands, step: Reg, column: Reg) -> str:
        width = products.panel_width(asm.processor)
        panel = asm.binary("mul", asm.binary("udiv", column, width), given.target_panel)
        within = asm.binary("add", asm.binary("mul", step, width), asm.binary("urem", column, width))
        return asm.advance(given.target, asm.binary("add", panel, asm.binary("mul", within, self.group)), self._dtype)

    def _read_at(self, asm: Assembly, given: Operands, line: Reg, along: Reg) -> str:
        offset = asm.binary("add", asm.binary("mul", line, given.stride), along)
        return asm.advance(given.source, offset, self._source_dtype)

    @property
    def _source_dtype(self) -> torch.dtype:
        return torch.float32 if self.narrows else self._dtype

    @property
    def _dtype(self) -> torch.dtype:
        return BITS[self.itemsize]

    def _emit_from_rows(self, asm: Assembly, given: Operands) -> None:
        lanes, group = asm.processor.lanes, self.group

        def interleave(row: Reg, column: Reg, count: Reg | None) -> None:
            parts = []
            for line in (asm.binary("add", row, i) for i in range(group)):
                inside = asm.binary("icmp slt", line, given.depth)
                address = self._read_at(asm, given, asm.select(inside, line, row), column)
                prefetch(asm, asm.advance(address, asm.binary("mul", given.stride, ROWS_AHEAD), self._source_dtype))
                mask = None if count is None else asm.first_lanes(count, lanes)
                parts.append(asm.select(inside, read(asm, address, self._source_dtype, lanes, mask), 0))
            joined = _narrowed(asm, *parts) if self.narrows else join(asm, parts)
            mixed = asm.shuffle(joined, joined, [i * lanes + lane for lane in range(lanes) for i in range(group)])
            write(asm, self._write_at(asm, given, asm.binary("udiv", row, group), column), mixed, None)

        whole = asm.binary("and", given.columns, -lanes)
        with asm.loop(_ZERO, given.depth, group) as row:
            with asm.loop(_ZERO, whole, lanes) as column:
                interleave(row, column, None)
            with asm.when(asm.binary("icmp slt", asm.maximum(whole, 0), given.columns)):
                interleave(row, whole, asm.binary("sub", given.columns, whole))

    def _emit_from_columns(self, asm: Assembly, given: Operands) -> None:
        lanes, group = asm.processor.lanes, self.group
        span, unit = lanes * group, BITS[self.itemsize * group]
        row_length = products.panel_width(asm.processor)

        def transpose(lines: list[Reg], row: Reg, count: Reg | None) -> None:
            mask = None if count is None else asm.first_lanes(count, span)
            loaded = []
            for line in lines:
                address = self._read_at(asm, given, line, row)
                prefetch(asm, asm.advance(address, asm.binary("mul", given.stride, lanes), self._dtype))
                loaded.append(asm.convert("bitcast", read(asm, address, self._dtype, span, mask), unit, lanes))
            first = self._write_at(asm, given, asm.binary("udiv", row, group), lines[0])
            for i, value in enumerate(transposed(asm, loaded)):
                with asm.when(
                    constant(True, torch.bool) if count is None else asm.binary("icmp sgt", count, i * group)
                ):
                    write(asm, asm.advance(first, constant(i * row_length), unit), value, None)

        whole, last = asm.binary("and", given.depth, -span), asm.binary("sub", given.columns, 1)
        with asm.loop(_ZERO, given.columns, lanes) as column:
            lines = [asm.minimum(asm.binary("add", column, i), last) for i in range(lanes)]
            with asm.loop(_ZERO, whole, span) as row:
                transpose(lines, row, None)
            with asm.when(asm.binary("icmp slt", asm.maximum(whole, 0), given.depth)):
                transpose(lines, whole, asm.binary("sub", given.depth, whole))


def _narrowed(asm: Assembly, first: Reg, second: Reg) -> Reg:
    """Both in bfloat16. This instruction flushes subnormal numbers, but so does the one that reads the panels."""
    kind = f"<{2 * first.lanes} x bfloat>"
    both = asm.named(f"call {kind} @llvm.x86.avx512bf16.cvtne2ps2bf16.512({second}, {first})")
    return asm.value(f"bitcast {kind} {both} to <{2 * first.lanes} x i16>", torch.int16, 2 * first.lanes)

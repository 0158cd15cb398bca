"""Copies between windows that are dense along different axes, a square of vectors at a time."""

import torch

from foothill.kernel import ir
from foothill.kernel.llvm.access import prefetch, read, write
from foothill.kernel.llvm.assembly import Assembly, Reg, constant
from foothill.kernel.llvm.evaluate import ZERO, Evaluator
from foothill.kernel.lowering.layouts import dense_axis

AHEAD_BYTES = 512
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def emit_transposing_copy(code: Evaluator, source: ir.Window, target: ir.Window) -> None:
    asm = code.asm
    along, across = dense_axis(source), dense_axis(target)
    assert along is not None and across is not None
    dtype = BITS[target.buffer.dtype.itemsize]
    side = asm.processor.lanes // 2 if dtype.itemsize == 8 else asm.processor.lanes
    columns, rows = code.dim(target.shape[along]), code.dim(target.shape[across])
    source_step, target_step = code.dim(source.strides[across]), code.dim(target.strides[along])

    def square(point: list[Reg], height: Reg | None, width: Reg | None) -> None:
        """`height` vectors of `width` elements become `width` vectors of `height`. None is the full side."""

        first = code.address(source, point)
        # Past the last row the last is read again, which is cheaper than a mask for each.
        lines = [constant(i) if height is None else asm.minimum(asm.binary("sub", height, 1), i) for i in range(side)]
        addresses = [asm.advance(first, asm.binary("mul", source_step, line), dtype) for line in lines]
        read_mask, write_mask = (count and asm.first_lanes(count, side) for count in (width, height))
        first = code.address(target, point)
        for i, value in enumerate(transposed(asm, [read(asm, at, dtype, side, read_mask) for at in addresses])):
            with asm.when(constant(True, torch.bool) if width is None else asm.binary("icmp sgt", width, i)):
                write(asm, asm.advance(first, asm.binary("mul", target_step, i), dtype), value, write_mask)

    outer = [1 if axis in (along, across) else size for axis, size in enumerate(target.shape)]
    with code.loops(outer) as point, code.loop(ZERO, columns, side) as column, code.loop(ZERO, rows, side) as row:
        point[along], point[across] = column, row
        height, width = asm.binary("sub", rows, row), asm.binary("sub", columns, column)
        whole = asm.binary("and", asm.binary("icmp sge", height, side), asm.binary("icmp sge", width, side))
        with code.when(whole):
            square(point, None, None)
        with code.when(asm.binary("xor", whole, True)):
            # Masked accesses do not set the processor's own prefetching going.
            for window, step in ((source, source_step), (target, target_step)):
                ahead = asm.advance(code.address(window, point), constant(AHEAD_BYTES), torch.uint8)
                for i in range(side):
                    prefetch(asm, asm.advance(ahead, asm.binary("mul", step, i), dtype))
            square(point, height, width)


def transposed(asm: Assembly, rows: list[Reg]) -> list[Reg]:
    """Transpose a square by swapping ever larger blocks across the diagonal."""
    rows, side = list(rows), len(rows)
    for block in (1 << level for level in range(side.bit_length() - 1)):
        upper = [side + lane - block if lane & block else lane for lane in range(side)]
        lower = [side + lane if lane & block else lane + block for lane in range(side)]
        for top in (row for row in range(side) if not row & block):
            pair = rows[top], rows[top + block]
            rows[top], rows[top + block] = asm.shuffle(*pair, upper), asm.shuffle(*pair, lower)
    return rows

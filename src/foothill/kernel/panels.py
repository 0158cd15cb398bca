"""A right operand of `dot`, already in the layout that the processor reads fastest."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch

from foothill.kernel import ir, tracing
from foothill.kernel.control import ceil_div
from foothill.kernel.memory import Ref, Span, local
from foothill.kernel.target import current_target
from foothill.kernel.tiles import Size, Tile, where

if TYPE_CHECKING:
    from foothill.kernel.llvm.processor import Processor

STEPS_AHEAD = 32
_Size = TypeVar("_Size", bound=Size)


class PanelFormat(NamedTuple):
    width: int  # columns of a panel
    group: int  # neighbours along the depth that one instruction takes together
    rows: int  # a left operand runs fastest with a multiple of this many rows
    left: torch.dtype  # a left operand of this type, with dense rows, is read in place

    def shape(self, depth: _Size, columns: _Size) -> tuple[_Size, _Size, int]:
        """Of the contiguous tensor that holds a matrix as panels."""
        return ceil_div(columns, self.width), ceil_div(depth, self.group), self.width * self.group


def panel_format(dtype: torch.dtype, processor: Processor | None = None) -> PanelFormat:
    """For a product of two matrices of `dtype`, on this machine unless `processor` is given."""
    if processor is None and current_target() == "triton":
        return PanelFormat(width=64, group=1, rows=16, left=dtype)  # plain strips: Triton lays out its own operands
    from foothill.kernel.llvm import processor as processors  # importing LLVM is slow, so wait for a kernel
    from foothill.kernel.llvm import products

    processor = processor or processors.host()
    product = products.choose(processor, dtype, dtype)
    return PanelFormat(products.panel_width(processor), product.group, products.ROWS, product.left)


@dataclass(frozen=True, eq=False)
class Panels:
    """A matrix with `columns` columns, in memory of the shape that its format gives."""

    ref: Ref
    columns: Size
    format: PanelFormat

    @staticmethod
    def local(dtype: torch.dtype, depth: Size, columns: Size, processor: Processor | None = None) -> Panels:
        form = panel_format(dtype, processor)
        return Panels(local(dtype, form.shape(depth, columns), dense=True), columns, form)

    @staticmethod
    def of_pairs(even: Tile, odd: Tile) -> Panels:
        """One panel of bfloat16, from its even and its odd rows in float32, where the format's group is 2.

        Unlike `store`, this joins the pass that computes the rows. Ties round away from zero, and a NaN may be lost.
        """
        form = panel_format(torch.bfloat16)
        words = local(torch.int32, (1, even.shape[0], form.width), dense=True)
        low, high = (rows.bitcast(torch.int32) + 0x8000 for rows in (even, odd))
        words[0, :, : even.shape[1]].store((low >> 16) & 0xFFFF | high & ~0xFFFF)
        return Panels(words, even.shape[1], form)

    def __getitem__(self, spans: tuple[Span, Span]) -> Panels:
        """Part of the depth, from the start of a group, and part of the columns, from the start of a panel."""
        depth, columns = spans
        panels, groups, _ = self.format.shape(depth.length, columns.length)
        first_panel, first_group = columns.start // self.format.width, depth.start // self.format.group
        return replace(self, ref=self.ref[Span(first_panel, panels), Span(first_group, groups)], columns=columns.length)

    def following(self, rows: Size) -> Ref:
        """What to fetch while `rows` are multiplied by this: as much memory again, which is the next to be read.

        One block of rows reads all of this at an even pace, so it need only look a little ahead.
        """
        panels, groups, step = self.ref.shape
        skip = (panels - 1) * self.ref.strides[0] + groups * step
        skip = where(rows <= self.format.rows, STEPS_AHEAD * step, skip)
        return self.ref.as_strided((1, panels * groups * step), (0, 1), skip)

    def store(self, matrix: Tile) -> None:
        if matrix.ndim != 2:
            raise tracing.error(f"panels hold a 2-D tile, not one of rank {matrix.ndim}")
        window, dtype, trace = self.ref.window(), self.ref.dtype, tracing.current()
        narrows = (matrix.dtype, dtype, self.format.group) == (torch.float32, torch.bfloat16, 2)  # done while packing
        packed = trace.add(
            ir.Pack(dtype, window.shape, (matrix if narrows else matrix.to(dtype)).value, self.format.group)
        )
        trace.add(ir.Store(window, packed))

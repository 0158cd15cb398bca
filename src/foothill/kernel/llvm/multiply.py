"""The routine that multiplies two matrices in cache, a block of accumulator registers at a time.

Every element is summed in the order of the depth, so its bits do not depend on the numbers of rows and columns.
"""

from typing import NamedTuple

import torch

from foothill.kernel.llvm import products
from foothill.kernel.llvm.access import prefetch, read, write
from foothill.kernel.llvm.arithmetic import cast, compute
from foothill.kernel.llvm.assembly import Assembly, Cell, Reg, constant
from foothill.kernel.llvm.processor import CACHE_LINE, Processor
from foothill.kernel.llvm.products import ROWS, Product

HEIGHTS = (ROWS, 4, 2, 1)  # any number of rows is a sum of these
_RAGGED_ROWS = 8 * ROWS  # how many rows have their last, incomplete group copied at once
_SHIFTED_STEPS = 64  # how much of each row has the excess added at once; a multiple of the lanes
_ZERO = constant(0)


class Operands(NamedTuple):
    """The routine's arguments: result = start + left @ right. A str is an address, and strides count elements."""

    rows: Reg
    columns: Reg
    depth: Reg
    left: str
    left_row: Reg
    left_step: Reg  # from one group to the next along the depth
    right: str
    right_panel: Reg
    right_step: Reg
    start: str  # null for zero
    start_row: Reg
    result: str
    result_row: Reg
    upcoming: str  # memory to bring into the cache meanwhile: some runs of bytes, evenly spaced
    upcoming_runs: Reg
    upcoming_length: Reg
    upcoming_stride: Reg


class Multiply(NamedTuple):
    product: Product

    @property
    def name(self) -> str:
        return f"multiply.{self.product.instruction}.{str(self.product.right).removeprefix('torch.')}"

    def module(self, processor: Processor) -> str:
        asm = Assembly(processor)
        given = asm.parameters(Operands)
        _emit_whole_groups(asm, self.product, given)
        if self.product.group > 1:
            self._emit_last_group(asm, given)
        return asm.text(asm.call_text(self.name, given))

    def _emit_last_group(self, asm: Assembly, given: Operands) -> None:
        """Nothing past the end of a left row may be read, so an incomplete group is copied and filled with zeros."""
        product, group = self.product, self.product.group
        whole, rest = asm.binary("sdiv", given.depth, group), asm.binary("srem", given.depth, group)
        staged = asm.stack(f"[{_RAGGED_ROWS} x i32]")
        with asm.when(asm.binary("icmp sgt", rest, 0)), asm.loop(_ZERO, given.rows, _RAGGED_ROWS) as first:
            rows = asm.minimum(asm.binary("sub", given.rows, first), _RAGGED_ROWS)
            left = _offset(asm, given.left, product.left, (first, given.left_row), (whole, given.left_step))
            with asm.loop(_ZERO, rows) as row:
                source = _offset(asm, left, product.left, (row, given.left_row))
                values = read(asm, source, product.left, group, asm.first_lanes(rest, group))
                write(asm, asm.advance(staged, row, torch.int32), values, None)
            result = _offset(asm, given.result, product.total, (first, given.result_row))
            last = given._replace(
                rows=rows,
                depth=constant(group),
                left=staged,
                left_row=constant(group),
                right=_offset(asm, given.right, product.right, (whole, given.right_step)),
                start=result,
                start_row=given.result_row,
                result=result,
                upcoming_runs=_ZERO,
            )
            asm.emit(f"call void {asm.call_text(self.name, last)}")


def _offset(asm: Assembly, address: str, dtype: torch.dtype, *terms: tuple[Reg | int, Reg | int]) -> str:
    for count, stride in terms:
        elements = asm.binary("mul", constant(count) if isinstance(count, int) else count, stride)
        address = asm.advance(address, elements, dtype)
    return address


class _Fetcher:
    """Walks through the upcoming memory a little at each step, so as to be through when the product is."""

    def __init__(self, asm: Assembly, product: Product, given: Operands, steps: Reg) -> None:
        self._asm, self._given = asm, given
        self._run, self._within = Cell(asm, _ZERO), Cell(asm, _ZERO)
        blocks = asm.binary("mul", asm.binary("udiv", given.rows, ROWS), _panels(asm, given))
        fetches = _fetches(asm, product, products.vectors_across(asm.processor), ROWS)
        turns = asm.maximum(asm.binary("mul", asm.binary("mul", blocks, steps), fetches), 1)
        wanted = asm.binary("mul", given.upcoming_runs, given.upcoming_length)
        self._pace = asm.minimum(
            asm.binary("sdiv", asm.binary("add", wanted, asm.binary("sub", turns, 1)), turns), CACHE_LINE
        )

    def fetch(self, lines: int) -> None:
        asm, run, within = self._asm, self._run.get(), self._within.get()
        first = asm.advance(self._given.upcoming, asm.binary("add", run, within), torch.uint8)
        for line in range(lines):
            prefetch(asm, _offset(asm, first, torch.uint8, (line, self._pace)))
        within = asm.binary("add", within, asm.binary("mul", self._pace, lines))
        is_through = asm.binary("icmp sge", within, self._given.upcoming_length)
        self._within.set(asm.select(is_through, 0, within))
        self._run.set(asm.binary("add", run, asm.select(is_through, self._given.upcoming_stride, 0)))


def _fetches(asm: Assembly, product: Product, vectors: int, height: int) -> int:
    """Of one step. A few rows must fetch as many lines as they read, and whole blocks share that with the next."""
    step_bytes = vectors * asm.processor.lanes * product.group * product.right.itemsize
    return -(-step_bytes // (CACHE_LINE if height < ROWS else 2 * CACHE_LINE))


def _excess(asm: Assembly, product: Product) -> Reg | None:
    """The vector of it, hidden from the optimiser: with this constant, LLVM 22's x86 legaliser never ends."""
    if not product.left_excess:
        return None
    value = constant(product.left_excess, product.left, asm.processor.lanes * product.group)
    place = asm.stack(value.type)
    asm.emit(f"store {value}, ptr {place}")
    return asm.value(f"load volatile {value.type}, ptr {place}", value.dtype, value.lanes)


def _panels(asm: Assembly, given: Operands) -> Reg:
    width = products.panel_width(asm.processor)
    return asm.binary("udiv", asm.binary("add", given.columns, width - 1), width)


def _emit_whole_groups(asm: Assembly, product: Product, given: Operands) -> None:
    lanes, width = asm.processor.lanes, products.panel_width(asm.processor)
    steps = asm.binary("sdiv", given.depth, product.group)
    fetcher = _Fetcher(asm, product, given, steps)
    shifted = asm.stack(f"[{ROWS * _SHIFTED_STEPS} x i32]")
    with asm.loop(_ZERO, given.columns, width) as column:
        right = _offset(asm, given.right, product.right, (asm.binary("udiv", column, width), given.right_panel))
        columns = asm.minimum(asm.binary("sub", given.columns, column), width)
        needed = asm.binary("udiv", asm.binary("add", columns, lanes - 1), lanes)
        for vectors in range(products.vectors_across(asm.processor), 0, -1):
            with asm.when(asm.binary("icmp eq", needed, vectors)):
                last_lanes = asm.binary("sub", columns, (vectors - 1) * lanes)
                panel = _Panel(asm, product, given, right, column, steps, vectors, last_lanes, fetcher, shifted)
                panel.emit()


class _Rows(NamedTuple):
    """Of a left operand: where they start, and the strides of a row and of a step."""

    address: str
    row: Reg
    step: Reg


class _Panel(NamedTuple):
    """All the rows of the result, over the columns of one panel."""

    asm: Assembly
    product: Product
    given: Operands
    right: str
    column: Reg
    steps: Reg
    vectors: int
    last_lanes: Reg  # how much of the last vector lies inside the result
    fetcher: _Fetcher
    shifted: str  # room for `_shifted`

    def emit(self) -> None:
        asm, done = self.asm, Cell(self.asm, _ZERO)
        mask = asm.first_lanes(self.last_lanes, asm.processor.lanes)
        masks = [*[None] * (self.vectors - 1), mask]
        excess = _excess(asm, self.product)
        initial = self._initial(masks, excess)
        for height in HEIGHTS:
            with asm.loop(done.get(), asm.binary("sub", self.given.rows, height - 1), height) as row:
                totals = [[Cell(asm, value) for value in initial] for _ in range(height)]
                left = _offset(asm, self.given.left, self.product.left, (row, self.given.left_row))
                if excess is None:
                    rows = _Rows(left, self.given.left_row, self.given.left_step)
                    self._accumulate(rows, _ZERO, self.steps, totals, masks)
                else:
                    with asm.loop(_ZERO, self.steps, _SHIFTED_STEPS) as first:
                        count = asm.minimum(asm.binary("sub", self.steps, first), _SHIFTED_STEPS)
                        self._accumulate(self._shifted(left, height, first, count, excess), first, count, totals, masks)
                self._add_start(row, totals, masks)
                self._finish(row, totals, masks)
                done.set(asm.binary("add", row, height))

    def _addresses(self, matrix: str, stride: Reg, row: Reg, below: int) -> list[str]:
        asm, dtype = self.asm, self.product.total
        first = _offset(asm, matrix, dtype, (row, stride), (self.column, 1), (below, stride))
        return [asm.advance(first, constant(i * asm.processor.lanes), dtype) for i in range(self.vectors)]

    def _add_start(self, row: Reg, totals: list[list[Cell]], masks: list[Reg | None]) -> None:
        """Last, so that a long sum that is made block by block gathers less rounding error."""
        asm, given, dtype, lanes = self.asm, self.given, self.product.total, self.asm.processor.lanes
        with asm.when(asm.value(f"icmp ne ptr {given.start}, null", torch.bool)):
            for below, cells in enumerate(totals):
                addresses = self._addresses(given.start, given.start_row, row, below)
                for cell, address, mask in zip(cells, addresses, masks, strict=True):
                    cell.set(compute(asm, "add", dtype, cell.get(), read(asm, address, dtype, lanes, mask)))

    def _initial(self, masks: list[Reg | None], excess: Reg | None) -> list[Reg]:
        """What each row's sums start from: zero, less what an excess on the left will add to them."""
        asm, product, lanes = self.asm, self.product, self.asm.processor.lanes
        sums = [Cell(asm, constant(0, product.total, lanes)) for _ in masks]
        if excess is None:
            return [cell.get() for cell in sums]
        with asm.loop(_ZERO, self.steps) as step:
            for cell, right in zip(sums, self._rights(step, masks), strict=True):
                cell.set(products.accumulate(asm, product, cell.get(), excess, right))
        return [asm.binary("sub", 0, cell.get()) for cell in sums]

    def _rights(self, step: Reg, masks: list[Reg | None]) -> list[Reg]:
        asm, product, elements = self.asm, self.product, self.asm.processor.lanes * self.product.group
        first = _offset(asm, self.right, product.right, (step, self.given.right_step))
        rights = []
        for i, mask in enumerate(masks if reads_in_place(asm.processor, product) else [None] * len(masks)):
            address = asm.advance(first, constant(i * elements), product.right)
            rights.append(cast(asm, read(asm, address, product.right, elements, mask), product.left))
        return rights

    def _shifted(self, left: str, height: int, first: Reg, count: Reg, excess: Reg) -> _Rows:
        """A copy of some steps of dense rows, with the excess added. Adding it at each step is far slower."""
        asm, product, lanes = self.asm, self.product, self.asm.processor.lanes
        length = _SHIFTED_STEPS * product.group
        words = asm.convert("bitcast", excess, product.total, lanes)
        with asm.loop(_ZERO, count, lanes) as step:
            mask = asm.first_lanes(asm.binary("sub", count, step), lanes)
            for below in range(height):
                terms = (below, self.given.left_row), (asm.binary("add", first, step), product.group)
                values = read(asm, _offset(asm, left, product.left, *terms), product.total, lanes, mask)
                target = _offset(asm, self.shifted, product.left, (below, length), (step, product.group))
                write(asm, target, asm.binary("xor", values, words), None)
        return _Rows(self.shifted, constant(length), constant(product.group))

    def _accumulate(
        self, rows: _Rows, first: Reg, count: Reg, totals: list[list[Cell]], masks: list[Reg | None]
    ) -> None:
        """`count` steps, from the start of `rows` and from step `first` of the panel."""
        asm, product, lanes = self.asm, self.product, self.asm.processor.lanes
        with asm.loop(_ZERO, count) as step:
            self.fetcher.fetch(_fetches(asm, product, self.vectors, len(totals)))
            rights = self._rights(asm.binary("add", first, step), masks)
            for below, cells in enumerate(totals):
                address = _offset(asm, rows.address, product.left, (below, rows.row), (step, rows.step))
                word = read(asm, address, product.total, 1, None)
                left = asm.convert("bitcast", asm.splat(word, lanes), product.left, lanes * product.group)
                for cell, right in zip(cells, rights, strict=True):
                    cell.set(products.accumulate(asm, product, cell.get(), left, right))

    def _finish(self, row: Reg, totals: list[list[Cell]], masks: list[Reg | None]) -> None:
        asm, given = self.asm, self.given
        last: list[tuple[str, Reg]] = []
        for below, cells in enumerate(totals):
            addresses = self._addresses(given.result, given.result_row, row, below)
            *whole, final = zip(addresses, (cell.get() for cell in cells), strict=True)
            last.append(final)
            for address, value in whole:
                write(asm, address, value, None)
        is_full = asm.binary("icmp eq", self.last_lanes, asm.processor.lanes)  # masked stores are slow before AVX-512
        for test, mask in ((is_full, None), (asm.binary("xor", is_full, True), masks[-1])):
            with asm.when(test):
                for address, value in last:
                    write(asm, address, value, mask)


def reads_in_place(processor: Processor, product: Product) -> bool:
    """Whether the right operand may be plain rows. Otherwise it must be panels, whose last vector is read whole."""
    return product.group == 1 and processor.masks(product.right.itemsize)

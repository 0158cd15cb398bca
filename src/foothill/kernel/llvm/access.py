"""Reading and writing vectors: the cheapest instruction for each pattern of addresses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from foothill.kernel.llvm.arithmetic import cast
from foothill.kernel.llvm.assembly import Assembly, Cell, Reg, constant, type_name, vector
from foothill.kernel.llvm.processor import CACHE_LINE

BYTES_AHEAD = 8192  # enough to cover the latency of main memory


class Ramp(NamedTuple):
    """The integers start, start + step, ..., kept in this form so that addresses stay recognisable."""

    start: Reg
    step: int
    lanes: int

    def values(self, asm: Assembly) -> Reg:
        return asm.binary("add", self.start, vector([lane * self.step for lane in range(self.lanes)], self.start.dtype))


Position = Reg | Ramp


class Axis(NamedTuple):
    """Where an access falls on one axis of a window. A stride that is known when compiling is an int."""

    position: Position
    stride: Reg | int
    size: Reg | None = None  # given for a gather


class Place:
    """The elements that one vector of a window is made of."""

    def __init__(self, asm: Assembly, address: str, dtype: torch.dtype, axes: Sequence[Axis]) -> None:
        self._asm, self._dtype = asm, dtype
        self._stored = torch.uint8 if dtype == torch.bool else dtype
        self._varying: list[Axis] = []
        for axis in axes:
            if axis.stride == 0:
                continue
            position = axis.position
            if position.lanes > 1:
                self._varying.append(axis)
            if isinstance(position, Ramp) or position.lanes == 1:
                start = cast(asm, position.start if isinstance(position, Ramp) else position, torch.int64)
                address = asm.advance(address, asm.binary("mul", start, axis.stride), dtype)
        self._address = address
        self._lanes = max((axis.position.lanes for axis in self._varying), default=1)

    def _step(self) -> int | None:
        """The distance between neighbouring lanes, if it is known."""
        step = 0
        for position, stride, _ in self._varying:
            if not isinstance(position, Ramp) or not isinstance(stride, int):
                return None
            step += position.step * stride
        return step

    def _addresses(self) -> str:
        asm = self._asm
        offsets = constant(0, lanes=self._lanes)
        for position, stride, _ in self._varying:
            if isinstance(position, Ramp):
                position = Ramp(constant(0), position.step, position.lanes).values(asm)
            offsets = asm.binary("add", offsets, asm.binary("mul", cast(asm, position, torch.int64), stride))
        return f"<{self._lanes} x ptr> align 1 {asm.advance(self._address, offsets, self._dtype)}"

    def load(self, mask: Reg | None) -> Reg:
        """Zero in the lanes that `mask` turns off. If all lanes read one element, the result may be a scalar."""
        asm, step = self._asm, self._step()
        if not self._varying:
            value = self._load_shared(mask)
        elif step == 1:
            value = read(asm, self._address, self._stored, self._lanes, mask)
        elif step == -1:
            value = self._load_backwards(mask)
        elif step == 2 and mask is None:
            value = self._load_alternate()
        elif step == 2 and asm.processor.masks(self._dtype.itemsize):
            both = read(asm, self._address, self._stored, 2 * self._lanes, self._alternate_lanes(mask))
            value = asm.shuffle(both, both, range(0, both.lanes, 2))
        elif self._may_be_near():
            value = self._load_near(mask)
        else:
            value = self._gather(mask)
        return cast(asm, value, self._dtype)

    def fetch_ahead(self) -> None:
        for offset in range(0, self._lanes * self._dtype.itemsize, CACHE_LINE):
            prefetch(self._asm, self._asm.advance(self._address, constant(BYTES_AHEAD + offset), torch.uint8))

    def _load_shared(self, mask: Reg | None) -> Reg:
        asm = self._asm
        if mask is None:
            return read(asm, self._address, self._stored, 1, None)
        value = Cell(asm, constant(0, self._stored))
        with asm.when(asm.any(mask)):
            value.set(read(asm, self._address, self._stored, 1, None))
        return asm.select(mask, value.get(), 0)

    def _load_backwards(self, mask: Reg | None) -> Reg:
        asm, backwards = self._asm, range(self._lanes - 1, -1, -1)
        if mask is not None and mask.lanes > 1:
            mask = asm.shuffle(mask, mask, backwards)
        value = read(
            asm, asm.advance(self._address, constant(1 - self._lanes), self._dtype), self._stored, self._lanes, mask
        )
        return asm.shuffle(value, value, backwards)

    def _load_alternate(self) -> Reg:
        """Every second element. The two loads overlap, so as to end on the last one."""
        asm, lanes = self._asm, self._lanes
        second = asm.advance(self._address, constant(lanes - 1), self._dtype)
        halves = [read(asm, address, self._stored, lanes, None) for address in (self._address, second)]
        return asm.shuffle(halves[0], halves[1], [2 * lane + (2 * lane >= lanes) for lane in range(lanes)])

    def _alternate_lanes(self, mask: Reg | None) -> Reg:
        """Twice as many lanes, of which the even ones are on where `mask` is."""
        asm, lanes = self._asm, self._lanes
        picks = [lanes if lane % 2 else lane // 2 for lane in range(2 * lanes)]
        return asm.shuffle(
            asm.splat(mask or constant(True, torch.bool), lanes), constant(False, torch.bool, lanes), picks
        )

    def _gather(self, mask: Reg | None) -> Reg:
        asm, lanes = self._asm, self._lanes
        active = asm.splat(mask or constant(True, torch.bool), lanes)
        zeros = constant(0, self._stored, lanes)
        return asm.intrinsic("masked.gather", self._stored, lanes, self._addresses(), active, zeros)

    def _may_be_near(self) -> bool:
        processor, size = self._asm.processor, self._dtype.itemsize
        position, stride, extent = self._varying[0]
        along_a_row = len(self._varying) == 1 and stride == 1 and extent is not None and isinstance(position, Reg)
        return along_a_row and self._lanes == processor.lanes and size in (2, 4) and processor.masks(size)

    def _load_near(self, mask: Reg | None) -> Reg:
        """Indices that fall within two vectors take one load and a permute, which is far cheaper than a gather."""
        asm, span = self._asm, 2 * self._lanes
        index, _, size = self._varying[0]
        assert isinstance(index, Reg) and size is not None
        before_first = asm.binary("sub", asm.part(index, 0, 1), 1)  # room for swapped pairs
        low = asm.intrinsic("smax", index.dtype, 1, before_first, constant(0, index.dtype))
        relative = asm.binary("sub", index, low)
        far = asm.binary("icmp uge", relative, span)
        any_far = asm.any(far if mask is None else asm.binary("and", far, mask))
        value = Cell(asm, constant(0, self._stored, self._lanes))
        with asm.when(asm.intrinsic("expect", torch.bool, 1, any_far, "i1 false")):
            value.set(self._gather(mask))
        with asm.when(asm.binary("xor", any_far, True)):
            low = cast(asm, low, torch.int64)
            inside = asm.first_lanes(asm.binary("sub", size, low), span)
            table = read(asm, asm.advance(self._address, low, self._dtype), self._stored, span, inside)
            picked = _permute(asm, table, cast(asm, relative, torch.int32))
            value.set(picked if mask is None else asm.select(mask, picked, 0))
        return value.get()

    def lanes_to_boundary(self) -> Reg:
        """How many elements come before the next cache line, if the lanes are adjacent, and else zero."""
        if self._step() != 1:
            return constant(0)
        asm = self._asm
        rest = asm.binary("and", asm.binary("sub", 0, _as_integer(asm, self._address)), CACHE_LINE - 1)
        return asm.binary("udiv", rest, self._dtype.itemsize)

    def store(self, value: Reg, mask: Reg | None, streams: bool = False) -> None:
        """If it `streams`, whole vectors go past the cache."""
        asm = self._asm
        value = cast(asm, value, self._stored)
        if not self._varying and value.lanes == 1:
            with asm.when(asm.any(mask or constant(True, torch.bool))):
                write(asm, self._address, value, None)
        elif self._step() == 1 and mask is None and streams:
            _stream(asm, self._address, asm.splat(value, self._lanes))
        elif self._step() == 1:
            write(asm, self._address, asm.splat(value, self._lanes), mask)
        elif self._step() == 2 and asm.processor.masks(self._dtype.itemsize):
            value = asm.splat(value, self._lanes)
            doubled = asm.shuffle(value, value, [lane // 2 for lane in range(2 * self._lanes)])
            write(asm, self._address, doubled, self._alternate_lanes(mask))
        else:
            self._lanes = max(self._lanes, value.lanes)
            value, active = (asm.splat(part, self._lanes) for part in (value, mask or constant(True, torch.bool)))
            asm.emit(f"call void @llvm.masked.scatter({value}, {self._addresses()}, {active})")


def read(asm: Assembly, address: str, dtype: torch.dtype, lanes: int, mask: Reg | None) -> Reg:
    """Adjacent elements."""
    if mask is None:
        return asm.value(f"load {type_name(dtype, lanes)}, ptr {address}, align 1", dtype, lanes)
    zeros = constant(0, dtype, lanes)
    return asm.intrinsic("masked.load", dtype, lanes, f"ptr align 1 {address}", asm.splat(mask, lanes), zeros)


def write(asm: Assembly, address: str, value: Reg, mask: Reg | None) -> None:
    if mask is None:
        asm.emit(f"store {value}, ptr {address}, align 1")
    else:
        asm.emit(f"call void @llvm.masked.store({value}, ptr align 1 {address}, {asm.splat(mask, value.lanes)})")


def prefetch(asm: Assembly, address: str) -> None:
    """Start bringing a line into the second cache. Any address will do, since this never faults."""
    asm.emit(f"call void @llvm.prefetch(ptr {address}, i32 0, i32 2, i32 1)")


def _as_integer(asm: Assembly, address: str) -> Reg:
    return asm.value(f"ptrtoint ptr {address} to i64", torch.int64)


def _stream(asm: Assembly, address: str, value: Reg) -> None:
    """An ordinary store first reads the line that it will overwrite. This one does not, but must be aligned."""
    alignment = min(value.lanes * value.dtype.itemsize, CACHE_LINE)
    aligned = asm.binary("icmp eq", asm.binary("and", _as_integer(asm, address), alignment - 1), 0)
    with asm.when(aligned):
        asm.emit(f"store {value}, ptr {address}, align {alignment}, !nontemporal !{{i32 1}}")
        asm.emit('call void asm sideeffect "", ""()')  # or LLVM would merge the two stores and drop the hint
    with asm.when(asm.binary("xor", aligned, True)):
        write(asm, address, value, None)


def _permute(asm: Assembly, table: Reg, index: Reg) -> Reg:
    """table[index], from a table of two vectors. LLVM has no portable form of this."""
    lanes = index.lanes
    if table.dtype.itemsize == 2:
        narrow = cast(asm, index, torch.int16)
        padded = asm.shuffle(narrow, narrow, range(2 * lanes))
        return asm.part(asm.intrinsic("x86.avx512.permvar.hi.512", table.dtype, 2 * lanes, table, padded), 0, lanes)
    words = asm.convert("bitcast", table, torch.int32)
    low, high = asm.part(words, 0, lanes), asm.part(words, lanes, lanes)
    if asm.processor.name == "avx512":
        picked = asm.intrinsic("x86.avx512.vpermi2var.d.512", torch.int32, lanes, low, index, high)
    else:
        low, high = (asm.intrinsic("x86.avx2.permd", torch.int32, lanes, half, index) for half in (low, high))
        picked = asm.select(asm.binary("icmp ult", index, lanes), low, high)
    return asm.convert("bitcast", picked, table.dtype)

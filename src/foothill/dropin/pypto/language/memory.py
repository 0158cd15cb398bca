"""Tensors as memory. Every access goes through here, and is checked and noted."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from pypto.errors import ScopeError, ShapeError, UnwrittenError, user_line
from pypto.language.builder import Scope, current
from pypto.language.faults import fail_if, inside
from pypto.language.regions import Region
from pypto.language.scalars import clamped, larger, smaller

from foothill.kernel import ir, tracing
from foothill.kernel import language as tl
from foothill.kernel.tiles import Size
from foothill.runtime.tape import dense_strides

MOST_ELEMENTS = 1 << 48  # so that no address overflows


class Kind(enum.Enum):
    GIVEN = enum.auto()  # an argument
    DECLARED = enum.auto()  # by `pypto.tensor`, so it starts unwritten
    COMPUTED = enum.auto()  # the result of an operation. One of a half type may be held in float32


@dataclass(eq=False)
class Storage:
    kind: Kind
    buffer: ir.Buffer
    dtype: torch.dtype
    name: str
    scope: Scope
    source: ir.Source | None
    unwritable: str = ""  # the reason, if it cannot be written
    shadow: ir.Buffer | None = None  # of a declared tensor: true where it is written
    is_written: bool = False


@dataclass(frozen=True, eq=False)
class Place:
    """Part of a storage. On each axis, the valid elements lie inside the memory, and so does the first."""

    storage: Storage
    layout: tuple[int, ...]  # the shape that the whole storage is seen in
    strides: tuple[int, ...]
    starts: tuple[Size, ...]  # on the layout's axes, as the program says
    offset: Size  # the same in elements, but kept inside the memory if a check fails
    axes: tuple[int | None, ...]  # the layout's axis that each one here runs along
    shape: tuple[int, ...]
    valid: tuple[Size, ...]

    @staticmethod
    def whole(storage: Storage, shape: tuple[int, ...], strides: Sequence[int] | None = None) -> Place:
        steps = dense_strides(shape) if strides is None else tuple(strides)
        return Place(storage, shape, steps, (0,) * len(shape), 0, tuple(range(len(shape))), shape, shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.storage.dtype

    @property
    def is_all_valid(self) -> bool:
        return all(isinstance(valid, int) and valid == size for valid, size in zip(self.valid, self.shape, strict=True))

    @property
    def is_dense_whole(self) -> bool:
        """Whether this is all of the storage, in the order of its memory."""
        dense = dense_strides(self.shape)
        in_order = all(size == 1 or a == b for size, a, b in zip(self.shape, self.ref().strides, dense, strict=True))
        return in_order and self.is_all_valid and math.prod(self.shape) == math.prod(self.layout)

    def check_scope(self) -> None:
        if self.storage.scope not in current().scopes:
            raise ScopeError(
                f"{self.storage.name} is used outside the loop, condition or kernel that made it. "
                "To carry a value out, declare a tensor before the loop and assign to it: `acc[:] = acc + part`"
            )

    def ref(self, buffer: ir.Buffer | None = None) -> tl.Ref:
        strides = tuple(0 if axis is None else self.strides[axis] for axis in self.axes)
        return tl.Ref(buffer or self.storage.buffer, self.offset, self.valid, strides)

    def region(self) -> Region:
        starts, lengths = map(current().linear, self.starts), map(current().linear, self._lengths())
        spans = tuple((start, start + length) for start, length in zip(starts, lengths, strict=True))
        return Region(self.storage.buffer, self.layout, self.strides, spans)

    def _lengths(self) -> list[Size]:
        return [self.valid[self.axes.index(axis)] if axis in self.axes else 1 for axis in range(len(self.layout))]

    def valid_along(self, axis: int, size: int) -> Size:
        """Of an axis once it is broadcast to `size`."""
        return self.valid[axis] * (size // self.shape[axis])

    def narrowed(self, valid: Sequence[Size]) -> Place:
        return replace(self, valid=tuple(valid))

    def arranged(self, order: Sequence[int | None]) -> Place:
        """The axes in a new order. None adds one of size 1, and an axis that is left out stays at its first element."""
        picked = [(None, 1, 1) if i is None else (self.axes[i], self.shape[i], self.valid[i]) for i in order]
        axes, shape, valid = zip(*picked, strict=True) if picked else ((), (), ())
        return replace(self, axes=axes, shape=shape, valid=valid)

    def window(self, shape: Sequence[int], offsets: Sequence[Size], valid: Sequence[Size], action: str) -> Place:
        starts, address, lengths = list(self.starts), self.offset, []
        for axis, (size, offset, wanted) in enumerate(zip(shape, offsets, valid, strict=True)):
            length, room, own = clamped(wanted, size), self.shape[axis], self.valid[axis]
            safe = inside(offset, length, room, self._out_of_bounds(action, axis))
            length = smaller(length, room)
            if not (isinstance(own, int) and own == room):  # what is not valid in this place is not valid in its part
                length = smaller(length, larger(own - safe, 0))
                safe = safe if isinstance(safe, int) and safe == 0 else larger(smaller(safe, own - 1), 0)
            lengths.append(length)
            if (along := self.axes[axis]) is not None:
                starts[along] += offset
                address += safe * self.strides[along]
        return replace(self, starts=tuple(starts), offset=address, shape=tuple(shape), valid=tuple(lengths))

    def at(self, axis: int, index: Size, action: str) -> Place:
        """Only one position of an axis, which then has size 1."""
        safe = inside(index, 1, self.valid[axis], self._out_of_bounds(action, axis))
        shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        valid = (*self.valid[:axis], 1, *self.valid[axis + 1 :])
        if (along := self.axes[axis]) is None:
            return replace(self, shape=shape, valid=valid)
        starts = (*self.starts[:along], self.starts[along] + index, *self.starts[along + 1 :])
        return replace(self, starts=starts, offset=self.offset + safe * self.strides[along], shape=shape, valid=valid)

    def _out_of_bounds(self, action: str, axis: int) -> str:
        return f"the {action} is out of bounds on axis {axis} of {self.storage.name}, of shape {list(self.shape)}"

    def note_read(self, touched: tl.Tile | None = None) -> None:
        """`touched` is the shadow of the elements that are read, if they are not all of this place."""
        builder, storage, region = current(), self.storage, self.region()
        builder.note_access(region, storage.scope, writes=False)
        if storage.shadow is None or builder.is_written(region):
            return
        message = f"{storage.name} is read where it was never written"
        if not storage.is_written and builder.is_surely_reached and all(builder.at_most(1, n) for n in self.valid):
            raise UnwrittenError(f"{message}. Start it with pypto.zeros or pypto.full")
        builder.unread_shadows.discard(storage.shadow)
        fail_if(~(self.ref(storage.shadow).load() if touched is None else touched).min(), UnwrittenError, message)

    def load(self) -> tl.Tile:
        self.note_read()
        if self.storage.kind is not Kind.COMPUTED or self.axes == tuple(range(len(self.layout))):
            return self.ref().load()
        # Loaded as it was stored and only then rearranged, the tile need never be in memory.
        stored = tl.Ref(self.storage.buffer, self.offset, tuple(self._lengths()), self.strides).load()
        axes = tuple(self.axes.index(axis) if axis in self.axes else None for axis in range(len(self.layout)))
        shape = tuple(map(tl.to_dim, self.valid))
        return tl.Tile(tracing.current().add(ir.Rearrange(stored.dtype, shape, stored.value, axes)))

    def store(self, value: tl.Operand) -> None:
        builder, storage, region = current(), self.storage, self.region()
        if storage.unwritable:
            raise ShapeError(f"{storage.name} is written, but {storage.unwritable}")
        builder.note_access(region, storage.scope, writes=True)
        storage.is_written = True
        self.ref().store(tl.as_tile(value).to(storage.dtype))
        if storage.shadow is not None:
            self.ref(storage.shadow).store(True)
        if storage.shadow is not None or storage.kind is Kind.GIVEN:
            builder.note_written(region)


def allocate(
    kind: Kind, dtype: torch.dtype, shape: tuple[int, ...], name: str = "", held: torch.dtype | None = None
) -> Place:
    builder, source, size = current(), user_line(), math.prod(shape)
    if size > MOST_ELEMENTS:
        raise ShapeError(f"a tensor of shape {list(shape)} is too large")
    memory = ir.Temporary if len(builder.scopes) == 1 else ir.Local
    name = name or f"the tensor from line {source.line if source else '?'}"
    storage = Storage(kind, memory(name, held or dtype, size), dtype, name, builder.scopes[-1], source)
    place = Place.whole(storage, shape)
    if kind is Kind.DECLARED:
        storage.shadow = memory("shadow", torch.bool, size)
        builder.unread_shadows.add(storage.shadow)
        place.ref(storage.shadow).store(False)
    return place


def computed(tile: tl.Tile, dtype: torch.dtype, shape: Sequence[int], valid: Sequence[Size]) -> Place:
    """The result of an operation. It is not rounded to `dtype` until it is assigned, cast or multiplied."""
    place = allocate(Kind.COMPUTED, dtype, tuple(shape), held=tile.dtype).narrowed(valid)
    place.ref().store(tile)
    return place


def copied(place: Place) -> Place:
    return computed(place.load(), place.dtype, place.shape, place.valid)

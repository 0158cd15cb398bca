"""Memory as a kernel sees it: strided references to slice, load from and store to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import EllipsisType

import torch

from foothill.kernel import ir, tracing
from foothill.kernel.tiles import Operand, Size, Tile, as_tile, broadcast_shape, from_dim, spread, to_dim

ROW_ALIGNMENT = 16  # elements; rows of a local start on a vector boundary


@dataclass(frozen=True, eq=False)
class Span:
    """`length` consecutive positions along an axis."""

    start: Size
    length: Size

    def indices(self, dtype: torch.dtype = torch.int64) -> Tile:
        return arange(self.length, dtype) + self.start


Subscript = Size | Span | slice | EllipsisType | None


@dataclass(frozen=True, eq=False)
class Ref:
    """A strided tensor in memory. Subscripts give another `Ref` and check no bounds: that is the kernel's duty."""

    buffer: ir.Buffer
    offset: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    share: tuple[int, int] | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Subscript | tuple[Subscript, ...]) -> Ref:
        parts = list(key) if isinstance(key, tuple) else [key]
        missing = self.ndim - sum(part is not None and part is not ... for part in parts)
        if missing < 0:
            raise tracing.error(f"too many subscripts for rank {self.ndim}")
        gap = next((i for i, part in enumerate(parts) if part is ...), len(parts))
        parts[gap : gap + 1] = [slice(None)] * missing
        axes = iter(zip(self.shape, self.strides, strict=True))
        offset = self.offset
        kept: list[tuple[Size, Size]] = []
        for part in parts:
            if part is None:
                kept.append((1, 0))
                continue
            size, stride = next(axes)
            if isinstance(part, slice):
                start, step = 0 if part.start is None else part.start, 1 if part.step is None else part.step
                length = (size if part.stop is None else part.stop) - start
                kept.append(((length + (step - 1)) // step, stride * step))
            elif isinstance(part, Span):
                start = part.start
                kept.append((part.length, stride))
            else:
                start = part
            offset = offset + from_dim(to_dim(start)) * stride
        return replace(self, offset=offset, shape=tuple(size for size, _ in kept), strides=tuple(s for _, s in kept))

    def as_strided(self, shape: Sequence[Size], strides: Sequence[Size], skip: Size = 0) -> Ref:
        """Another view of the buffer, which starts `skip` elements after this one."""
        return replace(self, offset=self.offset + skip, shape=tuple(shape), strides=tuple(strides))

    def permute(self, *order: int) -> Ref:
        return self.as_strided([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def unbind(self, axis: int = 0) -> list[Ref]:
        """One reference for each position on an axis of known size. Stores to them may then share one pass."""
        size, number = self.shape[axis], next(tracing.current().serial_numbers)
        if not isinstance(size, int):
            raise tracing.error("only an axis whose size is known when tracing can be unbound")
        return [replace(self[(*[slice(None)] * axis, i)], share=(number, i)) for i in range(size)]

    def window(self) -> ir.Window:
        shape, strides = tuple(map(to_dim, self.shape)), tuple(map(to_dim, self.strides))
        return ir.Window(self.buffer, to_dim(self.offset), shape, strides, self.share)

    def load(self, streams: bool = False) -> Tile:
        """`streams` is a hint that this comes from main memory, and that what lies after it is read next."""
        window = self.window()
        return Tile(tracing.current().add(ir.Load(self.dtype, window.shape, window, streams)))

    def store(self, value: Operand) -> None:
        """Write `value`, broadcast to this shape and rounded to this type."""
        tracing.current().add(ir.Store(self.window(), spread(as_tile(value).to(self.dtype), self.shape)))

    def gather(self, *indices: Size, mask: Tile | None = None) -> Tile:
        """The elements at `indices`, one for each axis and broadcast together; zero where `mask` is false.

        Consecutive or nearby positions along an axis of stride 1 cost about as much as a load.
        """
        shape, values, test = self._positions(indices, mask)
        node = ir.Gather(self.dtype, tuple(map(to_dim, shape)), self.window(), values, test)
        return Tile(tracing.current().add(node))

    def scatter(self, *indices: Size, value: Operand, mask: Tile | None = None) -> None:
        tile = as_tile(value).to(self.dtype)
        shape, values, test = self._positions(indices, mask, tile)
        tracing.current().add(ir.Scatter(self.window(), values, tile.expand(shape).value, test))

    def _positions(
        self, indices: Sequence[Size], mask: Tile | None, *others: Tile
    ) -> tuple[tuple[Size, ...], tuple[ir.Value, ...], ir.Value | None]:
        tiles = [as_tile(index) for index in indices]
        if len(tiles) != self.ndim or any(tile.dtype not in (torch.int32, torch.int64) for tile in tiles):
            raise tracing.error(f"a tensor of rank {self.ndim} takes as many int32 or int64 indices")
        shape = broadcast_shape([as_tile(0), *tiles, *others, *([] if mask is None else [mask])])
        test = None if mask is None else spread(mask.to(torch.bool), shape)
        return shape, tuple(spread(tile, shape) for tile in tiles), test


def arange(length: Size, dtype: torch.dtype = torch.int64) -> Tile:
    return Tile(tracing.current().add(ir.Iota(dtype, (to_dim(length),))))


def local(dtype: torch.dtype, shape: Sequence[Size], dense: bool = False) -> Ref:
    """Uninitialised memory of this task. Its rows are padded to whole vectors, unless it is `dense`."""
    strides: list[Size] = []
    size: Size = 1
    for length in reversed(shape):
        strides.insert(0, size)
        size = size * length
        if not dense and to_dim(length) != 1:
            size, dense = (size + (ROW_ALIGNMENT - 1)) // ROW_ALIGNMENT * ROW_ALIGNMENT, True
    return Ref(ir.Local("local", dtype, to_dim(size)), 0, tuple(shape), tuple(strides))


def variable(initial: Tile) -> Ref:
    """A local that starts as `initial`: the way to carry a value from one iteration to the next."""
    ref = local(initial.dtype, initial.shape)
    ref.store(initial)
    return ref


def reshape(tile: Tile, shape: Sequence[Size]) -> Tile:
    staged = local(tile.dtype, tile.shape, dense=True)
    staged.store(tile)
    return staged.as_strided(shape, local(tile.dtype, shape, dense=True).strides).load()

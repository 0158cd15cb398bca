"""Copies between any two layouts: strided, broadcast, transposed or cast."""

from dataclasses import replace

import torch

from foothill.kernel import language as tl
from foothill.kernel.pointwise import DTYPES
from foothill.ops.tiling import coalesce, fill_tile, grow_tile, memory_order
from foothill.runtime.tape import TapeBuilder, View

RUN_BYTES = 512  # that a tile reads, and writes, without a jump
TILE_BYTES = 16 << 10
SHORT_ROWS = (8, 16, 32)  # the card's formats end in these, and a known length saves the loop around each row
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@tl.kernel
def copy_tiles(source: tl.Ref, target: tl.Ref, tile: tuple[tl.Tile, ...], *, row: int | None) -> None:
    axes = [tl.Blocks(size, step) for size, step in zip(target.shape, tile, strict=True)]
    if row:
        axes[-1] = tl.Blocks(row, row)
    for spans in tl.parallel(*axes):
        target[spans].store(source[spans].load())


def copy(tape: TapeBuilder, source: View, target: View) -> None:
    """Write `source`, broadcast and cast, to `target`. The two must not overlap. Equal types may be of any kind."""
    if not target.numel:
        return
    source = source.expand(target.shape)
    if source.dtype == target.dtype:
        source, target = as_bits(source), as_bits(target)
    elif source.dtype not in DTYPES or target.dtype not in DTYPES:
        raise tl.KernelError(f"no kernel casts {source.dtype} to {target.dtype}")
    order = memory_order(target)
    source, target = coalesce([source.permute(order), target.permute(order)])
    read_order = [axis for axis in memory_order(source) if source.strides[axis]]
    tile = grow_tile([1] * target.ndim, target.shape, range(target.ndim), RUN_BYTES // target.dtype.itemsize)
    tile = grow_tile(tile, target.shape, read_order, RUN_BYTES // source.dtype.itemsize)
    tile = fill_tile(tile, target.shape, TILE_BYTES // target.dtype.itemsize)
    row = target.shape[-1] if target.shape[-1] in SHORT_ROWS and source.strides[-1] == 1 else None
    copy_tiles.launch(tape, source, target, tile, row=row)


def contiguous(tape: TapeBuilder, source: View, dtype: torch.dtype | None = None) -> View:
    """`source` itself if it is already contiguous and of that type, else a copy that is."""
    if source.is_contiguous() and dtype in (None, source.dtype):
        return source
    target = tape.empty(dtype or source.dtype, source.shape)
    copy(tape, source, target)
    return target


def as_bits(view: View) -> View:
    """The same bytes as integers, so that one kernel serves all the types of a size."""
    if view.dtype.itemsize in _BITS:
        return replace(view, dtype=_BITS[view.dtype.itemsize])
    halves = (*(2 * stride for stride in view.strides), 1)  # complex128
    return View(view.slot, torch.int64, (*view.shape, 2), halves, 2 * view.offset)

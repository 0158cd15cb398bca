"""Copies between any two layouts: strided, broadcast, transposed or cast."""

from dataclasses import replace

import torch

from foothill.kernel import language as tl
from foothill.kernel.caches import SECOND_CACHE
from foothill.kernel.pointwise import DTYPES
from foothill.ops.tiling import coalesce, fill_tile, grow_tile, memory_order
from foothill.runtime.tape import TapeBuilder, View

RUN_BYTES = 512  # that a tile reads, and writes, without a jump
TILE_BYTES = 32 << 10
SHORT_ROW_RUNS = (64, 2048)  # written and read, where rows move whole: reading is then what waits
WHOLE_LINES = 128  # rows of this many bytes waste no cache line in any order, so they are written in order
FAR_BYTES = 1024
STAGED_BYTES = SECOND_CACHE  # a smaller copy stays in the second cache
SHORT_ROWS = (
    8,
    16,
    32,
    64,
)  # heads and the card's formats end in these, and a known length saves the loop around each row
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@tl.kernel
def copy_tiles(
    source: tl.Ref, target: tl.Ref, tile: tuple[tl.Tile, ...], *, row: int | None, stages: tuple[int, ...]
) -> None:
    """Each tile passes through one local for each of `stages`, whose rows run along that axis."""
    axes = [tl.Blocks(size, step) for size, step in zip(target.shape, tile, strict=True)]
    if row:
        axes[-1] = tl.Blocks(row, row)
    for spans in tl.parallel(*axes):
        window = source[spans]
        for axis in stages:
            window = _stage(window, axis)
        target[spans].store(window.load())


def _stage(window: tl.Ref, axis: int) -> tl.Ref:
    """A local copy. Its rows are a cache line too long, or a power of two would put them all in one set."""
    order = [*(other for other in range(window.ndim) if other != axis), axis]
    rows = window.permute(*order)
    local = tl.local(rows.dtype, (*rows.shape[:-1], rows.shape[-1] + 64 // rows.dtype.itemsize))
    local = local.as_strided(rows.shape, local.strides)
    local.store(rows.load())
    return local.permute(*(order.index(other) for other in range(window.ndim)))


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
    row = target.shape[-1] if target.shape[-1] in SHORT_ROWS and source.strides[-1] == 1 else None
    written, read = SHORT_ROW_RUNS if row else (RUN_BYTES, RUN_BYTES)
    if source.strides[-1] == 1 and target.shape[-1] * source.dtype.itemsize >= WHOLE_LINES:
        read = 0
    tile = grow_tile([1] * target.ndim, target.shape, range(target.ndim), written // target.dtype.itemsize)
    tile = grow_tile(tile, target.shape, read_order, read // source.dtype.itemsize)
    tile = fill_tile(tile, target.shape, TILE_BYTES // target.dtype.itemsize)
    copy_tiles.launch(tape, source, target, tile, row=row, stages=_stages(source, target))


def _stages(source: View, target: View) -> tuple[int, ...]:
    """A transpose touches a little of many rows at once, which is slow if they are far apart. A local's are near."""
    last, size = target.ndim - 1, target.dtype.itemsize
    axis = source.strides.index(1) if 1 in source.strides else last
    if axis == last or target.strides[last] != 1 or source.dtype != target.dtype or target.numel * size < STAGED_BYTES:
        return ()
    if min(target.shape[axis], target.shape[last]) < 16 or target.strides[axis] * size < FAR_BYTES:
        return ()
    return (axis, last) if source.strides[last] * size >= FAR_BYTES else (last,)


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

"""`F.interpolate` in its nearest, linear and cubic modes, on one separable kernel."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from foothill.kernel import language as tl
from foothill.kernel.pointwise import HALF_TYPES
from foothill.ops.registry import lowers
from foothill.ops.resample_taps import taps
from foothill.ops.tiling import fill_tile, is_channels_last, memory_order
from foothill.runtime.internals import OpOverload, channels_last_strides, schema_of
from foothill.runtime.tape import TapeBuilder, View

aten = torch.ops.aten
TILE_ELEMENTS = 4096
LONGEST_AXIS = 1 << 24  # float32 coordinates are exact up to here
_TAP_COUNTS = {"nearest": 1, "nearest-exact": 1, "linear": 2, "cubic": 4}

Table = tuple[tl.Ref, tl.Ref | None]  # positions and weights, each [taps, output size]
Choice = tuple[tl.Tile, tl.Tile | None]  # one tap of a tile: its positions and its weights


@tl.kernel
def resample_tiles(
    x: tl.Ref, out: tl.Ref, tile: tuple[tl.Tile, ...], tables: tuple[Table | None, ...], *, tap_count: int
) -> None:
    """Blend along the outer axes, with plain vector loads, and then along the last axis, with permutes."""
    rank = out.ndim

    def along(axis: int, values: tl.Tile) -> tl.Tile:
        return functools.reduce(tl.Tile.unsqueeze, range(1, rank - axis), values)

    def choices(axis: int, span: tl.Span) -> list[Choice]:
        if (table := tables[axis]) is None:
            return [(along(axis, span.indices()), None)]
        positions, weights = table
        return [
            (along(axis, positions[tap, span].load()), along(axis, weights[tap, span].load()) if weights else None)
            for tap in range(tap_count)
        ]

    def kept(axis: int, length: tl.Size) -> list[Choice]:
        return [(along(axis, tl.arange(length)), None)]

    for spans in tl.parallel(*map(tl.Blocks, out.shape, tile)):
        source, picks = x, [choices(axis, span) for axis, span in enumerate(spans)]
        if tap_count > 1 and tables[-1] and any(tables[:-1]):
            source = tl.local(torch.float32, [*(span.length for span in spans[:-1]), x.shape[-1]])
            source.store(_blend(x, [*picks[:-1], kept(rank - 1, x.shape[-1])]))
            picks[:-1] = [kept(axis, span.length) for axis, span in enumerate(spans[:-1])]
        out[spans].store(_blend(source, picks))


def _blend(source: tl.Ref, picks: Sequence[Sequence[Choice]]) -> tl.Tile:
    total: Any = None
    for combination in itertools.product(*picks):
        value = source.gather(*(positions for positions, _ in combination))
        weights = [weight for _, weight in combination if weight is not None]
        if not weights:
            return value
        weight = functools.reduce(operator.mul, weights)
        total = value * weight if total is None else tl.fma(value, weight, total)
    return total


def resample(
    tape: TapeBuilder, mode: str, x: View, sizes: Sequence[int], align_corners: bool, scales: Sequence[float | None]
) -> Any:
    lengths = (*x.shape[2:], *sizes)
    if x.dtype not in (torch.float32, *HALF_TYPES) or x.ndim != 2 + len(scales) or len(sizes) != len(scales):
        return NotImplemented
    if not x.numel or min(lengths) < 1 or max(lengths) > LONGEST_AXIS:
        return NotImplemented
    axes = list(zip(x.shape[2:], sizes, scales, strict=True))
    if mode == "nearest" and any(scale and n in (m, 2 * m) and scale != n / m for m, n, scale in axes):
        return NotImplemented  # torch's own answer then depends on which of its kernels runs
    found = [None, None, *(taps(mode, m, n, align_corners, scale) for m, n, scale in axes)]
    shape = (*x.shape[:2], *sizes)
    out = tape.empty(x.dtype, shape, channels_last_strides(shape) if is_channels_last(x) else None)
    order = memory_order(out)
    tables = [
        axis and [None if part is None else tape.constant(torch.from_numpy(part)) for part in axis] for axis in found
    ]
    source, target = x.permute(order), out.permute(order)
    stages_rows = found[order[-1]] and sum(map(bool, found)) > 1  # so each input row is best blended only once
    tile = [1] * (x.ndim - 1) + [target.shape[-1] if stages_rows else 1]
    tile = fill_tile(tile, target.shape, TILE_ELEMENTS * target.shape[-1] // max(source.shape[-1], target.shape[-1]))
    resample_tiles.launch(tape, source, target, tile, [tables[axis] for axis in order], tap_count=_TAP_COUNTS[mode])
    return out


def _lower(mode: str, operator: OpOverload) -> None:
    names = [argument.name for argument in schema_of(operator).arguments]

    @lowers(operator)
    def lowering(tape: TapeBuilder, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        scales = [given.get(name) for name in names if name.startswith("scales")]
        return resample(tape, mode, given["self"], given["output_size"], given.get("align_corners", False), scales)


for _mode, _packets in {
    "nearest": (aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d),
    "nearest-exact": (aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d),
    "linear": (aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d),
    "cubic": (aten.upsample_bicubic2d,),
}.items():
    for _packet in _packets:
        _lower(_mode, _packet.default)

"""A copy of the input with its border of zeros, so that the kernels after it test no position."""

from collections.abc import Sequence

import torch

from foothill.kernel import language as tl
from foothill.ops.convolution.geometry import Run, select
from foothill.ops.copy import copy
from foothill.runtime.tape import TapeBuilder, View, dense_strides


@tl.kernel
def clear_border(padded: tl.Ref, starts: Sequence[tl.Tile], stops: Sequence[tl.Tile]) -> None:
    """`padded` is [plane, *space]. All that lies outside `starts` and `stops` becomes zero."""
    for plane in tl.parallel(padded.shape[0]):
        for axis, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            inside = [slice(*bounds) for bounds in zip(starts[:axis], stops[:axis], strict=True)]
            padded[(plane, *inside, slice(start))].store(0)
            padded[(plane, *inside, slice(stop, None))].store(0)


def pad(tape: TapeBuilder, x: View, before: Sequence[int], after: Sequence[int], channels_last: bool = True) -> View:
    """`x` with zeros around its space, and dense along its channels or else along its last spatial axis."""
    batch, *space, groups, channels = x.shape
    rank = len(space)
    dense = x.strides[-1 if channels > 1 else -2] if channels_last else x.strides[rank]
    if not any(before) and not any(after) and (dense == 1 or (channels_last and groups * channels == 1)):
        return x
    sizes = [low + size + high for low, size, high in zip(before, space, after, strict=True)]
    shape = (batch, *sizes, groups, channels)
    order = range(rank + 3) if channels_last else (0, rank + 1, rank + 2, *range(1, rank + 1))
    padded = tape.empty(x.dtype, shape, dense_strides(shape, order))
    if any(before) or any(after):
        planes, run = (batch, groups * channels) if channels_last else (batch * groups * channels, 1)
        _clear(tape, padded, (planes, *sizes), run, before, space)
    copy(tape, x, select(padded, [Run(low, 1, size) for low, size in zip(before, space, strict=True)]))
    return padded


def _clear(
    tape: TapeBuilder, padded: View, shape: Sequence[int], run: int, before: Sequence[int], space: Sequence[int]
) -> None:
    """The last spatial axis is taken together with the channels, and as bytes, so that one kernel serves a rank."""
    scales = [*[1] * (len(space) - 1), run * padded.dtype.itemsize]
    shape = (*shape[:-1], shape[-1] * scales[-1])
    as_bytes = View(padded.slot, torch.uint8, shape, dense_strides(shape))
    starts = [low * scale for low, scale in zip(before, scales, strict=True)]
    stops = [(low + size) * scale for low, size, scale in zip(before, space, scales, strict=True)]
    clear_border.launch(tape, as_bytes, starts, stops)

"""Filters as the panels of a matrix: [*taps, input channel] × output channel. `backwards` turns the taps around."""

import math
from collections.abc import Callable, Hashable, Sequence

import torch

from foothill.kernel import language as tl
from foothill.ops.convolution.geometry import reverse, unflatten
from foothill.ops.copy import copy
from foothill.ops.matmul.blocks import is_dense, staged
from foothill.ops.tiling import coalesce
from foothill.runtime.tape import TapeBuilder, View, dense_strides

TASK_CHANNELS = 32


@tl.kernel
def pack_plain_filters(filters: tl.Ref, packed: tl.Ref, *, backwards: bool) -> None:
    """In one pass over [group, tap, input, output] in torch's own layout, where taps and then one channel are dense."""
    form, (groups, taps, inputs, width) = tl.panel_format(filters.dtype), filters.shape
    for group, columns, channels in tl.parallel(groups, tl.Blocks(width, form.width), tl.Blocks(inputs, TASK_CHANNELS)):
        block = filters[group, :, channels, columns]
        block = block if backwards else block.permute(0, 2, 1)
        _, outer, inner = block.shape
        turned = staged(block.as_strided((inner * taps, outer), (1, block.strides[1])), filters.dtype)
        for tap in tl.loop(taps):
            matrix = unflatten(turned, (inner, taps), (outer,))[:, taps - 1 - tap if backwards else tap].load()
            depth = tl.Span(tap * inputs + channels.start, channels.length)
            tl.Panels(packed[group], width, form)[depth, columns].store(matrix.permute(1, 0) if backwards else matrix)


@tl.kernel
def pack_filters(filters: tl.Ref, packed: tl.Ref, *, backwards: bool) -> None:
    form, (groups, *window, width) = tl.panel_format(filters.dtype), filters.shape
    depth = math.prod(window)
    for group, columns in tl.parallel(groups, tl.Blocks(width, form.width)):
        source = reverse(filters[group, ..., columns], range(len(window) - 1) if backwards else ())
        if is_dense(source):
            matrix = tl.local(filters.dtype, (depth, columns.length))
            unflatten(matrix, window, [columns.length]).store(source.load())
        else:
            matrix = tl.local(filters.dtype, (columns.length, depth))
            unflatten(matrix, [columns.length], window).store(source.permute(len(window), *range(len(window))).load())
            matrix = matrix.permute(1, 0)
        tl.Panels(packed[group], width, form)[tl.Span(0, depth), columns].store(matrix.load())


def with_dense_channels(tape: TapeBuilder, filters: View) -> View:
    """Filters that are dense along one of their channel axes. torch's are dense along the taps."""
    if 1 in filters.strides[-2:]:
        return filters
    inputs, outputs, taps = filters.ndim - 2, filters.ndim - 1, range(1, filters.ndim - 2)
    inner, outer = sorted((inputs, outputs), key=lambda axis: filters.strides[axis])
    turned = tape.empty(filters.dtype, filters.shape, dense_strides(filters.shape, (0, inner, *taps, outer)))
    copy(tape, filters, turned)  # a plain transposition of a matrix, which no other order would be
    return turned


def packed_filters(tape: TapeBuilder, filters: View, backwards: bool) -> View:
    groups, *window, width = filters.shape
    form, (inputs, taps) = tl.panel_format(filters.dtype), (window[-1], math.prod(window[:-1]))
    shape = (groups, *form.shape(taps * inputs, width))
    (run,) = coalesce([filters.as_strided(window[:-1], filters.strides[1:-2])])
    is_plain = taps > 1 and run.strides == (1,) and filters.strides[-1 if backwards else -2] == taps

    def fill(packed: View) -> None:
        if is_plain and inputs % form.group == 0:
            flat = filters.as_strided((groups, taps, inputs, width), (filters.strides[0], 1, *filters.strides[-2:]))
            pack_plain_filters.launch(tape, flat, packed, backwards=backwards)
        elif filters.numel:
            pack_filters.launch(tape, with_dense_channels(tape, filters), packed, backwards=backwards)

    return prepared(tape, filters, ("filters", backwards), filters.dtype, shape, fill)


def prepared(
    tape: TapeBuilder,
    source: View,
    key: Hashable,
    dtype: torch.dtype,
    shape: Sequence[int],
    fill: Callable[[View], None],
) -> View:
    """Like `tape.derive`, which keeps the result between calls, but only for a weight."""
    if source.slot.is_weight and source.numel:
        return tape.derive(source, key, dtype, shape, fill)
    fill(target := tape.empty(dtype, shape))
    return target

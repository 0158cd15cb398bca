"""An attention problem, as the forward and backward kernels both see it."""

from typing import NamedTuple

import torch

from foothill.kernel import language as tl
from foothill.runtime.tape import View

UNLIMITED = 2**40  # a band this wide hides nothing


class Problem(NamedTuple):
    """softmax(scale·query·keyᵀ + bias)·value, where query i sees the keys from i - before to i + after."""

    query: View  # [batch, heads, rows, size]
    key: View  # [batch, key heads, keys, size]; consecutive query heads share a key head
    value: View  # [batch, key heads, keys, value size]
    bias: View | None  # [batch, heads, rows, keys]
    scale: float
    before: int = UNLIMITED
    after: int = UNLIMITED

    @property
    def scales_first(self) -> bool:
        """Otherwise scores keep their order and their -inf when scaled, so that can wait, which saves a pass."""
        return self.bias is not None or not 1e-20 < self.scale < 1e20

    @property
    def edges(self) -> tuple[int, int] | None:
        """Those of the band, unless it hides nothing."""
        if self.before >= self.query.shape[2] - 1 and self.after >= self.key.shape[2] - 1:
            return None
        return min(self.before, UNLIMITED), min(self.after, UNLIMITED)

    def grouped(self, view: View, may_turn: bool = True) -> View:
        """[batch, heads, rows, ...] as [batch, key heads, heads in a group, rows, ...].

        When decoding, the heads of a group become the rows of one tile, so that their keys are read once.
        """
        (batch, heads, *rest), (batch_stride, head_stride, *strides) = view.shape, view.strides
        group = heads // self.key.shape[1]
        shape = (batch, self.key.shape[1], group, *rest)
        view = view.as_strided(shape, (batch_stride, head_stride * group, head_stride, *strides))
        turns = may_turn and self.query.shape[2] == 1 and self.edges is None
        return view.permute([0, 1, 3, 2, *range(4, view.ndim)]) if turns else view


class Band(NamedTuple):
    before: tl.Tile
    after: tl.Tile

    def keys_seen(self, rows: tl.Span, keys: tl.Size) -> tl.Span:
        return _clipped(rows.start - self.before, rows.start + rows.length + self.after, keys)

    def rows_seeing(self, keys: tl.Span, rows: tl.Size) -> tl.Span:
        return _clipped(keys.start - self.after, keys.start + keys.length + self.before, rows)

    def hide_outside(self, scores: tl.Ref, rows: tl.Span, keys: tl.Span, key_axis: int) -> None:
        """Only the blocks on the band's edge pay for this."""
        lead = keys.start - rows.start
        with tl.when((lead + keys.length - 1 > self.after) | (lead - rows.length + 1 < -self.before)):
            ahead = tl.arange(keys.length, torch.int32).unsqueeze(1 - key_axis)
            ahead = ahead - tl.arange(rows.length, torch.int32).unsqueeze(key_axis)
            low, high = (tl.maximum(tl.minimum(edge - lead, 2**30), -(2**30)) for edge in (-self.before, self.after))
            scores.store(tl.where((ahead < low) | (ahead > high), -torch.inf, scores.load()))


def overlap(first: tl.Span, second: tl.Span) -> tl.Span:
    start = tl.maximum(first.start, second.start)
    stop = tl.minimum(first.start + first.length, second.start + second.length)
    return tl.Span(start, tl.minimum(tl.maximum(stop - start, 0), first.length))


def _clipped(start: tl.Size, stop: tl.Size, size: tl.Size) -> tl.Span:
    first = tl.minimum(tl.maximum(start, 0), size)
    return tl.Span(first, tl.maximum(tl.minimum(stop, size) - first, 0))


def or_zero(statistic: tl.Tile) -> tl.Tile:
    """What to subtract from the scores of a row. One that sees no key has -inf, and must not give NaN."""
    return tl.where(statistic == -torch.inf, 0.0, statistic)

"""The running softmax of a block of rows, which takes in one block of keys at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from foothill.kernel import language as tl
from foothill.ops.attention.problem import or_zero
from foothill.ops.matmul.blocks import parts


class Softmax(NamedTuple):
    """Weights are 2 to the power of `rate` times a score's distance from the largest."""

    largest: tl.Ref  # [rows]: of the scores so far
    total: tl.Ref  # [rows]: of the weights
    blend: tl.Ref  # the weighted sum of the values; its rows run along the same axis as those of the scores
    rate: tl.Tile | float

    def take_rows(self, scores: tl.Ref, values: tl.Ref, upcoming: tl.Ref) -> None:
        """Scores are [rows, keys], and values [keys, size]."""
        shift = self._raise_to(scores.load().max(1), key_axis=1)
        scores.store(tl.exp2((scores.load() - shift) * self.rate))
        self.total.store(self.total.load() + scores.load().sum(1))
        self.blend.store(tl.dot(scores.load(), values.load(), self.blend.load(), upcoming))

    def take_columns(self, scores: tl.Ref, values: tl.Ref) -> None:
        """Scores are [keys, rows] with room for one more key, and values [size, keys]."""
        keys, rows = scores.shape
        scores[keys].store(-torch.inf)
        step = scores.strides[0]
        even, odd = scores.as_strided((tl.ceil_div(keys, 2), 2, rows), (2 * step, step, 1)).unbind(1)
        # Cheaper than `maximum`. A NaN that it drops reaches the total all the same.
        first, second = even.load(), odd.load()
        shift = self._raise_to(tl.where(first > second, first, second).max(0), key_axis=0)
        for half in (even, odd):
            half.store(tl.exp2((half.load() - shift) * self.rate))
        weights = tl.Panels.of_pairs(even.load(), odd.load()) if tl.panel_format(values.dtype).group > 1 else None
        self.total.store(self.total.load() + (even.load() + odd.load()).sum(0))
        self.blend.store(tl.dot(values.load(), weights or scores.load(), self.blend.load()))

    def _raise_to(self, largest: tl.Tile, key_axis: int) -> tl.Tile:
        """Rescale the sums for a new block's largest scores, and return what to subtract from that block."""
        grown = tl.variable(tl.maximum(self.largest.load(), largest))
        shift = tl.variable(or_zero(grown.load())).load()
        with tl.when(self.total.load().max() != 0):
            decay = tl.variable(tl.exp2((self.largest.load() - shift) * self.rate)).load()
            self.total.store(self.total.load() * decay)
            self.blend.store(self.blend.load() * decay.unsqueeze(key_axis))
        self.largest.store(grown.load())
        return shift.unsqueeze(key_axis)


@dataclass(frozen=True)
class Softmaxes:
    """One for each block of a task's rows. Iterating it makes a loop of the kernel."""

    rows: tl.Span
    block: tl.Size
    key_axis: int
    stacked: Softmax  # each of its tensors has a first axis for the blocks

    @staticmethod
    def cleared(rows: tl.Span, block: tl.Size, size: tl.Size, key_axis: int, rate: tl.Tile | float) -> "Softmaxes":
        count = tl.ceil_div(rows.length, block)
        shapes = [(block,), (block,), (block, size) if key_axis else (size, block)]
        largest, total, blend = (tl.local(torch.float32, (count, *shape)) for shape in shapes)
        for ref, start in ((largest, -torch.inf), (total, 0.0), (blend, 0.0)):
            ref.store(start)
        return Softmaxes(rows, block, key_axis, Softmax(largest, total, blend, rate))

    def __iter__(self) -> Iterator[tuple[tl.Span, Softmax]]:
        largest, total, blend, rate = self.stacked
        for rows in parts(self.rows, self.block):
            number, used = (rows.start - self.rows.start) // self.block, tl.Span(0, rows.length)
            own_blend = blend[number, used] if self.key_axis else blend[number, :, used]
            yield rows, Softmax(largest[number, used], total[number, used], own_blend, rate)

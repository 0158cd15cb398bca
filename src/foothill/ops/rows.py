"""Rows that are moved by an index. A row whose index is out of range is passed over, so no access is out of bounds."""

import math
from typing import Any

import torch

from foothill.kernel import language as tl
from foothill.ops.copy import as_bits
from foothill.ops.tiling import coalesce
from foothill.runtime.tape import TapeBuilder, View

TASK_ELEMENTS = 4096
MOST_COPIES = 32


@tl.kernel
def scatter_rows(target: tl.Ref, slots: tl.Ref, rows: tl.Ref, *, depth: int) -> None:
    for number in tl.parallel(rows.shape[0]):
        rest = slots[number].load().to(torch.int64)
        with tl.when((rest >= 0) & (rest < math.prod(target.shape[:depth]))):
            place: list[tl.Tile] = []
            for size in reversed(target.shape[:depth]):
                place.insert(0, rest % size)
                rest = rest // size
            row = target[tuple(place)]
            row.as_strided(rows.shape[1:], row.strides).store(rows[number].load())


def write_rows(tape: TapeBuilder, target: View, slots: View, rows: View) -> None:
    """Put each row at its slot, which counts through those leading axes of `target` that a row lacks."""
    if not (rows.numel and target.numel):
        return
    depth = target.ndim - rows.ndim + 1
    target, rows = as_bits(target), as_bits(rows)
    inner = [view.as_strided((1, *view.shape[n:]), (0, *view.strides[n:])) for view, n in ((target, depth), (rows, 1))]
    target, rows = (
        view.as_strided((*view.shape[:n], *row.shape), (*view.strides[:n], *row.strides))
        for view, n, row in zip((target, rows), (depth, 1), coalesce(inner), strict=True)
    )
    scatter_rows.launch(tape, target, slots, rows, depth=depth)


@tl.kernel
def weighted_rows(rows: tl.Ref, places: tl.Ref, weights: tl.Ref | None, out: tl.Ref, *, copies: int) -> None:
    """The copies are unrolled, so that all their rows stream from memory at once and the sum stays in registers."""
    for token, columns in tl.parallel(out.shape[0], tl.Blocks(out.shape[1], TASK_ELEMENTS)):
        total = tl.full([columns.length], 0.0, torch.float32)
        for copy in range(copies):
            place = places[token, copy].load().to(torch.int64)
            inside = (place >= 0) & (place < rows.shape[0])
            row = rows[tl.where(inside, place, 0), columns].load().to(torch.float32)
            total = total + tl.where(
                inside, row * weights[token, copy].load().to(torch.float32) if weights else row, 0.0
            )
        out[token, columns].store(total)


def sum_rows(tape: TapeBuilder, rows: View, places: View, weights: View | None, dtype: torch.dtype) -> Any:
    """out[t] is the sum over k of rows[places[t, k]] · weights[t, k]."""
    if places.shape[1] > MOST_COPIES or not rows.numel:
        return NotImplemented
    out = tape.empty(dtype, (places.shape[0], rows.shape[1]))
    if out.numel:
        weighted_rows.launch(tape, rows, places, weights, out, copies=places.shape[1])
    return out

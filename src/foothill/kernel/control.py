"""Loops and conditions. A loop's Python body runs once, when the kernel is traced."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from foothill.kernel import ir, tracing
from foothill.kernel.memory import Span
from foothill.kernel.tiles import Operand, Size, Tile, apply, as_tile, to_dim


@dataclass(frozen=True, eq=False)
class Blocks:
    """An axis of `total` positions in runs of `size`. A loop over it yields spans, of which the last may be short."""

    total: Size
    size: Size

    def count(self) -> Size:
        return ceil_div(self.total, self.size)

    def span(self, index: Tile) -> Span:
        start = index * self.size
        if isinstance(self.total, int) and isinstance(self.size, int) and self.total % self.size == 0:
            return Span(start, self.size)
        return Span(start, apply("minimum", self.size, self.total - start))


def ceil_div(total: Any, size: Any) -> Any:
    return (total + (size - 1)) // size


def parallel(*axes: Size | Blocks) -> Iterator[Any]:
    """Independent iterations, the last axis fastest. As a kernel's only statement, they are shared among threads.

    Yields an index or a span for each axis: bare for one axis, else in a tuple.
    """
    return _iterate(axes, is_parallel=True)


def loop(*axes: Size | Blocks) -> Iterator[Any]:
    """Like `parallel`, but in order."""
    return _iterate(axes, is_parallel=False)


def _iterate(axes: Sequence[Size | Blocks], is_parallel: bool) -> Iterator[Any]:
    trace = tracing.current()
    counts = [axis.count() if isinstance(axis, Blocks) else axis for axis in axes]
    node = ir.Loop(tuple(ir.Index(torch.int64, (), to_dim(count)) for count in counts), is_parallel, [])
    trace.open(node)
    indices = [Tile(index, weak=True) for index in node.indices]
    items = [axis.span(i) if isinstance(axis, Blocks) else i for axis, i in zip(axes, indices, strict=True)]
    yield items[0] if len(items) == 1 else tuple(items)
    trace.close(node)


@contextlib.contextmanager
def when(condition: Operand) -> Iterator[None]:
    test = as_tile(condition).to(torch.bool)
    if test.ndim:
        raise tracing.error("a condition must be a scalar; use where() on tiles")
    node = ir.When(test.value, [])
    tracing.current().open(node)
    yield
    tracing.current().close(node)

"""The function that is being traced: its open blocks, and where in the source each node comes from."""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import TypeVar

import torch

from foothill.kernel import ir

_Node = TypeVar("_Node", bound=ir.Node)
_COMPILER_FILES = (os.path.dirname(__file__) + os.sep, contextlib.__file__)


def caller(front_end: tuple[str, ...] = ()) -> ir.Source | None:
    """The innermost running line that is neither the compiler's nor under one of the `front_end` paths."""
    hidden = _COMPILER_FILES + front_end
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(hidden):
        frame = frame.f_back
    return ir.Source(frame.f_code.co_filename, frame.f_lineno) if frame else None


class Trace:
    def __init__(self, front_end: tuple[str, ...] = ()) -> None:
        self._front_end = front_end
        self.blocks: list[list[ir.Node]] = [[]]
        self.source: ir.Source | None = None
        self.serial_numbers = itertools.count()
        self._added = 0
        self._scalars: dict[Hashable, ir.Value] = {}

    def position(self) -> ir.Source | None:
        return self.source or caller(self._front_end)

    def add(self, node: _Node) -> _Node:
        node.source = self.position()
        self._added += 1
        if self._added > ir.MOST_NODES:  # now, since the rest of a long Python loop might take hours to trace
            raise ir.KernelError(
                f"a kernel may have {ir.MOST_NODES:,} operations, and this one has more. A Python loop is traced once "
                "for each iteration, and a loop of the kernel only once",
                node.source,
            )
        self.blocks[-1].append(node)
        return node

    def scalar(self, key: Hashable, make: Callable[[], ir.Value]) -> ir.Value:
        """One node for each distinct scalar, so that equal sizes and offsets are identical."""
        if key not in self._scalars:
            self._scalars[key] = make()
        return self._scalars[key]

    def constant(self, value: bool | int | float, dtype: torch.dtype) -> ir.Value:
        number = float(value) if dtype.is_floating_point else bool(value) if dtype == torch.bool else int(value)
        return self.scalar((dtype, repr(number)), lambda: ir.Constant(dtype, (), number))

    @contextlib.contextmanager
    def aside(self) -> Iterator[list[ir.Node]]:
        """Collect the nodes that are made inside, for a pass to place."""
        self.blocks.append([])
        yield self.blocks[-1]
        self.blocks.pop()

    def open(self, node: ir.Loop | ir.When) -> None:
        self.blocks.append(self.add(node).body)

    def close(self, node: ir.Loop | ir.When) -> None:
        if self.blocks.pop() is not node.body:
            raise ir.KernelError("a loop inside this block was left with break or return", node.source)


_current: ContextVar[Trace] = ContextVar("kernel trace")


def active() -> Trace | None:
    return _current.get(None)


def current() -> Trace:
    trace = _current.get(None)
    if trace is None:
        raise ir.KernelError("tile operations work only while a kernel is being traced")
    return trace


@contextlib.contextmanager
def record(front_end: tuple[str, ...] = ()) -> Iterator[list[ir.Node]]:
    """Collect the nodes that tile operations make. No node is credited to a line under the `front_end` paths."""
    trace = Trace(front_end)
    token = _current.set(trace)
    try:
        yield trace.blocks[0]
    finally:
        _current.reset(token)
    if len(trace.blocks) > 1:
        raise ir.KernelError("this loop was left with break or return", trace.blocks[-2][-1].source)


@contextlib.contextmanager
def at(source: ir.Source | None) -> Iterator[None]:
    """Credit the nodes that are made inside to `source`, as a front end does for its user's lines."""
    trace = current()
    outer, trace.source = trace.source, source
    try:
        yield
    finally:
        trace.source = outer


def error(message: str) -> ir.KernelError:
    return ir.KernelError(message, current().position())

"""The tile IR: loops over tiles, and operations on tiles.

A block lists statements, and the values that read memory or are tiles, in program order. Scalar arithmetic is pure,
so it hangs off whatever uses it and has no place of its own. Nodes are compared by identity.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

MOST_NODES = 20_000  # of one function


class Source(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class KernelError(RuntimeError):
    """A kernel is ill-formed, or cannot be compiled or launched."""

    def __init__(self, message: str, source: Source | None = None) -> None:
        super().__init__(f"{source}: {message}" if source else message)
        self.message, self.source = message, source


@dataclass(eq=False)
class Node:
    source: Source | None = field(default=None, kw_only=True)


@dataclass(eq=False)
class Value(Node):
    """A tile, or a scalar if `shape` is empty."""

    dtype: torch.dtype
    shape: tuple[Dim, ...]


Dim = int | Value  # a size, stride or offset: known when tracing, or an int64 scalar


@dataclass(eq=False)
class Buffer(Node):
    """Memory that the kernel is given. Two buffers do not overlap, unless neither is written."""

    name: str
    dtype: torch.dtype


@dataclass(eq=False)
class Local(Buffer):
    """Uninitialised memory that is private to one task. Values that a loop carries live here."""

    size: Dim


@dataclass(eq=False)
class Temporary(Buffer):
    """Uninitialised memory that all tasks share. Only whole programs have these: see `kernel.partition`."""

    size: int


@dataclass(eq=False)
class Window(Node):
    """A strided part of a buffer, in elements."""

    buffer: Buffer
    offset: Dim
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    share: tuple[int, int] | None = None  # which `Ref.unbind` made it, and which of that one's results it lies in

    def is_apart_from(self, other: Window) -> bool:
        mine, theirs = self.share, other.share
        return self.buffer is not other.buffer or bool(mine and theirs and mine[0] == theirs[0] and mine != theirs)

    def same_as(self, other: Window) -> bool:
        mine = (self.buffer, self.offset, self.shape, self.strides)
        return mine == (other.buffer, other.offset, other.shape, other.strides)


@dataclass(eq=False)
class Argument(Value):
    name: str


@dataclass(eq=False)
class Constant(Value):
    value: bool | int | float


@dataclass(eq=False)
class Index(Value):
    """The counter of a loop: 0, 1, ... up to `count`."""

    count: Dim


@dataclass(eq=False)
class Iota(Value):
    """The tile 0, 1, 2, ..."""


@dataclass(eq=False)
class Pointwise(Value):
    """An entry of `pointwise.OPERATIONS`. Each operand is a scalar or has the result's shape."""

    op: str
    operands: tuple[Value, ...]


@dataclass(eq=False)
class Rearrange(Value):
    """Broadcast, permute, squeeze or unsqueeze: the operand's axis i runs along `axes[i]`, or stays at 0 for None."""

    operand: Value
    axes: tuple[int | None, ...]


@dataclass(eq=False)
class Reduce(Value):
    """Fold `axes` away with add, mul, maximum or minimum."""

    op: str
    operand: Value
    axes: tuple[int, ...]


@dataclass(eq=False)
class Dot(Value):
    """left[m, k] @ right[k, n], added to `start`, in float32 or int32. A `right` of rank 3 is in panels."""

    left: Value
    right: Value
    start: Value | None
    upcoming: Window | None = None  # a hint: this matrix is read next, so it is worth fetching meanwhile


@dataclass(eq=False)
class Pack(Value):
    """A matrix as panels, for the right side of a dot. It is always stored at once."""

    operand: Value
    group: int


@dataclass(eq=False)
class Load(Value):
    window: Window
    streams: bool = False  # a hint: this comes from main memory, and what lies after it is read next


@dataclass(eq=False)
class Gather(Value):
    """window[indices], one index for each axis. Where `mask` is false nothing is read, and the result is zero."""

    window: Window
    indices: tuple[Value, ...]
    mask: Value | None


@dataclass(eq=False)
class Store(Node):
    window: Window
    value: Value


@dataclass(eq=False)
class Scatter(Node):
    """window[indices] = value, where `mask` is true."""

    window: Window
    indices: tuple[Value, ...]
    value: Value
    mask: Value | None


@dataclass(eq=False)
class Loop(Node):
    """A nest of loops. The iterations of a parallel one are independent, and are the kernel's tasks."""

    indices: tuple[Index, ...]
    parallel: bool
    body: list[Node]


@dataclass(eq=False)
class When(Node):
    condition: Value
    body: list[Node]


@dataclass(eq=False)
class Sweep(Node):
    """Stores over one shape that may run element by element, in one pass. Only targets make these."""

    shape: tuple[Dim, ...]
    body: list[Node]


@dataclass(eq=False)
class Function(Node):
    name: str
    parameters: tuple[Buffer | Argument, ...]
    body: list[Node]


Write = Store | Scatter
Read = Load | Gather
Compound = Loop | When | Sweep


def operands(node: Node) -> tuple[Value, ...]:
    """The values that a node computes from. Sizes, strides and offsets are not among them."""
    found: tuple[Value | None, ...]
    match node:
        case Pointwise():
            return node.operands
        case Rearrange() | Reduce() | Pack():
            return (node.operand,)
        case Store():
            return (node.value,)
        case Dot():
            found = (node.left, node.right, node.start)
        case Gather():
            found = (*node.indices, node.mask)
        case Scatter():
            found = (node.value, *node.indices, node.mask)
        case _:
            return ()
    return tuple(value for value in found if value is not None)


def references(node: Node) -> Iterator[Node]:
    """Every node that this one names, but not those in its body."""
    for content in vars(node).values():
        if isinstance(content, Node):
            yield content
        elif type(content) is tuple:
            yield from (item for item in content if isinstance(item, Node))


def has_place(node: Node) -> bool:
    """Whether the node stands in a block."""
    if isinstance(node, Value):
        return bool(node.shape) or isinstance(node, Read | Reduce | Rearrange)
    return not isinstance(node, Buffer | Window)


def walk(block: list[Node]) -> Iterator[Node]:
    """The nodes of a block and of the blocks inside it, in program order."""
    for node in block:
        yield node
        if isinstance(node, Compound):
            yield from walk(node.body)


def reachable(roots: Iterator[Node] | list[Node]) -> dict[Node, None]:
    """The roots and all that they name, as an ordered set."""
    seen: dict[Node, None] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen[node] = None
            pending.extend(references(node))
    return seen


def written_buffers(block: list[Node]) -> set[Buffer]:
    return {node.window.buffer for node in walk(block) if isinstance(node, Write)}


def locals_of(function: Function) -> list[Local]:
    accesses = (node for node in walk(function.body) if isinstance(node, Read | Write))
    return list({node.window.buffer: None for node in accesses if isinstance(node.window.buffer, Local)})


def task_loop(function: Function) -> Loop | None:
    """The parallel loop that makes up the whole kernel. Without one, the kernel is a single task."""
    only = function.body[0] if len(function.body) == 1 else None
    return only if isinstance(only, Loop) and only.parallel else None

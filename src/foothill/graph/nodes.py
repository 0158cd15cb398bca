"""The graph that is fused: a few kinds of node, and strided views of them.

A node stands for a tensor with the strides that eager would give it, and views count in those strides. Whether it
gets memory at all, and in what layout, is decided later.
"""

from __future__ import annotations

import enum
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from foothill.graph import strides as stride_math
from foothill.graph.strides import Ints, dense, order_of, reordered
from foothill.kernel.pointwise import compute_type
from foothill.runtime.internals import OpOverload
from foothill.runtime.tape import View

_positions = itertools.count()


class Need(enum.Enum):
    """The layout that a call wants an operand in."""

    EAGER = enum.auto()
    ANY = enum.auto()
    CHANNELS_LAST = enum.auto()


@dataclass(eq=False, kw_only=True, slots=True)
class Node:
    dtype: torch.dtype = torch.bool
    shape: Ints = ()
    strides: Ints = ()
    inputs: Sequence[Strided] = ()
    position: int = field(default_factory=_positions.__next__)  # the order of the program

    is_kept: bool = True  # it is stored, and not computed again wherever it is read
    is_exact: bool = False  # a half type is rounded even where it is not stored
    is_output: bool = False
    is_written: bool = False  # its memory is changed in place
    writes: bool = False  # it changes other nodes' memory

    epoch: int = 0  # the number of writes in place before it
    readers: set[Hashable] = field(default_factory=set)  # the loops and calls that load it
    needs: list[tuple[Strided, Need]] = field(default_factory=list)  # of the calls among them
    memory: View | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def has_fixed_layout(self) -> bool:
        return self.is_output or self.is_written

    @property
    def stored(self) -> View:
        assert self.memory is not None, "a node is read before it has memory"
        return self.memory

    def whole(self) -> Strided:
        return Strided(self, self.dtype, self.shape, self.strides, 0)


@dataclass(eq=False, kw_only=True, slots=True)
class Given(Node):
    """An input or a constant."""


@dataclass(eq=False, kw_only=True, slots=True)
class Iota(Node):
    """Element i is i."""


@dataclass(eq=False, kw_only=True, slots=True)
class Map(Node):
    """`function` of tiles, applied to each element. Operands are first cast to `compute`, unless that is None."""

    function: Callable[..., Any]
    operands: tuple[Operand, ...]
    compute: torch.dtype | None
    is_costly: bool


@dataclass(eq=False, kw_only=True, slots=True)
class Reduce(Node):
    """The input, with its last axis folded by the tile method `fold`."""

    fold: str


@dataclass(eq=False, kw_only=True, slots=True)
class Assembly(Node):
    """Each input is put in a box of its own shape, which begins at its `starts`. Later ones cover earlier ones."""

    starts: Sequence[Ints] = ()


@dataclass(eq=False, kw_only=True, slots=True)
class Write(Node):
    """The first input is copied into the second, in place."""


@dataclass(eq=False, kw_only=True, slots=True)
class Extern(Node):
    """A call that is not fused: one of our lowerings, or torch's kernel."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    lowering: Callable[..., Any] | None
    results: list[Result | None] = field(default_factory=list)


@dataclass(eq=False, kw_only=True, slots=True)
class Result(Node):
    call: Extern


def identity(tile: Any) -> Any:
    return tile


@dataclass(slots=True)
class Strided:
    """A view of a node. Strides may be negative, and `dtype` may read the node's bytes as another type."""

    node: Node
    dtype: torch.dtype
    shape: Ints
    strides: Ints
    offset: int

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def _arithmetic(self, function: Callable[..., Any], other: Operand, is_costly: bool = False) -> Strided:
        """Half types give float32."""
        dtype = torch.promote_types(self.dtype, other.dtype) if isinstance(other, Strided) else self.dtype
        return apply(function, self, other, dtype=compute_type(dtype), is_costly=is_costly)

    def __add__(self, other: Operand) -> Strided:
        return self._arithmetic(operator.add, other)

    def __sub__(self, other: Operand) -> Strided:
        return self._arithmetic(operator.sub, other)

    def __mul__(self, other: Operand) -> Strided:
        return self._arithmetic(operator.mul, other)

    def __truediv__(self, other: Operand) -> Strided:
        return self._arithmetic(operator.truediv, other, is_costly=True)

    def view(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> Strided:
        return Strided(self.node, self.dtype, tuple(shape), tuple(strides), self.offset + skip)

    def expand(self, shape: Sequence[int]) -> Strided:
        if shape == self.shape:
            return self
        kept = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, [0] * (len(shape) - self.ndim) + kept)

    def permute(self, order: Sequence[int]) -> Strided:
        return self.view([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def narrow(self, axis: int, start: int, length: int) -> Strided:
        shape = list(self.shape)
        shape[axis] = length
        return self.view(shape, self.strides, start * self.strides[axis])

    def reshape(self, shape: Sequence[int]) -> Strided:
        strides = stride_math.reshaped(self.shape, self.strides, tuple(shape))
        if strides is None:
            return copy(self, self.dtype, dense(self.shape)).view(shape, dense(shape))
        return self.view(shape, strides)

    def to(self, dtype: torch.dtype) -> Strided:
        """A cast that rounds."""
        if dtype == self.dtype:
            return self
        if self.dtype.is_floating_point and not dtype.is_floating_point:
            self.exactly()
        return copy(self, dtype).exactly()

    def exactly(self) -> Strided:
        """For readers that tell close values apart, such as comparisons: they must all see the rounded value."""
        self.node.is_exact = True
        return self

    def kept(self) -> Strided:
        self.node.is_kept = True
        return self


Operand = Strided | bool | int | float


def apply(
    function: Callable[..., Any],
    *operands: Operand,
    dtype: torch.dtype,
    compute: torch.dtype | None = None,
    casts: bool = True,
    is_costly: bool = False,
) -> Strided:
    """A pointwise node of type `dtype`. It `casts` its operands to `compute`: by default, `dtype` widened."""
    tensors = [operand for operand in operands if isinstance(operand, Strided)]
    shape = tensors[0].shape if tensors else ()
    if any(tensor.shape != shape for tensor in tensors):
        columns = itertools.zip_longest(*(reversed(tensor.shape) for tensor in tensors), fillvalue=1)
        shape = tuple(map(max, columns))[::-1]
        operands = tuple(item.expand(shape) if isinstance(item, Strided) else item for item in operands)
        tensors = [operand for operand in operands if isinstance(operand, Strided)]
    return Map(
        dtype=dtype,
        shape=shape,
        strides=dense_like(tensors[0]) if tensors else (),
        inputs=tensors,
        is_kept=False,
        function=function,
        operands=operands,
        compute=(compute or compute_type(dtype)) if casts else None,
        is_costly=is_costly,
    ).whole()


def dense_like(tensor: Strided) -> Ints:
    if stride_math.is_dense(tensor.shape, tensor.strides):
        return tensor.strides
    return dense(tensor.shape, reordered(list(range(tensor.ndim)), tensor.strides))


def copy(source: Strided, dtype: torch.dtype, strides: Ints | None = None) -> Strided:
    node = apply(identity, source, dtype=dtype, casts=False).node
    node.strides = node.strides if strides is None else strides
    return node.whole()


def as_tensor(operand: Operand, dtype: torch.dtype) -> Strided:
    """The operand, rounded to `dtype`."""
    if isinstance(operand, Strided):
        return operand.to(dtype)
    return apply(identity, operand, dtype=dtype).exactly()


def arange(length: int) -> Strided:
    return Iota(dtype=torch.int64, shape=(length,), strides=(1,), is_kept=False).whole()


def fold_last(fold: str, source: Strided, dtype: torch.dtype) -> Strided:
    shape = source.shape[:-1]
    strides = dense(shape, order_of(source.strides[:-1]))
    return Reduce(dtype=dtype, shape=shape, strides=strides, inputs=[source], fold=fold).whole()


def assemble(dtype: torch.dtype, shape: Sequence[int], pieces: Sequence[tuple[Sequence[int], Strided]]) -> Strided:
    """A tensor made of (start, source) pieces."""
    pieces = [(start, source) for start, source in pieces if source.numel]
    return Assembly(
        dtype=dtype,
        shape=tuple(shape),
        strides=dense(shape),
        inputs=[source for _, source in pieces],
        starts=[tuple(start) for start, _ in pieces],
    ).whole()

"""A tape as data: a flat list of native calls over slots of memory.

Eager plans, compiled graphs, captured graphs and pypto kernels are all built with `TapeBuilder`. Nothing here
touches memory; `replay` hands a finished tape to the glue.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from foothill.runtime.internals import OpOverload


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a tensor with no gaps, whose axes lie in `order`, outermost first. By default it is contiguous."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def may_overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements may share a place."""
    reach = 0
    for stride, size in sorted((stride, size) for size, stride in zip(shape, strides, strict=True) if size > 1):
        if stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


class SlotKind(enum.Enum):
    INPUT = enum.auto()  # starts at the data pointer of a tensor that each replay is given
    CONSTANT = enum.auto()  # starts at the data pointer of a tensor that the tape keeps alive
    FRESH = enum.auto()  # in the arena, unless an output views it: then each replay allocates it
    RESULT = enum.auto()  # starts at the data pointer of a tensor that an ATen call returns
    DERIVED = enum.auto()  # filled by a `Derive` step


class Touch(enum.IntFlag):
    """What some work does to a tensor. Two streams may safely share one that each touches only in part."""

    NONE = 0
    READS = 1
    WRITES = 2
    READS_ALL = 4  # it is sure to read every element
    WRITES_ALL = 8


@dataclass(eq=False)
class Slot:
    """A block of memory whose address is known only at replay."""

    kind: SlotKind
    nbytes: int = 0  # of a FRESH or DERIVED slot
    tensor: torch.Tensor | None = None  # of a CONSTANT slot
    is_weight: bool = False  # likely to hold the same values at the next replay, so worth deriving from
    surely: Touch = Touch.NONE  # of an input: READS_ALL and WRITES_ALL, where the tape's author knows them


@dataclass(frozen=True)
class View:
    """A strided tensor in a slot. Strides and offset count elements."""

    slot: Slot
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def is_contiguous(self) -> bool:
        dense = dense_strides(self.shape)
        return all(size == 1 or got == want for size, got, want in zip(self.shape, self.strides, dense, strict=True))

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> View:
        """Another view of the slot, which starts `skip` elements after this one."""
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=self.offset + skip)

    def permute(self, order: Sequence[int]) -> View:
        return self.as_strided([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def expand(self, shape: Sequence[int]) -> View:
        kept = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.as_strided(shape, [0] * (len(shape) - self.ndim) + kept)


@dataclass(frozen=True)
class KernelCall:
    """Run tasks 0 to `tasks` of a generated kernel on torch's thread pool.

    `entry` is the address of `void (const int64_t *words, int64_t begin, int64_t end, void *scratch)`. Each argument
    is one word: a view's address, an int64 or a float64. Thread t first takes the t-th run of `chunk` tasks, then
    whichever run is next. `scratch` is private to the thread and aligned to 64 bytes.

    The code may be unloaded once the `entry` object is gone, so pass that on, and not a number equal to it.
    """

    name: str
    entry: int
    args: tuple[View | int | float, ...]
    written: tuple[View, ...]
    tasks: int
    chunk: int
    scratch_bytes: int


@dataclass(frozen=True)
class AtenCall:
    """Call a torch operator. Views stand for its tensor arguments, also inside lists.

    `results` has one entry for each tensor that the operator returns, lists flattened. An entry is None where the
    result is not wanted, or is an argument that was written in place. A result that comes back with other strides
    than its view has is copied into that layout.
    """

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[View | None, ...]
    on_device: bool = False  # call it as a program would, on npu tensors, so that their formats count


@dataclass(frozen=True)
class Derive:
    """Fill `target` from `source` alone by running `steps`, as when a weight is packed.

    If the source is an npu tensor, its storage keeps the result under `key` and the source's geometry, for every tape
    to share, until the storage is next written or is freed. Otherwise the steps run at each replay.
    """

    source: View
    key: Hashable
    target: Slot
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Scope:
    """Run `steps` inside one profiler event."""

    name: str
    steps: tuple[Step, ...]
    scratch_bytes: int = 0  # for each program, if the steps launch a Triton kernel


Step = KernelCall | AtenCall | Derive | Scope


@dataclass(frozen=True)
class Tape:
    """An output that views an input's slot shares that input's storage; outputs in one slot share a storage."""

    inputs: tuple[View, ...]
    steps: tuple[Step, ...]
    outputs: tuple[View, ...]


@dataclass
class TapeBuilder:
    inputs: list[View] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    def input(self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> View:
        """Declare the next tensor that a replay is given."""
        self.inputs.append(View(Slot(SlotKind.INPUT), dtype, tuple(shape), tuple(strides)))
        return self.inputs[-1]

    def constant(self, tensor: torch.Tensor) -> View:
        return View(Slot(SlotKind.CONSTANT, tensor=tensor), tensor.dtype, tuple(tensor.shape), tensor.stride())

    def empty(self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] | None = None) -> View:
        """Uninitialised memory, contiguous unless `strides` says otherwise."""
        return _allocate(SlotKind.FRESH, dtype, shape, strides)

    def result(self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] | None = None) -> View:
        """A place for a tensor that an `AtenCall` returns."""
        return _allocate(SlotKind.RESULT, dtype, shape, strides)

    def derive(
        self, source: View, key: Hashable, dtype: torch.dtype, shape: Sequence[int], fill: Callable[[View], None]
    ) -> View:
        """A contiguous tensor that depends on `source` and `key` alone. `fill` adds the steps that write it."""
        target = _allocate(SlotKind.DERIVED, dtype, shape, None)
        first = len(self.steps)
        fill(target)
        self.steps[first:] = [Derive(source, key, target.slot, tuple(self.steps[first:]))]
        return target

    def inline(self, tape: Tape, inputs: Sequence[View]) -> list[View]:
        """Add the steps of another tape, with `inputs` in place of its own, and return its outputs."""
        given = {formal.slot: actual for formal, actual in zip(tape.inputs, inputs, strict=True)}
        slots: dict[Slot, Slot] = {}

        def moved(value: Any) -> Any:
            if isinstance(value, View) and value.slot in given:
                actual = given[value.slot]
                skip, rest = divmod(actual.offset * actual.dtype.itemsize, value.dtype.itemsize)
                if rest:
                    raise ValueError(f"a tape views its input as {value.dtype}, but the input is not aligned for that")
                return replace(value, slot=actual.slot, offset=value.offset + skip)
            if isinstance(value, Slot):
                return slots.setdefault(value, replace(value))
            if isinstance(value, View | KernelCall | AtenCall | Derive | Scope):
                return replace(value, **{name: moved(item) for name, item in vars(value).items() if name != "key"})
            if isinstance(value, dict):
                return {name: moved(item) for name, item in value.items()}
            return type(value)(map(moved, value)) if type(value) in (list, tuple) else value

        self.steps.extend(moved(tape.steps))
        return list(moved(tape.outputs))

    def finish(self, outputs: Sequence[View]) -> Tape:
        return Tape(tuple(self.inputs), tuple(self.steps), tuple(outputs))


def _allocate(kind: SlotKind, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] | None) -> View:
    steps = tuple(int(step) for step in (dense_strides(shape) if strides is None else strides))
    return View(Slot(kind, span(shape, steps) * dtype.itemsize), dtype, tuple(shape), steps)

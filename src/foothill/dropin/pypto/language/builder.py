"""The kernel that is being traced: its open loops and conditions, and what each has touched."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from pypto.errors import FRONT_END, ScopeError
from pypto.language import regions
from pypto.language.regions import Region

from foothill.kernel import ir, tracing
from foothill.kernel.affine import Linear, Prover
from foothill.kernel.bounds import Bounds
from foothill.kernel.tiles import Size, to_dim

if TYPE_CHECKING:
    from pypto.language.faults import Check
    from pypto.language.memory import Place

RECENT_WRITES = 16  # those that a new one is compared with, so that tracing stays linear


class Counter(NamedTuple):
    """A loop as its author sees it."""

    name: str
    start: int | None  # None if it is known only when the kernel runs
    step: int

    def describe(self, turn: int) -> str:
        return (
            f"iteration {turn} of {self.name}" if self.start is None else f"{self.name}={self.start + turn * self.step}"
        )


@dataclass(eq=False)
class Scope:
    node: ir.Loop | ir.When | None
    touched: list[Region] = field(default_factory=list)  # here or further in, in memory from further out
    changed: set[ir.Buffer] = field(default_factory=set)
    surely_written: dict[ir.Buffer, list[Region]] = field(default_factory=dict)
    last_condition: tuple[ir.When, Any] | None = None


class Builder:
    def __init__(self, body: list[ir.Node]) -> None:
        self.body = body
        self.scopes = [Scope(None)]
        self.prover = Prover()
        self.bounds = Bounds({})  # the weaker ranges that a target sees
        self.counters: dict[ir.Index, Counter] = {}
        self.checks: list[Check] = []
        self.faults = ir.Temporary("faults", torch.int64, 0)  # one word for each check
        self.unread_shadows: set[ir.Buffer] = set()
        self.declared: dict[int, Place] = {}  # the arguments of `pypto.function`, by the id of their declaration
        self.hints: dict[str, Any] = {}

    @property
    def loops(self) -> list[ir.Index]:
        return [scope.node.indices[0] for scope in self.scopes if isinstance(scope.node, ir.Loop)]

    @property
    def is_conditional(self) -> bool:
        return any(isinstance(scope.node, ir.When) for scope in self.scopes)

    @property
    def is_surely_reached(self) -> bool:
        return not self.is_conditional and all(isinstance(index.count, int) for index in self.loops)

    def linear(self, size: Size) -> Linear:
        return self.prover.linear(to_dim(size))

    def at_most(self, small: Size, large: Size) -> bool:
        """Whether that is proved."""
        return self.prover.at_most(self.linear(small), self.linear(large))

    def open(self, node: ir.Loop | ir.When) -> None:
        tracing.current().open(node)
        self.scopes.append(Scope(node))

    def close(self, node: ir.Loop | ir.When) -> None:
        scope = self.scopes.pop()
        if scope.node is not node:
            raise left_early(scope)
        tracing.current().close(node)
        if isinstance(node, ir.Loop):
            node.parallel = regions.is_parallel(self.prover, node, scope.touched, scope.changed)
            each_turn = [region for written in scope.surely_written.values() for region in written]
            for region in regions.swept(self.prover, node, each_turn):
                self.note_written(region)

    def note_access(self, region: Region, home: Scope, writes: bool) -> None:
        for scope in self.scopes[self.scopes.index(home) + 1 :]:
            scope.touched.append(region)
            if writes:
                scope.changed.add(region.buffer)

    def note_written(self, region: Region) -> None:
        for earlier in reversed(self._surely_written(region.buffer)[-RECENT_WRITES:]):
            region = regions.joined(self.prover, earlier, region) or region
        self.scopes[-1].surely_written.setdefault(region.buffer, []).append(region)

    def is_written(self, region: Region) -> bool:
        """Whether that is proved, whenever this point is reached."""
        return any(regions.covers(self.prover, w, region) for w in reversed(self._surely_written(region.buffer)))

    def _surely_written(self, buffer: ir.Buffer) -> list[Region]:
        return [region for scope in self.scopes for region in scope.surely_written.get(buffer, ())]


def left_early(scope: Scope) -> ScopeError:
    return ScopeError(
        "this loop was left with break or return. Its body is traced once, so guard it with pypto.when() instead",
        scope.node.source if scope.node else None,
    )


_current: ContextVar[Builder | None] = ContextVar("pypto kernel", default=None)
active = _current.get


def current() -> Builder:
    if (builder := _current.get()) is None:
        raise ScopeError("this works only inside a kernel: under @pypto.frontend.jit or `with pypto.function(...)`")
    return builder


@contextlib.contextmanager
def building() -> Iterator[Builder]:
    with tracing.record(FRONT_END) as body:
        token = _current.set(builder := Builder(body))
        try:
            yield builder
        finally:
            _current.reset(token)

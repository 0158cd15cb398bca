"""Loops and conditions. Their Python bodies run once, when the kernel is traced."""

import inspect
import math
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from pypto.errors import NotConcreteError, ScopeError, ShapeError
from pypto.language import scalars
from pypto.language.builder import Counter, current
from pypto.language.rebinding import Watch
from pypto.language.scalars import SymbolicScalar, integer
from pypto.language.tensor import Operand, Tensor, place_of

from foothill.kernel import ir
from foothill.kernel import language as tl

MOST_ITERATIONS = 1 << 40  # more would never end, and with this cap no offset wraps


def loop(
    start: SymbolicScalar | int,
    stop: SymbolicScalar | int | None = None,
    step: int = 1,
    *,
    name: str | None = None,
    idx_name: str | None = None,
) -> Iterator[SymbolicScalar]:
    """Like `range`, with bounds that may be symbolic. Iterations run in parallel where that is proved to be safe."""
    builder, frame = current(), sys._getframe(1)
    first, end = (integer(bound, "a loop's bound") for bound in ((0, start) if stop is None else (start, stop)))
    stride = integer(step, "a loop's step")
    if not isinstance(stride, int) or stride == 0:
        raise NotConcreteError("Not concrete value: a loop's step must be a constant other than 0")
    count = tl.ceil_div(end - first if stride > 0 else first - end, abs(stride))
    if isinstance(count, int) and count <= 0:
        return
    index = ir.Index(torch.int64, (), tl.to_dim(scalars.smaller(count, MOST_ITERATIONS)))
    watches = _watches(frame)
    label = idx_name or watches[0].loop_variable() or name or "index"
    builder.counters[index] = Counter(str(label), first if isinstance(first, int) else None, stride)
    builder.open(node := ir.Loop((index,), False, []))
    yield SymbolicScalar(first + tl.Tile(index, weak=True) * stride)
    builder.close(node)
    for watch in watches:
        _refuse(watch.carried(), watch.frame, "is rebound in a loop, but the next iteration would not see that")


def _watches(frame: FrameType) -> list[Watch]:
    """A generator that holds a loop makes its caller's `for` a part of the body."""
    is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
    return [Watch(frame), *(_watches(frame.f_back) if is_generator and frame.f_back else ())]


def _refuse(found: tuple[str, int | None] | None, frame: FrameType, fault: str) -> None:
    if found:
        name, line = found
        raise ScopeError(
            f"`{name}` {fault}, since the body is traced once. Assign into a tensor, as in `{name}[:] = ...`, "
            "or compute a number from the loop's index",
            ir.Source(frame.f_code.co_filename, line or frame.f_lineno),
        )


class _Block:
    def __init__(self, test: tl.Tile) -> None:
        self._test = test

    def __enter__(self) -> None:
        self._watch, self._node = Watch(sys._getframe(1)), ir.When(self._test.value, [])
        current().open(self._node)

    def __exit__(self, error: Any, *_: Any) -> None:
        if error is None:
            current().close(self._node)
            current().scopes[-1].last_condition = self._node, self._test
            if self._watch.is_left_early():
                raise ScopeError(
                    "this block is left with continue, break or return, which would then happen always, since it is "
                    "traced once. Put the code that is to be skipped under the opposite condition",
                    self._node.source,
                )
            _refuse(self._watch.leaked(), self._watch.frame, "is rebound under a condition, but would be so always")


def when(condition: Operand) -> _Block:
    """`with pypto.when(i > 0):` runs its block only where the scalar, or the tensor of one element, is true."""
    if not isinstance(condition, Tensor):
        return _Block(tl.as_tile(scalars.operand(condition)).to(torch.bool))
    if math.prod(condition.dims) != 1:
        raise ShapeError(f"a condition is one value, not a tensor of shape {condition.shape}: use pypto.where")
    return _Block(place_of(condition).arranged([]).load().to(torch.bool))


def otherwise() -> _Block:
    """`with pypto.otherwise():` is the `else` of the `when` block before it."""
    scope = current().scopes[-1]
    body = current().body if scope.node is None else scope.node.body
    if scope.last_condition is None or body[-1] is not scope.last_condition[0]:
        raise ScopeError("pypto.otherwise() must come right after a pypto.when() block")
    return _Block(~scope.last_condition[1])

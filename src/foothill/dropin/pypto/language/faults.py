"""Checks that cannot be proved while tracing. The kernel notes a failure in a word of memory and goes on harmlessly.

The tape's last step reads those words and raises.
"""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from pypto import errors
from pypto.errors import OutOfBoundsError, PyptoError, user_line
from pypto.language.builder import Counter, current
from pypto.language.scalars import larger, smaller

from foothill.kernel import ir
from foothill.kernel import language as tl
from foothill.kernel.interpreter import Interpreter
from foothill.kernel.tiles import Size, to_dim
from foothill.runtime.registration import lasting_library

COUNTER_BITS = 62  # one word holds every counter, so that two threads that fail cannot mix theirs
Detail = Callable[[Callable[[Size], int]], str]  # says more, given the means to evaluate sizes


class Check(NamedTuple):
    error: str
    message: str
    source: ir.Source | None
    counters: Sequence[tuple[Counter, int]]  # each with its number of bits


def fail_if(condition: tl.Tile | bool, error: type[PyptoError], message: str, detail: Detail | None = None) -> None:
    """Raise now if the condition is seen to hold in a first or last iteration, or else when the kernel finds it."""
    builder, test = current(), tl.as_tile(condition)
    if condition is False:
        return
    known = not any(isinstance(node, ir.Read | ir.Argument) for node in ir.reachable([test.value, *builder.loops]))
    for turns in _corners(builder.loops, {}) if known and not builder.is_conditional else ():
        interpreter = Interpreter(turns)
        if interpreter.number(test.value):
            more = f": {detail(functools.partial(_evaluate, interpreter))}" if detail else ""
            raise error(message + more + iteration([(builder.counters[index], turn) for index, turn in turns.items()]))
    _check_when_running(test, error, message)


def _evaluate(interpreter: Interpreter, size: Size) -> int:
    return interpreter.number(to_dim(size))


def _corners(loops: Sequence[ir.Index], outer: dict[ir.Index, int]) -> Iterator[dict[ir.Index, int]]:
    if not loops:
        yield outer
    elif (count := Interpreter(outer).number(loops[0].count)) > 0:
        for turn in sorted({0, count - 1}):
            yield from _corners(loops[1:], outer | {loops[0]: turn})


def iteration(turns: Sequence[tuple[Counter, int]]) -> str:
    return f" (at {', '.join(counter.describe(turn) for counter, turn in turns)})" if turns else ""


def _check_when_running(test: tl.Tile, error: type[PyptoError], message: str) -> None:
    builder = current()
    word = tl.Ref(builder.faults, builder.faults.size, (), ())
    builder.faults.size += 1
    code: Any = 1
    counters, shift = [], 0
    for index in builder.loops:
        bits = min(int(builder.prover.range(index)[1]).bit_length(), 24)
        if shift + bits <= COUNTER_BITS:
            code += (tl.Tile(index) & ((1 << bits) - 1)) << (shift + 1)
            counters.append((builder.counters[index], bits))
            shift += bits
    builder.checks.append(Check(error.__name__, message, user_line(), counters))
    with tl.when(test), tl.when(word.load() == 0):
        word.store(code)


def inside(offset: Size, length: Size, room: Size, subject: str) -> Size:
    """Check that `length` elements from `offset` lie in `room`. The offset that is returned does, come what may."""
    builder = current()
    fits = builder.at_most(0, offset) and builder.at_most(offset + length, room)
    if fits and builder.at_most(offset + 1, room):
        return offset
    if not fits:

        def detail(evaluate: Callable[[Size], int]) -> str:
            first = evaluate(offset)
            return f"it covers {first}:{first + evaluate(length)} of {evaluate(room)}"

        outside = (length > 0) & ((offset < 0) | (offset > room - length))
        fail_if(outside, OutOfBoundsError, subject, detail)
    return larger(smaller(offset, room - larger(length, 1)), 0)


def raise_first(faults: torch.Tensor, checks: str) -> None:
    """`checks` is JSON, so that a tape holds all that its errors need."""
    for position, word in enumerate(faults.tolist()):
        if word:
            error, message, source, counters = json.loads(checks)[position]
            turns, word = [], word >> 1
            for counter, bits in counters:
                turns.append((Counter(*counter), word & ((1 << bits) - 1)))
                word >>= bits
            raise getattr(errors, error)(message + iteration(turns), source and ir.Source(*source))


library = lasting_library("foothill")
library.define("pypto_raise_first(Tensor faults, str checks) -> ()")
library.impl("pypto_raise_first", raise_first, "CompositeExplicitAutograd")

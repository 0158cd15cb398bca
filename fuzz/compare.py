"""Judges a program against torch on the CPU, and shrinks one that fails."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from foothill.card.faults import CardError
from foothill.graph.capture import Stuck
from fuzz.generate import is_sound
from fuzz.modes import Mode
from fuzz.programs import Program, target_of
from fuzz.reference import Reference


class Outcome(enum.Enum):
    CLEAN = "clean"
    SKIPPED = "skipped"  # the card would refuse the program, or it needs Python between its tapes
    WRONG = "wrong"
    RAISED = "raised"


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str = ""


def judge(program: Program, mode: Mode) -> Verdict:
    reference_of = functools.cache(Reference)
    try:
        for number, (case, results) in enumerate(mode.run(program), 1):
            for name, got in results.items():
                if difference := reference_of(case).difference(name, got.cpu()):
                    inputs = "" if case is program else "".join(f"\n{described}" for described in case.inputs)
                    return Verdict(Outcome.WRONG, f"In run {number}, {difference}{inputs}")
    except (CardError, Stuck) as refusal:
        return Verdict(Outcome.SKIPPED, f"{type(refusal).__name__}: {refusal.__context__ or refusal}")
    except Exception as error:
        return Verdict(Outcome.RAISED, f"{type(error).__name__}: {str(error)[:600]}")
    return Verdict(Outcome.CLEAN)


def shrink(program: Program, fails: Callable[[Program], bool]) -> Program:
    while smaller := next(filter(fails, filter(is_sound, _simpler(program))), None):
        program = smaller
    return program


def _simpler(program: Program) -> Iterator[Program]:
    changed, lines = functools.partial(dataclasses.replace, program), program.lines
    for end, line in enumerate(lines, 1):
        if (name := target_of(line)) and (lines[:end], (name,)) != (lines, program.outputs):
            yield changed(lines=lines[:end], outputs=(name,))
    for dropped in reversed(range(len(lines))):
        outputs = tuple(name for name in program.outputs if name != target_of(lines[dropped]))
        yield changed(lines=lines[:dropped] + lines[dropped + 1 :], outputs=outputs)
    for number, old in enumerate(program.inputs):
        for new in (old._replace(has_specials=False), old.contiguous()):
            if new != old:
                yield changed(inputs=(*program.inputs[:number], new, *program.inputs[number + 1 :]))

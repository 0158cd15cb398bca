"""A graph and its tape as text."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foothill.graph.trace import Symbol, Trace, replace
from foothill.runtime.tape import AtenCall, KernelCall, Step, Tape

_numbers = itertools.count()


def write(folder: str | None, trace: Trace, tape: Tape) -> None:
    if folder is None:
        return
    Path(folder).mkdir(parents=True, exist_ok=True)
    lines = ["# operators", *_operators(trace), "", "# tape", *describe(tape.steps), ""]
    Path(folder, f"tape_{os.getpid()}_{next(_numbers)}.txt").write_text("\n".join(lines))


def describe(steps: Sequence[Step]) -> list[str]:
    lines = []
    for step in steps:
        if isinstance(step, KernelCall):
            lines.append(f"kernel {step.name}, {step.tasks} tasks")
        elif isinstance(step, AtenCall):
            lines.append(f"call {step.op}")
        else:
            lines += [f"{type(step).__name__.lower()}:", *(f"  {line}" for line in describe(step.steps))]
    return lines


class _Name(str):
    __repr__ = str.__str__


def _operators(trace: Trace) -> list[str]:
    def name(symbol: Symbol) -> Any:
        return _Name(f"t{symbol.storage}:{str(symbol.layout.dtype).removeprefix('torch.')}{list(symbol.layout.shape)}")

    return [
        f"{replace(list(call.results), Symbol, name)} = {call.op}{replace(call.args, Symbol, name)}"
        for call in trace.calls
    ]

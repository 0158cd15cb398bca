"""Judges a program against torch on the CPU, and shrinks one that fails."""

import dataclasses
from collections.abc import Iterator

import torch

from fuzz.modes import Mode, reference
from fuzz.programs import Program


def fault_in(program: Program, mode: Mode) -> str | None:
    wanted = reference(program)
    names = [*program.outputs, *(f"x{number}" for number in range(len(program.inputs)))]
    try:
        for name, got, want in zip(names, mode(program), wanted, strict=True):
            slack = max(4 * torch.finfo(want.dtype).eps, 2e-5) if name.startswith("r") else 0
            torch.testing.assert_close(
                got.cpu(), want, rtol=slack, atol=slack, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}"
            )
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def shrink(program: Program, mode: Mode) -> Program:
    while smaller := next((simpler for simpler in _simpler(program) if _still_fails(simpler, mode)), None):
        program = smaller
    return program


def _still_fails(program: Program, mode: Mode) -> bool:
    try:
        return fault_in(program, mode) is not None
    except (NameError, RuntimeError):  # torch itself no longer runs it
        return False


def _simpler(program: Program) -> Iterator[Program]:
    for field in ("outputs", "lines"):
        items = getattr(program, field)
        for dropped in reversed(range(len(items))):
            yield dataclasses.replace(program, **{field: items[:dropped] + items[dropped + 1 :]})

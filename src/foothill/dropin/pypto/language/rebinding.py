"""Finds Python variables that a traced block cannot carry, by reading the bytecode of the frame that runs it.

The body of a loop or a condition runs once, so `total = total + x` in it would silently mean something else,
and so would `continue` under a condition.
"""

import bisect
import dis
import functools
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

_VARIABLES = ("FAST", "NAME", "DEREF", "CLOSURE")
_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_TIDYING = ("NOP", "NOT_TAKEN", "EXTENDED_ARG", "POP_TOP", "POP_EXCEPT")


class _Mention(NamedTuple):
    offset: int
    name: str
    is_store: bool
    line: int | None


class Watch:
    """The variables of a frame as they are at the start of a block."""

    def __init__(self, frame: FrameType) -> None:
        self.frame, self._start, self._before = frame, frame.f_lasti, dict(frame.f_locals)
        self._mentions = _mentions(frame.f_code)
        running = _instructions(frame.f_code)[_position(frame.f_code, self._start)]
        end = running.argval if running.opname == "FOR_ITER" else self._start
        self._body = [mention for mention in self._mentions if self._start < mention.offset < end]

    def loop_variable(self) -> str | None:
        return self._body[0].name if self._body and self._body[0].is_store else None

    def carried(self) -> tuple[str, int | None] | None:
        """A variable that the loop reads and then rebinds, with the line that does so."""
        read_first = _read_first(self._body)
        return self._first_rebound(m for m in self._body if m.is_store and m.name in read_first)

    def leaked(self) -> tuple[str, int | None] | None:
        """A variable that the block which ends now has rebound, and that is read after it."""
        now = self.frame.f_lasti
        read_first = _read_first(mention for mention in self._mentions if mention.offset > now)
        inside = (mention for mention in self._mentions if self._start < mention.offset < now)
        return self._first_rebound(m for m in inside if m.is_store and m.name in read_first)

    def is_left_early(self) -> bool:
        """Whether the `with` block that ends now goes on elsewhere than it would after a swallowed exception."""
        code = self.frame.f_code
        instructions, entries = _instructions(code), dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        handlers = [_position(code, entry.target) for entry in entries if entry.start > self._start]
        if not handlers or instructions[handlers[0] + 1].opname != "WITH_EXCEPT_START":
            return False  # the block was entered by a call, as ExitStack does
        swallowed = next(item.argval for item in instructions[handlers[0] :] if item.opname.endswith("_IF_TRUE"))
        now = _position(code, self.frame.f_lasti) + 1
        return _next_line(code, now) != _next_line(code, _position(code, swallowed))

    def _first_rebound(self, stores: Iterable[_Mention]) -> tuple[str, int | None] | None:
        after: dict[str, Any] = dict(self.frame.f_locals)
        for _, name, _, line in stores:
            if name in self._before and after.get(name) is not self._before[name]:
                return name, line
        return None


def _read_first(mentions: Iterable[_Mention]) -> set[str]:
    first: dict[str, bool] = {}
    for mention in mentions:
        first.setdefault(mention.name, mention.is_store)
    return {name for name, is_store in first.items() if not is_store}


@functools.lru_cache(256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _position(code: CodeType, offset: int) -> int:
    """Of the instruction that holds the offset. Once Python has specialised a call, `f_lasti` may lie inside one."""
    return bisect.bisect_right(_instructions(code), offset, key=lambda instruction: instruction.offset) - 1


def _line(instruction: dis.Instruction) -> int | None:
    return instruction.positions.lineno if instruction.positions else None


def _next_line(code: CodeType, position: int) -> int | None:
    """The line that next does something. None for a bare return, whose copies have the lines of what leads to them."""
    instructions = _instructions(code)
    while (found := instructions[position]).opname in _JUMPS + _TIDYING:
        position = _position(code, found.argval) if found.opname in _JUMPS else position + 1
    returns = found.opname == "RETURN_CONST" or (
        found.opname == "LOAD_CONST" and instructions[position + 1].opname == "RETURN_VALUE"
    )
    return None if returns and found.argval is None else _line(found)


@functools.lru_cache(256)
def _mentions(code: CodeType) -> list[_Mention]:
    """Each use of a variable."""
    mentions = []
    for instruction in _instructions(code):
        words = instruction.opname.split("_")
        if words[0] in ("LOAD", "STORE") and words[1] in _VARIABLES and "CLEAR" not in words:
            # From Python 3.13, one instruction may name two variables.
            names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            actions = [word for word in words if word in ("LOAD", "STORE")]
            mentions += [
                _Mention(instruction.offset, name, action == "STORE", _line(instruction))
                for name, action in zip(names, actions, strict=True)
            ]
    return mentions

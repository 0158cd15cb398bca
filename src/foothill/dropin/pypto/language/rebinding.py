"""Finds Python variables that a traced block cannot carry, by reading the bytecode of the frame that runs it.

The body of a loop or a condition runs once, so `total = total + x` in it would silently mean something else.
"""

import dis
import functools
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple


class _Mention(NamedTuple):
    offset: int
    name: str
    is_store: bool
    line: int | None


class Watch:
    """The variables of a frame as they are at the start of a block."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, self._start, self._before = frame, frame.f_lasti, dict(frame.f_locals)
        self._mentions, loop_ends = _read(frame.f_code)
        end = loop_ends.get(self._start, self._start)
        self._body = [mention for mention in self._mentions if self._start < mention.offset < end]

    def loop_variable(self) -> str | None:
        return self._body[0].name if self._body and self._body[0].is_store else None

    def carried(self) -> tuple[str, int | None] | None:
        """A variable that the loop reads and then rebinds, with the line that does so."""
        read_first = _read_first(self._body)
        return self._first_rebound(m for m in self._body if m.is_store and m.name in read_first)

    def leaked(self) -> tuple[str, int | None] | None:
        """A variable that the block which ends now has rebound, and that is read after it."""
        now = self._frame.f_lasti
        read_first = _read_first(mention for mention in self._mentions if mention.offset > now)
        inside = (mention for mention in self._mentions if self._start < mention.offset < now)
        return self._first_rebound(m for m in inside if m.is_store and m.name in read_first)

    def _first_rebound(self, stores: Iterable[_Mention]) -> tuple[str, int | None] | None:
        after: dict[str, Any] = dict(self._frame.f_locals)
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
def _read(code: CodeType) -> tuple[list[_Mention], dict[int, int]]:
    """Each use of one of the code's own variables, and where each `for` loop ends."""
    mentions, loop_ends = [], {}
    for instruction in dis.get_instructions(code):
        words = instruction.opname.split("_")
        if instruction.opname == "FOR_ITER":
            loop_ends[instruction.offset] = instruction.argval
        elif words[0] in ("LOAD", "STORE") and words[1] in ("FAST", "NAME", "DEREF") and "CLEAR" not in words:
            # From Python 3.13, one instruction may name two variables.
            names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            actions = [word for word in words if word in ("LOAD", "STORE")]
            line = instruction.positions.lineno if instruction.positions else None
            mentions += [
                _Mention(instruction.offset, name, action == "STORE", line)
                for name, action in zip(names, actions, strict=True)
                if name not in code.co_freevars
            ]
    return mentions, loop_ends

"""Finds the line of the user's program that led to a call."""

import enum
import functools
import os
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from types import FrameType

UNKNOWN = "an unknown line"
_FOOTHILL = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PRINTING = os.path.join("torch", "_tensor_str.py")


class _Owner(enum.Enum):
    PLUMBING = enum.auto()  # foothill, torch and Python itself
    LIBRARY = enum.auto()
    USER = enum.auto()


_numbered: list[tuple[str, int]] = [("", 0)]
_numbers: dict[tuple[str, int], int] = {}
_lock = threading.RLock()


def current() -> str:
    return describe(_lines_outside_plumbing())


def _lines_outside_plumbing() -> Iterator[tuple[str, int]]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _owner(file := frame.f_code.co_filename) is not _Owner.PLUMBING:  # a line's number is slow to find
            yield file, frame.f_lineno
        frame = frame.f_back


def describe(stack: Iterable[tuple[str, int]]) -> str:
    """The user's innermost line, after the library's if the call came through one. `stack` is innermost first."""
    in_library = None
    for file, number in stack:
        owner = _owner(file)
        if owner is _Owner.USER:
            return f"{in_library}, called from {file}:{number}" if in_library else f"{file}:{number}"
        if owner is _Owner.LIBRARY and in_library is None:
            in_library = f"{file}:{number}"
    return in_library or UNKNOWN


def number_of(frame: FrameType) -> int:
    """The number that the glue keeps for a frame's line: 0 for plumbing, and negative in a library."""
    line = frame.f_code.co_filename, frame.f_lineno
    owner = _owner(line[0])
    if owner is _Owner.PLUMBING:
        return 0
    with _lock:
        if line not in _numbers:
            _numbers[line] = len(_numbered)
            _numbered.append(line)
    return _numbers[line] if owner is _Owner.USER else -_numbers[line]


def describe_numbered(*numbers: int) -> str | None:
    return describe(_numbered[abs(number)] for number in numbers if number) if any(numbers) else None


def is_printing() -> bool:
    """Whether torch is formatting a tensor. The operators that it calls for that are not the program's."""
    return any(frame.f_code.co_filename.endswith(_PRINTING) for frame in _frames())


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _owner(file: str) -> _Owner:
    torch = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or _FOOTHILL) + os.sep
    if file.startswith((_FOOTHILL, torch, "<frozen", "<eval_with_key")):
        return _Owner.PLUMBING
    if {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return _Owner.LIBRARY
    return _Owner.PLUMBING if file.startswith(sysconfig.get_path("stdlib") + os.sep) else _Owner.USER

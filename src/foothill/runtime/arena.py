"""Packs blocks whose lifetimes are known into one arena."""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
ALIGNMENT = 64


class Lifetime(NamedTuple):
    first: int  # the first and the last step that uses the block
    last: int
    nbytes: int


def plan_arena(lifetimes: Mapping[_Key, Lifetime]) -> tuple[dict[_Key, int], int]:
    """Each block's offset, and the arena's size. Blocks that are alive in the same step share no byte."""
    starting, ending = defaultdict(list), defaultdict(list)
    for key, lifetime in lifetimes.items():
        size = -(-lifetime.nbytes // ALIGNMENT) * ALIGNMENT
        starting[lifetime.first].append((size, key))
        ending[lifetime.last].append((size, key))

    offsets: dict[_Key, int] = {}
    space, total = _Space(), 0
    for step in sorted(starting.keys() | ending.keys()):
        for size, key in sorted(starting[step], key=lambda block: -block[0]):
            offsets[key] = space.take(size) if size else 0
        total = max(total, space.top)
        for size, key in ending[step]:
            if size:
                space.give_back(offsets[key], offsets[key] + size)
    return offsets, total


class _Space:
    """All from `top` on is free, and so are the gaps below it. No call looks at each block that is alive."""

    def __init__(self) -> None:
        self.top = 0
        self._gaps: list[tuple[int, int]] = []  # the size and start of each, sorted
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> int:
        """From the tightest gap that fits."""
        tightest = bisect.bisect_left(self._gaps, (size, 0))
        if tightest == len(self._gaps):
            self.top += size
            return self.top - size
        start, end = self._close(self._gaps[tightest][1])
        if start + size < end:
            self._open(start + size, end)
        return start

    def give_back(self, start: int, end: int) -> None:
        if start in self._start_of:
            start, _ = self._close(self._start_of[start])
        if end in self._end_of:
            _, end = self._close(end)
        if end == self.top:
            self.top = start
        else:
            self._open(start, end)

    def _open(self, start: int, end: int) -> None:
        bisect.insort(self._gaps, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start

    def _close(self, start: int) -> tuple[int, int]:
        end = self._end_of.pop(start)
        del self._start_of[end], self._gaps[bisect.bisect_left(self._gaps, (end - start, start))]
        return start, end

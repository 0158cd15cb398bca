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
    taken: list[tuple[int, int]] = []  # sorted byte ranges
    total = 0
    for step in sorted(starting.keys() | ending.keys()):
        for size, key in sorted(starting[step], key=lambda block: -block[0]):
            offsets[key] = start = _tightest_gap(taken, size)
            bisect.insort(taken, (start, start + size))
            total = max(total, start + size)
        for size, key in ending[step]:
            taken.remove((offsets[key], offsets[key] + size))
    return offsets, total


def _tightest_gap(taken: list[tuple[int, int]], size: int) -> int:
    gaps = []
    position = 0
    for start, end in taken:
        if start - position >= size:
            gaps.append((start - position, position))
        position = max(position, end)
    return min(gaps)[1] if gaps else position

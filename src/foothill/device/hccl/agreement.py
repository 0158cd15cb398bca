"""What each rank tells the others about its call, and whether those calls fit together."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch.distributed import DistBackendError

_MOST_DIMENSIONS = 8  # that a header spells out


class Call(NamedTuple):
    name: str  # with its reduction and its root, if it has them
    dtype: str
    shape: tuple[int, ...]
    sends: tuple[int, ...]  # how many elements this rank gives to each rank
    receives: tuple[int, ...]  # and expects from each
    elementwise: bool = False  # so every rank's tensor has one shape

    def describe(self) -> str:
        return f"{self.name} on {self.dtype} {list(self.shape)}" if self.dtype else self.name


def header_bytes(ranks: int) -> int:
    return 128 + 21 * (_MOST_DIMENSIONS + 2 * ranks)


def encode(call: Call) -> bytes:
    text = json.dumps(call._replace(shape=call.shape[:_MOST_DIMENSIONS]))
    return text.encode().ljust(header_bytes(len(call.sends)))


@functools.lru_cache(maxsize=1024)
def check(headers: tuple[bytes, ...], ranks: tuple[int, ...]) -> None:
    """Raises unless the calls fit together. `ranks` are their callers' global ranks."""
    calls = [Call(*json.loads(header)) for header in headers]
    problem = _problem(calls, ranks)
    if problem is not None:
        callers: dict[str, list[int]] = {}
        for call, rank in zip(calls, ranks, strict=True):
            callers.setdefault(call.describe(), []).append(rank)
        raise DistBackendError(f"hccl: {problem}. On the card this hangs or corrupts data.{_table(callers)}")


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _problem(calls: Sequence[Call], ranks: Sequence[int]) -> str | None:
    if len({call.name for call in calls}) > 1:
        return "the ranks disagree on the collective"
    if len({call.dtype for call in calls}) > 1:
        return "the ranks disagree on the type"
    for source, target in itertools.product(range(len(calls)), repeat=2):
        sent, expected = calls[source].sends[target], calls[target].receives[source]
        if sent != expected:
            return (
                f"the ranks disagree on the size: rank {ranks[source]} sends {sent} elements "
                f"to rank {ranks[target]}, which expects {expected}"
            )
    # A flat buffer may stand for any shape, but [2, 3] against [3, 2] pairs the wrong elements.
    shapes = {tuple(size for size in call.shape if size != 1) for call in calls if call.elementwise}
    if len({shape for shape in shapes if len(shape) > 1}) > 1:
        return "the ranks disagree on the shape"
    return None


def _table(callers: Mapping[str, Sequence[int]]) -> str:
    return "".join(f"\n  {name_ranks(ranks)}: {call}" for call, ranks in callers.items())

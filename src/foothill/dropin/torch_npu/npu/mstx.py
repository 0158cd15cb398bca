"""Marks and ranges, which show in a profile as torch's own annotations."""

import collections
import contextlib
import itertools
import re
import threading
from collections.abc import Iterator

import torch
from torch.autograd.profiler import record_function

_ids = itertools.count(1)
_open: dict[int, record_function] = {}


class _Stacks(threading.local):
    def __init__(self) -> None:
        self.by_domain: dict[str, list[int]] = collections.defaultdict(list)


_stacks = _Stacks()


class mstx:
    """A stream's work is over when it has been issued, so a range is the same whichever stream it names."""

    @staticmethod
    def range_start(message: str, stream: torch.Stream | None = None, domain: str = "default") -> int:
        range_id = next(_ids)
        name = message if domain == "default" else f"{domain}: {message}"
        # torch writes names into a trace without escaping them.
        _open[range_id] = record_function(re.sub(r'["\\\x00-\x1f]', "_", name)).__enter__()
        return range_id

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if range_id not in _open:
            raise ValueError(f"no range is open with the id {range_id!r}")
        _open.pop(range_id).__exit__(None, None, None)

    @staticmethod
    def range_push(message: str, stream: torch.Stream | None = None, domain: str = "default") -> int:
        """Return the depth of the new range."""
        stack = _stacks.by_domain[domain]
        stack.append(mstx.range_start(message, stream, domain))
        return len(stack) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        """Return the depth of the range that ended, or -1 if none was open."""
        stack = _stacks.by_domain[domain]
        if not stack:
            return -1
        mstx.range_end(stack.pop())
        return len(stack)

    @staticmethod
    def mark(message: str, stream: torch.Stream | None = None, domain: str = "default") -> None:
        mstx.range_end(mstx.range_start(message, stream, domain))

    @staticmethod
    @contextlib.contextmanager
    def mstx_range(message: str, stream: torch.Stream | None = None, domain: str = "default") -> Iterator[None]:
        """A range round a block, or round each call of a function that it decorates."""
        range_id = mstx.range_start(message, stream, domain)
        try:
            yield
        finally:
            mstx.range_end(range_id)

"""Pauses Python's garbage collector, which all threads share."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

from foothill.runtime.locks import fork_safe_lock

_lock = fork_safe_lock()
_pausers: list[int] = []  # threads, once for each pause that is open
_was_enabled = False


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """When the last pause ends, the collector is as the first one found it."""
    global _was_enabled
    thread = threading.get_ident()
    with _lock:
        if not _pausers:
            _was_enabled = gc.isenabled()
        _pausers.append(thread)
        gc.disable()
    try:
        yield
    finally:
        _end_pause(thread)


def _end_pause(thread: int) -> None:
    with _lock:
        _pausers.remove(thread)
        if _was_enabled and not _pausers:
            gc.enable()


def _end_the_pauses_of_other_threads() -> None:
    for thread in [thread for thread in _pausers if thread != threading.get_ident()]:
        _end_pause(thread)


os.register_at_fork(after_in_child=_end_the_pauses_of_other_threads)

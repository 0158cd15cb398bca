"""Locks that a forked child never inherits from another thread, which does not exist there to release them."""

from __future__ import annotations

import os
import threading

_locks: list[threading.RLock] = []
_forking = threading.local()


def fork_safe_lock() -> threading.RLock:
    """A re-entrant lock for the life of the process. A fork waits until no other thread holds it."""
    _locks.append(lock := threading.RLock())
    return lock


def _take_all() -> None:
    """Waits for one lock at a time, holding no other, since threads may take them in any order."""
    held = _forking.held = []
    while missing := [lock for lock in _locks if lock not in held]:
        if not missing[0].acquire(blocking=False):
            _release_all()
            missing[0].acquire()
        held.append(missing[0])


def _release_all() -> None:
    while _forking.held:
        _forking.held.pop().release()


os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)

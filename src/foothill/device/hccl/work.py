"""Asynchronous calls: the threads that run them in order, and the handles that torch and users wait on."""

from __future__ import annotations

import atexit
import functools
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import DistBackendError, Work

from foothill.device import streams
from foothill.runtime.glue import native
from foothill.runtime.internals import never_compiled, work_from_future

Job = Callable[[], None]
_EXIT_GRACE = 2.0  # seconds that a lane may take to finish at exit

_lanes: weakref.WeakSet[Lane] = weakref.WeakSet()
_lent: set[Handle] = set()
_unseen_failures: dict[futures.Future[None], Exception] = {}  # of calls that nothing has waited for


class Lane:
    """Runs jobs one at a time, in order. Its thread is a daemon, so a rank that fails can exit and fail its peers."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Job, futures.Future[None]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last: futures.Future[None] | None = None
        self._lock = threading.Lock()
        _lanes.add(self)

    def run(self, job: Job) -> None:
        """On this thread, once the earlier jobs are done."""
        with self._lock:
            self.drain()
            job()

    def submit(self, job: Job) -> futures.Future[None]:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=_serve, args=(self._jobs,), name="hccl", daemon=True)
                self._thread.start()
                weakref.finalize(self, self._jobs.put, None)
            self._last = futures.Future()
            self._jobs.put((job, self._last))
            return self._last

    def drain(self) -> None:
        if self._last is not None:
            self._last.exception()

    def close(self) -> None:
        if self._thread is not None:
            self._jobs.put(None)
            self._thread.join(_EXIT_GRACE)


def _serve(jobs: queue.SimpleQueue[tuple[Job, futures.Future[None]] | None]) -> None:
    while (entry := jobs.get()) is not None:
        job, outcome = entry
        try:
            job()
        except Exception as error:
            _unseen_failures[outcome] = error
            outcome.set_exception(error)
        else:
            del job, entry  # the waiter may count on its tensors being free
            outcome.set_result(None)


class Handle(Work):
    """As on the card, waiting for it orders the waiting stream after the stream that it ran on."""

    def __init__(
        self, tensors: list[Tensor], outcome: futures.Future[None], stream: streams.StreamState, after_wait: Job
    ) -> None:
        super().__init__()
        self._after_wait = after_wait
        self._tensors, self._outcome, self._device = tensors, outcome, stream.device
        streams.observe()  # so that torch.npu.synchronize() waits for it
        self._issued = streams.EventState()
        streams.record(self._issued, stream)
        self._own_references = native().owners(self.boxed())

    def lend(self) -> Any:
        """The form that an operator returns. torch keeps only the C++ half, so this half is kept while it does."""
        boxed = self.boxed()
        for handle in tuple(_lent):
            handle._release_if_returned()
        _lent.add(self)
        return boxed

    def _release_if_returned(self) -> None:
        if native().owners(self.boxed()) <= self._own_references:
            _lent.discard(self)

    @never_compiled
    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        try:
            self._outcome.result(timeout.total_seconds() or None)
        except futures.TimeoutError:
            raise DistBackendError(f"hccl: the call did not finish within {timeout.total_seconds():g} s") from None
        except Exception:
            _unseen_failures.pop(self._outcome, None)
            raise
        streams.wait(self._issued, streams.current_stream(self._device))
        self._release_if_returned()
        self._after_wait()
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return self._outcome.done() and streams.query_event(self._issued)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self._outcome.done() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    @never_compiled
    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        """Waits first. The card's futures are complete at once too, and hooks rely on their callbacks' order."""
        return _completed(self.result())


@functools.cache
def finished() -> Any:
    """What an operator returns for a blocking call. torch only waits for it."""
    return work_from_future(_completed([])).boxed()


def _completed(tensors: list[Tensor]) -> torch.futures.Future[list[Tensor]]:
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(tensors)
    return future


def _drain_all() -> None:
    for lane in tuple(_lanes):
        lane.drain()
    errors = list(_unseen_failures.values())
    _unseen_failures.clear()
    if errors:
        raise errors[0]


@atexit.register
def _close_all() -> None:
    """A daemon thread that returns from torch while Python shuts down would abort the process."""
    for lane in tuple(_lanes):
        lane.close()
    _lent.clear()
    finished.cache_clear()


streams.on_device_wait.append(_drain_all)

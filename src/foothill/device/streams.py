"""Streams and events, as happens-before.

Work runs in order on the calling thread. Vector clocks track what the card would guarantee about that order, so
that a race can be reported although it cannot happen here. `stamp` names the work being issued to a stream now;
`ordered_before` and `host_has_seen` tell whether that work is sure to be over.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

DEFAULT_STREAM = 0
# As on the card, new streams come in turn from a fixed pool for each priority. That also bounds the clocks.
POOL_SIZE = 32


class Queue(Protocol):
    """Takes the work of streams that are being captured, or that wait for an event still to be recorded."""

    is_open: bool

    def join(self, stream: StreamState) -> None: ...

    def refuse_host_wait(self, what: str) -> None: ...

    def is_done(self, what: str) -> bool: ...


@dataclass(eq=False)
class StreamState:
    device: int
    id: int
    epoch: int = 1  # goes up whenever an event or the host takes note of the work so far
    seen: Clock = field(default_factory=dict)
    queue: Queue | None = None

    def __repr__(self) -> str:
        return f"the default stream of npu:{self.device}" if self.id == DEFAULT_STREAM else f"stream {self.id}"


Clock = dict[StreamState, int]  # for each stream, the last epoch that is sure to be over


class Stamp(NamedTuple):
    stream: StreamState
    epoch: int


@dataclass(eq=False)
class EventState:
    seen: Clock = field(default_factory=dict)
    nanoseconds: int | None = None  # when it was recorded
    queue: Queue | None = None  # that holds the work before it


# Called after the host has waited for device work.
on_host_wait: list[Callable[[], None]] = []

_lock = threading.RLock()
_streams: dict[tuple[int, int], StreamState] = {}
_turns: dict[tuple[int, bool], itertools.count[int]] = {}
_host_seen: Clock = {}


def state(device: int, stream_id: int) -> StreamState:
    key = (device, stream_id)
    return _streams.get(key) or _streams.setdefault(key, StreamState(device, stream_id))


def next_stream_id(device: int, priority: int) -> int:
    urgent = priority < 0
    turn = next(_turns.setdefault((device, urgent), itertools.count()))
    return 1 + POOL_SIZE * urgent + turn % POOL_SIZE


def priority_of(stream_id: int) -> int:
    return -1 if stream_id > POOL_SIZE else 0


def stamp(stream: StreamState) -> Stamp:
    return Stamp(stream, stream.epoch)


def host_has_seen(work: Stamp) -> bool:
    return _host_seen.get(work.stream, 0) >= work.epoch


def ordered_before(work: Stamp, stream: StreamState) -> bool:
    """Whether `work` is sure to end before anything that is issued to `stream` from now on."""
    return work.stream is stream or stream.seen.get(work.stream, 0) >= work.epoch or host_has_seen(work)


def record(event: EventState, stream: StreamState) -> None:
    event.seen, event.nanoseconds, event.queue = _close_epoch(stream), time.perf_counter_ns(), stream.queue


def wait(event: EventState, stream: StreamState) -> None:
    if event.queue is not None and event.queue.is_open:
        event.queue.join(stream)
    _merge(stream.seen, event.seen)


def synchronize_event(event: EventState) -> None:
    if event.queue is not None and event.queue.is_open:
        event.queue.refuse_host_wait("Event.synchronize()")
    _host_learns(event.seen)


def synchronize_stream(stream: StreamState, what: str = "Stream.synchronize()") -> None:
    if stream.queue is not None:
        stream.queue.refuse_host_wait(what)
    _host_learns(_close_epoch(stream))


def synchronize_device(device: int) -> None:
    for stream in list(_streams.values()):
        if stream.device == device:
            synchronize_stream(stream, "torch.npu.synchronize()")


def query_event(event: EventState) -> bool:
    """A query that finds the work done tells the host as much as a wait would."""
    if event.queue is not None and event.queue.is_open and not event.queue.is_done("Event.query()"):
        return False
    _host_learns(event.seen)
    return True


def query_stream(stream: StreamState) -> bool:
    if stream.queue is not None and not stream.queue.is_done("Stream.query()"):
        return False
    _host_learns(_close_epoch(stream))
    return True


def elapsed_milliseconds(start: EventState, end: EventState) -> float:
    if start.nanoseconds is None or end.nanoseconds is None:
        raise RuntimeError("both events must be recorded before their elapsed time is taken")
    synchronize_event(start)
    synchronize_event(end)
    return (end.nanoseconds - start.nanoseconds) / 1e6


def _close_epoch(stream: StreamState) -> Clock:
    """All that is over once the stream's work so far is."""
    with _lock:
        stream.epoch += 1
        return {**stream.seen, stream: stream.epoch - 1}


def _merge(into: Clock, other: Clock) -> None:
    with _lock:
        for stream, epoch in other.items():
            into[stream] = max(into.get(stream, 0), epoch)


def _host_learns(clock: Clock) -> None:
    _merge(_host_seen, clock)
    for listener in on_host_wait:
        listener()

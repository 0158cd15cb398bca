"""Streams and events, as happens-before.

Work runs in order on the calling thread. Vector clocks track what the card would guarantee about that order, so
that a race can be reported although it cannot happen here. `stamp` names the work being issued to a stream now;
`ordered_before` and `host_has_seen` tell whether that work is sure to be over. All streams count in the same epochs,
which the glue keeps.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from foothill.runtime.glue import HOOKS, native
from foothill.runtime.locks import fork_safe_lock

DEFAULT_STREAM = 0
# As on the card, new streams come in turn from a fixed pool for each priority. That also bounds the clocks.
POOL_SIZE = 32
_FIRST_FOR_COLLECTIVES = 1 + 2 * POOL_SIZE  # groups have a third pool, which programs never see


class Queue:
    """Takes the work of streams that are being captured, or that wait for an event still to be recorded."""

    is_capture = False
    keeps_order = False  # whether the clocks say in what order its work will run

    def __init__(self) -> None:
        observe()
        self.number = next(_queue_numbers)
        self.streams: list[StreamState] = []
        _open_queues[self.number] = self

    def join(self, stream: StreamState) -> None:
        if stream.queue is None:
            stream.queue = self
            self.streams.append(stream)
        elif stream.queue is not self:
            raise RuntimeError(f"{stream} cannot wait for work that another capture, or another wait, holds back")

    def release(self) -> None:
        del _open_queues[self.number]
        for stream in self.streams:
            stream.queue = None

    def refuse_host_wait(self, what: str) -> None:
        raise NotImplementedError

    def is_done(self, what: str) -> bool:
        raise NotImplementedError


@dataclass(eq=False)
class StreamState:
    device: int
    id: int
    seen: Clock = field(default_factory=dict)
    queue: Queue | None = None

    @property
    def is_capturing(self) -> bool:
        return self.queue is not None and self.queue.is_capture

    @property
    def is_for_collectives(self) -> bool:
        return self.id >= _FIRST_FOR_COLLECTIVES

    def __repr__(self) -> str:
        if self.is_for_collectives:
            return "its group's stream"
        return f"the default stream of npu:{self.device}" if self.id == DEFAULT_STREAM else f"stream {self.id}"


Clock = dict[StreamState, int]  # for each stream, the last epoch that is sure to be over


class Stamp(NamedTuple):
    stream: StreamState
    epoch: int


@dataclass(eq=False)
class EventState:
    seen: Clock = field(default_factory=dict)
    queue_number: int = 0  # of the queue that took the work before it

    @property
    def queue(self) -> Queue | None:
        return _open_queues.get(self.queue_number)


# Called after the host has waited for device work.
on_host_wait: list[Callable[[], None]] = []
on_device_wait: list[Callable[[], None]] = []  # these finish the work that other threads do
on_new_stream: list[Callable[[], None]] = []
needs_host_waits: list[Callable[[], bool]] = []  # while one says so, `on_host_wait` misses no wait

_lock = fork_safe_lock()
_streams: dict[tuple[int, int], StreamState] = {}
_turns: dict[tuple[int, bool], itertools.count[int]] = {}
_group_turns = itertools.count()
_host_seen: Clock = {}
_queue_numbers = itertools.count(1)
_open_queues: dict[int, Queue] = {}


def observe() -> None:
    """Have torch report its events and waits from now on. Autograd makes many, so one idle stream goes without."""
    native().observe_streams(True)


def state(device: int, stream_id: int) -> StreamState:
    key = (device, stream_id)
    return _streams.get(key) or _streams.setdefault(key, StreamState(device, stream_id))


def current_stream(device: int | None = None) -> StreamState:
    index = native().current_device() if device is None else device
    return state(index, native().current_stream(_npu(index)))


@functools.cache
def _npu(index: int) -> torch.device:
    return torch.device("npu", index)


def next_stream_id(device: int, priority: int) -> int:
    observe()
    for listener in on_new_stream:
        listener()
    urgent = priority < 0
    turn = next(_turns.setdefault((device, urgent), itertools.count()))
    return 1 + POOL_SIZE * urgent + turn % POOL_SIZE


def stream_for_collectives(device: int) -> StreamState:
    return state(device, _FIRST_FOR_COLLECTIVES + next(_group_turns) % POOL_SIZE)


def priority_of(stream_id: int) -> int:
    return -1 if stream_id > POOL_SIZE else 0


def stamp(stream: StreamState) -> Stamp:
    return Stamp(stream, native().now())


def host_has_seen(work: Stamp) -> bool:
    return _last_seen_by_host(work.stream) >= work.epoch


def _last_seen_by_host(stream: StreamState) -> int:
    return max(_host_seen.get(stream, 0), native().settled(stream.device) if stream.id == DEFAULT_STREAM else 0)


def last_followed(earlier: StreamState, later: StreamState) -> int:
    """The last epoch of one stream that is sure to end before anything that is issued to another from now on."""
    return max(later.seen.get(earlier, 0), _last_seen_by_host(earlier))


def ordered_before(work: Stamp, stream: StreamState) -> bool:
    """Whether `work` is sure to end before anything that is issued to `stream` from now on."""
    return work.stream is stream or last_followed(work.stream, stream) >= work.epoch


def record(event: EventState, stream: StreamState) -> None:
    event.seen, event.queue_number = _close_epoch(stream), stream.queue.number if stream.queue else 0


def wait(event: EventState, stream: StreamState) -> None:
    if event.queue is not None:
        event.queue.join(stream)
    with _lock:
        _merge(stream.seen, event.seen)
        if stream.id == DEFAULT_STREAM:
            native().track(True)


def wait_for_stream(later: StreamState, earlier: StreamState) -> None:
    record(event := EventState(), earlier)
    wait(event, later)


def see_host_waits() -> None:
    """For when one of `needs_host_waits` has just begun to say so."""
    with _lock:
        native().track(True)


def _track_host_waits() -> None:
    """The glue notes a wait for a default stream by itself, unless the host would learn of other work from it."""
    with _lock:
        defaults = (state(device, DEFAULT_STREAM) for device in range(native().device_count()))
        followed = (Stamp(*entry) for stream in defaults for entry in stream.seen.items())
        native().track(any(needs() for needs in needs_host_waits) or not all(map(host_has_seen, followed)))


def synchronize_event(event: EventState) -> None:
    if event.queue is not None:
        event.queue.refuse_host_wait("Event.synchronize()")
    _host_learns(event.seen)


def synchronize_stream(stream: StreamState, what: str = "Stream.synchronize()") -> None:
    if stream.queue is not None:
        stream.queue.refuse_host_wait(what)
    _host_learns(_close_epoch(stream))


def synchronize_device(device: int, what: str = "torch.npu.synchronize()") -> None:
    for stream in list(_streams.values()):
        if stream.device == device:
            synchronize_stream(stream, what)
    for finish in on_device_wait:
        finish()


def assume_finished() -> None:
    """Takes all the work so far to be over, without waiting for any."""
    _host_learns(dict.fromkeys(list(_streams.values()), native().close_epoch()))


def query_event(event: EventState) -> bool:
    """A query that finds the work done tells the host as much as a wait would."""
    if event.queue is not None and not event.queue.is_done("Event.query()"):
        return False
    _host_learns(event.seen)
    return True


def query_stream(stream: StreamState) -> bool:
    if stream.queue is not None and not stream.queue.is_done("Stream.query()"):
        return False
    _host_learns(_close_epoch(stream))
    return True


def _answer_torch(action: str, device: int, stream_id: int, token: list[int] | None) -> int | list[int] | None:
    """Serves torch.Stream, torch.Event and autograd. torch keeps an event's state for us, as a list of integers."""
    if action == "synchronize_device":
        synchronize_device(device)
        return None
    if action == "synchronize_devices":
        if not _open_queues:
            for index in range(native().device_count()):
                synchronize_device(index)
        return None
    event = EventState() if token is None else _unpack(token)
    if action == "query_event":
        return query_event(event)
    if action == "synchronize_event":
        synchronize_event(event)
        return None
    stream = state(device, stream_id)
    match action:
        case "record":
            record(event, stream)
            return _pack(event)
        case "query_stream":
            return query_stream(stream)
        case "is_capturing":
            return stream.is_capturing
        case "wait_event":
            wait(event, stream)
        case "synchronize_stream":
            synchronize_stream(stream)
    return None


def _pack(event: EventState) -> list[int]:
    entries = ((stream.device, stream.id, epoch) for stream, epoch in event.seen.items())
    return [event.queue_number, *itertools.chain.from_iterable(entries)]


def _unpack(token: list[int]) -> EventState:
    entries = zip(token[1::3], token[2::3], token[3::3], strict=True)
    return EventState({state(device, stream_id): epoch for device, stream_id, epoch in entries}, token[0])


def _close_epoch(stream: StreamState) -> Clock:
    """All that is over once the stream's work so far is."""
    with _lock:
        return {**stream.seen, stream: native().close_epoch()}


def _merge(into: Clock, other: Clock) -> None:
    with _lock:
        for stream, epoch in other.items():
            into[stream] = max(into.get(stream, 0), epoch)


def _host_learns(clock: Clock) -> None:
    _merge(_host_seen, clock)
    for listener in on_host_wait:
        listener()
    _track_host_waits()


HOOKS.update(new_stream=next_stream_id, stream=_answer_torch)

"""Finds races between streams, from the happens-before order of `streams`.

While a program keeps to its default streams, the glue only stamps each block with its last use. Calls come here, and
get their source lines noted, from when a second stream is made or used until it has been idle for a while.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from foothill.card import faults, lines, rules
from foothill.device import pending, streams
from foothill.device.regions import Region
from foothill.device.streams import Stamp, StreamState
from foothill.runtime.glue import HOOKS, native

IDLE_CALLS = 1000  # on the default streams alone, after which the glue takes over again
MOST_ACCESSES = 32  # kept for a storage. Dropping the oldest can hide a race, but cannot invent one.
MOST_FREED = 256
_UNNOTED = "a line that ran while only one stream was in use (`foothill run --keep-going` notes every line)"
_TRACK_NOTHING, _TRACK_WAITS, _TRACK_ALL = range(3)


class _Access(NamedTuple):
    work: Stamp
    capture: int  # the number of the queue that recorded it, or 0 if it really ran
    writes: bool
    region: Region
    is_partial: bool  # it touches only some of the region
    operator: str
    line: str

    def clashes_with(self, later: _Access) -> bool:
        if self.capture != later.capture or not (self.writes or later.writes):
            return False
        if streams.ordered_before(self.work, later.work.stream) or (self.is_partial and later.is_partial):
            return False
        if self.is_partial:
            return later.region.covers(self.region)
        return self.region.covers(later.region) if later.is_partial else self.region.overlaps(later.region)

    def __str__(self) -> str:
        return f"{self.operator} {'writes' if self.writes else 'reads'} it on {self.work.stream}"


@dataclass(eq=False)
class _History:
    """The accesses to one allocation that may still be running. It hangs on the storage, and dies with it."""

    born: int
    home: StreamState | None  # that allocated it; None for pinned memory, which the allocator guards
    nbytes: int
    settled: int = 0  # the glue's stamps up to this epoch are of work that the host has waited for
    accesses: dict[tuple[object, ...], _Access] = field(default_factory=dict)
    recorded: set[StreamState] = field(default_factory=set)

    def add(self, access: _Access) -> None:
        if self.accesses and access.writes and not access.is_partial:  # whatever races with those, races with this
            for key, old in list(self.accesses.items()):
                if old.capture == access.capture and access.region.covers(old.region):
                    del self.accesses[key]
        key = access.work.stream, bool(access.capture), access.writes, access.region, access.is_partial
        self.accesses.pop(key, None)
        self.accesses[key] = access
        if len(self.accesses) > MOST_ACCESSES:
            del self.accesses[next(iter(self.accesses))]

    def __del__(self) -> None:
        for access in self.accesses.values() if self.home else ():
            stream = access.work.stream
            if stream is not self.home and stream not in self.recorded and not access.capture:
                _freed[self.home, _size_class(self.nbytes), stream] = native().now(), access


class _Race(NamedTuple):
    rule: rules.Rule
    what: str
    earlier_line: str


_lock = threading.RLock()
_by_address: weakref.WeakValueDictionary[int, _History] = weakref.WeakValueDictionary()
# Freed memory that another stream was using, by its own stream, its size and that other stream: when, and the use.
_freed: dict[tuple[StreamState | None, int, StreamState], tuple[int, _Access]] = {}
_side_work: dict[StreamState, Stamp] = {}  # the last of each stream but the default ones
_idle_calls = IDLE_CALLS


def install() -> None:
    HOOKS.update(used=note, record_stream=record_stream)
    streams.on_new_stream.append(_wake)
    streams.on_host_wait.append(_after_host_wait)
    _set_tracking()


def is_tracking() -> bool:
    return _idle_calls < IDLE_CALLS or bool(_side_work) or faults.keeps_going()


def watches(stream: StreamState) -> bool:
    """Whether work that the glue does not see must be noted, if it is issued to this stream."""
    return stream.id != streams.DEFAULT_STREAM or is_tracking()


def rest() -> None:
    """Stops tracking, unless some side stream has work that the host has not waited for."""
    global _idle_calls
    _idle_calls = IDLE_CALLS
    _set_tracking()


def forget_everything() -> None:
    """Takes all the work so far to be over, as between two tests."""
    pending.forget_everything()
    streams.assume_finished()
    _freed.clear()
    rest()


def record_stream(address: int, device: int, stream_id: int) -> None:
    if (history := _by_address.get(address)) is not None:
        history.recorded.add(streams.state(device, stream_id))


def record_stream_of(tensor: Tensor, stream: StreamState) -> None:
    if tensor.untyped_storage().nbytes():
        _history_of(tensor, native().history(tensor)).recorded.add(stream)


def note(
    operator: str,
    device: int,
    waits: bool,
    is_partial: bool,
    read: Sequence[Tensor],
    written: Sequence[Tensor],
    made: Sequence[Tensor],
) -> None:
    """Notes a call that was just issued to the current stream, and reports it if it races."""
    stream = streams.current_stream(device)
    if stream.queue is not None and not stream.queue.keeps_order:
        return
    line = lines.current()
    races: list[_Race] = []
    with _lock, torch._C.DisableTorchFunction():
        is_copy = operator == "aten::copy_"
        own_streams = _join_devices(stream, (*read, *written)) if is_copy else {}
        work = streams.stamp(stream)
        for tensors, writes, partial in ((read, False, is_partial), (written, True, is_partial), (made, True, False)):
            for tensor in tensors:
                own = streams.stamp(own_streams.get(tensor.get_device(), stream)) if own_streams else work
                capture = own.stream.queue.number if own.stream.queue else 0
                races += _enter(tensor, _Access(own, capture, writes, Region.of(tensor), partial, operator, line))
        _count(work)
        if is_copy:
            pending.expect_writes(written)
        if stream.queue is None and waits:
            streams.synchronize_stream(stream)
        elif stream.queue is None and is_copy:
            pending.start(written, read, stream, line)
        _set_tracking()
    for race in races[:1]:
        faults.report(race.rule, race.what, line=line, earlier_line=race.earlier_line)


def _join_devices(stream: StreamState, tensors: Sequence[Tensor]) -> dict[int, StreamState]:
    """The current stream of each other device in a call. A copy between devices waits for both, and both for it."""
    others = {
        index: streams.current_stream(index) for index in {*map(Tensor.get_device, tensors)} - {-1, stream.device}
    }
    for other in others.values():
        for first, second in ((other, stream), (stream, other)):
            streams.record(event := streams.EventState(), first)
            streams.wait(event, second)
        _count(streams.stamp(other))
    return others


def _enter(tensor: Tensor, access: _Access) -> list[_Race]:
    stamps = native().history(tensor)
    history = _history_of(tensor, stamps)
    stream = access.work.stream
    earlier = [old for old in history.accesses.values() if old.work.stream is not stream]
    if stamps is not None and stream.id != streams.DEFAULT_STREAM and (stamped := max(stamps[2:4])) > history.settled:
        if streams.host_has_seen(Stamp(streams.state(stream.device, streams.DEFAULT_STREAM), stamped)):
            history.settled = stamped
        else:
            earlier += _stamped_accesses(stream.device, history.nbytes, *stamps[2:])
    races = [
        _Race(rules.STREAM_RACE, f"two streams use a tensor with no wait between them: {old}, and {access}", old.line)
        for old in reversed(earlier)
        if old.clashes_with(access)
    ]
    if _freed and access.writes and not access.capture and stream is history.home and not history.accesses:
        races += _reuse_races(history, access)
    history.add(access)
    return races


def _history_of(tensor: Tensor, stamps: tuple[int, int, int, int, str] | None) -> _History:
    storage = tensor.untyped_storage()
    born = stamps[0] if stamps else 0
    history = vars(storage).get("_history")
    if history is None or history.born != born:  # resizing a storage gives it other memory
        home = streams.state(tensor.get_device(), stamps[1]) if stamps else None
        history = vars(storage)["_history"] = _by_address[storage.data_ptr()] = _History(born, home, storage.nbytes())
    return history


def _stamped_accesses(device: int, nbytes: int, written_at: int, read_at: int, writer: str) -> Iterator[_Access]:
    default = streams.state(device, streams.DEFAULT_STREAM)
    for epoch, writes, operator in ((read_at, False, "an operator"), (written_at, True, writer)):
        if epoch:
            yield _Access(Stamp(default, epoch), 0, writes, Region.run(0, nbytes), False, operator, _UNNOTED)


def _reuse_races(history: _History, access: _Access) -> Iterator[_Race]:
    """The card's allocator would give a new tensor the memory of a freed one of its size."""
    entries = list(_freed.items())
    for age, (key, (freed_at, use)) in enumerate(reversed(entries)):
        home, size, _ = key
        if age >= MOST_FREED or home is None or streams.ordered_before(use.work, home):
            _freed.pop(key, None)
        elif home is history.home and size == _size_class(history.nbytes) and history.born >= freed_at:
            _freed.pop(key, None)
            what = f"a tensor was freed while {use}, and {access.operator} may now overwrite its memory on {home}"
            yield _Race(rules.MISSING_RECORD_STREAM, what, use.line)


def _size_class(nbytes: int) -> int:
    return (nbytes + 511) // 512


def _count(work: Stamp) -> None:
    global _idle_calls
    stream = work.stream
    if stream.id == streams.DEFAULT_STREAM:
        _idle_calls += 1
    else:
        _idle_calls = 0
        if stream.queue is None:
            _side_work[stream] = work


def _wake() -> None:
    global _idle_calls
    _idle_calls = 0
    _set_tracking()


def _after_host_wait() -> None:
    with _lock:
        for stream, work in list(_side_work.items()):
            if streams.host_has_seen(work):
                del _side_work[stream]
        try:
            pending.finish_seen()
        finally:
            _set_tracking()


def _set_tracking() -> None:
    native().track(_TRACK_ALL if is_tracking() else _TRACK_WAITS if pending.exists() else _TRACK_NOTHING)

"""Streams whose work is put aside: for a graph, or until an external event is recorded.

A queue holds items. Each is a function that does its work when called, or a `Wait`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from foothill.card import checks
from foothill.device import pending, streams
from foothill.device.recorder import HostNeedsValues, Recorder
from foothill.device.streams import StreamState, current_stream
from foothill.runtime import interception
from foothill.runtime.internals import OpOverload, schema_of
from foothill.runtime.locks import fork_safe_lock
from foothill.runtime.schemas import leaves
from foothill.runtime.tape import Tape

_lock = fork_safe_lock()
_open: list[RecordingQueue] = []


class RecordingQueue(streams.Queue):
    """Records the work of a stream, and of every stream that comes to wait for it."""

    def __init__(self, origin: StreamState) -> None:
        super().__init__()
        self.origin = origin
        self.recorder = Recorder(origin.device)
        self.last_work: dict[StreamState, streams.Stamp] = {}
        self.join(origin)
        with _lock:
            if not _open:
                interception.add_interceptor(_intercept)
            _open.append(self)

    def close(self) -> list[Item]:
        self.release()
        with _lock:
            _open.remove(self)
            if not _open:
                interception.remove_interceptor(_intercept)
        with interception.internal():
            return self.recorder.finish()

    def take(self, call: OpOverload | Tape, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        what = _why_host_waits(call, args, kwargs)
        if what is None:
            try:
                return self.recorder.add(call, args, kwargs)
            except HostNeedsValues:
                what = ".item()" if call is torch.ops.aten._local_scalar_dense.default else str(call)
        self.refuse_host_wait(what)
        # The fault was let pass, so the call runs now, and needs real values.
        self.recorder.run_so_far()
        return NotImplemented


def _why_host_waits(call: OpOverload | Tape, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    if isinstance(call, Tape):
        on_host = any(place.type != "npu" for place in kwargs["outputs"] or ())
        return "A compiled graph that returns a CPU tensor" if on_host else None
    if call is torch.ops.aten.copy_.default and isinstance(args[1], torch.Tensor):
        target, source, non_blocking = args
        host = target if target.is_cpu else source
        if host.is_cpu and not (non_blocking and host.is_pinned()):
            return f"A copy {'to' if target.is_cpu else 'from'} the host that is not both non_blocking and pinned"
    return f"{call}, which falls back to the CPU," if checks.falls_back(call) else None


class _Backlog(RecordingQueue):
    """The work behind a wait for an external event that has not been recorded yet."""

    def refuse_host_wait(self, what: str) -> NoReturn:
        raise RuntimeError(
            f"{what} would wait for ever: {self.origin} waits for an ExternalEvent that has not been recorded. "
            "Record it first, or call update() on a graph that was captured with auto_dispatch_capture=True."
        )

    def is_done(self, what: str) -> bool:
        return False


@dataclass(eq=False)
class Flag:
    """The state of an external event, which a stream may wait for before it is recorded."""

    recorded: streams.EventState | None = None
    waiting: list[_Backlog] = field(default_factory=list)

    def record(self, stream: StreamState) -> None:
        launch(stream, [lambda: self._raise(stream)])

    def wait(self, stream: StreamState) -> None:
        launch(stream, [Wait(self)])

    def reset(self, stream: StreamState) -> None:
        launch(stream, [lambda: setattr(self, "recorded", None)])

    def _raise(self, stream: StreamState) -> None:
        self.recorded = streams.EventState()
        streams.record(self.recorded, stream)
        waiting, self.waiting = self.waiting, []
        for backlog in waiting:
            followers = list(backlog.streams)
            launch(backlog.origin, backlog.close())
            if backlog.origin.queue is not None:  # it has met another wait
                for follower in followers:
                    backlog.origin.queue.join(follower)


@dataclass(frozen=True)
class Wait:
    flag: Flag


Item = Callable[[], Any] | Wait


def any_open() -> bool:
    """Whether any stream's work is being put aside."""
    return bool(_open)


def launch(stream: StreamState, items: Sequence[Item]) -> None:
    """Run the items, or as many as can run now; the rest join the stream's queue."""
    for position, item in enumerate(items):
        if stream.queue is None and isinstance(item, Wait) and item.flag.recorded is None:
            item.flag.waiting.append(_Backlog(stream))
        if isinstance(stream.queue, RecordingQueue):
            stream.queue.recorder.items.extend(items[position:])
            stream.queue.keeps_order &= not any(isinstance(later, Wait) for later in items[position:])
            stream.queue.last_work[stream] = streams.stamp(stream)
            return
        if not isinstance(item, Wait):
            _run(item)
        elif item.flag.recorded is not None:
            streams.wait(item.flag.recorded, stream)


def launch_host_function(stream: StreamState, function: Callable[[], Any]) -> None:
    """It runs after the stream's earlier work, which the rest of the host may not have seen. So it is not judged."""

    def run() -> None:
        with interception.internal(interception.HiddenFrom.INTERCEPTION), pending.following(stream):
            function()

    launch(stream, [run])


def _run(item: Callable[[], Any]) -> None:
    if not _open:
        item()
        return
    # The calling thread's current stream may be another one, and that one may be recording.
    with interception.internal(interception.HiddenFrom.INTERCEPTION):
        item()


def _intercept(call: OpOverload | Tape, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    places = (item.device if isinstance(item, torch.Tensor) else item for item in leaves((args, *kwargs.values())))
    indices = [place.index for place in places if isinstance(place, torch.device) and place.type == "npu"]
    if not indices:
        return NotImplemented
    stream = current_stream(indices[0])
    if not isinstance(stream.queue, RecordingQueue) or _only_allocates(call):
        return NotImplemented
    stream.queue.last_work[stream] = streams.stamp(stream)
    return stream.queue.take(call, args, kwargs)


def _only_allocates(call: OpOverload | Tape) -> bool:
    if isinstance(call, Tape):
        return False
    packet = schema_of(call).name.removeprefix("aten::")
    return packet.startswith(("empty", "new_empty")) or packet in ("resize_", "resize_as_", "record_stream")

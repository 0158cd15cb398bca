"""Streams and events: torch's own, with the card's constructors. `foothill.device.streams` keeps their order."""

import time
from collections.abc import Callable
from typing import Any, Self

import torch
from torch_npu.npu.utils import (
    Device,
    _existing_index,
    _get_device_index,
    constant_when_compiled,
    current_device,
    set_device,
)

from foothill.device import streams as clocks
from foothill.runtime.glue import native
from foothill.runtime.internals import OUTSIDE_DEVICE_TYPE

_NPU = OUTSIDE_DEVICE_TYPE


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **identity: int) -> Self:
        if not identity:
            index = _existing_index(device)
            identity = {"stream_id": clocks.next_stream_id(index, priority), "device_index": index, "device_type": _NPU}
        return super().__new__(cls, **identity)

    @property
    def priority(self) -> int:
        return clocks.priority_of(self.stream_id)

    @property
    def npu_stream(self) -> int:
        """A number that identifies the stream, in place of the card's handle. It points at nothing."""
        return (self.device_index + 1) << 16 | self.stream_id

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Stream device={self.device} npu_stream={self.npu_stream:#x}>"


class Event(torch.Event):
    _timed = False
    _recorded_at: int | None = None

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Self:
        if interprocess:
            raise NotImplementedError("foothill cannot share an event between processes")
        clocks.observe()
        event = super().__new__(cls, "npu", enable_timing=enable_timing, blocking=blocking)
        event._timed = enable_timing
        return event

    def record(self, stream: torch.Stream | None = None) -> None:
        super().record(current_stream() if stream is None else stream)
        self._recorded_at = time.perf_counter_ns()

    def wait(self, stream: torch.Stream | None = None) -> None:
        super().wait(current_stream() if stream is None else stream)

    def elapsed_time(self, end_event: Any) -> float:
        """In milliseconds of the host's time."""
        if not (self._timed and end_event._timed):
            raise RuntimeError("both events must be made with enable_timing=True")
        return (end_event.recorded_time() - self.recorded_time()) / 1e6

    def recorded_time(self) -> int:
        """When it was recorded, in nanoseconds."""
        if self._recorded_at is None:
            raise RuntimeError("the event must be recorded before its time is taken")
        self.synchronize()
        return self._recorded_at

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Event {'uninitialized' if self._recorded_at is None else hex(self.event_id)}>"


class ExternalEvent:
    """An event that a stream may wait for before it is recorded, and that stays recorded until it is reset."""

    def __init__(self) -> None:
        from foothill.device.queues import Flag

        self._flag = Flag()

    def record(self, stream: torch.Stream | None = None) -> None:
        self._flag.record(_state(stream))

    def wait(self, stream: torch.Stream | None = None) -> None:
        self._flag.wait(_state(stream))

    def reset(self, stream: torch.Stream | None = None) -> None:
        self._flag.reset(_state(stream))


def _state(stream: torch.Stream | None) -> clocks.StreamState:
    stream = current_stream() if stream is None else stream
    if not isinstance(stream, torch.Stream) or stream.device_type != _NPU:
        raise TypeError(f"expected an npu stream, but got {stream!r}")
    return clocks.state(stream.device_index, stream.stream_id)


def current_stream(device: Device = None) -> Stream:
    index = _get_device_index(device, optional=True)
    index = current_device() if index < 0 else index
    return Stream(stream_id=native().current_stream(torch.device("npu", index)), device_index=index, device_type=_NPU)


def default_stream(device: Device = None) -> Stream:
    return Stream(stream_id=clocks.DEFAULT_STREAM, device_index=_existing_index(device), device_type=_NPU)


def set_stream(stream: torch.Stream | None) -> None:
    """Also makes the stream's device the current one."""
    if stream is not None:
        state = _state(stream)
        set_device(state.device)
        native().set_stream(stream.device, state.id)


class StreamContext:
    """Makes a stream the current one inside a block. None changes nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._previous: list[tuple[Stream, Stream]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._previous.append((current_stream(_state(self.stream).device), current_stream()))
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            for previous in self._previous.pop():
                set_stream(previous)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)


@constant_when_compiled
def is_current_stream_capturing() -> bool:
    return _state(None).is_capturing


def _launch_host_func(op_stream: torch.Stream, fn: Callable[[Any], Any], user_data: Any) -> None:
    """Call `fn(user_data)` in the stream's order: at once, or at each replay if the stream is being captured."""
    from foothill.device.queues import launch_host_function

    launch_host_function(_state(op_stream), lambda: fn(user_data))


def _subscribe_report(op_stream: torch.Stream) -> None:
    """The card needs a thread to run a stream's host functions. Here the caller runs them."""
    _state(op_stream)


_unsubscribe_report = _subscribe_report

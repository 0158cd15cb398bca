"""Finds races between streams, from the happens-before order of `streams`.

The glue keeps each block's latest accesses. A call comes here only if it meets an access of another stream that its own
is not yet known to follow, or if it makes the host wait, or is a copy that the host or another device takes part in.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from foothill.card import faults, lines, rules
from foothill.device import pending, streams
from foothill.device.regions import Region
from foothill.device.streams import Stamp, StreamState
from foothill.runtime.glue import HOOKS, native
from foothill.runtime.internals import without_torch_function
from foothill.runtime.locks import fork_safe_lock
from foothill.runtime.tape import Touch

NOTED_CALLS = 100_000  # on the default streams, whose lines are noted after a second stream is made or used
_MOST_DEVICES = 16  # as in the glue's `stream_key`
_UNNOTED = "a line that ran while only one stream was in use (`foothill run --keep-going` notes every line)"

_lock = fork_safe_lock()


class _Access(NamedTuple):
    stream_key: int
    writes: bool
    is_partial: bool  # it touches only some of the region
    epoch: int
    capture: int  # the number of the queue that recorded it, or 0 if it really ran
    operator: str
    library_line: int
    user_line: int
    layout: list[int]  # the first byte and the bytes of one run; then the sizes, and the strides in runs

    @property
    def stream(self) -> StreamState:
        stream_id, device = divmod(self.stream_key, _MOST_DEVICES)
        return streams.state(device, stream_id)

    @property
    def region(self) -> Region:
        start, run, *rest = self.layout
        sizes, strides = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        return Region(start, (*sizes, run), (*(stride * run for stride in strides), 1))

    @property
    def line(self) -> str:
        return lines.describe_numbered(self.library_line, self.user_line) or _UNNOTED

    def shares_bytes_with(self, other: _Access) -> bool:
        if self.is_partial:
            return not other.is_partial and other.region.covers(self.region)
        return self.region.covers(other.region) if other.is_partial else self.region.overlaps(other.region)

    def __str__(self) -> str:
        return f"{self.operator} {'writes' if self.writes else 'reads'} it on {self.stream}"


def install() -> None:
    HOOKS.update(used=_after_call, capture_number=_capture_number, line_number=lines.number_of)
    streams.on_new_stream.append(lambda: _note_lines(NOTED_CALLS))
    streams.on_host_wait.append(_finish_copies)
    streams.needs_host_waits.append(pending.exists)
    _note_lines(0)


def forget_everything() -> None:
    """Takes all the work so far to be over, as between two tests."""
    pending.forget_everything()
    streams.assume_finished()
    _note_lines(0)


def record_stream(tensor: Tensor, stream: StreamState) -> None:
    native().record_stream(tensor, stream.device, stream.id)


def note(operator: str, work: Stamp, tensors: tuple[Tensor, ...], touches: tuple[Touch, ...]) -> None:
    """Notes work that the glue does not see, and reports it if it races. It must follow its stream's waits."""
    native().use(operator, work.stream.device, work.stream.id, work.epoch, tensors, touches)


def _note_lines(calls: int) -> None:
    native().note_lines(sys.maxsize if faults.keeps_going() else calls, NOTED_CALLS)


def _capture_number(device: int, stream_id: int) -> int:
    """Negative if the clocks do not say when the stream's work will run, so that it cannot be judged."""
    queue = streams.state(device, stream_id).queue
    return 0 if queue is None else queue.number if queue.keeps_order else -1


def _after_call(device: int, waits: bool, copied: Sequence[Tensor], *met: tuple[Any, Any, bool]) -> None:
    """`copied` is a copy's target and source. `met` pairs earlier accesses, oldest first, with this call's."""
    stream = streams.current_stream(device)
    with _lock, without_torch_function():
        if copied:
            _join_devices(stream, copied)
            pending.expect_write(copied[0])
        found = [_judge(_Access(*earlier), _Access(*later), was_freed) for earlier, later, was_freed in met]
        if stream.queue is None and waits:
            streams.synchronize_stream(stream)
        elif stream.queue is None and copied:
            pending.start(copied[0], copied[1], stream)
    for rule, what, earlier_line in {race[0].name: race for race in found if race}.values():  # the latest of each kind
        faults.report(rule, what, earlier_line=earlier_line)


def _join_devices(stream: StreamState, tensors: Sequence[Tensor]) -> None:
    """A copy between devices waits for the current stream of both, and both for it."""
    for index in {*map(Tensor.get_device, tensors)} - {-1, stream.device}:
        other = streams.current_stream(index)
        streams.wait_for_stream(stream, other)
        streams.wait_for_stream(other, stream)


def _judge(earlier: _Access, later: _Access, was_freed: bool) -> tuple[rules.Rule, str, str] | None:
    """The rule that the two break, what to say, and the earlier line."""
    followed = streams.last_followed(earlier.stream, later.stream)
    native().follow(later.stream_key, earlier.stream_key, followed)
    if earlier.epoch <= followed:
        return None
    if was_freed:  # the card's allocator would give a new tensor the memory of a freed one of its size
        what = (
            f"a tensor was freed while {earlier}, and {later.operator} may now overwrite its memory on {later.stream}"
        )
        return rules.MISSING_RECORD_STREAM, what, earlier.line
    if not earlier.shares_bytes_with(later):
        return None
    if earlier.stream.is_for_collectives:
        return (
            rules.HCCL_UNWAITED,
            f"a tensor is used before its collective's wait(): {earlier}, and {later}",
            earlier.line,
        )
    return (
        rules.STREAM_RACE,
        f"two streams use a tensor with no wait between them: {earlier}, and {later}",
        earlier.line,
    )


def _finish_copies() -> None:
    with _lock:
        pending.finish_seen()

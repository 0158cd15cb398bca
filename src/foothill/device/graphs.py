"""Graph capture. Nothing is computed until a replay, which uses the captured addresses and scalars."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from foothill.card import faults, rules
from foothill.device import captured, options, queues, races, streams
from foothill.device.queues import Item, RecordingQueue, Wait
from foothill.device.recorder import Piece
from foothill.device.streams import Stamp, StreamState
from foothill.runtime.internals import OpOverload, packet_name, schema_of
from foothill.runtime.schemas import in_order, leaves
from foothill.runtime.storage import is_tiled
from foothill.runtime.tape import Tape

_REPLAY = "a graph's replay"
# The operators whose host arguments `Graph.update` can change.
_UPDATABLE = {"npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2", "_npu_paged_attention"}
# Operators that have an aclop kernel, which the card takes when jit is on or an input has an internal format.
_WITH_ACLOP = {"add", "sub", "mul", "div", "relu", "sigmoid", "tanh", "exp", "_softmax", "sum", "mean"}


class _Capture(RecordingQueue):
    is_capture = keeps_order = True

    def __init__(self, origin: StreamState, auto_tasks: list[_AutoTask] | None = None) -> None:
        super().__init__(origin)
        self.auto_tasks = auto_tasks
        self.group: TaskGroup | None = None  # that has begun and not ended

    def close(self) -> list[Item]:
        items = super().close()
        self.recorder.claim_memory()
        return items

    def refuse_host_wait(self, what: str) -> None:
        faults.report(rules.CAPTURE_HOST_WAIT, f"{what} makes the host wait for {self.origin}, which is being captured")

    def is_done(self, what: str) -> bool:
        self.refuse_host_wait(what)
        return True

    def take(self, call: OpOverload | Tape, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(call, Tape):
            return super().take(call, args, kwargs)
        _refuse_aclop(call, args)
        if self.auto_tasks is None or self.group is not None or packet_name(call) not in _UPDATABLE:
            return super().take(call, args, kwargs)
        flag = queues.Flag()
        flag.wait(self.origin)
        flag.reset(self.origin)
        begin_task_group(self.origin)
        try:
            result = super().take(call, args, kwargs)
        finally:
            group = end_task_group(self.origin)
        arguments = dict(
            zip((item.name for item in schema_of(call).arguments), in_order(call, args, kwargs), strict=True)
        )
        self.auto_tasks.append(_AutoTask(call, arguments, result, group, flag))
        return result


class _Update(_Capture):
    """Records the work that takes the place of a task group's."""

    keeps_order = False

    def __init__(self, origin: StreamState, target: TaskGroup) -> None:
        super().__init__(origin)
        self.target = target


@dataclass(eq=False)
class TaskGroup:
    """A stretch of a graph whose calls can be issued again with other host arguments."""

    items: list[Any] = field(default_factory=list)

    def __call__(self) -> None:
        for item in self.items:
            item()


@dataclass
class _AutoTask:
    op: OpOverload
    arguments: dict[str, Any]
    result: Any
    group: TaskGroup
    flag: queues.Flag

    def reissue(self, changes: Mapping[str, Any], stream: StreamState) -> None:
        self.arguments.update({name: value for name, value in changes.items() if name in self.arguments})
        begin_update(stream, self.group)
        try:
            with torch.no_grad():
                for old, new in zip(leaves(self.result), leaves(self.op(**self.arguments)), strict=False):
                    if old is not new and old is not None:
                        old.copy_(new)
        finally:
            end_update(stream)
        self.flag.record(stream)


class Graph:
    def __init__(self) -> None:
        self.items: list[Item] | None = None
        self.device = 0
        self._outside: list[captured.Outside] = []
        self._replayed_on: StreamState | None = None
        self._capture: _Capture | None = None
        self._auto_tasks: list[_AutoTask] | None = None

    def begin(self, updatable: bool = False) -> None:
        """Capture the current stream. If `updatable`, each attention call becomes a task group that `update` serves."""
        stream = queues.current_stream()
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise RuntimeError("a graph cannot be captured with TASK_QUEUE_ENABLE=2: set it to 1 or 0")
        if self.items is not None or self._capture is not None:
            raise RuntimeError("this NPUGraph already owns a captured graph: call reset(), or make a new one")
        if stream.id == streams.DEFAULT_STREAM:
            raise RuntimeError("NPU graphs must be captured on a non-default stream, though any stream can replay them")
        if stream.queue is not None:
            stream.queue.refuse_host_wait("Beginning a capture")
        self._auto_tasks = [] if updatable else None
        self._capture, self.device = _Capture(stream, self._auto_tasks), stream.device

    def end(self) -> None:
        capture = self._capture
        if capture is None:
            raise RuntimeError("capture_end() was called on a graph that is not being captured")
        if queues.current_stream() is not capture.origin:
            raise RuntimeError("a capture must end on the same stream that it began on")
        self._capture = None
        items = capture.close()
        if capture.group is not None:
            raise RuntimeError("the capture ended inside a task group: call graph_task_group_end first")
        for stream, work in capture.last_work.items():
            if not streams.ordered_before(work, capture.origin):
                faults.report(rules.CAPTURE_UNJOINED, f"the capture ended with work on {stream} that was never joined")
        self.items = items
        self._outside = capture.recorder.outside()

    def replay(self) -> None:
        if self.items is None:
            raise RuntimeError("replay() was called without a preceding successful capture")
        stream = queues.current_stream(self.device)
        captured.check_alive(self._outside)
        only = self.items[0] if len(self.items) == 1 else None
        if isinstance(only, Piece) and stream is self._replayed_on and not queues.any_open():  # the usual replay
            races.note(_REPLAY, streams.stamp(stream), only.tensors, only.touches)
            only.run()
            return
        if stream.is_capturing:
            faults.report(rules.CAPTURE_REPLAY, "a graph cannot be replayed during a capture")
            queues.launch(stream, self.items)
            return
        # Nothing shows that the card lets two replays of one graph overlap, so they are taken not to race.
        earlier, self._replayed_on = self._replayed_on or stream, stream
        if earlier is not stream and earlier.queue is None:
            streams.wait_for_stream(stream, earlier)
        work = streams.stamp(stream)
        items = [item if isinstance(item, Wait) else partial(_run_noted, work, item) for item in self.items]
        queues.launch(stream, items)

    def reset(self) -> None:
        if self._capture is not None:
            self._capture.close()
        self.items = self._capture = self._auto_tasks = self._replayed_on = None
        self._outside = []

    def update(self, changes: Sequence[Mapping[str, Any]]) -> None:
        """Issue each task again on the current stream. One mapping serves all the tasks, or each has its own."""
        tasks = self._auto_tasks
        if tasks is None:
            raise RuntimeError("this graph does not support update: capture it with auto_dispatch_capture=True")
        if len(changes) not in (1, len(tasks)):
            raise RuntimeError(
                f"the graph has {len(tasks)} operators to update, but cpu_update_input has {len(changes)} elements"
            )
        for position, task in enumerate(tasks):
            task.reissue(changes[position % len(changes)], queues.current_stream(self.device))


def _run_noted(work: Stamp, item: Callable[[], Any]) -> None:
    """An item is judged only when it runs, since a wait for an external event may come before it."""
    for part in item.items if isinstance(item, TaskGroup) else (item,):
        if isinstance(part, Piece):
            races.note(_REPLAY, work, part.tensors, part.touches)
        part()


def begin_task_group(stream: StreamState) -> None:
    capture = stream.queue
    if not isinstance(capture, _Capture) or capture.group is not None:
        raise RuntimeError("graph_task_group_begin needs a stream that is being captured, with no task group open")
    capture.group = TaskGroup()
    capture.recorder.items.append(capture.group)


def end_task_group(stream: StreamState) -> TaskGroup:
    capture = stream.queue
    if not isinstance(capture, _Capture) or capture.group is None:
        raise RuntimeError("graph_task_group_end needs a graph_task_group_begin before it, on the same stream")
    group, items, capture.group = capture.group, capture.recorder.items, None
    first = items.index(group) + 1
    group.items = _without_waits(items[first:])
    del items[first:]
    return group


def begin_update(stream: StreamState, group: TaskGroup) -> None:
    if not isinstance(group, TaskGroup):
        raise TypeError(f"the handle must come from graph_task_group_end, not be a {type(group).__name__}")
    if stream.queue is not None:
        stream.queue.refuse_host_wait("graph_task_update_begin")
    _Update(stream, group)


def end_update(stream: StreamState) -> None:
    update = stream.queue
    if not isinstance(update, _Update):
        raise RuntimeError("graph_task_update_end needs a graph_task_update_begin before it, on the same stream")
    update.target.items = _without_waits(update.close())


def _without_waits(items: list[Item]) -> list[Any]:
    if any(isinstance(item, Wait) for item in items):
        raise RuntimeError("a task group cannot hold a wait for an event: put the wait before the group")
    return items


def _refuse_aclop(op: OpOverload, args: Sequence[Any]) -> None:
    tiled = {is_tiled(item) for item in leaves(args) if isinstance(item, torch.Tensor)}
    if op is torch.ops.aten.copy_.default:
        is_aclop = len(tiled) == 2 and options.allow_internal_format()  # it converts the format
    else:
        has_aclop = op.namespace == "aten" and packet_name(op).removesuffix("_") in _WITH_ACLOP
        is_aclop = has_aclop and (options.jit_compile() or (any(tiled) and options.allow_internal_format()))
    if is_aclop:
        what = f"Cannot run aclop operators during NPU graph capture, and {op.name()} is one here"
        faults.report(rules.CAPTURE_ACLOP, what)

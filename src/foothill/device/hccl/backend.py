"""A group's hccl backend, which runs calls on npu tensors over gloo."""

from __future__ import annotations

import collections
import functools
import os
import socket
import zlib
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from foothill.device import core, hccl, queues, races, streams
from foothill.device.hccl import network, operators, work
from foothill.device.hccl.links import Links
from foothill.device.hccl.steps import Step
from foothill.runtime import interception
from foothill.runtime.backing import on_gpu
from foothill.runtime.internals import all_gather_into, group_names, in_inference_mode, timeout_of
from foothill.runtime.storage import backing_alias, is_tiled, mark_written
from foothill.runtime.tape import Touch

# torch keeps only the C++ half of a backend. Those that it made are here by their group's name, and the rest by id.
_alive: dict[str | int, ProcessGroupHCCL] = {}


@dataclass
class _Options:
    """These tune the card's buffers, links and streams, so they change no result."""

    is_high_priority_stream: bool = False
    hccl_config: dict[str, Any] = field(default_factory=dict)
    global_ranks_in_group: list[int] = field(default_factory=list)
    group_id: str = ""
    _timeout: timedelta = dist.default_pg_timeout


class ProcessGroupHCCL(dist.ProcessGroupGloo):
    Options = _Options  # type: ignore[assignment]
    supports_splitting = False  # a split would be plain gloo

    def __init__(self, store: dist.Store, rank: int, size: int, options: _Options | timedelta | None = None) -> None:
        if not isinstance(options, _Options):
            options = _Options() if options is None else _Options(_timeout=options)
        core.require()
        super().__init__(store, rank, size, network.gloo_options(store, rank, size, timeout_of(options)))
        self.links = Links(self, options.global_ranks_in_group)
        self._group_name = options.group_id
        self._lanes: dict[Any, work.Lane] = collections.defaultdict(work.Lane)
        self._streams: dict[int, streams.StreamState] = {}  # by device, from the first asynchronous call
        _alive[id(self)] = self
        operators.install(ProcessGroupHCCL)

    def name(self) -> str:
        return "hccl"

    _get_backend_name = name

    def get_hccl_comm_name(self, rankid: int, init_comm: bool = True) -> str:
        """The `hcom` of the fused operators. It is the same for every rank, and the group is always connected."""
        return self._group_name

    def issue(self, steps: Sequence[Step], is_async: bool, timeout: timedelta | None) -> Any:
        """Runs the steps, or starts them, and returns their work."""
        self.links.require_working()
        written = [tensor for step in steps for tensor in step.written]
        stream = streams.current_stream(steps[0].device)
        runs_on = self._order(stream, is_async)
        read = [tensor for step in steps for tensor in step.read]
        for tensor in (*read, *written):  # as torch_npu does, so a program may free them at once
            races.record_stream(tensor, runs_on)
        touches = (Touch.WRITES_ALL,) * len(written) + (Touch.READS_ALL,) * len(read)
        races.note(steps[0].call.name, streams.stamp(runs_on), (*written, *read), touches)

        def after_wait() -> None:
            if ends_all_work:
                streams.synchronize_device(stream.device, "barrier()")

        lane, ends_all_work = self._lanes[steps[0].lane], steps[0].ends_all_work
        if stream.queue is not None and _is_intercepted():
            if steps[0].lane is not None:
                raise NotImplementedError("foothill cannot capture a point-to-point call in a graph")
            queues.launch(stream, [lambda: lane.run(self._prepare(steps, timeout))])
            outcome: futures.Future[None] = futures.Future()
            outcome.set_result(None)
        elif is_async:
            outcome = lane.submit(self._prepare(steps, timeout))
        else:
            lane.run(self._prepare(steps, timeout))
            after_wait()
            return work.finished()
        return work.Handle(written, outcome, runs_on, after_wait).lend()

    def _order(self, current: streams.StreamState, is_async: bool) -> streams.StreamState:
        """The stream that a call's work counts on. The card runs all of a group's calls on one stream of its own.

        The current stream waits for a blocking call at once, so that call may as well count there, which costs less.
        """
        if current.queue is not None:
            return current
        if is_async:
            own = self._streams.get(current.device) or streams.stream_for_collectives(current.device)
            streams.wait_for_stream(self._streams.setdefault(current.device, own), current)
        elif current.device in self._streams:
            streams.wait_for_stream(current, self._streams[current.device])
        return self._streams[current.device] if is_async else current

    def _prepare(self, steps: Sequence[Step], timeout: timedelta | None) -> work.Job:
        """Does what must happen on the calling thread, and returns the rest."""
        staged: list[tuple[Tensor, Tensor]] = []
        runs: list[Callable[[], None]] = []
        for step in steps:
            if all(map(_is_plain, (*step.read, *step.written))):
                read, written = list(map(_flat_alias, step.read)), list(map(_flat_alias, step.written))
            else:
                if step.lane is None:
                    self._lanes[None].drain()  # an earlier call may still be writing what is about to be copied
                read = [_on_host(tensor, []) for tensor in step.read]
                written = [_on_host(tensor, staged) for tensor in step.written]
            runs.append(step.start(self.links, read, written, timeout))
        return functools.partial(_finish, steps, runs, staged)


def _finish(steps: Sequence[Step], runs: Sequence[Callable[[], None]], staged: Sequence[tuple[Tensor, Tensor]]) -> None:
    with in_inference_mode(True):  # the only mode that may write every kind of tensor
        try:
            for run in runs:
                run()
        finally:
            for step in steps:
                for tensor in step.written:
                    mark_written(tensor)
        for tensor, copy in staged:
            with interception.internal():
                tensor.copy_(copy)


def _is_plain(tensor: Tensor) -> bool:
    """Whether gloo can use its memory as it is."""
    unusable = on_gpu(tensor.device) or is_tiled(tensor) or tensor.is_conj() or tensor.is_neg()
    return tensor.is_contiguous() and not unusable


def _flat_alias(tensor: Tensor) -> Tensor:
    end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    if end > tensor.untyped_storage().nbytes() and tensor.numel():
        raise RuntimeError(f"hccl: the storage of a tensor of shape {list(tensor.shape)} was freed or resized")
    alias = backing_alias(tensor)
    return alias if alias.ndim == 1 else alias.view(-1)


def _on_host(tensor: Tensor, staged: list[tuple[Tensor, Tensor]]) -> Tensor:
    """The tensor's elements, flat: its own memory if they lie there in order, and else a copy, added to `staged`."""
    if _is_plain(tensor):
        return _flat_alias(tensor)
    with interception.internal(), torch.no_grad():
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    staged.append((tensor, copy))
    return copy.view(-1)


def _is_intercepted() -> bool:
    with interception.internal() as hidden:
        return interception.HiddenFrom.INTERCEPTION not in hidden


def create(group: Any, options: Any) -> ProcessGroupHCCL:
    """The backend for a group that torch.distributed is making."""
    if options is not None and not isinstance(options, _Options):
        raise TypeError(f"pg_options must be a ProcessGroupHCCL.Options, not {type(options).__name__}")
    existing = group_names()
    for name in [name for name in _alive if isinstance(name, str) and name not in existing]:
        del _alive[name]
    ranks = group.global_ranks_in_group
    settled = _Options(global_ranks_in_group=ranks, group_id=group.group_id, _timeout=group.timeout)
    backend = ProcessGroupHCCL(group.store, group.group_rank, group.group_size, settled)
    _alive[group.group_id] = _alive.pop(id(backend))
    if not ranks:
        _share_cores(backend)
    return backend


def _share_cores(backend: ProcessGroupHCCL) -> None:
    """Divides torch's threads among the ranks that run on the same cores, unless someone has chosen their number."""
    place = zlib.crc32(f"{socket.gethostname()} {sorted(os.sched_getaffinity(0))}".encode())
    places = torch.empty(backend.size(), dtype=torch.int64, device="cpu")
    all_gather_into(backend, places, torch.tensor([place], device="cpu"))
    chosen = {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys()
    if not chosen and torch.get_num_threads() == hccl.THREADS_AT_IMPORT:
        torch.set_num_threads(max(1, hccl.THREADS_AT_IMPORT // places.tolist().count(place)))

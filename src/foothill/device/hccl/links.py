"""A group's links to its ranks: gloo's sends and receives, checked.

gloo's own collectives abort the process when ranks disagree on a size, and cannot say which rank was lost. So each
collective here is a few exchanges. The first carries every rank's `Call` beside the data, so the check costs no round
trip, and a message's tag depends on its length, so gloo never pairs a send with a buffer of another size.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import DistBackendError, ProcessGroupGloo, Work

from foothill.device.hccl import agreement
from foothill.device.hccl.agreement import Call
from foothill.runtime.internals import timeout_of

_COLLECTIVE_HEADER, _SENDER_HEADER, _RECEIVER_HEADER, _FIRST_DATA_TAG = range(4)
_LENGTH_TAGS = 1_000_000_007  # a prime that leaves room for two kinds of message in an int32
_MESSAGE_BYTES = 2 << 20  # each message costs gloo a handshake, with every peer
_MESSAGE_BYTES_FOR_TWO = 512 << 10  # so that the kernel copies one while it is still in the cache

Posted = list[tuple[int, Work]]  # with the peer of each


class Links:
    """Tensors are flat, and on the CPU. Peers are ranks in the group."""

    def __init__(self, gloo: ProcessGroupGloo, global_ranks: Sequence[int]) -> None:
        self.rank, self.size = gloo.rank(), gloo.size()
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self.global_ranks = tuple(global_ranks or range(self.size))
        self._send, self._receive = gloo.send, gloo.recv  # type: ignore[attr-defined]
        self._message_bytes = _MESSAGE_BYTES if self.size > 2 else _MESSAGE_BYTES_FOR_TWO
        self._headers = {peer: _header_buffer(self.size) for peer in self.peers}
        self._scratch = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.scratch = functools.lru_cache(maxsize=64)(self._divide_scratch)
        self._call: Call | None = None
        self._announced = True
        self._options = gloo.options  # `set_timeout` changes these
        self._timeout = timeout_of(self._options)
        self._failure: str | None = None
        self._abandoned: list[Any] = []  # gloo may still use their buffers

    def require_working(self) -> None:
        if self._failure is not None:
            raise DistBackendError(f"hccl: this group cannot be used after its earlier failure:\n{self._failure}")

    def begin(self, call: Call, timeout: timedelta | None) -> None:
        """Starts a collective, which must make at least one exchange."""
        self.require_working()
        self._call, self._announced, self._timeout = call, False, timeout or timeout_of(self._options)

    def exchange(self, outgoing: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> None:
        """Sends `outgoing[r]` to each rank r, this one included, and fills `incoming[r]` from it."""
        assert self._call is not None
        name, announce, self._announced = self._call.name, not self._announced, True
        headers: Posted = []
        data: Posted = []
        own_bytes, own = _header(self._call)
        for peer in self.peers:
            if announce:
                self._post(headers, self._receive, self._headers[peer][1], peer, _COLLECTIVE_HEADER)
            self._post_data(data, self._receive, incoming[peer], peer, False)
        for peer in self.peers:
            if announce:
                self._post(headers, self._send, own, peer, _COLLECTIVE_HEADER)
            self._post_data(data, self._send, outgoing[peer], peer, False)
        source, target = outgoing[self.rank], incoming[self.rank]
        if source is not None and target is not None and source.data_ptr() != target.data_ptr():
            target.copy_(source)
        if announce:
            self._wait(headers, data, name, self._timeout)
            heard = (own_bytes if rank == self.rank else bytes(self._headers[rank][0]) for rank in range(self.size))
            self._check(tuple(heard), self.global_ranks, data)
        self._wait(data, [], name, self._timeout)

    def start_transfer(self, call: Call, tensor: Tensor, peer: int, sends: bool) -> Callable[[], None]:
        """Posts one end of a point-to-point message, and returns the function that waits for it."""
        self.require_working()
        headers: Posted = []
        data: Posted = []
        heard, buffer = _header_buffer(2)
        own_bytes, own = _header(call)
        ours, theirs = (_SENDER_HEADER, _RECEIVER_HEADER) if sends else (_RECEIVER_HEADER, _SENDER_HEADER)
        name = "send" if sends else "recv"
        self._post(headers, self._receive, buffer, peer, theirs)
        self._post(headers, self._send, own, peer, ours)
        self._post_data(data, self._send if sends else self._receive, tensor, peer, True)

        def finish() -> None:
            order = 1 if sends else -1  # the sender comes first
            self._wait(headers, data, name, timeout_of(self._options))
            ranks = self.global_ranks[self.rank], self.global_ranks[peer]
            self._check((own_bytes, bytes(heard))[::order], ranks[::order], data)
            self._wait(data, [], name, timeout_of(self._options))

        return finish

    def _divide_scratch(self, count: int, dtype: torch.dtype) -> list[Tensor | None]:
        """A buffer for each peer, by rank. The memory is kept, since fresh pages cost more than the transfer."""
        nbytes = count * dtype.itemsize * len(self.peers)
        if self._scratch.numel() < nbytes:
            self._scratch = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            self.scratch.cache_clear()
        buffers: list[Tensor | None] = list(self._scratch[:nbytes].view(dtype).view(len(self.peers), count))
        buffers.insert(self.rank, None)
        return buffers

    def _post_data(self, posted: Posted, post: Any, tensor: Tensor | None, peer: int, paired: bool) -> None:
        if tensor is not None and (nbytes := tensor.nbytes):
            tag = _FIRST_DATA_TAG + nbytes % _LENGTH_TAGS * 2 + paired
            most = self._message_bytes
            for message in (tensor,) if nbytes <= most else tensor.view(torch.uint8).split(most):
                self._post(posted, post, message, peer, tag)

    def _post(self, posted: Posted, post: Any, tensor: Tensor, peer: int, tag: int) -> None:
        try:
            posted.append((peer, post([tensor], peer, tag)))
        except RuntimeError as error:
            posted.append((peer, _Refused(error)))  # type: ignore[arg-type]

    def _wait(self, posted: Posted, others: Posted, name: str, timeout: timedelta) -> None:
        """Waits for every peer even if one is lost, so that no healthy rank is left to blame this one."""
        errors: dict[int, RuntimeError] = {}
        for peer, work in posted:
            try:
                if peer not in errors:
                    work.wait(timeout)
            except RuntimeError as error:
                errors[peer] = error
                if _is_timeout(error):  # gloo has now closed every link
                    break
        if errors:
            self._fail(self._explain(errors, name), (posted, others), next(iter(errors.values())))

    def _explain(self, errors: dict[int, RuntimeError], name: str) -> str:
        lost = sorted(self.global_ranks[peer] for peer, error in errors.items() if not _is_timeout(error))
        late = [self.global_ranks[peer] for peer, error in errors.items() if _is_timeout(error)]
        reasons = [f"{agreement.name_ranks(lost)} died, or left the group after an error"] * bool(lost)
        reasons += [f"{agreement.name_ranks(late)} did not join it within the timeout"] * bool(late)
        return f"hccl: {name} failed on rank {self.global_ranks[self.rank]}: {', and '.join(reasons)}"

    def _check(self, headers: tuple[bytes, ...], ranks: tuple[int, ...], data: Posted) -> None:
        try:
            agreement.check(headers, ranks)
        except DistBackendError as error:
            self._fail(str(error), [data], None)

    def _fail(self, message: str, pending: Iterable[Posted], cause: Exception | None) -> NoReturn:
        self._failure = self._failure or message
        self._abandoned.extend(pending)
        raise DistBackendError(self._failure) from cause  # a later failure is only a consequence


class _Refused:
    """Stands for a message that gloo would not take, because its link was already closed."""

    def __init__(self, error: RuntimeError) -> None:
        self._error = error

    def wait(self, timeout: timedelta) -> NoReturn:
        raise self._error


def _is_timeout(error: RuntimeError) -> bool:
    return "Timed out waiting" in str(error)  # gloo has one exception type for every failure


@functools.lru_cache(maxsize=1024)
def _header(call: Call) -> tuple[bytes, Tensor]:
    encoded = agreement.encode(call)
    return encoded, torch.frombuffer(bytearray(encoded), dtype=torch.uint8)


def _header_buffer(ranks: int) -> tuple[bytearray, Tensor]:
    memory = bytearray(agreement.header_bytes(ranks))
    return memory, torch.frombuffer(memory, dtype=torch.uint8)

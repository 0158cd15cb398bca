"""Each collective as a `Step`: its argument checks, its description for the other ranks, and its exchanges."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import Tensor

from foothill.device.hccl import reductions
from foothill.device.hccl.agreement import Call
from foothill.device.hccl.links import Links

Flat = list[Tensor]  # on the CPU


class Step(NamedTuple):
    call: Call
    device: int
    read: Sequence[Tensor]
    written: Sequence[Tensor]
    exchanges: Callable[[Flat, Flat], None] | None  # over `read` and `written`; None for a point-to-point call
    lane: tuple[int, bool] | None = None  # a point-to-point call's peer, and whether it sends
    ends_all_work: bool = False  # a wait for it is also a wait for the whole device

    def start(self, links: Links, read: Flat, written: Flat, timeout: timedelta | None) -> Callable[[], None]:
        """Returns what is left to do once the earlier calls of the lane are over."""
        if self.lane is not None:
            return links.start_transfer(self.call, (read or written)[0], *self.lane)
        return functools.partial(self._run, links, read, written, timeout)

    def _run(self, links: Links, read: Flat, written: Flat, timeout: timedelta | None) -> None:
        assert self.exchanges is not None
        links.begin(self.call, timeout)
        self.exchanges(read, written)


class Parts(NamedTuple):
    """A part for each rank: a list of tensors, or stretches of one tensor."""

    tensors: Sequence[Tensor]
    counts: tuple[int, ...]

    @staticmethod
    def of_list(links: Links, tensors: Sequence[Tensor]) -> Parts:
        if len(tensors) != links.size:
            raise ValueError(f"hccl: a group of {links.size} needs a list of as many tensors, not of {len(tensors)}")
        return Parts(tensors, tuple(tensor.numel() for tensor in tensors))

    @staticmethod
    def of_whole(links: Links, whole: Tensor, part: Tensor) -> Parts:
        if whole.numel() != part.numel() * links.size:
            raise ValueError(
                f"hccl: a tensor of shape {list(whole.shape)} is not {links.size} parts of shape {list(part.shape)}"
            )
        return Parts([whole], (part.numel(),) * links.size)

    @staticmethod
    def of_rows(links: Links, whole: Tensor, rows: Sequence[int]) -> Parts:
        """Equal parts if `rows` is empty."""
        return Parts([whole], _row_counts(whole.shape, tuple(rows), links.size))

    def split(self, flat: Flat) -> Sequence[Tensor]:
        return flat if len(flat) == len(self.counts) else flat[0].split_with_sizes(self.counts)


def all_reduce(links: Links, tensor: Tensor, reduction: str) -> Step:
    def exchanges(_: Flat, written: Flat) -> None:
        reductions.all_reduce(links, written[0], reduction)

    return _in_place(links, f"all_reduce({reduction})", tensor, True, exchanges)


def reduce(links: Links, tensor: Tensor, reduction: str, root: int) -> Step:
    def exchanges(read: Flat, written: Flat) -> None:
        reductions.reduce(links, (read or written)[0], reduction, root)

    return _in_place(links, f"reduce({reduction}, dst={_global(links, root)})", tensor, links.rank == root, exchanges)


def broadcast(links: Links, tensor: Tensor, root: int) -> Step:
    def exchanges(read: Flat, written: Flat) -> None:
        nothing = [None] * links.size
        links.exchange(read * links.size or nothing, _only(links, root, written[0]) if written else nothing)

    return _in_place(links, f"broadcast(src={_global(links, root)})", tensor, links.rank != root, exchanges)


def all_gather(links: Links, outputs: Parts, tensor: Tensor) -> Step:
    def exchanges(read: Flat, written: Flat) -> None:
        links.exchange(read * links.size, outputs.split(written))

    sends = (tensor.numel(),) * links.size
    return _step(links, "all_gather", [tensor], outputs.tensors, sends, outputs.counts, exchanges)


def reduce_scatter(links: Links, output: Tensor, inputs: Parts, reduction: str) -> Step:
    def exchanges(read: Flat, written: Flat) -> None:
        reductions.reduce_scatter(links, written[0], inputs.split(read), reduction)

    receives = (output.numel(),) * links.size
    return _step(links, f"reduce_scatter({reduction})", inputs.tensors, [output], inputs.counts, receives, exchanges)


def all_to_all(links: Links, outputs: Parts, inputs: Parts) -> Step:
    def exchanges(read: Flat, written: Flat) -> None:
        links.exchange(inputs.split(read), outputs.split(written))

    return _step(links, "all_to_all", inputs.tensors, outputs.tensors, inputs.counts, outputs.counts, exchanges)


def gather(links: Links, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> Step:
    def exchanges(read: Flat, written: Flat) -> None:
        links.exchange(_only(links, root, read[0]), written or [None] * links.size)

    name = f"gather(dst={_global(links, root)})"
    sends, (outputs, receives) = _with_root(links, root, tensor, outputs)
    return _step(links, name, [tensor], outputs, sends, receives, exchanges)


def scatter(links: Links, output: Tensor, inputs: Sequence[Tensor], root: int) -> Step:
    def exchanges(read: Flat, written: Flat) -> None:
        links.exchange(read or [None] * links.size, _only(links, root, written[0]))

    name = f"scatter(src={_global(links, root)})"
    receives, (inputs, sends) = _with_root(links, root, output, inputs)
    return _step(links, name, inputs, [output], sends, receives, exchanges)


def barrier(links: Links, device: int) -> Step:
    nothing, zeros = [None] * links.size, (0,) * links.size
    call = Call("barrier", "", (), zeros, zeros)
    return Step(call, device, (), (), lambda *_: links.exchange(nothing, nothing), ends_all_work=True)


def transfer(links: Links, tensor: Tensor, peer: int, sends: bool) -> Step:
    if _global(links, peer) == links.global_ranks[links.rank]:
        raise NotImplementedError("foothill does not implement a send or recv between a rank and itself")
    source, target = (links.rank, peer) if sends else (peer, links.rank)
    name = f"send and recv from rank {_global(links, source)} to rank {_global(links, target)}"
    counts = (tensor.numel(),) * 2  # as a group of the two
    call = Call(name, str(tensor.dtype), tuple(tensor.shape), counts, counts, elementwise=True)
    return Step(call, tensor.get_device(), [tensor] * sends, [tensor] * (not sends), None, (peer, sends))


def _in_place(links: Links, name: str, tensor: Tensor, writes: bool, exchanges: Callable[[Flat, Flat], None]) -> Step:
    counts = (tensor.numel(),) * links.size
    call = _call(name, tensor.dtype, tensor.shape, counts, counts, True)
    return Step(call, tensor.get_device(), [tensor] * (not writes), [tensor] * writes, exchanges)


def _step(
    links: Links,
    name: str,
    read: Sequence[Tensor],
    written: Sequence[Tensor],
    sends: tuple[int, ...],
    receives: tuple[int, ...],
    exchanges: Callable[[Flat, Flat], None],
) -> Step:
    first, *others = *read, *written
    for other in others:
        if other.dtype != first.dtype or other.device != first.device:
            raise TypeError(
                f"hccl: the tensors of {name} must have one type and one device, but there are "
                f"{first.dtype} on {first.device} and {other.dtype} on {other.device}"
            )
    if sends[links.rank] != receives[links.rank]:
        raise ValueError(
            f"hccl: in {name}, rank {links.global_ranks[links.rank]} gives itself {sends[links.rank]} elements, "
            f"but has room for {receives[links.rank]}"
        )
    call = _call(name, first.dtype, first.shape, sends, receives, False)
    return Step(call, first.get_device(), read, written, exchanges)


@functools.lru_cache(maxsize=1024)
def _call(
    name: str,
    dtype: torch.dtype,
    shape: torch.Size,
    sends: tuple[int, ...],
    receives: tuple[int, ...],
    elementwise: bool,
) -> Call:
    return Call(name, str(dtype), tuple(shape), sends, receives, elementwise)


@functools.lru_cache(maxsize=1024)
def _row_counts(shape: torch.Size, rows: tuple[int, ...], ranks: int) -> tuple[int, ...]:
    if not shape:
        raise TypeError("hccl: a tensor with no dimensions has no rows to split")
    rows = rows or (shape[0] // ranks,) * ranks
    if len(rows) != ranks or sum(rows) != shape[0] or min(rows) < 0:
        raise ValueError(f"hccl: {list(rows)} does not split {shape[0]} rows among {ranks} ranks")
    width = math.prod(shape[1:])
    return tuple(count * width for count in rows)


def _with_root(links: Links, root: int, own: Tensor, at_root: Sequence[Tensor]) -> tuple[tuple[int, ...], Parts]:
    """The counts of the side of a gather or scatter that every rank has, and the side that only the root has."""
    counts = tuple(own.numel() * (rank == root) for rank in range(links.size))
    return counts, Parts.of_list(links, at_root) if links.rank == root else Parts((), (0,) * links.size)


def _only(links: Links, chosen: int, tensor: Tensor) -> list[Tensor | None]:
    return [tensor if rank == chosen else None for rank in range(links.size)]


def _global(links: Links, rank: int) -> int:
    if not 0 <= rank < links.size:
        raise ValueError(f"hccl: there is no rank {rank} in a group of {links.size}")
    return links.global_ranks[rank]

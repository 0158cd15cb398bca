"""Puts nests that feed each other into one kernel.

They then share their outer loops, which are the kernel's tasks. Each task runs every nest on its own rows, so what
one nest stores is still in the cache when the next loads it, and needs no memory if nothing else reads it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from foothill.graph.nest import Access, Nest
from foothill.runtime.tape import Slot, Step

MOST_NESTS = 16
MOST_OPERATIONS = 512  # LLVM's time grows faster than a kernel, and at this size a pass over memory hardly counts
ENOUGH_TASKS = 8
SMALL_TASK = 32_768  # elements; below this, threads would gain nothing
LARGEST_TASK = 1 << 17  # elements; above this, a task's rows leave the cache

Position = tuple[int, int]  # of the node, and of the nest among those that fill it


@dataclass(eq=False)
class Fixed:
    """Steps that are on the tape already."""

    steps: list[Step]
    reads: list[Slot]


@dataclass(eq=False)
class Group:
    nests: list[Nest]
    rank: int  # the nests have this many leading axes in common
    position: Position
    private: set[Slot] = field(default_factory=set)  # stored and loaded by this group alone

    @property
    def sizes(self) -> list[int]:
        return self.nests[-1].sizes[: self.rank]


def group(items: Sequence[list[Nest] | Fixed], outputs: set[Slot]) -> list[Group | Fixed]:
    """Each list of nests fills one node. Going backwards, it joins the first of its readers if it can."""
    readers: dict[Slot, list[Group | None]] = {}  # None is a fixed step
    first_read: dict[Slot, tuple[Position, Group | None]] = {}
    ordered: list[Group | Fixed] = []

    def note(slot: Slot, position: Position, reader: Group | None) -> None:
        readers.setdefault(slot, []).append(reader)
        if slot not in first_read or position < first_read[slot][0]:
            first_read[slot] = position, reader

    for position, item in reversed(list(enumerate(items))):
        if isinstance(item, Fixed):
            ordered.append(item)
            for slot in item.reads:
                note(slot, (position, 0), None)
            continue
        slot = item[0].store.slot
        host = first_read[slot][1] if slot in first_read else None
        if host is not None and _may_move(item, host) and _join(item, host):
            if slot not in outputs and all(reader is host for reader in readers[slot]):
                host.private.add(slot)
            hosts = [host] * len(item)
        elif rank := _common_rank(item):
            ordered.append(together := Group(list(item), rank, (position, 0)))
            hosts = [together] * len(item)
        else:
            hosts = [Group([nest], sum(map(bool, nest.store.strides)), (position, i)) for i, nest in enumerate(item)]
            ordered += reversed(hosts)
        for nest, reader in zip(item, hosts, strict=True):
            for load in nest.loads:
                note(load.slot, reader.position, reader)
    return ordered[::-1]


def _common_rank(pieces: list[Nest]) -> int:
    """How many leading axes the pieces of one tensor share, if filling it a row at a time is better than in passes."""
    if not 1 < len(pieces) <= MOST_NESTS:
        return 0
    axes = zip(*(zip(nest.sizes, nest.store.strides, strict=True) for nest in pieces), strict=False)
    rank = len(list(itertools.takewhile(lambda alike: len(set(alike)) == 1, axes)))
    is_parallel = math.prod(pieces[0].sizes[:rank]) >= ENOUGH_TASKS
    return rank if is_parallel and max(nest.inner_size(rank) for nest in pieces) <= LARGEST_TASK else 0


def _may_move(nests: list[Nest], host: Group) -> bool:
    if len(nests) + len(host.nests) > MOST_NESTS or nests[0].store.node.is_written:
        return False
    if sum(len(nest.formula.operations) for nest in (*nests, *host.nests)) > MOST_OPERATIONS:
        return False
    if not any(load.node.is_written for nest in nests for load in nest.loads):
        return True
    last = host.nests[-1]
    return last.epoch == nests[0].epoch and not last.store.node.is_written


def _join(nests: list[Nest], host: Group) -> bool:
    store = nests[0].store
    loads = [(nest, load) for nest in host.nests for load in nest.loads if load.slot is store.slot]
    if any(load.dtype != store.dtype for _, load in loads):
        return False
    touches = [*loads, *((nest, nest.store) for nest in nests)]
    rank = 0
    while rank < host.rank and _align(nests, host, rank, loads[0][1]):
        stride = store.strides[rank]
        if not all(_owns(nest, access, rank, stride) for nest, access in touches):
            break
        rank += 1
    everything = [*nests, *host.nests]
    largest = max(nest.inner_size(rank) for nest in everything)
    is_parallel = math.prod(host.sizes[:rank]) >= ENOUGH_TASKS and largest <= LARGEST_TASK
    is_shared = rank == 0 and host.rank > 0 and store.node.numel > 1  # by all of the host's tasks
    if is_shared or not (is_parallel or largest <= SMALL_TASK):
        return False
    host.nests, host.rank = everything, rank
    return True


def _align(nests: list[Nest], host: Group, axis: int, load: Access) -> bool:
    """Give each of `nests` an `axis` that stores what the host's `axis` loads, cutting either where they differ."""
    reach = load.strides[axis] * host.sizes[axis]
    for nest in nests:
        steps = nest.store.strides
        found = [i for i in range(axis, len(steps)) if steps[i] and steps[i] * nest.sizes[i] == reach]
        if not found:
            return False
        nest.permute([*range(axis), found[0], *(i for i in range(axis, len(steps)) if i != found[0])])
    count = math.gcd(host.sizes[axis], *(nest.sizes[axis] for nest in nests))
    if count == 1:
        return False
    host.rank += host.sizes[axis] > count
    for nest in (*nests, *host.nests):
        if nest.sizes[axis] > count:
            nest.split(axis, nest.sizes[axis] // count)
    return True


def _owns(nest: Nest, access: Access, axis: int, stride: int) -> bool:
    """Whether step i of `axis` touches only addresses whose digit `address // stride % size` is i."""
    if access.strides[axis] != stride or min(access.strides) < 0:
        return False
    period = stride * nest.sizes[axis]
    others = (i for i, step in enumerate(access.strides) if i != axis and step % period)
    return access.offset % period + sum((nest.sizes[i] - 1) * access.strides[i] for i in others) < stride

"""The program's tensors that a captured graph uses. A graph here keeps them alive, but the card's does not."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from foothill.card import faults, rules
from foothill.runtime.glue import native
from foothill.runtime.internals import identity_of, use_count

_OUR_REFERENCES = 2  # to a storage: its Python object, and the one tensor that `bytes_of` shares between all graphs
_holders: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class Outside(NamedTuple):
    """Memory that was allocated outside any capture."""

    storage: torch.UntypedStorage
    description: str
    line: str  # that first used it in the capture


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    holder = _holders.get(identity_of(storage))
    if holder is None or holder.numel() != storage.nbytes():
        holder = _holders[identity_of(storage)] = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return holder


def mark_as_graphs(tensor: Tensor) -> None:
    """The card keeps what a capture allocates in the graph's pool, where nothing else can take it."""
    vars(tensor.untyped_storage())["_in_graph_pool"] = True
    native().keep_from_streams(tensor)


def is_graphs(storage: torch.UntypedStorage) -> bool:
    return "_in_graph_pool" in vars(storage)


def check_alive(memory: list[Outside]) -> None:
    for storage, description, line in memory:
        if use_count(storage) <= _OUR_REFERENCES:
            what = f"a graph is replayed after {description}, which it captured, was freed"
            faults.report(rules.CAPTURE_FREED, what, earlier_line=line)

"""Reductions over a group's links. Terms combine in rank order, so a result's bits never depend on timing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foothill.device.hccl.links import Links

COMBINE: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_PIECE_BYTES = 1 << 20  # taken from each peer at a time, so that the scratch memory stays in the cache
_ONE_STEP_BYTES = 32 << 10  # below this a second round trip costs more than sending everything to everyone
_ONE_STEP_BYTES_FOR_TWO = 1 << 20  # two ranks send the same bytes either way, but add twice as many
_SIGN_BIT = -(1 << 63)


def all_reduce(links: Links, tensor: Tensor, reduction: str) -> None:
    if tensor.nbytes <= (_ONE_STEP_BYTES if links.size > 2 else _ONE_STEP_BYTES_FOR_TWO):
        return reduce_scatter(links, tensor, [tensor] * links.size, reduction)
    parts = tensor.tensor_split(links.size)
    reduce_scatter(links, parts[links.rank], parts, reduction)
    links.exchange([parts[links.rank]] * links.size, parts)


def reduce(links: Links, tensor: Tensor, reduction: str, root: int) -> None:
    parts = [tensor if rank == root else tensor[:0] for rank in range(links.size)]
    reduce_scatter(links, parts[links.rank], parts, reduction)


def reduce_scatter(links: Links, output: Tensor, parts: Sequence[Tensor], reduction: str) -> None:
    """Each rank's `output` becomes the reduction of every rank's part for it. It may be that part itself."""
    step = _PIECE_BYTES // output.itemsize
    longest = max(part.numel() for part in parts)
    if longest <= step:
        return _reduce_piece(links, output, parts, reduction)
    for start in range(0, longest, step):
        piece = slice(start, start + step)
        _reduce_piece(links, output[piece], [part[piece] for part in parts], reduction)


def _reduce_piece(links: Links, output: Tensor, parts: Sequence[Tensor], reduction: str) -> None:
    received = links.scratch(output.numel(), output.dtype)
    links.exchange(parts, received)
    if output.numel():
        terms = [parts[links.rank] if term is None else term for term in received]
        _fold(terms, output, reduction, spare=received[links.rank == 0] if links.peers else output)


def _fold(terms: list[Tensor], output: Tensor, reduction: str, spare: Any) -> None:
    """`spare` may be overwritten once the first two terms are read."""
    if output.dtype is torch.uint64:  # torch has no arithmetic for it
        flip = _SIGN_BIT if reduction in ("MIN", "MAX") else 0
        signed = [term.view(torch.int64) ^ flip for term in terms]
        _fold(signed, output.view(torch.int64), reduction, signed[0])
        output.view(torch.int64).bitwise_xor_(flip)
        return
    combine, (total, *others) = COMBINE[reduction], terms
    rounds_often = len(others) + (reduction == "AVG") > 1 and output.dtype in (torch.float16, torch.bfloat16)
    if rounds_often:
        total = spare = total.float()
    for term in others:
        total = combine(total, term, out=output if term is others[-1] and not rounds_often else spare)
    if reduction == "AVG" and others:
        total.div_(len(terms), rounding_mode=None if total.is_floating_point() else "trunc")
    if total is not output:
        output.copy_(total)

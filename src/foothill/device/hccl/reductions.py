"""Reductions over a group's links. Terms combine in rank order, so a result's bits never depend on timing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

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
_PIECE_BYTES = 4 << 20  # taken from each peer at a time, which bounds the scratch memory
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
        _fold([parts[links.rank] if term is None else term for term in received], output, reduction)


def _fold(terms: list[Tensor], output: Tensor, reduction: str) -> None:
    combine, count = COMBINE[reduction], len(terms)
    if output.dtype is torch.uint64:  # torch has no arithmetic for it
        flip = _SIGN_BIT if reduction in ("MIN", "MAX") else 0
        _fold([term.view(torch.int64) ^ flip for term in terms], output.view(torch.int64), reduction)
        output.view(torch.int64).bitwise_xor_(flip)
        return
    is_half = output.dtype in (torch.float16, torch.bfloat16)
    if count == 2 and not (is_half and reduction == "AVG"):
        total = combine(*terms, out=output)
    else:
        total = terms[0].to(torch.float32 if is_half else output.dtype, copy=True)
        for term in terms[1:]:
            combine(total, term, out=total)
    if reduction == "AVG":
        total = total.div(count, rounding_mode="trunc") if not total.is_floating_point() else total.div_(count)
    if total is not output:
        output.copy_(total)

"""Which keys a query sees. In the card's masks, True hides a position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foothill.fused.checks import broadcasts, fits, limit, require

UNLIMITED = 2**31 - 1
COMPRESSED_SIZE = 2048


class Mask(NamedTuple):
    """Query i sees the keys from i - before to i + after and the first `prefix` keys, less those that are `hidden`."""

    before: int = UNLIMITED
    after: int = UNLIMITED
    prefix: int = 0
    hidden: Tensor | None = None

    def dense(self, rows: int, columns: int, device: torch.device) -> Tensor | None:
        """True where a position is hidden, or None if none is."""
        hidden = None if self.hidden is None else self.hidden[..., :rows, :columns].bool()
        if self.before >= rows - 1 and self.after >= columns - 1:
            return hidden
        column = torch.arange(columns, device=device)
        ahead = column - torch.arange(rows, device=device)[:, None]
        outside = ((ahead > self.after) | (ahead < -self.before)) & (column >= self.prefix)
        return outside if hidden is None else hidden | outside


def sparse_mask(mode: int, mask: Tensor | None, before: int, after: int, shift: int, prefix: int = 0) -> Mask:
    """The meaning of a `sparse_mode` from 0 to 6, for a sequence that has `shift` more keys than queries."""
    if mask is None:
        return Mask()
    match mode:
        case 0:
            return Mask(before, after, hidden=mask)
        case 1 | 5:
            return Mask(hidden=mask)
        case 2:
            return Mask(after=0)
        case 4:
            return Mask(before - shift, after + shift)
        case _:
            return Mask(after=shift, prefix=prefix)


def check_shapes(
    mask: Tensor, shapes: Sequence[Sequence[int | None]], why: str, broadcasts_to: Sequence[int] | None = None
) -> None:
    """A mask that `broadcasts_to` that shape has a meaning, although the card refuses it."""
    if not any(fits(mask, shape) for shape in shapes):
        wanted = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        message = f"atten_mask must have shape {wanted} {why}, but has {list(mask.shape)}"
        require(broadcasts_to and broadcasts(mask, broadcasts_to), message)
        limit(False, message)


def check_compressed(mask: Tensor, mode: int) -> None:
    """These modes take one fixed triangle at any length, and the card trusts that it is one."""
    size = [COMPRESSED_SIZE * 3 // 2 if mode == 6 else COMPRESSED_SIZE, COMPRESSED_SIZE]
    check_shapes(mask, [size, [1, *size], [1, 1, *size]], f"with sparse_mode {mode}")
    triangle = mask.view(size)
    torch._assert_async(
        triangle[0, 1] > triangle[1, 0],
        f"with sparse_mode {mode}, atten_mask must be triu(ones(2048, 2048), 1): True hides a position",
    )

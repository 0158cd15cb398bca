"""Dropout masks as the card keeps them: one bit for each element, a function of a seed and an offset."""

from __future__ import annotations

import hashlib
import math

import torch
from torch import Tensor

from foothill.fused.checks import check_tensor, require
from foothill.fused.define import fused_op, has_values


def next_seed(like: Tensor) -> tuple[int, int]:
    """Advance the device's generator, and return the (seed, offset) of a mask. After seeding, the offset is 0."""
    if not has_values(like):
        return 0, 0
    seed = torch.get_device_module(like.device).initial_seed()
    fresh = torch.Generator(like.device).manual_seed(seed)
    first, current = (torch.randint(2**62, (), generator=source, device=like.device) for source in (fresh, None))
    return seed - 2**64 * (seed >= 2**63), int(first) ^ int(current)


def keep_mask(like: Tensor, count: int, keep_prob: float, seed: int, offset: int) -> Tensor:
    if not has_values(like):
        return like.new_empty(count, dtype=torch.bool)
    # torch's generator takes no offset, and only 32 bits of its seed count.
    digest = hashlib.blake2b(f"{seed} {offset}".encode(), digest_size=4).digest()
    generator = torch.Generator(like.device).manual_seed(int.from_bytes(digest))
    return torch.rand(count, generator=generator, dtype=torch.float32, device=like.device) < keep_prob


def unpack_mask(packed: Tensor, count: int) -> Tensor:
    check_tensor("dropout_mask", packed, [torch.uint8])
    require(packed.numel() * 8 >= count, f"dropout_mask must hold {count} bits, but holds {packed.numel() * 8}")
    bits = packed.reshape(-1, 1) >> torch.arange(8, dtype=torch.uint8, device=packed.device)
    return (bits & 1).flatten()[:count].bool()


@fused_op("_npu_dropout_gen_mask.Tensor", depends="values")
def _npu_dropout_gen_mask(
    self: Tensor,
    size: list[int],
    p: float,
    seed: int,
    offset: int,
    *,
    parallel: bool | None = True,
    sync: bool | None = None,
) -> Tensor:
    """A packed mask that drops each element with probability p. `parallel` and `sync` only schedule the card's work."""
    require(0 <= p <= 1, f"p must be between 0 and 1, but is {p}")
    count = -(-math.prod(size) // 128) * 128
    keep = keep_mask(self, count, 1 - p, seed, offset).view(-1, 8).to(torch.uint8)
    return (keep << torch.arange(8, dtype=torch.uint8, device=self.device)).sum(-1, dtype=torch.uint8)

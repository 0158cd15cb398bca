"""Dropout masks as the card keeps them: one bit for each element, a function of a seed and an offset."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from foothill.fused.checks import check_tensor, require
from foothill.fused.define import fused_op, has_values
from foothill.runtime.glue import native


def next_seed(device: torch.device) -> tuple[int, int]:
    """The device generator's seed and offset, which then moves on."""
    generator = native().default_generator(device.index)
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + 4)
    return seed - 2**64 * (seed >= 2**63), offset


def keep_mask(like: Tensor, count: int, keep_prob: float, seed: int, offset: int) -> Tensor:
    return unpack_mask(torch.ops.npu._npu_dropout_gen_mask(like.detach(), [count], 1 - keep_prob, seed, offset), count)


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
    require(offset >= 0 and min(size, default=0) >= 0, "offset and size must not be negative")
    count = -(-math.prod(size) // 128) * 128
    generator = None
    if has_values(self):
        generator = torch.Generator(self.device).manual_seed(seed)
        generator.set_offset(-(-offset // 4) * 4)
    keep = (torch.rand(count // 8, 8, generator=generator, dtype=torch.float32, device=self.device) >= p).to(
        torch.uint8
    )
    return (keep << torch.arange(8, dtype=torch.uint8, device=self.device)).sum(-1, dtype=torch.uint8)

"""Dropout masks as the card keeps them: one bit for each element, a function of a seed and an offset."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from foothill.fused.checks import require
from foothill.fused.define import fused_op, has_values
from foothill.fused.dtypes import pack_bits
from foothill.fused.schema import SymInt
from foothill.graph.shapes import Untraceable
from foothill.graph.trace import Placeholder
from foothill.runtime.glue import native
from foothill.runtime.internals import fake_mode_of

UNKNOWN_OFFSET = -1  # from a graph that draws anew at each replay, and can return only constants


def next_seed(device: torch.device) -> tuple[int, int]:
    """The device generator's seed and offset, which then moves on."""
    generator = native().default_generator(device.index)
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + 4)
    return seed - 2**64 * (seed >= 2**63), offset


def draw(like: Tensor, count: int, keep_prob: float) -> tuple[Tensor, int, int]:
    """A new packed mask, with its seed and offset. In a compiled graph they are symbols, read at each run."""
    if has_values(like):
        seed, offset = next_seed(like.device)
        return seeded_mask(like, count, keep_prob, seed, offset), seed, offset
    packed, state = torch.ops.foothill.draw_mask(like.detach(), count, 1 - keep_prob)
    return packed, *(torch.ops.foothill.read_seed(like, state) if _shape_env(like) else (0, UNKNOWN_OFFSET))


def seeded_mask(like: Tensor, count: int, keep_prob: float, seed: int, offset: int) -> Tensor:
    return torch.ops.npu._npu_dropout_gen_mask(like.detach(), [count], 1 - keep_prob, seed, offset)


def keep_off_tapes(like: Tensor) -> None:
    """A call with dropout always runs step by step, so one mask gives the same bits however it arrives."""
    if isinstance(like, Placeholder):
        raise Untraceable("a tape would hold one call's seed and offset")


def _shape_env(like: Tensor) -> Any:
    mode = fake_mode_of(like)
    return mode and mode.shape_env


@fused_op(namespace="foothill", depends="values", is_random=True)
def draw_mask(like: Tensor, count: SymInt, p: float) -> tuple[Tensor, Tensor]:
    """A new packed mask, and a tensor that holds its seed and offset."""
    state = next_seed(like.device) if has_values(like) else (0, 0)
    return _npu_dropout_gen_mask(like, [count], p, *state), torch.tensor(state, device=like.device)


@fused_op(namespace="foothill", depends="values")
def read_seed(like: Tensor, state: Tensor) -> tuple[SymInt, SymInt]:
    """The numbers in `state`. Unlike `item`, this breaks no graph, and leaves one that does not use them."""
    if has_values(like):
        return tuple(state.tolist())
    keep_off_tapes(like)
    shape_env = _shape_env(like)
    seed, offset = shape_env.create_unbacked_symint(), shape_env.create_unbacked_symint()
    # An autograd.Function keeps them for its backward, and Dynamo would miss them among its results.
    shape_env.ignorable_fresh_unbacked_symbols.extend([seed.node.expr, offset.node.expr])
    return seed, offset


@fused_op("_npu_dropout_gen_mask.Tensor", depends="values")
def _npu_dropout_gen_mask(
    self: Tensor,
    size: list[SymInt],
    p: float,
    seed: SymInt,
    offset: SymInt,
    *,
    parallel: bool | None = True,
    sync: bool | None = None,
) -> Tensor:
    """A packed mask that drops each element with probability p. `parallel` and `sync` only schedule the card's work."""
    require(0 <= p <= 1, f"p must be between 0 and 1, but is {p}")
    require(all(length >= 0 for length in size), "size must not be negative")
    count = -(-math.prod(size) // 128) * 128
    if not has_values(self):
        return self.new_empty(count // 8, dtype=torch.uint8)
    require(
        offset != UNKNOWN_OFFSET,
        "the seed and offset come from a captured graph, and cannot give its mask: use npu_fusion_attention_v3",
    )
    require(offset >= 0, f"offset must not be negative, but is {offset}")
    generator = torch.Generator(self.device).manual_seed(seed)
    generator.set_offset(-(-offset // 4) * 4)
    return pack_bits(torch.rand(count, generator=generator, dtype=torch.float32, device=self.device) >= p)

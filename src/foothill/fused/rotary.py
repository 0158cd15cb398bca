"""Rotary position embeddings."""

from __future__ import annotations

import torch
from torch import Tensor

from foothill.fused.checks import (
    FLOATS,
    HALVES,
    INDICES,
    check_broadcast,
    check_choice,
    check_tensor,
    limit_on_910,
    require,
)
from foothill.fused.define import fused_op
from foothill.fused.schema import Written


def rope(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    """x·cos + rotate(x)·sin, with the dtype of `x`. `mode` says which elements of the last dimension are paired."""
    runs = {"half": 1, "quarter": 2, "interleave": x.shape[-1] // 2}[mode]
    multiple = 4 if mode == "quarter" else 2
    require(x.shape[-1] % multiple == 0, f"the last dimension must be a multiple of {multiple}, but is {x.shape[-1]}")

    def pairs(tensor: Tensor) -> tuple[Tensor, ...]:
        whole = tensor.expand(*tensor.shape[:-1], x.shape[-1])
        return tuple(part.float() for part in whole.unflatten(-1, (runs, 2, -1)).unbind(-2))

    (x1, x2), (cos1, cos2), (sin1, sin2) = pairs(x), pairs(cos), pairs(sin)
    rotated = [(x1 * cos1 - x2 * sin1).to(x.dtype), (x2 * cos2 + x1 * sin2).to(x.dtype)]
    return torch.stack(rotated, -2).flatten(-3)


@fused_op(differentiable=True)
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """x·r1 + rotate(x)·r2, where r1 holds the cosines and r2 the sines."""
    check_tensor("self", self, FLOATS, (3, 4))
    require(
        rotary_mode in ("half", "interleave"),
        f"The rotary_mode of npu_rotary_mul should be half or interleave, but got {rotary_mode}",
    )
    limit_on_910(self.shape[-1] < 896, f"self's last dimension must be below 896, but is {self.shape[-1]}")
    for name, table in (("r1", r1), ("r2", r2)):
        check_tensor(name, table, FLOATS, [self.ndim])
        check_broadcast(name, table, self.shape)
    long = sum(size >= 1000 for size in self.shape[:-1])  # only the sequence may be, and any dimension may be that
    limit_on_910(long <= 1, f"self's batch and heads must be below 1000, but its shape is {list(self.shape)}")
    if rotate is None:
        limit_on_910(
            rotary_mode == "half" or sum(size > 1 for size in r1.shape[:-1]) <= 1,
            f"to interleave, batches and heads must share r1 and r2, but r1's shape is {list(r1.shape)}",
        )
        return rope(self, r1, r2, rotary_mode)
    check_tensor("rotate", rotate, FLOATS, shape=[self.shape[-1]] * 2)
    x = self.float()
    return (x * r1.float() + (x @ rotate.float()) * r2.float()).to(self.dtype)


def deinterleaved_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Move the even elements to the first half and the odd ones to the second, then rotate the halves."""
    require(x.shape[-1] % 2 == 0, f"the rotary size must be even, but is {x.shape[-1]}")
    x1, x2 = x[..., 0::2].float(), x[..., 1::2].float()
    (cos1, cos2), (sin1, sin2) = cos.float().chunk(2, -1), sin.float().chunk(2, -1)
    return torch.cat([(x1 * cos1 - x2 * sin1).to(x.dtype), (x2 * cos2 + x1 * sin2).to(x.dtype)], -1)


@fused_op()
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """De-interleave each head, then rotate its halves."""
    check_tensor("x", x, HALVES, shape=[None, None, None, 64])
    check_tensor("cos", cos, [x.dtype], shape=[None, 1, None, 64])
    check_tensor("sin", sin, [x.dtype], shape=cos.shape)
    check_broadcast("cos", cos, x.shape)
    return deinterleaved_rope(x, cos, sin)


def _rope_start(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    """Rotate as much of each head as the tables cover."""
    size = cos.shape[-1]
    require(size <= x.shape[-1], f"the rotary size, {size}, must not exceed the head size, {x.shape[-1]}")
    rotated = rope(x[..., :size], cos, sin, mode)
    return rotated if size == x.shape[-1] else torch.cat([rotated, x[..., size:]], -1)


@fused_op()
def npu_apply_rotary_pos_emb(
    query: Written, key: Written, cos: Tensor, sin: Tensor, layout: str = "BSND", rotary_mode: str = "half"
) -> tuple[Written, Written]:
    """Rotate query and key in place."""
    check_choice("layout", layout, ("BSND", "SBND", "BNSD", "TND"))
    check_choice("rotary_mode", rotary_mode, ("half", "interleave", "quarter"))
    check_tensor("query", query, FLOATS, [len(layout)])
    check_tensor(
        "key", key, [query.dtype], shape=[None if a == "N" else n for a, n in zip(layout, query.shape, strict=True)]
    )
    check_tensor("cos", cos, [query.dtype], shape=[1 if axis == "N" else None for axis in layout])
    check_tensor("sin", sin, [query.dtype], shape=cos.shape)
    check_broadcast("cos", cos, [*query.shape[:-1], cos.shape[-1]])
    limit_on_910(layout in ("BSND", "TND"), f"layout must be 'BSND' or 'TND', but is {layout!r}")
    limit_on_910(query.shape[-1] in (64, 128), f"query's head size must be 64 or 128, but is {query.shape[-1]}")
    return query.copy_(_rope_start(query, cos, sin, rotary_mode)), key.copy_(_rope_start(key, cos, sin, rotary_mode))


def _rope_tokens(name: str, x: Tensor, cos_sin: Tensor, head_size: int, mode: str) -> Tensor:
    """`cos_sin` has a row for each token: a cosine for each pair, then a sine for each."""
    check_tensor(name, x, FLOATS, (2, 3))
    require(
        len(x) == len(cos_sin), f"{name} must have a row for each of the {len(cos_sin)} positions, but has {len(x)}"
    )
    require(head_size > 0 and x.shape[-1] % head_size == 0, f"head_size must divide {name}'s last dimension")
    cos, sin = (
        (half[:, None, :].expand(-1, 2, -1) if mode == "half" else half[:, :, None].expand(-1, -1, 2)).flatten(1)[
            :, None
        ]
        for half in cos_sin.chunk(2, -1)
    )
    return _rope_start(x.flatten(1).unflatten(1, (-1, head_size)), cos, sin, mode).view(x.shape)


def _table_rows(positions: Tensor, cos_sin_cache: Tensor) -> Tensor:
    check_tensor("positions", positions, INDICES, (1, 2))
    check_tensor("cos_sin_cache", cos_sin_cache, FLOATS, [2])
    require(cos_sin_cache.shape[1] % 2 == 0, "cos_sin_cache must have an even number of columns")
    return cos_sin_cache.index_select(0, positions.flatten())


@fused_op()
def npu_mrope(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin_cache: Tensor, head_size: int, *,
    mrope_section: list[int] | None = None, rotary_mode: str | None = "half", cache_mode: str | None = "default",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Rotate by a table's rows. With sections, each range of frequencies follows its own row of `positions`."""
    check_choice("rotary_mode", rotary_mode, ("half", "interleave", "interleaved", None))
    require(cache_mode in ("default", "interleave", None), "cache_mode only support default or interleave")
    cos_sin = _table_rows(positions, cos_sin_cache)
    unit = 64 // query.dtype.itemsize
    for name, size in (("head_size", head_size), ("cos_sin_cache's last dimension", cos_sin.shape[1])):
        limit_on_910(size % unit == 0, f"{name} must be a multiple of {unit} in {query.dtype}, but is {size}")
    if mrope_section and any(mrope_section):
        pairs = cos_sin.shape[1] // 2
        check_tensor("positions", positions, shape=[len(mrope_section), None])
        require(sum(mrope_section) == pairs, f"mrope_section must add up to {pairs}, but is {mrope_section}")
        require(cache_mode != "interleave" or len(mrope_section) == 3, "cache_mode 'interleave' needs three sections")
        frequency = torch.arange(2 * pairs, device=cos_sin.device) % pairs
        cos_sin, *others = cos_sin.unflatten(0, positions.shape)
        for axis, other in enumerate(others, 1):
            interleaved = (frequency % 3 == axis) & (frequency < 3 * mrope_section[axis])
            follows = interleaved if cache_mode == "interleave" else frequency >= sum(mrope_section[:axis])
            cos_sin = torch.where(follows, other, cos_sin)
    else:
        check_tensor("positions", positions, ranks=[1])
    mode = "half" if rotary_mode in ("half", None) else "interleave"
    return _rope_tokens("query", query, cos_sin, head_size, mode), _rope_tokens("key", key, cos_sin, head_size, mode)


@fused_op(namespace="atb")
def _npu_rotary_embedding(
    positions: Tensor, query: Written, key: Written, head_size: int, cos_sin_cache: Tensor, is_neox_style: bool
) -> None:
    """Rotate query and key in place by a table's rows."""
    cos_sin = _table_rows(positions, cos_sin_cache)
    for name, x in (("query", query), ("key", key)):
        x.copy_(_rope_tokens(name, x, cos_sin, head_size, "half" if is_neox_style else "interleave"))

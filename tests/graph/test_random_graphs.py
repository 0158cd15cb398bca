"""Seeded random graphs of views, pointwise work, reductions, joins, products and writes, against float64."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F

SEEDS = range(*map(int, os.environ.get("FOOTHILL_TEST_SEEDS", "0:24").split(":")))
SHAPES = [(6, 4), (2, 3, 8), (3, 34), (2, 4, 6, 10), (12, 1, 20), (40, 70), (9, 1100), (1300, 6), (2, 16, 12, 40), (5,)]


def view(rng, x):
    axis = rng.randrange(x.ndim)
    size = x.shape[axis]
    kind = rng.randrange(8)
    if kind == 0:
        order = rng.sample(range(x.ndim), x.ndim)
        return lambda t: t.permute(order)
    if kind == 1:
        start, step = rng.randrange((size + 1) // 2), rng.choice([1, 1, 2, 3])
        return lambda t: t[(slice(None),) * axis + (slice(start, None, step),)]
    if kind == 2 and x.ndim < 5:
        factor = rng.choice([n for n in range(1, size + 1) if size % n == 0])
        return lambda t: t.unflatten(axis, (factor, -1))
    if kind == 3:
        return lambda t: t.flatten(axis)
    if kind == 4:
        return lambda t: t.reshape(t.shape[::-1])
    if kind == 5 and x.ndim > 1:
        index = rng.randrange(size)
        return lambda t: t.select(axis, index)
    if kind == 6 and x.ndim < 5 and x.numel() < 5000:
        return lambda t: t.unsqueeze(axis).expand(*t.shape[:axis], 3, *t.shape[axis:])
    return lambda t: t.flip(axis)


def unary(rng, x):
    axis, keepdim = rng.randrange(x.ndim), x.ndim == 1 or rng.random() < 0.7
    axes = rng.sample(range(x.ndim), rng.randint(1, x.ndim))
    return rng.choice(
        [
            lambda t: t * 1.5,
            lambda t: 0.25 - t,
            torch.tanh,
            F.silu,
            torch.relu,
            torch.clone,
            torch.Tensor.contiguous,
            lambda t: t.mean(axis, keepdim),
            lambda t: t.amax(axis, keepdim),
            lambda t: t - t.mean(axes, True),
            lambda t: t.softmax(axis),
            lambda t: t * torch.rsqrt((t * t).mean(-1, True) + 0.5),
            lambda t: F.layer_norm(t, t.shape[axis:], eps=0.5),
            lambda t: t.roll(2, axis),
            lambda t: F.pad(t, (1, 2), value=0.5),
            lambda t: torch.stack([t, -t], -1).flatten(-2) if t.numel() < 10_000 else t,
            lambda t: t.cumsum(axis) / t.shape[axis],
            lambda t: t + torch.arange(t.shape[-1], dtype=t.dtype, device=t.device) / t.shape[-1],
        ]
    )


def layer(rng, x):
    """What has a kernel and a layout of its own."""

    def weight(t, *shape):
        return (torch.arange(math.prod(shape), device=t.device) % 7 - 3).to(t.dtype).view(shape) / math.prod(shape[1:])

    if x.ndim != 4 or x.shape[1] > 64:
        return lambda t: F.linear(t, weight(t, 6, t.shape[-1]), weight(t, 6))
    return rng.choice(
        [
            lambda t: F.conv2d(t, weight(t, 4, t.shape[1], 3, 3), padding=1),
            lambda t: F.conv2d(t, weight(t, t.shape[1], t.shape[1], 1, 1)),
            lambda t: F.max_pool2d(t, 3, 2, 1),
            lambda t: F.group_norm(t, math.gcd(2, t.shape[1]), eps=0.5) if t.numel() > 8 else t,
            lambda t: F.interpolate(t, scale_factor=2) if t.numel() < 10_000 else t,
        ]
    )


def fitted(other, like):
    """`other`, cut or repeated to the shape of `like`, unless it broadcasts already."""
    if other.ndim <= like.ndim and all(a in (1, b) for a, b in zip(other.shape[::-1], like.shape[::-1], strict=False)):
        return other
    return other.flatten().repeat(math.ceil(like.numel() / other.numel()))[: like.numel()].view(like.shape)


def binary(rng, x):
    axis = rng.randrange(x.ndim)
    return rng.choice(
        [
            lambda a, b: a + fitted(b, a),
            lambda a, b: a * fitted(b, a).sigmoid(),
            lambda a, b: torch.maximum(a, fitted(b, a)),
            lambda a, b: torch.stack([fitted(b, a).expand_as(a), a], axis).flatten(axis, axis + 1)[..., :2000],
            lambda a, b: torch.cat([a, fitted(b, a).expand_as(a)], axis) if a.numel() < 10_000 else a,
        ]
    )


def write(rng, x):
    return rng.choice(
        [
            lambda a, b: a.add_(fitted(b, a) * 0.5),
            lambda a, b: a.copy_(fitted(b, a) + a.flip(0)),
            lambda a, b: a[..., ::2].mul_(0.5),
            lambda a, b: a[:1].fill_(0.75),
            lambda a, b: a.cumsum_(0).div_(a.shape[0]),
        ]
    )


def random_program(rng, inputs):
    """Steps as (function, positions of its operands), and the positions to return."""
    values, steps = [tensor.clone() for tensor in inputs], []
    for _ in range(rng.randint(3, 16)):
        first, second = max(rng.choices(range(len(values)), k=3)), rng.randrange(len(values))
        x = values[first]
        (make,) = rng.choices([view, unary, layer, binary, write], [4, 5, 2, 5, 0 if 0 in x.stride() else 1.5])
        steps.append((make(rng, x), (first, second) if make in (binary, write) else (first,)))
        values.append(steps[-1][0](*(values[position] for position in steps[-1][1])))
    return steps, [len(values) - 1, *rng.sample(range(len(values)), rng.randrange(3))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_matches_float64(seed, fuse):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = rng.choice(SHAPES)
    inputs = [torch.randn(shape), torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]), torch.randn(shape[-1])]
    steps, returned = random_program(rng, inputs)

    def function(*tensors):
        values = list(tensors)
        for step, operands in steps:
            values.append(step(*(values[position] for position in operands)))
        return [values[position] for position in returned]

    wide = [tensor.double() for tensor in inputs]
    expected = function(*wide)
    results, _ = fuse(function, *inputs)
    for got, want in zip([*results, *inputs], [*expected, *wide], strict=True):
        torch.testing.assert_close(got.double(), want, rtol=1e-5, atol=1e-5)

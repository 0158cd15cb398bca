"""Random programs run both as pypto kernels and on torch tensors, whose views and writes mean the same."""

import contextlib
import random
import types

import pypto
import pytest
import torch

from foothill.kernel.partition import keep, plan, tile


def torch_view(x, shape, offsets, valid_shape=None):
    lengths = map(min, shape, valid_shape or shape)
    return x[tuple(slice(at, at + length) for at, length in zip(offsets, lengths, strict=True))]


def torch_assemble(part, offsets, out):
    torch_view(out, part.shape, offsets).copy_(part.clone())


class Skip(Exception):
    pass


@contextlib.contextmanager
def torch_when(condition):
    with contextlib.suppress(Skip):
        yield condition


TORCH = types.SimpleNamespace(
    **{
        name: getattr(torch, name)
        for name in ["tanh", "sin", "maximum", "sum", "amax", "mean", "softmax", "transpose", "where", "clone"]
    },
    **{name: getattr(torch, name) for name in ["concat", "reshape", "index_select"]},
    view=torch_view,
    assemble=torch_assemble,
    loop=range,
    when=torch_when,
    zeros=lambda shape: torch.zeros(shape, dtype=torch.float64),
    arange=torch.arange,
    matmul=lambda a, b, dtype, b_trans: a @ b.T,
)


def row_wise(api, rng, a, b):
    """A function of each row alone."""
    return rng.choice(
        [
            lambda: a + b,
            lambda: api.tanh(a) * b,
            lambda: api.sin(api.tanh(a * 0.5)) - 1,
            lambda: api.maximum(a, b * 0.5),
            lambda: a - api.amax(b, 1, True),
            lambda: a * api.mean(api.tanh(b), 1, True),
            lambda: api.softmax(a, 1) + b,
        ]
    )()


def whole(api, rng, a, b):
    rows, columns = a.shape
    return rng.choice(
        [
            lambda: row_wise(api, rng, a, b),
            lambda: row_wise(api, rng, a, b),
            lambda: a - api.mean(b, 0, True),
            lambda: a + api.mean(api.mean(b, 1), 0),
            lambda: api.softmax(a, 0),
            lambda: api.reshape(api.softmax(api.reshape(a, [rows * columns]), 0), [rows, columns]) + b,
            lambda: api.reshape(api.clone(api.transpose(a, 0, 1)), [rows, columns]) * 0.5,
            lambda: api.transpose(api.tanh(api.transpose(a, 0, 1)), 0, 1) + b,
            lambda: api.concat([a[rows // 2 :], b[: rows // 2]], 0),
            lambda: api.index_select(a, 0, (api.arange(rows) * 7 + 3) % rows),
            lambda: api.where(api.arange(columns)[None, :] < api.arange(rows)[:, None], a, b),
            lambda: (
                api.matmul(
                    api.tanh(api.matmul(a, b, torch.float32, b_trans=True) * 0.05),
                    api.transpose(b, 0, 1),
                    torch.float32,
                    b_trans=True,
                )
                * 0.1
            ),
            lambda: a + b[rng.randrange(rows)] * a[rng.randrange(rows), rng.randrange(columns)],
        ]
    )()


def blocks(api, rng, a, b, target):
    (rows, columns), step, seed = a.shape, rng.choice([1, 4, 16, 24]), rng.random()
    total, kind = api.zeros([1, columns]), rng.choice(["map", "map", "carry", "recur", "some"])
    for row in api.loop(0, rows, step):
        inner = random.Random(seed)
        pool = [api.view(item, [step, columns], [row, 0], [rows - row, columns]) for item in (a, b)]
        for _ in range(inner.randrange(1, 4)):
            pool.append(row_wise(api, inner, inner.choice(pool), inner.choice(pool)))
        if kind == "carry":
            total += api.sum(api.tanh(pool[-1]), 0, True) * 0.1
        with api.when(row % 3 != 1 if kind == "some" else True) as holds:
            if holds is False:
                raise Skip
            api.assemble(pool[-1] + (api.tanh(target[:1]) if kind == "recur" else total), [row, 0], target)
    return target + total


def program(api, seed, x, y, state):
    rng, pool = random.Random(seed), [x, y, state]
    for _ in range(rng.randrange(2, 6)):
        a, b, target, action = rng.choice(pool), rng.choice(pool), rng.choice(pool[2:]), rng.random()
        if action < 0.55:
            pool.append(whole(api, rng, a, b))
        elif action < 0.7:
            api.assemble(whole(api, rng, a, b), [0, 0], target)
        elif action < 0.8:
            api.assemble(a[:-1, 1:], [1, 0], target)
        else:
            pool.append(blocks(api, rng, a, b, target))
    return pool[-1] + rng.choice(pool), rng.choice(pool)


@pytest.fixture
def tiny_tiles(monkeypatch):
    """So that small tensors are cut as large ones are."""
    limits = {"TILE": 64, "LARGEST_TILE": 256, "SHORTEST_ROW": 16, "FEWEST_ROWS": 4, "LARGE": 128}
    for module in (plan, keep, tile):
        for name in limits.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, limits[name])


@pytest.mark.parametrize("seed", range(12))
def test_every_stage_agrees_with_torch(tiny_tiles, verified, seed):
    rng, generator = random.Random(-seed), torch.Generator().manual_seed(seed)
    rows, columns = rng.choice([(5, 7), (32, 32), (37, 50), (3, 300), (70, 3)])
    x, y, state = (torch.randn(rows, columns, generator=generator) for _ in range(3))
    y = y.T.contiguous().T if seed % 2 else y
    changed = state.double()
    results = program(TORCH, seed, x.double(), y.double(), changed)
    kernel = pypto.jit(lambda x, y, state: program(pypto, seed, x, y, state))
    verified(kernel, x, y, state, expected=[x, y, changed.float(), *(result.float() for result in results)])

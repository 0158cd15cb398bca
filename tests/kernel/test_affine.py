import itertools
import operator
import random

import torch

from foothill.kernel import ir, tracing
from foothill.kernel import language as tl
from foothill.kernel.affine import Prover


def wrapped(number):
    return (number + 2**63) % 2**64 - 2**63


OPERATIONS = [(op, op) for op in (operator.add, operator.add, operator.sub, operator.sub, operator.mul)]
OPERATIONS += [(tl.minimum, min), (tl.maximum, max)]
OPERATIONS += [(op, lambda a, b, op=op: op(a, b) if b else 0) for op in (operator.floordiv, operator.mod)]


def test_bounds_hold_for_random_expressions_even_where_they_wrap():
    points = list(itertools.product(range(5), range(5), (-(2**63), -3, 0, 7, 2**63 - 1)))
    points = [(i, j, data) for i, j, data in points if j <= i]
    for seed in range(150):
        rng, prover = random.Random(seed), Prover()
        with tracing.record():
            i = tl.Tile(ir.Index(torch.int64, (), 5))
            j, data = tl.Tile(ir.Index(torch.int64, (), (i + 1).value)), tl.Tile(ir.Argument(torch.int64, (), "data"))
            pool = [(tile, [point[axis] for point in points]) for axis, tile in enumerate((i, j, data))]
            pool += [(tl.as_tile(number), [number] * len(points)) for number in (rng.randint(-4, 9), 3, 2**62)]
            for _ in range(12):
                (traced, exact), (a, a_values), (b, b_values) = rng.choice(OPERATIONS), *rng.choices(pool, k=2)
                pool.append((traced(a, b), [wrapped(exact(*pair)) for pair in zip(a_values, b_values, strict=True)]))
                for tile, values in (pool[-1], rng.choice(pool)):
                    form = prover.linear(tile.value) - prover.linear(a.value)
                    differences = list(map(operator.sub, values, a_values))
                    assert prover.least(form) <= min(differences) and max(differences) <= prover.greatest(form), seed


def test_related_terms_cancel():
    prover = Prover()
    with tracing.record():
        start = tl.Tile(ir.Index(torch.int64, (), 13)) * 8
        inner = tl.Tile(ir.Index(torch.int64, (), tl.ceil_div(100 - start, 3).value)) * 3
        assert prover.greatest(prover.linear((start + tl.minimum(100 - start, 8)).value)) == 100
        assert prover.greatest(prover.linear((start + inner).value)) == 99

import random

import pytest
import torch

from foothill.ops.copy import copy
from foothill.runtime.replay import Replay
from foothill.runtime.tape import TapeBuilder


def random_view(rng, shape, dtype):
    """A view of `shape` with its axes in any order, gaps between them, and the buffer around it."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 1, 2, 3]) for _ in shape]
    base = (torch.rand([shape[axis] * steps[axis] + 1 for axis in order]) * 100).to(dtype)
    view = base.permute([order.index(axis) for axis in range(len(shape))])
    return view[tuple(slice(1, None, step) for step in steps)], base


@pytest.mark.parametrize("seed", range(30))
def test_any_layout_is_copied_exactly_and_nothing_else_is_written(seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 3, 16, 37]) for _ in range(rng.randint(1, 3))]
    dtype = rng.choice([torch.float32, torch.float16, torch.int8, torch.int64, torch.complex128])
    source, _ = random_view(rng, [rng.choice([size] * 5 + [1]) for size in shape], dtype)
    target, base = random_view(rng, shape, dtype if dtype.is_complex else rng.choice([dtype, torch.bfloat16]))
    want = base.clone()
    want.as_strided(target.shape, target.stride(), target.storage_offset()).copy_(source)
    tape = TapeBuilder()
    copy(tape, *(tape.input(tensor.dtype, tensor.shape, tensor.stride()) for tensor in (source, target)))
    Replay(tape.finish([]), torch.device("cpu"))(source, target)
    assert torch.equal(base, want)


@pytest.mark.parametrize(
    "shape, order, dtype",
    [
        ((777, 1031), (1, 0), torch.int16),
        ((3, 2051, 47), (0, 2, 1), torch.float32),
        ((530, 3, 17, 21), (3, 1, 2, 0), torch.int16),
        ((3100, 3500), (1, 0), torch.int16),  # large enough to be written past the cache
    ],
)
def test_large_transposes_are_exact(shape, order, dtype):
    source = torch.randint(30000, shape, dtype=dtype).permute(order)
    tape = TapeBuilder()
    target = tape.empty(dtype, source.shape)
    copy(tape, tape.input(dtype, source.shape, source.stride()), target)
    assert torch.equal(Replay(tape.finish([target]), "cpu")(source)[0], source)

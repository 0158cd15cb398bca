import random

import pytest
import torch

from foothill.kernel import language as tl


@tl.kernel
def softmax(x, out, scale):
    for rows in tl.parallel(tl.Blocks(x.shape[0], 3)):
        scores = x[rows].load() * scale
        weights = tl.exp(scores - scores.max(1, keepdim=True))
        out[rows].store(weights / weights.sum(1, keepdim=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rows_of_any_length_and_stride_touch_nothing_else(run, dtype):
    for rows, columns in [(1, 1), (7, 5), (4, 16), (5, 63), (3, 64), (40, 1001), (0, 4), (4, 0)]:
        base = torch.randn(2 * columns + 1, 3 * columns + rows + 1).to(dtype)
        for x in (
            torch.randn(rows, columns).to(dtype),
            torch.randn(columns, rows).to(dtype).t(),
            torch.randn(rows, 2 * columns).to(dtype)[:, ::2],
            torch.randn(rows, 3 * columns).to(dtype)[:, ::3],
            base[0, :columns].expand(rows, columns),
        ):
            padded = torch.full((rows + 2, columns + 2), 7.0, dtype=dtype)
            want = padded.clone()
            want[1:-1, 1:-1] = (x.double() * 0.5).softmax(1)
            run(softmax, x, padded[1:-1, 1:-1], 0.5)
            torch.testing.assert_close(padded, want)


@tl.kernel
def fold(x, *outs, axes):
    tile = x.load()
    for out, method in zip(outs, (tile.sum, tile.prod, tile.max, tile.min), strict=True):
        out.store(method(axes))


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1), (0, 2), (0, 1, 2)])
def test_reductions_over_any_axes(run, axes):
    x = 1 + torch.randn(3, 5, 83) / 50
    for poisoned in (False, True):
        x[1, 2, 70] = torch.nan if poisoned else 1.0
        wants = [x.double().sum(axes), x.double().log().sum(axes).exp(), x.amax(axes), x.amin(axes)]
        outs = [torch.empty(wants[0].shape) for _ in wants]
        run(fold, x, *outs, axes=axes)
        for out, want in zip(outs, wants, strict=True):
            torch.testing.assert_close(out, want.float(), rtol=1e-5, atol=1e-5, equal_nan=True)


@tl.kernel
def take(x, index, out):
    positions = index.load()
    out.store(x.gather(positions, mask=(positions >= 0) & (positions < x.shape[0])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.bool])
def test_gathers_near_far_and_masked(run, dtype):
    x = torch.randint(0, 99, (70,)).to(dtype)
    index = torch.cat([torch.arange(70) ^ 1, torch.arange(-9, 160) // 2, torch.randint(-(10**9), 10**9, (40,))])
    index = torch.cat([index, torch.randint(0, 70, (45,))])
    for positions in (index, index.int()):
        out = torch.empty(len(index), dtype=dtype)
        run(take, x, positions, out)
        assert torch.equal(out, x[index.clamp(0, 69)] * ((index >= 0) & (index < 70)))


def test_shifted_reversed_and_scattered_positions(run):
    @tl.kernel
    def move(x, shifted, reversed_, spread):
        at = tl.arange(x.shape[0])
        shifted.store(x.gather(at - 3, mask=at >= 3))
        reversed_.store(x.gather(x.shape[0] - 1 - at))
        spread.scatter(at * 2, value=x.load(), mask=at % 3 != 0)

    x = torch.randn(37)
    shifted, reversed_, spread = torch.empty(37), torch.empty(37), torch.zeros(74)
    run(move, x, shifted, reversed_, spread)
    assert torch.equal(shifted, torch.nn.functional.pad(x, (3, -3)))
    assert torch.equal(reversed_, x.flip(0))
    assert torch.equal(spread[::2], x * (torch.arange(37) % 3 != 0)) and not spread[1::2].any()


def test_loops_carry_values_and_conditions_skip(run):
    @tl.kernel
    def fibonacci(seed, out, steps):
        a, b = tl.variable(seed.load()), tl.variable(seed.load())
        for step in tl.loop(steps):
            with tl.when(step != 2):
                old_a, old_b = a.load(), b.load()
                a.store(old_b)
                b.store(old_a + old_b)
        out.store(b.load())

    out = torch.empty(21, dtype=torch.int64)
    run(fibonacci, torch.arange(21), out, 9)
    assert torch.equal(out, torch.arange(21) * 55)


def _random_program(x, seed):
    """Loads and stores on one square that overlap in every way. Runs on a tensor and on a Ref alike."""
    rng = random.Random(seed)
    traced = isinstance(x, tl.Ref)
    tiles = []

    def window():
        top, left = rng.choice([0, 0, 1]), rng.choice([0, 0, 2])
        part = x[top : top + 19, left : left + 19]
        return part.permute(1, 0) if rng.random() < 0.15 else part

    def step():
        kind = rng.choice(["load", "load", "add", "sum", "turn", "store", "store"]) if tiles else "load"
        if kind == "load":
            tiles.append(window().load() if traced else window().clone())
        elif kind == "add":
            tiles.append(rng.choice(tiles) * 3 + rng.choice(tiles))
        elif kind == "sum":
            tiles.append(rng.choice(tiles) - rng.choice(tiles).sum(rng.choice([0, 1, (0, 1)]), keepdim=True))
        elif kind == "turn":
            tiles.append(rng.choice(tiles).permute(1, 0))
        else:
            target = window()
            (target.store if traced else target.copy_)(rng.choice(tiles))

    for _ in range(6):
        step()
    state, before = rng.getstate(), list(tiles)
    for _ in tl.loop(2) if traced else range(2):
        rng.setstate(state)
        tiles[:] = before
        for _ in range(7):
            step()


@pytest.mark.parametrize("seed", range(25))
def test_a_tile_keeps_its_value_whatever_is_stored_later(run, seed):
    x = torch.randint(-99, 99, (21, 21), generator=torch.Generator().manual_seed(seed))
    want = x.clone()
    _random_program(want, seed)
    run(tl.kernel(lambda ref: _random_program(ref, seed)), x)
    assert torch.equal(x, want)


def _branches(x):
    if x[0].load() > 0:
        x.store(0)


def _leaks(x):
    for i in tl.loop(3):
        last = x[i].load()
    x.store(last)


def _breaks(x):
    for _ in tl.loop(3):
        break


def _mismatches(x):
    x[:3].store(x[:4].load())


@pytest.mark.parametrize(
    ("function", "message"),
    [(_branches, "cannot branch"), (_leaks, "outside the loop"), (_breaks, "break"), (_mismatches, "size 4 to 3")],
)
def test_mistakes_name_the_authors_line(run, function, message):
    with pytest.raises(tl.KernelError, match=rf"test_tiles.py:\d+: .*{message}"):
        run(tl.kernel(function), torch.zeros(8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_result_too_large_for_the_cache_is_streamed_at_any_alignment(run, dtype, monkeypatch, capsys):
    monkeypatch.setattr("foothill.kernel.llvm.schedule.CACHED_BYTES", 1000)
    monkeypatch.setenv("FOOTHILL_DEBUG", "llvm")
    x, padded = torch.randn(9, 1003).to(dtype), torch.zeros(9, 1005, dtype=dtype)
    run(tl.kernel(lambda x, out: out.store(x.load() * 2)), x, padded[:, 1:-1])
    assert torch.equal(padded, torch.nn.functional.pad(x * 2, (1, 1)))
    assert "nontemporal" in capsys.readouterr().err

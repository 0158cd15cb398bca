import math

import pytest
import torch

from foothill.kernel import language as tl
from foothill.kernel.pointwise import DTYPES, OPERATIONS, Typing

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, math.inf, -math.inf, math.nan, 1e-40, -1e-40, 3e38, -3e38, 88.7, -103]


@tl.kernel
def each(*refs, ops):
    *inputs, out = refs
    for span in tl.parallel(tl.Blocks(out.shape[1], 1000)):
        for row, op in enumerate(ops):
            out[row, span].store(tl.apply(op, *(ref[span].load() for ref in inputs)))


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    if want.is_floating_point():
        assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan())


@pytest.mark.parametrize("op", ["exp", "exp2", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"])
def test_elementary_functions_are_within_four_units_in_the_last_place(run, op):
    generator = torch.Generator().manual_seed(0)
    any_bits = torch.randint(-(2**31), 2**31, (50_000,), generator=generator).int().view(torch.float32)
    spreads = [torch.randn(50_000, generator=generator) * scale for scale in (1, 5, 40, 3e4)]
    x = torch.cat([torch.tensor(SPECIAL), any_bits, *spreads, torch.arange(1, 9999) * (math.pi / 2)])
    got = torch.empty(1, len(x))
    run(each, x, got, ops=(op,))
    want = getattr(torch, op)(x.double())
    finite = want.float().isfinite() & (want != 0) & x.isfinite()
    assert_same(got[0][~finite], want.float()[~finite])
    unit = torch.exp2(want.abs().log2().floor().clamp(min=-126) - 23)
    assert ((got[0] - want).abs() / unit)[finite].max() <= 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_float_arithmetic_follows_torch_on_special_values(run, dtype):
    a, b = torch.cartesian_prod(*[torch.tensor(SPECIAL).to(dtype)] * 2).t().contiguous()
    for inputs, ops in [
        ((a, b), ("add", "sub", "mul", "div", "eq", "ne", "lt", "le")),
        ((a,), ("neg", "abs", "sqrt", "floor", "ceil", "trunc", "round")),
    ]:
        got = torch.empty(len(ops), len(a), dtype=dtype)
        run(each, *inputs, got, ops=ops)
        for row, op in zip(got, ops, strict=True):
            assert_same(row, OPERATIONS[op].reference(*(x.double() for x in inputs)).to(dtype))
    got = torch.empty(2, len(a), dtype=dtype)
    run(each, a, b, got, ops=("maximum", "minimum"))
    torch.testing.assert_close(got, torch.stack([a.maximum(b), a.minimum(b)]), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integer_arithmetic_wraps_and_never_traps(run, dtype):
    limits = torch.iinfo(dtype)
    values = torch.tensor([0, 1, -1, 2, 7, -7, 8, 64, 100, limits.max, limits.min + 1]).to(dtype)
    a, b = torch.cartesian_prod(values, values).t().contiguous()
    kinds = (Typing.NUMBER, Typing.INTEGER, Typing.COMPARE)
    ops = tuple(op for op, entry in OPERATIONS.items() if entry.typing in kinds and op not in ("neg", "abs", "not"))
    got = torch.empty(len(ops), len(a), dtype=dtype)
    run(each, a, b, got, ops=ops)
    for row, op in zip(got, ops, strict=True):
        assert torch.equal(row, OPERATIONS[op].reference(a, b).to(dtype)), op
    run(each, torch.full_like(a, limits.min), torch.full_like(a, -1), got, ops=ops)
    assert (got[ops.index("mod")] == 0).all()


@tl.kernel
def convert(x, *outs):
    for out in outs:
        out.store(x.load())


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts_equal_torch(run, dtype):
    x = (torch.rand(1003, generator=torch.Generator().manual_seed(0)) * 120).to(dtype)
    x[0] = 0
    outs = [torch.empty(1003, dtype=target) for target in DTYPES]
    run(convert, x, *outs)
    for out in outs:
        assert_same(out, x.to(out.dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_to_nearest_even_with_subnormals(run, dtype):
    ties = (torch.arange(2**20, dtype=torch.int32) << 12).view(torch.float32)
    x = torch.cat([ties, ties.nextafter(torch.tensor(0.0)), torch.tensor(SPECIAL)])
    out = torch.empty(len(x), dtype=dtype)
    run(convert, x, out)
    assert_same(out, x.to(dtype))

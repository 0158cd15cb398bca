"""Each fusible operator against float64, with no call left to torch."""

import math

import pytest
import torch
import torch.nn.functional as F

aten = torch.ops.aten
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 0.5, 2.5, -3.0, 30.0, -30.0, 1e-20]

POINTWISE = {
    "arithmetic": lambda x, y: (torch.add(x, y, alpha=2) - 0.5, torch.rsub(x, y, alpha=3), x / y, 2 / x, -x.abs()),
    "extremes": lambda x, y: (x.maximum(y), x.minimum(y), x.clamp(-1, 2), x.clamp(min=y), x.clamp_max(0.5)),
    "rectifiers": lambda x, y: (x.relu(), F.leaky_relu(x, 0.1), F.hardtanh(x), F.threshold(x, 0.5, 7), F.elu(x)),
    "gates": lambda x, y: (x.sigmoid(), F.silu(x), F.softplus(x), F.hardsigmoid(x), F.hardswish(x), F.mish(x)),
    "gelu": lambda x, y: (F.gelu(x), F.gelu(x, approximate="tanh")),
    "logarithms": lambda x, y: (x.exp(), x.expm1(), x.log(), x.log2(), x.log10(), x.log1p()),
    "others": lambda x, y: (x.tanh(), x.erf(), x.sin(), x.cos(), x.sqrt(), x.rsqrt()),
    "powers": lambda x, y: (x**2, x**3, x**4, x**0.5, x**-1),
    "steps": lambda x, y: (x.floor() + x.ceil(), x.trunc() * x.round(), x.sign(), x.copysign(y)),
    "ternary": lambda x, y: (x.addcmul(y, y, value=2), x.addcdiv(y, x, value=3), x.tanh().lerp(y.tanh(), 0.75)),
    "masks": lambda x, y: ((x < y) | (x >= 1), (x == y) ^ ~(x != 0.5), x.isnan() & (y > 0), x.isinf().logical_or(y)),
    "choices": lambda x, y: (x.where(x <= y, y), x.masked_fill(y > 0, -math.inf), x.nan_to_num(1.0, 2.0, 3.0)),
}
REDUCTIONS = {
    "sums": lambda x, w: (x.sum(), x.sum((0, 2)), x.mean(1, keepdim=True), x.tanh().prod(0)),
    "extremes": lambda x, w: (x.amax((1, 2)), x.min(), (x > 2).any(1), (x > -2).all(-1), (x > 0).sum(-1)),
    "moments": lambda x, w: (*torch.var_mean(x + 100, -1), x.std((0, 1), correction=0), x.norm(dim=2), x.norm(1)),
    "softmax": lambda x, w: (x.softmax(-1), x.softmax(1), x.log_softmax(2), x.logsumexp(0)),
    "norms": lambda x, w: (
        F.layer_norm(x, [37], w, w),
        F.rms_norm(x, [37], w, 1e-6),
        F.group_norm(x, 2, w[:6], w[6:12]),
    ),
    "batch norm": lambda x, w: F.batch_norm(x, w[:6], w[6:12].abs(), w[12:18], w[18:24]),
    "pooling": lambda x, w: (
        F.adaptive_avg_pool2d(x[None, ..., 1:], (3, 4)),
        F.avg_pool2d(x.mT, (3, 2), (2, 1), divisor_override=-4),
        F.avg_pool2d(x, 1),
    ),
}
MOVEMENT = {
    "joins": lambda x, w: (torch.cat([x, x[:, :2] + 1, w[:0]], 1), torch.stack([x, -x], -1), x.roll((1, -5), (0, 2))),
    "padding": lambda x, w: (
        F.pad(x, (2, -3, 0, 1), value=4),
        F.pad(x, (1, 2)) * 2,
        x.slice_scatter(x[:, :2], 1, -3, -1),
    ),
    "repeats": lambda x, w: (w.repeat(2, 3), x.flip(0, 2), F.interpolate(x[None] + 1, scale_factor=2)),
    "triangles": lambda x, w: (x.tril(3), x.triu(-1)),
    "fills": lambda x, w: (torch.full_like(x, 2.5), x.new_zeros(3), torch.arange(1, 75, 2, device=x.device) * w),
}


def assert_matches_float64(results, function, inputs, tolerance):
    expected = function(*(tensor.double() for tensor in inputs))
    eager = function(*inputs)
    wrap = (lambda value: [value]) if isinstance(eager, torch.Tensor) else list
    for got, want, own in zip(results, wrap(expected), wrap(eager), strict=True):
        assert got.dtype == own.dtype
        torch.testing.assert_close(got, want.to(got.dtype), rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_operators_on_special_values(name, fuse):
    torch.manual_seed(0)
    x, y = torch.cat([torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2), torch.randn(100, 2) * 2]).T.contiguous()
    results, steps = fuse(POINTWISE[name], x, y)
    assert set(steps) == {"fused"}
    assert_matches_float64(results, POINTWISE[name], (x, y), 2e-6)


@pytest.mark.parametrize("name", [*REDUCTIONS, *MOVEMENT])
def test_reductions_and_movement(name, fuse):
    function = (REDUCTIONS | MOVEMENT)[name]
    torch.manual_seed(0)
    inputs = torch.randn(5, 6, 37), torch.randn(37)
    results, steps = fuse(function, *inputs)
    assert not any(step.startswith("aten") for step in steps)
    assert_matches_float64(results, function, inputs, 1e-5)


def test_gelu_is_within_two_roundings_everywhere(fuse):
    x = torch.cat([torch.linspace(-16, 16, 100_001), torch.logspace(-30, 38, 999), -torch.logspace(-30, 38, 999)])
    (result,), _ = fuse(F.gelu, x)
    assert ((result - F.gelu(x.double())).abs() <= 2**-22 * x.abs().clamp_max(x.relu() + 1)).all()


def test_integers_wrap_and_floor_as_in_torch(fuse):
    def function(x, small):
        return x // 7 + x % 5, (x * x) ^ ~x, small * 3 + 100, (x / 2).long(), x > 2.5, x.sum()

    inputs = torch.arange(-20, 21), torch.arange(41, dtype=torch.int8) * 3
    results, steps = fuse(function, *inputs)
    assert set(steps) == {"fused"}
    torch.testing.assert_close(list(results), list(function(*inputs)), rtol=0, atol=0)


def test_an_integer_division_by_zero_still_raises(fuse):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fuse(lambda x: (x + 1) // x, torch.arange(3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_once_unless_cast(dtype, fuse):
    x, y = torch.randn(2, 1000).to(dtype)
    (once, cast), _ = fuse(lambda x, y: (x * 1.5 + y, (x.float() * 1.7).to(dtype).float()), x, y)
    assert torch.equal(once, (x.float() * 1.5 + y.float()).to(dtype))
    assert torch.equal(cast, (x.float() * 1.7).to(dtype).float())


def test_a_maximum_equals_one_of_its_unrounded_elements(fuse):
    def function(x):
        scaled = x * 1.7
        return (scaled == (top := scaled.amax(-1, keepdim=True))).any(-1), top

    (found, _), _ = fuse(function, torch.randn(50, 30).bfloat16())
    assert found.all()


@pytest.mark.parametrize(("shape", "axis"), [((1_000_003,), 0), ((100_003, 20), 0), ((3, 70_001), 1)])
def test_long_sums_stay_accurate(shape, axis, fuse):
    x = torch.rand(shape) + 1
    (total,), _ = fuse(lambda x: x.sum(axis), x)
    torch.testing.assert_close(total.double(), x.double().sum(axis), rtol=1e-6, atol=0)


@pytest.mark.parametrize("width", [2, 3, 4])
def test_reductions_of_short_rows_and_narrow_columns(width, fuse):
    x = torch.randn(3, 1203, width)
    x[0, 5, 1], x[1, 1202, 0], x[2, 7] = math.nan, math.inf, -0.0

    def function(x):
        return x.sum(-1), x.amax(-1), x.sum(1), x.amin(1)

    results, steps = fuse(function, x)
    assert set(steps) == {"fused"}
    assert_matches_float64(results, function, [x], 1e-4)
    assert not results[0][2, 7].signbit()


def test_fully_masked_rows(fuse):
    x = torch.randn(4, 40)
    x[1], x[2, 3] = -math.inf, math.nan

    def function(x):
        return x.softmax(-1), aten._safe_softmax(x, -1), x.logsumexp(-1)

    torch.testing.assert_close(list(fuse(function, x)[0]), list(function(x)), equal_nan=True)


def rotary(x, cos, sin):
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-imaginary, real], -1).flatten(-2) * sin


def rotated_halves(x, cos, sin):
    x = F.rms_norm(x, [64])
    return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: x * 1.5 + a,
        lambda x, a, b: F.layer_norm(x + a, [64]) * (1 + a) + b,
        lambda x, a, b: (x * 0.125 + a).softmax(-1),
        lambda x, a, b: F.silu(F.group_norm(x, 4)),
        rotary,
        rotated_halves,
    ],
)
def test_a_chain_is_one_kernel(function, fuse):
    inputs = torch.randn(6, 40, 64), torch.randn(40, 64), torch.randn(64)
    results, steps = fuse(function, *inputs)
    assert steps == ["fused"]
    assert_matches_float64(results, function, inputs, 1e-5)


def test_a_long_chain_after_a_product_is_cut_safely(fuse):
    def function(x, weight):
        value = product = x @ weight
        for _ in range(70):
            value = value * 0.5 + 1
        return value * product

    inputs = torch.randn(20, 16), torch.randn(16, 16)
    assert_matches_float64(fuse(function, *inputs)[0], function, inputs, 1e-5)


def test_what_two_pieces_read_is_computed_before_the_first(fuse):
    def function(x):
        shared = x.exp()
        return torch.cat([torch.stack([shared, -shared], -1).flatten(), shared.softmax(0).repeat(2)]).flip(0), shared

    inputs = (torch.randn(20),)
    assert_matches_float64(fuse(function, *inputs)[0], function, inputs, 1e-5)


def test_empty_tensors_and_reinterpreted_bytes(fuse):
    def function(x, empty):
        doubled = x.T * 2
        pairs = torch.view_as_complex(x + 1)
        return empty.sum(0) + 1, empty * 2, doubled.T.view(torch.int32) & 0xFF, torch.view_as_real(pairs * pairs) - x

    inputs = torch.randn(9, 2), torch.randn(0, 3)
    torch.testing.assert_close(list(fuse(function, *inputs)[0]), list(function(*inputs)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.slice_scatter(x[:2], 0, 3, 4), "size equal to the slice"),
        (lambda x: x.slice_scatter(x[:1], 0, 0, 2), "size equal to the slice"),
        (lambda x: x.select_scatter(x[0], 0, 7), "out of range"),
        (lambda x: x.select_scatter(x[0], 0, -5), "out of range"),
        (lambda x: x.select_scatter(x[:2].flatten(), 0, 3), "size equal to the slice"),
        (lambda x: x.softmax(2), "out of range"),
        (lambda x: x.int().softmax(1), "Int"),
        (lambda x: F.gelu(x.long()), "Long"),
        (lambda x: x.int().var(), "floating point"),
        (lambda x: x.to(torch.uint8).clamp(max=300), "overflow"),
        (lambda x: x.int().clamp(-(2**40), 5), "overflow"),
    ],
)
def test_what_torch_refuses_is_not_fused(function, message, fuse):
    with pytest.raises((RuntimeError, IndexError), match=message):
        fuse(function, torch.ones(4, 6))


def test_a_row_is_scattered_from_either_end(fuse):
    def function(x):
        return [x.select_scatter(x[1] * 2, 0, index) for index in (0, -1, -4)] + [x.select_scatter(x[:, 0], -1, 5)]

    x = torch.randn(4, 6)
    results, steps = fuse(function, x)
    assert not any(step.startswith("aten") for step in steps)
    torch.testing.assert_close(list(results), function(x))


def test_a_variance_stays_accurate_beside_a_large_mean(fuse):
    torch.manual_seed(0)
    x = torch.randn(4, 1000) + 1e6
    (variance,), _ = fuse(lambda x: x.var(1), x)
    torch.testing.assert_close(variance.double(), x.double().var(1), rtol=1e-5, atol=0)


def test_a_large_constant_normalises_to_zero(fuse):
    x = torch.full((2, 6, 1001), 10000.1)
    results, _ = fuse(lambda x: (torch.layer_norm(x, (1001,)), torch.group_norm(x, 2)), x)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("scale", [1e-30, 1e-21, 4e18, 1e20, 5e37, math.inf])
def test_moments_have_the_range_that_torch_gives_them(scale, fuse):
    def function(x):
        normalised = aten._native_batch_norm_legit_functional(x.T, None, None, x[:, 0], x[:, 1], True, 0.1, 1e-5)[0]
        return x.std(1), *torch.var_mean(x, 1), normalised

    x = torch.randn(4, 40, generator=torch.Generator().manual_seed(0)) * scale
    results, steps = fuse(function, x)
    assert not any(step.startswith("aten") for step in steps)
    for result, expected in zip(results, function(x.double()), strict=True):
        torch.testing.assert_close(result, expected.float(), rtol=1e-4, atol=1e-44, equal_nan=True)


def test_a_value_near_the_limit_does_not_overflow_on_the_way(fuse):
    x = torch.full((2, 6, 11), 3e38)
    (normalised, added), _ = fuse(lambda x: (torch.group_norm(x, 2), x.sub(x, alpha=2)), x)
    assert not normalised.any()
    assert torch.equal(added, -x)


@pytest.mark.parametrize("row", [2, 3, 8])
def test_a_sum_over_short_rows_that_cannot_be_joined_stays_accurate(row, fuse):
    x = torch.full((30_000 // row, row), 1.1)
    (total,), _ = fuse(lambda x: (x + x.flip(1)).sum(), x)
    torch.testing.assert_close(total.double(), 2 * x.double().sum(), rtol=1e-5, atol=0)


def test_an_empty_tensor_is_unshuffled_to_the_right_shape(fuse):
    x = torch.ones(0, 3, 4, 6)
    (fused,), _ = fuse(lambda x: F.pixel_unshuffle(x, 2), x)
    assert fused.shape == F.pixel_unshuffle(x.npu(), 2).shape == (0, 12, 2, 3)


@pytest.mark.parametrize("length", [16_501, 32_768])
def test_a_sum_of_equal_costly_terms_stays_accurate(length, fuse):
    (total,), _ = fuse(lambda x: x.flip(0).expm1().sum(), torch.ones(length))
    assert total.item() == pytest.approx(length * math.expm1(1), rel=4e-6)

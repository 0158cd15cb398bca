"""Quantisation, and plain and grouped products of quantised operands."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu

import foothill

BF16 = torch.bfloat16
FLOAT4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


def int8(*shape, limit=128):
    return torch.randint(-limit, limit, shape, dtype=torch.int8)


def nibbles(packed):
    data = packed.cpu().contiguous().view(torch.uint8).long()
    return torch.stack([data % 16, data // 16], -1).flatten(-2)


def from_int4(packed):
    return (nibbles(packed) + 8) % 16 - 8


def to_int4(values):
    return (values[..., ::2].long() % 16 + values[..., 1::2].long() % 16 * 16).byte().contiguous().view(torch.int32)


def by_row(x, largest=127):
    scale = x.abs().amax(-1, keepdim=True) / largest
    return (x / scale).nan_to_num(), scale[..., 0]


def normed_sum(a, b, gamma):
    return F.rms_norm(a + b, gamma.shape, gamma, 1e-6)


def test_dynamic_quant(check):
    x = torch.randn(2, 3, 48, dtype=BF16)
    x[0, 1] = 0
    check(torch_npu.npu_dynamic_quant, by_row, x)
    smooth, ends = torch.rand(3, 48, dtype=BF16), torch.tensor([1, 1, 6], dtype=torch.int32)
    grouped = lambda x, smooth_scales, **_: by_row(x * smooth_scales[[0, 2, 2, 2, 2, 2]].view(x.shape))  # noqa: E731
    check(torch_npu.npu_dynamic_quant, grouped, x, smooth_scales=smooth, group_index=ends)
    y, _ = check(torch_npu.npu_dynamic_quant, lambda x, **_: (None, by_row(x, 7)[1]), x, dst_type=torch.quint4x2)
    assert (from_int4(y) - by_row(x.double(), 7)[0]).abs().max() <= 0.501


def test_asymmetric_quant_spans_the_range(check):
    def formula(x):
        scale = (x.amax(1) - x.amin(1)) / 255
        offset = 127 - x.amax(1) / scale
        return x / scale[:, None] + offset[:, None], scale, offset

    check(torch_npu.npu_dynamic_quant_asymmetric, formula, torch.randn(4, 40).half(), tolerance=1e-3)


def test_static_quantisation_and_back(check):
    x, scale, zero = torch.randn(4, 6, 16) * 60, torch.rand(6) + 0.3, int8(6, limit=9)
    check(torch_npu.npu_quantize, lambda x, s, z, _: x / s[:, None] + z[:, None], x, scale, zero, torch.qint8)
    check(torch_npu.npu_quantize, lambda x, s, *_: x * s[:, None], x, scale, None, torch.qint8, -2, False)
    write = lambda x, s, z, y: y.copy_((x / s).round().add(z).clamp(-128, 127))  # noqa: E731
    check(torch_npu._npu_quantize_per_tensor, write, x.half(), torch.tensor([0.5]).half(), zero[:1], int8(4, 6, 16))
    values = int8(3, 16, limit=8)
    check(torch_npu.npu_convert_weight_to_int4pack, to_int4, values.int())
    back = lambda _, scale, offset: (values + offset) * scale  # noqa: E731
    check(torch_npu.npu_anti_quant, back, to_int4(values), torch.rand(16), offset=torch.rand(16))


def test_trans_quant_param_packs_the_bits(npu):
    packed = torch_npu.npu_trans_quant_param(
        *npu((torch.tensor([1 + 2**-10 + 2**-11, -2.0]), torch.tensor([-1.2, 300])))
    )
    assert packed.tolist() == [1 << 46 | 511 << 37 | 0x3F802000, 1 << 46 | 255 << 37 | 0xC0000000]


def test_block_quant(check):
    def formula(x):
        parts = [by_row(part) for part in x.split(128, -1)]
        return torch.cat([part[0] for part in parts], -1), torch.stack([part[1] for part in parts], -1)

    check(torch_npu.npu_dynamic_block_quant, formula, torch.randn(2, 3, 200).half())


def test_norms_that_quantise(check):
    a, b = torch.randn(2, 5, 64).half()
    gamma, smooth = torch.rand(2, 64).half()
    scale, zero = torch.rand(64) / 20 + 0.01, int8(64, limit=9).int()
    fixed = lambda a, b, g, s, z: (normed_sum(a, b, g) / s + z, None, a + b)  # noqa: E731
    check(torch_npu.npu_add_rms_norm_quant, fixed, a, b, gamma, scale, zero)

    def dynamic(a, b, g, smooth_scale2, **_):
        (y1, scale1), (y2, scale2) = by_row(normed_sum(a, b, g)), by_row(normed_sum(a, b, g) * smooth_scale2)
        return y1, y2, a + b, scale1, scale2

    check(
        torch_npu.npu_add_rms_norm_dynamic_quant, dynamic, a, b, gamma, smooth_scale2=smooth, output_mask=[True, True]
    )


def test_kronecker_quant(check):
    x, left, right = torch.randn(3, 4, 16).half(), torch.randn(4, 4).half(), torch.randn(16, 16).half()
    want, scale = by_row((left.double() @ x.double() @ right.double()).flatten(1), 7)
    y, _ = check(torch_npu.npu_kronecker_quant, lambda *_: (None, scale), x, left, right, tolerance=3e-3)
    assert (from_int4(y).flatten(1) - want).abs().max() <= 0.52


def mx_values(y, scale):
    values = FLOAT4_VALUES[nibbles(y)] if y.dtype == torch.uint8 else y.cpu().double()
    return values * (2 ** (scale.cpu().double().flatten(-2) - 127)).repeat_interleave(32, -1)[:, : values.shape[1]]


@pytest.mark.parametrize("dtype", [torch_npu.float4_e2m1fn_x2, torch.float8_e4m3fn])
def test_microscaling_and_its_product(npu, close, dtype):
    x, weight = torch.randn(5, 96).half() * 9, torch.randn(8, 96).half()
    (rows, row_scale), (columns, column_scale) = (
        torch_npu.npu_dynamic_mx_quant(npu(t), dst_type=dtype) for t in (x, weight)
    )
    grid = FLOAT4_VALUES if rows.dtype == torch.uint8 else torch.arange(256).byte().view(dtype).double().nan_to_num()
    unit = 2 ** (x.double().view(5, 3, 32).abs().amax(-1, keepdim=True).log2().floor() - grid.max().log2().floor())
    nearest = ((x.view(5, 3, 32) / unit)[..., None] - grid).abs().amin(-1) * unit
    assert row_scale.shape == (5, 2, 2)
    assert (mx_values(rows, row_scale) - x).abs().equal(nearest.flatten(1))
    got = torch_npu.npu_quant_matmul(
        rows, columns.T, column_scale.transpose(0, 1), pertoken_scale=row_scale, output_dtype=torch.float32,
        x1_dtype=dtype, x2_dtype=dtype, group_sizes=[1, 1, 32], scale_dtype=torch_npu.float8_e8m0fnu,
        pertoken_scale_dtype=torch_npu.float8_e8m0fnu,
    )  # fmt: skip
    close(got, mx_values(rows, row_scale) @ mx_values(columns, column_scale).T)


@foothill.ignore("operator-chip")  # only the 950 has the product
def test_dual_level_microscaling_and_its_product(check):
    def quantised(x):
        coarse = x.double().view(len(x), 2, 512).abs().amax(-1) / 6
        y, level0, level1 = check(torch_npu.npu_dynamic_dual_level_mx_quant, lambda _: (None, coarse), x)
        blocks = (x / coarse.repeat_interleave(512, 1)).view(len(x), -1, 32)
        unit = 2 ** (blocks.abs().amax(-1, keepdim=True).half().double().log2().floor() - 2)
        nearest = ((blocks / unit)[..., None] - FLOAT4_VALUES).abs().amin(-1) * unit
        assert ((mx_values(y, level1).view_as(blocks) - blocks).abs() <= nearest + unit / 128).all()
        return y.cpu(), level0.cpu(), level1.cpu(), mx_values(y, level1) * coarse.repeat_interleave(512, 1)

    (x1, coarse1, fine1, left), (x2, coarse2, fine2, right) = (quantised(torch.randn(n, 1024).half()) for n in (3, 5))
    check(
        torch_npu.npu_dual_level_quant_matmul, lambda *_, bias: left @ right.T + bias, x1, x2, coarse1, coarse2.T,
        fine1, fine2, bias=torch.randn(5),
    )  # fmt: skip


def test_dtype_cast(check, npu):
    check(torch_npu._npu_dtype_cast, lambda x, _: x, torch.randn(3, 8, requires_grad=True), torch.float16)
    x = torch.randn(3, 8, requires_grad=True)
    assert check(torch_npu.npu_dtype_cast, lambda x, _: x + 0, x, torch.float16, tolerance=3e-3).dtype == torch.float16
    ties = npu(torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -100]))
    packed = torch_npu.npu_dtype_cast(ties, torch_npu.float4_e2m1fn_x2)
    assert torch_npu.npu_dtype_cast(packed, torch.float32, torch_npu.float4_e2m1fn_x2).tolist() == [
        0,
        1,
        1,
        2,
        2,
        4,
        4,
        -6,
    ]


@pytest.mark.parametrize("bias_dtype", [torch.int32, torch.float32])
@pytest.mark.parametrize("weight_shape", [(48, 24), (2, 48, 24)])
def test_quant_matmul(check, bias_dtype, weight_shape):
    def formula(x, w, scale, pertoken_scale, bias, **_):
        inside, outside = (bias, 0) if bias_dtype == torch.int32 else (0, bias)
        return (x.double() @ w.double() + inside) * scale * pertoken_scale[:, None] + outside

    weight, bias = int8(*weight_shape).mT.contiguous().mT, (torch.randn(24) * 9000).to(bias_dtype)
    options = {"pertoken_scale": torch.rand(5), "bias": bias, "output_dtype": BF16}
    check(torch_npu.npu_quant_matmul, formula, int8(2, 5, 48), weight, torch.rand(24), **options)


def test_quant_matmul_integer_outputs(npu, close):
    x, w, scale, offset = int8(5, 48), int8(48, 24), torch.randint(1, 9, (24,)) / 2**12, int8(24, limit=9).float()
    exact = x.double() @ w.double()
    close(torch_npu.npu_quant_matmul(*npu((x, w, scale)), output_dtype=torch.int32), exact.long())
    close(torch_npu.npu_quant_matmul(*npu((x, w, scale)), offset=npu(offset)), exact * scale + offset)
    packed = torch_npu.npu_trans_quant_param(*npu((scale, offset)))
    close(torch_npu.npu_quant_matmul(*npu((x, w)), packed), exact * scale + offset)


def test_int4_products(npu, close):
    x, w, scale, rows = int8(5, 64, limit=8), int8(64, 16, limit=8), torch.rand(2, 16), torch.rand(5)
    options = {"pertoken_scale": npu(rows), "output_dtype": torch.float16}
    for packed in (npu(to_int4(w)), npu(to_int4(w.T)).T):
        got = torch_npu.npu_quant_matmul(npu(to_int4(x)), packed, npu(scale[0]), **options)
        close(got, x.double() @ w.double() * scale[0] * rows[:, None])
    x, weight = int8(5, 64), w.double() * scale.repeat_interleave(32, 0)
    got = torch_npu.npu_quant_matmul(*npu((x, to_int4(w), scale)), offset=npu(8 * weight.sum(0).float()), **options)
    close(got, x.double() @ weight * rows[:, None])


@pytest.mark.parametrize("groups", [1, 3])
def test_weight_quant_batchmatmul(check, groups):
    w = int8(80, 16, limit=8)

    def formula(x, _, scale, offset, bias, **__):
        scale, offset = (factor.repeat_interleave(80 if groups == 1 else 32, 0)[:80] for factor in (scale, offset))
        return x @ ((w + offset) * scale) + bias

    tensors = torch.randn(3, 80).half(), w if groups == 1 else to_int4(w), *torch.rand(2, groups, 16).half()
    check(
        torch_npu.npu_weight_quant_batchmatmul, formula, *tensors, bias=torch.randn(16).half(), antiquant_group_size=32
    )


def test_transposed_batched_products(check, npu, close):
    x, w = torch.randn(3, 4, 16), torch.randn(4, 16, 16)
    product = lambda x, w, **_: torch.einsum("mbk,bkn->mbn", x, w)  # noqa: E731
    check(torch_npu.npu_transpose_batchmatmul, product, x, w, perm_x1=[1, 0, 2])
    split = lambda x, w, **_: product(x, w).reshape(3, 2, 32).transpose(0, 1)  # noqa: E731
    check(torch_npu.npu_transpose_batchmatmul, split, x, w, perm_x1=[1, 0, 2], batch_split_factor=2)
    x, w, rows, columns = x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn), torch.rand(3), torch.rand(16)
    got = torch_npu.npu_transpose_quant_batchmatmul(
        npu(x), npu(w), torch.float16, x1_scale=npu(rows), x2_scale=npu(columns)
    )
    close(got, product(x.double(), w.double()) * rows[:, None, None] * columns)
    tensors = torch.randn(6, 4).half(), torch.randn(6, 5).half(), torch.randn(4, 5)
    check(torch_npu._npu_matmul_add_fp32, lambda x, w, total: total.add_(x.T @ w), *tensors)


OWNERS = torch.tensor([0, 0, 2, 2, 2, 2, 0])  # the last row is in no group
GROUP_LISTS = {0: [2, 2, 6], 1: [2, 0, 4], 2: [[0, 2], [2, 4], [1, 0]]}


def grouped(x, weight):
    return torch.einsum("mk,mkn->mn", x.double(), weight.double()[OWNERS])


def in_groups(y):
    return torch.cat([y[:6], y[6:] * 0])


@pytest.mark.parametrize("kind", GROUP_LISTS)
def test_grouped_matmul(check, kind):
    formula = lambda x, w, bias, **_: in_groups(F.silu(grouped(x[0], w[0]) + bias[0][OWNERS]))  # noqa: E731
    options = {"group_list": torch.tensor(GROUP_LISTS[kind]), "group_list_type": kind, "split_item": 2, "group_type": 0}
    tensors = [torch.randn(7, 16)], [torch.randn(3, 16, 8)]
    check(torch_npu.npu_grouped_matmul, formula, *tensors, bias=[torch.randn(3, 8)], act_type=5, **options)


def test_grouped_matmul_of_lists_and_along_depth(check):
    xs, weights = [torch.randn(2, 3, 8), torch.randn(4, 5)], [torch.randn(8, 2), torch.randn(5, 6)]
    check(torch_npu.npu_grouped_matmul, lambda xs, ws, **_: list(map(torch.matmul, xs, ws)), xs, weights, group_type=-1)
    x, w = torch.randn(6, 6), torch.randn(6, 4)
    depth = lambda x, w, **_: torch.stack([x[0][:, :2] @ w[0][:2], x[0][:, 2:] @ w[0][2:]])  # noqa: E731
    check(torch_npu.npu_grouped_matmul, depth, [x], [w], group_list=torch.tensor([2, 6]), split_item=3, group_type=2)
    rows = lambda x, w, **_: [x[0][:2] @ w[0], x[0][2:] @ w[1]]  # noqa: E731
    check(torch_npu.npu_grouped_matmul.List, rows, [x], [w, w + 1], group_list=[2, 6], split_item=1)


def test_quantised_grouped_products(check):
    x, w, scale, rows, ends = (
        int8(7, 32),
        int8(3, 32, 64),
        torch.rand(3, 64) / 99,
        torch.rand(7) / 99,
        torch.tensor([2, 2, 6]),
    )
    exact = in_groups(grouped(x, w) * scale[OWNERS] * rows[:, None])
    options = {"group_list": ends, "split_item": 2, "group_type": 0}
    factors = {"scale": [scale], "per_token_scale": [rows], "output_dtype": BF16}
    check(torch_npu.npu_grouped_matmul, lambda *_, **__: exact, [x], [w], **factors, **options)
    swiglu = lambda *_: by_row(F.silu(exact[:, :32]) * exact[:, 32:])  # noqa: E731
    check(torch_npu.npu_grouped_matmul_swiglu_quant_v2, swiglu, x, [w], [scale], rows, ends)
    tiles = w.view(3, 2, 16, 2, 32).permute(0, 3, 1, 2, 4).contiguous()
    check(torch_npu.npu_grouped_matmul_swiglu_quant, swiglu, x, tiles, ends, scale, rows)

    viewed = torch_npu.npu_format_cast(w.to("npu"), 29).view(tiles.shape)
    y, *_ = torch_npu.npu_grouped_matmul_swiglu_quant(x.to("npu"), viewed, *(t.to("npu") for t in (ends, scale, rows)))
    assert (y.cpu() - swiglu()[0]).abs().max() <= 0.501

    half = torch.randn(7, 32).half()
    weight_only = lambda *_, **__: in_groups(grouped(half, w) * scale.half()[OWNERS])  # noqa: E731
    check(torch_npu.npu_grouped_matmul, weight_only, [half], [w], antiquant_scale=[scale.half()], **options)
    steps, step = by_row(half.double())
    dequantised = lambda *_: in_groups(grouped(steps.round(), w) * scale[OWNERS] * step[:, None])  # noqa: E731
    check(torch_npu.npu_quant_grouped_matmul_dequant, dequantised, half, w.mT.contiguous(), scale, ends)


def test_group_sizes_place_the_scales_of_a_short_last_group(npu, close):
    x, w, scale, rows = int8(5, 48, limit=8), int8(48, 16, limit=8), torch.rand(2, 16), torch.rand(5)
    options = {"pertoken_scale": npu(rows), "output_dtype": torch.float16, "group_sizes": [0, 0, 32]}
    got = torch_npu.npu_quant_matmul(*npu((to_int4(x), to_int4(w), scale)), **options)
    close(got, x.double() @ (w.double() * scale.repeat_interleave(32, 0)[:48]) * rows[:, None])

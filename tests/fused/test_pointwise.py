"""Activations, norms, rotary embeddings and the loss."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu

BF16 = torch.bfloat16


def learned(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def rms(x, gamma, epsilon=1e-6):
    rstd = (x.square().mean(list(range(-gamma.ndim, 0)), keepdim=True) + epsilon) ** -0.5
    return x * rstd * gamma, rstd


def rotated(x, mode):
    if mode == "interleave":
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    parts = x.chunk(2 if mode == "half" else 4, -1)
    return torch.cat([part for a, b in zip(parts[::2], parts[1::2], strict=True) for part in (-b, a)], -1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
def test_rms_norm(check, dtype):
    _, rstd = check(torch_npu.npu_rms_norm, rms, learned(2, 5, 72, dtype=dtype), learned(72, dtype=dtype), 1e-3)
    assert rstd.dtype == torch.float32


def test_rms_norm_over_two_dimensions_with_a_float_weight(check):
    check(torch_npu.npu_rms_norm, rms, torch.randn(3, 40, 4).half().mT, torch.randn(4, 40))


def test_rms_norm_of_no_rows(check):
    check(torch_npu.npu_rms_norm, rms, torch.randn(0, 8), torch.randn(8))


def test_other_norms(check):
    x, y, gamma = torch.randn(3, 6, 64, dtype=BF16)
    gamma = gamma[0]
    check(torch_npu.npu_add_rms_norm, lambda a, b, g: (*rms(a + b, g), a + b), x, y, gamma)
    check(torch_npu.npu_gemma_rms_norm, lambda a, g: rms(a, 1 + g), x, gamma)

    def layer_norm(a, b, g, beta):
        total = a + b
        variance, mean = torch.var_mean(total, -1, correction=0, keepdim=True)
        return F.layer_norm(total, [64], g, beta), mean, (variance + 1e-5) ** -0.5, total

    check(torch_npu.npu_add_layer_norm, layer_norm, learned(6, 64), learned(6, 64), learned(64), learned(64))

    def group_norm(a, w, b, groups):
        variance, mean = torch.var_mean(a.view(2, groups, -1), -1, correction=0)
        return F.silu(F.group_norm(a, groups, w, b)), mean, (variance + 1e-5) ** -0.5

    check(torch_npu.npu_group_norm_silu, group_norm, torch.randn(2, 6, 5, 7), torch.randn(6), torch.randn(6), 3)


def test_activations(check):
    check(torch_npu.npu_fast_gelu, lambda x: x / (1 + (-1.702 * x).exp()), learned(7, 33))
    check(torch_npu.npu_gelu, F.gelu, learned(7, 33), approximate="tanh")
    check(torch_npu.npu_silu, F.silu, learned(7, 33))
    check(torch_npu.npu_swiglu, lambda x, dim: F.silu(x[:, :3]) * x[:, 3:], learned(2, 6, 9, dtype=BF16), 1)
    check(torch_npu.npu_gelu_mul, lambda x: F.gelu(x[:, :20]) * x[:, 20:], torch.randn(3, 40))
    softmax = lambda x, mask, scale: (x * scale).masked_fill(mask, -1e4).softmax(-1)  # noqa: E731
    check(torch_npu.npu_scaled_masked_softmax, softmax, learned(2, 2, 8, 32), torch.rand(2, 1, 8, 32) < 0.3, 0.5)


@pytest.mark.parametrize(("approximate", "left"), [(0, True), (1, False)])
def test_geglu(check, approximate, left):
    def formula(x, *_):
        gate, up = x.chunk(2, -1) if left else x.chunk(2, -1)[::-1]
        gelu = F.gelu(gate, approximate="tanh" if approximate else "none")
        return up * gelu, gelu

    check(torch_npu.npu_geglu, formula, learned(5, 48), -1, approximate, left)
    x = learned(2, 6, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x: torch_npu.npu_geglu(x, -1, approximate, left), x)


@pytest.mark.parametrize("interleaved", [True, False])
def test_clipped_swiglu(check, interleaved):
    def formula(x, group_index, **_):
        a, b = (x[:, ::2], x[:, 1::2]) if interleaved else x.chunk(2, 1)
        y = a.clamp(max=1) * torch.sigmoid(1.702 * a.clamp(max=1)) * (b.clamp(-1, 1) + 1)
        return y * (torch.arange(6) < group_index.sum())[:, None]

    rows = torch.tensor([1, 3])
    check(
        torch_npu.npu_clipped_swiglu, formula, torch.randn(6, 32), group_index=rows, limit=1.0, interleaved=interleaved
    )


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_mul(check, mode):
    x, cos, sin = learned(2, 5, 3, 32), learned(1, 5, 1, 32), learned(1, 5, 1, 32)
    check(torch_npu.npu_rotary_mul, lambda x, c, s, mode: x * c + rotated(x, mode) * s, x, cos, sin, mode)
    matrix = rotated(torch.eye(32), mode)
    check(torch_npu.npu_rotary_mul, lambda x, c, s, rotate: x * c + rotated(x, mode) * s, x, cos, sin, rotate=matrix)


@pytest.mark.parametrize("mode", ["half", "interleave", "quarter"])
def test_apply_rotary_pos_emb_writes_in_place(check, mode):
    def formula(q, k, cos, sin, *_):
        return [x.copy_(x * cos + rotated(x, mode) * sin) for x in (q, k)]

    q, k, cos, sin = (torch.randn(7, heads, 64).half() for heads in (4, 2, 1, 1))
    check(torch_npu.npu_apply_rotary_pos_emb, formula, q, k, cos, sin, "TND", mode)


def test_interleave_rope(check):
    def formula(x, cos, sin):
        x = torch.cat([x[..., ::2], x[..., 1::2]], -1)
        return x * cos + rotated(x, "half") * sin

    check(torch_npu.npu_interleave_rope, formula, *(torch.randn(2, n, 3, 64, dtype=BF16) for n in (4, 1, 1)))


def rope_by_rows(x, rows, mode):
    cos, sin = (h.repeat(1, 2) if mode == "half" else h.repeat_interleave(2, 1) for h in rows.chunk(2, 1))
    heads = x.view(len(x), -1, 64).clone()
    heads[..., :32] = heads[..., :32] * cos[:, None] + rotated(heads[..., :32], mode) * sin[:, None]
    return heads.view(x.shape)


@pytest.mark.parametrize(("mode", "cache_mode"), [("half", "default"), ("interleave", "interleave")])
def test_mrope(check, mode, cache_mode):
    owners = [0] * 8 + [1] * 4 + [2] * 4 if cache_mode == "default" else [0, 1, 2] * 4 + [0] * 4

    def formula(positions, q, k, table, *_, **__):
        rows = torch.stack([table[positions[owner], column] for column, owner in enumerate(owners * 2)], 1)
        return rope_by_rows(q, rows, mode), rope_by_rows(k, rows, mode)

    tensors = torch.randint(20, (3, 5)), torch.randn(5, 192), torch.randn(5, 64), torch.randn(20, 32)
    check(torch_npu.npu_mrope, formula, *tensors, 64, mrope_section=[8, 4, 4], rotary_mode=mode, cache_mode=cache_mode)


def test_atb_rotary_embedding(check):
    def formula(positions, q, k, head_size, table, neox):
        for x in (q, k):
            x.copy_(rope_by_rows(x, table[positions], "half"))

    q, k = torch.randn(2, 5, 128).half()
    check(torch_npu._npu_rotary_embedding, formula, torch.randint(20, (5,)), q, k, 64, torch.randn(20, 32), True)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_loss(check, reduction):
    def formula(x, target, weight, reduction, label_smoothing):
        loss = F.cross_entropy(x, target, weight, reduction=reduction, label_smoothing=label_smoothing)
        return loss.view(-1), x.log_softmax(1)

    target = torch.tensor([3, -100, 0, 49])
    weight, smoothing = (None, 0.0) if reduction == "sum" else (torch.rand(50), 0.1)
    check(
        torch_npu.npu_cross_entropy_loss, formula, learned(4, 50), target, weight, reduction, label_smoothing=smoothing
    )


@pytest.mark.parametrize(("with_p", "with_k"), [(True, True), (True, False), (False, True)])
def test_top_k_top_p_matches_a_stable_sort(check, with_p, with_k):
    def formula(logits, p, k):
        ordered, order = logits.sort(stable=True)
        if k is not None:
            ordered = ordered.masked_fill(ordered < ordered.gather(1, 200 - k[:, None].long()), -torch.inf)
        if p is not None:
            drop = ordered.softmax(1).cumsum(1) <= 1 - p[:, None]
            drop[:, -1] = False
            ordered = ordered.masked_fill(drop, -torch.inf)
        return logits.scatter(1, order, ordered)

    logits = (torch.randn(12, 200) * 4).round() / 2  # full of ties
    p, k = torch.rand(12), torch.randint(1, 60, (12,), dtype=torch.int32)
    p[0] = 0
    check(torch_npu.npu_top_k_top_p, formula, logits, p if with_p else None, k if with_k else None)

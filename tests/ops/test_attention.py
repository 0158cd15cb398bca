import random

import pytest
import torch
import torch.nn.functional as F
import torch_npu  # noqa: F401

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}


def reference(q, k, v, bias, causal, scale):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale + (0 if bias is None else bias)
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -torch.inf)
    return torch._safe_softmax(scores, -1) @ v


@pytest.mark.parametrize("seed", range(36))
def test_attention_and_its_gradients_match_float64(seed, kernels_run):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = list(TOLERANCES)[seed % 3]
    batch, key_heads, group = rng.choice([1, 2]), rng.choice([2, 3]), rng.choice([1, 1, 3, 7])
    rows, keys, size = rng.choice([1, 3, 17, 70, 201]), rng.choice([1, 9, 130, 301]), rng.choice([5, 40, 64])
    causal, scale = seed % 4 == 1, (size**-0.5, 0.3, -0.2)[seed // 3 % 3]
    shapes = [(rows, key_heads * group), (keys, key_heads), (keys, key_heads)]
    tensors = [torch.randn(batch, *shape, size).to(dtype).transpose(1, 2) for shape in shapes]
    bias = None
    if seed % 4 == 2:
        bias = torch.randn(batch, 1, rows, keys).masked_fill(torch.rand(rows, keys) < 0.3, -torch.inf).to(dtype)
        bias[0, 0, 0] = -torch.inf
    upstream = torch.randn(tensors[0].shape).to(dtype)

    exact = [tensor.double().requires_grad_() for tensor in tensors]
    want = reference(*exact, bias, causal, scale)
    want.backward(upstream.double())
    ours = [tensor.npu().requires_grad_() for tensor in tensors]
    mask = None if bias is None else bias.npu()
    got = F.scaled_dot_product_attention(*ours, mask, is_causal=causal, scale=scale, enable_gqa=True)
    got.backward(upstream.npu())

    assert {"attention", "attention_gradients"} <= set(kernels_run)
    for a, b in [(got, want), *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True))]:
        assert (a.cpu().double() - b).abs().max() <= TOLERANCES[dtype] * max(b.abs().max(), 2)


@pytest.mark.parametrize("rows", [2, 40])
def test_huge_scores_stay_finite_and_nan_stays_in_its_row(rows):
    q, k, v = torch.randn(1, 2, rows, 16) * 1e15, torch.randn(1, 2, 200, 16) * 1e15, torch.randn(1, 2, 200, 16)
    q[0, 1, 1, 3] = torch.nan
    got = F.scaled_dot_product_attention(q.npu(), k.npu(), v.npu()).cpu()
    want = reference(q.double(), k.double(), v.double(), None, False, 0.25).float()
    torch.testing.assert_close(got, want, equal_nan=True)

import ctypes
import mmap
import random

import pytest
import torch
import torch.nn.functional as F
import torch_npu  # noqa: F401
from torch.nn.attention import SDPBackend, sdpa_kernel

from foothill.ops.attention import flash_attention, flash_attention_backward
from foothill.ops.attention.forward import Outputs, attend
from foothill.ops.attention.problem import Problem
from foothill.runtime.replay import Replay
from foothill.runtime.tape import TapeBuilder

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def reference(q, k, v, bias=None, is_causal=False, scale=None, enable_gqa=True):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale) + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -torch.inf)
    return torch._safe_softmax(scores, -1) @ v


@sdpa_kernel(SDPBackend.FLASH_ATTENTION)
def torchs_flash_attention(q, k, v, bias, scale, **options):
    """The kernel fails on rows that overlap, and gives NaN for a causal call with a negative scale."""
    if scale and scale < 0:
        q, scale = -q, -scale
    return F.scaled_dot_product_attention(q.contiguous(), k.contiguous(), v.contiguous(), bias, scale=scale, **options)


def random_window(rng, batch, heads, tokens, size):
    """The arguments of `as_strided`: by token, by head, with gaps, or with rows that overlap."""
    by_token, by_head = (size, heads * size), (tokens * size, size)
    head, token = rng.choice([by_token, by_head, (size + 3, 3 * heads * (size + 3)), (7, 3)])
    return (batch, heads, tokens, size), (heads * head + tokens * token, head, token, 1), rng.randrange(9)


@pytest.mark.parametrize("seed", range(36))
def test_errors_against_float64_are_at_most_twice_torchs(seed, kernels_run):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = DTYPES[seed % 3]
    batch, key_heads, group = rng.choice([1, 2]), rng.choice([2, 3]), rng.choice([1, 1, 3, 7])
    rows, keys, size = rng.choice([1, 3, 17, 70, 201]), rng.choice([1, 9, 130, 301, 555]), rng.choice([5, 40, 64])
    options = {"is_causal": seed % 4 == 1, "scale": (None, 0.3, -0.2)[seed // 3 % 3], "enable_gqa": True}
    counts = [(key_heads * group, rows), (key_heads, keys), (key_heads, keys)]
    windows = [random_window(rng, batch, *count, size) for count in counts]
    memory = torch.randn(max(2 * strides[0] + size + offset for _, strides, offset in windows)).to(dtype)
    upstream, bias = torch.randn(windows[0][0]).to(dtype), None
    if seed % 4 == 2:
        bias = torch.randn(batch, 1, rows, keys).masked_fill(torch.rand(rows, keys) < 0.3, -torch.inf).to(dtype)
        bias[0, 0, 0] = -torch.inf

    def results(function, where):
        shared = memory.to(where)
        operands = [shared.as_strided(*window).detach().requires_grad_() for window in windows]
        out = function(*operands, None if bias is None else bias.to(where), **options)
        return [x.detach().cpu().double() for x in (out, *torch.autograd.grad(out, operands, upstream.to(where)))]

    ours = results(F.scaled_dot_product_attention, "npu")
    assert {"attention", "attention_gradients"} <= set(kernels_run)
    torchs, exact = results(torchs_flash_attention, "cpu"), results(reference, torch.float64)
    for got, peer, want in zip(ours, torchs, exact, strict=True):
        magnitude = want.abs().max() or exact[3].abs().max()  # with one key, two gradients are sums that cancel
        assert (got - want).abs().max() <= max(2 * (peer - want).abs().max(), 1e-5 * magnitude)


@pytest.mark.parametrize("shapes", [(0, 2, 3, 4, 8), (1, 2, 0, 4, 8), (1, 2, 3, 0, 8), (1, 2, 3, 4, 0)])
def test_empty_operands(shapes):
    batch, heads, rows, keys, size = shapes
    operands = [torch.randn(batch, heads, count, size).npu().requires_grad_() for count in (rows, keys, keys)]
    out = F.scaled_dot_product_attention(*operands)
    assert out.shape == operands[0].shape and not out.any()
    assert not any(gradient.any() for gradient in torch.autograd.grad(out.sum(), operands, materialize_grads=True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [2, 40])
def test_nan_and_infinity_reach_what_they_reach_in_float64(rows, dtype, kernels_run):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 8, count, 16).to(dtype) for count in (rows, 601, 601))
    q[0, 0, 1, 3] = k[0, 1, 8, 0] = k[0, 2, 599, 0] = v[0, 3, 600, 5] = torch.nan
    q[0, 4, 0, 0] = k[0, 5, 400, 1] = v[0, 6, 3, 2] = torch.inf
    k[0, 7, :550, 0], q[0, 7, :, 0] = -torch.inf, 1  # whole blocks of keys have no weight
    got = F.scaled_dot_product_attention(q.npu(), k.npu(), v.npu()).cpu().double()
    assert "attention" in kernels_run
    want = reference(q.double(), k.double(), v.double())
    torch.testing.assert_close(got, want, equal_nan=True, rtol=0, atol=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("rows", [2, 40])
def test_huge_scores_stay_finite(rows):
    q, k, v = torch.randn(1, 2, rows, 16) * 1e15, torch.randn(1, 2, 200, 16) * 1e15, torch.randn(1, 2, 200, 16)
    got = F.scaled_dot_product_attention(q.npu(), k.npu(), v.npu()).cpu()
    torch.testing.assert_close(got, reference(q.double(), k.double(), v.double()).float())


@pytest.mark.parametrize("rows", [30, 500])
def test_the_number_of_threads_changes_no_bit(rows, monkeypatch):
    tensors = [torch.randn(1, 1, count, 16) for count in (rows, 700, 700)]

    def result(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        tape = TapeBuilder()
        views = [tape.input(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]
        outputs = Outputs(tape.empty(torch.float32, views[0].shape), None, tape.empty(torch.float32, (1, 1, rows)))
        attend(tape, Problem(*views, None, 0.25, before=10, after=600), outputs)
        return Replay(tape.finish([outputs.out]), "cpu")(*tensors)[0]

    assert torch.equal(result(1), result(4))


def before_unreadable_memory(tensor):
    room = 1 << 20
    memory = torch.frombuffer(mmap.mmap(-1, 2 * room), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + room), ctypes.c_size_t(room), 0) == 0
    return memory[room - tensor.nbytes : room].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(("rows", "before"), [(5000, 10), (70, -900)])
def test_rows_whose_band_starts_after_the_last_key_read_none(rows, before):
    tensors = [before_unreadable_memory(torch.randn(1, 1, count, 16)) for count in (rows, 65, 65)]
    tape = TapeBuilder()
    views = [tape.input(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]
    outputs = Outputs(tape.empty(torch.float32, views[0].shape), None, tape.empty(torch.float32, (1, 1, rows)))
    attend(tape, Problem(*views, None, 0.25, before=before), outputs)
    bias = torch.full((rows, 65), -torch.inf).tril(-before - 1)
    want = reference(*(tensor.double() for tensor in tensors), bias)
    torch.testing.assert_close(Replay(tape.finish([outputs.out]), "cpu")(*tensors)[0], want.float())


def test_memory_grows_with_the_length_and_no_faster():
    def needs(tokens):
        tape = TapeBuilder()
        q, k, v = (tape.input(torch.float32, (1, 2, tokens, 64), (128 * tokens, 64, 128, 1)) for _ in range(3))
        out, lse = flash_attention(tape, q, k, v, is_causal=True)
        flash_attention_backward(tape, q, q, k, v, out, lse, 0.0, True)
        slots = {view.slot for step in tape.steps for view in step.written}
        return sum(slot.nbytes for slot in slots) + max(step.scratch_bytes for step in tape.steps)

    assert needs(16384) <= 2 * needs(8192) <= 8 * (2 * 16384 * 64 * 4)

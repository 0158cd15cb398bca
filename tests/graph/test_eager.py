"""The fused kernels that serve single calls on the device."""

import pytest
import torch
import torch.nn.functional as F

CALLS = {
    "layer_norm": lambda x, w: F.layer_norm(x, [33], w, w),
    "rms_norm": lambda x, w: F.rms_norm(x, [33], w, 1e-6),
    "group_norm": lambda x, w: F.group_norm(x, 4, w[:16], w[16:32]),
    "channels_last": lambda x, w: F.group_norm(x.movedim(1, -1).contiguous().movedim(-1, 1), 4),
    "softmax": lambda x, w: x.softmax(1),
    "gelu": lambda x, w: F.gelu(x.transpose(1, 2)),
    "add": lambda x, w: torch.add(x, w, alpha=2),
    "mean": lambda x, w: x.mean((0, -1)),
    "relu": lambda x, w: x.relu(),
    "amax": lambda x, w: x.amax(1),
    "std": lambda x, w: x.std((0, 2), correction=0, keepdim=True),
    "norm": lambda x, w: torch.linalg.vector_norm(x, dim=-1),
    "norm_of_one": lambda x, w: torch.linalg.vector_norm(x[None] * 2.0**100, dim=0),
    "pool": lambda x, w: F.avg_pool2d(x, (2, 3), 2),
    "flip": lambda x, w: x.mT.flip(0, 2),
    "flip_one_channel": lambda x, w: x.view(8, 16, -1, 1).permute(0, 3, 1, 2).flip(3),
    "roll": lambda x, w: x.roll((2, -40), (2, 3)),
    "pad": lambda x, w: F.pad(x, (1, 0, 2, 3), value=0.5),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_large_call_runs_a_fused_kernel(name):
    torch.manual_seed(0)
    inputs = torch.randn(8, 16, 17, 33).bfloat16(), torch.randn(33).bfloat16()
    with torch.profiler.profile() as profile:
        result = CALLS[name](*(tensor.npu() for tensor in inputs))
    assert "fused" in {event.name for event in profile.events()}
    assert result.stride() == CALLS[name](*inputs).stride()
    torch.testing.assert_close(result.cpu(), CALLS[name](*(tensor.double() for tensor in inputs)).bfloat16())


@pytest.mark.parametrize("name", ["layer_norm", "group_norm"])
def test_the_statistics_serve_the_gradient(name):
    x, weight = torch.randn(8, 16, 17, 33), torch.randn(33)
    ours, wide = x.npu().requires_grad_(), x.double().requires_grad_()
    CALLS[name](ours, weight.npu()).sin().sum().backward()
    CALLS[name](wide, weight.double()).sin().sum().backward()
    torch.testing.assert_close(ours.grad.cpu(), wide.grad.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + x[0, :7],
        lambda x: x.softmax(2),
        lambda x: x.sum((0, -2)),
        lambda x: F.gelu(x, approximate="cubic"),
        lambda x: F.layer_norm(x, [7]),
        lambda x: F.layer_norm(x, [200], x[0, :7]),
        lambda x: F.rms_norm(x, [7]),
        lambda x: x.flip(0, -2),
        lambda x: x.roll(1, 2),
        lambda x: x.repeat(2**30, 2**30),
        lambda x: F.pad(x, (2**61, 2**61)),
        lambda x: x.var(1, correction=1j),
        lambda x: F.pad(x.half(), (1, 1), value=1e9),
        lambda x: F.avg_pool2d(x[None, None], 201),
    ],
)
def test_torch_words_the_errors(call):
    x = torch.ones(400, 200, dtype=torch.bfloat16)
    with pytest.raises((RuntimeError, IndexError, ValueError)) as expected:
        call(x)
    with pytest.raises(expected.type) as raised:
        call(x.npu())
    assert str(raised.value) == str(expected.value)

import random

import pytest
import torch
import torch_npu  # noqa: F401
from mindiesd.compilation import MindieSDBackend
from torch.nn import functional


@pytest.mark.parametrize(("taps", "dtype"), [((3, 3), torch.float32), ((2, 3), torch.bfloat16)])
def test_max_pool_matches_torch(taps, dtype):
    torch.manual_seed(0)
    choose = random.Random(0)
    for _ in range(30):
        x = torch.randn(2, choose.randint(8, 40), choose.randint(3, 9), choose.randint(3, 9)).to(dtype)
        x[0, 0, 0, 0], x[1, 1] = torch.nan, -torch.inf
        x = x.contiguous(memory_format=choose.choice([torch.channels_last, torch.contiguous_format]))
        strides, padding = choose.choice([None, 1, 2, (3, 2)]), (choose.randint(0, 1), choose.randint(0, 1))
        settings = (taps, strides, padding, 1, choose.random() < 0.5)
        with torch.autograd.profiler.profile() as profile:
            got = functional.max_pool2d(x.npu(), *settings)
        assert "max_pool" in {event.name for event in profile.function_events}
        expected = functional.max_pool2d(x, *settings)
        torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=0, equal_nan=True)
        assert got.is_contiguous() == expected.is_contiguous()


def test_other_calls_are_left_to_torch():
    x = torch.randn(1, 8, 9, 9, requires_grad=True)
    moved = x.detach().npu()
    assert torch.equal(functional.max_pool2d(moved, 2, dilation=2).cpu(), functional.max_pool2d(x, 2, dilation=2))
    with pytest.raises(RuntimeError, match="at most half"):
        functional.max_pool2d(moved, 2, padding=2)
    gradients = [torch.autograd.grad(functional.max_pool2d(y, 2).sum(), y)[0] for y in (x, moved.requires_grad_())]
    assert torch.equal(gradients[0], gradients[1].cpu())


@pytest.mark.parametrize("indices", [False, True])
def test_a_graph_works_out_indices_only_if_they_are_read(indices):
    x = torch.randn(1, 8, 9, 9)
    pool = torch.nn.MaxPool2d(3, 2, 1, return_indices=indices)
    with torch.autograd.profiler.profile() as profile:
        got = torch.compile(pool, backend=MindieSDBackend())(x.npu())
    assert ("max_pool" in {event.name for event in profile.function_events}) != indices
    torch.testing.assert_close(got, pool(x), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("batch", [1, 2])
def test_pooling_between_convolutions_stays_channels_last(batch):
    def layers(x, weight):
        return functional.conv2d(functional.max_pool2d(functional.conv2d(x, weight).relu(), 2), weight)

    x, weight = (torch.randint(-3, 4, shape).float() for shape in [(batch, 16, 9, 9), (16, 16, 1, 1)])
    tensors = x.contiguous(memory_format=torch.channels_last).npu(), weight.npu()
    compiled = torch.compile(layers, backend=MindieSDBackend(), dynamic=False)
    assert torch.equal(compiled(*tensors).cpu(), layers(x, weight))
    with torch.autograd.profiler.profile() as profile:
        compiled(*tensors)
    assert not {"fused", "copy_tiles", "aten::copy_"} & {event.name for event in profile.function_events}

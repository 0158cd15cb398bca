"""Offloaded blocks give the same values in less device memory."""

import copy

import pytest
import torch
from mindiesd import CacheAgent, CacheConfig
from mindiesd.offload import enable_offload
from torch import nn


def stack(count=6):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)) for _ in range(count)))


def resident(model):
    return [index for index, block in enumerate(model) if block[0].weight.untyped_storage().nbytes()]


@pytest.mark.parametrize("reserved", [0, 2, 5])
@torch.no_grad()
def test_blocks_are_loaded_ahead_and_freed_after(reserved):
    model, x = stack(), torch.randn(8, 64)
    plain = copy.deepcopy(model)
    enable_offload(model, nn.ModuleList(model), reserved)
    model.to("npu")
    seen = []
    for block in model:
        block[0].register_forward_pre_hook(lambda *_: seen.append(resident(model)))
    allocated = torch.npu.memory_allocated()
    for _ in range(2):
        torch.testing.assert_close(model(x.npu()).cpu(), plain(x), rtol=1e-4, atol=1e-4)
    assert seen == [sorted({*range(reserved), *range(i, min(6, i + reserved + 1))}) for i in range(6)] * 2
    assert resident(model) == list(range(reserved))
    assert torch.npu.memory_allocated() <= allocated
    # The running statistics were updated on the device, and the state holds values rather than empty tensors.
    state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(state, dict(plain.state_dict()), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_blocks_that_a_cache_skips():
    def run(model, x):
        agent = CacheAgent(CacheConfig("dit_block_cache", 6, 4, step_interval=2, block_start=1, block_end=5))
        for block in list(model) * 4:
            x = agent.apply(block, hidden_states=x)
        return x.cpu()

    model, x = stack().eval(), torch.randn(8, 64)
    want = run(model, x)
    enable_offload(model, nn.ModuleList(model), 1)
    torch.testing.assert_close(run(model, x.npu()), want)
    assert resident(model) == [0]


@torch.no_grad()
def test_shared_weights_and_storages_keep_their_values():
    model, x = stack(4).eval().npu(), torch.randn(8, 64).npu()
    model[3][0].weight = model[0][0].weight
    model[2][0].weight = nn.Parameter(model[0][0].weight.t())
    want = model(x)
    enable_offload(model, nn.ModuleList(model), 1)
    for _ in range(2):
        torch.testing.assert_close(model(x), want)


def test_reading_an_offloaded_weight_raises():
    model = stack(2)
    enable_offload(model, nn.ModuleList(model), 1)
    with pytest.raises(RuntimeError):
        model[1][0].weight.sum()
    with pytest.raises(RuntimeError):
        model[1][0].weight.cpu()


def test_bad_arguments():
    model = stack(2)
    with pytest.raises(TypeError, match="blocks must be of type ModuleList"):
        enable_offload(model, list(model))
    with pytest.raises(ValueError, match="less than the number of blocks, 2"):
        enable_offload(model, nn.ModuleList(model), 2)
    enable_offload(model, nn.ModuleList(model), 1)
    with pytest.raises(ValueError, match="already enabled"):
        enable_offload(model, nn.ModuleList(model), 1)

"""Parallel training against one CPU process on the whole batch."""

import copy

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))


def train(model, share=lambda batch: batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in torch.randn(3, 8, 9, generator=torch.Generator().manual_seed(1)):
        batch = share(batch)
        (model(batch[:, :6]) - batch[:, 6:]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def share_of(rank):
    return lambda batch: batch.chunk(rank.size)[rank.index].npu()


def assert_same_weights(model, expected):
    for got, want in zip(model.parameters(), expected.parameters(), strict=True):
        got = got.full_tensor() if isinstance(got, DTensor) else got
        assert got.is_npu
        torch.testing.assert_close(got.detach().cpu().double(), want.detach().double(), atol=1e-6, rtol=1e-5)


def reference():
    return train(network().double(), torch.Tensor.double)


def sharded(model, mesh=None):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def check_ddp(rank):
    for options in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}):
        model = DistributedDataParallel(network(seed=rank.index).npu(), device_ids=[rank.index], **options)
        if "gradient_as_bucket_view" in options:
            model.register_comm_hook(None, allreduce_hook)
        assert_same_weights(train(model, share_of(rank)), reference())


def check_fsdp2(rank):
    replicated = init_device_mesh("npu", (rank.size // 2, 2), mesh_dim_names=("replicas", "shards"))
    for mesh in (None, replicated):
        assert_same_weights(train(sharded(network().npu(), mesh), share_of(rank)), reference())


def check_dtensor_and_tensor_parallelism(rank):
    mesh = init_device_mesh("npu", (rank.size,))
    whole = torch.arange(35.0).view(5, 7)
    turned = distribute_tensor(whole.npu(), mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    assert torch.equal(turned.to_local().cpu(), whole.chunk(rank.size, 1)[rank.index])
    model = parallelize_module(network().npu(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    assert_same_weights(train(model, torch.Tensor.npu), reference())


def check_a_checkpoint_loads_under_another_sharding(rank):
    folder, saved = rank.folder / f"checkpoint-{rank.size}", network()
    checkpoint.save(get_model_state_dict(sharded(copy.deepcopy(saved).npu())), checkpoint_id=folder)
    dist.barrier()
    mesh = init_device_mesh("npu", (rank.size,))
    model = parallelize_module(network(seed=5).npu(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    checkpoint.load(state := get_model_state_dict(model), checkpoint_id=folder)
    set_model_state_dict(model, state)
    assert_same_weights(model, saved)

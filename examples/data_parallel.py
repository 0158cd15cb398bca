"""Train a classifier on several devices, with DDP or FSDP2.

    torchrun --nproc-per-node 4 examples/data_parallel.py [--fsdp]

Each rank takes a share of every batch, so the losses are the same for any number of ranks.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_npu  # noqa: F401
from torch import nn

BATCH, FEATURES, CLASSES = 240, 32, 10


def parallel(model, with_fsdp):
    if not with_fsdp:
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    for module in (*(layer for layer in model if isinstance(layer, nn.Linear)), model):
        fully_shard(module)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fsdp", action="store_true", help="shard the weights too")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()

    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    teacher = torch.randn(FEATURES, CLASSES)
    model = nn.Sequential(nn.Linear(FEATURES, 128), nn.GELU(), nn.Linear(128, CLASSES))
    model = parallel(model.npu(), arguments.fsdp)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    for step in range(1, arguments.steps + 1):
        x = torch.randn(BATCH, FEATURES).tensor_split(ranks)[rank]
        labels = (x @ teacher).argmax(1)
        loss = F.cross_entropy(model(x.npu()), labels.npu(), reduction="sum") * ranks / BATCH
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
            if rank == 0:
                print(f"step {step}: loss {mean.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

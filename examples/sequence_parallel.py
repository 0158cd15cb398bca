"""A diffusion transformer's block with its tokens divided among the devices.

    torchrun --nproc-per-node 4 examples/sequence_parallel.py

Only attention mixes tokens. So an all-to-all trades this rank's tokens of every head for every token of its own heads,
and a second trades them back. The result is compared with one device's on the whole sequence.
"""

import os

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401
from mindiesd import attention_forward
from torch import nn

TOKENS, HEADS, WIDTH = 1024, 8, 512


def trade(x, divided, joined):
    """Divides one dimension among the ranks, and joins the ranks' parts of another."""
    outgoing = torch.stack(x.chunk(dist.get_world_size(), divided))
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing)
    return torch.cat(incoming.unbind(), joined)


def parallel_attention(query, key, value):
    """Each is [batch, this rank's tokens, heads, head width]."""
    whole = [trade(x, divided=2, joined=1) for x in (query, key, value)]
    return trade(attention_forward(*whole), divided=1, joined=2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, 6 * WIDTH))
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x, timestep, attend):
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(timestep)[:, None].chunk(6, -1)
        query, key, value = self.qkv(self.norm(x) * (1 + scale) + shift).unflatten(-1, (3, HEADS, -1)).unbind(2)
        x = x + gate * self.out(attend(query, key, value).flatten(2))
        return x + mlp_gate * self.mlp(self.norm(x) * (1 + mlp_scale) + mlp_shift)


@torch.no_grad()
def main():
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if HEADS % ranks:
        raise SystemExit(f"{HEADS} heads cannot be divided among {ranks} ranks")
    torch.manual_seed(0)
    block = Block().bfloat16().npu()
    latents, timestep = torch.randn(1, TOKENS, WIDTH).bfloat16().npu(), torch.randn(1, WIDTH).bfloat16().npu()

    part = block(latents.chunk(ranks, 1)[rank], timestep, parallel_attention)
    dist.all_gather(parts := [torch.empty_like(part) for _ in range(ranks)], part)
    if rank == 0:
        difference = (torch.cat(parts, 1) - block(latents, timestep, attention_forward)).abs().max().item()
        print(f"{ranks} ranks of {TOKENS // ranks} tokens: the largest difference from one device is {difference:.2g}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

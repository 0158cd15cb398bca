"""`foothill demo`: one block of a diffusion transformer on the device, checked against float64 and timed."""

import copy
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import torch_npu  # noqa: F401
from mindiesd.compilation import MindieSDBackend
from torch import Tensor, nn

TOKENS, WIDTH, HEADS = 256, 384, 6
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}  # of the largest output
ROUNDS = 9


class Block(nn.Module):
    """Attention and an MLP, each scaled, shifted and gated by the conditioning vector."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def attention(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.projection(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        controls = self.modulation(F.silu(condition))[:, None].chunk(6, -1)
        for layer, (shift, scale, gate) in ((self.attention, controls[:3]), (self.mlp, controls[3:])):
            x = x + gate * layer(F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift)
        return x


@torch.no_grad()
def run() -> bool:
    """Print a table. Return whether the device's results were right."""
    torch.manual_seed(0)
    block, inputs = Block(WIDTH, HEADS), (torch.randn(1, TOKENS, WIDTH), torch.randn(1, WIDTH))
    exact = copy.deepcopy(block).double()(*(x.double() for x in inputs))
    print(f"A diffusion transformer block of {TOKENS} tokens by {WIDTH}, compiled with MindieSDBackend on npu.\n")
    print(f"{'type':<10}{'error':>9}{'npu':>12}{'eager CPU':>12}{'speed-up':>10}")
    right = [_print_row(block, inputs, exact, dtype) for dtype in TOLERANCES]
    print("\nThe error is against float64. The times are this machine's, and say nothing about an Ascend card.")
    return all(right)


def _print_row(block: Block, inputs: tuple[Tensor, ...], exact: Tensor, dtype: torch.dtype) -> bool:
    on_cpu, cpu_inputs = copy.deepcopy(block).to(dtype), [x.to(dtype) for x in inputs]
    compiled = torch.compile(copy.deepcopy(on_cpu).to("npu"), backend=MindieSDBackend(), fullgraph=True)
    npu_inputs = [x.to("npu") for x in cpu_inputs]
    error = ((compiled(*npu_inputs).cpu() - exact).abs().max() / exact.abs().max()).item()
    ours, eager = _milliseconds(lambda: compiled(*npu_inputs), lambda: on_cpu(*cpu_inputs))
    name, right = str(dtype).removeprefix("torch."), error <= TOLERANCES[dtype]
    print(f"{name:<10}{error:>9.1e}{ours:>9.2f} ms{eager:>9.2f} ms{eager / ours:>9.1f}x{'' if right else '  WRONG'}")
    return right


def _milliseconds(*calls: Callable[[], Tensor]) -> list[float]:
    """The median time of each call. They take turns, so that a busy machine slows all alike."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, times in zip(calls, samples, strict=True):
            start = time.perf_counter()
            call()
            times.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(times) for times in samples]

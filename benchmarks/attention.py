"""`scaled_dot_product_attention`, called eagerly on the device."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
import torch_npu  # noqa: F401

from benchmarks import _peak
from benchmarks.harness import Case, compare

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# batch, heads, key heads, queries, keys, head size, causal
MODEL_SIZES = ((1, 6, 6, 256, 256, 64, False), (1, 12, 12, 1024, 1024, 64, False), (1, 8, 2, 2048, 2048, 128, True))
OTHER_SIZES = ((2, 12, 12, 197, 197, 64, False), (1, 16, 16, 1000, 77, 72, False), (1, 9, 3, 1, 500, 64, False))
OTHER_SIZES += ((1, 32, 32, 1, 2000, 128, False), (1, 1, 1, 16, 16, 256, False), (4, 4, 4, 9, 9, 32, True))


def with_gradients(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: bool) -> object:
    out = F.scaled_dot_product_attention(query, key, value, **options)
    return torch.autograd.grad(out, (query, key, value), query)


def cases(sizes: tuple[tuple[int, ...], ...], training: bool = False) -> Iterator[Case]:
    for batch, heads, key_heads, rows, keys, size, causal in sizes:
        shapes = [(rows, heads), (keys, key_heads), (keys, key_heads)]
        exact = [torch.randn(batch, *shape, size).transpose(1, 2) for shape in shapes]
        call = with_gradients if training else F.scaled_dot_product_attention
        attend = functools.partial(call, is_causal=causal, enable_gqa=True)
        work = (14 if training else 4) * batch * heads * rows * keys * size / (2e9 if causal else 1e9)
        for dtype in DTYPES:
            contenders = {
                name: functools.partial(attend, *(x.to(device, dtype).detach().requires_grad_(training) for x in exact))
                for name, device in (("foothill", "npu"), ("eager", "cpu"))
            }
            name = f"{batch}×{heads}/{key_heads}×{rows}×{keys}×{size}{' causal' * causal}, {str(dtype)[6:]}"
            yield Case(name, contenders, work=(work, "GFLOP"), peak=_peak.multiply_adds(dtype))


def main() -> None:
    compare("Attention, model sizes", cases(MODEL_SIZES))
    compare("Attention, small, odd and decode sizes", cases(OTHER_SIZES))
    compare("Attention with gradients", cases(MODEL_SIZES[:2] + OTHER_SIZES[:1], training=True))

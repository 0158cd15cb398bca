"""MindIE-SD's layers against the plain-torch formulas, and sparse attention against dense."""

import functools

import mindiesd
import torch
import torch.nn.functional as F
from mindiesd.layers import muls_add

from benchmarks.harness import Case, compare


def modulated(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


def rotated(x, cos, sin):
    first, second = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return (x * cos[:, None] + torch.stack([-second, first], -1).flatten(-2) * sin[:, None]).to(x.dtype)


def case(name, ours, formula, *tensors):
    contenders = {
        "foothill": functools.partial(ours, *(tensor.npu() for tensor in tensors)),
        "eager": functools.partial(formula, *tensors),
        "Inductor": functools.partial(torch.compile(formula, dynamic=False), *tensors),
    }
    return Case(name, contenders)


def layer_cases():
    for tokens, width in ((256, 384), (4096, 3072)):
        size = f"{tokens}×{width}"
        x, y = torch.randn(2, 1, tokens, width).bfloat16()
        scale, shift = torch.randn(2, 1, width).bfloat16()
        norm = torch.nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        ours = functools.partial(mindiesd.layernorm_scale_shift, norm)
        yield case(f"layernorm_scale_shift {size}", ours, modulated, x, scale, shift)
        ours = functools.partial(mindiesd.fast_layernorm, norm)
        yield case(f"fast_layernorm {size}", ours, lambda x: F.layer_norm(x, x.shape[-1:], eps=1e-6), x)
        ours = functools.partial(mindiesd.rotary_position_embedding, rotated_mode="rotated_interleaved")
        yield case(f"rotary {size}", ours, rotated, x.unflatten(-1, (-1, 128)), *torch.rand(2, tokens, 128))
        yield case(f"muls_add {size}", lambda x, y: muls_add(x, y, 1.5), lambda x, y: x * 1.5 + y, x, y)


def sparse_cases():
    frames, height, width = shape = (16, 16, 32)
    tokens = frames * height * width
    # Each frame attends to itself, so skipping blocks leaves the values as they are and they can be checked.
    topics = torch.randn(1, 2, frames, 1, 128) * 1.5
    q, k = ((topics + torch.randn(1, 2, frames, height * width, 128) / 4).flatten(2, 3).bfloat16() for _ in range(2))
    v = torch.randn(1, 2, tokens, 128).bfloat16()
    sparse = functools.partial(mindiesd.sparse_attention, q.npu(), k.npu(), v.npu(), head_num=2)
    for name, options in (("rf_v2", {"latent_shape_q": shape}), ("ada_bsa", {})):
        contenders = {
            "foothill": functools.partial(sparse, sparse_type=name, sparsity=0.8, **options),
            "dense foothill": sparse,
            "dense eager": functools.partial(F.scaled_dot_product_attention, q, k, v),
        }
        yield Case(f"{name}, 2×{tokens}×128", contenders)


@torch.no_grad()
def main():
    compare("MindIE-SD layers, bfloat16", layer_cases())
    compare("Sparse attention at sparsity 0.8, bfloat16", sparse_cases())

"""The fused operators, called eagerly, against the plain torch formula run eagerly and through Inductor."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import torch_npu
from torch.utils._pytree import tree_map_only

from benchmarks.harness import Case, compare, duration, measure, settings

BF16 = torch.bfloat16
TOKENS = {"decode": 8, "prefill": 1024}
HIDDEN, HEADS, KEY_HEADS, HEAD_SIZE, EXPERTS, VOCABULARY = 4096, 32, 8, 128, 64, 32000


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=BF16)


def rms_norm(x, gamma):
    wide = x.float()
    rstd = torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
    return (wide * rstd * gamma).to(x.dtype), rstd


def add_rms_norm(x1, x2, gamma):
    total = x1 + x2
    return *rms_norm(total, gamma), total


def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def geglu(x):
    up, gate = x.chunk(2, -1)
    gelu = F.gelu(gate, approximate="tanh")
    return up * gelu, gelu


def dynamic_quant(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().to(torch.int8), scale[:, 0]


def gating(x, finished, k):
    weights, experts = x.softmax(-1).topk(k)
    return weights, experts.int(), torch.arange(experts.numel(), dtype=torch.int32).view(k, -1).T.contiguous()


def unpermute(copies, places, probs):
    return (copies[places].view(*probs.shape, -1) * probs[..., None]).sum(1)


def write_cache(key, value, keys, values, slots):
    keys.flatten(0, 1)[slots] = key
    values.flatten(0, 1)[slots] = value


def cross_entropy(x, target):
    log_prob = x.log_softmax(1)
    return F.nll_loss(log_prob.float(), target).to(x.dtype).view(1), log_prob, x.new_empty(0), x.new_empty(0)


def quant_matmul(x, weight, scale, token_scale):
    return (torch._int_mm(x, weight) * scale * token_scale[:, None]).to(BF16)


def causal_attention(q, k, v, _):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True).transpose(1, 2)


def fused_attention(q, k, v, mask):
    return torch_npu.npu_fused_infer_attention_score(
        q, k, v, atten_mask=mask, sparse_mode=3, input_layout="BSND", scale=HEAD_SIZE**-0.5, num_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
    )[0]  # fmt: skip


def problems(tokens: int) -> Iterator[tuple[str, Callable[..., Any], Callable[..., Any], tuple[Any, ...]]]:
    """A name, the operator, its formula, and their arguments."""
    x, gamma = randn(tokens, HIDDEN), randn(HIDDEN)
    yield "rms_norm", torch_npu.npu_rms_norm, rms_norm, (x, gamma)
    yield "add_rms_norm", torch_npu.npu_add_rms_norm, add_rms_norm, (x, randn(tokens, HIDDEN), gamma)
    tables = randn(1, tokens, 1, HEAD_SIZE), randn(1, tokens, 1, HEAD_SIZE)
    yield "rotary_mul", torch_npu.npu_rotary_mul, rotary, (randn(1, tokens, HEADS, HEAD_SIZE), *tables)
    yield "swiglu", torch_npu.npu_swiglu, swiglu, (randn(tokens, 2 * HIDDEN),)
    yield "geglu", torch_npu.npu_geglu, geglu, (randn(tokens, 2 * HIDDEN),)
    yield "fast_gelu", torch_npu.npu_fast_gelu, lambda x: x * torch.sigmoid(1.702 * x), (x,)
    yield "dynamic_quant", torch_npu.npu_dynamic_quant, dynamic_quant, (x,)
    yield (
        "moe_gating_top_k_softmax",
        torch_npu.npu_moe_gating_top_k_softmax,
        gating,
        (torch.randn(tokens, EXPERTS), None, 4),
    )
    routed = randn(4 * tokens, HIDDEN), torch.randperm(4 * tokens).int(), randn(tokens, 4)
    yield "moe_token_unpermute", torch_npu.npu_moe_token_unpermute, unpermute, routed
    cached = *randn(2, tokens, KEY_HEADS, HEAD_SIZE), *randn(2, 32, 128, KEY_HEADS, HEAD_SIZE)
    scatter = lambda *tensors: torch_npu.npu_scatter_pa_kv_cache(*tensors, cache_mode="Norm")  # noqa: E731
    yield "scatter_pa_kv_cache", scatter, write_cache, (*cached, torch.randperm(4096)[:tokens])
    logits = randn(min(tokens, 256), VOCABULARY)
    yield (
        "cross_entropy_loss",
        torch_npu.npu_cross_entropy_loss,
        cross_entropy,
        (logits, torch.randint(99, [len(logits)])),
    )

    weight = torch.randint(-127, 128, (HIDDEN, HIDDEN), dtype=torch.int8).T
    operands = dynamic_quant(x)[0], weight, torch.rand(HIDDEN), torch.rand(tokens)
    product = lambda x, w, scale, rows: torch_npu.npu_quant_matmul(x, w, scale, pertoken_scale=rows, output_dtype=BF16)  # noqa: E731
    yield "quant_matmul", product, quant_matmul, operands
    batch, rows = (tokens, 1) if tokens < 64 else (1, tokens)
    mask = None if rows == 1 else torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    heads = randn(batch, rows, HEADS, HEAD_SIZE), *randn(2, batch, 1024, KEY_HEADS, HEAD_SIZE)
    yield "fused_infer_attention_score", fused_attention, causal_attention, (*heads, mask)


def on_npu(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("npu"), arguments)


def bound(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[[], Any]:
    return lambda: function(*arguments)


def operator_cases() -> Iterator[Case]:
    for phase, tokens in TOKENS.items():
        for name, operator, formula, arguments in problems(tokens):
            contenders = {
                "foothill": bound(operator, on_npu(arguments)),
                "eager": bound(formula, arguments),
                "Inductor": bound(torch.compile(formula, dynamic=False), arguments),
            }
            yield Case(f"{name}, {phase}", contenders, tolerance=4e-2)  # the formulas round more often


def int8_linear(x, weight, scale):
    rows, row_scale = torch_npu.npu_dynamic_quant(x)
    return torch_npu.npu_quant_matmul(rows, weight, scale, pertoken_scale=row_scale, output_dtype=BF16)


def linear_cases() -> Iterator[Case]:
    weight = randn(HIDDEN, HIDDEN)
    steps, scale = dynamic_quant(weight)
    for phase, tokens in TOKENS.items():
        x = randn(tokens, HIDDEN)
        rows, *layer = on_npu((x, torch.nn.Parameter(weight), steps, scale))
        contenders = {
            "foothill int8": bound(int8_linear, (rows, layer[1].T, layer[2])),
            "foothill bfloat16": bound(F.linear, (rows, torch.nn.Parameter(layer[0]))),
            "eager bfloat16": bound(F.linear, (x, weight)),
        }
        yield Case(f"linear, {phase}", contenders)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    compare("Fused operators", operator_cases())
    compare("An int8 linear layer, quantising its input", linear_cases())
    if not settings.check_only and settings.only in "Overhead":
        x, gamma = on_npu((randn(1, 16), randn(16)))
        q = on_npu((randn(1, 1, 1, 16),))[0]
        t = q[0]
        calls = {
            "npu_rms_norm": bound(torch_npu.npu_rms_norm, (x, gamma)),
            "npu_dynamic_quant": bound(torch_npu.npu_dynamic_quant, (x,)),
            "npu_fusion_attention": bound(torch_npu.npu_fusion_attention, (q, q, q, 1, "BSND")),
            "the same with lengths": lambda: torch_npu.npu_fusion_attention(
                t, t, t, 1, "TND", actual_seq_qlen=[1], actual_seq_kvlen=[1]
            ),
            "npu_fused_infer_attention_score": lambda: torch_npu.npu_fused_infer_attention_score(
                q, q, q, input_layout="BSND", actual_seq_lengths_kv=[1]
            ),
        }
        for call in calls.values():
            call()  # else making its plan would count towards the number of repeats
        print("\nA call on 16 elements:", ", ".join(f"{name} {duration(t)}" for name, t in measure(calls).items()))

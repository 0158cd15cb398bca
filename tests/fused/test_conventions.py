"""What holds for every operator: errors, names, plans, graphs and the coverage page."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_npu
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from foothill.fused import coverage


def npu(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype, device="npu")


def attend(**options):
    return torch_npu.npu_fusion_attention(*[npu(2, 4, 8, 16)] * 3, **{"head_num": 4, "input_layout": "BNSD", **options})


def infer(**options):
    return torch_npu.npu_fused_infer_attention_score(*[npu(2, 8, 64)] * 3, num_heads=4, **options)


def grouped(dtype, **options):
    ends = torch.tensor([1, 4], device="npu")
    x, weight = npu(4, 8, dtype=dtype), npu(2, 8, 8, dtype=dtype)
    return torch_npu.npu_grouped_matmul([x], [weight], group_list=ends, split_item=2, group_type=0, **options)


REFUSED = {
    "are for an int8 or int4 weight": lambda: grouped(torch.float16, antiquant_scale=[npu(2, 8)]),
    "output_dtype, for a float x": lambda: grouped(torch.float16, output_dtype=torch.int8),
    "takes no act_type": lambda: grouped(torch.int8, output_dtype=torch.int32, act_type=1),
    "per_token_scale must have one value": lambda: grouped(
        torch.int8, scale=[npu(2, 8).float()], per_token_scale=[npu(2).float()], output_dtype=torch.float16
    ),
    "output_dtype, for int8 by int4": lambda: torch_npu.npu_quant_matmul(
        npu(2, 8, dtype=torch.int8), npu(8, 1, dtype=torch.int32), npu(8).float()
    ),
    "int32 output_dtype is for int8": lambda: torch_npu.npu_quant_matmul(
        *[torch.ones(8, 8).to(torch.float8_e4m3fn).npu()] * 2, npu(8).float(), output_dtype=torch.int32
    ),
    "offset of ckv_cache needs its scale": lambda: torch_npu.npu_kv_rmsnorm_rope_cache(
        *(npu(1, 1, 1, 576), npu(512), npu(1, 1, 1, 64), npu(1, 1, 1, 64), npu(1, dtype=torch.int64)),
        *(npu(1, 1, 2, 64), npu(1, 1, 2, 512)),
        c_kv_offset=npu(512).float(),
    ),
    "gamma of shape": lambda: torch_npu.npu_rms_norm(npu(2, 8), npu(4)),
    "gamma must have dtype": lambda: torch_npu.npu_rms_norm(npu(2, 8), npu(8, dtype=torch.bfloat16)),
    "gamma must be on an npu": lambda: torch_npu.npu_rms_norm(npu(2, 8), torch.ones(8)),
    "self must have an even size": lambda: torch_npu.npu_swiglu(npu(2, 7)),
    "r1 of shape": lambda: torch_npu.npu_rotary_mul(npu(2, 3, 8), npu(3, 1, 8), npu(2, 1, 8)),
    "input must have dtype": lambda: torch_npu.npu_dynamic_quant(npu(2, 8, dtype=torch.float32)),
    "implement dst_type=torch_npu.hifloat8": lambda: torch_npu.npu_dynamic_quant(
        npu(2, 8), dst_type=torch_npu.hifloat8
    ),
    "input_layout must be": lambda: attend(input_layout="NBSD"),
    "head_num is 2": lambda: attend(head_num=2),
    "atten_mask must have dtype": lambda: attend(atten_mask=npu(8, 8)),
    r"atten_mask must have shape \[2048, 2048\]": lambda: attend(atten_mask=npu(8, 8).bool(), sparse_mode=3),
    "True hides a position": lambda: attend(atten_mask=npu(2048, 2048, dtype=torch.bool).tril(), sparse_mode=2),
    "implement the argument padding_mask": lambda: attend(padding_mask=npu(2)),
    "atten_mask, with sparse_mode 3, is required": lambda: infer(sparse_mode=3),
    "KV lengths must be from 0 to 8": lambda: infer(actual_seq_lengths_kv=[9]),
    "block_size is 4": lambda: infer(block_table=npu(2, 1, dtype=torch.int32), block_size=4),
    "cache_mode 'Norm'": lambda: torch_npu.npu_scatter_pa_kv_cache(
        npu(1, 2, 64), npu(1, 2, 64), npu(3, 4, 2, 64), npu(3, 4, 2, 64), npu(1, dtype=torch.int32)
    ),
    "group_list .* does not describe": lambda: torch_npu.npu_grouped_matmul(
        [npu(4, 8)], [npu(2, 8, 8)], group_list=torch.tensor([3, 5], device="npu"), split_item=2, group_type=0
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_argument(message):
    with pytest.raises(RuntimeError, match=message):
        REFUSED[message]()


def packed(heads, key_heads, size, **options):
    lengths = {"actual_seq_lengths": [1], "actual_seq_lengths_kv": [1]}
    return torch_npu.npu_fused_infer_attention_score(
        npu(1, heads, size), *[npu(1, key_heads, size)] * 2, num_heads=heads, num_key_value_heads=key_heads,
        input_layout="TND", **lengths, **options,
    )  # fmt: skip


def paged(block_size):
    table = {"block_table": npu(1, 1, dtype=torch.int32), "block_size": block_size, "actual_seq_lengths_kv": [1]}
    return torch_npu.npu_fused_infer_attention_score(npu(1, 1, 16), *[npu(2, block_size, 16)] * 2, **table)


def in_place_rope(size, layout="BSND"):
    return torch_npu.npu_apply_rotary_pos_emb(*(npu(1, 1, 1, size) for _ in range(4)), layout)


def mrope(size, rotary):
    return torch_npu.npu_mrope(npu(1, dtype=torch.int64), npu(1, size), npu(1, size), npu(2, rotary), size)


def latent_cache(rank):
    tables, caches = [npu(1, 1, 1, 64)] * 2, (npu(1, 1, 2, 64), npu(1, 1, 2, rank))
    return torch_npu.npu_kv_rmsnorm_rope_cache(
        npu(1, 1, 1, rank + 64), npu(rank), *tables, npu(1, dtype=torch.int64), *caches
    )


def prolog(queries=1536, rank=512, rotary=64):
    weights = (8, queries), (queries, 8 + rotary), (1, 8, rank), (8, rank + rotary), (queries,), (rank,)
    shapes = (1, 8), *weights, (1, rotary), (1, rotary), (1, 1, rank), (1, 1, rotary)
    return torch_npu.npu_mla_prolog_v3(*(npu(*shape, dtype=torch.bfloat16) for shape in shapes), cache_mode="TND")


def wide_group(width):
    return torch_npu.npu_grouped_matmul([npu(1, 2)], [npu(2, width)], group_type=-1)


@pytest.mark.parametrize(
    ("call", "allowed", "refused", "message"),
    [
        (lambda size: torch_npu.npu_rotary_mul(*[npu(1, 1, size)] * 3), 894, 896, "must be below 896"),
        (lambda size: packed(2, 2, size), 192, 256, "head size must be at most 192"),
        (lambda size: packed(2, 1, size), 256, 512, "head size must be at most 256"),
        (lambda heads: packed(heads, heads, 64), 256, 257, "at most 256 heads"),
        (lambda heads: packed(heads, 1, 64), 64, 65, "at most 64 of query's heads"),
        (paged, 16, 24, "block_size must be a multiple of 16"),
        (paged, 1024, 1040, "block_size must be a multiple of 16 up to 1024"),
        (lambda n: torch_npu.npu_rotary_mul(npu(n, 1000, 2), *[npu(1, 1, 2)] * 2), 999, 1000, "must be below 1000"),
        (lambda n: torch_npu.npu_fusion_attention(*[npu(1, n, 1, 8)] * 3, n, "BNSD"), 256, 257, "head_num must be at"),
        (lambda n: torch_npu.npu_rotary_mul(npu(2, 2, 2), *[npu(2, n, 2)] * 2, "interleave"), 1, 2, "must share r1"),
        (in_place_rope, 64, 96, "head size must be 64 or 128"),
        (lambda layout: in_place_rope(64, layout), "BSND", "BNSD", "layout must be 'BSND' or 'TND'"),
        (lambda size: mrope(size, 32), 96, 80, "head_size must be a multiple of 32"),
        (lambda size: mrope(64, size), 32, 16, "last dimension must be a multiple of 32"),
        (lambda n: torch_npu.npu_attention_update([npu(1).float()], [npu(1, n)], 0), 512, 520, "multiple of 8 up to"),
        (lambda n: torch_npu.npu_top_k_top_p(npu(1, 2000), k=npu(1).int() * n), 1024, 1025, "k must be at most 1024"),
        (lambda n: torch_npu.npu_mm_reduce_scatter_base(npu(1, n), npu(n, 1), "", 1), 256, 255, "from 256 to 65534"),
        (lambda n: torch_npu.npu_dynamic_block_quant(npu(2, 8), col_block_size=n), 128, 64, "must be 1 and 128"),
        (lambda n: torch_npu.npu_transpose_batchmatmul(npu(1, 1, 16), npu(1, 16, n)), 16, 8, "multiples of 16"),
        (wide_group, 65535, 65536, "weight's inner dimension must be below 65536"),
        (latent_cache, 512, 256, "gamma and cos must be 512 and 64 wide"),
        (prolog, 2048, 1024, "1536 or 2048 rows"),
        (lambda rank: prolog(rank=rank), 512, 256, "weight_uk's last dimension must be 512"),
        (lambda rotary: prolog(rotary=rotary), 64, 32, "rope_cos's last dimension must be 64"),
    ],
)
def test_limits_and_their_near_misses(call, allowed, refused, message):
    with FakeTensorMode():
        call(allowed)
    with pytest.raises(RuntimeError, match=message):
        call(refused)


def test_latent_attention_is_outside_those_limits():
    with FakeTensorMode():
        packed(128, 1, 512, query_rope=npu(1, 128, 64), key_rope=npu(1, 1, 64))


def test_a_missing_operator_is_no_attribute():
    assert not hasattr(torch_npu, "npu_nsa_compress")
    with pytest.raises(AttributeError, match="does not implement torch_npu.npu_nsa_compress"):
        _ = torch_npu.npu_nsa_compress


def test_operators_are_defined_on_first_use():
    script = (
        "import sys, torch, torch_npu; assert 'foothill.fused' not in sys.modules;"
        "assert torch.ops.npu.npu_silu(torch.zeros(1).npu()).item() == 0"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_autocast_does_not_reach_inside():
    x, cos, sin = torch.randn(3, 2, 3, 8, device="npu")
    rotate = torch.randn(8, 8, device="npu")
    expected = torch_npu.npu_rotary_mul(x, cos, sin, rotate=rotate)
    with torch.autocast("npu"):
        assert torch_npu.npu_rotary_mul(x, cos, sin, rotate=rotate).equal(expected)


def test_gradients_change_no_bits_and_count_a_repeated_input_once():
    x = torch.randn(2, 3, 8, device="npu", requires_grad=True)
    y = torch_npu.npu_rotary_mul(x, x, x)
    assert y.equal(torch_npu.npu_rotary_mul(*[x.detach()] * 3))
    plain = x * x + torch.cat([-x[..., 4:], x[..., :4]], -1) * x
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x)[0] for z in (y, plain)))


def test_a_call_and_its_gradient_are_fused(kernels_run):
    x, gamma = (torch.ones(shape).to("npu").requires_grad_() for shape in ((4, 64), (64,)))
    y, _ = torch_npu.npu_rms_norm(x, gamma)
    torch.autograd.grad(y, (x, gamma), y.detach())
    names = list(kernels_run)
    assert names.count("fused") >= 2
    assert not [name for name in names if name.startswith(("torch:aten::mul", "torch:aten::sum", "torch:aten::mean"))]


def test_attention_leaves_no_step_to_torch(kernels_run):
    q = torch.randn(1, 3, 2, 16).npu()
    torch_npu.npu_fusion_attention(q, q, q, 2, "BSND")
    names = list(kernels_run)
    assert not [name for name in names[names.index("attention") :] if name.startswith("torch:")]


def test_the_kernels_of_attention_and_indexed_rows_run(kernels_run):
    attend()
    index = torch.zeros(1, dtype=torch.int32, device="npu")
    torch_npu.npu_moe_token_unpermute(npu(1, 8), index)
    torch_npu._npu_reshape_and_cache_siso(npu(1, 2, 16), npu(3, 4, 2, 16), index)
    assert {"attention", "weighted_rows", "scatter_rows"} <= set(kernels_run)


def test_the_coverage_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "coverage.md"
    assert page.read_text() == coverage.page(), "run: python -m foothill.fused.coverage > docs/coverage.md"


def test_a_gradient_that_needs_values_is_never_traced_from_none():
    with FakeTensorMode():
        query, key, weights = npu(1, 4, 8, 128).requires_grad_(), npu(1, 6, 1, 128), npu(1, 4, 8)
        _, values = torch_npu.npu_lightning_indexer(query, key, weights, return_value=True)
        with pytest.raises(RuntimeError, match="outside the compiled function"):
            values.sum().backward()


def test_functionalize_keeps_a_write_in_place():
    x = npu(2, 4)
    torch.func.functionalize(lambda x: torch_npu.npu_silu_(x[0]))(x)
    assert x[0].equal(torch_npu.npu_silu(x[1]))


def test_fx_names_the_operators_as_torch_does():
    assert "torch.ops.npu.npu_silu.default(" in make_fx(lambda x: torch_npu.npu_silu(x))(npu(2)).code


def test_results_are_fresh_tensors():
    x = npu(4)
    assert torch_npu.npu_dtype_cast(x, x.dtype).data_ptr() != x.data_ptr()


def test_aot_autograd_traces_through_the_operators():
    def layer(x, gamma, cache, places):
        y, _ = torch_npu.npu_rms_norm(x, gamma)
        torch_npu.npu_scatter_nd_update_(cache, places, y.detach())
        return torch_npu.npu_swiglu(y)

    x, gamma = (torch.randn(shape, device="npu", requires_grad=True) for shape in ((2, 8), (8,)))
    results = []
    for function in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        cache = torch.zeros(4, 8, device="npu")
        y = function(x, gamma, cache, torch.tensor([[3], [1]], device="npu"))
        results.append((y, cache, *torch.autograd.grad(y.sum(), (x, gamma))))
    torch.testing.assert_close(*results)

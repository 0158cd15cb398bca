"""Mixture-of-experts routing, and cache updates."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu

BF16 = torch.bfloat16


def best(scores, k):
    return scores.sort(descending=True, stable=True).indices[..., :k]


def test_gating_by_softmax_breaks_ties_towards_the_first(check):
    def formula(x, finished, k):
        experts = best(x, k)
        return (
            x.softmax(1).gather(1, experts),
            experts.masked_fill(finished[:, None], 16),
            torch.arange(15).view(3, 5).T,
        )

    check(torch_npu.npu_moe_gating_top_k_softmax, formula, torch.randn(5, 16).round() + 0.0, torch.rand(5) < 0.4, 3)


@pytest.mark.parametrize("mode", [0, 1])
def test_grouped_gating(check, mode):
    def formula(x, k, bias, **_):
        scores = x.sigmoid() if mode else x.softmax(1)
        groups = (scores + bias).view(5, 4, 8)
        dropped = best(-groups.topk(1 + mode).values.sum(2), 2)
        experts = best(groups.scatter(1, dropped[..., None].expand(-1, -1, 8), -torch.inf).flatten(1), k)
        weights = scores.gather(1, experts)
        return 2.5 * (weights / weights.sum(1, keepdim=True) if mode else weights), experts, scores

    options = {
        "k_group": 2,
        "group_count": 4,
        "group_select_mode": mode,
        "norm_type": mode,
        "routed_scaling_factor": 2.5,
    }
    check(
        torch_npu.npu_moe_gating_top_k,
        formula,
        torch.randn(5, 32, requires_grad=True),
        4,
        bias=torch.rand(32),
        **options,
    )


@pytest.mark.parametrize("kept", [None, 7])
def test_permute_and_unpermute(check, kept):
    experts = torch.randint(4, (5, 2))
    order = experts.flatten().argsort(stable=True)
    tokens = torch.randn(5, 24, requires_grad=True)
    check(torch_npu.npu_moe_token_permute, lambda x, *_: (x[order[:kept] // 2], order.argsort()), tokens, experts, kept)

    def formula(copies, _, probs):
        weighted = copies * probs.flatten()[order[:kept], None]
        return torch.zeros(5, 24).double().index_add(0, order[:kept] // 2, weighted)

    copies, probs = torch.randn(kept or 10, 24, requires_grad=True), torch.rand(5, 2, requires_grad=True)
    check(torch_npu.npu_moe_token_unpermute, formula, copies, order.argsort().int(), probs)


EXPERTS = torch.tensor([[3, 0], [1, 3], [5, 3], [4, 1]], dtype=torch.int32)
ORDER = torch.tensor([2, 7, 0, 3, 5, 6])  # the copies for experts 1 to 4


@pytest.mark.parametrize(
    ("kind", "counts"), [(0, [2, 2, 5, 6]), (1, [2, 0, 3, 1]), (2, [[1, 2], [3, 3], [4, 1], [0, 0], [0, 0], [0, 0]])]
)
def test_init_routing_over_a_range_of_experts(check, kind, counts):
    def formula(x, _, scale, **__):
        rows = x[ORDER // 2] * scale[EXPERTS.flatten()[ORDER].long() - 1]
        steps = rows.abs().amax(1) / 127
        return rows / steps[:, None], torch.tensor([2, -1, 0, 3, -1, 4, 5, 1]), torch.tensor(counts), steps

    check(
        torch_npu.npu_moe_init_routing_v2, formula, torch.randn(4, 24).half(), EXPERTS, scale=torch.rand(4, 24),
        active_num=6, expert_num=6, active_expert_range=[1, 5], expert_tokens_num_type=kind,
        expert_tokens_num_flag=True, quant_mode=1,
    )  # fmt: skip


def test_init_routing_can_return_the_order_itself(check):
    order = torch.tensor([2, 7, 0, 3, 5, 6, 4, 1])
    options = {"expert_num": 6, "active_expert_range": [1, 5], "row_idx_type": 1}
    check(
        torch_npu.npu_moe_init_routing_v2,
        lambda x, _, **__: (x[order // 2], order),
        torch.randn(4, 8),
        EXPERTS,
        **options,
    )


def test_init_routing_drops_and_pads_to_capacity(check):
    def formula(x, *_, **__):
        seats = torch.tensor([[0, 4], [1, 3], [4, 4], [0, 1], [3, 4], [2, 4]])
        return F.pad(x, (0, 0, 0, 1))[seats], torch.tensor([6, 0, 2, 7, 10, -1, 8, 3]), torch.tensor([1, 2, 0, 3, 1, 1])

    options = {"expert_num": 6, "expert_capacity": 2, "drop_pad_mode": 1, "expert_tokens_num_flag": True}
    check(torch_npu.npu_moe_init_routing_v2, formula, torch.randn(4, 24), EXPERTS, **options)


def test_first_routing_operators_undo_each_other(check, npu, close):
    x, weights, bias = torch.randn(4, 24), torch.rand(4, 2), torch.randn(6, 24)
    experts, order = EXPERTS.flatten().sort(stable=True)
    rows = torch.arange(8, dtype=torch.int32).view(2, 4).T
    formula = lambda x, *_: (x[order // 2], None, experts)  # noqa: E731
    copies, places, _ = check(torch_npu.npu_moe_init_routing, formula, x, rows, EXPERTS, 4)
    check(torch_npu.npu_moe_compute_expert_tokens, lambda *_: torch.tensor([1, 3, 3, 6, 7, 8]), experts, 6)
    total = lambda *_: x + ((x[:, None] + bias[EXPERTS.long()]) * weights[..., None]).sum(1)  # noqa: E731
    check(torch_npu.npu_moe_finalize_routing, total, copies.cpu(), x, None, bias, weights, places.cpu(), EXPERTS)


def put(cache, slots, rows, tiled=False):
    """Write rows one by one to a cache whose blocks hold 4 tokens."""
    for slot, row in zip(slots.tolist(), rows, strict=True):
        if slot >= 0 and tiled:
            cache.view(len(cache), -1, 4, 16)[slot // 4, :, slot % 4] = row.reshape(-1, 16)
        elif slot >= 0:
            cache[slot // 4, slot % 4] = row.reshape(cache.shape[2:])
    return cache


@pytest.mark.parametrize("slots", [[7, -1, 0], [-1, -1, -1]])
@pytest.mark.parametrize("tiled", [False, True])
def test_cache_writes_skip_padding(check, slots, tiled):
    def formula(key, value, keys, values, slots, **_):
        put(keys, slots, key, tiled), put(values, slots, value, tiled)

    caches = torch.randn(2, 3, 2, 4, 16).half() if tiled else torch.randn(2, 3, 4, 2, 16).half()
    tensors = *torch.randn(2, 3, 2, 16).half(), *caches, torch.tensor(slots, dtype=torch.int32)
    check(torch_npu.npu_scatter_pa_kv_cache, formula, *tensors, cache_mode="PA_NZ" if tiled else "Norm")
    check(torch_npu._npu_reshape_and_cache, formula, *tensors)
    check(torch_npu._npu_reshape_and_cache_siso, lambda k, c, s: put(c, s, k, tiled), *tensors[::2])


def test_a_slot_beyond_the_cache_is_an_error(npu):
    key, cache = npu((torch.ones(1, 2, 16), torch.zeros(3, 4, 2, 16)))
    with pytest.raises((IndexError, RuntimeError), match="out of (bounds|range)"):
        torch_npu._npu_reshape_and_cache_siso(key, cache, npu(torch.tensor([12])))
    assert not cache.any()


def test_gather_from_a_paged_cache(check):
    def formula(keys, values, table, lengths, key, value, seq_offset):
        for cache, out in ((keys, key), (values, value)):
            out[:9] = torch.cat([cache[2, :3], cache[0], cache[1, :2]])

    table, lengths = torch.tensor([[2, 0, 0], [3, 0, 1]], dtype=torch.int32), torch.tensor([3, 6], dtype=torch.int32)
    tensors = *torch.randn(2, 4, 4, 2, 8), table, lengths, *torch.randn(2, 10, 2, 8)
    check(torch_npu.npu_gather_pa_kv_cache, formula, *tensors, seq_offset=torch.tensor([0, 4], dtype=torch.int32))


def test_indexed_updates(check):
    x, places, rows = torch.randn(4, 5, 6), torch.tensor([[3, 1], [0, 4]]), torch.randn(2, 6)
    check(torch_npu.npu_scatter_nd_update_, lambda x, i, u: x.index_put_(tuple(i.T), u), x, places, rows)
    check(torch_npu.npu_scatter_nd_update, lambda x, i, u: x.index_put(tuple(i.T), u), x, places, rows)

    def grown(x, starts, updates, axis):
        x[0, :, 3:5], x[1, :, 0:2] = updates
        return x

    tensors = torch.randn(2, 3, 5, 4), torch.tensor([3, 0]), torch.randn(2, 3, 2, 4), -2
    check(torch_npu.scatter_update_, grown, *tensors)
    check(torch_npu.scatter_update, lambda x, *rest: grown(x.clone(), *rest), *tensors)


def rope(x, cos, sin):
    return torch.cat([x[..., ::2], x[..., 1::2]], -1) * cos + torch.cat([-x[..., 1::2], x[..., ::2]], -1) * sin


@pytest.mark.parametrize(
    ("mode", "index"),
    [("PA", [5, 6, 0, -1]), ("PA_NZ", [5, 6, 0, -1]), ("PA_BLK_BNSD", [4, 0]), ("Norm", [[1, 3], [-1, 0]])],
)
def test_kv_rmsnorm_rope_cache(check, mode, index):
    slots = torch.tensor({"PA_BLK_BNSD": [4, 5, 0, 1], "Norm": [1, 3, -1, 4]}.get(mode, index))

    def formula(kv, gamma, cos, sin, _, k_cache, ckv_cache, **__):
        parts = rope(kv[..., 512:], cos, sin), F.rms_norm(kv[..., :512], [512], gamma, 1e-5)
        for cache, part in zip((k_cache, ckv_cache), parts, strict=True):
            put(cache.view(2, 4, 1, -1), slots, part.flatten(0, 2), mode == "PA_NZ")
        return k_cache, ckv_cache, *parts

    caches = [torch.randn((2, 1, 4, n) if mode == "Norm" else (2, 4, 1, n)).half() for n in (64, 512)]
    tensors = torch.randn(2, 1, 2, 576).half(), torch.rand(512).half(), *torch.rand(2, 2, 1, 2, 64).half()
    check(
        torch_npu.npu_kv_rmsnorm_rope_cache,
        formula,
        *tensors,
        torch.tensor(index),
        *caches,
        cache_mode=mode,
        is_output_kv=True,
    )


@pytest.mark.parametrize("quantised", [False, True])
def test_mla_prolog(check, quantised):
    def formula(x, dq, uq, uk, dkv, gamma_q, gamma_kv, sin, cos, kv_cache, kr_cache, cache_index, **options):
        latent = F.rms_norm((x @ dq).to(BF16).double(), [1536], gamma_q, 1e-5)
        if quantised:
            step = latent.abs().amax(1, keepdim=True) / 127
            latent = (latent / step).round() * step
        query = (latent @ (uq.double() * options.get("dequant_scale_w_uq_qr", 1))).view(3, 2, 72)
        put(kv_cache, cache_index, F.rms_norm(x @ dkv[:, :512], [512], gamma_kv, 1e-5))
        put(kr_cache, cache_index, rope(x @ dkv[:, 512:], cos, sin))
        return torch.einsum("tnd,ndr->tnr", query[..., :8], uk), rope(query[..., 8:], cos[:, None], sin[:, None])

    weights = (40, 1536), (1536, 144), (2, 8, 512), (40, 576), (1536,), (512,)
    shapes = (3, 40), *weights, (3, 64), (3, 64), (2, 4, 1, 512), (2, 4, 1, 64)
    tensors, options = [torch.randn(shape, dtype=BF16) for shape in shapes], {}
    if quantised:
        tensors[2] = (tensors[2] * 30).to(torch.int8)
        options = {"weight_quant_mode": 1, "dequant_scale_w_uq_qr": torch.rand(1, 144)}
    check(
        torch_npu.npu_mla_prolog_v3, formula, *tensors, cache_index=torch.tensor([6, 1, 2]), tolerance=4e-2, **options
    )


def test_a_negative_start_skips_the_whole_update(npu):
    cache = torch_npu.scatter_update(*npu((torch.zeros(2, 4, 2), torch.tensor([-1, 1]), torch.ones(2, 3, 2))), 1)
    assert cache[..., 0].tolist() == [[0, 0, 0, 0], [0, 1, 1, 1]]

import pytest
import torch
import torch_npu

from foothill.device.dispatch import plan_call

TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
FROM_BNSD = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
    "NBSD": lambda x: x.transpose(0, 1),
}


def attention(q, k, v, scale, hidden=None, bias=0.0, sink=None, keep=1.0):
    """The output, and each row's largest score, sum and log-sum-exp, for [..., heads, tokens, D] tensors."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k.double(), v.double()))
    scores = q.double() @ k.mT * scale + bias
    if hidden is not None:
        scores = scores.masked_fill(hidden, -torch.inf)
    if sink is not None:
        scores = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    largest = scores.amax(-1, keepdim=True).detach()
    weights = (scores - largest.nan_to_num(neginf=0)).exp()
    total = weights.sum(-1, keepdim=True)
    return (weights[..., : k.shape[-2]] / (total + (total == 0)) * keep) @ v, largest, total, largest + total.log()


def band(rows, columns, before, after):
    ahead = torch.arange(columns) - torch.arange(rows)[:, None]
    return (ahead > after) | (ahead < -before)


def heads(batch=2, rows=5, columns=9, dtype=torch.float32, value_size=16):
    shapes = (batch, 4, rows, 16), (batch, 2, columns, 16), (batch, 2, columns, value_size)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def learned(tensors):
    return [tensor.contiguous().requires_grad_() for tensor in tensors]


def lanes(*statistics):
    return [x.expand(*x.shape[:-1], 8) for x in statistics]


@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH", "SBH"])
def test_fusion_attention_layouts(npu, close, layout):
    exact = learned(x.double() for x in heads(value_size=8))
    out, largest, total, _ = attention(*exact, 0.3)
    inputs = npu(learned(FROM_BNSD[layout](x.detach().float()) for x in exact))
    got = torch_npu.npu_fusion_attention(*inputs, 4, layout, scale=0.3)
    for result, want in zip(got, (FROM_BNSD[layout](out), *lanes(largest, total)), strict=False):
        close(result, want)
    assert got[3].numel() == 0 and got[6] == 2 * 4 * 5 * 9
    out.square().sum().backward()
    got[0].square().sum().backward()
    for tensor, want in zip(inputs, exact, strict=True):
        close(tensor.grad, FROM_BNSD[layout](want.grad))


RANDOM_MASK = torch.rand(2, 1, 5, 9, generator=torch.Generator().manual_seed(1)) < 0.4
RANDOM_MASK[0, 0, 2] = True
PREFIXED = band(5, 9, 99, 4) & (torch.arange(9) >= torch.tensor([7, 5]).view(2, 1, 1, 1))
MODES = {
    "0": ({"atten_mask": band(5, 9, 1, 2), "pre_tockens": 1, "next_tockens": 2}, band(5, 9, 1, 2)),
    "1": ({"atten_mask": RANDOM_MASK.byte(), "next_tockens": 0}, RANDOM_MASK),
    "2": ({"atten_mask": TRIANGLE}, band(5, 9, 99, 0)),
    "3": ({"atten_mask": TRIANGLE}, band(5, 9, 99, 4)),
    "3 without a mask": ({}, None),
    "4": ({"atten_mask": TRIANGLE, "pre_tockens": 2, "next_tockens": 1}, band(5, 9, -2, 5)),
    "5": ({"atten_mask": PREFIXED, "prefix": [7, 5]}, PREFIXED),
    "6": ({"atten_mask": torch.cat([TRIANGLE, TRIANGLE[1023].expand(1024, -1)]), "prefix": [7, 5]}, PREFIXED),
}


@pytest.mark.parametrize("mode", MODES)
def test_fusion_attention_sparse_modes(npu, close, mode):
    options, hidden = MODES[mode]
    inputs = heads()
    out, largest, total, _ = attention(*inputs, 1.0, hidden)
    got = torch_npu.npu_fusion_attention(*npu(inputs), 4, "BNSD", sparse_mode=int(mode[0]), **npu(options))
    for result, want in zip(got, (out, *lanes(largest, total)), strict=False):
        close(result, want)


def test_fusion_attention_adds_pse_before_scaling_and_takes_a_sink(check):
    def formula(q, k, v, *_, pse, sink, scale):
        out, largest, total, _ = attention(q, k, v, scale, bias=pse * scale, sink=sink)
        return out, *lanes(largest, total)

    pse, sink = learned([torch.randn(1, 4, 5, 9), torch.randn(4)])
    check(torch_npu.npu_fusion_attention, formula, *learned(heads()), 4, "BNSD", pse=pse, sink=sink, scale=0.3)


def per_sequence(q, k, v, query_ends, key_ends, hidden, scale=1.0):
    """The results of `attention` for each packed sequence."""
    parts = [x[: ends[-1]].tensor_split(ends[:-1]) for x, ends in ((q, query_ends), (k, key_ends), (v, key_ends))]
    return [
        attention(*(x.transpose(0, 1) for x in part), scale, hidden(place, len(part[0]), len(part[1])))
        for place, part in enumerate(zip(*parts, strict=True))
    ]


@pytest.mark.parametrize(("mode", "softmax_layout"), [(3, ""), (7, "TND"), (8, "TND")])
def test_fusion_attention_packed(check, mode, softmax_layout):
    def hidden(place, rows, columns):
        if (mode, place) in ((7, 1), (8, 0)):
            return band(rows, columns, 99, columns - rows - 1)
        return band(rows, columns, 99, 0 if mode == 8 else columns - rows)

    def formula(q, k, v, *_, **__):
        results = per_sequence(q, k, v, [3, 7], [5, 11], hidden)
        out, largest, total, _ = (torch.cat(parts, 1).transpose(0, 1) for parts in zip(*results, strict=True))
        if not softmax_layout:
            largest, total = (torch.cat([result[i].reshape(-1, 4, 1) for result in results]) for i in (1, 2))
        return out, *lanes(largest, total)

    inputs = learned(x[0].transpose(0, 1) for x in heads(1, 7, 11))
    options = {"atten_mask": TRIANGLE, "sparse_mode": mode, "next_tockens": -1, "softmax_layout": softmax_layout}
    lengths = {"actual_seq_qlen": [3, 7, 0], "actual_seq_kvlen": [5, 11, 0]}
    check(torch_npu.npu_fusion_attention, formula, *inputs, 4, "TND", **options, **lengths)


def test_dropout_follows_the_seed_and_offset_that_it_returns(npu, close):
    inputs = heads(rows=16, columns=32)
    first, second = (torch_npu.npu_fusion_attention(*npu(inputs), 4, "BNSD", keep_prob=0.75) for _ in range(2))
    assert not first[0].equal(second[0])
    out, *_, seed, offset, count = second
    packed = torch_npu._npu_dropout_gen_mask(out, [count], 0.25, seed, offset)
    keep = (packed.cpu()[:, None] >> torch.arange(8) & 1).view(2, 4, 16, 32)
    assert 0.7 < keep.float().mean() < 0.8
    close(out, attention(*inputs, 1.0, keep=keep / 0.75)[0])
    assert out.equal(torch_npu.npu_fusion_attention(*npu(inputs), 4, "BNSD", keep_prob=0.75, dropout_mask=packed)[0])


@pytest.mark.parametrize("extras", [False, True])
def test_explicit_gradient_matches_autograd(npu, close, extras):
    inputs = npu(learned(FROM_BNSD["BSH"](x) for x in heads()))
    names = ["query_rope", "key_rope", "sink", *["pse"] * extras]
    tensors = npu(learned([torch.randn(2, 5, 32), torch.randn(2, 9, 16), torch.randn(4), torch.randn(2, 4, 1, 9)]))
    options = dict(zip(names, tensors, strict=False), atten_mask=npu(RANDOM_MASK), keep_prob=0.8 if extras else 1.0)
    out, largest, total, _, seed, offset, _ = torch_npu.npu_fusion_attention_v2(*inputs, 4, "BSH", scale=0.3, **options)
    dy = torch.randn_like(out)
    out.backward(dy)
    with torch.no_grad():
        saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": out, "seed": seed, "offset": offset}
        grads = torch_npu.npu_fusion_attention_grad_v2(*inputs, dy, 4, "BSH", scale_value=0.3, **saved, **options)
    for grad, tensor in zip(grads, (*inputs, tensors[3], *tensors[:3]), strict=True):
        if tensor.grad is not None:
            close(grad, tensor.grad.cpu(), 1e-4)


def test_explicit_gradient_with_tensor_lengths(npu, close):
    exact, dy = learned(x[0].transpose(0, 1).double() for x in heads(1, 7, 11)), torch.randn(7, 4, 16)
    parts = per_sequence(*exact, [3, 7], [5, 11], lambda *_: None)
    torch.cat([part[0] for part in parts], 1).transpose(0, 1).backward(dy.double())
    inputs = npu([x.detach().float() for x in exact])
    lengths = {"actual_seq_qlen": torch.tensor([3, 7]), "actual_seq_kvlen": torch.tensor([5, 11])}
    out, largest, total, *_ = torch_npu.npu_fusion_attention_v3(*inputs, 4, "TND", **lengths)
    saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": out}
    grads = torch_npu.npu_fusion_attention_grad_v3(*inputs, npu(dy), 4, "TND", **saved, **lengths)
    for got, tensor in zip(grads, exact, strict=False):
        close(got, tensor.grad)


def test_tensor_lengths_form(npu, close):
    inputs = [x[0].transpose(0, 1) for x in heads(1, 7, 11)]
    lengths = {"actual_seq_qlen": torch.tensor([3, 7]), "actual_seq_kvlen": torch.tensor([5, 11])}
    on_npu = npu(learned(inputs))
    out, *_ = torch_npu.npu_fusion_attention_v3(*on_npu, 4, "TND", **lengths)
    close(out, torch.cat([r[0] for r in per_sequence(*inputs, [3, 7], [5, 11], lambda *_: None)], 1).transpose(0, 1))
    out.backward(out.detach())
    listed = torch_npu.npu_fusion_attention(
        *on_npu, 4, "TND", **{name: ends.tolist() for name, ends in lengths.items()}
    )[0]
    for grad, tensor in zip(torch.autograd.grad(listed, on_npu, out.detach()), on_npu, strict=True):
        close(grad, tensor.grad.cpu(), 1e-4)


@pytest.mark.parametrize("layout", ["BSH", "BNSD_BSND", "BSND_NBSD"])
def test_inference_with_lengths(check, layout):
    q, k, v = heads(dtype=torch.float16)

    def formula(*_, pse_shift, **__):
        out, lse = torch.zeros(2, 4, 5, 16).double(), torch.full((2, 4, 5, 1), -torch.inf).double()
        for b, (rows, columns) in enumerate([(5, 3), (2, 9)]):
            seen = band(rows, columns, 99, columns - rows), pse_shift[0, :, :rows, :columns]
            result = attention(q[b, :, :rows], k[b, :, :columns], v[b, :, :columns], 0.25, *seen)
            out[b, :, :rows], lse[b, :, :rows] = result[0], result[3]
        return FROM_BNSD[layout.split("_")[-1]](out), lse

    check(
        torch_npu.npu_fused_infer_attention_score, formula, *map(FROM_BNSD[layout.split("_")[0]], (q, k, v)),
        atten_mask=TRIANGLE, sparse_mode=3, actual_seq_lengths=[5, 2], actual_seq_lengths_kv=[3, 9], num_heads=4,
        num_key_value_heads=2, scale=0.25, input_layout=layout, softmax_lse_flag=True, tolerance=3e-3,
        pse_shift=torch.randn(1, 4, 5, 16).half(),
    )  # fmt: skip


TABLE = torch.tensor([[4, 1, 0], [2, 5, 3]], dtype=torch.int32)


def unpaged(cache, batch, length):
    """[heads, tokens, D] from [blocks, block size, heads, D]."""
    return cache[TABLE[batch].long()].flatten(0, 1)[:length].transpose(0, 1)


def paged_attention(q, keys, values, query_lengths, lengths, scale, sink=None):
    parts = [
        attention(
            rows.transpose(0, 1), unpaged(keys, b, n), unpaged(values, b, n), scale,
            band(len(rows), n, 99, n - len(rows)), sink=sink,
        )[0]
        for b, (rows, n) in enumerate(zip(q.split(query_lengths), lengths, strict=True))
    ]  # fmt: skip
    return torch.cat(parts, 1).transpose(0, 1)


def test_paged_packed_with_rope_and_sink(check):
    q, q_rope, keys, values, key_rope = (
        torch.randn(shape).bfloat16()
        for shape in ((5, 4, 32), (5, 4, 8), (6, 16, 2, 32), (6, 16, 2, 32), (6, 16, 2, 8))
    )

    def formula(*_, learnable_sink, **__):
        joined = torch.cat([q, q_rope], -1), torch.cat([keys, key_rope], -1)
        return paged_attention(*joined, values, [1, 4], [20, 48], 0.2, learnable_sink)

    check(
        torch_npu.npu_fused_infer_attention_score_v2, formula, q, keys.flatten(2), values.transpose(1, 2),
        query_rope=q_rope, key_rope=key_rope.flatten(2), block_table=TABLE, block_size=16, actual_seq_qlen=[1, 5],
        actual_seq_kvlen=[20, 48], atten_mask=TRIANGLE, sparse_mode=3, num_query_heads=4, num_key_value_heads=2,
        softmax_scale=0.2, input_layout="TND", learnable_sink=torch.randn(4).bfloat16(),
    )  # fmt: skip


@pytest.mark.parametrize(("mode", "shape"), [(0, (2, 1, 16)), (1, (2, 1, 9, 1)), (2, (2, 1, 1)), (3, (2, 2, 9, 1))])
def test_decode_from_an_int8_cache(npu, close, mode, shape):
    q, k, v = heads(rows=1, dtype=torch.float16)
    k, v = ((x * 30).to(torch.int8) for x in (k, v))
    scale, offset = (torch.rand(shape) / 30).half(), torch.randn(shape).half()
    factors = {"scale": scale.squeeze(-1), "offset": offset.squeeze(-1), "mode": mode}
    options = {f"{which}_antiquant_{name}": value for which in ("key", "value") for name, value in factors.items()}
    got, _ = torch_npu.npu_fused_infer_attention_score(
        *npu((q, k, v)), num_heads=4, num_key_value_heads=2, input_layout="BNSD", sparse_mode=3, **npu(options)
    )
    close(got, attention(q, (k + offset.double()) * scale, (v + offset.double()) * scale, 1.0)[0])


def test_shared_prefix_and_int8_output(npu, close):
    q, k, v = heads(dtype=torch.float16)
    _, key_prefix, value_prefix = heads(batch=1, dtype=torch.float16)
    scale = torch.rand(4, 1, 16) * 40
    got, lse = torch_npu.npu_fused_infer_attention_score(
        *npu((q, k, v)), num_heads=4, num_key_value_heads=2, input_layout="BNSD", quant_scale2=npu(scale),
        key_shared_prefix=npu(key_prefix), value_shared_prefix=npu(value_prefix), actual_shared_prefix_len=[6],
    )  # fmt: skip
    k, v = (
        torch.cat([prefix[:, :, :6].expand(2, -1, -1, -1), x], 2) for prefix, x in ((key_prefix, k), (value_prefix, v))
    )
    close(got, attention(q, k, v, 1.0)[0] * scale, 0.2)
    assert lse.shape == (0,)


def test_prompt_and_incremental_forms(check):
    options = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD"}
    mask = band(5, 9, 99, 0)
    causal = lambda q, k, v, **_: attention(q, k, v, 1.0, mask)[0]  # noqa: E731
    check(torch_npu.npu_prompt_flash_attention, causal, *heads(dtype=torch.float16), atten_mask=mask, **options)
    padded = lambda q, k, v, **_: attention(q, k, v, 1.0, torch.arange(9) >= torch.tensor([4, 9]).view(2, 1, 1, 1))[0]  # noqa: E731
    check(
        torch_npu.npu_incre_flash_attention,
        padded,
        *heads(rows=1, dtype=torch.float16),
        actual_seq_lengths=[4, 9],
        **options,
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("npu_fused_infer_attention_score", {"num_heads": 4, "softmax_lse_flag": True}),
        ("npu_fused_infer_attention_score_v2", {"num_query_heads": 4, "return_softmax_lse": True}),
    ],
)
def test_out_form_fills_the_given_tensors(npu, close, name, options):
    exact = heads(dtype=torch.float16)
    inputs, options = npu(exact), options | {"num_key_value_heads": 2, "input_layout": "BNSD"}
    expected = getattr(torch_npu, name)(*inputs, **options)
    out = [torch.empty_like(tensor) for tensor in expected]
    workspace = getattr(torch_npu, f"_{name}_get_max_workspace")(*inputs, **options)
    returned = getattr(torch_npu, name).out(*inputs, workspace=workspace, out=out, **options)
    assert returned[0] is out[0] and returned[1] is out[1]
    assert all(map(torch.equal, out, expected))
    close(out[0], attention(*exact, 1.0)[0])


def test_merging_parts_gives_the_whole(check):
    q, k, v = heads()
    whole = attention(q, k, v, 1.0)
    parts = [[x.float() for x in attention(q, k[:, :, at], v[:, :, at], 1.0)] for at in (slice(4), slice(4, 9))]
    flat = [part[3].flatten() for part in parts], [part[0].flatten(0, 2) for part in parts]
    check(torch_npu.npu_attention_update, lambda *_: (whole[0].flatten(0, 2), whole[3].flatten()), *flat, 1)
    first, second, merged = ((FROM_BNSD["SBH"](result[0]), *lanes(*result[1:3])) for result in (*parts, whole))
    check(torch_npu.npu_ring_attention_update, lambda *_: merged, *first, *second)


def test_atb_paged_operators(npu, close):
    q, keys, values = (torch.randn(shape).half() for shape in ((5, 4, 32), (6, 16, 2, 32), (6, 16, 2, 32)))
    lengths, rows = torch.tensor([20, 48], dtype=torch.int32), torch.tensor([1, 4], dtype=torch.int32)
    query, key_cache, value_cache, table = npu((q, keys, values, TABLE))
    out = torch.empty_like(query)
    torch_npu._npu_paged_attention(query[:2], key_cache, value_cache, 2, 4, 0.2, table, lengths, out[:2])
    close(out[:2], paged_attention(q[:2], keys, values, [1, 1], [20, 48], 0.2))
    torch_npu._npu_paged_attention_mla(query[:2], key_cache, 2, 4, 0.2, table, lengths, 8, out[:2, :, :8])
    close(out[:2, :, :8], paged_attention(q[:2], keys, keys[..., :8], [1, 1], [20, 48], 0.2))

    mask = npu(torch.cat([band(1, 48, 99, 19), band(4, 48, 99, 44)]).half() * -1e4)
    for operator in (torch_npu._npu_paged_attention_splitfuse, torch_npu._npu_paged_attention_splitfuse_v2):
        operator(query, key_cache, value_cache, table, lengths, mask, rows, 2, 4, 0.2, out=out.zero_())
        close(out, paged_attention(q, keys, values, [1, 4], [20, 48], 0.2))
    triangle = npu(band(128, 128, 999, 0).half() * -1e4)
    torch_npu._npu_flash_attention_qlens(
        query, key_cache, value_cache, table, triangle, rows, lengths, 2, 4, 0.2, out.zero_()
    )
    close(out, paged_attention(q, keys, values, [1, 4], [20, 48], 0.2))
    workspace = torch_npu._npu_paged_attention_get_workspace(
        query[:2], key_cache, value_cache, 2, 4, 0.2, table, lengths, out[:2]
    )
    assert workspace.device == out.device


def test_atb_packed_operators(npu, close):
    inputs = [x[0].transpose(0, 1) for x in heads(1, 7, 7, torch.float16)]
    lengths, out = torch.tensor([3, 4], dtype=torch.int32), torch.empty_like(inputs[0], device="npu")
    mask = npu(band(4, 4, 99, 0).half() * -1e4)
    for name, masks in (("", [mask]), ("_v3", [mask]), ("_unpad", []), ("_unpad_v2", [])):
        getattr(torch_npu, f"_npu_flash_attention{name}")(*npu(inputs), *masks, lengths, 1.0, 4, 2, out=out.zero_())
        parts = per_sequence(*inputs, [3, 7], [3, 7], lambda _, n, m, masks=masks: band(n, m, 99, 0 if masks else 99))
        close(out, torch.cat([part[0] for part in parts], 1).transpose(0, 1))


def test_lightning_indexer(check):
    def formula(q, k, weights, **_):
        scores = (torch.einsum("bsnd,btd->bsnt", q, k[:, :, 0]).relu() * weights[..., None]).sum(2)
        values, places = scores.masked_fill(band(4, 6, 99, 2), -torch.inf).topk(5)
        return places.masked_fill(values.isinf(), -1)[:, :, None], values[:, :, None]

    tensors = learned([torch.randn(2, 4, 8, 128).half(), torch.randn(2, 6, 1, 128).half(), torch.rand(2, 4, 8).half()])
    check(torch_npu.npu_lightning_indexer, formula, *tensors, sparse_count=5, return_value=True)


def test_chunked_delta_rule_matches_the_recurrence(check):
    def formula(q, k, v, beta, initial_state, g, scale, **_):
        q, k = (x.repeat_interleave(2, 1)[..., None] for x in (q, k))
        states, out = list(initial_state), []
        for token in range(80):
            state = states[token >= 70] * g[token, :, None, None].exp()
            state = state + beta[token, :, None, None] * (v[token, :, :, None] - state @ k[token]) @ k[token].mT
            states[token >= 70] = state
            out.append((state @ q[token])[..., 0] * scale)
        return torch.stack(out), torch.stack(states)

    q, k = torch.nn.functional.normalize(torch.randn(2, 80, 1, 16), dim=-1).bfloat16()
    check(
        torch_npu.npu_chunk_gated_delta_rule, formula, q, k, torch.randn(80, 2, 8).bfloat16(),
        beta=torch.rand(80, 2).bfloat16(), initial_state=torch.randn(2, 2, 8, 16), g=-torch.rand(80, 2) / 4, scale=0.25,
        actual_seq_lengths=torch.tensor([70, 10], dtype=torch.int32),
    )  # fmt: skip


def test_the_explicit_gradient_replays_the_dropout_under_seed_zero(npu, close):
    inputs = npu(learned(heads()))
    for _ in range(2):
        out, largest, total, _, seed, offset, _ = torch_npu.npu_fusion_attention(*inputs, 4, "BNSD", keep_prob=0.5)
    assert seed == 0 and offset > 0
    state = {"keep_prob": 0.5, "seed": seed, "offset": offset}
    dy = torch.randn_like(out)
    with torch.no_grad():
        saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": out}
        grads = torch_npu.npu_fusion_attention_grad(*inputs, dy, 4, "BNSD", **saved, **state)
    for got, want in zip(grads[:3], torch.autograd.grad(out, inputs, dy), strict=True):
        close(got, want.cpu(), 1e-4)


def test_a_low_sink_leaves_a_row_without_keys_at_zero(npu, close):
    inputs, sink, hidden = heads(), torch.tensor([-200.0, -torch.inf, 0.0, 1.0]), band(5, 9, 99, -1)
    out = torch_npu.npu_fusion_attention(*npu(inputs), 4, "BNSD", atten_mask=npu(hidden), sink=npu(sink))[0]
    close(out, attention(*inputs, 1.0, hidden, sink=sink.double())[0])


def drop(q, k, v):
    return torch_npu.npu_fusion_attention(q, k, v, 4, "BNSD", keep_prob=0.5)


def explicit_gradient(q, k, v, dy, out, largest, total, _, seed, offset, count):
    saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": out, "seed": seed, "offset": offset}
    return torch_npu.npu_fusion_attention_grad(q, k, v, dy, 4, "BNSD", keep_prob=0.5, numels=count, **saved)[:3]


class ExplicitAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        *tensors, ctx.seed, ctx.offset, ctx.count = drop(*inputs)
        ctx.save_for_backward(*inputs, *tensors)
        return tensors[0]

    @staticmethod
    def backward(ctx, dy):
        return explicit_gradient(*ctx.saved_tensors[:3], dy, *ctx.saved_tensors[3:], ctx.seed, ctx.offset, ctx.count)


@pytest.mark.parametrize("gradient", ["explicit", "explicit, of a call that learns", "in the graph", "autograd"])
def test_compiled_dropout_draws_and_differentiates_as_eager_does(npu, close, gradient):
    from mindiesd.compilation import MindieSDBackend

    function = {"in the graph": lambda *x: [ExplicitAttention.apply(*x)], "autograd": lambda *x: drop(*x)[:1]}
    compiled = torch.compile(function.get(gradient, drop), backend=MindieSDBackend(), fullgraph=True)
    inputs, dy = npu((learned(heads()), torch.randn(2, 4, 5, 16)))
    torch.manual_seed(7)
    expected = [drop(*inputs)[0] for _ in range(2)]
    torch.manual_seed(7)
    for out in expected:
        with torch.set_grad_enabled(gradient != "explicit"):
            results = compiled(*inputs)
        close(results[0], out.cpu())
        with torch.no_grad():
            explicit = gradient not in function
            grads = explicit_gradient(*inputs, dy, *results) if explicit else torch.autograd.grad(results, inputs, dy)
        for got, want in zip(grads, torch.autograd.grad(out, inputs, dy), strict=True):
            close(got, want.cpu(), 1e-4)


def test_the_seed_of_a_captured_call_is_refused(npu):
    inputs, graph = npu(heads()), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        results = drop(*inputs)
    graph.replay()
    with pytest.raises(RuntimeError, match="use npu_fusion_attention_v3"):
        explicit_gradient(*inputs, results[0], *results)


def test_each_set_of_lengths_has_a_plan(npu, close):
    inputs = [x[0].transpose(0, 1) for x in heads(1, 7, 11)]
    on_npu = npu(inputs)
    for query_ends, key_ends in (([3, 7], [5, 11]), ([2, 7], [9, 11]), ([3, 7], [5, 11])):
        lengths = {"actual_seq_qlen": query_ends, "actual_seq_kvlen": key_ends}
        parts = per_sequence(*inputs, query_ends, key_ends, lambda *_: None)
        out, *_ = torch_npu.npu_fusion_attention(*on_npu, 4, "TND", **lengths)
        close(out, torch.cat([part[0] for part in parts], 1).transpose(0, 1))
    assert plan_call(torch.ops.npu.npu_fusion_attention.default, (*on_npu, 4, "TND"), lengths) is not None

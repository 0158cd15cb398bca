"""Dense, variable-length and sparse attention against float64 formulas."""

import itertools
import math

import pytest
import torch
from mindiesd import attention_forward, attention_forward_varlen, sparse_attention
from mindiesd.utils import ParametersInvalid

from foothill.card import chips

BLOCK = 128


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def exact(q, k, v, visible=None, scale=None):
    """BNSD in float64. A query that sees no key gives zeros."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (scale or q.shape[-1] ** -0.5)
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    return scores.softmax(-1).nan_to_num() @ v


def operands(batch, heads, queries, keys=None, key_heads=None):
    q = torch.randn(batch, heads, queries, 16).half()
    return q, *torch.randn(2, batch, key_heads or heads, keys or queries, 16).half()


def on_npu(*tensors):
    return [tensor.npu() for tensor in tensors]


def assert_close(got, want):
    assert got.dtype == torch.float16
    torch.testing.assert_close(got.cpu().double(), want, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("mask_shape", [None, (9, 12), (2, 9, 12), (2, 1, 9, 12), (1, 4, 9, 12)])
@pytest.mark.parametrize("options", [{}, {"fused": False}, {"opt_mode": "static", "head_first": True}])
def test_dense(mask_shape, options):
    q, k, v = operands(2, 4, 9, 12, key_heads=2)
    mask = visible = None
    if mask_shape:
        mask = torch.rand(mask_shape) < 0.6
        mask[..., 0] = True
        mask, visible = mask.npu(), mask[:, None] if mask.ndim == 3 else mask
    layout = (lambda x: x) if options.get("head_first") else (lambda x: x.transpose(1, 2))
    got = attention_forward(*on_npu(*map(layout, (q, k, v))), mask, 0.4, **options)
    assert_close(layout(got), exact(q, k, v, visible, 0.4))


def test_laser_attention_obeys_the_mask(kernels_run):
    q, k, v = operands(1, 1, 2048)
    visible = (torch.arange(2048) < 100).expand(2048, -1)
    options = {"opt_mode": "manual", "op_type": "ascend_laser_attention", "head_first": True}
    assert_close(attention_forward(*on_npu(q, k, v, visible), **options), exact(q, k[:, :, :100], v[:, :, :100]))
    assert "attention" in kernels_run


def test_runtime_mode_falls_back_on_plain_torch():
    q, k, v = operands(1, 2, 5)
    assert_close(attention_forward(q, k, v, head_first=True), exact(q, k, v))


def test_kernels_that_the_card_lacks_are_refused(monkeypatch):
    q, k, v = on_npu(*operands(1, 2, 5))
    with pytest.raises(ParametersInvalid, match="dtype for prompt_flash_attn"):
        attention_forward(q.float(), k.float(), v.float(), opt_mode="static")
    with chips.use("310p"), pytest.raises(ParametersInvalid, match="op_type must be one of 'prompt_flash_attn', but"):
        attention_forward(q, k, v, opt_mode="manual")
    with pytest.raises(ParametersInvalid, match="attn_mask must be"):
        attention_forward(q, k, v, torch.ones(1, 1, 1, 5).npu(), head_first=True)
    with pytest.warns(UserWarning, match="no option 'is_causal'"):
        attention_forward(q, k, v, is_causal=True)
    monkeypatch.setenv("MINDIE_SD_FA_TYPE", "other")
    with pytest.raises(ParametersInvalid, match="MINDIE_SD_FA_TYPE"):
        attention_forward(q, k, v, opt_mode="manual")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", [list, torch.tensor, lambda offsets: list(torch.tensor(offsets))])
def test_variable_lengths(causal, form):
    query_offsets, key_offsets = [0, 3, 3, 10, 14], [0, 6, 7, 14, 16]
    q, k, v = operands(1, 4, 14, 16, key_heads=2)
    visible = torch.zeros(14, 16, dtype=torch.bool)
    for (a, b), (c, d) in zip(itertools.pairwise(query_offsets), itertools.pairwise(key_offsets), strict=True):
        visible[a:b, c:d] = torch.ones(b - a, d - c).tril((d - c) - (b - a) if causal else 99).bool()
    packed = on_npu(*(x[0].transpose(0, 1) for x in (q, k, v)))
    got = attention_forward_varlen(*packed, form(query_offsets), form(key_offsets), causal=causal)
    assert_close(got.transpose(0, 1)[None], exact(q, k, v, visible))


@pytest.mark.parametrize(
    ("offsets", "options", "message"),
    [
        ([4, 8], {}, "must rise from 0"),
        ([0, 9], {}, "must rise from 0"),
        ([0, 4, 8], {}, "has 2 sequences"),
        ([0, 8], {"softcap": 30.0}, "softcap=30.0"),
        ([0, 8], {"dropout_p": 0.1}, "dropout_p"),
    ],
)
def test_bad_variable_lengths(offsets, options, message):
    x = torch.ones(8, 1, 16).npu()
    with pytest.raises(ParametersInvalid, match=message):
        attention_forward_varlen(x, x, x, offsets, [0, 8], **options)


def patch_order(shape, text, tokens):
    if shape is None:
        return [*range(text, tokens), *range(text)]
    frames, height, width = shape
    tall, wide = height // 8 * 8, width // 8 * 8

    def place(token):
        t, y, x = token // (height * width), token // width % height, token % width
        if t == 0 and (tall, wide) != (height, width):
            return t, 0, y, x
        return (t, 1, y, x) if y >= tall else (t, 2, y, x) if x >= wide else (t, 0, y // 8, x // 8, y, x)

    return [text + token for token in sorted(range(frames * height * width), key=place)] + list(range(text))


def rain_fusion_visibility(q, k, shape, text, sparsity):
    tokens = q.shape[2]
    blocks = torch.tensor(patch_order(shape, text, tokens)).split(BLOCK)
    first_frame = range(text, text + (shape[1] * shape[2] if shape else 0))
    protected = {i for i, block in enumerate(blocks) if any(t < text or t in first_frame for t in block.tolist())}
    visible = torch.zeros(*q.shape[:3], tokens, dtype=torch.bool)
    for b, n, (row, block) in itertools.product(range(q.shape[0]), range(q.shape[1]), enumerate(blocks)):
        scores = torch.stack([q[b, n, block].double().mean(0) @ k[b, n, other].double().mean(0) for other in blocks])
        best = scores.argsort(descending=True)[: math.ceil(len(blocks) * (1 - sparsity))].tolist()
        for column in range(len(blocks)) if row in protected else {*best, *protected}:
            visible[b, n, block[:, None], blocks[column]] = True
    return visible


@pytest.mark.parametrize(
    ("shape", "text", "tokens", "layout"),
    [((6, 8, 16), 0, 768, "BNSD"), ((7, 9, 11), 90, 783, "BSND"), (None, 0, 700, "BNSD"), ((40, 3, 5), 5, 605, "BNSD")],
)
def test_rain_fusion_chooses_blocks_for_each_sample(shape, text, tokens, layout):
    q, k, v = operands(2, 2, tokens)
    visible = rain_fusion_visibility(q, k, shape, text, 0.7)
    assert not visible.all()
    assert not torch.equal(visible[0], visible[1])
    arrange = (lambda x: x) if layout == "BNSD" else (lambda x: x.transpose(1, 2))
    options = {"head_num": 2, "input_layout": layout, "txt_len": text, "latent_shape_q": shape, "sparsity": 0.7}
    got = sparse_attention(*on_npu(*map(arrange, (q, k, v))), sparse_type="rf_v2", **options)
    assert_close(arrange(got), exact(q, k, v, visible))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"cdf_threshold": 0.5}, [0, 3, 5]),
        ({"cdf_threshold": 0.95, "keep_sink": False, "keep_recent": False}, [1, 3]),
        ({"sparsity": 0.8, "keep_sink": False}, [3, 5]),
        ({"sparsity": 0.6, "keep_recent": False}, [0, 1, 3]),
    ],
)
def test_ada_bsa_keeps_the_heaviest_blocks(options, kept, kernels_run):
    q, k, v = operands(1, 2, 300, 700, key_heads=1)
    q, k = q / 4, k / 4
    q[..., 0], k[..., 0] = 4, 0
    k[:, :, 3 * BLOCK : 4 * BLOCK, 0], k[:, :, BLOCK : 2 * BLOCK, 0] = 6, 5
    v = v + (torch.arange(700) // BLOCK * 4)[:, None]  # so that even a light block shows in the result
    got = sparse_attention(*on_npu(q, k, v), head_num=2, sparse_type="ada_bsa", **options)
    assert_close(got, exact(q, k, v, torch.isin(torch.arange(700) // BLOCK, torch.tensor(kept))))
    assert {"mindiesd::attend_blocks", "attention"} <= set(kernels_run)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sparse_type", [None, "rf_v3", "ada_bsa"])
def test_sparse_attention_obeys_masks(sparse_type, causal):
    q, k, v = operands(2, 2, 394)
    mask = torch.rand(2, 1, 394, 394) < 0.5
    # A sparsity so small that no block is dropped, though the blocks are chosen one by one.
    options = {"txt_len": 10, "latent_shape_q": (3, 8, 16), "sparsity": 1e-6, "sparse_type": sparse_type}
    got = sparse_attention(*on_npu(q, k, v, mask), is_causal=causal, head_num=2, **options)
    assert_close(got, exact(q, k, v, mask.tril() if causal else mask))


@pytest.mark.parametrize("sparse_type", ["rf_v2", "ada_bsa"])
def test_a_causal_query_sees_itself_and_nothing_later(sparse_type):
    q, k, _ = operands(1, 1, 640)
    options = {"latent_shape_q": (5, 8, 16), "sparsity": 1.0, "keep_sink": False, "sparse_type": sparse_type}
    weights = sparse_attention(*on_npu(q, k, torch.eye(640).half()[None, None]), is_causal=True, **options)[0, 0].cpu()
    assert weights.diagonal().min() > 0
    assert not weights.triu(1).any()
    assert (weights.tril() == 0).sum() > (torch.ones(640, 640).tril() == 0).sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head_num": 3}, "head_num is 3"),
        ({"sparsity": 1.5}, "sparsity"),
        ({"block_size": 0}, "block_size"),
        ({"txt_len": 500}, "txt_len"),
        ({"latent_shape_q": (2, 8, 8)}, "latent_shape_q"),
        ({"input_layout": "TND"}, "input_layout"),
    ],
)
def test_bad_sparse_arguments(options, message):
    with pytest.raises(ParametersInvalid, match=message):
        sparse_attention(*on_npu(*operands(1, 1, 256)), sparse_type="rf_v2", **options)


def test_operators_are_well_formed():
    q, k, v = on_npu(*(x.float() for x in operands(1, 2, 6)))
    ops, row = torch.ops.mindiesd, q[0, :, 0].clone()
    for op, arguments in [
        (ops.muls_add, (q, k, 0.5)),
        (ops.layernorm, (q, [16], row[0].clone())),
        (ops.adaln, (q[0], row, row)),
        (ops.attention, (q, k, v, "BSND", 0.3)),
        (ops.packed_attention, (q[0], k[0], v[0], [1, 2], [1, 2], 0.3, True)),
        (ops.attend_blocks, (q, k, v, torch.ones(1, 2, 1, 1, dtype=torch.bool).npu(), 128, 0.3)),
        (ops.round_to_float8, (q.half(), 4)),
    ]:
        torch.library.opcheck(op.default, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("fused", [True, False])
def test_a_query_that_sees_no_key_gives_zeros(fused):
    q, k, v = operands(1, 2, 5)
    visible = torch.ones(5, 5, dtype=torch.bool).tril(-1)
    assert_close(attention_forward(*on_npu(q, k, v, visible), fused=fused, head_first=True), exact(q, k, v, visible))

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_npu  # noqa: F401
from mindiesd.compilation import MindieSDBackend
from torch.nn import functional

import foothill
from foothill.kernel import language as tl
from foothill.ops.registry import LOWERINGS, Epilogue, load_lowerings
from foothill.runtime.replay import Replay
from foothill.runtime.tape import TapeBuilder

aten = torch.ops.aten
FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
KERNELS = {"matmul", "inner_products", "outer_products", "partial_products"}


def on_npu(function, *args, **kwargs):
    """The result on the CPU, with every stride kept on the way there, after a check that our kernel made it."""

    def move(arg):
        if not isinstance(arg, torch.Tensor):
            return arg
        whole = arg.new_empty(0).set_(arg.untyped_storage())
        return whole.npu().as_strided(arg.shape, arg.stride(), arg.storage_offset())

    moved = [move(arg) for arg in args]
    with torch.autograd.profiler.profile() as profile:
        result = function(*moved, **kwargs)
    assert not result.numel() or KERNELS & {event.name for event in profile.function_events}
    return result.cpu()


def whole_numbers(shape, dtype, layout="rows"):
    """Sums of these are exact, so only the last rounding is left. They lie among NaN, which no sum may take in."""
    if layout == "columns":
        return whole_numbers((*shape[:-2], shape[-1], shape[-2]), dtype).mT
    if layout == "overlapping":
        return torch.randint(-3, 4, (3 * sum(shape) + 1,)).to(dtype).as_strided(shape, (3, 3, 1)[-len(shape) :])
    step = 3 if layout == "strided" else 1
    around = torch.full((*shape[:-1], step * shape[-1] + 3), torch.nan, dtype=dtype)
    return around[..., 1 : 1 + step * shape[-1] : step].copy_(torch.randint(-3, 4, shape))


def size(choose):
    return choose.choice([choose.randint(1, 5), choose.randint(6, 20), choose.randint(21, 150)])


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("right_layout", ["rows", "columns"])
def test_products_of_any_size(dtype, right_layout):
    torch.manual_seed(0)
    choose = random.Random(0)
    sizes = [(0, 3, 4), (3, 0, 4), (5, 7, 0), (1, 1, 3000), (530, 70, 1100), (3, 700, 300), (9, 700, 300), (90, 2, 900)]
    sizes += [(70, 33, 1), (7, 9, 1500), (13, 5, 200), (12, 1, 9001), (5, 11, 8200)]
    for rows, columns, depth in sizes + [(size(choose), size(choose), size(choose)) for _ in range(25)]:
        left = whole_numbers((rows, depth), dtype, choose.choice(["rows", "columns", "overlapping"]))
        right, bias = whole_numbers((depth, columns), dtype, right_layout), whole_numbers((columns,), dtype)
        expected = torch.addmm(bias.double(), left.double(), right.double()).to(dtype)
        assert torch.equal(on_npu(torch.addmm, bias, left, right), expected), (rows, columns, depth)


@pytest.mark.parametrize(
    ("function", "shapes", "scales"),
    [
        (torch.mm, [(20, 33), (33, 70)], {}),
        (torch.bmm, [(3, 20, 33), (3, 33, 70)], {}),
        (torch.matmul, [(2, 1, 20, 33), (3, 33, 70)], {}),
        (torch.baddbmm, [(20, 1), (3, 20, 33), (3, 33, 70)], {"alpha": 0.5, "beta": -2}),
        (torch.addbmm, [(20, 70), (3, 20, 33), (3, 33, 70)], {"alpha": 2}),
        (torch.Tensor.addmm_, [(20, 16), (20, 33), (33, 16)], {"beta": 3}),
        (torch.mv, [(20, 133), (133,)], {}),
        (torch.addmv, [(), (20, 133), (133,)], {"beta": 2}),
        (functional.linear, [(2, 10, 33), (70, 33), (70,)], {}),
        (lambda a, b: torch.mm(a, b, out=a.new_empty(70, 25).t()[:20]), [(20, 33), (33, 70)], {}),
    ],
)
def test_every_operator(function, shapes, scales):
    torch.manual_seed(0)
    args = [torch.randint(-3, 4, shape).half() for shape in shapes]
    assert torch.equal(on_npu(function, *args, **scales), function(*(arg.double() for arg in args), **scales).half())


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.mm, [(20, 33), (33, 70)]),
        (torch.matmul, [(3, 20, 33), (3, 33, 70)]),
        (torch.addmm, [(20, 70), (20, 33), (33, 70)]),
        (torch.addbmm, [(20, 70), (3, 20, 33), (3, 33, 70)]),
        (torch.addmv, [(20,), (20, 133), (133,)]),
    ],
)
def test_an_out_that_needs_resizing_or_is_an_input(function, shapes):
    torch.manual_seed(0)
    args = [torch.randint(-3, 4, shape).half() for shape in shapes]
    expected = function(*(arg.double() for arg in args)).half()

    def into(out, *moved):
        assert function(*moved, out=out) is out
        return out

    assert torch.equal(on_npu(into, torch.empty(0).half(), *args), expected)
    assert torch.equal(on_npu(into, torch.empty_like(expected), *args), expected)
    with pytest.warns(UserWarning, match="was resized"):
        assert torch.equal(on_npu(into, torch.empty(2).half(), *args), expected)
    with pytest.raises(RuntimeError, match="dtype"):
        on_npu(into, torch.empty(0), *args)
    if len(args) == 3:
        assert torch.equal(on_npu(lambda *moved: into(moved[0], *moved), *args), expected)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_many_short_rows(dtype):
    left, right = whole_numbers((2, 2051, 5), dtype), whole_numbers((2, 5, 7), dtype)
    assert torch.equal(on_npu(torch.bmm, left, right), (left.double() @ right.double()).to(dtype))


def test_operands_with_no_dense_axis():
    left, right = (whole_numbers(shape, torch.bfloat16, "strided") for shape in [(19, 35), (35, 67)])
    assert torch.equal(on_npu(torch.mm, left, right), (left.double() @ right.double()).bfloat16())


@foothill.ignore("cpu-fallback")
def test_int8_products_are_exact():
    torch.manual_seed(0)
    for rows, columns, depth in [(1, 70, 131), (40, 3, 9), (13, 65, 256), (13, 65, 261), (33, 130, 2300)]:
        left, right = (torch.randint(-128, 128, (count, depth), dtype=torch.int8) for count in (rows, columns))
        assert torch.equal(on_npu(torch._int_mm, left, right.t()), (left.double() @ right.double().t()).int())


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("rows", [2, 20])
def test_nan_and_infinity_reach_only_their_own_sums(dtype, rows):
    left, right = whole_numbers((rows, 67), dtype), whole_numbers((67, 21), dtype, "columns")
    left[1, 66], right[0, 20], right[66, 3] = torch.inf, torch.nan, 0
    bias = torch.zeros(21, dtype=dtype)
    expected = (left.double() @ right.double()).to(dtype)
    torch.testing.assert_close(on_npu(torch.addmm, bias, left, right), expected, rtol=0, atol=0, equal_nan=True)


def test_a_scale_of_zero_hides_nan():
    ones, spoilt = torch.ones(20, 20), torch.full((20, 20), torch.nan)
    assert torch.equal(on_npu(torch.addmm, spoilt, ones, ones, beta=0), 20 * ones)
    assert torch.equal(on_npu(torch.addmm, ones, spoilt, ones, alpha=0), ones)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("columns", [3, 70])
def test_a_row_has_the_same_bits_from_16_rows_up_and_with_gradients(dtype, columns):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape).to(dtype).npu() for shape in [(600, 1100), (columns, 1100), (columns,)])
    whole = functional.linear(x, weight, bias)
    for rows in (16, 20, 64):
        assert torch.equal(functional.linear(x[:rows], weight, bias), whole[:rows])
    assert torch.equal(functional.linear(x[None], weight.requires_grad_(), bias)[0], whole)


def test_a_long_sum_stays_accurate():
    torch.manual_seed(0)
    left, right = torch.rand(16, 100_000), torch.rand(100_000, 16)
    torch.testing.assert_close(
        on_npu(torch.mm, left, right).double(), left.double() @ right.double(), rtol=2e-6, atol=0
    )


def test_bad_arguments_get_torchs_errors():
    ones = torch.ones(3, 4, device="npu")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ones @ ones
    with pytest.raises(RuntimeError, match="dtype"):
        ones @ ones.t().half()
    with pytest.raises(RuntimeError, match="size"):
        torch.addmm(ones, ones, ones.t())


def scaled_relu_plus(total, residual, scale):
    return tl.maximum(total, 0) * scale + residual


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("rows", [1, 50])
def test_a_weight_is_packed_once_and_again_when_it_changes(dtype, rows):
    torch.manual_seed(0)
    load_lowerings()
    shapes = [(130,), (rows, 1101), (130, 1101), (rows, 130)]
    bias, x, weight, residual = tensors = [whole_numbers(shape, dtype).npu() for shape in shapes]
    tape = TapeBuilder()
    views = [tape.input(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]
    views[2].slot.is_weight = True
    options = {"out": tape.empty(torch.float32, (rows, 130)), "epilogue": Epilogue(scaled_relu_plus, (views[3], 0.5))}
    out = LOWERINGS[aten.addmm.default](tape, *views[:2], views[2].permute((1, 0)), **options)
    replay = Replay(tape.finish([out]), "npu")
    for changes, packs in [(False, True), (False, False), (True, True)]:
        if changes:
            weight.data.neg_()
        with torch.autograd.profiler.profile() as profile:
            (got,) = replay(*tensors)
        assert ("pack_panels" in {event.name for event in profile.function_events}) == packs
        expected = functional.linear(*(tensor.cpu().double() for tensor in (x, weight, bias))).relu() / 2
        assert torch.equal(got.cpu().double(), expected + residual.cpu())


def test_every_instruction_set():
    script = Path(__file__).with_name("on_every_instruction_set.py")
    finished = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    assert len(finished.stdout.splitlines()) == 6 and " ran" in finished.stdout
    if os.environ.get("FOOTHILL_TEST_NEON"):
        assert "neon compiled" not in finished.stdout, "running NEON code needs qemu-aarch64 and ld.lld"


@foothill.ignore("cpu-fallback")
def test_a_graph_scales_an_int8_product_in_its_epilogue():
    torch.manual_seed(0)
    x, weight = (torch.randint(-128, 128, (count, 131), dtype=torch.int8) for count in (20, 70))
    scale = torch.rand(70)
    compiled = torch.compile(lambda x, weight, scale: torch._int_mm(x, weight.t()) * scale, backend=MindieSDBackend())
    moved = [tensor.npu() for tensor in (x, weight, scale)]
    compiled(*moved)
    with torch.autograd.profiler.profile() as profile:
        got = compiled(*moved)
    assert {"matmul", "fused"} & {event.name for event in profile.function_events} == {"matmul"}
    assert torch.equal(got.cpu(), (x.double() @ weight.double().t()).float() * scale)


@torch.no_grad()
@foothill.ignore("cpu-fallback")
def test_torchs_fused_transformer_layer_multiplies_float16_as_float32():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval().half().float()
    x, hidden = torch.randn(2, 20, 64).half(), torch.arange(20).expand(2, -1) > 15
    calls = [
        lambda x, hidden: layer(x, src_key_padding_mask=hidden),
        lambda x, hidden: layer.self_attn(x, x, x, key_padding_mask=hidden),
        lambda x, _: layer.self_attn(x, x, x, need_weights=False)[0],
    ]
    if torch.__version__ < "2.13":  # it has no shape function for the whole layer, which so stays in float16
        del calls[0]
    expected = [torch.utils._pytree.tree_map(torch.Tensor.half, call(x.float(), hidden)) for call in calls]
    layer.half().npu()
    got = [call(x.npu(), hidden.npu()) for call in calls]
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)

"""The norms, rotary embedding and activations against float64 formulas, and the package's surface."""

import copy
import importlib
import pickle
import subprocess
import sys

import mindiesd
import pytest
import torch
import torch.nn.functional as F
from mindiesd import RMSNorm, fast_layernorm, get_activation_layer, layernorm_scale_shift, rotary_position_embedding
from mindiesd.layers import muls_add
from mindiesd.utils import ConfigError, ParametersInvalid
from torch import nn

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_rounded(got, want, dtype):
    """As close as one rounding of the exact result."""
    assert got.device.type == "npu"
    assert got.dtype == dtype
    torch.testing.assert_close(got.cpu().double(), want, rtol=torch.finfo(dtype).eps, atol=1e-5)


def layer_norm(width, **options):
    norm = nn.LayerNorm(width, **options)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm


@pytest.mark.parametrize("dtype", DTYPES)
def test_rms_norm(dtype):
    norm, x = RMSNorm(40, eps=0.1), torch.randn(3, 5, 40).to(dtype)
    nn.init.normal_(norm.weight)
    want = x.double() / (x.double().square().mean(-1, keepdim=True) + 0.1).sqrt() * norm.weight.double()
    assert_rounded(norm.npu()(x.npu()), want, dtype)
    assert_rounded(norm(x.npu(), if_fused=False), want, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
def test_fast_layernorm(dtype):
    norm, x = layer_norm([5, 24], eps=0.01), torch.randn(3, 5, 24).to(dtype)
    want = copy.deepcopy(norm).double()(x.double())
    assert_rounded(fast_layernorm(norm.npu(), x.npu(), impl_mode=1), want, dtype)


@pytest.mark.parametrize(
    ("dtype", "options", "scale_shape", "shift_shape"),
    [
        (torch.float32, {}, (2, 24), (2, 24)),
        (torch.bfloat16, {"elementwise_affine": False}, (2, 1, 24), (2, 24)),
        (torch.float16, {"bias": False}, (2, 24), (2, 7, 24)),
    ],
)
def test_layernorm_scale_shift(dtype, options, scale_shape, shift_shape):
    norm = layer_norm(24, **options)
    x, scale, shift = (torch.randn(shape).to(dtype) for shape in ((2, 7, 24), scale_shape, shift_shape))
    exact = copy.deepcopy(norm).double()
    want = exact(x.double()) * (1 + scale.double().view(2, -1, 24)) + shift.double().view(2, -1, 24)
    torch.testing.assert_close(layernorm_scale_shift(exact, x.double(), scale.double(), shift.double(), False), want)
    assert_rounded(layernorm_scale_shift(norm.npu(), x.npu(), scale.npu(), shift.npu()), want, dtype)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("head_first", [True, False])
@pytest.mark.parametrize("mode", ["rotated_half", "rotated_interleaved"])
def test_rotary_embedding_multiplies_by_complex_numbers(mode, head_first, fused):
    x, angles = torch.randn(2, 3, 5, 8).bfloat16(), torch.randn(5, 4)
    first, second = (slice(0, 4), slice(4, 8)) if mode == "rotated_half" else (slice(0, 8, 2), slice(1, 8, 2))
    turned = torch.complex(x[..., first].double(), x[..., second].double()) * torch.exp(1j * angles.double())
    want, table = torch.empty(x.shape, dtype=torch.float64), torch.empty(5, 8)
    want[..., first], want[..., second] = turned.real, turned.imag
    table[:, first] = table[:, second] = angles
    if not head_first:
        x, want = x.transpose(1, 2), want.transpose(1, 2)
    got = rotary_position_embedding(x.npu(), table.cos().npu(), table.sin().npu(), mode, head_first, fused)
    assert_rounded(got, want, torch.bfloat16)


@pytest.mark.parametrize("dtype", DTYPES)
def test_muls_add(dtype):
    x, y = torch.randn(2, 5, 33).to(dtype)
    for scale in (1.5, -0.3):
        assert_rounded(muls_add(x.npu(), y.npu(), scale), x.double() * scale + y.double(), dtype)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("SiLU", lambda x: x * x.sigmoid()),
        ("swish", lambda x: x * x.sigmoid()),
        ("mish", lambda x: x * F.softplus(x).tanh()),
        ("relu", lambda x: x.clamp(min=0)),
        ("gelu", lambda x: x * torch.special.ndtr(x)),
        ("GELU-tanh", lambda x: F.gelu(x, approximate="tanh")),
        ("gelu-fast", lambda x: x * (1.702 * x).sigmoid()),
    ],
)
def test_activations(name, formula):
    x = torch.linspace(-4, 4, 50)
    assert_rounded(get_activation_layer(name)(x.npu()), formula(x.double()), torch.float32)


def test_the_layers_run_as_fused_kernels(kernels_run):
    x, row, table = (torch.randn(shape).bfloat16().npu() for shape in ((2, 7, 24), (2, 24), (7, 24)))
    norm, rms = nn.LayerNorm(24).npu(), RMSNorm(24).npu()
    layernorm_scale_shift(norm, x, row, row)
    fast_layernorm(norm, x)
    rms(x)
    rotary_position_embedding(x[:, :, None], table, table)
    muls_add(x, x, 0.5)
    assert list(kernels_run).count("fused") >= 5
    assert not {f"torch:aten::{name}" for name in ("mul", "add", "native_layer_norm", "stack")} & set(kernels_run)


def test_gradients():
    def gradients(device, dtype, fused):
        torch.manual_seed(1)
        norm = layer_norm(8).to(device, dtype)
        inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in ((2, 3, 8), (2, 8), (2, 3, 8))]
        out = layernorm_scale_shift(norm, *inputs, fused=fused) * fast_layernorm(norm, inputs[0], fused=fused)
        loss = muls_add(out, inputs[2], 0.5).square().sum()
        return [gradient.cpu().double() for gradient in torch.autograd.grad(loss, [*inputs, *norm.parameters()])]

    want = gradients("cpu", torch.float64, False)
    torch.testing.assert_close(gradients("npu", torch.float32, True), want, rtol=1e-3, atol=1e-3)


def test_the_layers_trace_to_one_graph_of_fused_operators():
    targets = set()

    def backend(graph, inputs):
        targets.update(str(node.target) for node in graph.graph.nodes)
        return graph

    norm, rms, gelu = nn.LayerNorm(16).npu(), RMSNorm(8).npu(), get_activation_layer("gelu-fast")

    def block(x, scale, table):
        y = fast_layernorm(norm, layernorm_scale_shift(norm, x, scale, scale)).unflatten(-1, (2, 8))
        q = rotary_position_embedding(rms(y), table, table)
        return muls_add(gelu(mindiesd.attention_forward(q, q, y)).flatten(2), x, 0.5)

    inputs = [torch.randn(shape).npu() for shape in ((1, 5, 16), (1, 16), (5, 8))]
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(block, backend=backend, fullgraph=True)(*inputs), block(*inputs))
    assert targets >= {f"mindiesd.{name}.default" for name in ("adaln", "layernorm", "attention", "muls_add")}
    assert targets >= {f"npu.npu_{name}.default" for name in ("rms_norm", "rotary_mul", "fast_gelu")}


X, ROW = torch.ones(2, 3, 8), torch.ones(2, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RMSNorm(8)(torch.ones(8)), "hidden_states"),
        (lambda: fast_layernorm(nn.LayerNorm(8), X, impl_mode=2), "float16"),
        (lambda: fast_layernorm(nn.ReLU(), X), "norm must be of type LayerNorm"),
        (lambda: layernorm_scale_shift(nn.LayerNorm(8), X, ROW, X[:, :2]), "shift must be"),
        (lambda: layernorm_scale_shift(nn.LayerNorm([3, 8]), X, ROW, ROW), "last dimension"),
        (lambda: rotary_position_embedding(X[None], ROW.T, ROW.T), r"must be \[S, D\]"),
        (lambda: rotary_position_embedding(X[None], ROW, ROW, "half"), "rotated_mode"),
        (lambda: get_activation_layer("geglu"), "'geglu'"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ParametersInvalid, match=message):
        call()


def test_a_fused_layer_refuses_a_cpu_tensor():
    with pytest.raises(RuntimeError, match="x must be on an npu device"):
        layernorm_scale_shift(nn.LayerNorm(8), X, ROW, ROW)


def test_an_exception_keeps_its_message_between_processes():
    error = pickle.loads(pickle.dumps(ConfigError("why")))
    assert str(error) == error.message == "[MIE06E000002] Config parameter err. why"


@pytest.mark.parametrize("name", ["mindiesd.share_memory", "mindiesd.eplb.dispatcher"])
def test_unbuilt_modules_say_so(name):
    with pytest.raises(ImportError, match=f"foothill does not implement {name.removesuffix('.dispatcher')}"):
        importlib.import_module(name)


def test_importing_the_package_loads_nothing_heavy():
    program = "import sys, mindiesd; print(*sys.modules); mindiesd.layers.muls_add, mindiesd.quantize"
    modules = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout.split()
    assert "mindiesd.cache_agent" in modules
    assert not {"foothill.fused", "llvmlite", "safetensors", "torch._dynamo"} & set(modules)

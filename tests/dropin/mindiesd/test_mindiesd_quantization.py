"""`quantize`, from files that the tests write, against float64 formulas."""

import contextvars
import json
import math

import pytest
import torch
import torch.distributed as dist
from mindiesd import TimestepManager, TimestepPolicyConfig, quantize
from mindiesd.quantization.layer import WeightQuantLinear
from mindiesd.utils import ConfigError, ParametersInvalid
from safetensors.torch import save_file
from torch import nn

from foothill.card import chips

IN, OUT = 128, 24
FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def export(folder, algorithm, tensors, smoothing=None, suffix=""):
    """Describe layer "0", and return the description's path."""
    prefix = "0" if smoothing is None else "0.linear"
    stored = {f"{prefix}.{name}": tensor.contiguous() for name, tensor in tensors.items()}
    if smoothing is not None:
        stored["0.div.mul_scale"] = smoothing
    save_file(stored, folder / f"quant_model_weight_{algorithm.lower()}{suffix}.safetensors")
    entries = {"model_quant_type": algorithm, "version": "1.0.0", "metadata": {}, "1.weight": "FLOAT"}
    path = folder / f"quant_model_description{suffix}.json"
    path.write_text(json.dumps(entries | dict.fromkeys(stored, algorithm)))
    return path


def linear(bias=True, inputs=IN):
    return nn.Sequential(nn.Linear(inputs, OUT, bias))


def integers(bits, groups=1):
    """Tensors whose scales every dtype holds exactly."""
    return {
        "weight": torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (OUT, IN), dtype=torch.int8),
        "weight_scale": torch.randint(1, 16, (OUT, groups)) / 2 ** (bits + 5),
        "weight_offset": torch.zeros(OUT, groups),
        "bias": torch.randn(OUT).bfloat16().float(),
    }


def dequantised(tensors):
    return tensors["weight"] * tensors["weight_scale"].double().repeat_interleave(
        IN // tensors["weight_scale"].shape[1], 1
    )


def per_token(x, bits):
    scale = x.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    return (x / scale).round() * scale


def smoothing():
    return 2.0 ** torch.randint(-2, 2, (IN,))


def assert_near(got, want, dtype=torch.bfloat16):
    assert got.dtype == dtype
    assert got.shape == want.shape
    assert (got.cpu().double() - want).norm() < 0.01 * want.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("algorithm", "bits", "groups"),
    [
        ("W8A16", 8, 1),
        ("W4A16", 4, 1),
        ("W8A16_GPTQ", 8, 4),
        ("W4A16_AWQ", 4, 2),
        ("W8A8_DYNAMIC", 8, 1),
        ("W4A4_DYNAMIC", 4, 1),
    ],
)
def test_integer_weights_with_bias_and_smoothing(tmp_path, algorithm, bits, groups, dtype):
    tensors, smooth, x = integers(bits, groups), smoothing(), torch.randn(2, 5, IN).half()
    model = quantize(linear(), export(tmp_path, algorithm, tensors, smooth), dtype=dtype).npu()
    rows = x.to(dtype).double() * smooth
    if "DYNAMIC" in algorithm:
        rows = per_token(rows.float(), bits).double()
    assert_near(model(x.npu()), rows @ dequantised(tensors).T + tensors["bias"], dtype)
    assert model[0].weight.nbytes == OUT * IN * bits // 8


def calibrated(tensors, input_scale, offset):
    """Static tensors, as the exporter derives them."""
    deq_scale = tensors["weight_scale"].flatten() * input_scale
    quant_bias = (tensors["bias"] / deq_scale).round() - tensors["weight"].sum(1) * offset
    return {
        "input_scale": torch.tensor([input_scale]),
        "input_offset": torch.tensor([float(offset)]),
        "deq_scale": deq_scale,
        "quant_bias": quant_bias.int(),
    }


def static_result(x, tensors, input_scale, offset):
    rows = ((x.double() / input_scale + offset).round().clamp(-128, 127) - offset) * input_scale
    return rows @ dequantised(tensors).T + tensors["bias"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_static(tmp_path, dtype):
    tensors, x = integers(8), torch.randn(7, IN).to(dtype)
    tensors |= calibrated(tensors, 1 / 128, 10)
    if dtype == torch.float16:  # exported as the bits of a float32 in an int64
        tensors["deq_scale"] = tensors["deq_scale"].view(torch.int32).long()
    model = quantize(linear().npu(), export(tmp_path, "W8A8", tensors), dtype=dtype)
    assert_near(model(x.npu()), static_result(x, tensors, 1 / 128, 10), dtype)


def test_each_static_timestep_has_its_own_calibration(tmp_path):
    tensors, x = integers(8), torch.randn(7, IN).bfloat16()
    calibrations = [(1 / 256, 0), (1 / 64, -50), (1 / 128, 10)]
    steps = [calibrated(tensors, *calibration) for calibration in calibrations]
    tensors |= {name: torch.stack([step[name] for step in steps]) for name in steps[0]}
    policy = TimestepPolicyConfig()
    policy.register(range(1, 4), "static")

    def run():
        model = quantize(linear(), export(tmp_path, "W8A8_TIMESTEP", tensors), timestep_config=policy).npu()
        for step in (None, 0):
            TimestepManager.set_timestep_idx(step)
            assert_near(model(x.npu()), per_token(x.double(), 8) @ dequantised(tensors).T + tensors["bias"])
        for step in (1, 2):
            TimestepManager.set_timestep_idx(step)
            assert_near(model(x.npu()), static_result(x, tensors, *calibrations[step]))
        TimestepManager.set_timestep_idx(3)
        with pytest.raises(ParametersInvalid, match="calibrated for 3 steps"):
            model(x.npu())

    contextvars.copy_context().run(run)


def microscaled(x, bits):
    """Values on the grid of an MX format, and the exponents of their groups."""
    groups = x.double().unflatten(-1, (-1, 32))
    exponents = groups.abs().amax(-1, keepdim=True).log2().floor() - (8 if bits == 8 else 2)
    groups = groups / 2**exponents
    if bits == 8:
        groups = groups.clamp(-448, 448).to(torch.float8_e4m3fn).double()
    else:
        distance = (groups.abs()[..., None] - FLOAT4).abs() + torch.arange(8) % 2 * 1e-9  # ties go to even codes
        groups = FLOAT4[distance.argmin(-1)] * groups.sign()
    return groups.flatten(-2), exponents[..., 0], (groups * 2**exponents).flatten(-2)


@pytest.mark.parametrize(
    ("algorithm", "bits", "inputs"), [("W8A8_MXFP8", 8, 96), ("W4A4_MXFP4", 4, IN), ("W4A4_MXFP4_DUALSCALE", 4, 1024)]
)
def test_microscaling_without_a_bias(tmp_path, algorithm, bits, inputs):
    values, exponents, weight = microscaled(torch.randn(OUT, inputs), bits)
    tensors = {"weight": values.to(torch.float8_e4m3fn), "weight_scale": (exponents + 127).to(torch.uint8)}
    x = torch.randn(6, inputs).bfloat16()
    rows = microscaled(x, bits)[2]
    if "DUAL" in algorithm:
        tensors["weight_dual_scale"] = torch.rand(OUT, 2, 1) + 0.5
        weight = weight * tensors["weight_dual_scale"][..., 0].repeat_interleave(512, 1)
        coarse = (x.float().view(6, 2, 512).abs().amax(-1) / 6).repeat_interleave(512, 1)
        rows = microscaled((x / coarse).bfloat16(), bits)[2] * coarse
    with chips.use("950"):
        model = quantize(linear(False, inputs), export(tmp_path, algorithm, tensors), use_nz="DUAL" in algorithm)
        assert_near(model.npu()(x.npu()), rows @ weight.T)


def test_float8_attention(tmp_path):
    rotation = torch.linalg.qr(torch.randn(16, 16)).Q
    path = export(tmp_path, "FP8_DYNAMIC", {"q_rot": rotation, "k_rot": rotation.clone()})
    path.write_text(json.dumps({"model_quant_type": "FP8_DYNAMIC", "0.quant_type": "FP8_DYNAMIC"}))
    q, k, v = torch.randn(3, 2, 2, 300, 16).half()

    def rounded(x, tokens):
        blocks = [(block, block.abs().amax((2, 3), keepdim=True) / 448) for block in x.float().split(tokens, 2)]
        return torch.cat([(block / scale).to(torch.float8_e4m3fn).double() * scale for block, scale in blocks], 2)

    scores = rounded(q @ rotation.half(), 128) @ rounded(k @ rotation.half(), 256).mT / math.sqrt(16)
    with chips.use("950"):
        attention = quantize(nn.Sequential(nn.Module()), path).npu()[0].fa_quant
        got = attention(*(x.transpose(1, 2).npu() for x in (q, k, v)), layout="BSND")
    assert_near(got.transpose(1, 2), scores.softmax(-1) @ rounded(v, 256), torch.float16)


@pytest.mark.parametrize("algorithm", ["W8A16", "W8A8_DYNAMIC"])
def test_formats_and_casts_of_the_model_change_no_value(tmp_path, algorithm):
    tensors, x = integers(8), torch.randn(3, IN).npu()
    tensors["weight_scale"] = torch.rand(OUT, 1)
    path = export(tmp_path, algorithm, tensors)
    want = quantize(linear(), path, dtype=torch.float16).npu()(x)
    torch.testing.assert_close(quantize(linear(), path, dtype=torch.float16, use_nz=True).npu()(x), want)
    assert torch.equal(quantize(linear(), path, dtype=torch.float16).to("npu", torch.bfloat16)(x), want)


def test_map_replaces_the_users_classes(tmp_path):
    class Projection(nn.Module):
        in_features, out_features, bias, gain = IN, OUT, torch.zeros(OUT), 3

    class Quantised(WeightQuantLinear):
        def __init__(self, in_features, out_features, gain, **options):
            super().__init__(in_features, out_features, **options)
            self.gain = gain

    model = quantize(nn.Sequential(Projection()), export(tmp_path, "W8A16", integers(8)), map={Projection: Quantised})
    assert (type(model[0]), model[0].gain) == (Quantised, 3)


def test_a_rank_suffix_takes_this_rank(tmp_path):
    path = export(tmp_path, "W8A16", integers(8), suffix="_0").with_name("quant_model_description_5.json")
    with pytest.raises(ConfigError, match="needs a process group"):
        quantize(linear(), path)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert isinstance(quantize(linear(), path)[0], WeightQuantLinear)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_description_as_editors_and_download_caches_leave_it(tmp_path, encoding):
    path = export(tmp_path, "W8A16", integers(8))
    blob = tmp_path / "blob"
    blob.write_bytes('{\r\n\t"model_quant_type": "w8a16",\r\n\t"0.weight": "W8a16 ", "note": "权重"}'.encode(encoding))
    blob.chmod(0o666)
    path.unlink()
    path.symlink_to(blob)
    assert isinstance(quantize(linear(), str(path))[0], WeightQuantLinear)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ('{"model_quant_type": "W8A16",\n"0": "W8A16",}', ConfigError, "not a JSON description.*line 2"),
        ('{"0": "W8A16"}', ParametersInvalid, "model_quant_type"),
        ('["W8A16"]', ParametersInvalid, "must be a JSON object"),
        ('{"model_quant_type": "../x"}', ParametersInvalid, "model_quant_type in"),
        ('{"model_quant_type": "W8A8"}', FileNotFoundError, "w8a8.safetensors.*there: quant_model_weight_w8a16"),
        ('{"model_quant_type": "W8A16", "0": "W8A16", "0": "FLOAT"}', ConfigError, "gives '0' twice"),
        ('{"model_quant_type": "W8A16", "0.weight": "W8A61"}', ParametersInvalid, "0.weight.*'W8A61'"),
        ('{"model_quant_type": "W8A16", "0.weight": "W4A8_AWQ"}', ParametersInvalid, "'W4A8_AWQ'"),
        ('{"model_quant_type": "W8A16", "0.weight": null}', ParametersInvalid, "0.weight.*None"),
        ('{"model_quant_type": "W8A16", "net.0.weight": "W8A16"}', ConfigError, "quantises no layer.*net.0.weight"),
        ('{"model_quant_type": "W8A16", "layers": {"0": "W8A16"}}', ConfigError, "quantises no layer"),
    ],
)
def test_bad_descriptions(tmp_path, text, error, message):
    path = export(tmp_path, "W8A16", integers(8))
    path.write_text(text)
    with pytest.raises(error, match=message):
        quantize(linear(), path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.ones(OUT, IN)}, "0.weight must be torch.int8"),
        ({"weight": torch.ones(IN, OUT, dtype=torch.int8)}, r"0.weight must have shape \[24, 128\]"),
        ({"weight": torch.full((OUT, IN), 8, dtype=torch.int8)}, r"outside \[-8, 7\]"),
        ({"weight_scale": torch.ones(OUT, 3)}, "3 groups"),
        ({"weight_offset": torch.ones(OUT, 1)}, "symmetric"),
        ({"bias": None}, "lack 0.bias"),
    ],
)
def test_bad_tensors(tmp_path, changes, message):
    tensors = {name: tensor for name, tensor in (integers(4) | changes).items() if tensor is not None}
    with pytest.raises(ParametersInvalid, match=message):
        quantize(linear(), export(tmp_path, "W4A16", tensors))


def test_a_failure_leaves_the_model_as_it_was(tmp_path):
    path = export(tmp_path, "W8A16", integers(8))
    path.write_text('{"model_quant_type": "W8A16", "0": "W8A16", "1": "W8A16"}')
    model = linear().append(nn.Linear(OUT, OUT))
    with pytest.raises(ParametersInvalid, match="lack 1.weight"):
        quantize(model, path)
    assert type(model[0]) is nn.Linear
    assert model[0].weight.shape == (OUT, IN)


def test_pickled_weights_are_not_read(tmp_path):
    path = export(tmp_path, "W8A16", integers(8))
    torch.save(integers(8), tmp_path / "quant_model_weight_w8a16.safetensors")
    with pytest.raises(ConfigError, match="not a whole safetensors file"):
        quantize(linear(), path)


def test_what_has_no_effect_is_reported(tmp_path):
    path = export(tmp_path, "W8A16", integers(8))
    with pytest.warns(UserWarning, match="no option 'timestep_policy'.*timestep_config"):
        quantize(linear(), path, timestep_policy=TimestepPolicyConfig())
    path.write_text('{"model_quant_type": "W8A16", "0.weight": "W8A16", "1.weight": "W8A16"}')
    with pytest.warns(UserWarning, match="1.weight, so that stays float"):
        quantize(linear().append(nn.Conv1d(1, 1, 1)), path)

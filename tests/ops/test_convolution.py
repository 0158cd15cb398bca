import random

import pytest
import torch
import torch_npu  # noqa: F401
from torch.nn import functional

from foothill.kernel import language as tl
from foothill.ops.registry import LOWERINGS, Epilogue, load_lowerings
from foothill.runtime.replay import Replay
from foothill.runtime.tape import Derive, TapeBuilder

aten = torch.ops.aten
FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
KERNELS = {"convolve", "convolve_narrow", "matmul", "inner_products", "outer_products"}


def events_of(profile):
    return {event.name for event in profile.function_events}


def whole_numbers(*shape, channels_last=False):
    """Sums of these are exact, so only the last rounding is left."""
    values = torch.randint(-2, 3, shape, dtype=torch.float64)
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else values


def check(dtype, x, weight, settings, gradients=True):
    """Compare a convolution and its gradients on the device with float64 on the CPU."""
    bias = whole_numbers(weight.shape[1] * settings[5] if settings[3] else weight.shape[0])
    exact = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    ours = [tensor.detach().to("npu", dtype).requires_grad_() for tensor in exact]
    expected = [torch.convolution(*exact, *settings)]
    with torch.autograd.profiler.profile() as profile:
        got = [torch.convolution(*ours, *settings)]
    assert KERNELS & events_of(profile)
    if gradients:
        seed = whole_numbers(*expected[0].shape)
        expected += torch.autograd.grad(expected, exact, seed)
        got += torch.autograd.grad(got, ours, seed.to("npu", dtype))
    for name, value, wanted in zip(("result", "input", "weight", "bias"), got, expected, strict=False):
        assert torch.equal(value.cpu(), wanted.to(dtype)), (name, x.shape, weight.shape, settings)
    return got[0]


def random_case(choose, rank, groups, inputs, outputs, channels_last):
    taps, strides, dilations = ([choose.randint(1, 3) for _ in range(rank)] for _ in range(3))
    paddings, transposed = [choose.randint(0, 3) for _ in range(rank)], choose.random() < 0.4
    extras = [choose.randrange(stride) * transposed for stride in strides]
    space = [choose.randint(7, (60, 14, 8)[rank - 1]) for _ in range(rank)]
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    x = whole_numbers(choose.randint(1, 2), groups * inputs, *space, channels_last=channels_last)
    return x, whole_numbers(*channels, *taps), (strides, paddings, dilations, transposed, extras, groups)


@pytest.mark.parametrize(
    ("dtype", "rank", "channels_last", "count"),
    [
        (torch.float32, 2, False, 12),
        (torch.bfloat16, 2, True, 12),
        (torch.float16, 1, False, 8),
        (torch.float16, 3, True, 3),
    ],
)
def test_any_geometry_forward_and_backward(dtype, rank, channels_last, count):
    torch.manual_seed(0)
    choose = random.Random(rank)
    for _ in range(count):
        sizes = choose.choice([1, 1, 2]), choose.choice([3, 8, 21]), choose.choice([5, 16, 70])
        check(dtype, *random_case(choose, rank, *sizes, channels_last))


@pytest.mark.parametrize(
    ("rank", "outputs", "channels_last"), [(1, 1, False), (2, 1, False), (2, 1, True), (2, 2, True)]
)
def test_depthwise(rank, outputs, channels_last):
    torch.manual_seed(0)
    check(torch.float16, *random_case(random.Random(rank), rank, 19, 1, outputs, channels_last))
    x = whole_numbers(2, 19, *[13] * rank, channels_last=channels_last)
    settings = ([1], [2], [1], False, [0], 19)
    check(torch.float16, x, whole_numbers(19 * outputs, 1, *[5] * rank), settings, gradients=False)


@pytest.mark.parametrize(("groups", "inputs", "outputs", "width"), [(1, 20, 3, 17), (5, 4, 4, 17), (20, 1, 1, 7)])
def test_few_outputs_to_a_group(groups, inputs, outputs, width):
    torch.manual_seed(0)
    x, weight = whole_numbers(2, groups * inputs, 9, width), whole_numbers(groups * outputs, inputs, 3, 2)
    check(torch.float32, x, weight, ([1, 1], [1, 1], [1, 1], False, [0, 0], groups))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("taps", [1, 3])
def test_a_layer_of_many_blocks_keeps_torchs_layout(taps, channels_last):
    torch.manual_seed(0)
    x, weight = whole_numbers(2, 150, 17, 23, channels_last=channels_last), whole_numbers(210, 150, taps, taps)
    got = check(torch.float32, x, weight, ([1, 1], [taps // 2] * 2, [1, 1], False, [0, 0], 1))
    assert got.stride() == functional.conv2d(x.float(), weight.float(), padding=taps // 2).stride()


def test_nan_and_infinity_reach_only_their_own_windows():
    x, weight = whole_numbers(1, 3, 9, 9), whole_numbers(5, 3, 3, 3)
    x[0, 2, 4, 8], x[0, 0, 0, 0] = torch.nan, torch.inf
    got = functional.conv2d(x.float().npu(), weight.float().npu(), padding=1).cpu().double()
    torch.testing.assert_close(got, functional.conv2d(x, weight, padding=1), rtol=0, atol=0, equal_nan=True)


def test_empty_and_bad_arguments_are_left_to_torch():
    weight = torch.ones(4, 3, 3, 3, device="npu")
    assert functional.conv2d(torch.ones(0, 3, 5, 5, device="npu"), weight).shape == (0, 4, 3, 3)
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        functional.conv2d(torch.ones(1, 2, 5, 5, device="npu"), weight)
    with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
        functional.conv2d(torch.ones(1, 3, 2, 5, device="npu"), weight)


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        (functional.conv2d, {"stride": 2**62}, "stride must be at most"),
        (functional.conv2d, {"padding": 2**40, "dilation": 2**39}, "padding must be at most"),
        (functional.conv2d, {"padding": 2**30}, "too large for any memory"),
        (functional.conv_transpose2d, {"stride": 2**30}, "too large for any memory"),
    ],
)
def test_absurd_arguments_get_a_clear_error(function, settings, message):
    with pytest.raises(RuntimeError, match=message):
        function(torch.ones(1, 3, 5, 5, device="npu"), torch.ones(3, 3, 3, 3, device="npu"), **settings)


@pytest.mark.parametrize("settings", [{"stride": 10**6, "padding": 10**6}, {"dilation": 10**6, "padding": 10**6}])
def test_a_small_result_of_vast_padding_needs_no_padded_copy(settings):
    x, weight = whole_numbers(1, 3, 5, 5), whole_numbers(3, 3, 3, 3)
    got = functional.conv2d(x.float().npu(), weight.float().npu(), **settings)
    assert torch.equal(got.cpu().double(), functional.conv2d(x, weight, **settings))


def relu_plus(total, shift):
    return tl.maximum(total, 0) + shift


def fused_layer(x, weight, bias, shift, settings):
    """relu(convolution) + shift as a graph lowers it."""
    load_lowerings()
    tape = TapeBuilder()
    views = [tape.input(tensor.dtype, tensor.shape, tensor.stride()) for tensor in (x, weight, bias, shift)]
    views[1].slot.is_weight = True
    like = torch.convolution(x.to("meta"), weight.to("meta"), None, *settings)
    out = tape.empty(x.dtype, like.shape, like.contiguous(memory_format=torch.channels_last).stride())
    epilogue = Epilogue(relu_plus, (views[3].expand(out.shape),))
    LOWERINGS[aten.convolution.default](tape, *views[:3], *settings, out=out, epilogue=epilogue)
    return Replay(tape.finish([out]), "npu")


@pytest.mark.parametrize(
    ("weight_shape", "stride", "transposed", "groups"),
    [
        ((24, 24, 3, 3), 2, False, 1),
        ((24, 24, 4, 4), 2, True, 1),
        ((24, 24, 1, 1), 1, False, 1),
        ((24, 1, 3, 3), 1, False, 24),
    ],
)
def test_epilogue_and_weights_that_stay_packed(weight_shape, stride, transposed, groups):
    torch.manual_seed(0)
    x, shift = whole_numbers(2, 24, 9, 9, channels_last=True), whole_numbers(2, 24, 1, 1)
    exact = [x, whole_numbers(*weight_shape), whole_numbers(24), shift]
    settings = ([stride] * 2, [(weight_shape[2] - 1) // 2] * 2, [1, 1], transposed, [0, 0], groups)
    tensors = [tensor.to("npu", torch.bfloat16) for tensor in exact]
    replay = fused_layer(*tensors, settings)
    replay(*tensors)
    with torch.autograd.profiler.profile() as profile:
        (got,) = replay(*tensors)
    assert not {"pack_filters", "pack_plain_filters", "pack_panels"} & events_of(profile)
    assert torch.equal(got.cpu(), (torch.convolution(*exact[:3], *settings).relu() + shift).bfloat16())


@pytest.mark.parametrize(
    ("dtype", "x_shape", "outputs", "padding", "bound"),
    [
        (torch.float32, (2, 300, 21, 23), 70, [1, 1], 6e-6),
        (torch.float32, (1, 33, 30, 22), 130, [0, 7], 4e-6),
        (torch.float32, (4, 33, 50, 47), 70, [1, 1], 4e-6),
        (torch.float32, (3, 40, 7, 5), 40, [1, 2], 4e-6),
        (torch.float32, (3, 40, 6, 4), 40, [1, 2], 1e-6),  # squares of 2×2
        (torch.float16, (2, 40, 21, 23), 40, [2, 1], 2**-11),
        (torch.bfloat16, (2, 80, 21, 23), 80, [2, 1], 2**-8),
    ],
)
def test_winograd_stays_within_the_error_bound(dtype, x_shape, outputs, padding, bound):
    torch.manual_seed(0)
    shapes = [x_shape, (outputs, x_shape[1], 3, 3), (outputs,), (x_shape[0], outputs, 1, 1)]
    x, weight, bias, shift = values = [torch.randn(shape).to(dtype).double() for shape in shapes]
    tensors = [tensor.to("npu", dtype) for tensor in values]
    replay = fused_layer(*tensors, ([1, 1], padding, [1, 1], False, [0, 0], 1))
    with torch.autograd.profiler.profile() as profile:
        (got,) = replay(*tensors)
    assert "convolve_winograd" in events_of(profile)
    kept = sum(step.target.nbytes for step in replay.tape.steps if isinstance(step, Derive))
    assert kept < (outputs + tl.panel_format(dtype).width) * tensors[1][0].nbytes
    expected = functional.conv2d(x, weight, bias, padding=padding).relu() + shift
    assert (got.cpu() - expected).abs().max() < bound * expected.abs().max()


def test_winograd_keeps_nan_and_infinity_where_the_direct_sum_has_them():
    torch.manual_seed(0)
    values = [torch.randn(shape) for shape in [(2, 40, 21, 23), (70, 40, 3, 3), (70,), (2, 70, 1, 1)]]
    x, weight, bias, shift = values
    x[0, 3, 0, 0], x[0, 5, 9, 9], x[1, 39, 20, 22] = torch.inf, torch.nan, -torch.inf
    tensors = [tensor.npu() for tensor in values]
    with torch.autograd.profiler.profile() as profile:
        (got,) = fused_layer(*tensors, ([1, 1], [1, 1], [1, 1], False, [0, 0], 1))(*tensors)
    assert "convolve_winograd" in events_of(profile)
    expected = functional.conv2d(x.double(), weight.double(), bias.double(), padding=1).relu() + shift
    torch.testing.assert_close(got.cpu().double(), expected, rtol=0, atol=5e-4, equal_nan=True)

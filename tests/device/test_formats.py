"""Private formats really are tiled, and change no value."""

import copy
import io
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch_npu import Format

from foothill.device import options
from foothill.runtime.replay import Replay
from foothill.runtime.storage import backing_alias
from foothill.runtime.tape import AtenCall, TapeBuilder

aten = torch.ops.aten
RANKS = {0: (4,), 1: (4,), 2: (1, 2, 3), 3: (1, 2, 3, 4), 4: (2, 3, 4), 27: (5,), 29: (2, 3, 4, 5), 30: (5,)}
RANKS |= {32: (5,), 33: (5,), 52: (2, 3), 54: (2, 3)}
DTYPES = [torch.bool, torch.int8, torch.float16, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def cast(tensor, code):
    return torch_npu.npu_format_cast(tensor.npu(), code)


def raw(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(backing_alias(tensor).untyped_storage())


def pad(x, axis, multiple):
    return F.pad(x, [0, 0] * (x.ndim - 1 - axis % x.ndim) + [0, -x.shape[axis] % multiple])


def tile_nz(x, width):
    x = pad(pad(x, -1, width), -2, 16)
    return x.unflatten(-1, (-1, width)).transpose(-2, -3)


def split_channels(x):
    return pad(x, 1, 16).unflatten(1, (-1, 16))


@pytest.mark.parametrize(
    "code, shape, dtype, physical",
    [
        (3, (2, 19, 3, 5), torch.float16, lambda x: split_channels(x).permute(0, 1, 3, 4, 2)),
        (3, (3, 35, 16, 9), torch.float32, lambda x: split_channels(x).permute(0, 1, 3, 4, 2)),
        (3, (19, 3), torch.float32, lambda x: split_channels(x.view(1, 19, 3, 1)).permute(0, 1, 3, 4, 2)),
        (4, (18, 19, 3, 2), torch.float16, lambda x: split_channels(pad(x, 0, 16)).permute(1, 3, 4, 0, 2)),
        (27, (2, 3, 4, 5, 6), torch.float32, lambda x: x.permute(0, 2, 3, 4, 1)),
        (29, (2, 17, 33), torch.float32, lambda x: tile_nz(x, 16)),
        (29, (130, 70), torch.int8, lambda x: tile_nz(x, 32)),
        (53, (17, 9), torch.float32, lambda x: tile_nz(x, 4)),
        (32, (2, 17, 2, 3, 4), torch.float16, lambda x: split_channels(x).permute(0, 3, 1, 4, 5, 2)),
        (33, (3, 17, 2, 3, 4), torch.float16, lambda x: split_channels(pad(x, 0, 16)).permute(3, 1, 4, 5, 0, 2)),
    ],
)
def test_memory_is_tiled_and_padded_with_zeros(code, shape, dtype, physical):
    x = torch.randint(1, 100, shape).to(dtype)
    expected = physical(x).flatten()
    torch.full_like(expected, 7, device="npu")  # leaves the allocator a dirty block
    formatted = cast(x, code)
    assert torch_npu.get_npu_format(formatted) == code
    assert torch_npu.get_storage_size(formatted) == expected.numel()
    assert (formatted.shape, formatted.stride()) == (x.shape, x.stride())
    assert torch.equal(raw(formatted), expected)
    assert torch.equal(raw(torch_npu.npu_format_cast(formatted, 2)), x.flatten())


def random_view(rng, x):
    """A function that makes the same view of a CPU and an npu tensor."""
    if not x.ndim:
        return lambda t: t.unsqueeze(0)
    axis = rng.randrange(x.ndim)
    size = x.shape[axis]
    start = rng.randrange(size)
    length, step = rng.randint(1, size - start), rng.randint(2, 3)
    order = rng.sample(range(x.ndim), x.ndim)
    choices = [
        lambda t: t.narrow(axis, start, length),
        lambda t: t.narrow(0, 0, (t.shape[0] + 1) // 2),
        lambda t: t.select(axis, start),
        lambda t: t[(slice(None),) * axis + (slice(start, None, step),)],
        lambda t: t.permute(order),
        lambda t: t.unsqueeze(axis),
        lambda t: t.flatten(axis),
        lambda t: t.view(t.shape),
    ]
    return rng.choice(choices)


def random_write(rng, x):
    source = torch.randint(0, 2, x.shape).to(x.dtype)
    code = rng.choice([code for code, ranks in RANKS.items() if x.ndim in ranks] or [2])

    def like(t):
        return source if t.is_cpu else cast(source, code)

    choices = [
        lambda t: t.copy_(source),
        lambda t: t.copy_(source.to(t.device)),
        lambda t: t.copy_(like(t)),
        lambda t: t.fill_(1),
        lambda t: t.mul_(like(t)),
        lambda t: torch.add(like(t), t, out=t),
    ]
    return rng.choice(choices)


def random_copy(rng, x):
    choices = [
        lambda t: t.clone(),
        lambda t: t.contiguous(),
        lambda t: t.unsqueeze(0).expand(2, *t.shape).contiguous()[1],
        lambda t: torch.empty(t.shape, dtype=t.dtype, device=t.device).copy_(t),
    ]
    if x.ndim == 4 and x.is_contiguous() and 1 not in x.shape:
        choices.append(lambda t: t.clone() if t.is_cpu else torch_npu.npu_format_cast(t * True, 3))
    return rng.choice(choices)


@pytest.mark.parametrize("code", RANKS)
def test_random_chains_equal_the_cpu_bit_for_bit(code):
    rng = random.Random(code)
    torch.manual_seed(code)
    for dtype in DTYPES * 3:
        shape = [rng.choice([1, 2, 3, 5]) for _ in range(rng.choice(RANKS[code]))]
        for axis in rng.sample(range(len(shape)), min(2, len(shape))):
            shape[axis] = rng.choice([3, 16, 17, 32, 35])
        first = (torch.rand(shape) * 100).to(dtype)
        pairs = [(first, cast(first, code))]
        for _ in range(8):
            host, device = rng.choice(pairs)
            step = rng.choice([random_view, random_view, random_write, random_copy])(rng, host)
            pairs.append((step(host), step(device)))
        for host, device in pairs:
            assert torch.equal(device.cpu(), host), (dtype, shape)


def test_operators_and_gradients_equal_the_plain_ones():
    def run(code):
        torch.manual_seed(0)
        x, weight = (torch.randn(shape).npu().requires_grad_() for shape in [(2, 5, 6, 7), (4, 5, 3, 3)])
        y = F.conv2d(torch_npu.npu_format_cast(x, code), torch_npu.npu_format_cast(weight, code))
        y = torch.cat([torch_npu.npu_format_cast(y, code), y]).softmax(1)
        y.square().sum().backward()
        return y, x.grad, weight.grad

    for code in (3, 4, 29):
        for got, expected in zip(run(code), run(0), strict=True):
            assert torch.equal(got, expected)


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_a_formatted_parameter_trains_and_keeps_its_format(kind):
    plain = torch.nn.Linear(20, 5).npu()
    formatted = copy.deepcopy(plain)
    torch_npu.npu_format_cast_(formatted.weight, 29)
    x = torch.randn(3, 20, device="npu")
    for model in (plain, formatted):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, **{kind: True})
        for _ in range(2):
            model(x).square().sum().backward()
            optimizer.step()
    assert torch_npu.get_npu_format(formatted.weight) is Format.FRACTAL_NZ
    assert torch.equal(formatted.weight, plain.weight)


def test_save_and_deepcopy_keep_values_format_and_sharing():
    x = torch.randn(3, 17, 5)
    whole = cast(x, 29)
    file = io.BytesIO()
    torch.save([whole, whole[1].t()], file)
    file.seek(0)
    assert torch.equal(pickle.loads(pickle.dumps(whole)).cpu(), x)
    for first, second in (torch.load(file), copy.deepcopy([whole, whole[1].t()])):
        assert torch.equal(first.cpu(), x) and torch.equal(second.cpu(), x[1].t())
        assert torch_npu.get_npu_format(first) == torch_npu.get_npu_format(second) == 29
        second.zero_()
        assert not first[1].any()
        assert torch.equal(torch_npu.npu_format_cast(first[2], 29).cpu(), x[2])


@pytest.mark.parametrize("code", [1, 2, 3, 4, 29])
def test_a_saved_parameter_keeps_its_format_on_the_device_and_loads_on_the_host(code):
    x, file = torch.randn(2, 3, 4, 5), io.BytesIO()
    weight = torch.nn.Parameter(cast(x, code))
    torch.save(weight, file)
    loaded, on_host = (torch.load(io.BytesIO(file.getvalue()), map_location=place) for place in (None, "cpu"))
    for other in (loaded, copy.deepcopy(weight.data), weight.new_empty(0).set_(weight.data)):
        assert torch_npu.get_npu_format(other) == torch_npu.get_npu_format(weight) and torch.equal(other.cpu(), x)
    assert torch.equal(on_host, x) and loaded.requires_grad


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [("FRACTAL_NZ", "64/64/", "cannot hold"), ("FRACTAL_NZ", "-4/-4/", "not valid"), ("TILES", "4/4/", "not valid")],
)
def test_a_file_with_an_impossible_format_is_refused(name, sizes, message):
    metadata = {f"npu_format_/{name}": True, f"base_sizes_/{sizes}": True}
    with pytest.raises(RuntimeError, match=message):
        torch._utils.set_tensor_metadata(torch.ones(4, 4, device="npu"), metadata)


def test_a_tape_reads_and_writes_formatted_inputs():
    tape = TapeBuilder()
    view = tape.input(torch.float32, (3, 20), (20, 1))
    tape.steps.append(AtenCall(aten.add_.Tensor, (view, 1), {}, (None,)))
    replay = Replay(tape.finish([view.permute((1, 0))]), "npu")
    x = torch.randn(3, 20)
    formatted = cast(x, 29)
    (output,) = replay(formatted)
    assert torch.equal(formatted.cpu(), x + 1)
    output.zero_()
    assert not formatted.any()


def test_resizing_leaves_the_private_format():
    x = torch.randn(3, 20)
    grown = cast(x, 29)
    row = grown[1]
    grown.resize_(400)
    assert torch.equal(grown[:60].cpu(), x.flatten()) and torch.equal(row.cpu(), x[1])
    with pytest.warns(UserWarning, match="resized"):
        torch.add(torch.ones(900, device="npu"), 2, out=(target := cast(x, 29)))
    assert target.cpu().tolist() == [3] * 900
    with pytest.raises(RuntimeError, match="private format"):
        cast(x, 29).untyped_storage().resize_(8)


@pytest.mark.parametrize("length", [20, 900])
def test_an_out_of_the_wrong_shape_still_writes_the_storage(length):
    def run(whole):
        with pytest.warns(UserWarning, match="resized"):
            out = torch.add(whole.new_ones(length), 1, out=whole[1:2])
        return out.tolist(), whole.tolist()

    assert run(cast(torch.zeros(4, 20), 29)) == run(torch.zeros(4, 20))


def test_a_storage_is_never_grown_or_sliced_as_plain_bytes():
    x = torch.randn(32, 32)
    formatted = cast(x, 29)
    storage = formatted.untyped_storage()
    with pytest.raises(RuntimeError, match="not resizable"):
        formatted.new_empty(0).set_(storage, 0, (5000,))
    with pytest.raises(RuntimeError, match="part of a storage in FRACTAL_NZ"):
        formatted.new_empty(0).set_(storage[128:256]).cpu()
    storage.resize_(nbytes := storage.nbytes())
    assert torch.equal(formatted.cpu(), x)
    offloaded = storage.cpu()
    storage.resize_(0), storage.resize_(nbytes), storage.copy_(offloaded)
    assert torch.equal(formatted.resize_(5000)[:1024].cpu(), x.flatten())


def test_threads_that_write_their_own_rows_lose_nothing():
    formatted = cast(torch.zeros(4, 20), 29)

    def count(row):
        for step in range(1, 101):
            formatted[row].add_(1) if row else formatted[:1].copy_(torch.full((1, 20), float(step)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    assert formatted.tolist() == [[100] * 20] * 4


def test_a_failed_write_leaves_no_stale_copy():
    formatted = cast(torch.zeros(4, 4), 29)
    with pytest.raises((IndexError, RuntimeError)):
        formatted.index_fill_(0, torch.tensor([0, 9], device="npu"), 1.0)
    assert torch.equal(formatted.cpu(), torch_npu.npu_format_cast(formatted, 2).cpu())


def test_requests_are_corrected_as_on_the_card():
    def format_of(shape, code):
        return torch_npu.get_npu_format(torch_npu.empty_with_format(shape, acl_format=code, device="npu"))

    assert [str(torch_npu.get_npu_format(torch.ones([2] * rank).npu())) for rank in (3, 4, 5)] == [
        "ND",
        "NCHW",
        "NCDHW",
    ]
    assert [format_of(*request) for request in [((), 3), ((2, 2), 0), ((2, 2, 2, 2), 2), ((1,), 3)]] == [2, 2, 0, 3]
    with pytest.warns(UserWarning, match="NZ"):
        assert format_of((4,), 29) is Format.ND
    x = torch.ones(2, 2, 2, 2, device="npu")
    assert torch_npu.npu_format_cast(x, 1) is x and torch_npu.get_npu_format(x[0]) is Format.NHWC
    wide = torch_npu.npu_format_cast(torch.ones(4, 4, dtype=torch.int8).npu(), 29, customize_dtype=torch.bfloat16)
    assert torch_npu.get_npu_format(wide) is Format.FRACTAL_NZ_C0_16


@pytest.mark.filterwarnings("error")
def test_a_window_of_a_flat_storage_is_cast_with_no_warning():
    flat = torch.arange(9.0, device="npu")
    tiles = torch_npu.npu_format_cast(flat.unfold(0, 4, 1), 29)
    assert torch_npu.get_npu_format(tiles) is Format.FRACTAL_NZ and tiles.tolist() == flat.unfold(0, 4, 1).tolist()


def test_a_program_can_turn_private_formats_off(monkeypatch):
    monkeypatch.setattr(options, "internal_format_refused", lambda: True)
    with pytest.warns(UserWarning, match="allow_internal_format"):
        assert torch_npu.get_npu_format(cast(torch.ones(4, 4), 29)) is Format.ND


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: cast(torch.ones(2, 2), 99), "unknown storage format 99"),
        (lambda: cast(torch.ones(2, 2), 32), "NDC1HWC0 needs a tensor of 5"),
        (lambda: cast(cast(torch.ones(2, 2), 3), 29), "NC1HWC0 to FRACTAL_NZ"),
        (lambda: torch_npu.npu_format_cast(torch.ones(2, 2), 29), "npu tensor"),
    ],
)
def test_bad_casts_are_named(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


def test_a_captured_graph_follows_formatted_tensors():
    x, weight = torch.randn(3, 20, device="npu"), cast(torch.randn(5, 20), 29)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = torch_npu.npu_format_cast(F.linear(x, weight), 29)[1:].clone()
    for _ in range(2):
        weight.copy_(torch.randn(5, 20))
        graph.replay()
        torch.testing.assert_close(y.cpu(), F.linear(x.cpu(), weight.cpu())[1:])

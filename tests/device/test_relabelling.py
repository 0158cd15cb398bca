"""The ways in which a device that borrows the CPU's kernels can go wrong, most of them silently."""

import copy
import gc
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from foothill.runtime.storage import write_count


def assert_same(function, *inputs):
    expected, got = function(*(x.clone() for x in inputs)), function(*(x.npu() for x in inputs))
    assert got.device.type == "npu" and got.stride() == expected.stride()
    torch.testing.assert_close(got.cpu(), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.conj() @ x.mH,
        lambda x: torch.dot(x[0].conj(), x[1]),
        lambda x: torch.fft.fft(x.conj()),
        lambda x: x.conj().imag @ x.real,
        lambda x: x.conj().copy_(x.clone()),
        lambda x: x.conj().cpu().to(x.device) + 0,
        lambda x: torch.linalg.solve(x.conj(), x),
    ],
)
def test_conjugate_and_negative_bits_survive(function):
    assert_same(function, torch.randn(4, 4, dtype=torch.complex64))


def test_a_write_that_overlaps_a_read_raises():
    x = torch.arange(6.0, device="npu")
    with pytest.raises(RuntimeError, match="some elements"):
        x[1:].add_(x[:-1])
    assert x.add_(x).tolist() == [0, 2, 4, 6, 8, 10]


def test_older_views_follow_a_storage_that_out_grows():
    out = torch.zeros(4, device="npu")
    view = out[:2]
    assert torch.add(torch.ones(5000, device="npu"), 1, out=out.resize_(0)) is out
    assert out.shape == (5000,) and view.tolist() == [2, 2] and view.data_ptr() == out.data_ptr()


def test_an_operator_on_a_freed_storage_raises():
    x = torch.ones(5000, device="npu")
    x.untyped_storage().resize_(0)
    for use in (torch.neg, torch.clone, torch.Tensor.cpu, torch.Tensor.zero_):
        with pytest.raises(RuntimeError, match="freed or resized"):
            use(x)
    x.untyped_storage().resize_(x.nbytes)
    assert x.fill_(1).sum() == 5000


def test_only_copies_scalars_and_indices_may_come_from_the_host():
    x = torch.ones(3, device="npu")
    for mixed in (lambda: x + torch.ones(3), lambda: torch.cat([x, x.cpu()]), lambda: torch.zeros(()).add_(x[0])):
        with pytest.raises(RuntimeError, match="same device.*npu:0 and cpu"):
            mixed()
    with pytest.raises(RuntimeError, match="same device"):
        x.cpu()[torch.tensor([0], device="npu")]
    assert (x * torch.tensor(2.0))[torch.tensor([0, 2])].tolist() == [2, 2]


def test_random_operators_draw_from_the_device():
    def draws():
        x = torch.ones(64, device="npu")
        return torch.stack([torch.randn_like(x), F.dropout(x), x.bernoulli(0.5), torch.randperm(64, device="npu")])

    torch.manual_seed(3)
    host_state = torch.get_rng_state()
    first, state, second = draws(), torch.npu.get_rng_state(), draws()
    assert torch.equal(torch.get_rng_state(), host_state) and not (first == second).all(1).any()
    torch.npu.set_rng_state(state)
    assert torch.equal(draws(), second)
    own = torch.Generator("npu").manual_seed(3)
    assert torch.equal(torch.randn(64, device="npu", generator=own), first[0]) and own.get_offset() == 4
    with pytest.raises(RuntimeError, match="'npu' device type for generator"):
        torch.randn(2, device="npu", generator=torch.Generator())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropout(reentrant):
    x = torch.ones(256, device="npu", requires_grad=True)
    y = checkpoint(lambda t: F.dropout(t) * 1, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_attention_avoids_the_math_path(kernels_run):
    query = torch.randn(1, 2, 8, 16, requires_grad=True)
    assert_same(lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), query)
    assert "aten::_scaled_dot_product_attention_math" not in kernels_run


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_recurrent_layers_and_their_gradients(kind):
    host, x = kind(3, 4, num_layers=2, bidirectional=True), torch.randn(5, 2, 3)
    device = copy.deepcopy(host).npu()
    for model, given in ((host, x), (device, x.npu())):
        packed = torch.nn.utils.rnn.pack_padded_sequence(given, [5, 3])
        (model(given)[0].square().sum() + model(packed)[0].data.sum()).backward()
    for got, expected in zip(device.parameters(), host.parameters(), strict=True):
        torch.testing.assert_close(got.grad.cpu(), expected.grad)


def test_forward_mode_zeros_have_no_memory_to_read():
    def tangent(x, y):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, y)
            results = [torch.dot(dual, y)[None], torch.cat([dual, y]), dual.clone().copy_(y)]
            return forward_ad.unpack_dual(torch.cat(results)).tangent

    assert_same(tangent, torch.randn(3), torch.randn(3))
    target, zeros = torch.ones(80, 80, device="npu").t(), torch._efficientzerotensor((80, 80), device="npu:0")
    assert not target.copy_(torch.ones_like(zeros)).copy_(zeros).any()
    with pytest.raises(RuntimeError, match="immutable"):
        zeros.copy_(target)


def test_an_encoder_takes_a_padded_batch_for_inference():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[3], [5]])
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(model.npu()(x.npu(), src_key_padding_mask=padding.npu()).cpu(), expected)


def test_batch_norm_writes_its_statistics_only_in_training():
    norm, x = torch.nn.BatchNorm1d(3).npu(), torch.randn(4, 3, device="npu")
    for training in (False, True):
        before = write_count(norm.running_mean)
        norm.train(training)(x)
        assert (write_count(norm.running_mean) > before) == training


def test_only_host_tensors_can_be_pinned():
    for make in (torch.empty, torch.ones, torch.randn):
        with pytest.raises(RuntimeError, match="CPU tensors can be pinned"):
            make(2, device="npu", pin_memory=True)
    assert torch.empty_like(torch.ones(2, device="npu"), device="cpu", pin_memory=True).is_pinned()


def test_moving_a_module_keeps_tied_weights_and_parameters():
    model = torch.nn.Sequential(torch.nn.Embedding(4, 3), torch.nn.Linear(3, 4))
    weight = model[1].weight = model[0].weight
    model.npu()
    assert model[0].weight is model[1].weight is weight and weight.is_npu
    assert model.cpu()[1].weight is weight and weight.is_cpu


def test_save_and_load_keep_device_and_sharing():
    x, file = torch.randn(4, 3, device="npu"), io.BytesIO()
    torch.save([x, x[1:].t()], file)
    for place in (None, "cpu", "npu"):
        file.seek(0)
        whole, part = torch.load(file, map_location=place)
        assert whole.device.type == (place or "npu") and torch.equal(whole.cpu(), x.cpu())
        assert part.data_ptr() == whole[1].data_ptr()


def test_dlpack_shares_memory():
    x = torch.zeros(3, device="npu")
    torch.from_dlpack(x).add_(1)
    assert x.tolist() == [1, 1, 1]
    with pytest.raises(BufferError, match="private format"):
        torch.from_dlpack(torch_npu.npu_format_cast(x.view(1, 3), 29))


def test_autocast_follows_torchs_lists():
    x, weight = torch.randn(2, 4, device="npu"), torch.randn(4, 4, device="npu", requires_grad=True)
    with torch.autocast("npu"):
        y = F.linear(x, weight)
        results = [y, y + y, y.softmax(1), y.exp(), y.sum(dtype=torch.half), torch.dot(y[0], x[0]), x.cpu() @ x.cpu().T]
    assert "".join("h" if each.dtype == torch.half else "f" for each in results) == "hhffhff"
    y.sum().backward()
    assert weight.grad.dtype == torch.float32
    with torch.autocast("cpu"):
        assert torch.mv(weight, x[0]).dtype == torch.float32


def test_the_profiler_times_the_device():
    x = torch.randn(64, 64, device="npu")
    with torch.autograd.profiler.profile(use_device="npu") as profile:
        x.cumsum(0)
    assert {event.key: event for event in profile.key_averages()}["aten::cumsum"].device_time_total > 0


def test_another_librarys_cpu_operator_runs_and_a_missing_one_is_named():
    with torch.library._scoped_library("foothill_other", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.define("absent(Tensor x) -> Tensor")
        library.impl("twice", lambda x: torch.from_numpy(x.numpy() * 2), "CPU")
        assert_same(torch.ops.foothill_other.twice, torch.randn(3))
        with pytest.raises(NotImplementedError, match="foothill_other::absent"):
            torch.ops.foothill_other.absent(torch.ones(1, device="npu"))
    with pytest.raises(NotImplementedError, match="sparse"):
        torch.ones(2, device="npu").to_sparse()


def test_backward_runs_on_the_calling_thread():
    def backward_thread():
        x, seen = torch.ones(2, device="npu", requires_grad=True), []
        y = x.sin()
        y.register_hook(lambda _: seen.append(threading.get_ident()))
        y.sum().backward()
        return seen == [threading.get_ident()]

    with ThreadPoolExecutor(1) as pool:
        assert backward_thread() and pool.submit(backward_thread).result(timeout=60)


def test_what_kernels_allocate_comes_from_the_cache_and_is_counted():
    x = torch.ones(1 << 20, device="npu")
    gc.collect()
    before = torch.accelerator.memory_allocated()
    y = x + 1
    assert torch.accelerator.memory_allocated() - before == x.nbytes + 512
    host, address = y.cpu(), y.data_ptr()
    del y
    assert torch.accelerator.memory_allocated() == before and not host.is_pinned()
    assert (x + 1).data_ptr() == address


def test_an_impossible_allocation_raises_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
        torch.empty(1 << 60, dtype=torch.uint8, device="npu")
    with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
        torch.ones(1, device="npu").expand(1 << 40) + 1


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_casts_and_moves_end_on_the_device_that_they_name(shape):
    x = torch.rand(shape)
    for source in (x, x.npu(), torch_npu.npu_format_cast(x.npu(), 3)):
        for device in (None, "cpu", "npu", "npu:0"):
            moved = source.to(device=device, dtype=torch.half)
            assert moved.device.type == (device or source.device.type)[:3] and torch.equal(moved.cpu(), x.half())

"""Eager calls on the CUDA backing, against the CPU."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch.testing import assert_close

from foothill.runtime.glue import native
from foothill.runtime.storage import backing_alias


def test_memory_is_the_gpus_and_is_counted():
    before = torch.npu.memory_allocated()
    x = torch.ones(1000, device="npu") + 1
    assert backing_alias(x).is_cuda and backing_alias(x).data_ptr() == x.data_ptr()
    assert torch.npu.memory_allocated() - before == 4096
    with pytest.raises(RuntimeError, match="do not share their memory"):
        native().alias(x, torch.device("cpu"))
    del x
    torch.npu.empty_cache()
    assert torch.npu.memory_allocated() == before


def test_the_memory_limit_holds_for_what_kernels_allocate():
    x = torch.ones(1 << 20, device="npu")
    total = torch.npu.get_device_properties().total_memory
    torch.npu.set_per_process_memory_fraction((torch.npu.memory_allocated() + 4096) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
            x + 1
    finally:
        torch.npu.set_per_process_memory_fraction(1.0)


CALLS = {
    "a scalar on the host": lambda x: x * torch.tensor(3.0),
    "indices on the host": lambda x: x[torch.tensor([2, 0])],
    "a mask": lambda x: x[x > 0],
    "a number": lambda x: x.new_tensor(x.sum().item()),
    "a product": lambda x: x @ x.T,
    "a view that is copied": lambda x: x.T[1:].contiguous(),
    "an out argument that grows": lambda x: torch.add(x, 1, out=x.new_empty(0)),
    "resize_": lambda x: x.clone().resize_(100)[: x.numel()],
    "set_ beyond the storage": lambda x: x.new_empty(0).set_(x.clone().untyped_storage(), 0, [100], [1])[:20],
    "a storage that is resized": lambda x: (y := x.clone(), y.untyped_storage().resize_(4096))[0],
    "a conjugate": lambda x: torch.view_as_real(torch.view_as_complex(x.view(-1, 2)).conj().resolve_conj()),
    "an operator of the CPU alone": lambda x: torch.histogram(x, 4).hist,
    "the same, in place": lambda x: torch._add_relu_(x.clone(), x),
    "a convolution": lambda x: F.conv2d(x.view(1, 1, 4, 6), x.view(6, 1, 2, 2)),
    "channels-last group norm": lambda x: F.group_norm(x.view(1, 2, 3, 4).permute(0, 3, 1, 2), 2),
    "a copy through pickle": lambda x: pickle.loads(pickle.dumps(copy.deepcopy(x))),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_the_cpus_values(name):
    x = torch.randn(4, 6)
    result = CALLS[name](x.npu())
    assert result.device.type == "npu"
    assert_close(result.cpu(), CALLS[name](x))


def test_private_formats_are_tiled_in_the_gpus_memory():
    x = torch.randn(20, 40).half()
    tiled = torch_npu.npu_format_cast(x.npu(), 29)
    assert tiled.untyped_storage().nbytes() == 32 * 48 * 2
    tiled[3:5].add_(1), x[3:5].add_(1)
    torch.save(tiled, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(tiled.cpu(), x) and torch.equal(torch.load(file).cpu(), x)


def test_generators_repeat_and_leave_the_cpus_alone():
    def draw(seed):
        torch.npu.manual_seed(seed)
        return torch.stack(
            [torch.randn(64, device="npu"), F.dropout(torch.ones(64, device="npu")), torch.randn(64, device="npu")]
        )

    state, first = torch.get_rng_state(), draw(1)
    assert torch.equal(first, draw(1)) and not torch.equal(first, draw(2)) and not torch.equal(first[0], first[2])
    assert torch.equal(state, torch.get_rng_state())


def test_pinned_copies_and_timed_events():
    host, back = torch.arange(8.0).pin_memory(), torch.empty(8, pin_memory=True)
    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    start.record()
    back.copy_(host.to("npu", non_blocking=True) * 2, non_blocking=True)
    end.record()
    torch.npu.synchronize()
    assert host.is_pinned() and back.is_pinned() and torch.equal(back, host * 2) and start.elapsed_time(end) > 0


def test_a_second_npu():
    if torch.npu.device_count() < 2:
        pytest.skip("there is one device")
    x = torch.randn(4, 32)
    there = x.npu().to("npu:1")
    y, _ = torch_npu.npu_rms_norm(there, torch.ones(32, device="npu:1"))
    assert backing_alias(y).device == torch.device("cuda", 1 % torch.cuda.device_count())
    assert_close(y.cpu(), F.rms_norm(x, [32], eps=1e-6))


def test_training_follows_the_cpu():
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3, bias=False), torch.nn.BatchNorm2d(4), torch.nn.GroupNorm(2, 4), torch.nn.Flatten(),
        torch.nn.LayerNorm(64), torch.nn.Linear(64, 2),
    )  # fmt: skip
    x, twin = torch.randn(5, 3, 6, 6).contiguous(memory_format=torch.channels_last), copy.deepcopy(model).npu()
    for net, batch in ((model, x), (twin, x.npu())):
        optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            net(batch).square().mean().backward()
            optimizer.step()
    assert_close(twin.cpu().state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "dtype", "key_heads", "keys", "head", "mask", "causal"),
    [
        ("flash", torch.float16, 4, 9, 16, None, True),
        ("flash", torch.bfloat16, 2, 13, 12, None, False),
        ("efficient", torch.float16, 4, 13, 16, None, True),
        ("efficient", torch.float32, 2, 13, 12, (9, 13), False),
        ("efficient", torch.float16, 4, 13, 8, (2, 1, 1, 13), False),
    ],
)
def test_attention_runs_the_gpus_kernels(kernel, dtype, key_heads, keys, head, mask, causal, kernels_run):
    shapes = [(2, 9, 4, head), (2, keys, key_heads, head), (2, keys, key_heads, head)]
    operands = [torch.randn(shape).to(dtype).transpose(1, 2) for shape in shapes]
    mask, upstream = mask and torch.rand(mask) < 0.8, torch.randn(2, 4, 9, head).to(dtype)

    def attend(place):
        leaves = [place(x).requires_grad_() for x in operands]
        allowed = None if mask is None else mask.to(leaves[0].device)
        out = F.scaled_dot_product_attention(*leaves, allowed, is_causal=causal, enable_gqa=key_heads < 4)
        return [x.detach().cpu().double() for x in (out, *torch.autograd.grad(out, leaves, place(upstream)))]

    got, tolerance = attend(torch.Tensor.npu), max(8 * torch.finfo(dtype).eps, 1e-4)
    name = f"torch:aten::_scaled_dot_product_{kernel}_attention"
    assert {name, f"{name}_backward"} <= set(kernels_run)
    assert_close(got, attend(torch.Tensor.double), rtol=tolerance, atol=tolerance)


def test_attention_keeps_the_layout_of_its_query():
    x = torch.randn(2, 3, 5, 8)
    out = F.scaled_dot_product_attention(*[x.npu()] * 3)
    assert_close(out.view(6, 5, 8).cpu(), F.scaled_dot_product_attention(x, x, x).view(6, 5, 8))


def test_fused_operators_run_triton_kernels(kernels_run):
    x, weight = torch.randn(5, 48).half().npu().requires_grad_(), torch.randn(48).half().npu()
    y, _ = torch_npu.npu_rms_norm(x, weight)
    (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
    wide = x.detach().cpu().double().requires_grad_()
    expected = F.rms_norm(wide, [48], weight.cpu().double(), 1e-6)
    assert_close(y.cpu().double(), expected, rtol=2e-3, atol=2e-3)
    assert_close(gradient.cpu().double(), torch.autograd.grad(expected.sum(), wide)[0], rtol=5e-3, atol=5e-3)
    assert "torch:foothill::launch_triton" in kernels_run


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_cards_attention_operator(dtype):
    q, k, v = (torch.randn(1, 2, 20, 16).to(dtype).npu().requires_grad_() for _ in range(3))
    out = torch_npu.npu_fusion_attention(q, k, v, 2, "BNSD", scale=0.25)[0]
    wide = [x.detach().cpu().double().requires_grad_() for x in (q, k, v)]
    expected = F.scaled_dot_product_attention(*wide)
    got = [x.detach().cpu().double() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v)))]
    assert_close(got, [expected, *torch.autograd.grad(expected.sum(), wide)], rtol=1e-2, atol=1e-2)


def test_an_int8_product_of_a_shape_that_cublas_refuses():
    left, right = (
        torch.randint(-128, 128, (3, 10), dtype=torch.int8),
        torch.randint(-128, 128, (10, 5), dtype=torch.int8),
    )
    assert torch.equal(torch._int_mm(left.npu(), right.npu()).cpu(), left.int() @ right.int())


def test_padding_changes_no_bits_of_a_narrow_product(kernels_run):
    layer, x = torch.nn.Linear(24, 40), torch.randn(50, 24)
    expected = F.linear(x.double(), layer.weight.double(), layer.bias.double()).float()
    whole, part = layer.npu()(x.npu()), layer(x[:17].npu())
    assert_close(whole.cpu(), expected)
    assert torch.equal(whole[:17], part) and "torch:aten::addmm" not in kernels_run


def test_what_needs_the_cpu_backing_says_so():
    with pytest.raises(NotImplementedError, match="needs the CPU backing"):
        torch_npu.empty_with_swapped_memory([4], device="npu")
    with pytest.raises(NotImplementedError, match="needs the CPU backing"):
        import torch_npu.contrib.transfer_to_npu as _  # noqa: F401


RANK = """
import sys
sys.path[:0] = {paths!r}
{setup}
import foothill.activation
foothill.activation.install()
import torch, torch_npu, torch.distributed as dist

rank = int(sys.argv[1])
torch.npu.set_device(rank)
dist.init_process_group("hccl", "file://" + sys.argv[2], rank=rank, world_size=2)
x, gathered = torch.full((5,), rank + 1.0, device="npu"), torch.empty(10, device="npu")
dist.all_gather_into_tensor(gathered, x)
dist.all_reduce(x, async_op=True).wait()
assert x.tolist() == [3.0] * 5 and gathered.tolist() == [1.0] * 5 + [2.0] * 5
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1).npu())
model(torch.full((1, 3), rank + 1.0, device="npu")).sum().backward()
assert model.module.weight.grad.tolist() == [[1.5] * 3]
dist.destroy_process_group()
"""


def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("FOOTHILL_DEVICES", "2")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.delenv("FOOTHILL", raising=False)
    paths = [str(Path(__file__).parents[2] / "src"), str(Path(__file__).parent)]
    setup = 'import os; os.environ["FOOTHILL"] = "on"' if torch.cuda.is_available() else "import mock_gpu"
    command = [sys.executable, "-c", RANK.format(paths=paths, setup=setup)]
    ranks = [subprocess.Popen([*command, str(rank), tmp_path / "store"]) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

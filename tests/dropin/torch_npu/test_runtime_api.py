"""torch.npu: devices, streams, memory, random state, mixed precision and switches."""

import os
import subprocess
import sys

import pytest
import torch
import torch_npu

from foothill.card import chips
from foothill.device import core, options, streams


def run(program, **settings):
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_each_device_has_its_own_memory_generator_and_streams():
    run("""
import os, sys, pytest, torch, torch_npu
assert not {"torch._dynamo", "torch_npu.profiler", "torch_npu.npu.graphs"} & set(sys.modules)
assert torch.npu is torch_npu.npu and torch.npu.device_count() == 1 and not torch.npu.is_initialized()
os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1,4,5"
os.environ["PYTORCH_NPU_ALLOC_CONF"] = "per_process_memory_fraction:2"
with pytest.raises(RuntimeError, match="from 0 to 1, not '2'"):
    torch.npu.init()
os.environ["PYTORCH_NPU_ALLOC_CONF"] = "expandable_segments:True, per_process_memory_fraction:0.01"
x = torch.ones(1024, device="npu:2")
with pytest.raises(torch.OutOfMemoryError):
    torch.empty(1 << 30, device="npu:1")
os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0"
assert torch.npu.is_initialized() and torch.npu.device_count() == 3
assert [torch.npu.memory_allocated(index) for index in range(3)] == [0, 0, 4608]
assert len({torch.npu.get_device_properties(index).uuid for index in range(3)}) == 3
assert torch.npu.can_device_access_peer(0, 1) and not torch.npu.can_device_access_peer(1, 1)

torch.manual_seed(1)
first = torch.rand(4, device="npu:0")
assert torch.equal(first.cpu(), torch.rand(4, device="npu:1").cpu())
with torch.npu.device_of(x):
    torch.npu.manual_seed(9)
assert [generator.initial_seed() for generator in torch.npu.default_generators] == [1, 1, 9]

side = torch.npu.Stream("npu:1")
with torch.npu.stream(side):
    assert torch.npu.current_device() == 1 and torch.npu.current_stream() == side
    assert torch.npu.current_stream(0) == torch.npu.default_stream(0)
assert torch.npu.current_device() == 0 and torch.npu.current_stream(1) == torch.npu.default_stream(1)

graph = torch.npu.NPUGraph()
with torch.npu.device(2), torch.npu.graph(graph):
    y = x + 1
graph.replay()
assert y.device.index == 2 and y.sum().item() == 2048
with pytest.raises(RuntimeError, match="npu:3"):
    torch.npu.set_device(3)
""")


@pytest.mark.parametrize(
    ("devices", "visible", "ids"),
    [
        (None, None, [0]),
        ("4", None, [0, 1, 2, 3]),
        (None, "", []),
        (None, "2,3", [2, 3]),
        ("3", "1,2,3", [1, 2]),
        (None, "0,32,1", [0]),
        (None, "0, 1", [0]),
        (None, "1,0", []),
        (None, "npu0", []),
    ],
)
def test_visible_devices(monkeypatch, devices, visible, ids):
    monkeypatch.setattr(core, "_ids", None)
    for name, value in (("FOOTHILL_DEVICES", devices), ("ASCEND_RT_VISIBLE_DEVICES", visible)):
        monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, value)
    assert core._visible_ids() == ids


def test_properties_follow_the_chip():
    with chips.use("310p"):
        assert (torch.npu.get_device_name(), torch.npu.get_soc_version()) == ("Ascend310P3", 202)
        assert torch.npu.mem_get_info()[1] == torch.npu.get_device_properties(0).total_memory == 24 << 30
        assert not torch.npu.is_bf16_supported() and not torch.npu.is_jit_compile_false()
    assert torch.npu.is_bf16_supported() and torch.npu.is_jit_compile_false()


def test_bad_devices_and_unbuilt_names_are_named():
    with pytest.raises(AssertionError, match="Invalid device id 99"):
        torch.npu.get_device_name(99)
    with pytest.raises(ValueError, match="Expected a npu device, but got: cpu"):
        torch.npu.synchronize("cpu")
    with pytest.raises(AttributeError, match="does not implement torch.npu.stress_detect"):
        torch.npu.stress_detect()
    with pytest.raises(AttributeError, match="does not implement torch_npu.npu_nothing"):
        torch_npu.npu_nothing()


def test_queries_compile_into_one_graph():
    def scaled(x):
        return x + torch.npu.current_device() + torch.npu.device_count() if torch.npu.is_available() else x

    assert torch.compile(scaled, backend="eager", fullgraph=True)(torch.zeros(1)).item() == torch.npu.device_count()


@pytest.mark.parametrize("stream_type", [torch.npu.Stream, torch.Stream])
@pytest.mark.parametrize("event_type", [torch.npu.Event, torch.Event])
def test_ours_and_torchs_streams_and_events_share_one_order(stream_type, event_type):
    producer, consumer, event = stream_type("npu"), stream_type("npu"), event_type()
    source, target = (streams.state(0, stream.stream_id) for stream in (producer, consumer))
    work = streams.stamp(source)
    event.record(producer)
    later = streams.stamp(source)
    assert not streams.ordered_before(work, target)
    consumer.wait_event(event)
    assert streams.ordered_before(work, target) and not streams.host_has_seen(work)
    consumer.synchronize()
    assert streams.host_has_seen(work) and not streams.ordered_before(later, target)
    torch.npu.synchronize()
    assert streams.host_has_seen(later)


def test_stream_blocks_nest_and_backward_crosses_them():
    outer, inner = torch.npu.Stream(), torch.npu.Stream(priority=-1)
    x = torch.ones(3, device="npu", requires_grad=True)
    outer.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(outer):
        with inner, torch.npu.stream(None):
            assert torch.npu.current_stream() == torch.accelerator.current_stream() == inner
        y = (x * 3).sum()
        x.record_stream(outer)
    torch.npu.current_stream().wait_stream(outer)
    y.backward()
    assert x.grad.tolist() == [3] * 3 and (outer.priority, inner.priority) == (0, -1)
    assert len({outer, inner, torch.npu.current_stream(), torch.npu.default_stream()}) == 3


def test_event_times_need_two_timed_records():
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    start.record()
    with pytest.raises(RuntimeError, match="recorded"):
        start.elapsed_time(end)
    end.record()
    assert start.elapsed_time(end) > 0 and end.recorded_time() > start.recorded_time()


def test_memory_statistics_snapshot_and_summary_agree():
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    x = torch.empty(3 << 20, dtype=torch.uint8, device="npu")
    address, held = x.data_ptr(), before + (3 << 20) + 512
    assert torch.npu.memory_allocated() == torch.npu.memory_stats()["allocated_bytes.all.current"] == held
    assert sum(segment["allocated_size"] for segment in torch.npu.memory_snapshot()) == held
    assert f"{held >> 10} KiB" in torch.npu.memory_summary()
    del x
    assert (torch.npu.memory_allocated(), torch.npu.max_memory_allocated()) == (before, held)
    [cached] = [segment for segment in torch.npu.memory_snapshot() if segment["address"] == address]
    assert cached["blocks"][0]["state"] == "inactive"
    free, total = torch.npu.mem_get_info()
    torch.npu.empty_cache()
    assert torch.npu.mem_get_info() == (free + cached["total_size"], total)


def test_a_memory_fraction_raises_torchs_error():
    torch.npu.set_per_process_memory_fraction(0.01)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
            torch.empty(1 << 30, dtype=torch.uint8, device="npu")
        assert torch.npu.get_per_process_memory_fraction() == 0.01
    finally:
        torch.npu.set_per_process_memory_fraction(1.0)
    with pytest.raises(ValueError, match="Invalid fraction"):
        torch.npu.set_per_process_memory_fraction(1.5)


def test_raw_allocations_are_freed_once():
    before = torch.npu.memory_allocated()
    address = torch.npu.caching_allocator_alloc(100)
    assert torch.npu.memory_allocated() == before + 512
    torch.npu.caching_allocator_delete(address)
    assert torch.npu.memory_allocated() == before
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.npu.caching_allocator_delete(address)


def test_pinned_and_swapped_memory_are_the_hosts():
    torch.npu.host_empty_cache()
    torch.npu.reset_peak_host_memory_stats()
    before, on_device = torch.npu.host_memory_stats(), torch.npu.memory_allocated()
    pinned, swapped = torch.ones(100).pin_memory(), torch_npu.empty_with_swapped_memory([100], device="npu")
    assert torch.npu.host_memory_stats()["active_bytes.current"] == before["active_bytes.current"] + 512
    assert torch.npu.memory_allocated() == on_device
    assert swapped.is_npu and (swapped.copy_(pinned) + 1).tolist() == [2] * 100
    del pinned
    torch.npu.host_empty_cache()
    after = torch.npu.host_memory_stats()
    assert after["allocations.current"] == before["allocations.current"] == after["allocations.peak"] - 1


def test_combined_tensors_share_one_buffer():
    parts = [torch.nn.Parameter(torch.ones(2, 3, device="npu")), torch.zeros(4, device="npu")]
    combined = torch_npu.utils.npu_combine_tensors(parts)
    combined += 2
    assert [part.sum().item() for part in parts] == [18, 8] and parts[0].requires_grad
    assert torch_npu.utils.get_part_combined_tensor(combined, 5, 2).tolist() == [3, 2]
    assert torch_npu.utils.is_combined_tensor_valid(combined, parts)
    assert not torch_npu.utils.is_combined_tensor_valid(combined, [parts[1].clone()])
    with pytest.raises(RuntimeError, match="not all in a tensor of 10"):
        torch_npu.utils.get_part_combined_tensor(combined, 8, 3)


def test_random_state_is_saved_and_restored():
    torch.manual_seed(5)
    state, host_state = torch.npu.get_rng_state_all(), torch.get_rng_state()
    first = torch.rand(8, device="npu")
    assert state[0].numel() == 16 and torch.npu.initial_seed() == 5 and torch.equal(host_state, torch.get_rng_state())
    with torch.random.fork_rng(device_type="npu"):
        second = torch.rand(8, device="npu")
    assert torch.equal(second, torch.rand(8, device="npu")) and not torch.equal(first, second)
    torch.npu.set_rng_state_all(state)
    assert torch.equal(first, torch.rand(8, device="npu"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dynamic", [True, False])
def test_grad_scaler_skips_an_overflow_only_when_dynamic(dynamic):
    weight = torch.nn.Parameter(torch.ones(2, 2, device="npu"))
    optimizer, scaler = torch.optim.SGD([weight], lr=1.0), torch.npu.amp.GradScaler(1024.0, dynamic=dynamic)
    for size in (0.25, 1000.0):
        optimizer.zero_grad()
        with torch.npu.amp.autocast():
            product = torch.full((1, 2), size, device="npu") @ weight
        scaler.scale(product.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert product.dtype == torch.float16
    assert weight.flatten().tolist() == [0.75 if dynamic else -float("inf")] * 4
    restored = torch.npu.amp.GradScaler()
    restored.load_state_dict(scaler.state_dict())
    assert (restored.get_scale(), restored._dynamic) == (512 if dynamic else 1024, dynamic)


def test_an_overflow_also_stops_later_optimizers():
    weights = [torch.nn.Parameter(torch.ones(1, device="npu")) for _ in range(3)]
    scaler = torch.npu.amp.GradScaler()
    scaler.scale(weights[0] + weights[1] * float("inf") + weights[2]).backward()
    for optimizer in [torch.optim.SGD([weight], lr=1.0) for weight in weights]:
        scaler.step(optimizer)
    assert [weight.item() for weight in weights] == [0, 1, 1]


def test_switches_reach_the_device_and_refuse_bad_values(monkeypatch):
    monkeypatch.setattr(options, "_values", {})
    monkeypatch.setattr(options, "on_change", [])
    assert not options.allow_internal_format() and not options.internal_format_refused()
    torch.npu.config.allow_internal_format = False
    torch.npu.set_compile_mode(jit_compile=True)
    assert options.internal_format_refused() and options.jit_compile()
    with torch.npu.aclnn.flags(allow_hf32=False):
        assert not torch.npu.conv.allow_hf32
    assert torch.npu.aclnn.allow_hf32 and not torch.npu.matmul.allow_hf32
    with pytest.raises(ValueError, match="ACL_PRECISION_MODE"):
        torch.npu.set_option({"ACL_PRECISION_MODE": "fast"})
    with pytest.warns(UserWarning, match="'TYPO'"):
        torch.npu.set_option({"TYPO": 1})


def test_legacy_tensor_types():
    x = torch.npu.HalfTensor([1, 2])
    assert (x.device.type, x.dtype, x.tolist()) == ("npu", torch.float16, [1, 2])
    assert isinstance(x, torch.npu.HalfTensor) and not isinstance(x.cpu(), torch.npu.HalfTensor)
    assert torch.npu.IntTensor(2, 3).shape == (2, 3)
    assert torch.ones(2).type(torch.npu.LongTensor).type() == "torch.npu.LongTensor"


def test_transfer_to_npu_runs_a_program_written_for_cuda():
    run("""
import io, torch, torch_npu
from torch_npu.contrib import transfer_to_npu

assert torch.cuda.is_available() and torch.cuda.get_device_name("cuda:0").startswith("Ascend")
torch.cuda.set_device(torch.device("cuda:0"))
generator = torch.Generator("cuda").manual_seed(1)
assert isinstance(generator, torch.Generator) and isinstance(torch.cuda.Stream(), torch.Stream)
x = torch.randn(4, 3, device="cuda", generator=generator)
with torch.device("cuda"):
    inside = torch.nn.Linear(3, 3)
file = io.BytesIO()
torch.save(x.cpu(), file)
file.seek(0)
model = torch.nn.LazyLinear(2).cuda().to("cuda:0")
made = [x, inside.weight, x.cpu().cuda(), x.cpu().to(0), x.new_ones(2, device="cuda"), torch.cuda.FloatTensor(2)]
made += [torch.load(file, map_location="cuda:0"), torch.zeros_like(x, device=torch.device("cuda"))]
assert all(tensor.is_cuda and tensor.device.type == "npu" for tensor in made)

optimizer, scaler = torch.optim.Adam(model.parameters()), torch.cuda.amp.GradScaler(8.0)
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    with torch.autocast("cuda"):
        y = model(x)
scaler.scale(y.float().sum()).backward()
before = model.bias.detach().clone()
scaler.step(optimizer)
assert y.dtype == torch.float16 and not torch.equal(before, model.bias)
assert "aten::linear" in {event.key for event in profile.key_averages()}

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    doubled = torch.jit.script(lambda x: x * 2)(x)
graph.replay()
torch.cuda.synchronize()
assert torch.equal(doubled, x + x) and torch.cuda.max_memory_allocated() > 0
assert torch.equal(torch.compile(lambda x: x + torch.ones(3, device="cuda"), backend="eager")(x), x + 1)
""")

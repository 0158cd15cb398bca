"""Tapes replay natively, on npu and on the CPU. The kernels here are ctypes callbacks, so no compiler is involved."""

import ctypes
import gc
import random
import struct
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_npu  # noqa: F401

from foothill.runtime.arena import Lifetime, plan_arena
from foothill.runtime.replay import Replay, Selector
from foothill.runtime.storage import backing_alias, mark_written, write_count
from foothill.runtime.tape import AtenCall, KernelCall, TapeBuilder

aten = torch.ops.aten
ENTRY = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
both_devices = pytest.mark.parametrize("device", ["cpu", "npu"])


def call(tape, op, *args, shape=None, strides=None, **kwargs):
    result = tape.result(torch.float32, shape or args[0].shape, strides)
    tape.steps.append(AtenCall(op, args, kwargs, (result,)))
    return result


def one_input(*shape):
    tape = TapeBuilder()
    return tape, tape.input(torch.float32, shape, torch.empty(shape).stride())


def chain(device, length=1024, steps=6):
    tape, value = one_input(length)
    for _ in range(steps):
        out = tape.empty(torch.float32, (length,))
        tape.steps.append(AtenCall(aten.add.out, (value, 1), {"out": out}, (None,)))
        value = call(tape, aten.mul.Tensor, out, 2)
    return Replay(tape.finish([value]), device)


@both_devices
def test_a_kernel_gets_its_words_and_each_task_once(device):
    seen = []

    @ENTRY
    def scale(words, begin, end, scratch):
        source, target = (ctypes.cast(words[index], ctypes.POINTER(ctypes.c_float)) for index in (0, 1))
        (factor,) = struct.unpack("d", struct.pack("q", words[3]))
        for index in range(begin, end):
            target[index] = source[index] * factor + words[2]
        seen.append((range(begin, end), scratch, threading.get_native_id()))

    tape, x = one_input(30)
    out = tape.empty(torch.float32, (25,))
    arguments = (x.as_strided((25,), (1,), 5), out, -3, 0.5)
    tape.steps.append(KernelCall("scale", ctypes.cast(scale, ctypes.c_void_p).value, arguments, (out,), 25, 4, 100))
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        (result,) = Replay(tape.finish([out]), device)(torch.arange(30.0, device=device))
    finally:
        torch.set_num_threads(threads)
    assert result.device.type == device and torch.equal(result.cpu(), torch.arange(5.0, 30) * 0.5 - 3)
    assert sorted(task for tasks, _, _ in seen for task in tasks) == list(range(25))
    assert len({scratch for _, scratch, _ in seen}) == len({thread for _, _, thread in seen}) == 2
    assert all(scratch % 64 == 0 for _, scratch, _ in seen)


@both_devices
def test_replays_from_several_threads_share_nothing(device):
    replay = chain(device)
    inputs = [torch.full((1024,), float(number), device=device) for number in range(200)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(replay, inputs))
    for number, (given, (output,)) in enumerate(zip(inputs, outputs, strict=True)):
        assert (given == number).all() and (output == 64 * number + 126).all()


def test_memory_is_reused_within_a_replay_and_none_is_held_after():
    replay, x = chain("npu", 1 << 18, steps=12), torch.ones(1 << 18, device="npu")
    gc.collect()
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    replay(x)
    assert torch.accelerator.max_memory_allocated() - before < 3.1 * x.nbytes
    assert torch.accelerator.memory_allocated() == before


def test_blocks_that_live_together_never_overlap():
    rng = random.Random(0)
    for _ in range(50):
        lives = {}
        for key in range(30):
            first = rng.randrange(20)
            lives[key] = Lifetime(first, first + rng.randrange(5), rng.choice([0, 1, 64, 100, 1000]))
        offsets, total = plan_arena(lives)
        for now in range(25):
            alive = [key for key, life in lives.items() if life.first <= now <= life.last]
            used = [byte for key in alive for byte in range(offsets[key], offsets[key] + lives[key].nbytes)]
            assert len(set(used)) == len(used) and max(used, default=0) <= total
        assert all(offset % 64 == 0 for offset in offsets.values())


def test_freed_neighbours_join_and_the_tightest_gap_is_taken():
    sizes_and_ends = {"a": (128, 0), "b": (64, 0), "c": (64, 1), "d": (64, 0), "e": (64, 1)}
    lives = {key: Lifetime(0, last, size) for key, (size, last) in sizes_and_ends.items()}
    offsets, total = plan_arena(lives | {"joined": Lifetime(1, 1, 192), "tight": Lifetime(1, 1, 64)})
    assert (offsets["joined"], offsets["tight"], total) == (offsets["a"], offsets["d"], 384)


@both_devices
def test_results_take_their_declared_layout_and_never_alias_an_argument(device):
    tape, x = one_input(3, 4)
    transposed = call(tape, aten.neg.default, x, strides=(1, 3))
    same = call(tape, aten.alias.default, x)
    tape.steps.append(AtenCall(aten.zero_.default, (x,), {}, (None,)))
    joined = call(tape, aten.cat.default, [same, transposed], shape=(6, 4))
    given = torch.randn(3, 4).to(device)
    expected, version = given.clone(), given._version
    outputs = Replay(tape.finish([transposed, same, joined, x.permute((1, 0)), joined.permute((1, 0))]), device)(given)
    assert outputs[0].stride() == (1, 3) and torch.equal(outputs[0], -expected)
    assert torch.equal(outputs[1], expected) and torch.equal(outputs[2], torch.cat([expected, -expected]))
    assert not given.any() and given._version > version
    assert outputs[3].data_ptr() == given.data_ptr() and outputs[4].data_ptr() == outputs[2].data_ptr()
    assert {output.device.type for output in outputs} == {device}


def test_outputs_can_go_to_the_host():
    tape, x = one_input(4)
    outputs = [call(tape, aten.neg.default, x), call(tape, aten.abs.default, x)]
    first, second = Replay(tape.finish(outputs), "npu", output_devices=["cpu", "npu"])(torch.ones(4, device="npu"))
    assert (first.device.type, second.device.type, first.tolist()) == ("cpu", "npu", [-1] * 4)


def test_random_steps_draw_from_the_device():
    tape = TapeBuilder()
    replay = Replay(tape.finish([call(tape, aten.randn.default, [8], shape=(8,))]), "npu")
    torch.manual_seed(1)
    expected, host_state = [torch.randn(8, device="npu") for _ in range(2)], torch.get_rng_state()
    torch.manual_seed(1)
    assert all(torch.equal(replay()[0], each) for each in expected)
    assert torch.equal(torch.get_rng_state(), host_state)


def shrunk():
    tensor = torch.ones(3, 4, device="npu")
    tensor.untyped_storage().resize_(8)
    return tensor


@pytest.mark.parametrize(
    "arguments, message",
    [
        (lambda: [], "takes 1 tensors"),
        (lambda: [1.0], "expected a tensor"),
        (lambda: [torch.ones(3, 5)], "shape"),
        (lambda: [torch.ones(3, 4).half()], "Half"),
        (lambda: [torch.ones(4, 3).t()], "strides"),
        (lambda: [torch.ones(3, 4)._neg_view()], "negative"),
        (lambda: [torch.ones(3, 4, device="meta")], "plain npu or CPU"),
        (lambda: [torch.ones(3, 4).to_sparse()], "plain npu or CPU"),
        (lambda: [shrunk()], "freed or resized"),
    ],
)
def test_a_wrong_call_is_refused(arguments, message):
    tape, x = one_input(3, 4)
    with pytest.raises((TypeError, RuntimeError), match=message):
        Replay(tape.finish([call(tape, aten.neg.default, x)]), "npu")(*arguments())


def test_a_wrong_tape_is_refused():
    tape = TapeBuilder()
    with pytest.raises(ValueError, match="bytes 0 to 20 of a slot of 16"):
        Replay(tape.finish([tape.empty(torch.float32, (4,)).as_strided((5,), (1,))]), "cpu")
    with pytest.raises(ValueError, match="before the step that fills it"):
        Replay(tape.finish([tape.result(torch.float32, (4,))]), "cpu")
    tape, x = one_input(4)
    with pytest.raises(RuntimeError, match=r"aten::neg returned float of shape \[4\]"):
        Replay(tape.finish([call(tape, aten.neg.default, x, shape=(5,))]), "cpu")(torch.ones(4))


def test_a_step_raises_and_warns_as_torch_does():
    tape, x = one_input(4)
    index = tape.input(torch.int64, (1,), (1,))
    picked = call(tape, aten.index.Tensor, x, [index], shape=(1,))
    replay = Replay(tape.finish([call(tape, aten.var.correction, picked, [0], keepdim=True)]), "npu")
    with pytest.raises(IndexError, match="out of bounds"):
        replay(torch.ones(4).npu(), torch.tensor([4]).npu())
    with pytest.warns(UserWarning, match="degrees of freedom"):
        replay(torch.ones(4).npu(), torch.tensor([3]).npu())


def test_overlapping_arguments_are_handed_over():
    tape, x = one_input(4)
    tape.steps.append(AtenCall(aten.add_.Tensor, (x, tape.input(torch.float32, (4,), (1,))), {}, (None,)))
    replay = Replay(tape.finish([]), "npu", overlapping=lambda *_: "overlap")
    whole = torch.ones(8, device="npu")
    assert replay(whole[:4], whole[3:7]) == "overlap"
    assert replay(whole[:4], whole[4:]) == () and whole.tolist() == [2] * 4 + [1] * 4


def deriving(device, fills):
    @ENTRY
    def count(*_):
        fills.append(1)

    def fill(target):
        tape.steps.append(KernelCall("count", ctypes.cast(count, ctypes.c_void_p).value, (), (), 1, 1, 0))
        tape.steps.append(AtenCall(aten.neg.out, (weight,), {"out": target}, (None,)))

    tape, weight = one_input(4)
    negated = tape.derive(weight, "negated", torch.float32, (4,), fill)
    replay = Replay(tape.finish([call(tape, aten.clone.default, negated)]), device)
    replay.callback = count
    return replay


def write_by_tape(weight):
    tape, x = one_input(4)
    tape.steps.append(AtenCall(aten.mul_.Tensor, (x, 3), {}, (None,)))
    Replay(tape.finish([]), "npu")(weight)


def write_and_raise(weight):
    tape, x = one_input(4)
    tape.steps.append(AtenCall(aten.index_fill_.int_Scalar, (x, 0, torch.tensor([0, 9]), 5), {}, (None,)))
    with pytest.raises(IndexError):
        Replay(tape.finish([]), "npu")(weight)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.mul_(2),
        lambda weight: weight[1:].copy_(torch.zeros(3)),
        lambda weight: torch._foreach_add_([weight], 1),
        lambda weight: torch.from_dlpack(weight).add_(1),
        lambda weight: weight.untyped_storage().fill_(0),
        lambda weight: torch.batch_norm(weight.new_ones(2, 4), None, None, weight, weight + 1, True, 0.5, 1, False),
        lambda weight: (backing_alias(weight).add_(1), mark_written(weight)),
        write_by_tape,
        write_and_raise,
    ],
)
def test_a_derived_tensor_is_shared_until_its_source_is_written(write):
    fills, weight = [], torch.arange(4.0, device="npu")
    first, second = deriving("npu", fills), deriving("npu", fills)
    assert torch.equal(first(weight)[0], second(weight)[0]) and len(fills) == 1
    count = write_count(weight)
    write(weight)
    assert write_count(weight) > count
    assert torch.equal(first(weight)[0], -weight) and len(fills) == 2


def test_a_derived_tensor_follows_the_offset_and_dies_with_its_source():
    fills = []
    replay = deriving("npu", fills)
    gc.collect()
    before = torch.accelerator.memory_allocated()
    rows = torch.randn(2, 4, device="npu")
    assert all(torch.equal(replay(row)[0], -row) for row in (*rows, *rows)) and len(fills) == 2
    del rows
    assert torch.accelerator.memory_allocated() == before
    host = torch.ones(4)
    replay(host), replay(host)
    assert len(fills) == 4


def test_a_selector_tells_calls_apart_and_is_bounded():
    misses = []
    selector = Selector(lambda *args: misses.append(args) or (lambda *tensors: len(tensors)), capacity=32)
    x = torch.ones(2, 2)
    calls = [(x,), (x.t(),), (x.half(),), (x.npu(),), (x[:1],), (x, x), (x, None), (None, x), (x, "a"), (x, (1, 2))]
    calls += [(x, value) for value in (1, 1.0, True, 0.0, -0.0, float("nan"))]
    for arguments in calls * 2:
        assert selector(*arguments) == sum(map(torch.is_tensor, arguments))
    assert len(misses) == len(calls)
    for size in range(100):
        selector(x, size + 2), selector(x)
    assert len(selector.choices()) <= 32 and len(misses) == len(calls) + 100
    with pytest.raises(TypeError, match="unhashable"):
        selector([1])


def test_a_selector_in_a_cycle_is_collected():
    class Owner:
        def miss(self):
            return tuple

    owner = Owner()
    owner.selector = Selector(owner.miss)
    owner.selector()
    reference = weakref.ref(owner)
    del owner
    gc.collect()
    assert reference() is None

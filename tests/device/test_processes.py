"""What only a fresh process shows: activation, fork, other processes and exit."""

import os
import subprocess
import sys


def run(tmp_path, program, **settings):
    (tmp_path / "program.py").write_text(program)
    command = [sys.executable, tmp_path / "program.py"]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("finished\n")


def test_first_uses_several_devices_fork_spawn_gloo_and_exit(tmp_path):
    program = """
import sys, threading, time
import torch
import torch_npu
from foothill.runtime.glue import HOOKS

def double(requests, answers, received):
    answers.put(requests.get() * 2)
    received.wait()

if __name__ == "__main__":
    assert not {"llvmlite", "torch._dynamo", "sympy"} & sys.modules.keys()
    staged = torch.ones(2, device="npu:1").to("cpu", non_blocking=True)
    torch.npu.current_stream(2).wait_stream(torch.npu.current_stream(1))  # before any other stream exists
    assert staged.to("npu:2", non_blocking=True).tolist() == [1, 1]
    torch.Generator("npu"), torch.Stream("npu"), torch.Event("npu").record()
    assert torch.ones(2).pin_memory().is_pinned()

    far = torch.ones(2, device="npu:3")
    before = torch.accelerator.memory_allocated(0)
    assert far.resize_(5000).untyped_storage().device == (far + 1).device == torch.device("npu:3")
    assert far.clone().set_().untyped_storage().device == far.device
    assert torch.accelerator.memory_allocated(0) == before < torch.accelerator.memory_allocated(3)
    for call, message in [(lambda: far + far.npu(0), "npu:3 and npu:0"), (lambda: far.npu(4), "npu:4")]:
        try:
            call()
        except RuntimeError as error:
            assert message in str(error), error
        else:
            raise AssertionError(message)

    host, batch = torch.nn.Linear(3, 2), torch.randn(5, 3)
    (expected := host(batch)).square().sum().backward()
    for devices, given in (([0], batch.npu()), (None, batch.npu()), ([0, 2], batch)):
        model = torch.nn.Linear(3, 2).npu()
        model.load_state_dict(host.state_dict())
        (got := torch.nn.DataParallel(model, devices)(given)).square().sum().backward()
        torch.testing.assert_close([got.cpu(), model.weight.grad.cpu()], [expected, host.weight.grad])

    # Both start OpenMP's threads, which a forked child does not have.
    torch.set_num_threads(2)
    weight = torch.ones(512, 512, device="npu", requires_grad=True)
    weight.t().contiguous().exp().sum().backward()
    for method in ("fork", "spawn"):
        context = torch.multiprocessing.get_context(method)
        requests, answers, received = context.Queue(), context.Queue(), context.Event()
        child = context.Process(target=double, args=(requests, answers, received), daemon=True)
        child.start()
        requests.put(weight.grad if method == "spawn" else weight.grad.cpu())
        answer = answers.get(timeout=300)
        received.set()
        assert answer.is_npu == (method == "spawn") and torch.equal(answer.cpu(), weight.grad.cpu() * 2)
    # A child must not inherit the lock of a thread that is writing a private format.
    tiles, started = torch_npu.npu_format_cast(torch.zeros(2, 2).npu(), 29), threading.Event()
    slow_write = (lambda _: (started.set(), time.sleep(0.2)), [tiles], {}, [tiles])
    threading.Thread(target=HOOKS["with_base_formats"], args=slow_write).start()
    started.wait()
    child = torch.multiprocessing.get_context("fork").Process(target=tiles.neg_, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0

    loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1, pin_memory=True, timeout=300)
    assert [(batch.is_pinned(), batch.npu().sum().item()) for batch in loader] == [(True, 1), (True, 5)]

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.distributed.all_reduce(total := torch.ones(2))
    assert total.tolist() == [1, 1]
    weight.sum().backward()
    print("finished")
"""
    run(tmp_path, program, FOOTHILL_DEVICES="4", GLOO_SOCKET_IFNAME="lo")


def test_asking_for_a_gpu_where_there_is_none(tmp_path):
    program = """
import pytest

for _ in range(2):  # a library may have swallowed the first
    with pytest.raises(RuntimeError, match="FOOTHILL_BACKING is cuda, but .* Unset it"):
        import torch_npu
print("finished")
"""
    run(tmp_path, program, FOOTHILL_BACKING="cuda", CUDA_VISIBLE_DEVICES="")


def test_inductor_still_compiles_cpu_graphs(tmp_path):
    program = """
import torch
import torch_npu
from torch._inductor.utils import run_and_get_code

# Probing the processor and precompiling headers would take most of a minute.
options = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
x = torch.randn(8)
with torch._inductor.config.patch(options):
    result, (code,) = run_and_get_code(torch.compile(lambda x: x.sin() * 2, fullgraph=True), x)
assert "cpp_fused" in code and torch.allclose(result, x.sin() * 2)
print("finished")
"""
    run(tmp_path, program)


def test_a_failed_build_warns_and_leaves_the_cpu_working(tmp_path):
    program = """
import pytest, torch
with pytest.warns(RuntimeWarning, match="install g"):
    import torch_npu
assert not torch.npu.is_available() and torch.npu.device_count() == 0 and not torch.accelerator.is_available()
for use in (lambda: torch.ones(1, device="npu"), lambda: torch.ones(1).to("npu"), lambda: torch.ones(1).npu()):
    with pytest.raises(RuntimeError, match="install g"):
        use()
torch.manual_seed(0)
model = torch.nn.Linear(2, 2)
for batch in torch.utils.data.DataLoader(torch.ones(2, 2)):
    model(batch).sum().backward()
with torch.random.fork_rng():
    assert model.weight.grad.any() and not batch.is_pinned()
print("finished")
"""
    run(tmp_path, program, FOOTHILL_CACHE_DIR=str(tmp_path / "cache"), CXX="false")


def test_tapes_need_no_device_and_another_backend_is_named(tmp_path):
    program = """
import pytest, torch
from foothill.runtime.replay import Replay
from foothill.runtime.tape import AtenCall, TapeBuilder

tape = TapeBuilder()
x, y = tape.input(torch.float32, (2,), (1,)), tape.result(torch.float32, (2,))
tape.steps.append(AtenCall(torch.ops.aten.neg.default, (x,), {}, (y,)))
assert Replay(tape.finish([y]), "cpu")(torch.ones(2))[0].resize_(500)[:2].tolist() == [-1, -1]
assert torch.accelerator.current_accelerator() == (torch.version.cuda and torch.device("cuda"))

torch.utils.rename_privateuse1_backend("other")
with pytest.warns(RuntimeWarning, match="'other' has taken it"):
    import torch_npu
assert not torch.npu.is_available()
print("finished")
"""
    run(tmp_path, program)

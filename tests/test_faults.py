"""Compiled code under damage, threads, fork, Ctrl-C and exit, and at its limits."""

import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pypto
import pytest
import torch
import torch_npu  # noqa: F401
from mindiesd.compilation import MindieSDBackend

from foothill.graph import backend
from foothill.kernel import language as tl
from foothill.kernel.llvm import jit
from foothill.runtime import internals
from foothill.runtime.garbage import collector_paused
from foothill.runtime.glue import native
from foothill.runtime.locks import fork_safe_lock
from foothill.runtime.program import load_program
from foothill.runtime.replay import Replay
from foothill.runtime.tape import TapeBuilder


def add(x, out, *, amount):
    for span in tl.parallel(tl.Blocks(x.shape[0], 1024)):
        out[span].store(x[span].load() + amount)


def adding(amount, size=4):
    """A tape whose kernel this process has not loaded before."""
    tape = TapeBuilder()
    x, out = tape.input(torch.float32, [size], [1]), tape.empty(torch.float32, [size])
    tl.kernel(add).launch(tape, x, out, amount=amount)
    return tape.finish([out])


def adds(amount):
    assert Replay(adding(amount), "cpu")(torch.zeros(4))[0].tolist() == [amount] * 4


@pytest.fixture
def cache(tmp_path, monkeypatch):
    native()
    monkeypatch.setenv("FOOTHILL_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_another_kernel_s_file_is_not_run(cache):
    adds(1)
    adds(2)
    one, other = (cache / "kernels").iterdir()
    other.write_bytes(one.read_bytes())
    one.write_bytes(one.read_bytes()[:500])
    adds(1)
    adds(2)
    assert len(one.read_bytes()) > 500 and one.read_bytes() != other.read_bytes()


def test_a_damaged_or_foreign_graph_is_traced_again(cache, monkeypatch):
    class Foreign:
        def __reduce__(self):
            return os.mkdir, (str(cache / "ran"),)

    def function(x):
        for _ in range(60):
            x = x.t()
        return x + 1

    def run():
        torch._dynamo.reset()
        assert torch.compile(function, backend=MindieSDBackend())(torch.ones(2, 2).npu()).tolist() == [[2, 2]] * 2

    traces, trace = [], backend.trace_graph
    monkeypatch.setattr(backend, "trace_graph", lambda *args: traces.append(None) or trace(*args))
    run()
    run()
    (entry,) = (cache / "graphs").iterdir()
    whole = entry.read_bytes()
    for damaged in (whole[:-40], pickle.dumps(Foreign()) + whole[-32:]):
        entry.write_bytes(damaged)
        run()
    assert len(traces) == 3 and not (cache / "ran").exists()


def test_code_stays_loaded_while_a_program_holds_it_and_no_longer(monkeypatch):
    monkeypatch.setattr(jit, "KERNELS_A_LINKER", 1)
    tape = adding(1)
    lease, program = weakref.ref(tape.steps[0].entry.lease), load_program(tape, torch.device("cpu"))
    del tape
    gc.collect()
    adds(2)
    assert lease() and native().bind_replay((program, None))(torch.zeros(4))[0].tolist() == [1] * 4
    del program
    assert lease() is None
    library = jit._unused[-1]
    adds(2)
    assert library.closed


def test_captures_of_new_shapes_leave_no_pile_of_fake_answers(monkeypatch):
    monkeypatch.setattr(internals, "FAKE_ANSWERS_KEPT", 5)
    kept = []
    for rows in range(101, 121):
        x = torch.ones(rows, 3, device="npu")
        with torch.npu.graph(torch.npu.NPUGraph()):
            x.cumsum(0)
        kept.append(len(internals.FakeTensorMode.cache))
    assert 0 < max(kept) < 15


def test_threads_compile_at_once_and_a_fork_among_them_can_too(cache):
    started, forking = threading.Event(), threading.Event()

    def slow_compile():
        with jit._lock:
            started.set()
            forking.wait()
            adds(0)

    with ThreadPoolExecutor(5) as pool:
        results = [pool.submit(slow_compile), *(pool.submit(adds, number % 2) for number in range(4))]
        started.wait()
        child = multiprocessing.get_context("fork").Process(target=adds, args=[3], daemon=True)
        forking.set()
        child.start()
        child.join(120)
    assert child.exitcode == 0 and [result.result() for result in results] == [None] * 5


def test_a_fork_waits_for_locks_that_are_taken_in_either_order():
    locks, holding = [fork_safe_lock(), fork_safe_lock()], threading.Event()

    def nest(outer, inner):
        with outer:
            holding.set()
            threading.Event().wait(0.05)
            with inner:
                pass

    for order in (locks, locks[::-1]):
        holding.clear()
        threading.Thread(target=nest, args=order, daemon=True).start()
        holding.wait()
        if not (child := os.fork()):
            os._exit(sum(not lock.acquire(blocking=False) for lock in locks))
        assert os.waitpid(child, 0)[1] == 0


def test_the_collector_comes_back_after_the_last_pause_and_in_a_child():
    paused, ending = threading.Event(), threading.Event()

    @collector_paused()
    def pause():
        paused.set()
        ending.wait()

    with pytest.raises(KeyboardInterrupt), collector_paused():
        (thread := threading.Thread(target=pause, daemon=True)).start()
        paused.wait()
        raise KeyboardInterrupt
    if not (child := os.fork()):
        os._exit(gc.isenabled())
    while_paused = gc.isenabled()
    ending.set()
    thread.join()
    assert not while_paused and gc.isenabled() and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


@pytest.fixture
def ctrl_c():
    """Calling it has the interrupt come after that much processor time."""
    previous = signal.signal(signal.SIGPROF, signal.default_int_handler)
    yield lambda seconds: signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, previous)


def test_ctrl_c_stops_a_long_replay_between_steps(ctrl_c):
    size, steps, tape = 1 << 26, 5000, TapeBuilder()
    x, counter = tape.input(torch.uint8, [size], [1]), tl.kernel(add)
    counter.launch(tape, x, x, amount=1)
    tape.steps *= steps
    last = tape.input(torch.uint8, [1], [1])
    counter.launch(tape, last, last, amount=1)
    replay, counts, done = Replay(tape.finish([]), "cpu"), *(torch.zeros(n, dtype=torch.uint8) for n in (size, 1))
    with pytest.raises(KeyboardInterrupt):
        ctrl_c(0.05)
        replay(counts, done)
    assert done.item() == 0 and counts.min() == counts.max()
    adds(1)


def test_ctrl_c_in_a_compile_leaves_the_next_one_whole(cache, monkeypatch):
    for name in ("_optimised", "_linker"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(jit, name, lambda *_: signal.default_int_handler(signal.SIGINT, None))
            adds(1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(adds, 1).result(120)


def test_an_import_after_ctrl_c_in_the_build_and_exit_while_daemon_threads_work(tmp_path):
    program = f"""
import os, random, runpy, signal, threading, unittest.mock, pytest, torch
signal.signal(signal.SIGINT, signal.default_int_handler)
settings = dict(FOOTHILL_CACHE_DIR={str(tmp_path)!r}, CXX="sh -c 'kill -INT $PPID; exec sleep 30'")
with unittest.mock.patch.dict(os.environ, settings), pytest.raises(KeyboardInterrupt):
    import torch_npu
import torch_npu
assert torch_npu.npu.is_available() and torch_npu.npu.utils and torch.ones(1).npu().item() == 1

here = runpy.run_path({__file__!r})
replay, x, going = here["Replay"](here["adding"](1, 1 << 18), "cpu"), torch.zeros(1 << 18), threading.Semaphore(0)
def repeat(work):
    work()
    going.release()
    while True:
        work()
on_npu = x.npu()
for work in (lambda: replay(x), on_npu.neg, lambda: here["adding"](2), lambda: on_npu.half() * random.random()):
    threading.Thread(target=repeat, args=[work], daemon=True).start()
    going.acquire()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_endless_kernel_is_refused_at_its_line(monkeypatch):
    monkeypatch.setattr("foothill.kernel.ir.MOST_NODES", 300)

    @pypto.frontend.jit
    def endless(x):
        pypto.set_vec_tile_shapes(64)
        for _ in itertools.count():
            x = x + x

    with pytest.raises(pypto.PyptoError, match="(?s)may have 300 operations.*Python loop") as caught:
        endless(torch.ones(4))
    assert caught.value.source.file == __file__


def test_too_large_a_graph_is_refused_before_it_is_traced(monkeypatch):
    monkeypatch.setattr(backend, "MOST_NODES", 3)
    with pytest.raises(Exception, match="graph has 4 nodes, and the limit is 3"):
        torch.compile(lambda x: x.sin().cos(), backend=MindieSDBackend())(torch.ones(2).npu())


def test_rows_past_two_to_the_31(kernels_run):
    """Only the pages that are touched take memory. `python -m benchmarks large` has every family of kernels."""
    values = torch.randint(-9, 9, (3, 1 << 16), dtype=torch.int8)
    spread = torch.empty_strided((3, 1 << 16), (2**30 + 64, 1), dtype=torch.int8, device="npu").copy_(values)
    assert torch.equal(spread.t().contiguous().cpu(), values.t())
    assert torch.equal(torch.compile(lambda x: x.sum(0), backend=MindieSDBackend())(spread).cpu(), values.sum(0))
    del spread
    torch.npu.empty_cache()
    assert {"copy_tiles", "fused"} <= set(kernels_run)

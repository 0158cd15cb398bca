"""The fuzzer finds the faults that are planted here."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from foothill.graph.decompose import table

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))

from fuzz.compare import Outcome, judge, shrink  # noqa: E402
from fuzz.modes import MODES  # noqa: E402
from fuzz.programs import Input, Program  # noqa: E402
from fuzz.reference import Reference  # noqa: E402

aten = torch.ops.aten


def program_of(*lines, dtype=torch.float32):
    return Program((Input((5, 33), dtype, (1, 0), 2, seed=1),), lines, (lines[-1].split()[0],))


def test_a_wrong_decomposition_is_found_and_shrunk(monkeypatch):
    def outcome(program):
        return judge(program, MODES["fused"]).outcome

    program = program_of("t0 = x0 + x0", "t1 = t0.neg()", "t2 = t1.sum(1)")
    assert outcome(program) is Outcome.CLEAN
    monkeypatch.setitem(table.DECOMPOSITIONS, aten.neg.default, table.DECOMPOSITIONS[aten.abs.default])
    assert outcome(program) is Outcome.WRONG
    small = shrink(program, lambda simpler: outcome(simpler) is Outcome.WRONG)
    assert small.lines == program.lines[:2]
    assert small.inputs == (program.inputs[0].contiguous(),)


@pytest.mark.parametrize(
    ("line", "dtype", "error"),
    [
        ("t0 = x0 * 2", torch.float32, 1e-6),
        ("r0 = x0.softmax(1)", torch.float32, 1e-5),
        ("r0 = x0.tanh()", torch.float16, 5e-3),
        ("r0 = x0.tanh()", torch.bfloat16, torch.nan),
    ],
)
def test_one_wrong_element_is_seen(line, dtype, error):
    reference, name = Reference(program_of(line, dtype=dtype)), line.split()[0]
    got = reference.results[name].clone()
    assert reference.difference(name, got) is None
    got[3, 7] += error
    assert "1 of 165 elements. At [3, 7]" in reference.difference(name, got)


OVERRUNS = """
import sys, torch
from foothill.kernel import language as tl
from foothill.runtime.tape import TapeBuilder
from fuzz import modes
from fuzz.__main__ import main
from fuzz.programs import Input, Program

@tl.kernel
def shifted(x, out, read, written):
    for _ in tl.parallel(1):
        out.as_strided(out.shape, out.strides, written).store(x.as_strided(x.shape, x.strides, read).load())

SHIFTS = [(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)]

def run(program):
    tape = TapeBuilder()
    x, temporary, out = tape.input(torch.int8, [37], [1]), tape.empty(torch.int8, [37]), tape.empty(torch.int8, [37])
    shifted.launch(tape, x, temporary, *SHIFTS[program.inputs[0].seed])
    shifted.launch(tape, temporary, out, 0, 0)
    finished = tape.finish([out])
    yield from [modes._guarded(program, finished, at_end) for at_end in (True, False)]

def generate(seed):
    return Program((Input((37,), torch.int8, (0,), 1, seed),), ("t0 = x0.clone()", "t1 = t0.clone()"), ("t1",))

modes.MODES["planted"] = modes.Mode(run, generate, 1)
sys.exit(main())
"""


def test_one_byte_read_or_written_past_either_end_is_a_crash_and_is_shrunk():
    command = [sys.executable, "-c", OVERRUNS, "--modes", "planted", "--count", "5"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 1
    assert run.stdout.splitlines()[-1].split()[:6] == ["all", "1", "0", "0", "0", "4"], run.stdout + run.stderr
    assert run.stdout.count(f"with status {-signal.SIGSEGV}") == run.stdout.count("return (t0, )") == 4

"""`foothill run` and the pytest plugin, as a user meets them."""

import json
import subprocess
import sys

import pytest

from foothill import cli

# With the argument "fixed", each faulty line gives way to what its message advises.
PROGRAM = """\
import sys
import torch
import torch_npu

fixed = sys.argv[1:] == ["fixed"]
table = torch.arange(12, dtype=torch.float32 if fixed else torch.float64, device="npu").view(3, 4)
table.repeat_interleave(2, dim=1)  # operator-dtype

q = torch.randn(2, 4, 16, 64, device="npu", dtype=torch.float16)
mask = torch.zeros(2, 1, 1, 16, dtype=torch.bool, device="npu")
mask = mask.expand(2, 1, 16, 16) if fixed else mask
torch_npu.npu_fusion_attention(q, q, q, 4, "BNSD", atten_mask=mask)  # fused-argument

counts = torch.arange(3, device="npu").to("cpu", non_blocking=True)
if fixed:
    torch.npu.current_stream().synchronize()
assert counts.tolist() == [0, 1, 2]  # pending-copy-read

x = torch.ones(8, device="npu") * 2  # the other half of the race
side = torch.npu.Stream()
if fixed:
    side.wait_stream(torch.npu.current_stream())
with torch.npu.stream(side):
    x + 1  # stream-race

with torch.npu.graph(torch.npu.NPUGraph()):
    y = x / (x.max() if fixed else x.max().item())  # capture-host-wait
torch.fmax(x, x)
print("finished")
"""


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=600)


def foothill_run(folder, *arguments):
    (folder / "program.py").write_text(PROGRAM)
    main = "import sys; from foothill.cli import main; sys.exit(main())"
    done = python(folder, "-c", main, "run", "--json", "report.json", *arguments)
    return done, json.loads((folder / "report.json").read_text())


def line_of(comment):
    return f"program.py:{next(n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith(comment))}"


def test_one_run_lists_five_faults_with_their_lines(tmp_path):
    done, report = foothill_run(tmp_path, "--keep-going", "--chip", "a3", "program.py")
    assert (done.returncode, done.stdout, report["exit_status"], report["chip"]) == (1, "finished\n", 0, "a3")
    names = ["operator-dtype", "fused-argument", "pending-copy-read", "stream-race", "capture-host-wait"]
    assert [fault["rule"] for fault in report["faults"]] == names
    for fault in report["faults"]:
        assert fault["line"].endswith(line_of(fault["rule"]))
        assert fault["line"] in done.stderr and fault["fix"] in done.stderr
    assert report["faults"][3]["earlier_line"].endswith(line_of("the race"))
    assert [entry["operator"] for entry in report["cpu_fallbacks"]] == ["fmax"]
    assert report["peak_memory_bytes"] > 2 * 4 * 16 * 64 * 2
    assert {"aten::repeat_interleave", "npu::npu_fusion_attention"} <= set(report["operators"]["with_rules"])
    assert "aten::mul" in report["operators"]["merely_ran"]


def test_following_the_fixes_makes_it_pass(tmp_path):
    done, report = foothill_run(tmp_path, "-m", "program", "fixed")
    assert (done.returncode, report["faults"]) == (0, []), done.stderr
    assert "0 faults, 0 warnings, 1 CPU fallback" in done.stderr


def test_a_run_stops_at_the_first_fault_that_is_not_ignored(tmp_path):
    done, report = foothill_run(tmp_path, "--ignore", "operator-dtype", "program.py")
    assert (done.returncode, done.stdout) == (1, "")
    assert [fault["rule"] for fault in report["faults"]] == ["fused-argument"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["--chip", "910", "x.py"], "invalid choice"),
        (["--ignore", "no", "x.py"], "no card rule"),
    ],
)
def test_bad_options_are_refused(arguments, message, capsys, monkeypatch):
    monkeypatch.setenv("FOOTHILL", "")
    with pytest.raises(SystemExit):
        cli.main(["run", *arguments])
    assert message in capsys.readouterr().err


SUITE = """\
import pytest, torch, torch_npu

def test_session_chip():
    assert torch.npu.get_device_name() == "Ascend910_9391"

def test_bfloat16(npu_chip):
    assert torch.npu.get_device_name() == npu_chip.name
    torch.ones(2, dtype=torch.bfloat16, device="npu")

@pytest.mark.npu_chips("a2", "a3")
def test_expected_fault(npu_chip):
    with pytest.raises(RuntimeError):
        torch.empty([1] * 9, device="npu").clone()

@pytest.mark.npu_hardware
def test_timing():
    assert False
"""


def run_pytest(folder, suite, *arguments):
    (folder / "test_user.py").write_text(suite)
    return python(folder, "-m", "pytest", "-p", "foothill.pytest_plugin", "--strict-markers", "--tb=no", *arguments)


def test_the_plugin_runs_each_chip_skips_timing_and_lists_uncaught_faults(tmp_path):
    output = run_pytest(tmp_path, SUITE, "--npu-chip", "a3,310p").stdout
    assert "1 failed, 3 passed, 1 skipped" in output and "FAILED test_user.py::test_bfloat16[310p]" in output
    assert "foothill on Ascend910_9391: 1 fault," in output
    assert f"FAULT [no-bfloat16, on 310p] at {tmp_path}/test_user.py:8" in output


FAULTY_FIXTURE = """\
import pytest, torch, torch_npu

@pytest.fixture
def table():
    return torch.empty([1] * 9, device="npu").clone()

def test_table(table):
    pass
"""


def test_keeping_going_fails_a_test_whose_fixture_has_a_fault(tmp_path, monkeypatch):
    monkeypatch.setenv("FOOTHILL_KEEP_GOING", "1")
    output = run_pytest(tmp_path, FAULTY_FIXTURE).stdout
    assert "1 failed" in output and "FAULT [rank-above-eight]" in output


def test_the_plugin_changes_nothing_without_the_device(tmp_path):
    done = run_pytest(tmp_path, "import sys\ndef test_plain():\n    assert 'torch' not in sys.modules\n", "-q")
    assert done.returncode == 0 and "foothill" not in done.stdout

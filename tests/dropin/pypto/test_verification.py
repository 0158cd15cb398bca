import dataclasses
import json

import pypto
import pytest
import torch
from pypto import DT_FP16, DT_FP32, VerifyError
from pypto.pypto_impl import DeviceTensorData, SetVerifyData

from foothill.kernel import ir, partition
from foothill.kernel.llvm import compiler
from foothill.kernel.rewrite import Rewriter, filtered

X, Y = torch.randn(2, 10, 4, generator=torch.Generator().manual_seed(0))


def subtraction(fault=None):
    @pypto.jit
    def kernel(x, y):
        out = pypto.tensor([10, 4], DT_FP32)
        for i in pypto.loop(2 if fault == "tail" else 3):
            valid = [10 - i * 4, 4]
            a = pypto.view(x, [4, 4], [i * 4, 0], valid)
            b = pypto.view(y, [4, 4], [i % 2 * 4 if fault == "offset" else i * 4, 0], valid)
            pypto.assemble(b - a if fault == "swap" else a - b, [i * 4, 0], out)  # writes
        return out

    return kernel


def test_a_wrong_offset_is_traced_to_its_line_and_iteration(verified, blamed):
    with pytest.raises(VerifyError, match="kernel is at fault") as caught:
        verified(subtraction("offset"), X, Y, expected=[X - Y])
    error = (Y[8:] - Y[:2]).abs()
    row, column = divmod(int(error.argmax()), 4)
    assert caught.value.stage == "as traced" and "# writes" in blamed(caught)
    for text in ("8 of 40 elements differ, within [8:10, 0:4]", f"worst is at [{8 + row}, {column}]", "(at i=2)"):
        assert text in str(caught.value)


def test_a_swapped_operand_is_caught_even_with_the_interpreter_off(blamed):
    pypto.set_verify_golden_data([X, Y, None], [X, Y, X - Y])
    with pytest.raises(VerifyError, match=r"(?s)kernel is at fault.*40 of 40") as caught:
        subtraction("swap")(X.npu(), Y.npu())
    assert "# writes" in blamed(caught)
    assert torch.equal(subtraction("swap")(X, Y), Y - X)  # the golden data served one call


def test_a_missing_tail_is_reported_and_drawn_with_no_golden_data(tmp_path):
    pypto.set_verify_options(enable_pass_verify=True, draw_mismatch=True, output_dir=tmp_path / "out")
    with pytest.raises(VerifyError, match=r"8 of them were never written, within \[8:10, 0:4\]") as caught:
        subtraction("tail")(X, Y)
    assert caught.value.mismatches[0].picture().split() == ["...."] * 8 + ["????"] * 2
    (picture,) = (tmp_path / "out").iterdir()
    assert picture.read_bytes().startswith(b"\x89PNG") and str(picture) in str(caught.value)


class SubtractionAsAddition(Rewriter):
    def visit(self, node):
        (copy,) = super().visit(node)
        if isinstance(copy, ir.Pointwise) and copy.op == "sub":
            copy.op = "add"
        return [copy]


def miscompile(function):
    return SubtractionAsAddition().function(function)


def drop_loads(function):
    return dataclasses.replace(function, body=filtered(function.body, lambda node: not isinstance(node, ir.Load)))


@pytest.mark.parametrize("broken", [miscompile, drop_loads])
@pytest.mark.parametrize("whole", [True, False])
def test_a_broken_pass_is_named(verified, monkeypatch, broken, whole):
    if whole:
        monkeypatch.setattr(partition, "PASSES", (partition.PASSES[0], broken, *partition.PASSES[1:]))
    else:
        passes = compiler.passes
        monkeypatch.setattr(compiler, "passes", lambda processor: (broken, *passes(processor)))
    with pytest.raises(VerifyError, match=f"pass {broken.__name__} is at fault, not the kernel") as caught:
        verified(subtraction(), X, Y, expected=[X - Y])
    assert caught.value.stage == broken.__name__


def test_wrong_native_code_is_told_from_a_wrong_pass(verified, monkeypatch):
    compile_function = compiler.compile_function
    monkeypatch.setattr(compiler, "compile_function", lambda function: compile_function(miscompile(function)))
    with pytest.raises(VerifyError, match="compiler is at fault") as caught:
        verified(pypto.jit(lambda x, y: x - y), X, Y, expected=[X - Y])
    assert caught.value.stage == "native"


def test_nan_agrees_only_with_nan_and_tolerances_can_be_set(verified):
    root, x = pypto.jit(lambda x: pypto.sqrt(x)), torch.tensor([-1.0, 4.0, torch.inf])
    verified(root, x, expected=[x.sqrt()])
    for golden in ([1.0, 2.0, torch.inf], [torch.nan, torch.nan, torch.inf], [torch.nan, 2.01, torch.inf]):
        with pytest.raises(VerifyError, match="1 of 3"):
            verified(root, x, expected=[torch.tensor(golden)])
    pypto.set_verify_options(rtol=0.01)
    verified(root, x, expected=[torch.tensor(golden)])


def run_block(name="step$i"):
    x, out = pypto.tensor([10, 4], DT_FP32), pypto.tensor([10, 4], DT_FP32)
    with pypto.function("main", x, out) as kernel:
        for i in pypto.loop(0, 10, 5):
            out[i : i + 5] = x[i : i + 5] + 1
            pypto.pass_verify_save(out, name, i=i)
            pypto.pass_verify_print("first:", x[i, 0], i)
    return kernel


def test_a_function_block_runs_on_its_golden_data_and_its_probes_run_once(tmp_path, capsys):
    out = torch.zeros(10, 4)
    pypto.set_verify_options(enable_pass_verify=True)
    pypto.set_verify_golden_data([X, out], [X, X + 1])
    kernel = run_block()
    assert torch.equal(out, X + 1)
    assert sorted(path.name for path in (tmp_path / "pypto_output").iterdir()) == ["step0.pt", "step5.pt"]
    assert torch.equal(torch.load("pypto_output/step0.pt"), torch.cat([X[:5] + 1, torch.zeros(5, 4)]))
    printed = capsys.readouterr().out.splitlines()
    assert len(printed) == 2 and printed[1].endswith(f"(at i=5): first: {X[5, 0]!r} 5")

    pypto.set_verify_options(enable_pass_verify=False)
    kernel(Y, strided := torch.zeros(4, 10).T)
    assert torch.equal(strided, Y + 1) and not capsys.readouterr().out
    pypto.set_verify_golden_data([X, out], [X, X + 2])
    with pytest.raises(VerifyError, match="`out`: 40 of 40"):
        run_block()


def test_files_are_written_only_inside_the_output_folder(tmp_path):
    for name in ("../up", "/abs$i", "a/b", "..", "", "$other", "$"):
        with pytest.raises(pypto.PyptoError, match="name"):
            run_block(name)
    (tmp_path / "pypto_output").mkdir()
    (tmp_path / "pypto_output" / "step0.pt").symlink_to(tmp_path / "outside")
    pypto.set_verify_options(enable_pass_verify=True)
    run_block()(X, torch.zeros(10, 4))
    assert not (tmp_path / "outside").exists()


def raw(tensor, dtype=DT_FP32, shape=None):
    return DeviceTensorData(dtype, tensor.data_ptr(), shape or list(tensor.shape))


def test_raw_data_is_checked_before_it_is_read_and_then_verifies():
    nowhere, out = DeviceTensorData(DT_FP32, 8, [10, 4]), torch.zeros(10, 4)
    with pytest.raises(pypto.DTypeError, match="ErrCode: FB4003: output 0 is DT_FP32, but its golden is DT_FP16"):
        SetVerifyData([nowhere], [nowhere], [nowhere, raw(X, DT_FP16)])
    with pytest.raises(pypto.ShapeError, match=r"ErrCode: FB4002: input 0 has shape \[10, 4\], but .* \[4, 10\]"):
        SetVerifyData([nowhere], [nowhere], [raw(X, shape=[4, 10]), nowhere])
    with pytest.raises(pypto.PyptoError, match="input 0, at address 0x8, cannot be read"):
        SetVerifyData([nowhere], [], [None])
    right, wrong = X + 1, X + 2
    SetVerifyData([raw(X)], [raw(out)], [raw(X), raw(right)])
    run_block()
    SetVerifyData([raw(X)], [raw(out)], [raw(X), raw(wrong)])
    with pytest.raises(VerifyError):
        run_block()


def test_golden_data_must_be_like_the_kernel_s_tensors(verified):
    for goldens, message in [
        ([X.half()], "FB4003: result 0"),
        ([X, Y[:5], None], "FB4002: `y`"),
        ([X, Y], "2 goldens"),
    ]:
        with pytest.raises(pypto.PyptoError, match=message):
            verified(subtraction(), X, Y, expected=goldens)
    pypto.set_verify_golden_data([X[:5], X], [None, None])
    with pytest.raises(pypto.ShapeError, match="FB4002: `x`"):
        run_block()


def test_debug_mode_writes_a_profile(tmp_path, monkeypatch):
    monkeypatch.setenv("TILE_FWK_OUTPUT_DIR", str(tmp_path))
    assert torch.equal(pypto.jit(debug_options={"runtime_debug_mode": 1})(lambda x: x + 1)(X), X + 1)
    (path,) = tmp_path.glob("output_*/merged_swimlane.json")
    (event,) = json.loads(path.read_text())["traceEvents"]
    assert event["ph"] == "X" and event["dur"] > 0 and "host" in event["pid"]

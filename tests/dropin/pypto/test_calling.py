import re
import types
from pathlib import Path

import pypto
import pytest
import torch
from mindiesd.compilation import MindieSDBackend
from pypto import DT_FP32, frontend

from foothill.kernel.llvm import compiler

FACTOR = 2.0
DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture
def counts(monkeypatch):
    """How many kernels are traced and compiled."""
    seen = types.SimpleNamespace(traced=0, compiled=0)

    def count(owner, name, counter):
        function = getattr(owner, name)

        def counted(*args):
            vars(seen)[counter] += 1
            return function(*args)

        monkeypatch.setattr(owner, name, counted)

    count(frontend.Kernel, "_trace", "traced")
    count(compiler, "compile_function", "compiled")
    return seen


def scaled(x):
    return x * FACTOR


def make(size, shifts):
    @pypto.frontend.jit(runtime_options={"run_mode": 0}, debug_options={"runtime_debug_mode": 0})
    def kernel(x: pypto.Tensor((size,), DT_FP32)) -> pypto.Tensor((size,), DT_FP32):
        return scaled(x) + shifts[0]

    return kernel


def test_a_kernel_that_is_decorated_again_is_traced_once_for_what_it_sees(counts, monkeypatch):
    x, shifts = torch.randn(7), [1.0]
    for _ in range(3):
        assert torch.equal(make(7, shifts)(x), x * 2 + 1)
    assert make(7, [1.0])(x.npu()).device.type == "npu"
    assert (counts.traced, counts.compiled) == (1, 1)
    shifts[0] = 5.0
    assert torch.equal(make(7, shifts)(x), x * 2 + 5)
    monkeypatch.setitem(globals(), "FACTOR", -0.0)
    assert torch.equal(make(7, shifts)(x), x * 0 + 5)
    with pytest.raises(pypto.ShapeError):
        make(8, shifts)(x)


def test_a_kernel_that_is_decorated_once_follows_its_variables(counts, monkeypatch):
    x, shift = torch.randn(7), 1.0
    kernel = pypto.jit(lambda x: scaled(x) - shift)
    assert torch.equal(kernel(x), x * 2 - 1) and torch.equal(kernel(x), x * 2 - 1)
    shift = 3.0
    assert torch.equal(kernel(x), x * 2 - 3)
    monkeypatch.setitem(globals(), "FACTOR", 4.0)
    assert torch.equal(kernel(x), x * 4 - 3) and torch.equal(kernel(x), x * 4 - 3)
    assert counts.traced == 3


def test_constants_that_are_equal_but_not_alike_get_their_own_programs():
    kernel = pypto.jit(lambda x, by: 1 / (x * by[0]))
    assert [kernel(torch.ones(1), (zero,)).item() for zero in (0.0, -0.0)] == [torch.inf, -torch.inf]


def test_a_kernel_that_sees_an_object_is_traced_again_but_compiled_once(counts):
    x, model = torch.randn(7), types.SimpleNamespace(scale=3.0)
    for model.scale in (3.0, 3.0, 4.0, 3.0):
        assert torch.equal(pypto.jit(lambda x: x * model.scale)(x), x * model.scale)
    assert (counts.traced, counts.compiled) == (4, 2)


def test_keywords_defaults_text_annotations_and_nested_kernels():
    size = 3

    @pypto.jit
    def inner(x, by=2.0):
        return x * by

    @pypto.jit
    def outer(x: "pypto.Tensor([size], DT_FP32)", *, by):
        return inner(x, by), inner(x)

    x = torch.randn(3)
    assert torch.equal(inner(x), x * 2) and torch.equal(inner(by=3.0, x=x), x * 3)
    torch.testing.assert_close(outer(x, by=4.0), (x * 4, x * 2))
    with pytest.raises(pypto.ShapeError):
        outer(torch.randn(4), by=1.0)
    with pytest.warns(UserWarning, match="no effect"):
        pypto.jit(runtime_options={"other": 1})


@pypto.jit
def shift_into(x, out, rows, start: pypto.SymbolicScalar):
    for i in pypto.loop(3):
        out[start + i] = x[rows[i]] + 1
    return x * 2


def test_an_argument_that_is_read_keeps_its_values_under_one_that_is_written():
    x = torch.arange(8.0).view(4, 2)
    expected, doubled = torch.cat([x[:1], x[:3] + 1]), x * 2
    assert torch.equal(shift_into(x, x, torch.arange(3), 1), doubled) and torch.equal(x, expected)
    with pytest.raises(pypto.PyptoError, match="share memory"):
        pypto.jit(lambda a, b: (pypto.assemble(b * 2, [0, 0], a), pypto.assemble(a * 2, [0, 0], b))[0])(x, x)
    with pytest.raises(pypto.ShapeError, match="share one address"):
        shift_into(x, x[:1].expand(4, 2), torch.arange(3), 1)


@pytest.mark.parametrize("backend", ["aot_eager", MindieSDBackend()], ids=["aot_eager", "mindiesd"])
def test_under_torch_compile(backend):
    @torch.compile(backend=backend, fullgraph=True)
    def model(x, out, rows, start):
        return shift_into(x.sin(), out, rows, start=start) + out

    for width, start in [(2, 0), (2, 1), (5, 1)]:
        x, out, rows = torch.randn(4, width), torch.zeros(4, width), torch.tensor([3, 0, 1])
        result = model(x.npu(), on_npu := out.npu(), rows.npu(), start)
        out[start : start + 3] = x.sin()[rows] + 1
        torch.testing.assert_close((result.cpu(), on_npu.cpu()), (x.sin() * 2 + out, out))
    with pytest.raises(pypto.OutOfBoundsError):
        model(x.npu(), on_npu, rows.npu() + 1, start)


def test_a_graph_is_guarded_on_which_kernel_it_calls():
    model, x = torch.compile(lambda kernel, x: kernel(x), backend="eager", fullgraph=True), torch.randn(9)
    for amount, kernel in [(amount, make(9, [amount])) for amount in (1.0, 2.0)]:
        torch.testing.assert_close(model(kernel, x), x * 2 + amount)


def test_decorating_under_torch_compile(counts):
    graphs, x = [], torch.randn(9)
    model = torch.compile(lambda x: make(9, [7.0])(x.cos()) - 1, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(4):
        torch.testing.assert_close(model(x), x.cos() * 2 + 6)
    assert (counts.traced, counts.compiled, len(graphs)) == (1, 1, 2)


def test_under_graph_capture():
    x, out, rows = torch.zeros(4, 2).npu(), torch.zeros(4, 2).npu(), torch.arange(3).npu()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        result = shift_into(x + 1, out, rows, 0)
    assert not out.cpu().any()
    x.fill_(2)
    graph.replay()
    assert result.cpu().unique().tolist() == [6] and out.cpu()[:, 0].tolist() == [4, 4, 4, 0]
    rows.fill_(4)
    with pytest.raises(pypto.OutOfBoundsError):
        graph.replay()


@pytest.mark.filterwarnings("error::pypto.TileShapeWarning")
def test_the_tutorial_runs_and_prints_what_it_shows(capsys, tmp_path):
    names = {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (DOCS / "pypto.md").read_text(), re.DOTALL):
        if language == "python":
            (path := tmp_path / f"kernel{len(names)}.py").write_text(block)
            exec(compile(block, str(path), "exec"), names)
        else:
            assert capsys.readouterr().out.replace(path.name, "kernel.py").replace(f"{tmp_path}/", "") == block


def test_the_reference_lists_every_name():
    text = (DOCS / "pypto-reference.md").read_text()
    names = [name for name, value in vars(pypto).items() if name[0] != "_" and not isinstance(value, types.ModuleType)]
    assert not [name for name in names if not re.search(rf"`(frontend\.)?{name}\b", text)]

"""Whatever graph Dynamo gives, through torch.compile."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from mindiesd.compilation import CompilationConfig, MindieSDBackend
from torch import nn

from foothill.card import checks
from foothill.graph import backend, capture
from foothill.runtime.tape import AtenCall, Derive, KernelCall


def compiled(function, **settings):
    return torch.compile(function, backend=MindieSDBackend(), **{"fullgraph": True} | settings)


def names(tape):
    steps = [step for step in tape.steps if not isinstance(step, Derive)]
    return [step.name if isinstance(step, KernelCall) else str(step.op) for step in steps]


def assert_close(got, want, tolerance=1e-5):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, check_device=False, check_dtype=False)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)
        self.group_norm, self.layer_norm = nn.GroupNorm(4, 16), nn.LayerNorm(16)
        self.project = nn.Linear(16, 16)

    def forward(self, x):
        x = self.first(x)
        x = x + self.second(F.silu(self.group_norm(x)))
        return F.gelu(self.project(self.layer_norm(x.flatten(2).transpose(1, 2))))


@pytest.mark.parametrize("device", ["npu", "cpu"])
def test_multiply_add_is_one_kernel(device, tapes):
    x, y = torch.randn(2, 7, 33).to(device)
    result = compiled(lambda x, y: x * 1.5 + y)(x, y)
    assert_close(result, x.cpu().double() * 1.5 + y.cpu().double())
    assert result.device == x.device
    assert list(map(names, tapes)) == [["fused"]]


def test_the_default_backend_serves_npu_tensors(tapes):
    x = torch.randn(5, 8)
    assert_close(torch.compile(lambda x: x.sin() + 1)(x.npu()), x.double().sin() + 1)
    assert list(map(names, tapes)) == [["fused"]]


@torch.no_grad()
def test_a_model_keeps_one_layout_and_takes_epilogues(tapes):
    model, x = Block(), torch.randn(2, 8, 12, 12)
    assert_close(compiled(copy.deepcopy(model).npu())(x.npu()), model.double()(x.double()))
    (tape,) = tapes
    assert not any(isinstance(step, AtenCall) for step in tape.steps)
    assert names(tape)[-1] != "fused", "GELU belongs in the last product"


@pytest.mark.parametrize(
    ("join", "loops"),
    [
        (lambda a, b, x: F.pad(a.relu(), (0, 0)) + 1, 0),
        (lambda a, b, x: torch.cat([a.relu(), b], 1), 0),
        (lambda a, b, x: torch.cat([x.sin(), a * b, x], 1).softmax(1), None),
        (lambda a, b, x: F.pad(a.relu(), (1, 0, 0, 2), value=3) * 2, None),
        (lambda a, b, x: F.pad(a[..., :2] + 1, (1, 1)), None),
        (lambda a, b, x: torch.stack([a.relu(), b], -1), None),
    ],
)
def test_convolutions_write_into_a_padded_or_joined_tensor(join, loops, tapes):
    def function(x, first, second):
        return F.conv2d(join(F.conv2d(x, first), F.conv2d(x, second), x).flatten(3)[:, :16], first)

    torch.manual_seed(0)
    tensors = [torch.randn(shape) / 4 for shape in [(2, 16, 9, 5), (16, 16, 1, 1), (16, 16, 1, 1)]]
    assert_close(compiled(function)(*(x.npu() for x in tensors)), function(*(x.double() for x in tensors)))
    assert loops is None or names(tapes[0]).count("fused") == loops


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_aclgraph_only_gives_the_bits_of_eager(dtype, tapes, monkeypatch):
    monkeypatch.setattr(CompilationConfig, "aclgraph_only", True)
    model, x = Block().to("npu", dtype), torch.randn(4, 8, 32, 32).to("npu", dtype)

    def function(x):
        y = model(x) * 1.7 + 0.3
        return torch.ops.npu.npu_rms_norm(y, model.project.bias)[0].softmax(-1)

    assert torch.equal(compiled(function)(x), function(x))
    assert len(tapes) == 1


def test_unfused_training_takes_strides_that_aot_autograd_did_not_expect(tapes, monkeypatch):
    def gradient(function, x):
        return torch.autograd.grad(function(x.requires_grad_()).sin().sum(), x)[0]

    def function(x):
        return F.group_norm(torch.arange(1, 3, device=x.device) / (x.square() + 1), 2)

    monkeypatch.setattr(CompilationConfig, "aclgraph_only", True)
    x = torch.randn(5, 2, 1, 4).permute(2, 3, 0, 1)
    assert_close(gradient(compiled(function), x.npu()), gradient(function, x.double()), 1e-4)
    assert "aten.native_group_norm.default" in names(tapes[0])


def test_training_matches_float64(tapes):
    model, x = nn.Sequential(nn.BatchNorm2d(8), Block()), torch.randn(2, 8, 6, 6)
    on_npu, wide = copy.deepcopy(model).npu(), model.double()
    compiled(on_npu)(x.npu()).square().mean().backward()
    wide(x.double()).square().mean().backward()
    assert_close([p.grad for p in on_npu.parameters()], [p.grad for p in wide.parameters()])
    assert_close(list(on_npu.buffers()), list(wide.buffers()))
    assert len(tapes) == 2 and all("fused" in names(tape) for tape in tapes)


def test_a_new_size_compiles_no_kernel(tapes):
    function = compiled(lambda x: (F.layer_norm(x, [48]) + x.shape[0], x.shape[0] * 2), dynamic=True)
    for rows in (9, 10, 300):
        x = torch.randn(rows, 48)
        assert_close(function(x.npu()), (F.layer_norm(x.double(), [48]) + rows, rows * 2))
    assert len(tapes) == 3
    assert len({step.entry for tape in tapes for step in tape.steps}) == 1


def test_a_new_size_captures_only_the_part_that_it_changes(tapes):
    def function(x, past):
        for _ in range(45):
            x = (x * 0.5 + 0.1).tanh() * 1.1 - 0.2
            x = x + past.mean(0)
        return x

    x, run = torch.randn(8), compiled(function)
    for length in (3, 4, 5):
        past = torch.randn(length, 8)
        torch._dynamo.mark_dynamic(on_npu := past.npu(), 0)
        tapes.clear()
        assert_close(run(x.npu(), on_npu), function(x.double(), past.double()))
    assert [len(tape.steps) for tape in tapes] == [1]


def test_random_operators_draw_what_eager_draws(tapes):
    def function(x):
        torch.rand_like(x)
        return F.dropout(x, 0.5) + torch.randn(x.shape, device=x.device) + torch.rand(x.shape).to(x.device)

    x, run = torch.ones(100, device="npu"), compiled(function)
    torch.manual_seed(1)
    results = [run(x), run(x)]
    torch.manual_seed(1)
    assert_close(results, [function(x), function(x)])
    assert tapes


def test_outputs_have_the_devices_strides_and_aliases_of_eager(tapes):
    def function(x, scale):
        y = x.T * scale
        return y, y[1:], x[2], y.cpu(), torch.tensor([1.0, 2.0], device=x.device)

    inputs = torch.randn(6, 5, device="npu")[1:], torch.tensor(2.0)
    run = compiled(function)
    results, expected = run(*inputs), function(*inputs)
    torch.testing.assert_close(results, expected, check_stride=True)
    assert results[1].data_ptr() == results[0][1:].data_ptr() and results[2].data_ptr() == expected[2].data_ptr()
    results[-1].zero_()
    assert run(*inputs)[-1].tolist() == [1.0, 2.0]
    assert len(tapes) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autocast(mode, tapes):
    def function(x, weight):
        with torch.autocast("npu", torch.bfloat16):
            return F.linear(x, weight).relu()

    with mode():
        inputs = torch.randn(20, 32, device="npu"), nn.Parameter(torch.randn(16, 32, device="npu"))
        torch.testing.assert_close(compiled(function)(*inputs), function(*inputs))
    assert len(tapes) == 1 and not torch.is_autocast_enabled("npu")


@torch.no_grad()
def test_autocast_casts_a_weight_only_when_it_has_changed(tapes):
    layer, x = nn.Linear(64, 48, bias=False).npu(), torch.randn(20, 64, device="npu").bfloat16()
    run = compiled(layer)
    for _ in range(2):
        layer.weight.data.normal_()
        with torch.autocast("npu", torch.bfloat16):
            assert_close(run(x), x.cpu().double() @ layer.weight.cpu().bfloat16().double().T, 1e-2)
    assert list(map(names, tapes)) == [["matmul"]]


def test_what_needs_values_runs_between_tapes(tapes):
    def function(x):
        with torch.autocast("npu", torch.bfloat16):
            chosen = (x * 2)[x > 0]
            y = chosen * x.sum().item()
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,)) + 1

    run = compiled(function)
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        for x in torch.tensor([[1.0, -2.0, 3.0], [0.5, -2.0, -3.0]]):
            branch = torch.sin if x.sum() > 0 else torch.cos
            assert_close(run(x.npu()), branch((x.double() * 2)[x > 0] * x.sum().item()) + 1)
    assert any("fused" in names(tape) for tape in tapes)
    assert not torch.is_autocast_enabled("npu") and torch.is_grad_enabled()


def test_a_graph_break_inside_no_grad(tapes):
    def function(x, weight):
        y = x + 1
        with torch.no_grad():
            y = y * 2
            torch._dynamo.graph_break()
            return y * weight

    run = compiled(function, fullgraph=False)
    for _ in range(2):
        result = run(torch.ones(3, device="npu"), torch.ones(3, device="npu", requires_grad=True))
        assert result.tolist() == [4.0] * 3 and not result.requires_grad and torch.is_grad_enabled()


def test_function_transforms_and_checkpoints(tapes):
    x = torch.randn(4, 3)
    assert_close(compiled(torch.vmap(torch.func.grad(lambda row: row.sin().sum())))(x.npu()), x.double().cos())
    leaf = x.npu().requires_grad_()
    compiled(lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False))(leaf).sum().backward()
    assert_close(leaf.grad, x.double().cos())
    assert len(tapes) == 3


def test_a_private_format_gives_the_same_values(tapes):
    x = torch.randn(20, 40)
    assert_close(compiled(lambda x: x * 2)(torch_npu.npu_format_cast(x.npu(), 29)), x * 2)


def test_a_switch_keeps_its_operator_out_of_fusion(tapes, monkeypatch, tmp_path):
    monkeypatch.setattr(CompilationConfig.fusion_patterns, "enable_fast_gelu", False)
    monkeypatch.setattr(CompilationConfig, "graph_log_url", str(tmp_path))
    compiled(lambda x: F.gelu(x + 1))(torch.randn(4, device="npu"))
    assert names(tapes[0]) == ["fused", "aten.gelu.default"]
    assert "call aten.gelu.default" in next(tmp_path.iterdir()).read_text()
    with pytest.raises(RuntimeError, match="class attributes"):
        CompilationConfig()


def test_checks_see_the_users_operators_alone(tapes, monkeypatch):
    seen = []
    monkeypatch.setattr(checks, "findings", lambda call: seen.append(call.name) or [])
    x = torch.randn(4, device="npu")
    seen.clear()
    compiled(lambda x: torch.ops.npu.npu_fast_gelu(x).exp())(x)
    assert seen == ["npu_fast_gelu", "exp"]


def test_a_trace_is_read_back_from_disk(tapes, monkeypatch):
    def function(x):
        for _ in range(30):
            x = x.clone(memory_format=torch.contiguous_format) + torch.tensor([1.0, 2.0], device=x.device)
        return x

    x = torch.zeros(2, device="npu")
    compiled(function)(x)
    torch._dynamo.reset()
    monkeypatch.setattr(backend, "trace_graph", lambda *_: pytest.fail("traced again"))
    assert compiled(function)(x).tolist() == [30.0, 60.0]
    monkeypatch.setattr(backend, "trace_graph", capture.trace_graph)
    assert compiled(function)(x.half()).tolist() == [30.0, 60.0]


def test_a_checkpoint_with_dropout_and_attention(tapes):
    def block(x):
        return F.dropout(F.scaled_dot_product_attention(x, x, x), 0.5).sin()

    x, gradients = torch.randn(1, 2, 8, 16, device="npu", requires_grad=True), []
    for run in (block, compiled(lambda x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False))):
        torch.manual_seed(0)
        gradients += torch.autograd.grad(run(x).sum(), x)
    assert_close(*gradients, 1e-4)
    assert len(tapes) == 2


def test_dynamo_compiles_while_another_thread_traces(tapes, fuse):
    tracing, finished = threading.Event(), threading.Event()

    def wait(x):
        tracing.set()
        finished.wait()
        return x + 1

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(fuse, wait, torch.ones(3))
        try:
            assert tracing.wait(60)
            assert compiled(lambda x: x * 2)(torch.ones(1, device="npu")).item() == 2
        finally:
            finished.set()
    assert len(tapes) == 1 and other.result()[1] == ["fused"]


def test_a_setting_that_the_graph_changes_is_changed_by_each_call(tapes):
    def function(x):
        torch.use_deterministic_algorithms(True)
        return x + 1

    run, x = compiled(function), torch.ones(1, device="npu")
    for _ in range(2):
        try:
            assert run(x).item() == 2 and torch.are_deterministic_algorithms_enabled()
        finally:
            torch.use_deterministic_algorithms(False)
    assert len(tapes) == 1


def test_a_training_step_frees_activations_as_eager_does(tapes):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.Tanh()))).npu()
    x, peaks, gradients = torch.randn(512, 512).npu(), [], []
    for forward in (model, compiled(model)):
        before = torch.npu.memory_allocated()
        torch.npu.reset_peak_memory_stats()
        forward(x).sum().backward()
        peaks.append(torch.npu.max_memory_allocated() - before)
        gradients.append([parameter.grad.cpu() for parameter in model.parameters()])
        model.zero_grad()
    assert_close(*gradients, tolerance=1e-3)
    assert peaks[1] <= peaks[0] + 2 * x.nbytes  # holding them all would add 7 of these
    assert not any(isinstance(step, Derive) for tape in tapes for step in tape.steps)


def test_a_backward_graph_in_stages_takes_new_sizes(tapes):
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(512, 512), nn.Tanh()))).npu()
    forward, parameters = compiled(model, dynamic=True), list(model.parameters())
    for rows in (600, 7):
        x = torch.randn(rows, 512).npu()
        assert_close(*(torch.autograd.grad(call(x).mean(), parameters) for call in (forward, model)))
    assert len(tapes) > 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_any_backward_pass_may_retain_the_graph(dynamic, tapes):
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(512, 512), nn.Tanh()))).npu()
    forward, parameters, x = compiled(model, dynamic=dynamic), list(model.parameters()), torch.randn(600, 512).npu()
    want = torch.autograd.grad(model(x).mean(), parameters)
    for retains in ([False], [True, True, False]):
        loss = forward(x).mean()
        for retain in retains:
            assert_close(torch.autograd.grad(loss, parameters, retain_graph=retain), want)
    assert len(tapes) > 2, "the backward graph has stages"


def test_an_output_that_overlaps_itself_gets_its_whole_gradient():
    def windows(x):
        return (x * 2).unfold(1, 3, 1)

    x, slope = torch.ones(2, 5, requires_grad=True), torch.arange(18.0).view(2, 3, 3)
    moved = x.detach().npu().requires_grad_()
    (got,) = torch.autograd.grad(torch.compile(windows, backend=MindieSDBackend())(moved), moved, slope.npu())
    assert torch.equal(got.cpu(), torch.autograd.grad(windows(x), x, slope)[0])


@pytest.mark.parametrize("rows", [3, 1200])
def test_a_replay_with_no_fusion_gives_the_bits_of_an_eager_rms_norm(rows, monkeypatch):
    monkeypatch.setattr(CompilationConfig, "aclgraph_only", True)
    norm, x = torch.nn.RMSNorm(64, eps=0.5).npu(), torch.randn(rows, 64, device="npu")
    with torch.no_grad():
        assert torch.equal(torch.compile(norm, backend=MindieSDBackend())(x), norm(x))

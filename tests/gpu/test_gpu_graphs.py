"""Compiled graphs, NPUGraph and pypto on the CUDA backing, where tapes replay from CUDA graphs."""

import copy

import pypto
import pytest
import torch
import torch.nn.functional as F
from mindiesd.compilation import CompilationConfig, MindieSDBackend
from torch.testing import assert_close

WIDTH = 16


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.out = torch.nn.Linear(WIDTH, WIDTH)
        self.register_buffer("gain", torch.rand(WIDTH))

    def forward(self, x):
        q, k, v = self.project(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + F.gelu(self.out(attended)) * self.gain


def compiled(function):
    return torch.compile(function, backend=MindieSDBackend(), fullgraph=True, dynamic=False)


def tokens():
    return torch.randn(1, 5, WIDTH)


def chain(x, weight):
    return ((x @ weight).relu() @ weight).tanh() @ weight


@torch.no_grad()
def test_a_model_replays_from_one_graph_and_follows_its_weights(replays):
    model = Block()
    twin = copy.deepcopy(model).npu()
    run, kept = compiled(twin), []

    def check(calls):
        for _ in range(calls):
            kept.append((run((x := tokens()).npu()), model(x)))

    check(4)
    assert replays == [2]
    model.out.weight.mul_(2), twin.out.weight.data.mul_(2)
    check(1)
    assert replays == [3]
    model.out.weight.add_(1)
    twin.out.weight.data = model.out.weight.npu()
    check(3)
    assert replays == [3, 1]
    for got, expected in kept:  # a later replay overwrites no output
        assert_close(got.cpu(), expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_without_fusion_a_replay_has_the_bits_of_eager(replays, monkeypatch):
    monkeypatch.setattr(CompilationConfig, "aclgraph_only", True)
    model = Block().half().npu()
    run = compiled(model)
    for _ in range(3):
        x = tokens().half().npu()
        assert torch.equal(run(x), model(x))
    assert replays == [1]


def test_steps_that_draw_or_wait_run_between_graphs(replays):
    def function(x, weight):
        noise = torch.rand_like(first := chain(x, weight))
        return chain((first + noise).sort().values, weight), noise

    run, weight, noises = compiled(function), torch.randn(8, 8) / 3, []
    for _ in range(4):
        x = torch.randn(4, 8)
        out, noise = (tensor.cpu() for tensor in run(x.npu(), weight.npu()))
        assert_close(out, chain((chain(x, weight) + noise).sort().values, weight), rtol=1e-4, atol=1e-4)
        noises.append(noise)
    assert replays == [2, 2] and not torch.equal(noises[2], noises[3])


def test_host_tensors_and_written_inputs(replays):
    def function(x, weight, step, total):
        y = chain(chain(x * step + torch.tensor([1.0, 2.0], device=x.device), weight), weight)
        total.add_(y)
        return y.cpu(), step + 1

    run, weight = compiled(function), torch.randn(2, 2)
    total, expected_total = torch.zeros(4, 2, device="npu"), torch.zeros(4, 2)
    for step in torch.arange(4.0):
        got = run((x := torch.randn(4, 2)).npu(), weight.npu(), step, total)
        assert_close(got, function(x, weight, step, expected_total), rtol=1e-4, atol=1e-4)
    assert_close(total.cpu(), expected_total, rtol=1e-4, atol=1e-4)
    assert replays == [2]


def test_a_compiled_training_step(replays):
    model = Block()
    twin = copy.deepcopy(model).npu()
    run = compiled(twin)
    for _ in range(3):
        x = tokens()
        got = torch.autograd.grad(run(x.npu()).square().sum(), list(twin.parameters()))
        expected = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
        assert_close([gradient.cpu() for gradient in got], list(expected), rtol=1e-3, atol=1e-3)


def test_a_graph_of_cpu_tensors_stays_on_the_cpu(kernels_run):
    x = torch.randn(2, 2, 5, 8)
    assert_close(
        compiled(lambda x: F.scaled_dot_product_attention(x, x, x) * 2 + 1)(x),
        F.scaled_dot_product_attention(x, x, x) * 2 + 1,
    )
    assert "fused" in kernels_run and "torch:foothill::launch_triton" not in kernels_run


def test_an_npu_graph_with_pinned_copies(replays):
    weight, x = torch.randn(8, 8) / 3, torch.zeros(4, 8, device="npu")
    given, answer, on_device = torch.zeros(4, 8).pin_memory(), torch.zeros(4, 8).pin_memory(), weight.npu()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        x.copy_(given, non_blocking=True)
        answer.copy_(F.layer_norm(chain(x, on_device), [8]) * torch.tensor(2.0), non_blocking=True)
    for _ in range(4):
        given.normal_()
        graph.replay()
        torch.npu.synchronize()
        assert_close(answer, F.layer_norm(chain(given, weight), [8]) * 2, rtol=1e-3, atol=1e-3)
    assert replays == [2]


def test_elementary_functions_keep_their_accuracy():
    def function(x, y):
        return x.exp(), x.abs().log(), x.tanh(), x.erf(), x.sin(), x.abs() ** y, 2.5**y, x * 1e-40

    x, y = torch.linspace(-80, 80, 1000), torch.linspace(-3, 3, 1000)
    for got, expected in zip(compiled(function)(x.npu(), y.npu()), function(x.double(), y.double()), strict=True):
        assert_close(got.cpu(), expected.float(), rtol=1e-5, atol=1e-42)


@pytest.mark.filterwarnings("ignore::pypto.TileShapeWarning")
def test_pypto_kernels_run_on_either_memory_and_report_their_faults():
    @pypto.jit
    def rows(x, first):
        return pypto.view(x, [2, 8], [first[0], 0]) * 2.0

    @pypto.jit
    def square(x):
        return pypto.matmul(x, x, pypto.DT_FP32, b_trans=True)

    x = torch.randn(6, 8)
    for device in ("npu", "cpu"):
        assert_close(square(x.to(device)).cpu(), x @ x.T)
        assert_close(rows(x.to(device), torch.tensor([3], device=device)).cpu(), x[3:5] * 2)
        with pytest.raises(pypto.OutOfBoundsError):
            rows(x.to(device), torch.tensor([5], device=device))


@pytest.mark.filterwarnings("ignore::pypto.TileShapeWarning")
def test_pypto_verifies_the_passes_of_the_target_that_runs(tmp_path):
    @pypto.jit
    def shifted_square(x):
        return pypto.matmul(x, x, pypto.DT_FP32) + 1.0

    x = torch.randn(6, 6).bfloat16()
    pypto.set_verify_options(enable_pass_verify=True, output_dir=tmp_path)
    try:
        for device in ("npu", "cpu"):
            assert_close(shifted_square(x.to(device)).cpu(), x.float() @ x.float() + 1)
    finally:
        pypto.set_verify_options(enable_pass_verify=False, output_dir=None)

"""A replay never touches what the caller owns, and never answers for an earlier call."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from mindiesd.compilation import CompilationConfig, MindieSDBackend

from foothill.graph import backend


@pytest.fixture(params=["fused", "aclgraph_only"])
def compiled(request, monkeypatch, tapes):
    monkeypatch.setattr(CompilationConfig, "aclgraph_only", request.param == "aclgraph_only")
    yield lambda function, **settings: torch.compile(function, backend=MindieSDBackend(), fullgraph=True, **settings)
    assert tapes


def assert_close(got, want):
    torch.testing.assert_close(got.cpu(), want.to(got.dtype))


def test_inputs_and_earlier_outputs_stay_as_they_were(compiled):
    run = compiled(lambda x: (x * 2).softmax(-1))
    originals = torch.randn(3, 4, 50)
    inputs = [x.npu() for x in originals]
    outputs = [run(x) for x in inputs]
    for original, x, output in zip(originals, inputs, outputs, strict=True):
        assert torch.equal(x.cpu(), original)
        assert_close(output, (original.double() * 2).softmax(-1))


def test_a_changed_scalar_type_or_stride_gives_the_new_answer(compiled):
    run = compiled(lambda x, scale, shift: x * scale + shift)
    x = torch.randint(9, (6, 6)).float()
    for view in (lambda x: x, lambda x: x.T, lambda x: x[:, ::2], torch.Tensor.half):
        for scale, shift in ((2.5, 1), (0.5, 2), (-1.0, 3)):
            assert_close(run(view(x.npu()), scale, shift), view(x).double() * scale + shift)


@pytest.mark.parametrize("device", ["npu", "cpu"])
@torch.no_grad()
def test_a_changed_weight_gives_the_new_answer(compiled, device):
    layer, x = torch.nn.Linear(64, 64).to(device), torch.randn(32, 64)
    run = compiled(layer)
    changes = (lambda w: w.mul_(2), lambda w: w.data.normal_(0, 0.1), lambda w: setattr(w, "data", w.data + 0.1))
    for change in (torch.clone, *changes, compiled(lambda w: w.sub_(0.1))):
        change(layer.weight)
        assert_close(run(x.to(device)), x.double() @ layer.weight.cpu().double().T + layer.bias.cpu())


def test_written_inputs_that_overlap(compiled):
    def function(x, y):
        before = y * 1
        x.add_(1)
        x[0].copy_(x[1] * 2)
        return before + y

    run = compiled(function)
    for pick in (lambda base: (base[:3], base[3:]), lambda base: (base[:3], base[1:4])):
        ours, theirs = torch.arange(24.0, device="npu").view(6, 4), torch.arange(24.0).view(6, 4)
        version = ours._version
        assert_close(run(*pick(ours)), function(*pick(theirs)))
        assert_close(ours, theirs)
        assert ours._version > version


@torch.no_grad()
def test_threads_share_a_graph(compiled):
    run = compiled(lambda x, shift: (x + shift).softmax(-1) * shift, dynamic=True)
    run(torch.randn(5, 40, device="npu"), 7)

    def work(shift):
        x = torch.randn(shift, 40)
        with torch.no_grad():
            for _ in range(20):
                assert_close(run(x.npu(), shift), x.double().softmax(-1) * shift)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [8, 9, 10, 11] * 2))


def test_tapes_are_bounded_and_hold_no_tensors(compiled, tapes, monkeypatch):
    monkeypatch.setattr(backend, "TAPES_KEPT", 4)
    run = compiled(lambda x: x * 2, dynamic=True)
    run(torch.ones(99, device="npu"))
    gc.collect()
    allocated = torch.npu.memory_allocated()
    for size in range(2, 12):
        run(torch.ones(size, device="npu"))
    assert torch.npu.memory_allocated() == allocated
    alive = list(map(weakref.ref, tapes))
    del tapes[:-1]
    gc.collect()
    assert sum(tape() is not None for tape in alive) <= 4

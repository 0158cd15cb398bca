"""The issuer of CUDA graphs, on the CPU. A "graph" here repeats its work on the tensors that it was captured with."""

import random

import pytest
import torch
import torch_npu  # noqa: F401

from foothill.runtime import cuda_graphs, issuer
from foothill.runtime.capturable import is_capturable
from foothill.runtime.replay import Replay
from foothill.runtime.storage import write_count
from foothill.runtime.tape import AtenCall, TapeBuilder

aten = torch.ops.aten
NPU = torch.device("npu", 0)


@pytest.fixture
def captured(monkeypatch):
    graphs = []
    monkeypatch.setattr(cuda_graphs, "capture", lambda work, gpu: graphs.append(work) or work)
    return graphs


def issued(tape):
    direct = Replay(tape, NPU)
    return issuer.Issuer(tape, NPU, None, direct, direct)


def tape_of(operations, outputs=(-1,), inputs=2, size=4):
    """Each operation is an operator and the positions of its operands among the inputs and the results so far."""
    tape = TapeBuilder()
    values = [tape.input(torch.float32, [size], [1]) for _ in range(inputs)]
    for op, *positions in operations:
        operands = tuple(values[position] for position in positions)
        values.append(operands[0] if op._schema.is_mutable else tape.result(torch.float32, [size]))
        tape.steps.append(AtenCall(op, operands, {}, (None if op._schema.is_mutable else values[-1],)))
    return tape.finish([values[position] for position in outputs])


def weight():
    return torch.nn.Parameter(torch.randn(4, device=NPU), requires_grad=False)


CHAIN = [(aten.mul.Tensor, 0, 1), (aten.sin.default, -1), (aten.add.Tensor, -1, 1), (aten.cos.default, -1)]


def test_each_placement_of_the_weights_is_captured_at_its_second_call(captured):
    run, weights, results = issued(tape_of(CHAIN)), [weight(), weight()], []
    for turn in range(8):
        x, w = torch.randn(4, device=NPU), weights[turn % 2]
        results.append((run(x, w)[0], ((x * w).sin() + w).cos()))
        assert len(captured) == min(max(turn - 1, 0), 2)
    assert all(torch.equal(*pair) for pair in results)


def test_placements_are_bounded(captured, monkeypatch):
    monkeypatch.setattr(issuer, "PLACEMENTS_KEPT", 3)
    run, weights = issued(tape_of(CHAIN)), [weight() for _ in range(9)]
    for w in (weights[0], *weights, weights[0]):
        run(torch.ones(4, device=NPU), w)
    assert len(run._placements) == 3 and len(captured) == 1


def test_a_write_inside_a_graph_happens_once_and_is_counted(captured):
    run, total = issued(tape_of([*CHAIN, (aten.add_.Tensor, 0, 1)], outputs=())), torch.zeros(4, device=NPU)
    for turn in range(1, 5):
        writes, version = write_count(total), total._version
        run(total, torch.ones(4, device=NPU))
        assert total.tolist() == [turn] * 4 and write_count(total) > writes and total._version > version
    assert len(captured) == 1


def test_a_tape_whose_copies_cost_more_than_its_launches_is_not_captured(captured):
    run, x = issued(tape_of(CHAIN, size=1 << 20)), torch.ones(1 << 20, device=NPU)
    for _ in range(3):
        run(x, x)
    assert not captured


def test_random_tapes_give_the_bits_of_their_direct_replay(captured):
    choices = [(aten.add.Tensor, 2), (aten.sin.default, 1), (aten.mul.Tensor, 2)] * 3 + [(aten.msort.default, 1)]
    for seed in range(12):
        chooser = random.Random(seed)
        operations = [
            (op, *(chooser.randrange(3 + made) for _ in range(arity)))
            for made, (op, arity) in enumerate(chooser.choices(choices, k=20))
        ]
        tape, w = tape_of(operations, chooser.choices(range(23), k=3), inputs=3), weight()
        run, direct = issued(tape), Replay(tape, NPU)
        calls = [(torch.randn(4, device=NPU), torch.randn(4, device=NPU), w) for _ in range(4)]
        for got, tensors in zip([run(*tensors) for tensors in calls], calls, strict=True):
            assert all(map(torch.equal, got, direct(*tensors))), seed
    assert len(captured) > 12


def test_what_a_graph_cannot_hold():
    tape = TapeBuilder()
    x, mask, places = (tape.input(dtype, [4], [1]) for dtype in (torch.float32, torch.bool, torch.int64))

    def holds(op, *args, on_device=False):
        return is_capturable(AtenCall(op, args, {}, (), on_device))

    assert holds(aten.index.Tensor, x, [places]) and holds(aten.mul.Tensor, x, 2) and holds(aten.copy_.default, x, x)
    assert not holds(aten.index.Tensor, x, [mask]) and not holds(aten.copy_.default, x, 2)
    assert not holds(aten.masked_fill.Tensor, x, mask, x) and not holds(aten.rand_like.default, x)
    assert not holds(aten._assert_async.default, x) and not holds(aten.sin.default, x, on_device=True)

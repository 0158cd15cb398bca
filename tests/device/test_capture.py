"""NPUGraph: a capture computes nothing, and a replay equals the eager calls on the same memory."""

import copy
import random
import sys
import threading

import pytest
import torch
import torch_npu
from torch.utils.checkpoint import checkpoint

from foothill.runtime.replay import Replay
from foothill.runtime.tape import AtenCall, TapeBuilder


def captured(function, **settings):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **settings):
        result = function()
    return graph, result


def test_capture_computes_nothing_and_replay_uses_captured_addresses_and_scalars():
    counter, step, host_scalar = torch.zeros(4, device="npu"), 2.0, torch.tensor(3.0)
    graph, _ = captured(lambda: counter.add_(step).mul_(host_scalar))
    assert counter.tolist() == [0] * 4
    step = 100.0
    host_scalar.fill_(100)
    graph.replay()
    graph.replay()
    assert counter.tolist() == [24] * 4


STEPS = [
    lambda x, y: x + y,
    lambda x, y: x.t().contiguous(),
    lambda x, y: x.half().float() * 0.5,
    lambda x, y: (x @ y).tanh(),
    lambda x, y: x.mul_(y.sigmoid()),
    lambda x, y: x[2:].copy_(y[:-2].clone()).sum(0) + x,
    lambda x, y: torch.cat([x[:3], y[3:]]),
    lambda x, y: x.sort(dim=1).values,
    lambda x, y: torch.where(x > y, x, 0.25),
    lambda x, y: torch.nn.functional.layer_norm(x, (8,)),
    lambda x, y: torch.add(x, y, out=torch.empty(0, device=x.device)),
    lambda x, y: torch.zeros_like(x).index_add_(0, torch.arange(8, device=x.device).flip(0), y),
    lambda x, y: x.add_(x),
    lambda x, y: x.t(),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_replay_to_the_bits_of_eager_calls(seed):
    def program(*values):
        rng, values = random.Random(seed), list(values)
        for _ in range(14):
            values.append(rng.choice(STEPS)(rng.choice(values), rng.choice(values).clone()))
        return [*values[:2], *rng.sample(values, 3), values[-1]]

    static = [torch.empty(8, 8, device="npu") for _ in range(2)]
    graph, outputs = captured(lambda: program(*static))
    for _ in range(2):
        fresh = torch.randn(2, 8, 8)
        for buffer, values in zip(static, fresh, strict=True):
            buffer.copy_(values)
        graph.replay()
        torch.testing.assert_close(outputs, program(*(values.npu() for values in fresh)), rtol=0, atol=0)
        on_cpu = program(*(values.clone() for values in fresh))
        torch.testing.assert_close([output.cpu() for output in outputs], on_cpu, rtol=1e-2, atol=1e-2)


def test_lazy_conjugates_and_negations_are_applied():
    z = torch.zeros(2, dtype=torch.complex64, device="npu")
    graph, results = captured(lambda: (z * z.conj(), z.conj().imag + 1))
    z.copy_(torch.tensor([3 + 4j, 1j]))
    graph.replay()
    assert [result.tolist() for result in results] == [[25, 1], [-3, 0]]


def test_replay_runs_no_python_for_each_operator_and_keeps_no_temporaries():
    x = torch.ones(256, 256, device="npu")

    def chain():
        y = x
        for _ in range(30):
            y = (y + 1).half().float()
        return y

    before = torch.npu.memory_allocated()
    graph, y = captured(chain)
    assert torch.npu.memory_allocated() - before < 2 * x.nbytes
    calls = []
    for _ in range(2):  # race tracking numbers this line the first time
        calls.clear()
        sys.setprofile(lambda frame, event, argument: calls.append(event))
        graph.replay()
        sys.setprofile(None)
    assert len(calls) < 90
    assert torch.equal(y.cpu(), torch.full((256, 256), 31.0))


def test_a_whole_training_step():
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3), torch.nn.ReLU(), torch.nn.Flatten()]
    reference = torch.nn.Sequential(*layers, torch.nn.Linear(27, 4))
    model = copy.deepcopy(reference).npu()

    def step(model, x, labels):
        model.zero_grad()
        torch.nn.functional.cross_entropy(model(x), labels).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    x, labels = torch.empty(6, 2, 5, 5, device="npu"), torch.full((6,), -7, device="npu")
    graph, _ = captured(lambda: step(model, x, labels))
    for _ in range(3):
        batch = torch.randn(6, 2, 5, 5), torch.randint(4, (6,))
        x.copy_(batch[0])
        labels.copy_(batch[1])
        graph.replay()
        step(reference, *batch)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False, rtol=1e-4, atol=1e-5)


def test_each_replay_draws_new_numbers_and_a_checkpoint_redraws_them():
    x = torch.ones(64, device="npu", requires_grad=True)

    def run():
        y = checkpoint(lambda x: torch.nn.functional.dropout(x) * torch.rand_like(x), x, use_reentrant=False)
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    graph, (y, gradient) = captured(run)
    torch.npu.manual_seed(1)
    expected = [run()[0] for _ in range(2)]
    torch.npu.manual_seed(1)
    for want in expected:
        graph.replay()
        assert torch.equal(y, want) and torch.equal(gradient, y)
    assert not torch.equal(*expected)


def test_pinned_copies_read_and_write_the_host_at_replay():
    source, x = torch.zeros(4).pin_memory(), torch.empty(4, device="npu")
    graph, back = captured(lambda: (x.copy_(source, non_blocking=True) * 2).to("cpu", non_blocking=True))
    source.fill_(3)
    graph.replay()
    torch.npu.synchronize()
    assert back.tolist() == [6] * 4


def test_private_formats_are_read_and_written_at_replay():
    x, weight = torch.randn(5, 20), torch.randn(20, 18)
    static, tiled = x.npu(), torch_npu.npu_format_cast(torch.zeros(20, 18, device="npu"), 29)

    def body():
        tiled.mul_(2)
        return torch_npu.npu_format_cast(static @ tiled, 29) + 1

    graph, y = captured(body)
    tiled.copy_(weight)
    graph.replay()
    torch.testing.assert_close(y.cpu(), x @ (weight * 2) + 1, rtol=1e-4, atol=1e-4)
    assert torch_npu.get_npu_format(tiled) == 29 and torch.equal(tiled.cpu(), weight * 2)


def test_a_compiled_function_is_captured():
    from mindiesd.compilation import MindieSDBackend

    x = torch.zeros(8, device="npu")
    compiled = torch.compile(lambda x: (x * 2 + 1).relu(), backend=MindieSDBackend(), fullgraph=True)
    compiled(x)
    graph, y = captured(lambda: compiled(x + 1))
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [7] * 8


def test_a_tape_is_captured_like_any_operator():
    builder = TapeBuilder()
    given, result = builder.input(torch.float32, (3,), (1,)), builder.result(torch.float32, (3,))
    builder.steps.append(AtenCall(torch.ops.aten.neg.default, (given,), {}, (result,)))
    negate = Replay(builder.finish([result]), "npu")
    x = torch.zeros(5, device="npu")
    graph, y = captured(lambda: negate(negate(x[2:])[0] + 1)[0])
    x.copy_(torch.arange(5.0))
    graph.replay()
    assert y.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "waits",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: torch.equal(x, x + 1),
        lambda x: torch.tensor([1.0], device="npu"),
        lambda x: x.copy_(torch.ones(3), non_blocking=True),
        lambda x: torch.npu.synchronize(),
        lambda x: torch.npu.current_stream().synchronize(),
        lambda x: torch.npu.current_stream().query(),
        lambda x: torch.npu.current_stream().record_event().synchronize(),
    ],
)
def test_the_host_cannot_wait_in_a_capture_which_stays_valid(waits):
    x = torch.ones(3, device="npu")
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        assert torch.npu.is_current_stream_capturing()
        with pytest.raises(RuntimeError, match="107027"):
            waits(x)
        x.add_(torch.ones(3).sum().item())
    graph.replay()
    assert x.tolist() == [4] * 3 and not torch.npu.is_current_stream_capturing()


@pytest.mark.parametrize("joined", [True, False])
def test_a_forked_stream_must_be_joined(joined):
    x, side = torch.ones(3, device="npu"), torch.npu.Stream()

    def fork():
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            x.mul_(2)
        torch.npu.current_stream().wait_stream(side)
        if not joined:
            with torch.npu.stream(side):
                x.mul_(2)

    if joined:
        captured(fork)[0].replay()
    else:
        with pytest.raises(RuntimeError, match="never joined"):
            captured(fork)
    assert x.tolist() == [2 if joined else 1] * 3


def test_other_streams_and_threads_run_during_a_capture():
    x, y = torch.ones(3, device="npu"), torch.ones(3, device="npu")

    def body():
        thread = threading.Thread(target=lambda: y.add_(1))
        thread.start()
        thread.join()
        x.add_(1)

    captured(body)
    assert (x.tolist(), y.tolist()) == ([1] * 3, [2] * 3)


def test_misuse_is_named_and_leaves_the_device_working(monkeypatch):
    x = torch.ones(3, device="npu")
    done, _ = captured(lambda: x + 1)
    graph = torch.npu.NPUGraph()
    for message, misuse in {
        "non-default stream": graph.capture_begin,
        "without a preceding successful capture": graph.replay,
        "not being captured": graph.capture_end,
        "already owns": torch.npu.graph(done).__enter__,
        "replayed during a capture": lambda: captured(done.replay),
        "auto_dispatch_capture": lambda: done.update([{}]),
        "capture_error_mode": lambda: captured(tuple, capture_error_mode="lax"),
        "same as the original seed": lambda: captured(lambda: torch.manual_seed(torch.npu.initial_seed() ^ 1)),
        "inside a task group": lambda: captured(lambda: torch.npu.graph_task_group_begin(torch.npu.current_stream())),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            misuse()
    with torch.npu.stream(torch.npu.Stream()):
        graph.capture_begin()
    with pytest.raises(RuntimeError, match="same stream"):
        graph.capture_end()
    graph.reset()
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(RuntimeError, match="TASK_QUEUE_ENABLE"):
        captured(tuple)
    done.replay()
    assert torch.npu.current_stream() == torch.npu.default_stream() and (x * 2).tolist() == [2] * 3


def test_aclop_operators_are_refused(monkeypatch):
    x = torch.ones(3, device="npu")
    monkeypatch.setattr("foothill.device.options._values", {"jitCompile": "enable"})
    with pytest.raises(RuntimeError, match="(?s)aclop.*aten::add.*allow_internal_format"):
        captured(lambda: x + x)


@pytest.mark.parametrize("update_first", [True, False])
def test_task_update_before_or_after_the_replay_is_launched(update_first):
    x, middle = torch.arange(4.0, device="npu"), torch.empty(4, device="npu")
    event, updater = torch.npu.ExternalEvent(), torch.npu.Stream()

    def body():
        stream, shifted = torch.npu.current_stream(), x + 1
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        torch.mul(x, 0, out=middle)
        return torch.npu.graph_task_group_end(stream), middle + shifted

    def update(factor):
        with torch.npu.stream(updater):
            torch.npu.graph_task_update_begin(updater, handle)
            torch.mul(x, factor, out=middle)
            torch.npu.graph_task_update_end(updater)
            event.record(updater)

    graph, (handle, y) = captured(body)
    for factor in (2, 5):
        if update_first:
            update(factor)
        graph.replay()
        later = y * 10
        if not update_first:
            assert not torch.npu.current_stream().query()
            with pytest.raises(RuntimeError, match="for ever.*ExternalEvent"):
                later.cpu()
            update(factor)
        assert later.tolist() == [10 * (value * factor + value + 1) for value in range(4)]


def test_auto_dispatch_updates_the_lengths_of_attention():
    query, key, value = torch.randn(1, 2, 1, 16), torch.randn(1, 2, 12, 16), torch.randn(1, 2, 12, 16)
    tensors = [tensor.half().npu() for tensor in (query, key, value)]
    settings = {"num_heads": 2, "input_layout": "BNSD", "scale": 0.25, "actual_seq_lengths_kv": [12]}
    graph, out = captured(
        lambda: torch_npu.npu_fused_infer_attention_score(*tensors, **settings)[0] * 2, auto_dispatch_capture=True
    )
    for length in (3, 7):
        graph.replay()
        graph.update([{"actual_seq_lengths_kv": [length]}])
        expected = (query @ key[:, :, :length].mT * 0.25).softmax(-1) @ value[:, :, :length] * 2
        torch.testing.assert_close(out.cpu().float(), expected, rtol=1e-2, atol=1e-2)


def test_host_functions_run_at_each_replay():
    seen = []
    graph, _ = captured(lambda: torch.npu._launch_host_func(torch.npu.current_stream(), seen.append, "ran"))
    graph.replay()
    graph.replay()
    assert seen == ["ran", "ran"]


def test_graphed_callables_train_like_the_modules():
    torch.manual_seed(0)
    reference = [torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.GELU()), torch.nn.Linear(5, 2)]
    samples = (torch.empty(4, 6, device="npu"),), (torch.empty(4, 5, device="npu", requires_grad=True),)
    graphed = torch.npu.make_graphed_callables(tuple(copy.deepcopy(part).npu() for part in reference), samples)
    for _ in range(3):  # the gradients add up, so a shared buffer would show
        x = torch.randn(4, 6)
        for (first, second), batch in ((reference, x), (graphed, x.npu())):
            second(first(batch)).square().sum().backward()
    for ours, theirs in zip(graphed, reference, strict=True):
        got, want = ([parameter.grad.cpu() for parameter in part.parameters()] for part in (ours, theirs))
        torch.testing.assert_close(got, want)
    with pytest.raises(ValueError, match="captured for shapes"):
        graphed[0](torch.empty(3, 6, device="npu"))
    assert graphed[0].eval()(torch.zeros(3, 6, device="npu")).shape == (3, 5)


@pytest.mark.parametrize(
    "function, kernel",
    [
        (lambda x: x.atan(), "atan.out"),
        (lambda x: x > 0.5, "gt.Scalar_out"),
        (lambda x: torch.cat([x, x], 1), "cat.out"),
        (lambda x: x.topk(2), "topk.values"),
        (lambda x: x.amax(0, keepdim=True), "amax.out"),
    ],
)
def test_a_replay_writes_a_kept_result_with_no_copy(function, kernel, request):
    x = torch.zeros(5, 7, device="npu").t()
    graph, result = captured(lambda: function(x))
    values = torch.rand(7, 5)
    x.copy_(values)
    kernels_run = request.getfixturevalue("kernels_run")
    graph.replay()
    assert [name for name in kernels_run if name.startswith("torch:")] == [f"torch:aten::{kernel}"]
    torch.testing.assert_close(result, function(values), check_device=False)


def test_a_side_result_that_torch_predicts_wrongly_does_not_stop_a_replay():
    rows, table = torch.tensor([[0, 2], [1, 1]]), torch.arange(12.0).view(3, 4).bfloat16()
    on_device = rows.npu(), table.npu()
    graph, result = captured(lambda: torch.nn.functional.embedding_bag(*on_device, mode="sum"))
    graph.replay()
    assert result.tolist() == table[rows].sum(1).tolist()

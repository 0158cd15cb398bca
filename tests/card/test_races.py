# ruff: noqa: E702
import contextlib
import copy
import gc
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pypto
import pytest
import torch
import torch_npu

import foothill
from foothill.card import faults, lines
from foothill.device.regions import Region


def settled(*shape):
    """A tensor with no work outstanding, since a blocking copy waits."""
    return torch.ones(shape).to("npu")


def python_calls(body):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        body()
    finally:
        sys.setprofile(None)
    return names[1:]


def test_a_race_names_both_lines(breaks, here):
    side, x = torch.npu.Stream(), settled(4)
    first = here(); y = x * 2  # fmt: skip
    with torch.npu.stream(side), breaks("stream-race") as caught:
        second = here(); y.sum()  # fmt: skip
    assert (caught.fault.earlier_line, caught.fault.line) == (first, second)
    assert "aten::mul.Tensor writes it on the default stream" in caught.fault.what


def test_work_from_before_the_second_stream_existed_races_too(breaks):
    y = settled(4).exp()
    with torch.npu.stream(torch.npu.Stream()), breaks("stream-race") as caught:
        y.sum()
    assert "aten::exp writes" in caught.fault.what and "--keep-going" in caught.fault.earlier_line


@pytest.mark.parametrize(
    "wait",
    [
        lambda y: y.sum().item(),
        lambda y: y.cpu(),
        lambda y: y.nonzero(),
        lambda y: y[y > 0],
        lambda y: torch.tensor([1.0], device="npu"),
        lambda y: torch.ones(1).to("npu", non_blocking=True),  # from pageable memory, it blocks
        lambda y: torch.compile(lambda y: (y + 1).cpu(), fullgraph=True)(y),
        lambda y: torch.npu.synchronize(),
        lambda y: torch.npu.current_stream().record_event().synchronize(),
    ],
)
@pytest.mark.parametrize("stream_first", [False, True])
def test_whatever_makes_the_host_wait_orders_the_streams(wait, stream_first):
    side = torch.npu.Stream() if stream_first else None
    y = settled(4) * 2
    wait(y)
    with torch.npu.stream(side or torch.npu.Stream()):
        assert y.sum().item() == 8


def test_two_readers_and_writers_of_disjoint_parts_do_not_race(breaks):
    x, out, side = settled(4, 2), settled(4, 4), torch.npu.Stream()
    rows = torch.tensor([[0], [1]], device="npu")
    cache = settled(2, 2)
    for stream, half in ((torch.npu.current_stream(), 0), (side, 1)):
        with torch.npu.stream(stream):
            out[:, 2 * half : 2 * half + 2].add_(x)
            cache.index_copy_(0, rows[half], x[:1])
    with breaks("stream-race"):
        out[:, 1:3].sum()
    with breaks("stream-race"):
        cache.sum()


def test_regions_overlap_exactly_when_they_share_an_element():
    rng, numbered = random.Random(0), torch.arange(120).view(4, 5, 6)

    def some_view():
        return numbered[tuple(slice(rng.randrange(size), None, rng.randint(1, 3)) for size in numbered.shape)].mT

    for _ in range(300):
        one, other = some_view(), some_view()
        shared = set(one.flatten().tolist()) & set(other.flatten().tolist())
        assert Region.of(one).overlaps(Region.of(other)) == bool(shared)


@pytest.mark.parametrize("seed", range(25))
def test_random_programs_race_exactly_when_a_model_of_the_order_says_so(seed):
    rng = random.Random(seed)
    streams = [torch.npu.current_stream(), torch.npu.Stream(), torch.npu.Stream()]
    tensors = [settled(4) for _ in range(4)]
    done = [set() for _ in streams]  # for each stream, the steps that are sure to precede its next one
    accesses = []
    for step in range(40):
        at, other, target = rng.randrange(3), rng.randrange(3), rng.randrange(4)
        action = rng.choice(["read", "read", "write", "wait", "wait", "wait", "synchronize"])
        if action == "wait":
            streams[at].wait_stream(streams[other])
            done[at] |= done[other]
        elif action == "synchronize":
            streams[at].synchronize()
            done = [steps | done[at] for steps in done]
        else:
            clashes = [old for old, used, wrote in accesses if used == target and (wrote or action == "write")]
            expected = not done[at].issuperset(clashes)
            try:
                with torch.npu.stream(streams[at]):
                    tensors[target].add_(1) if action == "write" else tensors[target].sum()
            except faults.CardError:
                assert expected
                return
            assert not expected
            accesses.append((step, target, action == "write"))
            done[at].add(step)


def test_training_with_a_pinned_loader_and_a_prefetch_stream_raises_no_alarm():
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(24, 4), torch.randn(24, 1))
    reference = torch.nn.Linear(4, 1)
    model, side = copy.deepcopy(reference).to("npu"), torch.npu.Stream()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
    for batch in torch.utils.data.DataLoader(data, batch_size=4, pin_memory=True):
        assert batch[0].is_pinned()
        with torch.npu.stream(side):
            moved = [tensor.to("npu", non_blocking=True) for tensor in batch]
        torch.npu.current_stream().wait_stream(side)
        for tensor in moved:
            tensor.record_stream(torch.npu.current_stream())
        for net, optimizer, (x, y) in zip((model, reference), optimizers, (moved, batch), strict=True):
            optimizer.zero_grad()
            (net(x) - y).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.weight.detach().cpu(), reference.weight.detach())


def test_fork_and_join_needs_no_record_stream_and_autograd_orders_its_own_streams():
    weight, side, main = settled(4).requires_grad_(), torch.npu.Stream(), torch.npu.current_stream()
    for _ in range(3):
        hidden = weight * 2
        side.wait_stream(main)
        with torch.npu.stream(side):
            branch = hidden.square()
        main.wait_stream(side)
        (branch + hidden).sum().backward()
    assert weight.grad.tolist() == [30.0] * 4


def test_a_race_inside_a_capture_is_found_and_a_replay_is_ordered_like_other_work(breaks):
    x, side, graph = settled(4), torch.npu.Stream(), torch.npu.NPUGraph()
    with breaks("stream-race"), torch.npu.graph(torch.npu.NPUGraph()):
        side.wait_stream(torch.npu.current_stream())
        y = x * 2
        with torch.npu.stream(side):
            y.sum()
    with torch.npu.graph(graph):
        y = x * 2
    with torch.npu.stream(side):
        graph.replay()
    with breaks("stream-race"):
        y.sum()


def captured(body):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = body()
    return graph, result


def on_side(body):
    with torch.npu.stream(torch.npu.Stream()):
        return body()


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("capture", [True, False])
@pytest.mark.parametrize("writes", [True, False])
def test_a_graph_races_with_a_part_of_a_tensor_that_it_takes_whole(writes, capture, whole, breaks):
    def body(x):
        part = x if whole else x[:2]
        return part.add_(1) if writes else part * 2

    torch._dynamo.reset()
    x = settled(4)
    captured(lambda: body(x))[0].replay() if capture else torch.compile(body, fullgraph=True)(x)
    with breaks("stream-race") if whole else contextlib.nullcontext():
        on_side(x[2:].sum if writes else x[2:].zero_)


def test_two_replays_race_on_a_result_but_not_as_turns_of_one_graph(breaks):
    x = settled(4)
    producer, y = captured(lambda: x * 2)
    consumer, _ = captured(y.sum)
    on_side(producer.replay)
    producer.replay()
    with breaks("stream-race"):
        on_side(consumer.replay)


@pytest.mark.filterwarnings("ignore::pypto.TileShapeWarning")
def test_pypto_kernels_race_on_an_argument_that_one_fills(breaks):
    @pypto.jit
    def copy_rows(x, out, first: pypto.SymbolicScalar):
        for row in pypto.loop(2):
            out[first + row] = x[row] + 1

    @pypto.jit
    def fill(x, out):
        for row in pypto.loop(4):
            out[row] = x[row] + 1

    x, out, last = settled(4, 8), settled(4, 8), settled(4, 8)
    copy_rows(x, out, 0)
    on_side(lambda: copy_rows(x, out, 2))
    torch.npu.synchronize()
    fill(x, out)
    with breaks("stream-race"):
        on_side(lambda: fill(out, last))


def test_a_compiled_graph_does_not_race_on_a_shape_or_on_a_shared_weight():
    model = torch.compile(lambda x, weight: torch.ones_like(x) + weight, fullgraph=True)
    x, weight = settled(16, 16), torch_npu.npu_format_cast(settled(16, 16), 29)
    torch.npu.synchronize()
    model(x.add_(1), weight)
    assert on_side(lambda: model(x, weight).sum().item()) == 512


@pytest.mark.parametrize("replay_first", [True, False])
def test_an_external_event_orders_a_replay(replay_first, breaks):
    x, filled = settled(4), torch.npu.ExternalEvent()
    graph, y = captured(lambda: (filled.wait(), filled.reset(), x * 2)[-1])
    steps = [lambda: on_side(lambda: (x.add_(1), filled.record())), lambda: (graph.replay(), done.record())]
    done = torch.npu.Event()
    for step in steps[::-1] if replay_first else steps:
        step()
    assert on_side(lambda: (done.wait(), y.tolist())[-1]) == [4.0] * 4
    torch.npu.synchronize()
    graph.replay()
    on_side(filled.record)
    with breaks("stream-race"):
        on_side(y.sum)


def test_a_graphs_memory_does_not_go_back_to_the_stream_that_captured_it():
    x, side, graph = settled(4), torch.npu.Stream(), torch.npu.NPUGraph()
    with torch.npu.graph(graph, stream=side):
        y = x * 2
    graph.replay()
    del graph, y
    gc.collect()
    with torch.npu.stream(side):
        assert (x * 3).sum().item() == 12


def test_nor_does_the_memory_of_an_update():
    x, out, side = settled(4), settled(4), torch.npu.Stream()

    def body():
        torch.npu.graph_task_group_begin(torch.npu.current_stream())
        out.copy_(x)
        return torch.npu.graph_task_group_end(torch.npu.current_stream())

    graph, handle = captured(body)
    for factor in (2, 3):
        with torch.npu.stream(side):
            torch.npu.graph_task_update_begin(side, handle)
            out.copy_(workspace := x * factor)
            torch.npu.graph_task_update_end(side)
            del workspace
            gc.collect()
            x.neg()
        graph.replay()
    assert out.tolist() == [3.0] * 4


@pytest.mark.parametrize("empty_cache", [torch.npu.empty_cache, torch.accelerator.empty_cache])
def test_emptying_the_cache_waits_for_the_device(empty_cache):
    x = settled(4)
    y = on_side(x.neg)
    del x
    empty_cache()
    assert (y + 1).tolist() == [0.0] * 4


def test_a_host_function_follows_its_own_stream_and_no_other(breaks):
    y, seen = settled(4) * 2, []
    host = y.to("cpu", non_blocking=True)

    def read(_):
        seen.extend([host.tolist(), on_side(y.sum)])

    torch.npu._launch_host_func(torch.npu.current_stream(), read, None)
    assert seen[0] == [2.0] * 4 and seen[1].shape == ()
    with breaks("pending-copy-read"):
        torch.npu._launch_host_func(torch.npu.Stream(), read, None)


def test_one_call_reports_each_kind_of_race(keep_going):
    x = settled(4)
    y = on_side(x.neg)
    del x
    with keep_going() as found:
        y + 1
    assert {fault.rule.name for fault in found} == {"stream-race", "missing-record-stream"}


def test_threads_with_their_own_streams_raise_no_alarm():
    weight = settled(8, 8)

    def serve(side):
        for _ in range(50):
            doubled = weight * 2
            doubled.sum().item()
            with torch.npu.stream(side):
                product = doubled @ weight
                host = product.to("cpu", non_blocking=True)
            side.synchronize()
            assert host.sum() == product.sum().item() == 1024

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, [torch.npu.Stream() for _ in range(4)]))


def test_ctrl_c_while_a_line_is_noted_reaches_the_program(monkeypatch):
    x = settled(4)
    with torch.npu.stream(torch.npu.Stream()), pytest.raises(KeyboardInterrupt), monkeypatch.context() as patch:
        patch.setattr(lines, "_owner", mock.Mock(side_effect=KeyboardInterrupt))
        x.neg()


@pytest.mark.parametrize(
    "read",
    [
        lambda host: host[1].item(),
        lambda host: host.sum(),
        lambda host: host.view(2, 2).t().clone(),
        lambda host: torch.cat([torch.ones(1), host]),
        lambda host: host.numpy()[0],
        lambda host: host.numpy().tolist(),
        lambda host: host.numpy() + 1,
        lambda host: host.numpy().copy(),
        lambda host: host.numpy().astype("int64"),
        lambda host: host.numpy().argmax(),
        lambda host: str(host.numpy()),
        repr,
        pickle.dumps,
    ],
)
def test_every_way_to_read_a_pending_copy_is_caught_until_the_host_waits(read, breaks, here):
    x = settled(4)
    line = here(); host = x.to("cpu", non_blocking=True)  # fmt: skip
    assert host.shape == (4,) and host.is_pinned() and type(torch.zeros_like(host)) is torch.Tensor
    with breaks("pending-copy-read") as caught:
        read(host)
    assert caught.fault.earlier_line == line
    x.sum().item()
    assert type(host) is torch.Tensor
    read(host)


def test_only_the_part_of_a_buffer_that_is_being_copied_is_guarded(breaks):
    buffer, x = torch.zeros(8).pin_memory(), settled(4)
    buffer[:4].copy_(x, non_blocking=True)
    buffer[4:] = 2
    x.copy_(buffer[:4], non_blocking=True)  # the stream orders this after the first
    x.copy_(buffer[4:], non_blocking=True)
    assert buffer[4:].tolist() == [2.0] * 4
    with breaks("pending-copy-read"):
        buffer[3].item()
    with breaks("pending-copy-write"):
        buffer[7] = 0


def test_the_device_may_overwrite_the_source_of_its_own_earlier_copy():
    buffer = torch.zeros(4).pin_memory()
    for non_blocking in (False, True):
        buffer.copy_(buffer.to("npu", non_blocking=True) + 1, non_blocking=non_blocking)
    torch.npu.synchronize()
    assert buffer.tolist() == [2.0] * 4


def test_waiting_for_another_stream_does_not_end_a_copy(breaks):
    x, side = settled(4), torch.npu.Stream()
    with torch.npu.stream(side):
        host = x.to("cpu", non_blocking=True)
    torch.npu.current_stream().synchronize()
    with breaks("pending-copy-read"):
        host.tolist()
    side.synchronize()
    assert host.tolist() == [1.0] * 4


def test_no_stream_runs_python_once_it_is_known_to_follow_the_others():
    x, side = settled(4, 4), torch.npu.Stream()

    def step():
        return (x @ x + x).half().t().contiguous().sum()

    with torch.npu.stream(side):
        assert python_calls(step)
        assert python_calls(step) == []
    torch.npu.current_stream().wait_stream(side)
    for _ in range(2):
        calls = python_calls(lambda: step().item())
    assert calls == ["step"]


def test_tracking_holds_bounded_memory():
    x, side, staging = settled(4000), torch.npu.Stream(), torch.ones(4000).pin_memory()

    def steps(positions):
        for position in positions:
            temporary = x[: position + 1] * 2
            side.wait_stream(torch.npu.current_stream())
            with torch.npu.stream(side):
                temporary.sum()
                staging[position : position + 1].to("npu", non_blocking=True)
        gc.collect()
        return len(gc.get_objects())

    with foothill.ignore("missing-record-stream"):
        early, late = steps(range(150)), steps(range(150, 600))
    assert late - early < 200

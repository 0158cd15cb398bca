"""A compiled graph breaks the same rules as its eager calls, and the fault names the line inside the function."""

import pytest
import torch
import torch_npu  # noqa: F401

import foothill
from foothill.card import chips, faults


def line_after(function, offset=1):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def product(x):
    return (x @ x).sin()


def repeated(x):
    return x.repeat_interleave(2, dim=1) + 1


def nine_dimensions(x):
    return x.view(2, 2, 1, 1, 1, 1, 1, 2, 2).transpose(0, 8).reshape(16) + 1


def channels_last(x):
    return x.view(1, 4, 2, 2).contiguous(memory_format=torch.channels_last) + 1


@pytest.mark.parametrize(
    ("function", "rule", "dtype", "gradient"),
    [
        (product, "operator-dtype", torch.float64, False),
        (product, "operator-dtype", torch.float64, True),
        (repeated, "operator-dtype", torch.float64, False),
        (repeated, "operator-dtype", torch.float64, True),
        (nine_dimensions, "rank-above-eight", torch.float32, False),
        (channels_last, "channels-last", torch.float32, False),
    ],
)
def test_a_fault_is_raised_at_each_call_unless_it_is_ignored(function, rule, dtype, gradient, breaks):
    x = torch.linspace(0, 1, 16, dtype=dtype).view(4, 4)
    compiled, on_device = torch.compile(function, fullgraph=True), x.to("npu").requires_grad_(gradient)
    for _ in range(2):
        with breaks(rule) as caught:
            compiled(on_device)
        assert caught.fault.line == line_after(function)
        with foothill.ignore(rule):
            torch.testing.assert_close(compiled(on_device).detach().cpu(), function(x))


def test_a_cast_to_double_gives_float32_as_it_does_eagerly(breaks):
    def widened(x):
        return x.double() + 2**-30

    with breaks("double-cast") as caught:
        got = torch.compile(widened, fullgraph=True)(torch.ones(4, device="npu"))
    assert caught.fault.line == line_after(widened)
    assert got.dtype == torch.float32 and got.tolist() == [1.0] * 4


def test_the_pieces_of_an_operator_that_the_card_has_are_not_judged():
    x = torch.tensor([3.0, 1.0, 2.0], dtype=torch.float64, device="npu")
    assert torch.compile(lambda x: x.argsort() + 1, fullgraph=True)(x).tolist() == [2, 3, 1]
    assert not faults.journal


def test_a_graph_is_checked_again_on_another_chip(breaks):
    compiled, x = torch.compile(lambda x: x * 2, fullgraph=True), torch.ones(4, dtype=torch.bfloat16, device="npu")
    assert compiled(x).tolist() == [2.0] * 4
    with chips.use("310p"), breaks("no-bfloat16"):
        compiled(x)


def test_the_source_of_a_pending_copy_can_be_a_graphs_input():
    source = torch.ones(3).pin_memory()
    moved = source.to("npu", non_blocking=True)
    assert torch.compile(lambda x, y: x.to("npu") + y, fullgraph=True)(source, moved).tolist() == [2.0] * 3


def test_a_compiled_graph_races_like_any_operator(breaks):
    compiled, side = torch.compile(lambda x: x * 2, fullgraph=True), torch.npu.Stream()
    doubled = compiled(torch.ones(4, device="npu"))
    with torch.npu.stream(side), breaks("stream-race"):
        compiled(doubled)

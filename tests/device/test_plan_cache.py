"""A miss asks Python and a hit does not, for torch's operators, custom operators, checks and interceptors."""

import pytest
import torch
import torch_npu  # noqa: F401

from foothill.device import dispatch
from foothill.ops.registry import LOWERINGS
from foothill.runtime import interception, plans
from foothill.runtime.glue import native
from foothill.runtime.tape import AtenCall

aten = torch.ops.aten


def step(tape, op, *args):
    result = tape.result(args[0].dtype, args[0].shape)
    tape.steps.append(AtenCall(op, args, {}, (result,)))
    return result


@pytest.fixture
def lower(monkeypatch):
    def install(op, lowering):
        monkeypatch.setitem(LOWERINGS, op, lowering)
        dispatch.forget_plans()

    yield install
    monkeypatch.undo()
    dispatch.forget_plans()


def test_the_key_holds_types_shapes_strides_and_scalars(lower):
    misses = []

    def leaky_relu(tape, x, slope):
        misses.append(slope)
        return NotImplemented if x.dtype == torch.float16 else step(tape, aten.mul.Tensor, x, slope)

    lower(aten.leaky_relu.default, leaky_relu)
    x = -torch.rand(3, 3, device="npu")
    calls = [(x, 0.5), (x, 0.25), (x, 2), (x, 0.0), (x, -0.0), (x.t(), 0.5), (x[1:], 0.5), (x.half(), 0.5)]
    for tensor, slope in calls * 2:
        got, expected = aten.leaky_relu(tensor, slope).cpu(), tensor.cpu() * slope
        assert torch.equal(got, expected) and torch.equal(got.signbit(), expected.signbit())
    assert len(misses) == len(calls)


def test_a_plan_is_made_for_the_number_of_threads(lower):
    misses, threads = [], torch.get_num_threads()
    lower(aten.leaky_relu.default, lambda *_: misses.append(torch.get_num_threads()) or NotImplemented)
    x = torch.ones(1, device="npu")
    for count in (threads + 1, threads) * 2:
        torch.set_num_threads(count)
        aten.leaky_relu(x)
    assert misses == [threads + 1, threads]


def test_a_write_that_overlaps_a_read_is_left_to_torch(lower):
    def hypot_(tape, x, y):
        tape.steps.append(AtenCall(aten.fill_.Scalar, (x, 7), {}, (None,)))
        return x

    lower(aten.hypot_.default, hypot_)
    x = torch.ones(8, device="npu")
    first = x[:4]
    assert first.hypot_(x[4:]) is first and x.tolist() == [7] * 4 + [1] * 4
    with pytest.raises(RuntimeError, match="some elements"):
        first.hypot_(x[2:6])


def test_a_composite_operator_is_planned_whole_unless_it_needs_a_gradient(lower):
    lower(aten.special_expit.default, lambda tape, x: step(tape, aten.neg.default, x))
    x = torch.zeros(2, device="npu", requires_grad=True)
    with torch.no_grad():
        assert not torch.special.expit(x).any()
    with torch.inference_mode():
        assert not torch.special.expit(x).any()
    torch.special.expit(x).sum().backward()
    assert x.grad.tolist() == [0.25] * 2


def test_a_custom_operator():
    library = torch.library.Library("foothill_test", "FRAGMENT")
    library.define("mix(Tensor x, Tensor[]? more, str how, ScalarType? dtype=None) -> (Tensor[], Tensor, int)")
    library.impl("mix", lambda x, *_: ([x * 3], x, -1), "Autograd")
    op, misses = torch.ops.foothill_test.mix.default, []

    def lowering(tape, x, more, how, dtype):
        misses.append((how, dtype))
        if how == "bad":
            raise ValueError("bad how")
        return NotImplemented if how == "slow" else ([step(tape, aten.add.Tensor, x, y) for y in more], None, 7)

    plans.serve(op, lowering, lambda x, *_: ([x], None, 0), differentiable=True)
    x = torch.ones(2, device="npu")
    for _ in range(2):
        sums, nothing, seven = op(x, [x, x + 1], "fast", torch.half)
        assert ([each.tolist() for each in sums], nothing, seven) == ([[2, 2], [3, 3]], None, 7)
        assert op(x, None, "slow")[2] == op(x, [x.cpu()], "fast")[2] == 0
        with pytest.raises(ValueError, match="bad how"):
            op(x, None, "bad")
    assert misses == [("fast", torch.half), ("slow", None), ("bad", None), ("bad", None)]
    assert op(x.requires_grad_(), None, "fast")[0][0].requires_grad
    del plans.CUSTOM_OPERATORS[op]


def test_an_interceptor_sees_work_and_can_replace_it():
    seen = []

    def interceptor(op, args, kwargs):
        seen.append(op)
        return args[0] + 5 if op is aten.neg.default else NotImplemented

    x = torch.ones(2, 2, device="npu")
    interception.add_interceptor(interceptor)
    try:
        y = x.view(4)[1:].neg().exp2()
    finally:
        interception.remove_interceptor(interceptor)
    assert seen == [aten.neg.default, aten.exp2.default] and y.tolist() == [64] * 3


def test_the_cache_is_bounded_and_keeps_what_is_in_use(lower):
    misses = []
    lower(aten.leaky_relu.default, lambda tape, x, slope: misses.append(slope) or NotImplemented)
    x = torch.ones(1, device="npu")
    for slope in range(1, 8400):
        aten.leaky_relu.default(x, slope), aten.leaky_relu.default(x, 0)
    assert native().plan_count() <= 8192 and misses.count(0) == 1

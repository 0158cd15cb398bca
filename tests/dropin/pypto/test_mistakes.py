"""Each mistake is an error at the line that is marked `here`."""

import random

import pypto
import pytest
import torch
from pypto import (
    DT_FP16,
    DT_FP32,
    DTypeError,
    NotConcreteError,
    OutOfBoundsError,
    ScopeError,
    ShapeError,
    UnwrittenError,
)

MISTAKES = []


def raises(error, message):
    return lambda body: MISTAKES.append(pytest.param(body, error, message, id=body.__name__))


@raises(OutOfBoundsError, r"axis 0 of `x`.*covers 8:12 of 10 \(at i=2\)")
def view_past_the_end(x, n):
    for i in pypto.loop(3):
        pypto.view(x, [4, 4], [i * 4, 0])  # here


@raises(OutOfBoundsError, r"write.*axis 1.*covers -1:3 of 4 \(at row=2\)")
def write_before_the_start(x, n):
    for i in pypto.loop(2, 5, idx_name="row"):
        pypto.assemble(x[:1] * 2, [0, i - 3], x)  # here


@raises(OutOfBoundsError, "covers 8:11 of 10")
def slice_past_the_end(x, n):
    x[8:11] = 0.0  # here


@raises(OutOfBoundsError, r"view.*\(at i=3\)")
def fault_in_a_middle_iteration(x, n):
    for i in pypto.loop(5):
        x[0] = x[i * 7 % 11]  # here
        x[1] = x[0] + 1


@raises(OutOfBoundsError, r"axis 0 of `x`.*\(at i=2\)")
def offset_from_data(x, n):
    for i in pypto.loop(3):
        x[n[i]] = 1.0  # here


@raises(OutOfBoundsError, "an index is out of bounds on axis 0")
def gather_from_data(x, n):
    return pypto.index_select(x, 0, n)  # here


@raises(ShapeError, r"add cannot broadcast shapes \[10, 4\] and \[3, 4\]")
def mismatched_shapes(x, n):
    return x + x[:3]  # here


@raises(ShapeError, r"shape \[1, 4\] to a place of shape \[10, 4\]")
def assignment_does_not_broadcast(x, n):
    x[:] = x[:1]  # here


@raises(ShapeError, r"cannot multiply \[10, 4\] by \[10, 4\]")
def mismatched_depths(x, n):
    return pypto.matmul(x, x, DT_FP32)  # here


@raises(ShapeError, "dim must be one int")
def two_axes(x, n):
    return pypto.sum(x, dim=[0, 1])  # here


@raises(DTypeError, "DT_FP32 and DT_FP16")
def mismatched_types(x, n):
    return x * pypto.cast(x, DT_FP16)  # here


@raises(DTypeError, "cannot write DT_FP16 to `x`, which is DT_FP32")
def assignment_does_not_cast(x, n):
    x[:] = pypto.cast(x, DT_FP16)  # here


@raises(DTypeError, "0.5, which is not a value of DT_INT64")
def fraction_of_integers(x, n):
    return n * 0.5  # here


@raises(DTypeError, "pass it to the kernel as an argument")
def captured_torch_tensor(x, n):
    return x + torch.ones(4)  # here


@raises(UnwrittenError, "read where it was never written")
def accumulator_without_a_start(x, n):
    total = pypto.tensor([4], DT_FP32)
    for i in pypto.loop(10):
        total[:] = total + x[i]  # here


@raises(UnwrittenError, r"scratch is read where it was never written \(at i=9\)")
def read_of_a_missing_tail(x, n):
    scratch = pypto.tensor([10, 4], DT_FP32, "scratch")
    for i in pypto.loop(3):
        scratch[i * 3 : i * 3 + 3] = x[i * 3 : i * 3 + 3]
    for i in pypto.loop(10):
        x[i] = scratch[i]  # here


@raises(UnwrittenError, "never written")
def write_under_a_false_condition(x, n):
    scratch = pypto.tensor([10, 4], DT_FP32)
    with pypto.when(n[0] > 5):
        scratch[:] = x
    return pypto.index_select(scratch, 0, n[:1])  # here


@raises(UnwrittenError, "returned, but never written")
def empty_result(x, n):
    return pypto.tensor([4], DT_FP32)  # here


@raises(NotConcreteError, "Not concrete value.*pypto.when")
def python_if(x, n):
    for i in pypto.loop(3):
        if i > 0:  # here
            x[i] = 0.0


@raises(NotConcreteError, "Not concrete value.*valid_shape")
def symbolic_shape(x, n):
    for i in pypto.loop(3):
        pypto.view(x, [i + 1, 4], [0, 0])  # here


@raises(ScopeError, "`total` is rebound in a loop")
def rebound_tensor(x, n):
    total = pypto.zeros([4])
    for i in pypto.loop(10):
        total = total + x[i]  # here
        x[i] = total


@raises(ScopeError, "`offset` is rebound in a loop")
def rebound_number(x, n):
    offset = 0
    for _ in pypto.loop(5):
        x[offset : offset + 2] = 1.0
        offset += 2  # here


@raises(ScopeError, "`row` is rebound under a condition")
def rebound_under_a_condition(x, n):
    row = 0
    with pypto.when(n[0] > 5):
        row = 1  # here
    x[row] = 1.0


@raises(ScopeError, "used outside the loop")
def escaped_tensor(x, n):
    for i in pypto.loop(10):
        last = x[i] * 2
    return last + 1  # here


@raises(pypto.PyptoError, "used outside the loop")
def escaped_index(x, n):
    for i in pypto.loop(10):
        x[i] = 0.0
    x[i] = 1.0  # here


@raises(ScopeError, "left with break")
def broken_loop(x, n):
    for i in pypto.loop(10):  # here
        x[i] = 0.0
        break


@raises(ScopeError, "left with continue")
def continue_under_a_condition(x, n):
    for i in pypto.loop(3):
        with pypto.when(n[i] > 5):  # here
            continue
        x[i] = 1.0


@raises(ScopeError, "`total` is rebound in a loop")
def rebound_around_a_generator(x, n):
    def rows():
        for i in pypto.loop(10):
            yield x[i]

    total = pypto.zeros([4])
    for row in rows():
        total = total + row  # here
        row[:] = total


@raises(ShapeError, "a copy that reshape made")
def write_to_a_reshaped_part(x, n):
    pypto.reshape(x[:2], [8])[:] = 1.0  # here


@raises(DTypeError, "not a value of DT_INT32")
def choice_that_does_not_fit(x, n):
    return pypto.where(x > 0, 2**40, 0)  # here


@raises(ShapeError, r"`part` of inner is declared with shape \[4\]")
def argument_of_an_inlined_kernel(x, n):
    @pypto.jit
    def inner(part: pypto.Tensor([4], DT_FP32)):
        return part * 2

    return inner(x)  # here


@raises(ScopeError, "right after")
def stray_otherwise(x, n):
    with pypto.otherwise():  # here
        x[0] = 0.0


@pytest.mark.parametrize(("body", "error", "message"), MISTAKES)
def test_a_mistake_is_an_error_at_its_line(blamed, body, error, message):
    with pytest.raises(error, match=message) as caught:
        pypto.jit(body)(torch.zeros(10, 4), torch.tensor([1, 9, 10]))
    assert "# here" in blamed(caught) and blamed(caught).strip() in str(caught.value)
    assert caught.value.__suppress_context__ or caught.value.__context__ is None


def test_arguments_are_checked_against_annotations():
    @pypto.jit
    def kernel(x: pypto.Tensor([-1, 4], DT_FP32), y=None) -> pypto.Tensor([2, 4], DT_FP32):
        return x

    for args, error, message in [
        ([torch.zeros(2, 5)], ShapeError, r"`x` of kernel is declared with shape \[-1, 4\], but has shape \[2, 5\]"),
        ([torch.zeros(2, 4).half()], DTypeError, "declared as DT_FP32, but is DT_FP16"),
        ([torch.zeros(3, 4)], ShapeError, "result 0 of kernel"),
        ([torch.zeros(0, 4)], ShapeError, "at least 1"),
        ([3], DTypeError, "must be a torch tensor"),
        ([], DTypeError, "missing a required argument"),
        ([torch.zeros(2, 4), [1]], DTypeError, "`y` of kernel must be"),
        ([torch.zeros(2, 4), torch.zeros(1).double()], DTypeError, "no type torch.float64"),
        ([torch.zeros(2, 4), torch.zeros(1).npu()], pypto.PyptoError, "cpu and npu:0"),
    ]:
        with pytest.raises(error, match=message):
            kernel(*args)


def test_no_offset_from_data_reaches_outside_a_tensor():
    @pypto.jit
    def kernel(x, out, n):
        for i in pypto.loop(n[0].min(3)):
            part = pypto.view(x, [4, 8], [n[1] + i, n[2] * 2], valid_shape=[n[3], n[4] - n[2]])
            inner = pypto.view(part, [2, 8], [n[5], 0])
            pypto.assemble(inner + part[n[6]] + pypto.index_select(x[:2], 1, n), [n[7] - 1, 0], out)

    rng, outcomes = random.Random(0), set()
    for _ in range(400):
        ordinary = [3, 0, 0, 4, 7, 1, 0, 2]
        odd = [-1, 0, 1, 2, 5, 7, 8, 9, 2**31, -(2**31), 2**62, 2**63 - 1, -(2**63)]
        n = torch.tensor([rng.choice(odd) if rng.random() < 0.2 else number for number in ordinary])
        around_x, around_out = torch.full((26, 28), torch.nan), torch.zeros(26, 28)
        around_x[10:16, 10:18] = 1
        try:
            kernel(around_x[10:16, 10:18], around_out[10:16, 10:18], n)
            outcomes.add("ran")
        except OutOfBoundsError:
            outcomes.add("refused")
        assert not around_out.isnan().any()
        around_out[10:16, 10:18] = 0
        assert not around_out.any()
    assert outcomes == {"ran", "refused"}


def test_what_a_kernel_leaves_unwritten_is_nan_and_not_old_memory():
    @pypto.jit
    def kernel(x):
        out = pypto.tensor([8], DT_FP32)
        out[:6] = x[:6]
        return out

    assert kernel(torch.ones(8)).isnan().tolist() == [False] * 6 + [True] * 2


def test_tiles_that_no_thread_could_hold_are_refused():
    @pypto.jit
    def kernel(x):
        for i in pypto.loop(2):
            huge = pypto.zeros([1 << 40])
            huge[i] = 1.0
            x[i] = huge[1]

    with pytest.raises(pypto.PyptoError, match="MiB of tiles"):
        kernel(torch.zeros(2))

"""What runs in parallel, and with how much memory."""

import pypto
import pytest
import torch

from foothill.kernel import ir
from foothill.runtime.tape import KernelCall


def program_of(body, *args):
    return pypto.jit(body).prepare(args, {})[0]


def calls_of(body, *args):
    return [step for step in program_of(body, *args).tape(args).steps if isinstance(step, KernelCall)]


LOOPS = {
    "own rows": (True, lambda out, index, i: pypto.assemble(out[i * 2 : i * 2 + 2] + 1, [i * 2, 0], out)),
    "backwards": (True, lambda out, index, i: pypto.assemble(pypto.ones([2, 8]), [14 - i * 2, 0], out)),
    "own columns": (True, lambda out, index, i: pypto.assemble(out[:, i : i + 1] * 2, [0, i], out)),
    "quotient and remainder": (
        True,
        lambda out, index, i: pypto.assemble(pypto.ones([4, 2]), [i // 4 * 4, i % 4 * 2], out),
    ),
    "any row of an own column": (True, lambda out, index, i: pypto.assemble(pypto.ones([1, 1]), [index[i], i], out)),
    "overlapping rows": (False, lambda out, index, i: pypto.assemble(pypto.ones([3, 8]) * i, [i, 0], out)),
    "one place": (False, lambda out, index, i: pypto.assemble(pypto.ones([1, 8]) * i, [0, 0], out)),
    "the row before": (False, lambda out, index, i: pypto.assemble(out[i : i + 1] + 1, [i + 1, 0], out)),
    "quotient alone": (False, lambda out, index, i: pypto.assemble(pypto.ones([1, 8]) * i, [i // 2, 0], out)),
    "rows from data": (False, lambda out, index, i: pypto.assemble(pypto.ones([1, 8]) * i, [index[i], 0], out)),
    "row plus data": (False, lambda out, index, i: pypto.assemble(pypto.ones([1, 8]) * i, [i + index[i], 0], out)),
    "transposed read": (False, lambda out, index, i: pypto.assemble(out[:8, i] + 1, [i, 0], out)),
    "reshaped read": (False, lambda out, index, i: pypto.assemble(pypto.reshape(out, [8, 16])[i, :8] + 1, [i, 0], out)),
    "gathered read": (False, lambda out, index, i: pypto.assemble(pypto.index_select(out, 0, index[:1]), [i, 0], out)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_iterations_run_in_parallel_only_where_they_are_independent(name):
    is_parallel, step = LOOPS[name]

    def body(out, index):
        for i in pypto.loop(8):
            step(out, index, i)

    program = program_of(body, torch.zeros(16, 8), torch.zeros(8, dtype=torch.int32))
    assert [node.parallel for node in program.traced.body if isinstance(node, ir.Loop)] == [is_parallel]


def test_memory_that_is_seen_with_two_sets_of_strides_keeps_a_loop_in_order():
    def body(x):
        turned = pypto.reshape(pypto.reshape(pypto.transpose(x, 0, 1), [16]), [4, 4])
        for i in pypto.loop(4):
            x[i] = turned[i] + 1

    assert not any(getattr(node, "parallel", False) for node in program_of(body, torch.zeros(4, 4).T).traced.body)


def test_tails_need_no_check_and_compile_size_ignores_the_trip_count():
    def body(x):
        out = pypto.tensor(x.shape, x.dtype)
        for i in pypto.loop(0, x.shape[0], 8):
            for j in pypto.loop(0, x.shape[1], 16):
                pypto.assemble(pypto.view(x, [8, 16], [i, j], [x.shape[0] - i, x.shape[1] - j]) * 2, [i, j], out)
        return out * 2

    short, long = (program_of(body, torch.empty(1, 1).expand(rows, 50)) for rows in (21, 2_000_001))
    assert not long.checks and not long.blanked
    assert len(list(ir.walk(short.traced.body))) == len(list(ir.walk(long.traced.body)))
    assert calls_of(body, torch.empty(21, 50))[0].tasks == 3 * 4


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda api, x: api.tanh(x) * x + 1, 1),
        (lambda api, x: api.softmax(x, 1), 1),
        (lambda api, x: api.softmax(x, 0), 5),
        (lambda api, x: api.sum(api.reshape(x, [-1]), 0), 2),
        (lambda api, x: api.transpose(x, 0, 1) * 2, 1),
    ],
)
def test_whole_tensor_operations_are_fused_and_tiled(function, kernels):
    x = torch.rand(1000, 1500)
    calls = calls_of(lambda x: function(pypto, x), x)
    assert len(calls) <= kernels and calls[0].tasks > 8
    assert max(call.scratch_bytes for call in calls) <= 1 << 20
    torch.testing.assert_close(pypto.jit(lambda x: function(pypto, x))(x), function(torch, x.double()).float())


def test_the_number_of_threads_changes_no_bit():
    x, threads, results = torch.randn(700_000), torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(program_of(lambda x: x / pypto.sum(x * x, 0), x).runner(x)(x)[0])
    torch.set_num_threads(threads)
    assert torch.equal(*results)


def test_large_operations_on_a_part_that_is_chosen_at_run_time():
    @pypto.jit
    def kernel(x, start: pypto.SymbolicScalar, length):
        part = pypto.view(x, [600, 500], [start, 0], valid_shape=[length[0], 500])
        centred = part - pypto.mean(part, dim=0)
        part[:] = pypto.softmax(centred, dim=1)
        return pypto.matmul(centred, pypto.view(centred, [600, 3], [0, 0]), pypto.DT_FP32, a_trans=True)

    for start, length in [(0, 600), (550, 50), (7, 333)]:
        expected = (x := torch.randn(600, 500)).double()
        part = expected[start : start + length]
        centred = part - part.mean(0)
        part[:] = centred.softmax(1)
        result = kernel(x, start, torch.tensor([length]))
        torch.testing.assert_close(
            (x, result), (expected.float(), (centred.T @ centred[:, :3]).float()), rtol=1e-4, atol=1e-3
        )

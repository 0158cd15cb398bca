import random

import pytest
import torch

from foothill.kernel import ir
from foothill.kernel import language as tl
from foothill.kernel.llvm.compiler import lower
from foothill.kernel.llvm.processor import host
from foothill.runtime.tape import TapeBuilder

F32, F16, BF16, I8 = torch.float32, torch.float16, torch.bfloat16, torch.int8


@tl.kernel
def product(left, right, start, out):
    out.store(tl.dot(left.load(), right.load(), None if start is None else start.load()))


@tl.kernel
def by_blocks(left, right, out):
    packed = tl.Panels.local(right.dtype, *right.shape)
    packed.store(right.load())
    for columns in tl.loop(tl.Blocks(right.shape[1], packed.format.width)):
        total = tl.variable(tl.full((left.shape[0], columns.length), 0, F32))
        for depth in tl.loop(tl.Blocks(right.shape[0], 8)):
            total.store(tl.dot(left[:, depth].load(), packed[depth, columns], total.load()))
        out[:, columns].store(total.load())


@tl.kernel
def scores(keys, queries, out):
    query, out = queries.load(), out[:, : queries.shape[0]]
    for rows in tl.loop(tl.Blocks(keys.shape[0], 16)):
        out[rows].store(tl.dot(keys[rows].load(), query.permute(1, 0)))


def matrix(rows, columns, dtype, layout):
    """Small whole numbers, so that every sum is exact, among values that would spoil any sum they entered."""
    shape = (columns, rows) if layout == "columns" else (rows, columns)
    step = 3 if layout == "strided" else 1
    around = torch.full((shape[0] + 2, step * shape[1] + 5), 77 if dtype == I8 else torch.nan, dtype=dtype)
    inner = around[1:-1, 2 : 2 + step * shape[1] : step]
    inner.copy_(torch.randint(-128, 128, shape) if dtype == I8 else torch.randint(-8, 9, shape))
    return inner.t() if layout == "columns" else inner


@pytest.mark.parametrize(
    ("left_type", "right_type", "left_layout", "right_layout"),
    [
        *((dtype, dtype, layout, layout) for dtype in (F32, F16, BF16, I8) for layout in ("rows", "columns")),
        (BF16, BF16, "strided", "strided"),
        (F32, BF16, "rows", "columns"),
        (BF16, F16, "columns", "rows"),
    ],
)
def test_dot_is_exact_at_any_size(run, left_type, right_type, left_layout, right_layout):
    torch.manual_seed(0)
    choose = random.Random(0).randint
    sizes = [(5, 7, 0), (0, 3, 3), (3, 0, 3), (101, 128, 67)]
    sizes += [(choose(2, 20), choose(2, 140), choose(2, 70)) for _ in range(30)]
    for rows, columns, depth in sizes:
        left, right = matrix(rows, depth, left_type, left_layout), matrix(depth, columns, right_type, right_layout)
        start = torch.randint(-9, 9, (rows, columns), dtype=torch.int32 if left_type == I8 else F32)
        around = torch.full((rows + 1, columns + 3), 5, dtype=start.dtype)
        run(product, left, right, start, around[:-1, :-3])
        expected = torch.full_like(around, 5)
        expected[:-1, :-3] = start + left.double() @ right.double()
        assert torch.equal(around, expected), (rows, columns, depth)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_bits_do_not_depend_on_the_row_count(run, dtype):
    torch.manual_seed(0)
    left, right = torch.randn(23, 37).to(dtype), torch.randn(37, 150).to(dtype)
    whole, blocked = torch.empty(23, 150), torch.empty(17, 150)
    run(by_blocks, left, right, whole)
    run(by_blocks, left[:17], right, blocked)
    assert torch.equal(whole[:17], blocked)
    torch.testing.assert_close(whole.double(), left.double() @ right.double(), rtol=0, atol=2e-5)


def test_operand_is_packed_where_it_is_loaded(run):
    keys, queries, out = matrix(40, 24, F32, "rows"), matrix(9, 24, F32, "rows"), torch.empty(40, 9)
    run(scores, keys, queries, out)
    assert torch.equal(out, keys @ queries.t())
    views = [TapeBuilder().input(tensor.dtype, tensor.shape, tensor.stride()) for tensor in (keys, queries, out)]
    *outside, loop = lower(scores.trace(*views)[0], host()).body
    assert any(isinstance(node, ir.Pack) for node in ir.walk(outside))
    assert [type(node.value) for node in ir.walk(loop.body) if isinstance(node, ir.Store)] == [ir.Dot]

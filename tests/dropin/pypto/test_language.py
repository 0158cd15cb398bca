import pypto
import pytest
import torch
from pypto import DT_BF16, DT_FP16, DT_FP32, DT_INT32

UNARY = [
    "abs",
    "neg",
    "relu",
    "reciprocal",
    "round",
    "exp",
    "expm1",
    "log",
    "log1p",
    "sqrt",
    "rsqrt",
    "sin",
    "cos",
    "tanh",
    "sigmoid",
    "erf",
    "floor",
    "ceil",
    "trunc",
]
BINARY = ["add", "sub", "mul", "div", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge", "pow"]


def test_pointwise_functions_match_torch(verified):
    def body(api, x, y):
        named = [getattr(api, name)(x) for name in UNARY] + [getattr(api, name)(x, y) for name in BINARY]
        test = api.logical_or(api.logical_and(x > 1, y < 2), api.logical_not(x >= y))
        others = [1 - x, 2 / x, -x * 3, api.pow(x, 3), api.clamp(x, 0.5, 1.5), api.where(test, x, 0.0), ~test ^ test]
        return *named, *others, api.where(test, 1.5, -2.0)

    x, y = torch.rand(5, 19) * 3 + 0.1, torch.rand(19) * 3 + 0.1
    verified(pypto.jit(lambda x, y: body(pypto, x, y)), x, y, expected=body(torch, x, y))


def test_integer_arithmetic_and_casts(verified):
    @pypto.jit
    def kernel(n, x):
        return n // 3 + n % 5 - (n & 6), pypto.cast(x, DT_INT32), pypto.cast(n, DT_FP16), pypto.sum(n, dim=0)

    n, x = torch.arange(-20, 20, dtype=torch.int32), torch.randn(40) * 9
    verified(kernel, n, x, expected=[n // 3 + n % 5 - (n & 6), x.int(), n.half(), n.sum().int()])


def test_half_types_round_once_and_at_casts():
    @pypto.jit
    def kernel(x):
        return (x + 256) - 256, pypto.cast(x + 256, DT_BF16) - 256

    x = torch.tensor([0.25, 0.5]).bfloat16()
    once, twice = kernel(x)
    assert torch.equal(once, x) and torch.equal(twice, (x + 256) - 256)


def test_reductions_and_changes_of_shape(verified):
    def body(api, x, index):
        folds = [getattr(api, name)(x, dim, keepdim) for name, dim, keepdim in FOLDS]
        moved = api.permute(x, [2, 0, 1]), api.reshape(x[1:], [-1, 10]), api.squeeze(api.unsqueeze(x[0], 1) * 2, 1)
        return *folds, *moved, api.concat([x, x * 2, x[:, :1]], 1), api.gather(x, 2, index), x[-1, ..., None, 2]

    FOLDS = [("sum", 0, False), ("prod", 1, True), ("amax", -1, False), ("amin", 1, False), ("mean", 2, True)]
    x, index = torch.randn(3, 4, 5), torch.randint(5, (2, 4, 7))
    verified(pypto.jit(lambda x, index: body(pypto, x, index)), x, index, expected=body(torch, x, index))


def test_only_the_valid_part_is_computed_on(verified):
    @pypto.jit
    def kernel(x, lengths):
        out = pypto.zeros([3, 4])
        for row in pypto.loop(3):
            part = pypto.view(x, [1, 16], [row, 0], valid_shape=[1, lengths[row]])
            wide = pypto.expand_clone(pypto.exp(part), [2, 16])
            out[row, 0:1] = pypto.sum(part + pypto.ones([16]), dim=1)
            out[row, 1:2] = pypto.sum(pypto.view(part, [1, 8], [0, 8]), dim=1)
            out[row, 2:4] = pypto.sum(pypto.concat([pypto.ones([2, 1]), wide], dim=1), dim=1)
        return out

    x, lengths = torch.randn(3, 16), torch.tensor([5, 0, 11])
    parts = [x[row, :length] for row, length in enumerate(lengths)]
    expected = [[(p + 1).sum(), p[8:].sum(), p.exp().sum() + 1, p.exp().sum() + 1] for p in parts]
    verified(kernel, x, lengths, expected=[torch.tensor(expected)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8])
def test_matmul_whole_batched_and_in_a_loop(verified, kernels_run, dtype):
    wide = torch.int32 if dtype == torch.int8 else torch.float32

    @pypto.jit
    def kernel(a, b):
        tiles = pypto.tensor([9, 7], wide)
        for row in pypto.loop(3):
            tiles[row * 3 : row * 3 + 3] = pypto.matmul(a[1, row * 3 : row * 3 + 3], b[1], wide, b_trans=True) * 2
        return pypto.matmul(a, b, wide, b_trans=True), pypto.matmul(a[0], a[1], wide, a_trans=True), tiles

    a, b = torch.randint(-9, 9, (2, 9, 21)).to(dtype), torch.randint(-9, 9, (2, 7, 21)).to(dtype)
    product = a.double() @ b.double().mT
    expected = [product, a[0].double().T @ a[1].double(), product[1] * 2]
    verified(kernel, a, b, expected=[item.to(wide) for item in expected])
    assert list(kernels_run).count("matmul") == 2


def test_bounds_from_data_and_from_arguments(verified):
    @pypto.jit
    def segment_sums(x, starts, count: pypto.SymbolicScalar):
        out = pypto.zeros([4, 3])
        for segment in pypto.loop(count):
            for row in pypto.loop(starts[segment + 1] - 1, starts[segment] - 1, -1):
                out[segment] += x[row]
        return out

    x, starts = torch.randn(10, 3), torch.tensor([0, 3, 3, 9, 10], dtype=torch.int32)
    sums = torch.stack([x[start:end].sum(0) for start, end in zip(starts, starts[1:], strict=False)])
    verified(segment_sums, x, starts, 4, expected=[sums])
    torch.testing.assert_close(segment_sums(x, starts, 1), sums * torch.tensor([[1], [0], [0], [0]]))
    assert len(segment_sums._known.programs) == 1


def test_conditions(verified):
    @pypto.jit
    def kernel(x):
        out = pypto.tensor([6, 2], DT_FP32)
        for i in pypto.loop(6):
            with pypto.when((i > 0) & (i % 2 == 0)):
                out[i] = out[i - 1] + x[i]
            with pypto.otherwise():
                out[i] = x[i]
        with pypto.when(pypto.amax(x[0], dim=0) > 100):
            out[:] = 0.0
        return out

    x = torch.randn(6, 2)
    expected = x.clone()
    expected[2::2] += x[1:-1:2]
    verified(kernel, x, expected=[expected])
    assert not kernel(x + 200).any()


def test_a_scalar_keeps_the_value_that_it_was_read_with():
    @pypto.jit
    def kernel(n):
        before, out = n[0], pypto.zeros([8], DT_INT32)
        n[0] = 1
        for i in pypto.loop(before):
            out[i] = before + n[0]
        return out

    assert kernel(torch.tensor([3], dtype=torch.int32)).tolist() == [4, 4, 4, 0, 0, 0, 0, 0]


def test_a_loop_may_read_what_its_earlier_iterations_wrote():
    @pypto.jit
    def kernel(x):
        windowed, looped = pypto.tensor([5], DT_FP32), pypto.tensor([5], DT_FP32)
        for i in pypto.loop(5):
            windowed[i] = x[i] + pypto.sum(pypto.view(windowed, [5], [0], valid_shape=[i]), 0)
            total = pypto.clone(x[i])
            for j in pypto.loop(i):
                total += looped[j]
            looped[i] = total
        return windowed, looped

    assert [result.tolist() for result in kernel(torch.ones(5))] == [[1, 2, 4, 8, 16]] * 2


def test_an_axis_with_nothing_valid_broadcasts_to_nothing():
    @pypto.jit
    def kernel(x, n):
        row = pypto.view(x, [1, 2], [n[0], 0], valid_shape=[2 - n[0], 2])
        return pypto.sum(x + row, 0), pypto.sum(pypto.expand_clone(row, [3, 2]), 0)

    assert [result[0] for result in kernel(torch.ones(2, 2), torch.tensor([1]))] == [4, 3]
    assert [result[0] for result in kernel(torch.ones(2, 2), torch.tensor([2]))] == [0, 0]


def test_valid_sizes_that_wrap_or_come_from_narrow_types(verified):
    @pypto.jit
    def kernel(x, wide, narrow):
        wrapped = pypto.view(x, [300], [0], valid_shape=[2 - wide[0].max(0) * 2])
        short = pypto.view(x, [300], [0], valid_shape=[narrow[0]])
        return tuple(pypto.sum(pypto.softmax(part, 0) * part.valid_shape[0], 0) for part in (wrapped, short))

    sizes = torch.tensor([2**63 - 100]), torch.tensor([200], dtype=torch.uint8)
    verified(kernel, torch.zeros(300), *sizes, expected=[torch.tensor(202.0), torch.tensor(200.0)])


def test_symbolic_truth_values_count_as_numbers():
    @pypto.jit
    def kernel(out):
        for i in pypto.loop(3):
            out[i] = (i > 0) + (i > 1) + -(i > 1) * 10

    kernel(out := torch.zeros(3, dtype=torch.int32))
    assert out.tolist() == [0, 1, -8]


def test_tile_shapes_change_no_result_and_only_warn():
    def make(*tile):
        @pypto.jit
        def kernel(x):
            pypto.set_vec_tile_shapes(*tile)
            return pypto.sum(x * x, dim=1)

        return kernel

    x = torch.randn(64, 100)
    expected = make(8, 64)(x)
    for tile, complaint in [((256, 128), "more than 16384"), ((1, 2), "3200 tiles"), ((8,), "another rank")]:
        with pytest.warns(pypto.TileShapeWarning, match=complaint) as caught:
            assert torch.equal(make(*tile)(x), expected)
        assert [warning.filename for warning in caught] == [__file__]

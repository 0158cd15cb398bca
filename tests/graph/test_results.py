"""The quick answers about results agree with torch's kernels."""

import itertools
import random

import pytest
import torch

from foothill.graph.results import usual_results
from foothill.graph.shapes import Number, infer
from foothill.graph.strides import same
from foothill.graph.trace import layout_of, replace

aten = torch.ops.aten
X, ROW, MATRIX = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((2, 4, 3, 5), (5,), (5, 5)))
CHANNELS_LAST = X.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (aten.add.Tensor, (X, CHANNELS_LAST)),
        (aten.mul.Tensor, (CHANNELS_LAST, X)),
        (aten.div.Tensor, (X.transpose(0, 2), ROW)),
        (aten.gelu.default, (torch.ones(17, 1, 24, 1).permute(1, 2, 3, 0),)),
        (aten.pow.Tensor_Scalar, (X[1], 2)),
        (aten.addmm.default, (ROW, MATRIX[:3], MATRIX.T)),
        (aten._softmax.default, (CHANNELS_LAST, 1, False)),
        (aten.native_layer_norm.default, (CHANNELS_LAST, [5], ROW, None, 1e-5)),
        (aten.native_group_norm.default, (CHANNELS_LAST, None, None, 2, 4, 15, 2, 1e-5)),
        (aten.mean.dim, (X, [-1, 1], True)),
        (aten.sum.dim_IntList, (X, None)),
    ],
)
def test_layouts_are_those_of_the_real_call(op, args):
    results = op(*args)
    expected = [layout_of(result) for result in (results if isinstance(results, tuple) else [results])]
    assert usual_results(op, replace(args, torch.Tensor, layout_of), {}) == expected


@pytest.mark.filterwarnings("ignore:var")
def test_random_calls_get_the_real_layouts_or_no_answer():
    choose = random.Random(0)

    def numbers(low, high, most):
        return [choose.randint(low, high) for _ in range(choose.randint(0, most))]

    arguments = {
        aten.flip.default: lambda: [numbers(-4, 4, 2)],
        aten.roll.default: lambda: [numbers(-5, 5, 2), numbers(-4, 4, 2)],
        aten.repeat.default: lambda: [numbers(0, 3, 5)],
        aten.constant_pad_nd.default: lambda: [numbers(-1, 3, 6)],
        aten.avg_pool2d.default: lambda: [numbers(0, 3, 3), numbers(0, 3, 2)],
        aten.amax.default: lambda: [numbers(-4, 4, 2), choose.random() < 0.5],
        aten.sum.dim_IntList: lambda: [numbers(-4, 4, 2), choose.random() < 0.5],
        aten.mean.dim: lambda: [numbers(-4, 4, 2), choose.random() < 0.5],
        aten.var.correction: lambda: [numbers(-4, 4, 2)],
        aten.linalg_vector_norm.default: lambda: [2, numbers(-4, 4, 2), choose.random() < 0.5],
    }
    for op, rest in arguments.items():
        answered = 0
        for _ in range(1000):
            x = torch.ones([choose.randint(1, 4), *numbers(1, 4, 4)])
            order = choose.choice([range(x.ndim), choose.sample(range(x.ndim), x.ndim)])
            args = x.permute(*order), *rest()
            if answer := usual_results(op, replace(args, torch.Tensor, layout_of), {}):
                (ours,), real = answer, op(*args)
                assert ours.shape == real.shape and same(ours.shape, ours.strides, real.stride()), (op, args)
                answered += 1
        assert answered > 5, op


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_norms_statistics_have_the_types_of_the_real_call(dtype):
    a, b, c, d = (torch.ones(4, dtype=dtype) for _ in range(4))
    for op, *args in (
        (aten.native_layer_norm.default, X.mT.transpose(1, 3), (4,), None, b, 1e-5),
        (aten.native_group_norm.default, X, a, b, 2, 4, 15, 2, 1e-5),
        (aten.native_batch_norm.default, X, None, None, None, None, True, 0.1, 1e-5),
        (aten.native_batch_norm.default, X, None, None, c, d, True, 0.1, 1e-5),
        (aten._native_batch_norm_legit_functional.default, X, a, b, c, d, True, 0.1, 1e-5),
        (aten._native_batch_norm_legit_no_training.default, X, a, b, c, d, 0.1, 1e-5),
        (aten._batch_norm_with_update.default, X, a, b, c, d, 0.1, 1e-5),
        (aten._batch_norm_with_update_functional.default, X, a, b, c, d, 0.1, 1e-5),
    ):
        inferred = infer(op, tuple(replace(args, torch.Tensor, layout_of)), (), torch.float32, False)
        assert [result.layout.dtype for result in inferred] == [result.dtype for result in op(*args)], op


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 3, 4, 5), (1, 3, 1, 5)])
def test_a_norm_of_any_permutation_gets_the_real_layout(shape):
    for order, step in itertools.product(itertools.permutations(range(len(shape))), (1, 2)):
        x = torch.empty_permuted((*shape[:-1], step * shape[-1]), order).fill_(1)[..., ::step]
        for op, args in (
            (aten.native_batch_norm.default, (x, None, None, None, None, True, 0.1, 0.5)),
            (aten.native_layer_norm.default, (x, shape[-1:], None, None, 0.5)),
        ):
            key = tuple(Number(float, arg) if type(arg) is float else arg for arg in (layout_of(x), *args[1:]))
            ours = infer(op, key, (), torch.float32, False)[0].layout
            assert same(shape, ours.strides, op(*args)[0].stride()), (op, x.stride())

"""The quick answers about results agree with torch's kernels."""

import pytest
import torch

from foothill.graph.results import usual_results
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

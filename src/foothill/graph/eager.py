"""Fused kernels for single eager calls, where they clearly beat torch's. Importing this module registers them.

A call that is small, unusual or wrong is left to torch, which words any error.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from foothill.graph.build import materialised, needed, node_of
from foothill.graph.composition import lower_composition
from foothill.graph.decompose import DECOMPOSITIONS, borrowed
from foothill.graph.lower import lower_nodes
from foothill.graph.nodes import Node, Strided
from foothill.graph.results import FLOATS, Layout, usual_results
from foothill.graph.trace import find, replace
from foothill.kernel.pointwise import HALF_TYPES
from foothill.ops.registry import LOWERINGS, lowers
from foothill.runtime.internals import OpOverload
from foothill.runtime.tape import TapeBuilder, View

aten = torch.ops.aten
SMALLEST = 65_536  # elements; a plan takes about a millisecond to make, which a smaller call is slow to earn back
LARGEST = 1 << 60  # elements; the bytes of a larger result may not be countable

_QUICKER_IN_ANY_TYPE = (
    *(aten.native_layer_norm.default, aten.native_group_norm.default, aten._softmax.default, aten._log_softmax.default),
    *(aten.gelu.default, aten.silu.default, aten.mish.default, aten.sigmoid.default, aten.softplus.default),
    *(aten.tanh.default, aten.erf.default, aten.exp.default, aten.log.default, aten.sin.default, aten.cos.default),
    *(aten.relu.default, aten.amax.default, aten.amin.default, aten.var.correction, aten.std.correction),
    *(aten.linalg_vector_norm.default, aten.avg_pool2d.default),
    *(aten.flip.default, aten.roll.default, aten.repeat.default, aten.constant_pad_nd.default),
)
_QUICKER_IN_HALF_TYPES = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.pow.Tensor_Scalar),
    *(aten.rsqrt.default, aten.sum.dim_IntList, aten.mean.dim),
)


def _lower(op: OpOverload, dtypes: Sequence[torch.dtype], tape: TapeBuilder, *args: Any, **kwargs: Any) -> Any:
    x = args[0]
    if not isinstance(x, View) or x.dtype not in dtypes or x.numel < SMALLEST:
        return NotImplemented
    layouts = usual_results(op, replace(args, View, lambda v: Layout(v.dtype, v.shape, v.strides, 0)), kwargs)
    if layouts is None or math.prod(layouts[0].shape) > LARGEST:
        return NotImplemented
    since = Node().position
    values = DECOMPOSITIONS[op](layouts[0], *replace(args, View, lambda view: node_of(view).whole()), **kwargs)
    if values is NotImplemented:
        return NotImplemented
    if isinstance(values, Strided):
        outputs: Any = materialised(values, layouts[0], since).whole()
    else:
        outputs = tuple(materialised(*pair, Node().position).whole() for pair in zip(values, layouts, strict=True))
    return lower_nodes(tape, needed([], find(outputs, Strided)), outputs)


LOWERINGS.update({op: functools.partial(_lower, op, FLOATS) for op in _QUICKER_IN_ANY_TYPE})
LOWERINGS.update({op: functools.partial(_lower, op, HALF_TYPES) for op in _QUICKER_IN_HALF_TYPES})


@lowers(aten.rms_norm.default)
def _rms_norm(tape: TapeBuilder, x: View, shape: Sequence[int], weight: View | None, eps: float | None) -> Any:
    if x.dtype not in FLOATS or x.numel < SMALLEST or (weight is not None and weight.dtype != x.dtype):
        return NotImplemented
    return lower_composition(tape, borrowed()[aten.rms_norm.default], (x, shape, weight, eps), {})

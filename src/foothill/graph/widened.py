"""Operators that the card has in half types and torch's CPU has not. Importing this module runs them in float32."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload

from foothill.graph.composition import lower_composition
from foothill.graph.trace import replace
from foothill.kernel.pointwise import HALF_TYPES
from foothill.ops.registry import LOWERINGS
from foothill.runtime.tape import TapeBuilder, View

aten = torch.ops.aten

_OPERATORS = (
    *(aten.avg_pool3d.default, aten.avg_pool3d_backward.default, aten._add_relu.Tensor, aten._add_relu_.Tensor),
    *(aten._cdist_forward.default, aten._cdist_backward.default, aten._pdist_forward.default),
    *(aten._upsample_bilinear2d_aa.default, aten._upsample_bilinear2d_aa_backward.default),
    *(aten._upsample_bicubic2d_aa.default, aten._upsample_bicubic2d_aa_backward.default),
    *(aten.multilabel_margin_loss_forward.default, aten.multilabel_margin_loss_backward.default),
)
# The CPU has these, but on its own float16 products, which are far below peak.
_SLOW_IN_FLOAT16 = (aten._transformer_encoder_layer_fwd.default, aten._native_multi_head_attention.default)


def _in_float32(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    wide = replace(args, torch.Tensor, lambda tensor: tensor.float() if tensor.dtype in HALF_TYPES else tensor)
    result = op(*wide, **kwargs)
    if op is aten._native_multi_head_attention.default and not args[10]:  # with no need_weights, there are none
        result = result[0], None
    if op._schema.is_mutable:
        return args[0].copy_(result)
    return replace(result, torch.Tensor, lambda tensor: tensor.to(args[0].dtype))


def _lower(op: OpOverload, narrow: tuple[torch.dtype, ...], tape: TapeBuilder, *args: Any, **kwargs: Any) -> Any:
    dtypes = {view.dtype for view in args if isinstance(view, View) and view.dtype.is_floating_point}
    if dtypes != {args[0].dtype} or args[0].dtype not in narrow:
        return NotImplemented
    return lower_composition(tape, functools.partial(_in_float32, op), args, kwargs)


LOWERINGS.update({op: functools.partial(_lower, op, HALF_TYPES) for op in _OPERATORS})
LOWERINGS.update({op: functools.partial(_lower, op, (torch.float16,)) for op in _SLOW_IN_FLOAT16})

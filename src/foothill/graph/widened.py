"""Calls in types that the card takes, and torch's CPU lacks or computes coarsely. Importing this module widens them."""

import functools
from typing import Any

import torch

from foothill.graph.composition import lower_composition
from foothill.graph.trace import replace
from foothill.kernel.pointwise import HALF_TYPES
from foothill.ops.registry import LOWERINGS, Lowering, lowers
from foothill.runtime.internals import OpOverload, schema_of
from foothill.runtime.tape import TapeBuilder, View

aten = torch.ops.aten

_OPERATORS = (
    *(aten.avg_pool3d.default, aten.avg_pool3d_backward.default, aten._add_relu.Tensor, aten._add_relu_.Tensor),
    *(aten._cdist_forward.default, aten._cdist_backward.default, aten._pdist_forward.default),
    *(aten._upsample_bilinear2d_aa.default, aten._upsample_bilinear2d_aa_backward.default),
    *(aten._upsample_bicubic2d_aa.default, aten._upsample_bicubic2d_aa_backward.default),
    aten.multilabel_margin_loss_forward.default,
    # The CPU rounds these after every step.
    *(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default, aten.slow_conv_transpose2d.default),
    *(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default),
    *(aten.prod.default, aten.prod.dim_int, aten.binary_cross_entropy_with_logits.default),
)
# The position of each one's target, which the card also takes in int32.
_TAKE_CLASSES = {
    aten.nll_loss_forward.default: 1,
    aten.nll_loss2d_forward.default: 1,
    aten.nll_loss_backward.default: 2,
    aten.nll_loss2d_backward.default: 2,
}
# The CPU has these, but on its own float16 products, which are far below peak.
_SLOW_IN_FLOAT16 = (aten._transformer_encoder_layer_fwd.default, aten._native_multi_head_attention.default)


def _in_float32(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    wide = replace(args, torch.Tensor, lambda tensor: tensor.float() if tensor.dtype in HALF_TYPES else tensor)
    result = op(*wide, **{name: value for name, value in kwargs.items() if name != "dtype"})
    if op is aten._native_multi_head_attention.default and not args[10]:  # with no need_weights, there are none
        result = result[0], None
    if schema_of(op).is_mutable:
        return args[0].copy_(result)
    return replace(result, torch.Tensor, lambda tensor: tensor.to(args[0].dtype))


def _lower(op: OpOverload, narrow: tuple[torch.dtype, ...], tape: TapeBuilder, *args: Any, **kwargs: Any) -> Any:
    dtypes = {view.dtype for view in args if isinstance(view, View) and view.dtype.is_floating_point}
    if dtypes != {kwargs.get("dtype") or args[0].dtype} or args[0].dtype not in narrow:
        return NotImplemented
    return lower_composition(tape, functools.partial(_in_float32, op), args, kwargs)


def _lower_with_classes(op: OpOverload, position: int, tape: TapeBuilder, *args: Any) -> Any:
    def with_int64(*given: Any) -> Any:
        return op(*given[:position], given[position].long(), *given[position + 1 :])

    return lower_composition(tape, with_int64, args, {}) if args[position].dtype == torch.int32 else NotImplemented


def _lower_softmax(op: OpOverload, usual: Lowering, tape: TapeBuilder, x: View, dim: int, half_to_float: bool) -> Any:
    if half_to_float and x.dtype in HALF_TYPES:
        return lower_composition(tape, lambda x: op(x.float(), dim, False), [x], {})
    return usual(tape, x, dim, half_to_float)


def _lower_softmax_gradient(op: OpOverload, tape: TapeBuilder, dy: View, y: View, dim: int, dtype: torch.dtype) -> Any:
    if dy.dtype == y.dtype == torch.float32 and dtype in HALF_TYPES:
        return lower_composition(tape, lambda dy, y: op(dy, y, dim, torch.float32).to(dtype), [dy, y], {})
    return NotImplemented


@lowers(aten.native_layer_norm_backward.default)
def _lower_layer_norm_gradient(tape: TapeBuilder, *args: Any) -> Any:
    """The CPU adds up the parameters' gradients in the input's type, which loses most of their digits."""

    def gradients(*given: Any) -> Any:
        wide = aten.native_layer_norm_backward.default(*replace(given, torch.Tensor, torch.Tensor.float))
        of = given[1], given[5], given[6]
        return tuple(grad.to(x.dtype) if wanted else None for grad, x, wanted in zip(wide, of, given[7], strict=True))

    x, weight, bias, (_, *wanted) = args[1], *args[5:]
    if x.dtype not in HALF_TYPES or wanted != [weight is not None, bias is not None] or not any(wanted):
        return NotImplemented
    return lower_composition(tape, gradients, args, {})


for _op in (aten._softmax.default, aten._log_softmax.default):  # after graph/eager.py, which a GPU goes without
    LOWERINGS[_op] = functools.partial(_lower_softmax, _op, LOWERINGS.get(_op, lambda *_: NotImplemented))
for _op in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default):
    LOWERINGS[_op] = functools.partial(_lower_softmax_gradient, _op)
LOWERINGS.update({op: functools.partial(_lower_with_classes, op, at) for op, at in _TAKE_CLASSES.items()})
LOWERINGS.update({op: functools.partial(_lower, op, HALF_TYPES) for op in _OPERATORS})
LOWERINGS.update({op: functools.partial(_lower, op, (torch.float16,)) for op in _SLOW_IN_FLOAT16})

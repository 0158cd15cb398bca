"""Which operators can be fused."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from foothill.runtime.internals import OpOverload, call_composite, decomposition_of

aten = torch.ops.aten

# A decomposition takes the layout of the operator's first result and then its arguments, with a `Strided` for each
# tensor. No result is empty, and all types are ones that kernels take. It returns what the operator returns, in
# any float type and with any shape that broadcasts or reshapes to the result's, or NotImplemented.
Decomposition = Callable[..., Any]
_Function = TypeVar("_Function", bound=Decomposition)

DECOMPOSITIONS: dict[OpOverload, Decomposition] = {}
# torch's kernels refuse integers for these, though its shape functions may not.
FLOATS_ONLY = {
    *(aten.elu, aten.gelu, aten.hardsigmoid, aten.hardswish, aten.leaky_relu, aten.mish, aten.silu, aten.softplus),
    *(aten.lerp, aten.var, aten.std, aten.var_mean, aten._softmax, aten._log_softmax, aten._adaptive_avg_pool2d),
    *(aten.native_layer_norm, aten.native_group_norm),
}


def decomposes(*operators: OpOverload) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        DECOMPOSITIONS.update(dict.fromkeys(operators, function))
        return function

    return register


@functools.cache
def borrowed() -> dict[OpOverload, Callable[..., Any]]:
    """torch's own decompositions, over tensors, of RMSNorm and of the operators that training adds."""
    packets = (
        *(aten.gelu_backward, aten.silu_backward, aten.sigmoid_backward, aten.tanh_backward, aten.threshold_backward),
        *(aten.leaky_relu_backward, aten.hardtanh_backward, aten.hardswish_backward, aten.elu_backward),
        *(aten.softplus_backward, aten._softmax_backward_data, aten._log_softmax_backward_data),
        *(aten.native_layer_norm_backward, aten.native_group_norm_backward, aten.native_batch_norm_backward),
        *(aten.native_dropout_backward, aten.mse_loss, aten.mse_loss_backward, aten.glu),
    )
    rms_norm = functools.partial(call_composite, aten.rms_norm.default)
    return {aten.rms_norm.default: rms_norm} | {op.default: decomposition_of(op.default) for op in packets}

"""One optimizer step on one parameter. Their numbers change with every step, so a plan would never be used twice."""

from __future__ import annotations

import torch
from torch import Tensor

from foothill.fused.checks import FLOATS, check_tensor, unbuilt
from foothill.fused.define import fused_op
from foothill.fused.schema import Written


def _moments(grad: Tensor, var: Tensor, m: Tensor, v: Tensor, beta1: float, beta2: float) -> tuple[Tensor, Tensor]:
    check_tensor("var", var, FLOATS)
    for name, tensor in (("grad", grad), ("m", m), ("v", v)):
        check_tensor(name, tensor, FLOATS, shape=var.shape)
    grad = grad.float()
    return m.float().lerp(grad, 1 - beta1), v.float().lerp(grad * grad, 1 - beta2)


def _correction(like: Tensor, power: float) -> Tensor:
    """A tensor, so that a power of 1 gives infinity, as on the card, and not Python's error."""
    return like.new_full((), 1 - power, dtype=torch.float32)


# The operators of one stream never overlap, so use_locking has nothing to do.
@fused_op("npu_apply_adam.out", depends="values")
def npu_apply_adam(
    beta1_power: float, beta2_power: float, lr: float, beta1: float, beta2: float, epsilon: float, grad: Tensor,
    use_locking: bool | None, use_nesterov: bool | None, *, var: Written, m: Written, v: Written,
) -> tuple[Written, Written, Written]:  # fmt: skip
    """Adam as TensorFlow has it, on `out=(var, m, v)`. The powers include this step."""
    mean, square = _moments(grad, var, m, v, beta1, beta2)
    direction = mean.lerp(grad.float(), 1 - beta1) if use_nesterov else mean
    rate = lr * _correction(var, beta2_power).sqrt() / _correction(var, beta1_power)
    return var.copy_(var - rate * direction / (square.sqrt() + epsilon)), m.copy_(mean), v.copy_(square)


@fused_op("npu_apply_adam_w.out", depends="values")
def npu_apply_adam_w(
    beta1_power: float, beta2_power: float, lr: float, weight_decay: float, beta1: float, beta2: float, epsilon: float,
    grad: Tensor, max_grad_norm: Tensor | None, amsgrad: bool | None, maximize: bool | None, *, var: Written,
    m: Written, v: Written,
) -> tuple[Written, Written, Written]:  # fmt: skip
    """AdamW, on `out=(var, m, v)`. The powers are those before this step. Only amsgrad reads `max_grad_norm`."""
    unbuilt(amsgrad=amsgrad)
    mean, square = _moments(-grad if maximize else grad, var, m, v, beta1, beta2)
    spread = (square / _correction(var, beta2_power * beta2)).sqrt() + epsilon
    step = lr / _correction(var, beta1_power * beta1) * mean / spread
    return var.copy_(var.float() * (1 - lr * weight_decay) - step), m.copy_(mean), v.copy_(square)

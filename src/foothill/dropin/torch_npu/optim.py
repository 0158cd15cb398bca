"""The card's fused optimizers. Where torch has the same rule, they are torch's, with its fused kernel if it has one."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

__all__ = [
    "NpuFusedAdadelta", "NpuFusedAdam", "NpuFusedAdamP", "NpuFusedAdamW", "NpuFusedBertAdam", "NpuFusedLamb",
    "NpuFusedOptimizerBase", "NpuFusedRMSprop", "NpuFusedRMSpropTF", "NpuFusedSGD",
]  # fmt: skip

Group = dict[str, Any]


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    """On the card the gradients are views of one buffer, so they can be zeroed but not dropped."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            raise ValueError("set_to_none is not supported in fused optimizers")
        super().zero_grad(set_to_none=False)

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)


class NpuFusedSGD(NpuFusedOptimizerBase, torch.optim.SGD):
    def __init__(
        self, params: ParamsT, lr: float, momentum: float = 0.0, dampening: float = 0.0, weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)


class NpuFusedAdam(NpuFusedOptimizerBase, torch.optim.Adam):
    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, amsgrad: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, fused=True)


class NpuFusedAdamW(NpuFusedOptimizerBase, torch.optim.AdamW):
    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 1e-2, amsgrad: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, fused=True)


class NpuFusedAdadelta(NpuFusedOptimizerBase, torch.optim.Adadelta):
    def __init__(
        self, params: ParamsT, lr: float = 1.0, rho: float = 0.9, eps: float = 1e-6, weight_decay: float = 0
    ) -> None:
        super().__init__(params, lr, rho, eps, weight_decay)


class NpuFusedRMSprop(NpuFusedOptimizerBase, torch.optim.RMSprop):
    def __init__(
        self, params: ParamsT, lr: float = 1e-2, alpha: float = 0.99, eps: float = 1e-8, weight_decay: float = 0,
        momentum: float = 0, centered: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, lr, alpha, eps, weight_decay, momentum, centered)


class _OwnRule(NpuFusedOptimizerBase):
    """An optimizer that torch lacks."""

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        for name in ("lr", "eps", "e", "weight_decay", "momentum", "alpha"):
            if defaults.get(name, 0) < 0:
                raise ValueError(f"Invalid {name}: {defaults[name]}")
        for beta in (*defaults.get("betas", ()), defaults.get("b1", 0), defaults.get("b2", 0)):
            if not 0 <= beta < 1:
                raise ValueError(f"Invalid beta: {beta}")
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter, grad in self._gradients(group):
                    state = self.state[parameter]
                    state["step"] = state.get("step", 0) + 1
                    self._update(group, parameter, grad, state)
        return loss

    def _gradients(self, group: Group) -> Iterator[tuple[Tensor, Tensor]]:
        return ((parameter, parameter.grad) for parameter in group["params"] if parameter.grad is not None)

    def _update(self, group: Group, parameter: Tensor, grad: Tensor, state: dict[str, Any]) -> None:
        raise NotImplementedError


def _buffer(state: dict[str, Any], name: str, like: Tensor, start: float = 0.0) -> Tensor:
    if name not in state:
        state[name] = torch.full_like(like, start)
    return state[name]


def _moments(state: dict[str, Any], grad: Tensor, beta1: float, beta2: float) -> tuple[Tensor, Tensor]:
    mean = _buffer(state, "exp_avg", grad).lerp_(grad, 1 - beta1)
    return mean, _buffer(state, "exp_avg_sq", grad).lerp_(grad * grad, 1 - beta2)


class NpuFusedLamb(_OwnRule):
    """LAMB, without bias correction."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-6,
        weight_decay: float = 0, adam: bool = False, use_global_grad_norm: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        self.adam = adam
        self.use_global_grad_norm = use_global_grad_norm

    def __getstate__(self) -> dict[str, Any]:
        """torch copies and pickles only the defaults, the state and the groups."""
        return super().__getstate__() | {"adam": self.adam, "use_global_grad_norm": self.use_global_grad_norm}

    def _gradients(self, group: Group) -> Iterator[tuple[Tensor, Tensor]]:
        if not self.use_global_grad_norm:
            return super()._gradients(group)
        grads = [grad for each in self.param_groups for _, grad in _OwnRule._gradients(self, each)]
        norm = torch.nn.utils.get_total_norm(grads).clamp(min=1)
        return ((parameter, grad / norm) for parameter, grad in super()._gradients(group))

    def _update(self, group: Group, parameter: Tensor, grad: Tensor, state: dict[str, Any]) -> None:
        mean, square = _moments(state, grad, *group["betas"])
        update = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * parameter
        if not self.adam:
            weight_norm, update_norm = parameter.norm().clamp(max=10), update.norm()
            update *= torch.where((weight_norm == 0) | (update_norm == 0), 1.0, weight_norm / update_norm)
        parameter.sub_(update, alpha=group["lr"])


_AFTER_WARMUP: dict[str, Callable[[float, float], float]] = {
    "warmup_cosine": lambda done, warmup: (1 + math.cos(math.pi * done)) / 2,
    "warmup_constant": lambda done, warmup: 1.0,
    "warmup_linear": lambda done, warmup: max((done - 1) / (warmup - 1), 0.0),
    "warmup_poly": lambda done, warmup: math.sqrt(max(1 - done, 0.0)),
}


class NpuFusedBertAdam(_OwnRule):
    """Adam without bias correction, with its own schedule and clipping of each group's gradients."""

    def __init__(
        self, params: ParamsT, lr: float, warmup: float = -1, t_total: int = -1, schedule: str = "warmup_linear",
        b1: float = 0.9, b2: float = 0.999, e: float = 1e-6, weight_decay: float = 0.01, max_grad_norm: float = 1.0,
    ) -> None:  # fmt: skip
        if schedule not in _AFTER_WARMUP:
            raise ValueError(f"Invalid schedule: {schedule}")
        if not 0 <= warmup < 1 and warmup != -1:
            raise ValueError(f"Invalid warmup: {warmup}")
        super().__init__(
            params, lr=lr, schedule=schedule, warmup=warmup, t_total=t_total, b1=b1, b2=b2, e=e,
            weight_decay=weight_decay, max_grad_norm=max_grad_norm,
        )  # fmt: skip

    def _gradients(self, group: Group) -> Iterator[tuple[Tensor, Tensor]]:
        if group["max_grad_norm"] > 0:
            torch.nn.utils.clip_grad_norm_(group["params"], group["max_grad_norm"])
        return super()._gradients(group)

    def _update(self, group: Group, parameter: Tensor, grad: Tensor, state: dict[str, Any]) -> None:
        mean, square = _moments(state, grad, group["b1"], group["b2"])
        rate = group["lr"]
        if group["t_total"] != -1:
            done, warmup = (state["step"] - 1) / group["t_total"], group["warmup"]
            rate *= done / warmup if done < warmup else _AFTER_WARMUP[group["schedule"]](done, warmup)
        parameter.sub_(mean / (square.sqrt() + group["e"]) + group["weight_decay"] * parameter, alpha=rate)


class NpuFusedAdamP(_OwnRule):
    """Adam that takes out of each step what would only grow a scale-invariant weight."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, delta: float = 0.1, wd_ratio: float = 0.1, nesterov: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, delta=delta, wd_ratio=wd_ratio,
            nesterov=nesterov,
        )  # fmt: skip

    def _update(self, group: Group, parameter: Tensor, grad: Tensor, state: dict[str, Any]) -> None:
        (beta1, beta2), eps, decay = group["betas"], group["eps"], group["weight_decay"]
        mean, square = _moments(state, grad, beta1, beta2)
        direction = mean.lerp(grad, 1 - beta1) if group["nesterov"] else mean
        update = direction / ((square / (1 - beta2 ** state["step"])).sqrt() + eps)
        for rows in (len(parameter), 1) if parameter.ndim > 1 else ():  # by channel, then as a whole
            unit, slope = (x.reshape(rows, -1) for x in (parameter, grad))
            unit, slope = (x / (x.norm(dim=1, keepdim=True) + eps) for x in (unit, slope))
            if (unit * slope).sum(1).abs().max() < group["delta"] / math.sqrt(unit.shape[1]):
                update -= (unit * (unit * update.reshape(rows, -1)).sum(1, keepdim=True)).view(update.shape)
                decay *= group["wd_ratio"]
                break
        parameter.mul_(1 - group["lr"] * decay).sub_(update, alpha=group["lr"] / (1 - beta1 ** state["step"]))


class NpuFusedRMSpropTF(_OwnRule):
    """RMSprop as TensorFlow has it: the mean square starts at 1, and eps is under the root."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-2, alpha: float = 0.9, eps: float = 1e-10, weight_decay: float = 0,
        momentum: float = 0.0, centered: bool = False, decoupled_decay: bool = False, lr_in_momentum: bool = True,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, centered=centered,
            decoupled_decay=decoupled_decay, lr_in_momentum=lr_in_momentum,
        )  # fmt: skip

    def _update(self, group: Group, parameter: Tensor, grad: Tensor, state: dict[str, Any]) -> None:
        if group["decoupled_decay"]:
            parameter.mul_(1 - group["weight_decay"])
        else:
            grad = grad + group["weight_decay"] * parameter
        variance = _buffer(state, "square_avg", grad, 1.0).lerp_(grad * grad, 1 - group["alpha"])
        if group["centered"]:
            variance = variance - _buffer(state, "grad_avg", grad).lerp_(grad, 1 - group["alpha"]).square()
        update, rate = grad / (variance + group["eps"]).sqrt(), group["lr"]
        if group["momentum"] > 0:
            inside, rate = (rate, 1.0) if group["lr_in_momentum"] else (1.0, rate)
            update = _buffer(state, "momentum_buffer", grad).mul_(group["momentum"]).add_(update, alpha=inside)
        parameter.sub_(update, alpha=rate)

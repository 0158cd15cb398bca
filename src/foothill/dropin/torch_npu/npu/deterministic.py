"""torch's deterministic algorithms, for a stretch of a model in both its passes."""

from typing import Any

import torch


class _Switch(torch.autograd.Function):
    """The backward pass crosses the same point from the other side."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, on: bool) -> torch.Tensor:
        ctx.on = on
        torch.use_deterministic_algorithms(on)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        torch.use_deterministic_algorithms(not ctx.on)
        return gradients[0], None


def enable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    return _Switch.apply(tensor, True)


def disable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    return _Switch.apply(tensor, False)


def set_deterministic_level(level: int) -> None:
    if level not in (0, 1, 2):
        raise ValueError(f"the deterministic level must be 0, 1 or 2, not {level!r}")
    torch.use_deterministic_algorithms(level > 0)

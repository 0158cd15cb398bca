"""Activation layers by name."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from mindiesd._checks import check_choice, check_type
from torch import Tensor, nn


class GELU(nn.Module):
    """GELU, exact ("none"), by "tanh", or "fast", which is x·sigmoid(1.702x)."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, hidden_states: Tensor) -> Tensor:
        check_choice("approximate", self.approximate, ("none", "tanh", "fast"))
        if self.approximate == "fast":
            return torch.ops.npu.npu_fast_gelu.default(hidden_states)
        return F.gelu(hidden_states, approximate=self.approximate)


_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "swish": nn.SiLU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "relu": nn.ReLU,
    "gelu": GELU,
    "gelu-tanh": functools.partial(GELU, "tanh"),
    "gelu-fast": functools.partial(GELU, "fast"),
}


def get_activation_layer(act_type: str) -> nn.Module:
    """A new layer for a name in any case."""
    check_type("act_type", act_type, str)
    check_choice("act_type", act_type.lower(), _LAYERS)
    return _LAYERS[act_type.lower()]()

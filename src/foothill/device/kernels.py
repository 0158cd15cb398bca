"""The few operators that torch expects of an accelerator, and whose CPU kernel is missing or will not do."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from foothill.device import races, streams
from foothill.runtime.internals import DispatchKey, dispatch_keys, never_compiled

_Function = TypeVar("_Function", bound=Callable[..., Any])
# By operator name. Kernels that are built from differentiable operators also stand in for the gradient formula.
KERNELS: dict[str, tuple[Callable[..., Any], bool]] = {}


def install(library: torch.library.Library) -> None:
    for name, (kernel, differentiable) in KERNELS.items():
        library.impl(name, kernel, "PrivateUse1")
        if differentiable:
            library.impl(name, kernel, "AutogradPrivateUse1")


def serves(name: str, differentiable: bool = False) -> Callable[[_Function], _Function]:
    def register(kernel: _Function) -> _Function:
        KERNELS[f"aten::{name}"] = never_compiled(kernel), differentiable
        return kernel

    return register


@serves("set_")
def _set_empty(tensor: Tensor) -> Tensor:
    """The CPU's kernel would give it a CPU storage."""
    return tensor.set_(torch.UntypedStorage(device=tensor.device), 0, (0,), (1,))


@serves("record_stream")
def _record_stream(tensor: Tensor, stream: torch.Stream) -> None:
    """A stream's work is over before a tensor can be freed, so its memory needs no holding back."""
    races.record_stream(tensor, streams.state(stream.device_index, stream.stream_id))


@serves("_lazy_clone")
def _lazy_clone(tensor: Tensor) -> Tensor:
    """Copy-on-write would hide the storage's format and its count of writes."""
    return tensor.clone()


@serves("_has_compatible_shallow_copy_type", differentiable=True)
def _takes_data_of(tensor: Tensor, source: Tensor) -> bool:
    """Lets `Module.to` move a parameter in place, so that tied weights and optimizers keep it."""
    dense = DispatchKey.Dense
    keys, source_keys = dispatch_keys(tensor), dispatch_keys(source)
    if keys == source_keys:
        return True
    return keys.has(dense) and source_keys.has(dense) and {tensor.device.type, source.device.type} <= {"cpu", "npu"}


@serves("_nested_tensor_from_mask_left_aligned")
def _can_nest(tensor: Tensor, mask: Tensor) -> bool:
    """`nn.TransformerEncoder` asks this before it packs a padded batch into a nested tensor, which npu lacks."""
    return False


@serves("one_hot", differentiable=True)
def _one_hot(classes: Tensor, num_classes: int = -1) -> Tensor:
    """The card also takes int32, and answers in it."""
    wide = classes.long() if classes.dtype == torch.int32 else classes
    return torch.ops.aten.one_hot.default.decompose(wide, num_classes).to(classes.dtype)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@serves("_thnn_fused_lstm_cell", differentiable=True)
def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(hidden_gates, hidden_bias) + _biased(input_gates, input_bias)
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    admit, forget, candidate, emit = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    cell = forget * cell + admit * candidate
    return emit * cell.tanh(), cell, torch.cat([admit, forget, candidate, emit], dim=1)


@serves("_thnn_fused_gru_cell", differentiable=True)
def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, dim=1)
    reset, update = (input_reset + hidden_reset).sigmoid(), (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + update * (hidden - new), torch.cat([reset, update, new, hidden, hidden_new], dim=1)

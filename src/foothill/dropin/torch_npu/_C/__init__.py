"""The few private names that programs take from the native module."""

import importlib
from typing import Any

import torch

from foothill.device import options
from foothill.device.graphs import TaskGroup

_NPUTaskGroupHandle = TaskGroup


def _weak_ref_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """On the card this alias relies on a graph's pool to keep the memory. Here it keeps the memory itself."""
    return tensor.detach()


def _npu_getOption(name: str) -> bytes | None:
    """The only way to read a switch such as ALLOW_INTERNAL_FORMAT, in order to put it back later."""
    value = options.get(name)
    return None if value is None else value.encode()


def __getattr__(name: str) -> Any:
    if name == "_distributed_c10d":
        return importlib.import_module("torch_npu._C._distributed_c10d")
    raise AttributeError(f"foothill does not implement torch_npu._C.{name}")

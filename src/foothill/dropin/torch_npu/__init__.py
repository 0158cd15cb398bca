"""Ascend's extension of PyTorch, served by foothill. Importing it turns the npu device on."""

import importlib
from typing import Any

import torch
from torch_npu import _operators, distributed, npu
from torch_npu._formats import *  # noqa: F403
from torch_npu.npu.memory import empty_with_swapped_memory  # noqa: F401

from foothill.activation import torch_npu_version
from foothill.device.core import activate

__version__ = torch_npu_version(torch.__version__)

activate(npu)
_operators.define_on_demand()
torch.distributed.is_hccl_available = distributed.is_hccl_available  # type: ignore[attr-defined]

_SUBMODULES = ("_C", "contrib", "optim", "profiler", "testing", "utils")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"torch_npu.{name}")
    value = globals()[name] = _operators.lookup(name)
    return value

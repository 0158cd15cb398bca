"""Ascend's extension of PyTorch, served by foothill. Importing it turns the npu device on."""

import importlib
from typing import Any

import torch
from torch_npu import npu
from torch_npu._operators import *  # noqa: F403

from foothill.activation import torch_npu_version
from foothill.device.core import activate

__version__ = torch_npu_version(torch.__version__)

activate(npu)

_SUBMODULES = ("_C", "contrib", "optim", "profiler", "testing", "utils")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"torch_npu.{name}")
    raise AttributeError(f"foothill does not implement torch_npu.{name}")

"""Ascend's extension of PyTorch, served by foothill. Importing it turns the npu device on."""

import torch
from torch_npu import npu
from torch_npu._operators import *  # noqa: F403

from foothill.activation import torch_npu_version
from foothill.device.core import activate

__version__ = torch_npu_version(torch.__version__)

activate(npu)

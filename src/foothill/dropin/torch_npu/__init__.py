"""Ascend's extension of PyTorch, served by foothill. Importing it turns the npu device on."""

import torch

from foothill.activation import torch_npu_version

__version__ = torch_npu_version(torch.__version__)

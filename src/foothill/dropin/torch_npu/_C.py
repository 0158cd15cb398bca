"""The few private names that vllm-ascend takes from the native module."""

import torch

from foothill.device.graphs import TaskGroup

_NPUTaskGroupHandle = TaskGroup


def _weak_ref_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """On the card this alias relies on a graph's pool to keep the memory. Here it keeps the memory itself."""
    return tensor.detach()

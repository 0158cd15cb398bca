"""Runs the operators that only the CPU has, while the backing is a GPU, on copies in the host's memory."""

from collections.abc import Sequence
from typing import Any

import torch

from foothill.runtime.internals import OpOverload, tree_map_only
from foothill.runtime.schemas import in_order, tensors_in, written_arguments


def run_on_host(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = {id(item): item for item in tensors_in(args, kwargs)}
    devices = {tensor.device for tensor in tensors.values() if tensor.ndim or not tensor.is_cpu}
    if len(devices) != 1:
        listed = " and ".join(sorted(map(str, devices))) or "none"
        raise RuntimeError(f"Expected all tensors of {op.name()} to be on one npu, but found {listed}")
    (device,) = devices
    copies = {key: tensor.detach().cpu() for key, tensor in tensors.items()}
    host_args, host_kwargs = tree_map_only(torch.Tensor, lambda tensor: copies[id(tensor)], (args, kwargs))
    result = op(*host_args, **host_kwargs)
    written = {id(copies[id(tensor)]): tensor for tensor in written_arguments(op, in_order(op, args, kwargs))}
    for tensor in written.values():
        copy = copies[id(tensor)]
        (tensor if tensor.shape == copy.shape else tensor.resize_(copy.shape)).copy_(copy)
    return tree_map_only(
        torch.Tensor, lambda made: written[id(made)] if id(made) in written else made.to(device), result
    )

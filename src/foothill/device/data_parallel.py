"""The copies between devices that `nn.DataParallel` makes. torch has them only for CUDA, as functions of `torch._C`."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from foothill.runtime.internals import available_device_type


def _device(index: int | None) -> torch.device:
    """-1 is the host, and None the current device."""
    if index == -1:
        return torch.device("cpu")
    kind = available_device_type()
    return torch.device(kind) if index is None else torch.device(kind, index)


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(_device(index)) for index in devices]


def _broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    """`buffer_size` only batches transfers, and here they have no latency to save."""
    return [[tensor.to(_device(index)) for tensor in tensors] for index in devices]


def _scatter(
    tensor: Tensor,
    devices: Sequence[int],
    chunk_sizes: Sequence[int] | None,
    dim: int,
    streams: Sequence[torch.Stream | None] | None,
) -> list[Tensor]:
    if chunk_sizes is not None and len(chunk_sizes) != len(devices):
        raise RuntimeError(f"expected a chunk size for each of {len(devices)} devices, but got {len(chunk_sizes)}")
    chunks = tensor.chunk(len(devices), dim) if chunk_sizes is None else tensor.split(list(chunk_sizes), dim)
    moved = []
    for place, chunk in enumerate(chunks):
        stream = streams[place] if streams else None
        with contextlib.nullcontext() if stream is None else stream:
            moved.append(chunk.to(_device(devices[place])))
    return moved


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    return torch.cat([tensor.to(_device(destination)) for tensor in tensors], dim)


FUNCTIONS = (_broadcast, _broadcast_coalesced, _scatter, _gather)

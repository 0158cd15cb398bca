"""Moves tensors into one flat buffer, so that one call can update them all."""

import itertools
from collections.abc import Sequence

import torch

from foothill.runtime.storage import is_tiled


def npu_combine_tensors(list_of_tensor: Sequence[torch.Tensor], require_copy_value: bool = True) -> torch.Tensor | None:
    """Each tensor then refers to its part of the result. Without `require_copy_value`, all of them become zeros."""
    for tensor in list_of_tensor:
        if tensor is None or tensor.device.type != "npu" or not tensor.is_contiguous():
            raise RuntimeError("the tensors to combine must all be contiguous npu tensors")
        if (tensor.dtype, tensor.device) != (list_of_tensor[0].dtype, list_of_tensor[0].device):
            raise RuntimeError("the tensors to combine must have the same dtype and device")
        if is_tiled(tensor):
            raise NotImplementedError("foothill cannot combine tensors in a private format: cast them to a base format")
    starts = [0, *itertools.accumulate(tensor.numel() for tensor in list_of_tensor)]
    if starts[-1] == 0:
        return None
    combined = _part(list_of_tensor[0].new_zeros(starts[-1]), 0, starts[-1])
    for tensor, start in zip(list_of_tensor, starts, strict=False):
        part = _part(combined, start, tensor.numel()).view(tensor.shape)
        tensor.data = part.copy_(tensor.detach()) if require_copy_value else part
    return combined


def get_part_combined_tensor(combined_tensor: torch.Tensor | None, index: int, size: int) -> torch.Tensor | None:
    if combined_tensor is None or size == 0:
        return None
    if not 0 <= index < index + size <= combined_tensor.numel():
        raise RuntimeError(f"elements {index} to {index + size} are not all in a tensor of {combined_tensor.numel()}")
    return _part(combined_tensor, index, size)


def is_combined_tensor_valid(
    combined_tensor: torch.Tensor | None, list_of_tensor: Sequence[torch.Tensor | None]
) -> bool:
    """Whether each tensor still refers to a part of the buffer."""
    first, nbytes = (0, 0) if combined_tensor is None else (combined_tensor.data_ptr(), combined_tensor.nbytes)
    return all(
        tensor is not None and tensor.is_contiguous() and first <= tensor.data_ptr() < first + nbytes
        for tensor in list_of_tensor
    )


def _part(whole: torch.Tensor, start: int, length: int) -> torch.Tensor:
    """It has a storage of its own, as on the card. The device derives nothing from such borrowed memory."""
    first = (int(whole.storage_offset()) + start) * whole.itemsize
    return whole.new_empty(0).set_(whole.untyped_storage()[first : first + length * whole.itemsize])

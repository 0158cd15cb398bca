"""What the glue knows about the memory behind an npu tensor."""

import torch

from foothill.runtime.backing import backing_of
from foothill.runtime.glue import native


def backing_alias(tensor: torch.Tensor) -> torch.Tensor:
    """The backing's tensor over the same bytes, which keeps them alive. After writing to it, call `mark_written`."""
    return native().alias(tensor, backing_of(tensor.device))


def is_tiled(tensor: torch.Tensor) -> bool:
    """Whether the storage is in a private format, so that sizes and strides do not say where the bytes are."""
    found = native().record(tensor)
    return found is not None and found[1]


def write_count(tensor: torch.Tensor) -> int | None:
    """A number that grows with each write to the tensor's storage. None where the device does not own the memory."""
    return native().writes(tensor)


def mark_written(tensor: torch.Tensor) -> None:
    """Counts a write that the device did not see, so that whatever was derived from the storage is dropped."""
    native().mark_written(tensor)

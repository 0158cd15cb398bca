"""The bytes of a storage that a tensor covers."""

from typing import NamedTuple

import numpy
import torch

_EFFORT = 10_000  # for numpy's exact test, which some strides make very slow


class Region(NamedTuple):
    """Everything counts bytes. The last dimension is the bytes of one element."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> "Region":
        size = tensor.itemsize
        start = int(tensor.storage_offset()) * size
        if tensor.is_contiguous():
            return Region.run(start, tensor.nbytes)
        return Region(start, (*tensor.shape, size), (*(stride * size for stride in tensor.stride()), 1))

    @staticmethod
    def run(start: int, nbytes: int) -> "Region":
        return Region(start, (nbytes,), (1,))

    @property
    def end(self) -> int:
        if self.strides == (1,):
            return self.start + self.shape[0]
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.start + reach + 1 if all(self.shape) else self.start

    def covers(self, other: "Region") -> bool:
        return self == other or (len(self.shape) == 1 and self.start <= other.start and other.end <= self.end)

    def overlaps(self, other: "Region") -> bool:
        """Whether they are sure to share a byte."""
        if max(self.start, other.start) >= min(self.end, other.end):
            return False
        if self.covers(other) or other.covers(self):
            return True
        origin = numpy.zeros(1, numpy.uint8)
        arrays = self._addresses(origin), other._addresses(origin)
        try:
            return bool(numpy.shares_memory(*arrays, _EFFORT))  # type: ignore[arg-type]
        except numpy.exceptions.TooHardError:
            return False

    def _addresses(self, origin: numpy.ndarray) -> numpy.ndarray:
        """An array that is laid out like the region. Its memory does not exist, and is never touched."""
        return numpy.lib.stride_tricks.as_strided(origin, (2, *self.shape), (self.start, *self.strides))[1]

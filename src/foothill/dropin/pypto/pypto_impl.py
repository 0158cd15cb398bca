"""Verification data as raw addresses."""

import ctypes
import math
import operator
import tempfile
from collections.abc import Sequence

import torch
from pypto.dtypes import DType, data_type
from pypto.errors import DTypeError, PyptoError, ShapeError
from pypto.verification.settings import Golden, check_alike, check_count, settings


class DeviceTensorData:
    """A contiguous tensor at an address. Nothing is read until `SetVerifyData` has checked it."""

    def __init__(self, dtype: DType, data_ptr: int, shape: Sequence[int]) -> None:
        self.dtype: torch.dtype = data_type(dtype).value
        self.data_ptr, self.shape = operator.index(data_ptr), tuple(map(operator.index, shape))
        if any(size < 0 for size in self.shape):
            raise ShapeError(f"a size cannot be negative, but the shape is {list(self.shape)}")

    def _copy(self, name: str) -> torch.Tensor:
        """The system reads the memory, so that a bad address is an error and not a crash."""
        size = math.prod(self.shape) * self.dtype.itemsize
        unreadable = PyptoError(f"the {size} bytes of {name}, at address {self.data_ptr:#x}, cannot be read")
        if size and not 0 < self.data_ptr < self.data_ptr + size < 2**63:
            raise unreadable
        with tempfile.TemporaryFile(buffering=0) as file:
            remaining = memoryview((ctypes.c_char * size).from_address(self.data_ptr)) if size else memoryview(b"")
            try:
                while remaining:
                    remaining = remaining[file.write(remaining) :]
            except OSError as error:
                raise unreadable from error
            file.seek(0)
            content = bytearray(file.readall())
        return (torch.frombuffer(content, dtype=self.dtype) if size else torch.empty(0, dtype=self.dtype)).view(
            self.shape
        )


def SetVerifyData(
    inputs: Sequence[DeviceTensorData], outputs: Sequence[DeviceTensorData], goldens: Sequence[DeviceTensorData | None]
) -> None:
    """Like `set_verify_golden_data`, with one golden for each input and then each output. It copies the memory now."""
    data = [*inputs, *outputs]
    names = [*(f"input {i}" for i in range(len(inputs))), *(f"output {i}" for i in range(len(outputs)))]
    if not all(isinstance(item, DeviceTensorData) for item in (*data, *filter(None, goldens))):
        raise DTypeError("SetVerifyData takes three lists of DeviceTensorData")
    check_count(len(data), len(goldens))
    for name, item, golden in zip(names, data, goldens, strict=True):
        if golden is not None:
            check_alike(name, item, "its golden", golden)
    copies = [item._copy(name) for name, item in zip(names, data, strict=True)]
    pairs = zip(names, goldens, strict=True)
    expected = [None if golden is None else golden._copy(f"the golden of {name}") for name, golden in pairs]
    settings.set_golden(Golden(copies, expected))

"""The card's counterpart of `torch.backends.cudnn`."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType

from torch_npu.npu.npu_config import _Conv, conv


def version() -> None:
    """The card reports none either."""


@contextlib.contextmanager
def flags(allow_hf32: bool = True) -> Iterator[None]:
    previous, conv.allow_hf32 = conv.allow_hf32, allow_hf32
    try:
        yield
    finally:
        conv.allow_hf32 = previous


class _Module(ModuleType):
    allow_hf32 = _Conv.allow_hf32


sys.modules[__name__].__class__ = _Module

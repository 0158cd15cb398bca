"""Test inputs, profiler checks and conditions for skipping."""

import contextlib
import functools
import os
import unittest
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch_npu
from torch_npu.npu.utils import _is_gte_cann_version, get_cann_version

_Test = Callable[..., Any]
_Pair = tuple[torch.Tensor, torch.Tensor]
_FAMILIES = ("Ascend910B", "Ascend910_93", "Ascend310P", "Ascend950")


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', '0')}"


def set_npu_device() -> str:
    torch_npu.npu.set_device(get_npu_device())
    return get_npu_device()


def is_iterable(obj: Any) -> bool:
    try:
        iter(obj)
    except TypeError:
        return False
    return True


@contextlib.contextmanager
def freeze_rng_state() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        yield


def create_common_tensor(item: Sequence[Any], minValue: float, maxValue: float, device: str | None = None) -> _Pair:
    """Uniform values on the CPU and on the device. `item` is a NumPy type, a format (or -1) and a shape."""
    dtype, npu_format, shape = item[:3]
    return _pair(np.random.uniform(minValue, maxValue, shape).astype(dtype), npu_format, device)


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = -1,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: str | None = None,
) -> _Pair:
    """Random values on the CPU and on the device. As on the card, types but bool, half and float give int32."""
    floats = {torch.float16: np.float16, torch.float32: np.float32}
    values: np.ndarray
    if dtype in floats:
        values = np.random.uniform(min_value, max_value, shape).astype(floats[dtype])
    elif dtype == torch.bool:
        values = np.random.randint(2, size=shape, dtype=bool)
    else:
        values = np.random.randint(min_value, max_value + 1, size=shape, dtype=np.int32)
    if no_zero:
        values[values == 0] = 1
    return _pair(values, npu_format if dtype in floats else -1, device)


def test_2args_broadcast(fn: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> list[list[np.ndarray]]:
    """The CPU's and the device's results of a binary function, for two ways of broadcasting."""
    results = []
    for shape in ((1, 1, 1), (4, 5)):
        left, right = (create_common_tensor([np.float32, -1, size], 0, 1) for size in ((2, 3, 4, 5), shape))
        results.append([fn(x, y).cpu().numpy() for x, y in zip(left, right, strict=True)])
    return results


test_2args_broadcast.__test__ = False  # type: ignore[attr-defined]  # else pytest collects it where it is imported


def check_operators_in_prof(
    expected_operators: Iterable[str], prof: Any, unexpected_operators: Iterable[str] | None = None
) -> bool | None:
    """Whether the profile has every expected event and no unexpected one, or None if it is empty."""
    names = {event.key.replace("cached_", "") for event in prof.key_averages()}
    if not names:
        return None
    return names.issuperset(expected_operators) and names.isdisjoint(unexpected_operators or ())


class SupportedDevices:
    """Skips a test unless the chip's family is listed."""

    def __init__(self, supported_devices: Sequence[str]) -> None:
        self.supported_devices = supported_devices

    def __call__(self, test: _Test) -> _Test:
        return _skip_when_run(test, self._objection)

    def _objection(self) -> str | None:
        family = next(family for family in _FAMILIES if torch_npu.npu.get_device_name(0).startswith(family))
        return None if family in self.supported_devices else f"needs {self.supported_devices}, not {family}"


class SkipIfNotGteCANNVersion:
    def __init__(self, base_version: str, module: str = "CANN") -> None:
        self.base_version = base_version
        self.module = module

    def __call__(self, test: _Test) -> _Test:
        return _skip_when_run(test, self._objection)

    def _objection(self) -> str | None:
        if _is_gte_cann_version(self.base_version, self.module):
            return None
        return f"needs {self.module} {self.base_version}, not {get_cann_version(self.module)}"


def _skip_when_run(test: _Test, objection: Callable[[], str | None]) -> _Test:
    """Decide as the test starts, since the chip can change after the test is defined."""

    @functools.wraps(test)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if reason := objection():
            raise unittest.SkipTest(reason)
        return test(*args, **kwargs)

    return checked


def _pair(values: np.ndarray, npu_format: int, device: str | None) -> _Pair:
    host = torch.from_numpy(values)
    moved = host.to(device or get_npu_device())
    return host, moved if npu_format == -1 else torch_npu.npu_format_cast(moved, npu_format)

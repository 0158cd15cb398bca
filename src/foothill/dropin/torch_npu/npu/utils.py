"""Devices: which there are, which is current, and what they report about themselves."""

import os
import re
import uuid
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from foothill.card import chips
from foothill.device import core
from foothill.runtime.glue import native
from foothill.runtime.internals import constant_when_compiled

Device = torch.device | str | int | None

# The release whose behaviour foothill copies.
_CANN_VERSION = "9.0.0"
_CANN_MODULES = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL")
_DEVICE_TYPES = {"npu"}  # transfer_to_npu adds "cuda"


@constant_when_compiled
def device_count() -> int:
    return core.device_count()


@constant_when_compiled
def is_available() -> bool:
    return device_count() > 0


@constant_when_compiled
def is_initialized() -> bool:
    return core.is_initialized()


@constant_when_compiled
def current_device() -> int:
    core.require()
    return native().current_device()


def set_device(device: Device) -> None:
    index = _get_device_index(device, optional=True)
    if index >= 0:
        core.require()
        native().set_device(torch.device("npu", index))


def _get_device_index(device: Any, optional: bool = False, allow_cpu: bool = False) -> int:
    if isinstance(device, int):
        return device
    if isinstance(device, _DeviceContext):
        return device.idx
    place = None if device is None else torch.device(device)
    if place is not None and place.type not in _DEVICE_TYPES:
        if allow_cpu and place.type == "cpu":
            return -1
        raise ValueError(f"Expected a npu device, but got: {place}")
    if place is not None and place.index is not None:
        return place.index
    if not optional:
        raise ValueError(f"Expected a device with an index, or an integer, but got: {device}")
    return current_device()


def _existing_index(device: Device, role: str = "device") -> int:
    index = _get_device_index(device, optional=True)
    if not 0 <= index < core.device_count():
        raise AssertionError(f"Invalid {role} id {index}: there are {core.device_count()} npu devices")
    return index


class _DeviceContext:
    """Makes a device the current one inside a block. A negative index changes nothing."""

    def __init__(self, device: Device) -> None:
        self.idx = _get_device_index(device, optional=True)
        self.prev_idx = -1

    def __enter__(self) -> None:
        if self.idx >= 0:
            self.prev_idx = current_device()
            set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        set_device(self.prev_idx)


device = _DeviceContext


class device_of(_DeviceContext):
    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device.index if obj.device.type == "npu" else -1)


def synchronize(device: Device = None) -> None:
    torch.accelerator.synchronize(_get_device_index(device, optional=True))


def can_device_access_peer(device_id: Device, peer_device_id: Device) -> bool:
    return _existing_index(device_id) != _existing_index(peer_device_id, "peer device")


@dataclass(frozen=True)
class _NPUDeviceProperties:
    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    multi_processor_count: int
    uuid: uuid.UUID
    # CUDA's properties, for which the card also gives None.
    major = minor = warp_size = is_integrated = is_multi_gpu_board = gcnArchName = None
    max_threads_per_multi_processor = regs_per_multiprocessor = None


def get_device_properties(device_name: Device = None) -> _NPUDeviceProperties:
    identity = uuid.uuid5(uuid.NAMESPACE_OID, f"foothill npu {core.physical_id(_existing_index(device_name))}")
    chip = chips.current()
    return _NPUDeviceProperties(chip.name, chip.memory, chip.cube_cores, chip.vector_cores, chip.vector_cores, identity)


def get_device_name(device_name: Device = None) -> str:
    return get_device_properties(device_name).name


def get_device_capability(device: Device = None) -> tuple[int, int] | None:
    """The card has none. It reports what TORCH_NPU_DEVICE_CAPABILITY says, for any device, to suit code for CUDA."""
    setting = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "")
    if match := re.fullmatch(r"(\d+)\.(\d+)", setting):
        return int(match[1]), int(match[2])
    if setting:
        warnings.warn(f"TORCH_NPU_DEVICE_CAPABILITY must look like 8.0, not {setting!r}", stacklevel=2)
    return None


def get_soc_version() -> int:
    return chips.current().soc_version


def get_device_limit(device: int) -> dict[str, int]:
    if type(device) is not int:
        raise TypeError(f"device must be an int, but got {type(device).__name__}")
    properties = get_device_properties(device)
    return {"cube_core_num": properties.cube_core_num, "vector_core_num": properties.vector_core_num}


def is_support_inf_nan() -> bool:
    return chips.current().inf_nan


def npu_check_overflow(grad: float | torch.Tensor) -> bool:
    return not torch.as_tensor(grad).float().sum().isfinite().item()


def get_cann_version(module: str = "CANN") -> str:
    return _CANN_VERSION if module in _CANN_MODULES else ""


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    match = re.match(r"(\d+)\.(\d+)\.(?:(\d+)|RC|T)", version)
    if match is None:
        raise RuntimeError(f"{version!r} is not a CANN version such as 8.5.0 or 8.3.RC1")
    wanted = [int(number or -1) for number in match.groups()]  # a candidate comes before its release
    return module in _CANN_MODULES and [int(number) for number in _CANN_VERSION.split(".")] >= wanted

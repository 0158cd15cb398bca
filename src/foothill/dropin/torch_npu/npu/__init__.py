"""`torch.npu`."""

import torch

from foothill.device import core
from foothill.runtime.glue import native

_initialized = True  # torch.utils.checkpoint keeps the device's random state only if this is set
_lazy_init = core.require
is_initialized = core.is_active
device_count = core.device_count


def _index(device: torch.device | str | int | None) -> int:
    index = device if isinstance(device, int) or device is None else torch.device(device).index
    return current_device() if index is None else index


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    return native().current_device()


def set_device(device: torch.device | str | int) -> None:
    native().set_device(torch.device("npu", _index(device)))


def device(device: torch.device | str | int | None) -> torch.accelerator.device_index:
    return torch.accelerator.device_index(_index(device))


def synchronize(device: torch.device | str | int | None = None) -> None:
    torch.accelerator.synchronize(_index(device))


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def _is_in_bad_fork() -> bool:
    return False


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        native().default_generator(index).manual_seed(seed)


def get_rng_state(device: torch.device | str | int | None = None) -> torch.Tensor:
    return native().default_generator(_index(device)).get_state()


def set_rng_state(state: torch.Tensor, device: torch.device | str | int | None = None) -> None:
    native().default_generator(_index(device)).set_state(state)

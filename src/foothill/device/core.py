"""Turns the npu device on, and holds the state that `torch.npu` presents."""

import contextlib
import os
import re
import types
import warnings

import torch

from foothill.card import chips
from foothill.device import (
    autocast,
    batch_norm,  # noqa: F401 (it adds kernels)
    dispatch,
    enforcement,
    hccl,
    kernels,
    patches,
)
from foothill.runtime import backing
from foothill.runtime.build import BuildError
from foothill.runtime.glue import native
from foothill.runtime.internals import outside_device_name, register_device_module
from foothill.runtime.registration import lasting_library

MAX_DEVICES = 16

_library = lasting_library("aten", "IMPL")
_failure: str | None = "the npu device is not active: import torch_npu"
_activated = False
_fractions = [1.0] * MAX_DEVICES  # of each device's memory that the process may use
_ids: list[int] | None = None  # of the visible devices, once the first use has fixed them


def activate(module: types.ModuleType) -> None:
    """Makes npu torch's accelerator, with `module` as `torch.npu`. If it cannot, it warns, and `require` raises."""
    global _activated, _failure
    if _activated:
        return
    # These come first, so that an import that meets a bad setting, or Ctrl-C in the build, can be tried again.
    ids = _visible_ids()
    if backing.is_gpu():
        _prepare_gpu()
    with contextlib.suppress(BuildError):
        native()
    _activated = True
    try:
        _register(module, ids)
        _failure = None
    except BuildError as error:
        _failure = str(error)
        warnings.warn(f"the npu device is not available. {error}", RuntimeWarning, stacklevel=2)


def _register(module: types.ModuleType, ids: list[int]) -> None:
    other = outside_device_name()
    if other != "privateuseone":
        torch.npu = module  # type: ignore[attr-defined]
        raise BuildError(f"torch has one slot for an outside device, and {other!r} has taken it. Do not load both.")
    # Autograd starts threads for the devices that it finds at its first run, and ours must have none.
    with torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), device="cpu", requires_grad=True).backward()
    torch.utils.rename_privateuse1_backend("npu")
    register_device_module("npu", module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

    _present(ids)
    native().register_device()
    dispatch.install(served_elsewhere=kernels.KERNELS)
    kernels.install(_library)
    enforcement.install()
    autocast.install()
    hccl.install()
    patches.install()
    _size_memory()
    chips.on_change.append(_size_memory)


def _prepare_gpu() -> None:
    backing.gpu_count()
    # As on the CPU, float32 is computed in float32, and so are the sums of half types.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def _present(ids: list[int]) -> None:
    native().set_device_count(len(ids))
    if backing.is_gpu():
        backing.use_gpus(ids)


def _visible_ids() -> list[int]:
    if _ids is not None:
        return _ids
    setting = os.environ.get("FOOTHILL_DEVICES")
    if setting and not (setting.isdecimal() and int(setting) <= MAX_DEVICES):
        raise ValueError(f"FOOTHILL_DEVICES must be a number from 0 to {MAX_DEVICES}, not {setting!r}")
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if visible is None:
        return list(range(int(setting or max(_local_ranks(), _gpus()))))
    # As on the card, the list ends at the first entry that is not a device, and ids that do not rise void it.
    ids: list[int] = []
    for entry in re.split(r"[^0-9,]", visible)[0].split(","):
        if not entry or int(entry) >= int(setting or MAX_DEVICES):
            break
        if ids and int(entry) <= ids[-1]:
            return []
        ids.append(int(entry))
    return ids


def _local_ranks() -> int:
    """How many ranks a launcher such as torchrun has started on this machine."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return min(max(int(count), 1), MAX_DEVICES) if count.isdecimal() else 1


def _gpus() -> int:
    return min(backing.gpu_count(), MAX_DEVICES) if backing.is_gpu() else 0


def _size_memory() -> None:
    for index, fraction in enumerate(_fractions):
        native().set_memory(index, chips.current().memory, int(fraction * chips.current().memory))


def _configured_fraction() -> float:
    """The one setting of the card's allocator that is no matter of tuning."""
    settings = (item.partition(":") for item in os.environ.get("PYTORCH_NPU_ALLOC_CONF", "").split(","))
    text = {name.strip(): value.strip() for name, _, value in settings}.get("per_process_memory_fraction", "1")
    if not re.fullmatch(r"\d*\.?\d+", text) or float(text) > 1:
        raise RuntimeError(f"per_process_memory_fraction in PYTORCH_NPU_ALLOC_CONF must be from 0 to 1, not {text!r}")
    return float(text)


def is_active() -> bool:
    return _failure is None


def is_initialized() -> bool:
    return _ids is not None


def require() -> None:
    """Fixes which devices are visible, at their first use. Raises, with the remedy, unless the device works."""
    global _ids
    if _ids is None:
        if _failure is not None:
            raise RuntimeError(_failure)
        if device_count() == 0:
            raise RuntimeError("there is no npu device: see ASCEND_RT_VISIBLE_DEVICES and FOOTHILL_DEVICES")
        _fractions[:] = [_configured_fraction()] * MAX_DEVICES
        _size_memory()
        _ids = _visible_ids()


def device_count() -> int:
    if not is_active():
        return 0
    ids = _visible_ids()
    if _ids is None:
        _present(ids)
    return len(ids)


def physical_id(index: int) -> int:
    return _visible_ids()[index]


def memory_fraction(index: int) -> float:
    require()
    return _fractions[index]


def set_memory_fraction(index: int, fraction: float) -> None:
    """Allocations beyond that share of the device's memory raise torch.OutOfMemoryError."""
    require()
    _fractions[index] = fraction
    _size_memory()

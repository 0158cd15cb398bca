"""The device whose memory and kernels stand behind npu: the CPU, or NVIDIA GPUs."""

import functools
import os
from collections.abc import Sequence

import torch

from foothill.runtime.glue import native
from foothill.runtime.internals import has_kernel

_KERNEL_KEYS = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd")


@functools.cache
def is_gpu() -> bool:
    setting = os.environ.get("FOOTHILL_BACKING") or "cpu"
    if setting not in ("cpu", "cuda"):
        raise ValueError(f"FOOTHILL_BACKING must be cpu or cuda, not {setting!r}")
    return setting == "cuda"


def on_gpu(device: torch.device) -> bool:
    """Whether tensors with this label are in a GPU's memory."""
    return device.type != "cpu" and is_gpu()


def backing_of(device: torch.device) -> torch.device:
    """The device whose memory holds tensors with this label. An npu needs its index."""
    return native().backing_of(device)


def gpu_count() -> int:
    """Raises if there is none. It does not start CUDA, so the process can still fork."""
    if count := torch.cuda.device_count():
        return count
    why = "torch finds no NVIDIA GPU" if torch.version.cuda else f"torch {torch.__version__} was built without CUDA"
    raise RuntimeError(f"FOOTHILL_BACKING is cuda, but {why}. Unset it to run the npu device on the CPU.")


def use_gpus(ids: Sequence[int]) -> None:
    """Puts a GPU behind each npu, given their ids in the machine. Where GPUs are fewer, they are dealt in turn."""
    for index, npu_id in enumerate(ids):
        native().set_backing(index, torch.device("cuda", npu_id % gpu_count()))


def lacks_kernel(name: str) -> bool:
    """Whether only the CPU has the operator that is so named, while the backing is a GPU."""
    has = functools.partial(has_kernel, name)
    return is_gpu() and has("CPU") and not any(map(has, ("CUDA", *_KERNEL_KEYS)))

"""Conditions and groups for tests that need several devices."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch_npu
from torch_npu.testing.common_utils import _skip_when_run, _Test


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[_Test], _Test]:
    def objection() -> str | None:
        if torch_npu.npu.device_count() >= npu_number_needed:
            return None
        return f"needs {npu_number_needed} devices: set FOOTHILL_DEVICES={npu_number_needed}"

    return lambda test: _skip_when_run(test, objection)


def init_pg(backend: str = "hccl", world_size: int = 1, rank: int = 0, file_name: str = "file://") -> None:
    """Joins the default group through a file, and with hccl selects the device of this rank."""
    if backend not in ("hccl", "gloo"):
        raise RuntimeError(f"the backend must be hccl or gloo, not {backend!r}")
    if backend == "hccl":
        torch_npu.npu.set_device(rank)
    dist.init_process_group(backend, f"file://{file_name}", world_size=world_size, rank=rank)


def with_comms(test: Callable[..., None]) -> Callable[..., None]:
    """Runs a method of a multi-process test case in a group: hccl if each rank can have a device, and else gloo."""

    @functools.wraps(test)
    def in_group(case: Any, *args: Any, **kwargs: Any) -> None:
        backend = "hccl" if torch_npu.npu.device_count() >= case.world_size else "gloo"
        init_pg(backend, case.world_size, case.rank, case.file_name)
        torch_npu.npu.manual_seed(0)
        test(case, *args, **kwargs)
        case.destroy_pg()

    return in_group

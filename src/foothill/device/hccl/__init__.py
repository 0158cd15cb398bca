"""The `hccl` backend of torch.distributed. All but its name loads with the first group."""

from typing import Any

import torch
import torch.distributed as dist

THREADS_AT_IMPORT = torch.get_num_threads()


def install() -> None:
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])


def _create(group: Any, options: Any) -> Any:
    from foothill.device.hccl.backend import create

    return create(group, options)

"""Where a group's ranks listen for each other. gloo has no authentication, so it is exposed no further than needed."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.distributed import Store

from foothill.runtime.internals import gloo_options_at

_LOOPBACK = "127.0.0.1"


def gloo_options(store: Store, rank: int, size: int, timeout: timedelta) -> Any:
    """The last argument of `ProcessGroupGloo`. A bare timeout leaves the address to gloo."""
    chosen = address(store, rank, size, timeout)
    return timeout if chosen is None else gloo_options_at(chosen, timeout)


def address(store: Store, rank: int, size: int, timeout: timedelta) -> str | None:
    keys = [f"hccl-network/{index}" for index in range(size)]
    store.set(keys[rank], _own_network())  # even if this rank has no choice to make, since the others read it
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    store.wait(keys, timeout)
    return _LOOPBACK if len(set(map(store.get, keys))) == 1 else os.environ.get("HCCL_IF_IP") or None


def _own_network() -> str:
    """The same for two processes only if they share a loopback interface. Containers may share a host name."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text()} {os.stat('/proc/self/ns/net').st_ino}"

"""Memory statistics and limits, through torch's interface to the device's caching allocator."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch_npu.npu.utils import Device, _existing_index

from foothill.device import core
from foothill.runtime import backing
from foothill.runtime.glue import native
from foothill.runtime.internals import device_statistics

_SMALL_BLOCK = 1 << 20
_COLUMNS = ("current", "peak", "allocated", "freed")
_SUMMARY_ROWS = {
    "allocated_bytes": "Allocated memory",
    "active_bytes": "Active memory",
    "requested_bytes": "Requested memory",
    "reserved_bytes": "NPU reserved memory",
    "allocation": "Allocations",
    "active": "Active allocs",
    "segment": "NPU reserved segments",
}
_raw_allocations: dict[int, torch.UntypedStorage] = {}


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    return device_statistics(_existing_index(device))


def memory_stats(device: Device = None) -> collections.OrderedDict[str, int]:
    return torch.accelerator.memory_stats(_existing_index(device))


def memory_allocated(device: Device = None) -> int:
    return memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"]


def max_memory_allocated(device: Device = None) -> int:
    return memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["peak"]


def memory_reserved(device: Device = None) -> int:
    return memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["current"]


def max_memory_reserved(device: Device = None) -> int:
    return memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["peak"]


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(_existing_index(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(_existing_index(device))


memory_cached, max_memory_cached = memory_reserved, max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free and the total bytes."""
    return torch.accelerator.get_memory_info(_existing_index(device))


def empty_cache() -> None:
    if core.is_initialized():
        torch.accelerator.empty_cache()


# One allocator serves the devices and pinned memory, and it frees the idle blocks of both at once.
host_empty_cache = empty_cache


def host_memory_stats_as_nested_dict() -> dict[str, dict[str, int]]:
    """Of pinned memory. As in torch.cuda, "allocations" and "allocated_bytes" include the idle blocks."""
    core.require()
    names = ("allocations", "allocated_bytes", "active_requests", "active_bytes")
    return {
        name: dict(zip(_COLUMNS, row, strict=True)) for name, row in zip(names, native().pinned_stats(), strict=True)
    }


def host_memory_stats() -> collections.OrderedDict[str, int]:
    rows = host_memory_stats_as_nested_dict().items()
    return collections.OrderedDict(sorted((f"{name}.{key}", row[key]) for name, row in rows for key in row))


def reset_peak_host_memory_stats() -> None:
    core.require()
    native().reset_pinned_stats(True)


def reset_accumulated_host_memory_stats() -> None:
    core.require()
    native().reset_pinned_stats(False)


def empty_with_swapped_memory(
    size: Sequence[int], dtype: torch.dtype | None = None, device: Device = None
) -> torch.Tensor:
    """An npu tensor in the host's memory, which the device's statistics and limit leave out."""
    if backing.is_gpu():
        raise NotImplementedError("empty_with_swapped_memory needs the CPU backing: a GPU cannot use the host's memory")
    host = torch.empty(size, dtype=dtype, device="cpu")
    return native().alias(host, torch.device("npu", _existing_index(device)))


def get_allocator_backend() -> str:
    return "native"


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    index = _existing_index(device)
    if not isinstance(fraction, float):
        raise TypeError(f"Invalid type for fraction argument, must be float, not {type(fraction).__name__}")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    core.set_memory_fraction(index, fraction)


def get_per_process_memory_fraction(device: Device = None) -> float:
    return core.memory_fraction(_existing_index(device))


def caching_allocator_alloc(size: int, device: Device = None, stream: torch.Stream | int | None = None) -> int:
    """Blocks are not tied to a stream here, so any stream can use the memory."""
    storage = torch.UntypedStorage(size, device=torch.device("npu", _existing_index(device)))
    _raw_allocations[storage.data_ptr()] = storage
    return storage.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if _raw_allocations.pop(mem_ptr, None) is None and mem_ptr:
        raise RuntimeError(f"invalid device pointer {mem_ptr:#x}: it did not come from caching_allocator_alloc")


def memory_snapshot() -> list[dict[str, Any]]:
    """Every segment of every device. Segments are never split here, so each has one block."""
    core.require()
    return [_segment(*block) for block in native().blocks() if block[0] < core.MAX_DEVICES]


def _segment(device: int, address: int, size: int, requested: int, allocated: int) -> dict[str, Any]:
    state = "active_allocated" if requested else "inactive"
    return {
        "device": device,
        "address": address,
        "total_size": size,
        "allocated_size": allocated,
        "active_size": allocated,
        "requested_size": requested,
        "stream": 0,
        "segment_type": "small" if size <= _SMALL_BLOCK else "large",
        "blocks": [{"address": address, "size": allocated or size, "requested_size": requested, "state": state}],
    }


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    index = _existing_index(device)
    stats = memory_stats_as_nested_dict(index)
    lines = [
        "=" * 75,
        f"{'':18}PyTorch NPU memory summary, device ID {index}",
        "-" * 75,
        f"{'':12}NPU OOMs: {stats['num_ooms']:<13} |{'':8}npuMalloc retries: {stats['num_alloc_retries']}",
        "=" * 75,
        _summary_row(f"{'':7}Metric", ["Cur Usage ", "Peak Usage", "Tot Alloc ", "Tot Freed "]),
    ]
    for key, title in _SUMMARY_ROWS.items():
        pools = {"all": title, "large_pool": "      from large pool", "small_pool": "      from small pool"}
        lines.append("-" * 75)
        for pool in ["all"] if abbreviated else pools:
            amounts = [stats[key][pool][column] for column in _COLUMNS]
            lines.append(_summary_row(pools[pool], list(map(_size if key.endswith("bytes") else str, amounts))))
    return "".join(f"|{line:<75}|\n" for line in [*lines, "=" * 75])


def _summary_row(title: str, cells: list[str]) -> str:
    return " | ".join([f" {title:<21}", *(f"{cell:>10}" for cell in cells)])


def _size(nbytes: int) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = next((power for power in range(4) if nbytes < 768 << 10 * (power + 1)), 4)
    return f"{nbytes >> 10 * power} {units[power]:<3}"

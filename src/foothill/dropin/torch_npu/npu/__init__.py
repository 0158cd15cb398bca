"""`torch.npu`, which mirrors `torch.cuda`."""

# ruff: noqa: F401

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch_npu.npu import aclnn, amp, memory, random, streams, utils
from torch_npu.npu._tensor_types import (
    BFloat16Tensor,
    BoolTensor,
    ByteTensor,
    CharTensor,
    DoubleTensor,
    FloatTensor,
    HalfTensor,
    IntTensor,
    LongTensor,
    ShortTensor,
)
from torch_npu.npu.autocast_utils import (
    get_amp_supported_dtype,
    get_autocast_dtype,
    is_autocast_enabled,
    is_bf16_supported,
    set_autocast_dtype,
    set_autocast_enabled,
)
from torch_npu.npu.deterministic import (
    disable_deterministic_with_backward,
    enable_deterministic_with_backward,
    set_deterministic_level,
)
from torch_npu.npu.memory import (
    caching_allocator_alloc,
    caching_allocator_delete,
    empty_cache,
    get_allocator_backend,
    get_per_process_memory_fraction,
    host_empty_cache,
    host_memory_stats,
    host_memory_stats_as_nested_dict,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_snapshot,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reset_accumulated_host_memory_stats,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_host_memory_stats,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
)
from torch_npu.npu.mstx import mstx
from torch_npu.npu.npu_config import (
    CubeMathType,
    are_compatible_impl_enabled,
    config,
    conv,
    get_mm_bmm_format_nd,
    is_jit_compile_false,
    matmul,
    set_compile_mode,
    set_mm_bmm_format_nd,
    set_option,
    use_compatible_impl,
)
from torch_npu.npu.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_npu.npu.streams import (
    Event,
    ExternalEvent,
    Stream,
    StreamContext,
    _launch_host_func,
    _subscribe_report,
    _unsubscribe_report,
    current_stream,
    default_stream,
    is_current_stream_capturing,
    set_stream,
    stream,
)
from torch_npu.npu.utils import (
    _get_device_index,
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    get_device_capability,
    get_device_limit,
    get_device_name,
    get_device_properties,
    get_soc_version,
    is_available,
    is_initialized,
    set_device,
    synchronize,
)

from foothill.device import core

# Capture needs the tape recorder, which is slow to import.
_GRAPH_NAMES = (
    "NPUGraph",
    "graph",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "make_graphed_callables",
)

# The card's choice of attention kernel is torch's own switches too.
enable_flash_sdp, flash_sdp_enabled = torch.backends.cuda.enable_flash_sdp, torch.backends.cuda.flash_sdp_enabled
enable_math_sdp, math_sdp_enabled = torch.backends.cuda.enable_math_sdp, torch.backends.cuda.math_sdp_enabled
enable_mem_efficient_sdp = torch.backends.cuda.enable_mem_efficient_sdp
mem_efficient_sdp_enabled = torch.backends.cuda.mem_efficient_sdp_enabled
sdp_kernel = torch.backends.cuda.sdp_kernel

init = _lazy_init = core.require
_initialized = True  # torch.utils.checkpoint keeps the device's random state only if this is set


def _is_in_bad_fork() -> bool:
    return False


def _lazy_call(action: Callable[[], None]) -> None:
    action()


def __getattr__(name: str) -> Any:
    if name == "default_generators":
        return tuple(random._generators()[: device_count()])
    if name == "graphs" or name in _GRAPH_NAMES:
        graphs = importlib.import_module("torch_npu.npu.graphs")
        globals().update({each: getattr(graphs, each) for each in _GRAPH_NAMES})
        return globals()[name]
    raise AttributeError(f"foothill does not implement torch.npu.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_GRAPH_NAMES, "default_generators"})

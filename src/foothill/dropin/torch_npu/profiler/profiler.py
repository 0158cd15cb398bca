"""`profile`, its schedule and the handler that writes its files."""

import enum
import os
import socket
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch_npu.profiler.experimental_config import _ExperimentalConfig

from foothill.device import profiling
from foothill.runtime.internals import profiler_config


class ProfilerActivity(enum.Enum):
    CPU = torch.profiler.ProfilerActivity.CPU
    NPU = torch.profiler.ProfilerActivity.PrivateUse1

    @classmethod
    def _missing_(cls, value: object) -> "ProfilerActivity | None":
        """transfer_to_npu sends here the programs that ask for CUDA's activity."""
        return cls.NPU if value == torch.profiler.ProfilerActivity.CUDA else None


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


class profile(torch.profiler.profile):
    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        experimental_config: _ExperimentalConfig | None = None,
        with_stack: bool = False,
        **settings: Any,
    ) -> None:
        if not isinstance(experimental_config, _ExperimentalConfig | None):
            raise TypeError("experimental_config must be a torch_npu.profiler._ExperimentalConfig")
        chosen = {ProfilerActivity(activity) for activity in activities or ProfilerActivity}
        super().__init__(
            # The device's work runs on the host, so there is none to see without the host's activity.
            activities=[activity.value for activity in chosen | {ProfilerActivity.CPU}],
            experimental_config=profiler_config(verbose=with_stack),  # export_stacks needs it
            with_stack=with_stack,
            **settings,
        )

    def export_stacks(self, path: str, metric: str = "self_cpu_time_total") -> None:
        super().export_stacks(path, metric.replace("_npu_", "_cuda_"))


def schedule(
    wait: int, active: int, warmup: int = 0, repeat: int = 0, skip_first: int = 0, skip_first_wait: int = 0
) -> Callable[[int], torch.profiler.ProfilerAction]:
    return _torch_schedule(
        wait=wait, warmup=warmup, active=active, repeat=repeat, skip_first=skip_first, skip_first_wait=skip_first_wait
    )


_torch_schedule = torch.profiler.schedule  # transfer_to_npu replaces that name with ours


def tensorboard_trace_handler(
    dir_name: str | None = None, worker_name: str | None = None, analyse_flag: bool = True, async_mode: bool = False
) -> Callable[[profile], None]:
    """Write each finished cycle to `dir_name/WORKER_PID_TIME_ascend_pt/ASCEND_PROFILER_OUTPUT`.

    On the card, the two flags put off the parsing of raw data. Here there is none, so the files are written at once.
    """
    work_path = os.environ.get("ASCEND_WORK_PATH")
    root = Path(dir_name or (Path(work_path, "profiling_data") if work_path else ".")).absolute()

    def write(profiler: profile) -> None:
        run = f"{worker_name or socket.gethostname()}_{os.getpid()}_{datetime.now():%Y%m%d%H%M%S%f}_ascend_pt"
        profiling.write_report(profiler, root / run / "ASCEND_PROFILER_OUTPUT")

    return write


def analyse(profiler_path: str, max_process_number: int | None = None, export_type: Any = None) -> None:
    """Check that there is a profile at the path. Its files were written when it ended, so nothing is left to parse."""
    if not any(Path(profiler_path).rglob("trace_view.json")):
        raise FileNotFoundError(f"there is no profile under {profiler_path}")

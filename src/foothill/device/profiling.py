"""Writes a profile as the card's files. Every time in them is the host's."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from foothill.runtime.internals import STATIC_RUNTIME_SCOPE

# The glue records device work under a scope that nothing else uses.
_DEVICE_WORK = STATIC_RUNTIME_SCOPE


def device_work(events: Iterable[Any]) -> list[Any]:
    """The events of a profile that stand for kernels, without the kernels that those run in turn."""
    return [event for event in events if event.scope == _DEVICE_WORK and _enclosing_kernel(event) is None]


def write_report(profiler: torch.profiler.profile, folder: Path) -> None:
    folder.mkdir(parents=True)
    profiler.export_chrome_trace(str(folder / "trace_view.json"))
    events = profiler.events()
    kernels = device_work(events)
    _write_table(
        folder / "kernel_details.csv",
        ["Name", "Type", "Start Time(us)", "Duration(us)", "Input Shapes"],
        (
            [
                kernel.name,
                _operator(kernel).name,
                kernel.time_range.start,
                _duration(kernel),
                _shapes(_operator(kernel)),
            ]
            for kernel in kernels
        ),
    )
    _write_table(
        folder / "operator_details.csv",
        ["Name", "Input Shapes", "Host Self Duration(us)", "Host Total Duration(us)", "Device Total Duration(us)"],
        (
            [event.name, _shapes(event), event.self_cpu_time_total, _duration(event), _device_time(event)]
            for event in events
            if event.scope != _DEVICE_WORK and _enclosing_kernel(event) is None
        ),
    )


def _enclosing_kernel(event: Any) -> Any:
    parent = event.cpu_parent
    return parent if parent is None or parent.scope == _DEVICE_WORK else _enclosing_kernel(parent)


def _operator(kernel: Any) -> Any:
    return kernel.cpu_parent or kernel


def _duration(event: Any) -> float:
    return event.time_range.elapsed_us()


def _device_time(event: Any) -> float:
    return _duration(event) if event.scope == _DEVICE_WORK else sum(map(_device_time, event.cpu_children))


def _shapes(event: Any) -> str:
    return ";".join(",".join(map(str, shape)) for shape in event.input_shapes or ())


def _write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([f"{cell:.3f}" if isinstance(cell, float) else cell for cell in row] for row in rows)

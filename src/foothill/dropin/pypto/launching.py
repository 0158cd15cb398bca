"""Running a program in the ways that need more than a replay: verified, profiled, or on any strides."""

import json
import os
import time
from collections.abc import Sequence
from typing import Any

import torch
from pypto.errors import DTypeError
from pypto.program import Argument, Program
from pypto.verification.settings import settings

Results = tuple[torch.Tensor, ...]


def unpacked(results: Sequence[torch.Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


def tensors_among(arguments: Sequence[Argument]) -> list[torch.Tensor]:
    return [given for given in arguments if isinstance(given, torch.Tensor)]


def check_scalar(what: str, value: Any) -> None:
    if not isinstance(value, int) or not -(2**31) <= value < 2**31:
        raise DTypeError(f"{what} must be an int that fits 32 bits, not {value!r}")


def launch(program: Program, arguments: Sequence[Argument], profiles: bool = False) -> Results:
    if settings.watches:
        from pypto.verification.run import verified

        return verified(program, arguments)
    if not profiles:
        return program.select(*arguments)
    runner, tensors = program.runner(*arguments), tensors_among(arguments)
    start = time.perf_counter_ns()
    results = runner(*tensors)
    _write_profile(program.traced.name, (time.perf_counter_ns() - start) / 1000)
    return results


def launch_dense(program: Program, arguments: Sequence[Argument], profiles: bool = False) -> Results:
    """For a program that was traced for contiguous tensors."""
    dense = [given.contiguous() if isinstance(given, torch.Tensor) else given for given in arguments]
    results = launch(program, dense, profiles)
    for parameter, given, copy in zip(program.arguments, arguments, dense, strict=True):
        if copy is not given and parameter.node in program.written:
            assert isinstance(given, torch.Tensor) and isinstance(copy, torch.Tensor)
            given.copy_(copy)
    return results


def launch_on_golden_data(program: Program) -> None:
    from pypto.verification.run import golden_arguments

    with settings.forgetting_golden_data_on_error():
        launch_dense(program, golden_arguments(program))


def _write_profile(name: str, microseconds: float) -> None:
    """One event in Chrome's trace format, where callers look for it."""
    folder = settings.output_folder() / f"output_{time.time_ns()}_{os.getpid()}"
    folder.mkdir(parents=True)
    event = {"name": name, "ph": "X", "ts": 0, "dur": microseconds, "pid": "host CPU, not an Ascend card", "tid": 0}
    (folder / "merged_swimlane.json").write_text(json.dumps({"traceEvents": [event]}))

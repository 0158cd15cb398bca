"""Running tapes. On the CPU both callables here are native, and run no Python once they know the call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from foothill.runtime import interception
from foothill.runtime.backing import on_gpu
from foothill.runtime.glue import HOOKS, native
from foothill.runtime.internals import never_compiled
from foothill.runtime.issuer import Issuer, is_worth_issuing
from foothill.runtime.locks import fork_safe_lock
from foothill.runtime.program import load_program, written_views
from foothill.runtime.storage import is_tiled
from foothill.runtime.tape import Tape

Runner = Callable[..., Any]
_filling = fork_safe_lock()


class Replay(functools.partial):
    """`replay(*tensors)` runs a tape with the GIL released and returns a tuple of its outputs. It is thread-safe.

    The arena and the outputs come from `device`, which may be the CPU; `output_devices` overrides that for each
    output. Inputs may be on either. ATen steps get the tape's own device for any `device` argument.

    An input in a private format is converted, and converted back if the tape writes it, unless the tape is `raw` and
    so knows the layout. When a written input shares bytes with another, `overlapping` is called in the tape's place.
    """

    tape: Tape
    device: torch.device

    def __new__(
        cls,
        tape: Tape,
        device: torch.device | str,
        *,
        output_devices: Sequence[torch.device | str] | None = None,
        overlapping: Runner | None = None,
        raw: bool = False,
    ) -> Replay:
        device = resolve_device(device)
        places = [resolve_device(each) for each in output_devices] if output_devices else None
        program = load_program(tape, device, places)
        divert = functools.partial(_divert, tape, {"device": device, "outputs": places}, program, overlapping, raw)
        run = native().bind_replay((program, divert))
        if on_gpu(device) and is_worth_issuing(tape):
            run = Issuer(tape, device, places, run, divert)
        replay = super().__new__(cls, run)
        replay.tape, replay.device = tape, device
        return replay


def resolve_device(device: torch.device | str) -> torch.device:
    """`device` with its index filled in. It must be the CPU or an npu that exists."""
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "npu":
        raise ValueError(f"tapes run on npu and on the CPU, not on {device}")
    native().current_stream(device)  # raises for a bad index
    return torch.device("npu", native().current_device()) if device.index is None else device


@never_compiled
def _divert(
    tape: Tape, places: dict[str, Any], program: Any, overlapping: Runner | None, raw: bool, *tensors: torch.Tensor
) -> Any:
    """The calls that need more than a replay, which the glue has noticed."""
    if not raw and any(map(is_tiled, tensors)):
        slots = {view.slot for view in written_views(tape.steps)}
        written = [tensor for view, tensor in zip(tape.inputs, tensors, strict=True) if view.slot in slots]
        again = functools.partial(_divert, tape, places, program, overlapping, raw)
        return HOOKS["with_base_formats"](again, tensors, {}, written)
    if overlapping is not None and native().overlaps(program, tensors):
        return overlapping(*tensors)
    outputs = interception.offer(tape, tensors, places)
    return native().bind_replay((program, None))(*tensors) if outputs is NotImplemented else outputs


class Selector(functools.partial):
    """`selector(*args)` picks a function by its arguments and calls it with those that are tensors.

    The key holds each tensor's type, device, shape and strides, and the type and value of every other argument, which
    must be hashable. For a new key, `miss(*args)` returns the function, usually a `Replay`. At most `capacity` are
    kept, among them the `capacity // 2` that were used last.
    """

    _table: _Table

    def __new__(cls, miss: Callable[..., Runner], capacity: int = 64) -> Selector:
        table = _Table(miss, capacity)
        selector = super().__new__(cls, native().bind_select((table.recent, table.fill)))
        selector._table = table
        return selector

    def choices(self) -> list[Runner]:
        """The functions that are kept now."""
        return [*self._table.older.values(), *self._table.recent.values()]

    def clear(self) -> None:
        self._table.older.clear()
        self._table.recent.clear()


class _Table:
    """The glue looks only in `recent`, so a hit has no order to keep. What is used again moves back from `older`."""

    def __init__(self, miss: Callable[..., Runner], capacity: int) -> None:
        if capacity < 2:
            raise ValueError(f"a selector's capacity must be at least 2, not {capacity}")
        self.miss = miss
        self.half = capacity // 2
        self.recent: dict[Hashable, Runner] = {}
        self.older: dict[Hashable, Runner] = {}

    @never_compiled
    def fill(self, key: Hashable, *args: Any) -> Runner:
        runner = self.older.pop(key, None) or self.miss(*args)
        with _filling:
            if len(self.recent) >= self.half:
                self.older = dict(self.recent)
                self.recent.clear()
            self.recent[key] = runner
        return runner

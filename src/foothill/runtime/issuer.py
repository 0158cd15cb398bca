"""Replays a tape from CUDA graphs.

A graph bakes its addresses. So each run of steps that can be captured becomes a piece, which uses only its own
temporaries, buffers that the issuer owns, constants, and the inputs that stay in place. A second tape copies the other
inputs in, launches the pieces with the remaining steps between them, and copies the outputs out.
"""

from __future__ import annotations

import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from foothill.runtime import cuda_graphs, interception
from foothill.runtime.backing import backing_of
from foothill.runtime.capturable import is_capturable
from foothill.runtime.glue import native
from foothill.runtime.internals import is_marked_static, never_compiled
from foothill.runtime.program import load_program, stays_on_host, written_views
from foothill.runtime.registration import lasting_library
from foothill.runtime.schemas import leaves
from foothill.runtime.tape import AtenCall, Derive, Scope, Slot, SlotKind, Step, Tape, TapeBuilder, View, span

SHORTEST_PIECE = 3  # steps
BYTES_PER_LAUNCH = 2 << 20  # that a GPU copies in about the time that the host takes to launch a kernel
MOST_OWNED_BYTES = 256 << 20
PLACEMENTS_KEPT = 128  # the blocks of a model often share one tape, each with its own weights

Runner = Callable[..., Any]
_COPY = torch.ops.aten.copy_.default
_call = threading.local()  # `launch` serves the pieces of the tape that this thread is replaying

_library = lasting_library("foothill")
_library.define("launch_piece(int number, Tensor(a!)[] written) -> ()")
_library.impl("launch_piece", never_compiled(lambda number, written: _call.launch(number)), "CompositeExplicitAutograd")


class _Piece(NamedTuple):
    run: Runner
    inputs: tuple[int, ...]  # which of the tape's it takes


class Issuer:
    """Called like the tape's `direct` replay. That serves the first call with each placement of the fixed tensors."""

    def __init__(
        self, tape: Tape, device: torch.device, places: Sequence[torch.device] | None, direct: Runner, divert: Runner
    ) -> None:
        self._tape, self._device, self._places, self._direct, self._divert = tape, device, places, direct, divert
        self._lock = threading.RLock()
        self._fixed_inputs: list[int] | None = None
        self._constants = [slot.tensor for slot in _slots(_calls(tape.steps)) if slot.tensor is not None]
        self._placements: dict[tuple[int, ...], dict[int, Callable[[], None]]] = {}  # the graph of each piece
        self._pieces: list[_Piece] = []
        self._outer: Runner | None = None

    @never_compiled
    def __call__(self, *tensors: torch.Tensor) -> Any:
        # A profile should name each kernel.
        if self._outer is self._direct or len(tensors) != len(self._tape.inputs) or native().profiling():
            return self._direct(*tensors)
        with self._lock:
            if self._fixed_inputs is None:
                self._fixed_inputs = self._choose_fixed(tensors)
            fixed = [tensors[position] for position in self._fixed_inputs]
            placement = native().addresses((*fixed, *self._constants))
            graphs = self._placements.get(placement)
            if not graphs and (graphs is None or not all(self._is_near(tensor) for tensor in fixed)):
                self._remember(placement)
                return self._direct(*tensors)
            self._outer = self._outer or self._plan()

            def launch(number: int) -> None:
                if number in graphs:
                    graphs[number]()
                    return
                run, inputs = self._pieces[number]
                given = [tensors[position] for position in inputs]
                run(*given)
                graphs[number] = cuda_graphs.capture(lambda: run(*given), backing_of(self._device))

            outside, _call.launch = getattr(_call, "launch", None), launch
            try:
                return self._outer(*tensors)
            finally:
                _call.launch = outside

    def _choose_fixed(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """The inputs that graphs use in place: weights, and those that are written or too large to copy."""
        written = {view.slot for view in written_views(self._tape.steps)}
        return [
            position
            for position, (view, tensor) in enumerate(zip(self._tape.inputs, tensors, strict=True))
            if view.slot in written or (self._is_near(tensor) and (_is_weight(tensor) or _is_large(view)))
        ]

    def _is_near(self, tensor: torch.Tensor) -> bool:
        return backing_of(tensor.device) == backing_of(self._device)

    def _remember(self, placement: tuple[int, ...]) -> None:
        if len(self._placements) >= PLACEMENTS_KEPT:
            unused = (known for known, graphs in self._placements.items() if not graphs)
            del self._placements[next(unused, next(iter(self._placements)))]
        self._placements[placement] = {}

    def _can_capture(self, step: AtenCall) -> bool:
        constants = (slot.tensor for slot in _slots([step]) if slot.tensor is not None)
        far = (tensor for tensor in constants if not self._is_near(tensor))
        return is_capturable(step) and all(tensor.is_cpu and not stays_on_host(self._tape, tensor) for tensor in far)

    def _plan(self) -> Runner:
        """The tape that launches the pieces, or the direct replay if graphs would not pay."""
        tape = self._tape
        runs = [(captures, list(steps)) for captures, steps in itertools.groupby(_calls(tape.steps), self._can_capture)]
        runs = [(captures and len(steps) >= SHORTEST_PIECE, steps) for captures, steps in runs]
        owned = self._slots_to_own(runs)
        launches_saved = sum(len(steps) - 1 for captures, steps in runs if captures)
        copied = owned.keys() & {view.slot for view in (*tape.inputs, *tape.outputs)}
        affordable = min(launches_saved * BYTES_PER_LAUNCH, MOST_OWNED_BYTES)
        if launches_saved <= len(copied) or sum(owned.values()) > affordable:
            return self._direct

        outer = TapeBuilder(list(tape.inputs))
        with interception.internal(), torch.inference_mode(False):
            places = {
                slot: outer.constant(torch.empty(nbytes, dtype=torch.uint8, device=self._device))
                for slot, nbytes in owned.items()
            }
        for view in tape.inputs:
            if view.slot in places:
                _copy_bytes(outer, view.slot, places[view.slot])
        for captures, steps in runs:
            steps = [_moved(step, places) for step in steps]
            outer.steps += [self._add_piece(steps, {view.slot for view in places.values()})] if captures else steps
        fresh = {}
        for slot in dict.fromkeys(view.slot for view in tape.outputs):
            if slot in places and slot.kind is not SlotKind.INPUT:
                fresh[slot] = outer.empty(torch.uint8, [owned[slot]])
                _copy_bytes(outer, places[slot].slot, fresh[slot])
        program = load_program(outer.finish(_moved(tape.outputs, fresh)), self._device, self._places)
        return native().bind_replay((program, self._divert))

    def _slots_to_own(self, runs: Sequence[tuple[bool, list[AtenCall]]]) -> dict[Slot, int]:
        """Those that a piece shares with anything else and that have no fixed address, each with its bytes."""
        tape = self._tape
        users: dict[Slot, list[bool]] = {view.slot: [False] for view in (*tape.inputs, *tape.outputs)}
        for captures, steps in runs:
            for slot in _slots(steps):
                users.setdefault(slot, []).append(captures)
        fixed = {tape.inputs[position].slot for position in self._fixed_inputs or ()}
        sizes = {view.slot: _nbytes(view) for view in tape.inputs}
        return {
            slot: sizes.get(slot, slot.nbytes)
            for slot, captured in users.items()
            # Nothing is kept with a source here, so what was derived needs memory too.
            if (slot.kind is SlotKind.DERIVED or (len(captured) > 1 and any(captured)))
            and slot not in fixed
            and slot.kind is not SlotKind.CONSTANT
        }

    def _add_piece(self, steps: list[AtenCall], owned: set[Slot]) -> AtenCall:
        used = _slots(steps)
        positions = tuple(position for position, view in enumerate(self._tape.inputs) if view.slot in used)
        piece = Tape(tuple(self._tape.inputs[position] for position in positions), tuple(steps), ())
        self._pieces.append(_Piece(native().bind_replay((load_program(piece, self._device), None)), positions))
        given = (view for view in written_views(steps) if view.slot.kind in (SlotKind.INPUT, SlotKind.CONSTANT))
        written = {view.slot: view for view in given if view.slot not in owned}
        return AtenCall(torch.ops.foothill.launch_piece.default, (len(self._pieces) - 1, [*written.values()]), {}, ())


def is_worth_issuing(tape: Tape) -> bool:
    is_kept = any(view.slot.kind is SlotKind.DERIVED for view in tape.outputs)  # and so is seldom computed
    return not is_kept and len(list(_calls(tape.steps))) >= SHORTEST_PIECE


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or is_marked_static(tensor)


def _nbytes(view: View) -> int:
    return span(view.shape, view.strides) * view.dtype.itemsize


def _is_large(view: View) -> bool:
    return _nbytes(view) > 2 * BYTES_PER_LAUNCH


def _calls(steps: Sequence[Step]) -> Iterator[Any]:
    for step in steps:
        yield from _calls(step.steps) if isinstance(step, Scope | Derive) else [step]


def _slots(steps: Any) -> dict[Slot, None]:
    """Those that the calls use, in order."""
    values = leaves([(step.args, *step.kwargs.values(), step.results) for step in steps])
    return dict.fromkeys(value.slot for value in values if isinstance(value, View))


def _moved(value: Any, places: dict[Slot, View]) -> Any:
    if isinstance(value, View):
        return dataclasses.replace(value, slot=places[value.slot].slot) if value.slot in places else value
    if isinstance(value, AtenCall):
        parts = {name: _moved(getattr(value, name), places) for name in ("args", "kwargs", "results")}
        return dataclasses.replace(value, **parts)
    if isinstance(value, dict):
        return {name: _moved(item, places) for name, item in value.items()}
    return type(value)(_moved(item, places) for item in value) if type(value) in (list, tuple) else value


def _copy_bytes(tape: TapeBuilder, source: Slot, target: View) -> None:
    tape.steps.append(AtenCall(_COPY, (target, dataclasses.replace(target, slot=source)), {}, (None,)))

"""Turns a tape into the nested tuples that native/program.h reads, and checks on the way that it stays in bounds."""

import functools
import itertools
import struct
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from foothill.runtime import interception
from foothill.runtime.arena import Lifetime, plan_arena
from foothill.runtime.backing import backing_of, lacks_kernel, on_gpu
from foothill.runtime.glue import native
from foothill.runtime.internals import DispatchKey, OpOverload, dispatch_keys, has_kernel, has_storage, schema_of
from foothill.runtime.plans import outside_the_call
from foothill.runtime.schemas import draws, in_order, leaves, written_arguments
from foothill.runtime.tape import (
    AtenCall,
    Derive,
    KernelCall,
    Scope,
    Slot,
    SlotKind,
    Step,
    Tape,
    TapeBuilder,
    Touch,
    View,
)

CPU = torch.device("cpu")
_GIVEN, _ARENA, _OUTPUT, _LATER = range(4)  # Program::Slot::Kind
_KERNEL, _ATEN, _DERIVE, _SCOPE = range(4)  # Step::Kind
_derive_keys = itertools.count()


def load_program(
    tape: Tape,
    device: torch.device,
    output_devices: Sequence[torch.device] | None = None,
    returns: tuple[OpOverload, Sequence[Any]] | None = None,
) -> Any:
    """The glue's handle on `tape`. With `returns`, it gives an operator's results, with views standing for tensors."""
    return native().load(_Encoder(tape, device).encode(output_devices or [device] * len(tape.outputs), returns))


def written_views(steps: Sequence[Step]) -> Iterator[View]:
    """The views that `steps` write, but for the slots that they bring into being."""
    for step in steps:
        if isinstance(step, KernelCall):
            yield from step.written
        elif isinstance(step, AtenCall):
            arguments = written_arguments(step.op, in_order(step.op, step.args, step.kwargs))
            yield from (view for view in (*arguments, *step.results) if isinstance(view, View))
        else:
            yield from written_views(step.steps)


@functools.lru_cache(4096)
def _derive_key(described: Hashable) -> int:
    """No number is given out twice, so forgetting one costs at most a second copy of what is derived."""
    return next(_derive_keys)


def _span(view: View) -> tuple[int, int] | None:
    """The bytes of its slot that a view touches, if any."""
    last = view.offset
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size == 0:
            return None
        if size < 0 or stride < 0:
            raise ValueError(f"a tape's views have no negative sizes or strides, but one is {view}")
        last += (size - 1) * stride
    return view.offset * view.dtype.itemsize, (last + 1) * view.dtype.itemsize


def _is_plain(tensor: torch.Tensor | None) -> bool:
    if tensor is None or tensor.device.type not in ("cpu", "npu") or tensor.is_conj() or tensor.is_neg():
        return False
    return has_storage(tensor) and not dispatch_keys(tensor).has(DispatchKey.Python)


def _label(op: OpOverload, values: Sequence[Any], device: torch.device) -> torch.device:
    """The label under which an operator sees the tape's memory. Random operators need the device's generator."""
    if device == CPU or draws(op, values) or lacks_kernel(op.name()):
        return device
    backing = backing_of(device)
    if op.namespace in ("aten", "prims"):
        return backing
    is_backings = has_kernel(op.name(), backing.type.upper()) and not has_kernel(op.name(), "PrivateUse1")
    return backing if is_backings else device


def stays_on_host(tape: Tape, constant: torch.Tensor) -> bool:
    """Whether a GPU's tape must use this constant of the host's itself at each replay, rather than one copy of it."""
    exposed = (*tape.outputs, *written_views(tape.steps))
    return constant.is_pinned() or any(view.slot.tensor is constant for view in exposed)


class _Encoder:
    def __init__(self, tape: Tape, device: torch.device) -> None:
        self.tape = tape
        self.device = device
        self.numbers = {view.slot: number for number, view in enumerate(tape.inputs)}
        if len(self.numbers) != len(tape.inputs):
            raise ValueError("each input of a tape needs a slot of its own")
        self.spans: dict[Slot, tuple[int, int]] = {}
        self.uses: dict[Slot, list[int]] = {}  # first and last step
        self.filled: set[Slot] = set()  # RESULT and DERIVED slots, so far
        self.written: set[Slot] = set()
        self.touched: set[Slot] = set()
        self.entries: list[int] = []  # the program holds them, which keeps its kernels loaded
        self.now = 0

    def encode(self, devices: Sequence[torch.device], returns: tuple[OpOverload, Sequence[Any]] | None) -> tuple:
        inputs = tuple(self._view(view) for view in self.tape.inputs)
        self.touched.clear()  # a graph may want an input only for its shape
        steps = []
        for step in self.tape.steps:
            steps.append(self._step(step))
            self.now += 1
        outputs = self._values(returns[1] if returns else self.tape.outputs, iter(devices), hands_back_inputs=True)
        kept = {view.slot: device for view, device in zip(self.tape.outputs, devices, strict=True)}

        temporary = [slot for slot in self.numbers if slot not in kept]
        offsets, arena_bytes = plan_arena(
            {
                slot: Lifetime(self.uses[slot][0], self.uses[slot][1], slot.nbytes)
                for slot in temporary
                if slot.kind is SlotKind.FRESH
            }
        )
        for slot in self.filled.intersection(temporary):
            steps[self.uses[slot][1]][3] += (self.numbers[slot],)

        slots = []
        for slot in self.numbers:
            begin, end = self.spans.get(slot, (0, 0))
            if slot.kind in (SlotKind.INPUT, SlotKind.CONSTANT):
                slots.append((_GIVEN, begin, end, self._touch(slot), self.device, self._constant(slot.tensor)))
                continue
            if begin < 0 or end > slot.nbytes:
                raise ValueError(f"a tape touches bytes {begin} to {end} of a slot of {slot.nbytes}")
            kind = _ARENA if slot in offsets else _OUTPUT if slot.kind is SlotKind.FRESH else _LATER
            begin = offsets.get(slot, 0)
            slots.append((kind, begin, begin + slot.nbytes, Touch.NONE, kept.get(slot, self.device), None))
        schema = returns[0].name() if returns else None
        return self.device, arena_bytes, tuple(slots), inputs, tuple(map(tuple, steps)), outputs, schema, self.entries

    def _constant(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        if tensor is None or not (on_gpu(self.device) and tensor.is_cpu) or stays_on_host(self.tape, tensor):
            return tensor
        with interception.internal(), outside_the_call():
            return native().with_storage(tensor, native().bytes_of(tensor).to(self.device))

    def _touch(self, slot: Slot) -> Touch:
        if slot in self.written:
            return Touch.WRITES | slot.surely
        return slot.surely & Touch.READS_ALL or (Touch.READS if slot in self.touched else Touch.NONE)

    def _use(self, slot: Slot) -> int:
        self.touched.add(slot)
        if slot not in self.numbers:
            if slot.kind is SlotKind.CONSTANT and not _is_plain(slot.tensor):
                raise ValueError("a tape's constants must be plain npu or CPU tensors")
            if slot.kind is SlotKind.INPUT:
                raise ValueError("a tape uses an input that it does not declare")
            self.numbers[slot] = len(self.numbers)
        if slot.kind in (SlotKind.RESULT, SlotKind.DERIVED) and slot not in self.filled:
            raise ValueError(f"a tape uses a {slot.kind.name} slot before the step that fills it")
        self.uses.setdefault(slot, [self.now, self.now])[1] = self.now
        return self.numbers[slot]

    def _address(self, view: View) -> tuple[int, int]:
        if span := _span(view):
            begin, end = self.spans.get(view.slot, span)
            self.spans[view.slot] = min(begin, span[0]), max(end, span[1])
        return self._use(view.slot), view.offset * view.dtype.itemsize

    def _view(self, view: View) -> tuple:
        slot, byte_offset = self._address(view)
        return slot, view.dtype, tuple(view.shape), tuple(view.strides), byte_offset

    def _values(self, values: Sequence[Any], devices: Iterator[torch.device], hands_back_inputs: bool = False) -> tuple:
        inputs = {view: number for number, view in enumerate(self.tape.inputs)} if hands_back_inputs else {}
        holes = []

        def punch(value: Any, position: int, item: int) -> Any:
            if not isinstance(value, View):
                return value
            holes.append((position, item, self._view(value), next(devices), inputs.get(value, -1) if inputs else -1))
            return torch.Tensor() if item >= 0 else None

        constants = tuple(
            [punch(entry, position, item) for item, entry in enumerate(value)]
            if isinstance(value, list | tuple)
            else punch(value, position, -1)
            for position, value in enumerate(values)
        )
        return constants, tuple(holes)

    def _step(self, step: Step) -> list[Any]:
        """Its kind, its name, the given slots that it writes, the slots to release after it, and the rest."""
        if isinstance(step, KernelCall):
            return [_KERNEL, step.name, self._writes(step), (), *self._kernel(step)]
        if isinstance(step, AtenCall):
            rest = self._aten(step)
            return [_ATEN, step.op.name(), self._writes(step), (), *rest]
        if isinstance(step, Scope):
            return [_SCOPE, step.name, (), (), tuple(tuple(self._step(inner)) for inner in step.steps)]
        return [_DERIVE, "derive", (), (), *self._derive(step)]

    def _writes(self, step: Step) -> tuple[int, ...]:
        given = {view.slot for view in written_views([step]) if view.slot.kind in (SlotKind.INPUT, SlotKind.CONSTANT)}
        self.written |= given
        return tuple(self._use(slot) for slot in given)

    def _kernel(self, step: KernelCall) -> tuple:
        if step.chunk < 1 or step.scratch_bytes < 0 or not step.entry:
            raise ValueError(f"{step.name} needs an entry point, a chunk of at least one task and a scratch size")
        self.entries.append(step.entry)
        if on_gpu(self.device):
            raise ValueError(f"{step.name} was compiled for the CPU, but the tape's memory is a GPU's")
        words, positions, slots = [], [], []
        for position, argument in enumerate(step.args):
            if isinstance(argument, View):
                slot, word = self._address(argument)
                positions.append(position)
                slots.append(slot)
            elif isinstance(argument, float):
                (word,) = struct.unpack("q", struct.pack("d", argument))
            else:
                word = argument
            words.append(word)
        return step.entry, tuple(words), tuple(positions), tuple(slots), step.tasks, step.chunk, step.scratch_bytes

    def _aten(self, step: AtenCall) -> tuple:
        given = in_order(step.op, step.args, step.kwargs)
        label = self.device if step.on_device else _label(step.op, given, self.device)

        def prepare(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [prepare(item) for item in value]
            return TapeBuilder().constant(value) if isinstance(value, torch.Tensor) else value

        values = [
            label if argument.name == "device" else prepare(value)
            for argument, value in zip(schema_of(step.op).arguments, given, strict=True)
        ]
        arguments = self._values(values, (label for _ in leaves(values)))
        self.filled.update(view.slot for view in step.results if view and view.slot.kind is SlotKind.RESULT)
        return arguments, tuple(view and self._view(view) for view in step.results)

    def _derive(self, step: Derive) -> tuple:
        source = step.source
        key = _derive_key((step.key, source.dtype, source.shape, source.strides, step.target.nbytes))
        self.filled.add(step.target)
        steps = tuple(tuple(self._step(inner)) for inner in step.steps)
        return steps, *self._address(source), key, self._use(step.target)

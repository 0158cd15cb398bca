"""Writes device calls on tapes in place of running them.

Each call returns real tensors with nothing in them yet. When the recording ends, the storages that the program still
holds become the tapes' constants, and the rest become temporaries, whose memory the tapes plan and reuse.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from foothill.card import lines
from foothill.device import captured
from foothill.device.dispatch import plan_call
from foothill.runtime.backing import backing_of, lacks_kernel
from foothill.runtime.glue import native
from foothill.runtime.internals import (
    NEEDS_VALUES,
    FakeTensorMode,
    NoFakeKernel,
    OpOverload,
    identity_of,
    new_fake_mode,
    schema_of,
    storage_if_alive,
    tree_map_only,
)
from foothill.runtime.out_variants import writing_in_place
from foothill.runtime.plans import outside_the_call
from foothill.runtime.program import written_views
from foothill.runtime.replay import Replay
from foothill.runtime.schemas import in_order, tensors_in, touches_every_element, written_arguments
from foothill.runtime.storage import is_tiled, write_count
from foothill.runtime.tape import AtenCall, Slot, SlotKind, Step, Tape, TapeBuilder, Touch, View, may_overlap

aten = torch.ops.aten
_OVERWRITE = (aten.copy_, aten.fill_, aten.zero_)


class HostNeedsValues(Exception):
    """The call cannot return until the device has computed its inputs."""


@dataclass(eq=False)
class Piece:
    """A stretch of device work with nothing for the host to do in it."""

    builder: TapeBuilder = field(default_factory=TapeBuilder)
    run: Callable[[], Any] = tuple
    used: dict[Slot, Touch] = field(default_factory=lambda: collections.defaultdict(lambda: Touch.NONE))
    # Once it is finished: the bytes on the device that outlive it, and what it does to each.
    tensors: tuple[torch.Tensor, ...] = ()
    touches: tuple[Touch, ...] = ()

    def finish(self, device: torch.device) -> None:
        self.run = Replay(self.builder.finish(()), device, raw=True)
        written = {view.slot for view in written_views(self.builder.steps)}
        kept = {slot: slot.tensor for slot in self.used if slot.tensor is not None and slot.tensor.device == device}
        self.tensors = tuple(kept.values())
        self.touches = tuple(
            Touch.WRITES | self.used[slot] if slot in written else self.used[slot] & Touch.READS_ALL or Touch.READS
            for slot in kept
        )

    def __call__(self) -> None:
        self.run()


@dataclass(eq=False)
class _Buffer:
    slot: Slot
    storage: StorageWeakRef  # which also stops another storage from taking its identity
    piece: Piece  # that used it first
    shared: bool = False  # with another piece
    kept: torch.UntypedStorage | None = None


class Recorder:
    def __init__(self, device: int) -> None:
        self.device = torch.device("npu", device)
        self.items: list[Any] = []  # pieces, and whatever the owner puts between them
        self._pieces: list[Piece] = []
        self._buffers: dict[int, _Buffer] = {}
        self._fakes: FakeTensorMode | None = None
        self._began = native().now()
        self._outside: list[captured.Outside] = []
        self._pieces_run = 0
        self._unread: set[Slot] = set()  # results of torch's kernels

    def add(self, call: OpOverload | Tape, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record a call, and return what it would return."""
        if len(self._pieces) == self._pieces_run or self.items[-1] is not self._pieces[-1]:
            self._pieces.append(Piece())
            self.items.append(self._pieces[-1])
        if isinstance(call, Tape):
            result = self._inline(call, call.outputs, args)
            for tensor, view in zip(args, call.inputs, strict=True):
                self._note_touch(tensor, view.slot.surely)
        else:
            written = written_arguments(call, in_order(call, args, kwargs))
            result = self._add_operator(call, args, kwargs, written)
            for tensor in tensors_in(args, kwargs) if touches_every_element(call) else ():
                is_written = any(tensor is target for target in written)
                self._note_touch(tensor, Touch.WRITES_ALL if is_written else Touch.READS_ALL)
        given = {identity_of(tensor.untyped_storage()) for tensor in tensors_in(args, kwargs)}
        for tensor in tensors_in((result,), {}):
            if identity_of(tensor.untyped_storage()) not in given:
                self._note_touch(tensor, Touch.WRITES_ALL)
        return result

    def _add_operator(
        self, call: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], written: Sequence[torch.Tensor]
    ) -> Any:
        if call.overloadpacket is not aten.copy_:
            args, kwargs = tree_map_only(torch.Tensor, _by_value_if_on_host, (args, kwargs))
        if any(tensor.is_conj() or tensor.is_neg() for tensor in written):
            raise NotImplementedError("foothill cannot capture a write to a lazily conjugated or negated tensor")
        args, kwargs = tree_map_only(torch.Tensor, self._resolved, (args, kwargs))
        tensors = tensors_in(args, kwargs)
        if call.overloadpacket in _OVERWRITE and not _overlap(written, tensors):
            self._note_overwritten(args[0])
        plain = not _overlap(written, tensors) and not any(map(is_tiled, tensors))
        plan = plan_call(call, args, kwargs) if plain else None
        if plan is None:
            return self._add_torch_call(call, args, kwargs, on_device=not plain)
        returns = self._inline(plan.tape, plan.returns, tensors)
        return returns[0] if len(returns) == 1 else returns

    def finish(self) -> list[Any]:
        """The items, with every piece ready to run."""
        for buffer in self._buffers.values():
            storage = storage_if_alive(buffer.storage.cdata)
            if storage is None and buffer.shared:
                storage = torch.UntypedStorage(buffer.slot.nbytes, device=self.device)
            if storage is not None:
                buffer.slot.kind = SlotKind.CONSTANT
                buffer.slot.tensor = captured.bytes_of(storage)
        for piece in self._pieces:
            piece.builder.steps[:] = map(writing_in_place, map(self._without_unwanted, piece.builder.steps))
            piece.finish(self.device)
        return self.items

    def run_so_far(self) -> None:
        """Gives the tensors their values, for a call that cannot wait until a replay."""
        self.finish()
        for piece in self._pieces[self._pieces_run :]:
            piece()
        self._pieces_run = len(self._pieces)

    def claim_memory(self) -> None:
        """Gives the graph what a finished recording allocated."""
        for tensor in (tensor for piece in self._pieces for tensor in piece.tensors):
            if (native().born(tensor) or 0) >= self._began:
                captured.mark_as_graphs(tensor)

    def outside(self) -> list[captured.Outside]:
        """The rest of the memory that it uses, which the program must keep."""
        return [memory for memory in self._outside if not captured.is_graphs(memory.storage)]

    def _note_touch(self, tensor: torch.Tensor, touch: Touch) -> None:
        """A replay knows only whole storages, so what is done to all of a smaller view is done to a part."""
        if (buffer := self._buffers.get(identity_of(tensor.untyped_storage()))) is not None:
            self._pieces[-1].used[buffer.slot] |= touch if _fills_storage(tensor) else Touch.NONE

    def _without_unwanted(self, step: Step) -> Step:
        """torch predicts some side results wrongly, which must not matter when nothing can read them."""
        if not isinstance(step, AtenCall):
            return step
        unwanted = [view for view in step.results if view and view.slot in self._unread and view.slot.tensor is None]
        return replace(step, results=tuple(None if view in unwanted else view for view in step.results))

    def _resolved(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tape's views have no conjugate or negative bit, so apply those first."""
        if tensor.is_conj():
            return self.add(aten._conj_physical.default, (tensor.conj(),), {})
        return self.add(aten.neg.default, (torch._neg_view(tensor),), {}) if tensor.is_neg() else tensor

    def _view(self, tensor: torch.Tensor) -> View:
        storage = tensor.untyped_storage()
        known = identity_of(storage) in self._buffers
        buffer = self._buffers[identity_of(storage)] if known else self._track(storage, Slot(SlotKind.CONSTANT))
        if not known:
            self._note_outside(tensor)
        if not known or is_tiled(tensor) or storage.nbytes() != buffer.slot.nbytes:
            buffer.kept = storage  # its values or its format come from outside the tapes
        self._unread.discard(buffer.slot)
        buffer.shared |= buffer.piece is not self._pieces[-1]
        self._pieces[-1].used.setdefault(buffer.slot, Touch.NONE)
        return View(buffer.slot, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def _note_outside(self, tensor: torch.Tensor) -> None:
        born = native().born(tensor)
        if born is not None and born < self._began:
            description = f"a {tensor.dtype} tensor of shape {list(tensor.shape)}"
            self._outside.append(captured.Outside(tensor.untyped_storage(), description, lines.current()))

    def _track(self, storage: torch.UntypedStorage, slot: Slot) -> _Buffer:
        self._buffers[identity_of(storage)] = _Buffer(slot, StorageWeakRef(storage), self._pieces[-1])
        return self._buffers[identity_of(storage)]

    def _note_overwritten(self, tensor: torch.Tensor) -> None:
        """`torch.empty` is never seen here, but a storage that is first written whole can be a temporary too."""
        storage = tensor.untyped_storage()
        if _fills_storage(tensor) and identity_of(storage) not in self._buffers and _is_only_owner(tensor):
            self._track(storage, Slot(SlotKind.FRESH, storage.nbytes()))
            self._note_outside(tensor)

    def _inline(self, tape: Tape, returns: Sequence[Any], tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        given = [self._view(tensor) for tensor in tensors]
        builder = self._pieces[-1].builder
        outputs = iter(builder.inline(tape, given))
        passed = dict(zip(given, tensors, strict=True))
        storages = {view.slot: tensor.untyped_storage() for view, tensor in passed.items()}

        def real(_: View) -> torch.Tensor:
            view = next(outputs)
            if view.slot.kind is SlotKind.DERIVED:  # its memory is not the tape's to place
                source, view = view, builder.result(view.dtype, view.shape)
                builder.steps.append(AtenCall(aten.clone.default, (source,), {}, (view,)))
            return passed[view] if view in passed else self._materialise(view, storages)

        return tuple(tree_map_only(View, real, list(returns)))

    def _materialise(self, view: View, storages: dict[Slot, torch.UntypedStorage]) -> torch.Tensor:
        if view.slot.tensor is not None:
            constant = view.slot.tensor
            skip = int(constant.storage_offset()) * constant.itemsize // view.dtype.itemsize
            view, storages[view.slot] = view.as_strided(view.shape, view.strides, skip), constant.untyped_storage()
        if view.slot not in storages:
            tensor = torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=self.device)
            storage = storages[view.slot] = tensor.untyped_storage()
            self._track(storage, view.slot)
            if storage.nbytes() == view.slot.nbytes and view.offset == 0:
                return tensor
            storage.resize_(view.slot.nbytes)
        empty = torch.empty(0, dtype=view.dtype, device=storages[view.slot].device)
        return empty.set_(storages[view.slot], view.offset, view.shape, view.strides)

    def _add_torch_call(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], on_device: bool) -> Any:
        builder = self._pieces[-1].builder
        predicted, originals = self._predict(op, args, kwargs)
        for stand_in, tensor in originals.values():
            if stand_in.shape != tensor.shape:  # an `out` argument
                tensor.resize_(stand_in.shape)
        viewed_args, viewed_kwargs = tree_map_only(torch.Tensor, self._view, (tuple(args), kwargs))
        results: list[View | None] = []

        def real(stand_in: torch.Tensor | None) -> torch.Tensor | None:
            if stand_in is None or id(stand_in) in originals:
                results.append(None)
                return None if stand_in is None else originals[id(stand_in)][1]
            results.append(view := builder.result(stand_in.dtype, stand_in.shape, stand_in.stride()))
            self._unread.add(view.slot)
            return self._materialise(view, {})

        returned = tree_map_only((torch.Tensor, type(None)), real, predicted) if schema_of(op).returns else ()
        builder.steps.append(AtenCall(op, viewed_args, viewed_kwargs, tuple(results), on_device))
        return returned

    def _predict(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, dict[int, tuple[torch.Tensor, torch.Tensor]]]:
        """What the call returns for stand-ins of its tensors; and each stand-in with its tensor, by its id."""
        # torch's operators will run the backing's kernels, which decide their strides and side outputs.
        label = backing_of(self.device) if op.namespace == "aten" and not lacks_kernel(op.name()) else self.device
        originals = {}

        def stand_in(value: Any) -> Any:
            if isinstance(value, torch.device):
                return label
            if isinstance(value, torch.Generator):
                return None
            device = value.device if value.is_cpu else label
            made = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
            originals[id(made)] = made, value
            return made

        def call() -> Any:
            kinds = (torch.Tensor, torch.device, torch.Generator)
            stand_ins, keywords = tree_map_only(kinds, stand_in, (args, kwargs))
            return op(*stand_ins, **keywords)

        # An operator with no shape function is tried on zeros.
        self._fakes = self._fakes or new_fake_mode(allow_fallback_kernels=True)
        try:
            with outside_the_call(), self._fakes:
                return call(), originals
        except NEEDS_VALUES:
            raise HostNeedsValues from None
        except NoFakeKernel:
            raise NotImplementedError(f"{op.name()} cannot be captured until it has a fake kernel") from None


def _fills_storage(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes() and not may_overlap(tensor.shape, tensor.stride())


def _by_value_if_on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone() if tensor.is_cpu else tensor


def _is_only_owner(tensor: torch.Tensor) -> bool:
    """False for the host's memory and for borrowed memory, which others may read after this storage is gone."""
    return write_count(tensor) is not None


def _overlap(written: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> bool:
    storages = [identity_of(tensor.untyped_storage()) for tensor in tensors]
    return any(storages.count(identity_of(tensor.untyped_storage())) > 1 for tensor in written)

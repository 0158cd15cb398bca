"""Memory against pages that fault, so that an access one byte out of bounds ends the process."""

import ctypes
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from foothill.runtime.glue import native
from foothill.runtime.replay import Replay
from foothill.runtime.tape import AtenCall, Derive, KernelCall, Scope, SlotKind, Tape, TapeBuilder, View, span

_NO_ACCESS = 0
_POISON = 0xFF  # NaN in every float type, so that reading what nothing wrote shows too
_mprotect = ctypes.CDLL(None).mprotect


def guarded_bytes(count: int, at_end: bool) -> torch.Tensor:
    """The last byte, or the first, lies next to a guard page."""
    page, inside = mmap.PAGESIZE, -(-count // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, inside + 2 * page, mmap.MAP_PRIVATE)
    offset = page + (inside - count if at_end else 0)
    guarded = torch.frombuffer(memory, dtype=torch.uint8, count=count, offset=offset)
    for start in (0, page + inside):
        if _mprotect(ctypes.c_void_p(guarded.data_ptr() - offset + start), ctypes.c_size_t(page), _NO_ACCESS):
            raise OSError("mprotect failed")
    return guarded.fill_(_POISON)


def guarded_copy(tensor: torch.Tensor, at_end: bool) -> torch.Tensor:
    if not tensor.numel():
        return tensor
    memory = guarded_bytes(span(tensor.shape, tensor.stride()) * tensor.itemsize, at_end)
    return memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(tensor)


def guarded_on_npu(tensor: torch.Tensor, at_end: bool) -> torch.Tensor:
    return native().alias(guarded_copy(tensor, at_end), torch.device("npu", 0)) if tensor.numel() else tensor.npu()


def guarded_replay(tape: Tape, at_end: bool) -> Replay:
    """The tape on the CPU, with each temporary and each result against a guard page of its own."""
    builder = TapeBuilder()
    outputs = builder.inline(tape, [builder.input(view.dtype, view.shape, view.strides) for view in tape.inputs])
    for slot in {view.slot for view in _views([*builder.steps, *outputs])}:
        if slot.kind is SlotKind.FRESH and slot.nbytes:
            slot.kind, slot.tensor = SlotKind.CONSTANT, guarded_bytes(slot.nbytes, at_end)
    return Replay(builder.finish(outputs), "cpu")


def _views(items: Sequence[Any]) -> Iterator[View]:
    for item in items:
        if isinstance(item, View):
            yield item
        elif isinstance(item, KernelCall | AtenCall | Derive | Scope):
            yield from _views(list(vars(item).values()))
        elif isinstance(item, list | tuple | dict):
            yield from _views(list(item.values()) if isinstance(item, dict) else item)

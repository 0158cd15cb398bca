"""Plans for `clone` and `copy_` between tensors in base formats."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from foothill.device import views
from foothill.device.records import geometry_of, record_of
from foothill.device.views import Geometry
from foothill.runtime import backing
from foothill.runtime.glue import native
from foothill.runtime.internals import OpOverload
from foothill.runtime.plans import Plan, make_plan
from foothill.runtime.storage import backing_alias
from foothill.runtime.tape import AtenCall, Scope, TapeBuilder, View

CLONE, COPY = torch.ops.aten.clone.default, torch.ops.aten.copy_.default
# Below this many elements a generated kernel would not repay the time to plan it.
KERNEL_ELEMENTS = 4096


def plan_copy(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Plan | None:
    """None leaves the call to torch. Under the profiler there is always a plan, to carry the events."""
    source = args[0] if op is CLONE else args[1]
    if not isinstance(source, torch.Tensor) or not source.numel():
        return None
    if op is COPY and not is_simple_copy(args[0], source):
        return None
    profiling = native().profiling()
    if not profiling and _is_left_to_torch(args[0].numel()):
        return None
    target = args[0] if op is COPY else clone_layout(source, kwargs["memory_format"])
    if not profiling and _is_flat(source, target):
        return None
    events = name_events(source, target, new=op is CLONE)
    lowering = (
        functools.partial(_lower_clone, events, target.stride())
        if op is CLONE
        else functools.partial(_lower_copy, events)
    )
    return make_plan(op, lowering, args, kwargs)


def clone_layout(source: torch.Tensor, memory_format: torch.memory_format | None) -> torch.Tensor:
    """A CPU tensor, never touched, with the strides that torch gives a clone."""
    return torch.empty_like(backing_alias(source), device="cpu", memory_format=memory_format)


def name_events(source: torch.Tensor, target: torch.Tensor, new: bool, any_format: bool = True) -> tuple[str, ...]:
    """`target` is `new` in a clone. `any_format` is as for `views.name_copy`."""
    if not target.is_contiguous():
        return (views.PLAIN_COPY if _is_flat(source, target) else views.VIEW_COPY,)
    if not new:
        whole = not target.storage_offset() and target.shape == source.shape == record_of(target).sizes
        any_format = any_format and whole
    base = record_of(source).geometry
    return views.name_copy(geometry_of(backing_alias(source).expand(target.shape)), base, any_format)


@contextmanager
def named(tape: TapeBuilder, *events: str) -> Iterator[None]:
    """Puts the steps that the block adds inside profiler events, each within the one before."""
    first = len(tape.steps)
    yield
    for event in reversed(events):
        tape.steps[first:] = [Scope(event, tuple(tape.steps[first:]))]


def move(tape: TapeBuilder, source: View, target: View) -> None:
    """Copies between views of one type that do not overlap."""
    flat = source.shape == target.shape and source.strides == target.strides and _is_dense(target.shape, target.strides)
    if flat or _is_left_to_torch(target.numel):
        tape.steps.append(AtenCall(COPY, (target, source), {}, (None,)))
    else:
        from foothill.ops.copy import copy  # imports the kernel compiler, which activation must not

        copy(tape, source, target)


def _is_left_to_torch(elements: int) -> bool:
    return elements < KERNEL_ELEMENTS or backing.is_gpu()


def _lower_clone(events: Sequence[str], strides: Sequence[int], tape: TapeBuilder, source: View, **_: Any) -> View:
    return _lower_copy(events, tape, tape.empty(source.dtype, source.shape, strides), source)


def _lower_copy(events: Sequence[str], tape: TapeBuilder, target: View, source: View, *_: Any) -> View:
    with named(tape, *events):
        move(tape, source, target)
    return target


def is_simple_copy(target: torch.Tensor, source: torch.Tensor) -> bool:
    """On one device, with no cast, to a target whose elements are distinct. torch words the errors of the rest."""
    if (
        target.device != source.device
        or target.dtype != source.dtype
        or source.ndim > target.ndim
        or not target.numel()
    ):
        return False
    if any(size not in (1, wanted) for size, wanted in zip(source.shape[::-1], target.shape[::-1], strict=False)):
        return False
    reach = 0
    for stride, size in sorted(zip(target.stride(), target.shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += (size - 1) * stride
    return True


def _is_flat(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Whether the copy is of one run of bytes."""
    if source.shape != target.shape or not _is_dense(target.shape, target.stride()):
        return False
    return source.stride() == target.stride() or (source.is_contiguous() and target.is_contiguous())


def _is_dense(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    return Geometry.of(sizes, strides).by_falling_stride().is_contiguous()

"""Plans: the tapes that serve eager calls. The glue caches them, and `foothill.device.dispatch` answers its misses."""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from foothill.runtime.glue import native
from foothill.runtime.internals import (
    DispatchKey,
    DispatchKeySet,
    OpOverload,
    forcing_dispatch_keys,
    outside_device_name,
    schema_of,
    without_autocast,
    without_dispatch_modes,
    without_torch_function,
)
from foothill.runtime.schemas import leaves
from foothill.runtime.tape import Tape, TapeBuilder, View


class Trait(enum.IntFlag):
    """How the glue treats an operator. With none, it checks the devices and relabels at once."""

    DIRECT = 1  # torch's kernel gets the npu tensors as they are
    METADATA_ONLY = 2  # it touches no values, so formats and interceptors do not concern it
    MIXES_DEVICES = 4
    COMPOSITE = 8  # where it has no plan, it runs in pieces
    KEYED = 16  # calls go through the plan cache, by types, shapes, strides and all arguments but floats
    KEYED_BY_VALUES = 32  # floats too
    KEYED_BY_PLACE = 64  # and, under the profiler, each tensor's offset and its storage's record
    CUSTOM = 128  # where it has no plan, Python runs it
    WHOLE_ON_ONE_DEVICE = 256  # a composite is relabelled whole, unless it names another device
    WAITS = 512  # the host waits for the stream
    WAITS_FOR_MASK = 1024  # it waits if it is given a boolean tensor, or indices on the host
    PARTIAL = 2048  # it may touch only some elements of its arguments
    COPIES = 4096  # as `copy_` does, perhaps to or from the host
    ALLOCATES = 8192  # and touches no values
    WRITES_IN_TRAINING = 16384  # it writes no argument unless its `training` is true


WRITTEN_SHIFT = 15  # above its traits, an operator's description has a bit for each argument that it writes


class Route(enum.IntEnum):
    """The answer to a miss."""

    DEFAULT = 0
    TAPE = 1
    PYTHON = 2
    ONCE = 4  # added to another: do not remember the answer


class Sign(enum.IntFlag):
    """What makes the glue show a call to the card's rules. Each lower bit stands for the type with its number."""

    HIGH_RANK = 1 << 60
    CHANNELS_LAST = 1 << 61
    ALWAYS = 1 << 62


@dataclass(frozen=True)
class Plan:
    """`tape` takes the call's tensors in order. `returns` has one entry for each of the operator's results."""

    tape: Tape
    returns: tuple[Any, ...]


@dataclass(frozen=True)
class CustomOperator:
    lowering: Callable[..., Any] | None
    stepwise: Callable[..., Any]
    differentiable: bool


CUSTOM_OPERATORS: dict[OpOverload, CustomOperator] = {}


def serve(
    op: OpOverload, lowering: Callable[..., Any] | None, stepwise: Callable[..., Any], differentiable: bool = False
) -> None:
    """Serves an operator of ours on npu from the plan cache, from now on or once the device is activated.

    `lowering` is like those in `ops.registry`, and may raise. `stepwise` gets the real arguments when that returns
    NotImplemented or is None, when the tensors are not all on one npu, or when a written one overlaps another.

    For a `differentiable` operator, a call that needs a gradient goes to its own Autograd kernel, and no other does.
    """
    CUSTOM_OPERATORS[op] = CustomOperator(lowering, stepwise, differentiable)
    if outside_device_name() == "npu" and torch.accelerator.is_available():
        register_custom(op)


def register_custom(op: OpOverload) -> None:
    native().register_backend(op.name())
    if CUSTOM_OPERATORS[op].differentiable:
        native().register_autograd(op.name())


def make_plan(op: OpOverload, lowering: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Plan | None:
    """Runs `lowering` on views that stand for the call's tensors. None if it leaves the call to torch."""
    builder = TapeBuilder()

    def declare(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [declare(item) for item in value]
        return builder.input(value.dtype, value.shape, value.stride()) if isinstance(value, torch.Tensor) else value

    with outside_the_call():
        result = lowering(builder, *declare(args), **{name: declare(value) for name, value in kwargs.items()})
    if result is NotImplemented:
        return None
    returns = as_returns(op, result)
    return Plan(builder.finish([item for item in leaves(returns) if isinstance(item, View)]), returns)


def as_returns(op: OpOverload, result: Any) -> tuple[Any, ...]:
    count = len(schema_of(op).returns)
    returns = () if count == 0 else (result,) if count == 1 else tuple(result)
    if len(returns) != count:
        raise RuntimeError(f"{op.name()} returns {count} values, not {len(returns)}")
    return returns


@contextlib.contextmanager
def outside_the_call() -> Iterator[None]:
    """Planning may trace torch code, which must not meet the modes, autocast or dispatch state of the user's call."""
    included = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView)
    with (
        without_dispatch_modes(),
        without_torch_function(),
        torch.inference_mode(False),
        torch.no_grad(),
        forcing_dispatch_keys(included, DispatchKeySet(DispatchKey.Undefined)),
        without_autocast(),
    ):
        yield

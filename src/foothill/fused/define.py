"""The decorator that makes an operator of a composition: schema, eager kernel, fake kernel and gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from foothill.card import faults, rules
from foothill.fused.checks import OPERATOR
from foothill.fused.gradient import needs_gradient, run_with_gradient
from foothill.fused.schema import schema_of
from foothill.graph.trace import Placeholder
from foothill.ops.registry import COMPOSITIONS
from foothill.runtime import interception, plans
from foothill.runtime.internals import (
    DispatchKey,
    OpOverload,
    below_autograd,
    is_fake,
    replace_functional_value,
    without_autocast,
)
from foothill.runtime.registration import lasting_library
from foothill.runtime.tape import TapeBuilder

_Function = TypeVar("_Function", bound=Callable[..., Any])

# What a composition's steps depend on, besides the shapes and types of its tensors and its small arguments.
#   "shapes":  nothing else, so an eager call replays a plan, and graphs inline it.
#   "lengths": host lists of lengths. The same, with a plan for each set of lengths, but torch differentiates the
#              steps as they run, which keeps attention's statistics.
#   "values":  the values in a tensor, read through `host_values`, so graphs call it whole.
Depends = Literal["shapes", "lengths", "values"]


@dataclass(frozen=True)
class Operator:
    overload: OpOverload
    composition: Callable[..., Any]
    differentiable: bool
    depends: Depends


OPERATORS: dict[str, Operator] = {}  # by qualified name, such as "npu::npu_rms_norm"


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return lasting_library(namespace)


def fused_op(
    name: str | None = None,
    *,
    namespace: str = "npu",
    differentiable: bool = False,
    depends: Depends = "shapes",
    takes_cpu: bool = False,
    is_random: bool = False,
    autograd: Callable[..., Any] | Literal["steps"] | None = None,
) -> Callable[[_Function], _Function]:
    """Define `torch.ops.<namespace>.<name>` by a function over tensors, whose annotations give the schema.

    The function is returned as it is, for other compositions to call. `name` defaults to the function's.
    A call that needs a gradient saves its inputs and computes again from them. `autograd` serves such calls instead:
    a function, or "steps" for torch to differentiate the composition as it runs.
    """

    def define(function: _Function) -> _Function:
        full_name = name or function.__name__
        packet_name, _, overload_name = full_name.partition(".")
        library = _library(namespace)
        if differentiable and depends == "shapes" and "list[Tensor]" in str(function.__annotations__):
            raise TypeError(f"{full_name} cannot have a gradient: it takes or returns a list of tensors")
        tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.nondeterministic_seeded] * is_random]
        library.define(full_name + schema_of(function), tags=tags)
        overload = getattr(getattr(getattr(torch.ops, namespace), packet_name), overload_name or "default")
        composition = _with_card_conventions(packet_name, function)
        operator = OPERATORS[f"{namespace}::{full_name}"] = Operator(overload, composition, differentiable, depends)

        run = functools.partial(_run_stepwise, operator)
        if any("HostTensor" in annotation for annotation in function.__annotations__.values()):
            torch.library.register_fake(overload, composition, lib=library)  # slower to register, but mixes devices
        else:
            library.impl(full_name, composition, "Meta")
        library.impl(full_name, composition if takes_cpu else run, "CPU")
        if differentiable:
            library.impl(full_name, functools.partial(_run_under_autograd, operator, autograd), "Autograd")
        if _returns_arguments(function):  # AOTAutograd can functionalise only their pieces
            overload.py_impl(DispatchKey.CompositeImplicitAutograd)(composition)
        if packet_name.endswith("_"):
            library.impl(full_name, functools.partial(_run_functional, namespace, packet_name[:-1]), "Functionalize")
        lowering = None if depends == "values" else functools.partial(_lower, operator)
        plans.serve(overload, lowering, run, differentiable)
        if depends != "values":
            COMPOSITIONS[overload] = composition
        return function

    return define


def has_values(tensor: Tensor) -> bool:
    """False in a fake kernel, and while a graph is traced."""
    return not (tensor.is_meta or isinstance(tensor, Placeholder) or is_fake(tensor))


def host_values(tensor: Tensor) -> list[Any]:
    """A tensor's values, for `depends="values"`. The fake kernel sees none, so allocate results before the loop."""
    return tensor.tolist() if has_values(tensor) else []


def _returns_arguments(function: Callable[..., Any]) -> bool:
    return any(kind in function.__annotations__["return"] for kind in ("Written", "Given"))


def _with_card_conventions(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The card's results are contiguous and ignore autocast, and its errors name the operator."""
    returns_arguments = _returns_arguments(function)

    @functools.wraps(function)
    def composition(*args: Any, **kwargs: Any) -> Any:
        token = OPERATOR.set(name)
        try:
            with without_autocast():
                result = function(*args, **kwargs)
        finally:
            OPERATOR.reset(token)
        if result is None or returns_arguments:
            return result
        if isinstance(result, Tensor):
            return result.contiguous()
        return type(result)(item.contiguous() if isinstance(item, Tensor) else item for item in result)

    return composition


def _lower(operator: Operator, tape: TapeBuilder, /, *args: Any, **kwargs: Any) -> Any:
    from foothill.graph.composition import lower_composition  # the compiler loads when it is first needed

    return lower_composition(tape, operator.composition, args, kwargs)


def _named_tensors(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    annotations = operator.composition.__annotations__
    for name, value in (*zip(annotations, args, strict=False), *kwargs.items()):
        for item in value if isinstance(value, list) else (value,):
            if isinstance(item, Tensor) and not annotations[name].startswith("HostTensor"):
                yield name, item


def _run_stepwise(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    first = None
    for name, tensor in _named_tensors(operator, args, kwargs):
        if tensor.is_cpu:
            what = f"Could not run '{operator.overload.name()}' with arguments from the 'CPU' backend"
            faults.report(
                rules.FUSED_ON_CPU, f"{what}: {name} must be on an npu device", error=faults.CardNotImplementedError
            )
            break
        first = first or tensor.device
        if tensor.device != first:
            raise RuntimeError(f"{operator.overload.name()}: {name} is on {tensor.device}, but expected on {first}")
    return operator.composition(*args, **kwargs)


def _run_functional(namespace: str, name: str, target: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """Under `torch.func.functionalize`, an in-place operator becomes the one without its underscore."""
    result = getattr(getattr(torch.ops, namespace), name)(target, *args, **kwargs)
    replace_functional_value(target, result)
    return target


def _cannot_trace(name: str, *args: Any, **kwargs: Any) -> Any:
    raise RuntimeError(f"the gradient of {name} depends on values, so call it outside the compiled function")


def _run_under_autograd(operator: Operator, custom: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not needs_gradient(args, kwargs):
        with below_autograd():
            return operator.overload(*args, **kwargs)
    if callable(custom):
        return custom(*args, **kwargs)
    if operator.depends == "values" and not all(has_values(t) for _, t in _named_tensors(operator, args, kwargs)):
        refusal = functools.partial(_cannot_trace, operator.overload.name())
        return run_with_gradient(operator.overload, refusal, args, kwargs)
    if operator.depends == "shapes" and custom is None:
        return run_with_gradient(operator.overload, operator.composition, args, kwargs)
    with interception.internal(interception.HiddenFrom.RULES):
        return _run_stepwise(operator, *args, **kwargs)

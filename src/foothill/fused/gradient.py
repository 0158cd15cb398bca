"""The gradient of a fused operator is that of its composition, computed again from the inputs and fused in turn."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foothill.runtime.internals import any_requires_grad, below_autograd, dispatch_mode_count
from foothill.runtime.plans import outside_the_call
from foothill.runtime.replay import Replay, Selector
from foothill.runtime.tape import TapeBuilder

_TENSOR = object()


def needs_gradient(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return torch.is_grad_enabled() and any_requires_grad(*args, **kwargs)


class _Call(NamedTuple):
    """A call without its tensors. It is hashable."""

    values: tuple[Any, ...]
    keywords: tuple[str, ...]  # of the last values

    def make(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        pending = iter(tensors)
        values = [next(pending) if v is _TENSOR else list(v) if isinstance(v, tuple) else v for v in self.values]
        count = len(values) - len(self.keywords)
        return function(*values[:count], **dict(zip(self.keywords, values[count:], strict=True)))


class _Derivative(NamedTuple):
    composition: Callable[..., Any]
    call: _Call
    wanted: tuple[bool, ...]  # for each input
    seeded: tuple[bool, ...]  # for each output

    def compute(self, *tensors: Tensor, create_graph: bool = False) -> list[Tensor]:
        """From the inputs and then the given gradients of outputs, the wanted gradients."""
        inputs, seeds = tensors[: len(self.wanted)], tensors[len(self.wanted) :]
        with torch.enable_grad():
            # An alias of each input keeps a tensor that was passed twice from being counted twice.
            inputs = tuple(
                tensor.view_as(tensor) if create_graph else tensor.detach().requires_grad_(wanted)
                for tensor, wanted in zip(inputs, self.wanted, strict=True)
            )
            result = self.call.make(self.composition, inputs)
        outputs = _chosen([result] if isinstance(result, Tensor) else result, self.seeded)
        pairs = [(output, seed) for output, seed in zip(outputs, seeds, strict=True) if output.requires_grad]
        learned = _chosen(inputs, self.wanted)
        if not pairs:
            return [torch.zeros_like(tensor) for tensor in learned]
        outputs, used = zip(*pairs, strict=True)  # type: ignore[assignment]
        return list(torch.autograd.grad(outputs, learned, used, create_graph=create_graph, materialize_grads=True))


def _chosen(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def _plan(derivative: _Derivative, *tensors: Tensor) -> Callable[..., Any]:
    from foothill.graph.composition import lower_composition  # the compiler loads when it is first needed
    from foothill.kernel.target import for_device

    tape = TapeBuilder()
    views = [tape.input(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]
    with outside_the_call(), for_device(tensors[0].device):
        results = lower_composition(tape, derivative.compute, views, {})
    return derivative.compute if results is NotImplemented else Replay(tape.finish(results), tensors[0].device)


@functools.cache
def _planned() -> Selector:
    return Selector(_plan, capacity=512)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Callable[..., Any], composition: Any, call: _Call, *tensors: Tensor) -> Any:
        ctx.composition, ctx.call = composition, call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        with below_autograd():
            return call.make(operator, tensors)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted, seeded = ctx.needs_input_grad[3:], tuple(seed is not None for seed in seeds)
        derivative = _Derivative(ctx.composition, ctx.call, wanted, seeded)
        tensors = *ctx.saved_tensors, *_chosen(seeds, seeded)
        is_eager = all(type(t) in (Tensor, torch.nn.Parameter) and t.device.type == "npu" for t in tensors)
        if is_eager and not torch.is_grad_enabled() and not dispatch_mode_count():
            grads = iter(_planned()(derivative, *tensors))
        else:
            grads = iter(derivative.compute(*tensors, create_graph=torch.is_grad_enabled()))
        return None, None, None, *(next(grads) if flag else None for flag in wanted)


def run_with_gradient(
    operator: Callable[..., Any], composition: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run the operator's own kernel, so that the bits are those of inference, and save the inputs alone."""
    values = (*args, *kwargs.values())
    call = _Call(
        tuple(_TENSOR if isinstance(v, Tensor) else tuple(v) if isinstance(v, list) else v for v in values),
        tuple(kwargs),
    )
    return _Recompute.apply(operator, composition, call, *(value for value in values if isinstance(value, Tensor)))

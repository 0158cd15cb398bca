"""The gradient of a fused operator is that of its composition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


def needs_gradient(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args, **kwargs)


def run_with_gradient(
    operator: Callable[..., Any], composition: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run the fused kernel, so that the bits are those of inference, and save the inputs alone."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    tensors = [leaves[place] for place in places]
    others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def call(function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        filled = list(others)
        for place, tensor in zip(places, tensors, strict=True):
            filled[place] = tensor
        args, kwargs = pytree.tree_unflatten(filled, structure)
        return function(*args, **kwargs)

    return _Recompute.apply(lambda inputs: call(operator, inputs), lambda inputs: call(composition, inputs), *tensors)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: Callable[..., Any], composition: Callable[..., Any], *tensors: Tensor) -> Any:
        ctx.composition = composition
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        with torch._C._AutoDispatchBelowAutograd():
            return fused(tensors)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        higher_order = torch.is_grad_enabled()
        with torch.enable_grad():
            # A view of each input keeps a tensor that was passed twice from being counted twice.
            inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            outputs = pytree.tree_leaves(ctx.composition(inputs))
        used = [
            pair for pair in zip(outputs, output_grads, strict=True) if pair[1] is not None and pair[0].requires_grad
        ]
        if not used:
            return (None,) * (2 + len(inputs))
        wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
        results, seeds = zip(*used, strict=True)
        grads = iter(torch.autograd.grad(results, wanted, seeds, allow_unused=True, create_graph=higher_order))
        return None, None, *(next(grads) if need else None for need in needed)

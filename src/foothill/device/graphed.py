"""Runs a callable's forward and backward passes as two captured graphs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from foothill.runtime.internals import has_hooks, tree_flatten, tree_leaves, tree_unflatten

# Captures what the function that it is given does, and returns the function that replays it.
Capture = Callable[[Callable[[], None]], Callable[[], None]]


class GraphedCall:
    """Takes and returns what the callable does. Each call overwrites the results of the last, as on the card."""

    outputs: list[torch.Tensor]
    output_gradients: list[torch.Tensor]

    def __init__(
        self,
        function: Callable[..., Any],
        samples: tuple[Any, ...],
        capture: Capture,
        warmups: int,
        allow_unused: bool,
    ) -> None:
        self.arguments = tree_leaves(samples)
        if not all(isinstance(argument, torch.Tensor) for argument in self.arguments):
            raise TypeError("sample_args must hold only tensors")
        self.parameters = _parameters(function)
        self.inputs = [*self.arguments, *self.parameters]
        self.allow_unused = allow_unused

        def warm_up() -> None:
            outputs = tree_leaves(function(*samples))
            self._gradients(outputs, [torch.zeros_like(output) for output in outputs])

        def forward() -> None:
            self.outputs, self.structure = tree_flatten(function(*samples))

        def backward() -> None:
            self.input_gradients = self._gradients(self.outputs, self.output_gradients)

        for _ in range(warmups):
            warm_up()
        self.forward = capture(forward)
        self.output_gradients = [torch.zeros_like(output) for output in self.outputs]
        self.backward = capture(backward)
        self.differentiable = [output.requires_grad for output in self.outputs]
        self.outputs = [output.detach() for output in self.outputs]

    def __call__(self, *args: Any) -> Any:
        given = tree_leaves(args)
        if [value.shape for value in given] != [sample.shape for sample in self.arguments]:
            raise ValueError(
                f"the graph was captured for shapes {[tuple(sample.shape) for sample in self.arguments]}, "
                f"not {[tuple(value.shape) for value in given]}"
            )
        return tree_unflatten(_Replay.apply(self, *given, *self.parameters), self.structure)

    def _gradients(self, outputs: Sequence[torch.Tensor], seeds: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        sources = [index for index, output in enumerate(outputs) if output.requires_grad]
        targets = [tensor for tensor in self.inputs if tensor.requires_grad]
        if not sources or not targets:
            return [None] * len(self.inputs)
        found = iter(
            torch.autograd.grad(
                [outputs[index] for index in sources],
                targets,
                [seeds[index] for index in sources],
                allow_unused=self.allow_unused,
            )
        )
        return [next(found) if tensor.requires_grad else None for tensor in self.inputs]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: GraphedCall, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.call = call
        _fill(call.arguments, inputs)
        call.forward()
        outputs = tuple(output.detach() for output in call.outputs)
        ctx.mark_non_differentiable(
            *(out for out, wanted in zip(outputs, call.differentiable, strict=True) if not wanted)
        )
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _fill(ctx.call.output_gradients, gradients)
        ctx.call.backward()
        # Not detached: autograd copies a gradient that others refer to, where it would keep an alias as `.grad`.
        return None, *ctx.call.input_gradients


def _fill(buffers: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    for buffer, value in zip(buffers, values, strict=False):
        if buffer.data_ptr() != value.data_ptr():
            buffer.copy_(value)


def _parameters(function: Callable[..., Any]) -> list[torch.Tensor]:
    if not isinstance(function, torch.nn.Module):
        return []
    if has_hooks(function):
        raise RuntimeError("a module must have no hooks when it is graphed; register them afterwards")
    if any(buffer.requires_grad for buffer in function.buffers()):
        raise RuntimeError("the buffers of a graphed module must not require gradients")
    return list(function.parameters())

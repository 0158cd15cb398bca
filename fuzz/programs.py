"""A program is its inputs and lines of Python over them.

A name says how a value is judged. Inputs (x) and exact values (t) hold small whole numbers, NaN or infinities, which
every type computes exactly, so any difference is a fault. Rounded values (r) get a tolerance.
"""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fuzz import pypto_on_torch

Place = Callable[[torch.Tensor], torch.Tensor]
Function = Callable[..., tuple[torch.Tensor, ...]]


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]  # of its axes in memory
    step: int  # between neighbours on the innermost of them
    seed: int
    density: float = 1.0  # factors are sparse, which keeps sums small
    has_specials: bool = False
    is_parameter: bool = False

    def contiguous(self) -> "Input":
        return self._replace(order=tuple(range(len(self.shape))), step=1)

    def make(self, place: Place = lambda x: x) -> torch.Tensor:
        """`place` moves the dense tensor that the input is a view of."""
        generator = torch.Generator().manual_seed(self.seed)
        shape = [self.shape[axis] for axis in self.order]
        shape[-1:] = [size * self.step for size in shape[-1:]]
        dense = torch.randint(-2, 3, shape, generator=generator, dtype=torch.int8)
        if self.density < 1:
            dense *= torch.rand(shape, generator=generator) < self.density
        dense = dense.to(self.dtype)
        if self.has_specials and self.dtype.is_floating_point and dense.numel():
            spots = torch.randint(dense.numel(), (3,), generator=generator)
            dense.view(-1)[spots] = torch.tensor([math.nan, math.inf, -math.inf], dtype=self.dtype)
        placed = place(dense)
        spaced = placed[..., self.step - 1 :: self.step] if shape else placed
        tensor = spaced.permute([self.order.index(axis) for axis in range(len(shape))])
        return torch.nn.Parameter(tensor, requires_grad=False) if self.is_parameter else tensor


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    lines: tuple[str, ...]
    outputs: tuple[str, ...]
    differentiates: bool = False

    @property
    def parameters(self) -> list[str]:
        return [f"x{number}" for number in range(len(self.inputs))]

    @property
    def source(self) -> str:
        body = "\n".join([*self.lines, f"return ({''.join(f'{name}, ' for name in self.outputs)})"])
        return f"def program({', '.join(self.parameters)}):\n{body}".replace("\n", "\n    ")

    def function(self, **modules: Any) -> Function:
        scope = {"torch": torch, "F": F, "inf": math.inf, **modules}
        exec(self.source, scope)
        return scope["program"]

    def tensors(self, place: Place = lambda x: x) -> list[torch.Tensor]:
        made = [described.make(place) for described in self.inputs]
        return [x.detach().requires_grad_(x.is_floating_point()) for x in made] if self.differentiates else made

    def results(self, outputs: tuple[torch.Tensor, ...], inputs: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        """All that is judged after a call: the outputs, the inputs as they are now, and their gradients."""
        found = dict(zip([*self.outputs, *self.parameters], [*outputs, *inputs], strict=True))
        if self.differentiates:
            ends = [output for output in outputs if output.requires_grad]
            leaves = {name: x for name, x in zip(self.parameters, inputs, strict=True) if x.requires_grad}
            gradients = torch.autograd.grad(ends, leaves, list(map(_slope, ends)), materialize_grads=True)
            found |= {f"gradient of {name}": gradient for name, gradient in gradients.items()}
        return {name: tensor.detach() for name, tensor in found.items()}

    def __str__(self) -> str:
        return "\n".join([*map(str, self.inputs), self.source])


def _slope(output: torch.Tensor) -> torch.Tensor:
    return (torch.arange(output.numel()) % 7 % 4 - 1).view(output.shape).to(output.device, output.dtype)


def is_rounded(name: str) -> bool:
    return name[0] not in "xt"


def target_of(line: str) -> str | None:
    """The value that a line makes. None for a write in place."""
    found = re.match(r"(\w+) = ", line)
    return found[1] if found else None


def operands_of(line: str) -> list[str]:
    return sorted(set(re.findall(r"\b[xtr]\d+\b", line)) - {target_of(line)})


def execute(line: str, values: dict[str, torch.Tensor]) -> torch.Tensor | None:
    """Run a line with torch alone, and return the value that it makes."""
    scope = {"torch": torch, "F": F, "inf": math.inf, "pypto": pypto_on_torch, **values}
    exec(_compiled(line), scope)
    return scope.get(target_of(line))


@functools.lru_cache(256)
def _compiled(line: str) -> CodeType:
    return compile(pypto_on_torch.with_python_conditions(line), "<program>", "exec")

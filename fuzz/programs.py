"""Random torch programs, as lines of Python.

Values stay small whole numbers, NaN or infinite, so every type computes them exactly and any difference is a fault.
Operators that round come last, and nothing reads their results.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

DTYPES = (torch.float32,) * 4 + (torch.float16, torch.bfloat16) * 2 + (torch.int64, torch.int32, torch.bool)
SIZES = (1, 2, 3, 4, 5, 8, 16, 17, 33, 64, 70, 130)
LARGEST_VALUE = 64  # sums of a few stay exact in bfloat16
MOST_ELEMENTS = 60_000


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]  # of its axes in memory
    step: int  # between neighbours on the innermost of them
    has_specials: bool

    def make(self, seed: int, place: Callable[[torch.Tensor], torch.Tensor] = lambda x: x) -> torch.Tensor:
        """`place` moves the dense tensor that the input is a view of."""
        generator = torch.Generator().manual_seed(seed)
        shape = [self.shape[axis] for axis in self.order]
        dense = torch.randint(-2, 3, [*shape[:-1], shape[-1] * self.step] if shape else [], generator=generator).float()
        if self.has_specials and self.dtype.is_floating_point and dense.numel():
            spots = torch.randint(dense.numel(), (3,), generator=generator)
            dense.view(-1)[spots] = torch.tensor([math.nan, math.inf, -math.inf])
        placed = place(dense.to(self.dtype))
        spaced = placed[..., self.step - 1 :: self.step] if shape else placed
        return spaced.permute([self.order.index(axis) for axis in range(len(shape))])


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    lines: tuple[str, ...]
    outputs: tuple[str, ...]  # a name that starts with r holds rounded values

    @property
    def source(self) -> str:
        parameters = ", ".join(f"x{number}" for number in range(len(self.inputs)))
        body = [*self.lines, f"return ({''.join(f'{name}, ' for name in self.outputs)})"]
        return "\n    ".join([f"def program({parameters}):", *body])

    def function(self) -> Callable[..., tuple[torch.Tensor, ...]]:
        scope = {"torch": torch, "F": F}
        exec(self.source, scope)
        return scope["program"]

    def __str__(self) -> str:
        return "\n".join([*map(str, self.inputs), self.source])


def generate(seed: int) -> Program:
    rng = random.Random(seed)
    shape = _shape(rng)
    inputs = tuple(_input(rng, shape) for _ in range(rng.randint(1, 3)))
    program = Program(inputs, (), tuple(f"x{number}" for number in range(len(inputs))))
    values = dict(zip(program.outputs, _run(program), strict=True))
    wanted = rng.randint(2, 12)
    for number in range(4 * wanted):
        is_last = len(program.lines) >= wanted - 1
        name = f"{'r' if is_last and rng.random() < 0.5 else 't'}{number}"
        longer = Program(inputs, (*program.lines, _Writer(rng, values).line(name)), program.outputs)
        if longer.lines[-1].startswith(f"{name} ="):
            longer = Program(inputs, longer.lines, (*program.outputs, name))
        try:
            results = dict(zip(longer.outputs, _run(longer), strict=True))
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        if "interpolate" in longer.lines[-1] and not results[name].numel():
            continue  # torch cannot trace that
        if all(_is_tame(value) or name.startswith("r") for name, value in results.items()):
            program, values = longer, results
            if is_last:
                break
    *earlier, last = program.outputs
    return Program(inputs, program.lines, (*(name for name in earlier if rng.random() < 0.3), last))


def _run(program: Program) -> tuple[torch.Tensor, ...]:
    return program.function()(*(described.make(number) for number, described in enumerate(program.inputs)))


def _is_tame(value: torch.Tensor) -> bool:
    finite = value.double().nan_to_num(0, 0, 0)
    return value.numel() <= MOST_ELEMENTS and value.ndim <= 6 and bool((finite.abs() <= LARGEST_VALUE).all())


def _shape(rng: random.Random) -> tuple[int, ...]:
    while math.prod(shape := [rng.choice(SIZES) for _ in range(rng.randint(1, 4))]) > MOST_ELEMENTS // 2:
        pass
    if rng.random() < 0.03:
        shape[rng.randrange(len(shape))] = 0
    return tuple(shape)


def _input(rng: random.Random, shape: tuple[int, ...]) -> Input:
    if rng.random() < 0.25:
        shape = tuple(rng.choice([size, size, 1]) for size in shape[rng.randint(0, len(shape)) :])
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
    return Input(shape, rng.choice(DTYPES), tuple(order), rng.choice([1] * 6 + [2, 3]), rng.random() < 0.15)


class _Writer:
    """Writes one line over the values so far. It may be one that torch refuses."""

    def __init__(self, rng: random.Random, values: dict[str, torch.Tensor]) -> None:
        self.rng = rng
        self.x = rng.choice([*values, *list(values)[-2:] * 3])
        self.tensor = values[self.x]
        self.y = rng.choice([name for name, other in values.items() if other.shape == self.tensor.shape] + [*values])
        self.shares = values[self.y].untyped_storage().data_ptr() == self.tensor.untyped_storage().data_ptr()
        self.axis = rng.randrange(max(self.tensor.ndim, 1))
        self.size = self.tensor.shape[self.axis] if self.tensor.ndim else 1

    def line(self, name: str) -> str:
        if name.startswith("r"):
            return f"{name} = {self.rounding()}"
        kinds = (
            [self.view] * 3 + [self.pointwise] * 3 + [self.reduction, self.move, self.move, self.product, self.write]
        )
        kind = self.rng.choice(kinds)
        return kind() if kind == self.write else f"{name} = {kind()}"

    def part(self) -> str:
        start = self.rng.randrange(self.size // 2 + 1)
        stop, step = self.rng.randint(start, self.size) or self.size, self.rng.choice([1, 1, 2, 3])
        return f"{self.x}[{':, ' * self.axis}{start}:{stop}:{step}]"

    def view(self) -> str:
        x, axis, rng, rank = self.x, self.axis, self.rng, self.tensor.ndim
        factor = rng.choice([n for n in range(1, self.size + 1) if self.size % n == 0] or [1])
        return rng.choice(
            [
                self.part(),
                f"{x}.permute({rng.sample(range(rank), rank)})",
                f"{x}.unflatten({axis}, ({factor}, -1))",
                f"{x}.flatten({axis})",
                f"{x}.reshape({self.tensor.shape[::-1]})",
                f"{x}.select({axis}, {rng.randrange(max(self.size, 1))})",
                f"{x}.unsqueeze({axis})",
                f"{x}.expand(2, *{x}.shape)",
                f"{x}.chunk(2, {axis})[-1]",
                f"{x}.diagonal()",
                f"{x}.unfold({axis}, 2, {rng.choice([1, 2])})",
            ]
        )

    def pointwise(self) -> str:
        x, y, rng = self.x, self.y, self.rng
        return rng.choice(
            [
                *(f"{x} {operator} {rng.choice([y, y, 2, -1, 2.0])}" for operator in ("+", "-", "*", "<", "==", "&")),
                *(f"{x}.{method}()" for method in ("neg", "abs", "relu", "sign", "square", "clone", "contiguous")),
                *(f"{x}.{method}()" for method in ("isnan", "logical_not", "float", "half", "bfloat16", "bool")),
                f"torch.{rng.choice(['maximum', 'minimum'])}({x}, {y})",
                f"torch.where({x} > 0, {y}, {rng.choice([x, 3])})",
                f"torch.add({x}, {y}, alpha=2)",
                f"{x}.masked_fill({y} < 1, {rng.choice([1, 'float(' + repr('-inf') + ')'])})",
                f"{x}.clamp(-1, 2)",
                f"{x}.nan_to_num(1, 2, 3).{rng.choice(['int', 'long'])}()",
                f"{x} {rng.choice(['//', '%'])} {rng.choice([2, 3, -2])}",
                f"{x} + torch.arange({x}.shape[-1], device={x}.device) % 3",
            ]
        )

    def reduction(self) -> str:
        rng, rank = self.rng, self.tensor.ndim
        axes = rng.sample(range(rank), rng.randint(min(rank, 1), rank))
        return rng.choice(
            [
                *(f"{self.x}.{method}({axes}, {rng.random() < 0.6})" for method in ("sum", "amax", "amin", "any")),
                *(f"{self.x}.{method}({self.axis})" for method in ("argmax", "cumsum", "all")),
                f"{self.x}.max({self.axis})[{rng.randrange(2)}]",
            ]
        )

    def move(self) -> str:
        x, y, axis, rng = self.x, self.y, self.axis, self.rng
        return rng.choice(
            [
                f"torch.cat([{x}, {y}, {self.part()}], {axis})",
                f"torch.stack([{x}, {y}], {rng.choice([axis, -1])})",
                f"{x}.flip({axis})",
                f"{x}.roll({rng.randint(-5, 5)}, {axis})",
                f"F.pad({x}, {[rng.randint(-1, 3) for _ in range(rng.choice([2, 4]))]}, value=1)",
                f"{x}.repeat({[rng.choice([1, 1, 2]) for _ in self.tensor.shape]})",
                f"{x}.repeat_interleave(2, {axis})",
                f"{x}.index_select({axis}, torch.arange(9, device={x}.device) * 7 % {self.size})",
                f"{x}.gather({axis}, ({y} > 0).long())",
                f"{x}.{rng.choice(['tril', 'triu'])}({rng.randint(-1, 1)})",
                f"F.interpolate({x}, scale_factor=2)",
            ]
        )

    def product(self) -> str:
        x, y, rng = self.x, self.y, self.rng
        side, options = rng.choice([1, 2, 3]), f"stride={rng.choice([1, 1, 2])}, padding={rng.randrange(2)}"
        # Sparse factors keep the sums small.
        sparse = f"({y} == 2).to({x}.dtype)"
        filters = f"{sparse}.flatten().repeat(3 * {x}.shape[1] * {side**2})[: 3 * {x}.shape[1] * {side**2}]"
        return rng.choice(
            [
                f"{x} @ {sparse}.mT",
                f"{x}.mT @ {sparse}",
                f"F.linear({x}, {sparse}.flatten(0, -2)[:19]).relu()",
                f"F.conv2d({x}, {filters}.view(3, -1, {side}, {side}), {options})",
            ]
        )

    def write(self) -> str:
        target = self.rng.choice([self.x, self.part()])
        apart = (
            0 not in self.tensor.stride()
            and self.tensor.numel() * self.tensor.itemsize <= self.tensor.untyped_storage().nbytes()
        )
        if not apart or len(set(self.tensor.stride())) < self.tensor.ndim:
            return "raise ValueError"  # torch leaves a write to overlapping elements undefined
        source = f"{self.y}.clone()" if self.shares else self.y
        calls = ["mul_(2)", "fill_(1)", "relu_()", "neg_()", f"add_({source})", f"copy_({source})"]
        return f"{target}.{self.rng.choice([*calls, f'masked_fill_({self.y} > 0, 0)'])}"

    def rounding(self) -> str:
        x, y, axis = self.x, self.y, self.axis
        return self.rng.choice(
            [
                *(f"{x}.{method}()" for method in ("tanh", "sigmoid", "sin", "erf", "sqrt", "log1p", "reciprocal")),
                *(f"F.{name}({x})" for name in ("gelu", "silu", "softplus")),
                *(f"{x}.{method}({axis})" for method in ("softmax", "log_softmax", "mean", "var", "logsumexp")),
                f"{x} / {y}",
                f"F.layer_norm({x}, {x}.shape[{axis}:], eps=0.5)",
                f"F.rms_norm({x}, {x}.shape[{axis}:], eps=0.5)",
                f"F.group_norm({x}, 1, eps=0.5)",
                f"F.interpolate({x}, scale_factor=1.5, mode='bilinear')",
            ]
        )

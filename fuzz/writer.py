"""What the writers of torch lines and of pypto lines share: picking operands, and asking for new inputs."""

import random
from collections.abc import Callable, Sequence

import torch

from fuzz.programs import Input

FLOATS = (torch.float32, torch.float32, torch.float16, torch.bfloat16)
SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 24, 33, 48, 64, 70, 130)


def describe(rng: random.Random, shape: Sequence[int], dtype: torch.dtype, **others: float) -> Input:
    """An input with a random layout."""
    axes = range(len(shape))
    order = rng.choices([axes, rng.sample(axes, len(axes)), [*axes[:1], *axes[2:], *axes[1:2]]], [7, 2, 1])[0]
    return Input(tuple(shape), dtype, tuple(order), rng.choice([1] * 8 + [2, 3]), rng.getrandbits(31), **others)


class Writer:
    """Writes one line over `values`, in which OUT names the result. It may be one that torch refuses."""

    # Kinds of line, by their methods' names.
    WEIGHTS: dict[str, float]
    ROUNDING: frozenset[str]  # the result is never taken to be exact
    SHARP: frozenset[str]  # a small error in an operand could make a large one, so operands must be exact
    KINKED: frozenset[str] = frozenset()  # the same goes for the gradient

    def __init__(self, rng: random.Random, values: dict[str, torch.Tensor], input_count: int) -> None:
        self.rng, self.values = rng, values
        self.new_inputs: list[Input] = []
        self.rounds = False
        self._input_count = input_count
        self.x = rng.choice([*values, *list(values)[-1:] * 2 * len(values)])
        self.tensor = values[self.x]
        self.shape, self.rank, self.dtype = tuple(self.tensor.shape), self.tensor.ndim, self.tensor.dtype
        self.y = rng.choice([name for name in values if values[name].shape == self.shape] * 2 + [*values])
        self.axis = rng.choice([rng.randrange(max(self.rank, 1)), max(self.rank - 1, 0)])
        self.size = self.shape[self.axis] if self.rank else 1

    def line(self, kind: str) -> str:
        self.rounds = kind in self.ROUNDING
        text = getattr(self, kind)()
        return text if kind == "write" or text.startswith("OUT =") else f"OUT = {text}"

    def pick(self, *options: str | Callable[[], str]) -> str:
        """An option that asks for inputs is a function, so that only the chosen one does."""
        chosen = self.rng.choice(options)
        return chosen if isinstance(chosen, str) else chosen()

    def fresh(self, *shape: int, dtype: torch.dtype | None = None, depth: int = 1) -> str:
        """A new input. `depth` of its elements will be multiplied and summed."""
        dtype = dtype or self.dtype
        is_parameter = dtype.is_floating_point and self.rng.random() < 0.5
        density = min(1, 24 / max(depth, 1))
        described = describe(self.rng, shape, dtype, density=density, is_parameter=is_parameter)
        # Each mix of layouts is another large kernel to compile, and weights are seldom strided.
        self.new_inputs.append(described.contiguous() if self.rng.random() < 0.8 else described)
        return f"x{self._input_count + len(self.new_inputs) - 1}"

    def maybe_fresh(self, *shape: int) -> str:
        return self.fresh(*shape) if self.rng.random() < 0.6 else "None"

    def need(self, condition: object) -> None:
        if not condition:
            raise ValueError("this kind of line does not suit its operand")

    def divisor(self, size: int) -> int:
        return self.rng.choice([count for count in range(1, min(size, 130) + 1) if size % count == 0] or [1])

    def flag(self) -> bool:
        return self.rng.random() < 0.5

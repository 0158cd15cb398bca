"""Grows a program line by line, and keeps the lines that torch runs and whose results can be judged."""

import dataclasses
import math
import operator
import random

import torch

from fuzz.programs import Input, Program, execute, is_rounded, operands_of, target_of
from fuzz.reference import on_cpu
from fuzz.writer import FLOATS, SIZES, Writer, describe

DTYPES = FLOATS * 4 + (torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)
LONG_SIZES = (257, 1100, 4100, 33_000)  # past the lengths at which rows and columns are cut up
MOST_ELEMENTS = 300_000
LARGEST_EXACT = {torch.bfloat16: 64}  # a sum of a few is still exact
LARGEST_OPERAND = 512
EMPTY_IN_SOME_TYPES = ("interpolate", "conv_transpose")  # for others, torch refuses an empty result
REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, AttributeError, AssertionError, NameError)


class _Draft:
    def __init__(self, inputs: list[Input], differentiates: bool) -> None:
        self.inputs, self.differentiates = inputs, differentiates
        self.lines: list[str] = []
        self.values: dict[str, torch.Tensor] = {}
        self._run_again()

    def _run_again(self) -> None:
        self.values = {f"x{number}": described.make() for number, described in enumerate(self.inputs)}
        for line in self.lines:
            if (result := execute(line, self.values)) is not None:
                self.values[target_of(line)] = result

    def extend(self, rng: random.Random, writer_type: type[Writer]) -> None:
        """Try one more line."""
        (kind,) = rng.choices(list(writer_type.WEIGHTS), list(writer_type.WEIGHTS.values()))
        is_sharp = kind in writer_type.SHARP or (self.differentiates and kind in writer_type.KINKED)
        if kind == "write" and self.differentiates:
            return
        offered = {name: value for name, value in self.values.items() if not (is_sharp and is_rounded(name))}
        writer = writer_type(rng, offered, len(self.inputs))
        try:
            text = writer.line(kind)
        except REFUSALS:
            return
        if any(math.prod(new.shape) > MOST_ELEMENTS for new in writer.new_inputs):
            return
        values = self.values | {f"x{n}": new.make() for n, new in enumerate(writer.new_inputs, len(self.inputs))}
        try:
            result = execute(text, values)
        except REFUSALS:
            return
        rounds = writer.rounds or any(map(is_rounded, operands_of(text))) or not (result is None or _is_exact(result))
        name = f"{'r' if rounds else 't'}{len(self.lines)}"
        line = text.replace("OUT", name)
        if _can_be_judged(line, result, values):
            self.values = values if result is None else values | {name: result}
            self.lines.append(line)
            self.inputs += writer.new_inputs
        elif result is None:
            self._run_again()


def generate(seed: int, writer_type: type[Writer], differentiates: bool = False, may_be_empty: bool = True) -> Program:
    rng = random.Random(seed)
    while True:
        shape, dtype, length = _shape(rng, may_be_empty), rng.choice(DTYPES), rng.randint(2, 8)
        draft = _Draft([_input(rng, shape, dtype, differentiates) for _ in range(rng.randint(1, 3))], differentiates)
        for _ in range(6 * length):
            if len(draft.lines) < length:
                draft.extend(rng, writer_type)
        read = {name for line in draft.lines for name in operands_of(line)}
        outputs = [name for name in draft.values if name[0] != "x" and (name not in read or rng.random() < 0.15)]
        program = Program(tuple(draft.inputs), tuple(draft.lines), tuple(outputs), differentiates)
        if outputs and len(draft.lines) > 1 and (not differentiates or is_sound(program)):
            return program


def reshaped(program: Program, rng: random.Random) -> Program | None:
    """The same lines over inputs of other sizes, strides and values, if some are found that suit them."""
    sizes = sorted({size for described in program.inputs for size in described.shape if size > 1})
    for attempt in range(3):
        changed = rng.sample(sizes, min(len(sizes), 2 - attempt))
        new = {size: rng.choice([size + 1, size * 2, size // 2 + 1, rng.randint(2, 40)]) for size in changed}
        inputs = []
        for old in program.inputs:
            fresh = describe(rng, [new.get(size, size) for size in old.shape], old.dtype)
            # Other strides mostly mean other kernels, which take far longer to compile than to run.
            layout = {"order": fresh.order, "step": fresh.step} if rng.random() < 0.1 else {}
            inputs.append(old._replace(shape=fresh.shape, seed=fresh.seed, **layout))
        other = dataclasses.replace(program, inputs=tuple(inputs))
        if all(math.prod(described.shape) <= MOST_ELEMENTS for described in inputs) and is_sound(other):
            return other
    return None


def is_sound(program: Program) -> bool:
    """Whether torch runs it, and its values are what their names say."""
    values = {name: described.make() for name, described in zip(program.parameters, program.inputs, strict=True)}
    try:
        for line in program.lines:
            if not _can_be_judged(line, result := execute(line, values), values):
                return False
            if result is not None:
                values[target_of(line)] = result
        if program.differentiates:
            return all(map(_is_moderate, on_cpu(program).values()))
    except REFUSALS:
        return False
    return bool(program.outputs) and all(name in values for name in program.outputs)


def _can_be_judged(line: str, result: torch.Tensor | None, values: dict[str, torch.Tensor]) -> bool:
    name, operands = target_of(line), operands_of(line)
    if name is None:
        return all(_is_exact(value) for other, value in values.items() if not is_rounded(other))
    if result.numel() > MOST_ELEMENTS or result.ndim > 6:
        return False
    if not result.numel() and any(call in line for call in EMPTY_IN_SOME_TYPES):
        return False
    if not is_rounded(name):
        return _is_exact(result)
    if "interpolate" in line and not values[operands[0]].isfinite().all():
        # On an axis that keeps its size torch adds zero times a value, and so turns an infinity into NaN.
        return not is_rounded(operands[0]) and all(map(operator.ne, result.shape[2:], values[operands[0]].shape[2:]))
    # Beside an infinity, it matters whether a rounded value is exactly zero.
    is_stable = not any(map(is_rounded, operands)) or all(_is_moderate(values[other]) for other in operands)
    return is_stable and result.is_floating_point()


def _is_exact(value: torch.Tensor) -> bool:
    if not value.numel() or (value.itemsize == 1):
        return True
    finite = value.nan_to_num(0, 0, 0)
    is_small = finite.abs().max().item() <= LARGEST_EXACT.get(value.dtype, LARGEST_OPERAND)
    return is_small and not (value.is_floating_point() and finite.frac().any())


def _is_moderate(value: torch.Tensor) -> bool:
    return not value.numel() or value.float().abs().max().item() <= LARGEST_OPERAND


def _shape(rng: random.Random, may_be_empty: bool) -> tuple[int, ...]:
    """Most are small. A few are large enough for threads, and for the kernels that only large eager calls get."""
    rank, is_large = rng.choice([1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5]), rng.random() < 0.05
    fewest, most = (30_000, 140_000) if is_large else (0, 8000)
    while not fewest <= math.prod(shape := rng.choices(SIZES + LONG_SIZES * is_large, k=rank)) <= most:
        pass
    if rank > 3 and rng.random() < 0.6:
        shape.insert(0, shape.pop(shape.index(min(shape))))  # a small batch
    if may_be_empty and rng.random() < 0.03:
        shape[rng.randrange(rank)] = 0
    return tuple(shape)


def _input(rng: random.Random, shape: tuple[int, ...], dtype: torch.dtype, differentiates: bool) -> Input:
    if rng.random() < 0.15:
        shape = tuple(rng.choice([size, size, 1]) for size in shape[rng.randint(0, len(shape)) :])
    dtype = dtype if rng.random() < 0.7 else rng.choice(DTYPES)
    return describe(rng, shape, dtype, has_specials=not differentiates and rng.random() < 0.12)

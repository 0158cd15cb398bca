"""Arithmetic on strides. Every index in a fused kernel is a sum of loop counters times strides."""

import functools
import math
from collections.abc import Sequence

from foothill.runtime.tape import dense_strides

Ints = tuple[int, ...]
dense = dense_strides


class Split(Exception):
    """The index is such a sum once `axis` is cut into runs of `inner`."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


class Unaligned(Exception):
    """No cut makes the index such a sum."""


def channels_last(shape: Sequence[int]) -> Ints:
    return dense(shape, [0, *range(2, len(shape)), 1])


def order_of(strides: Sequence[int]) -> list[int]:
    """Axes from the outermost to the innermost."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def reordered(order: list[int], strides: Sequence[int]) -> list[int]:
    """`order`, with the axes that move through memory sorted by `strides`. Axes of stride 0 keep their places."""
    moving = iter(sorted((axis for axis in order if strides[axis]), key=lambda axis: -abs(strides[axis])))
    return [next(moving) if strides[axis] else axis for axis in order]


def same(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    return first == second or all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


@functools.lru_cache(4096)
def is_dense(shape: Ints, strides: Ints) -> bool:
    return same(shape, strides, dense(shape, order_of(strides)))


def footprint(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements, not counting repeats."""
    return math.prod([size for size, stride in zip(shape, strides, strict=True) if stride])


@functools.lru_cache(16_384)
def translate(sizes: Ints, strides: Ints, offset: int, shape: Ints, source: Ints, target: Ints) -> tuple[Ints, int]:
    """Take a walk over a tensor of `shape` with the dense strides `source`, and redo it for the strides `target`.

    The walk is `sizes`, `strides` and `offset`. Returns its new strides and offset.
    """
    runs: list[list[int]] = []  # axes that are adjacent under both strides, as [source stride, size, target stride]
    for step, size, new_step in sorted(zip(source, shape, target, strict=True)):
        if size > 1 and runs and new_step == runs[-1][1] * runs[-1][2]:
            runs[-1][1] *= size
        elif size > 1:
            runs.append([step, size, new_step])
    first = [offset // step % size for step, size, _ in runs]
    lowest, highest = list(first), list(first)
    translated = []
    for axis, (count, stride) in enumerate(zip(sizes, strides, strict=True)):
        if count == 1 or stride == 0:
            translated.append(0)
            continue
        run = max(i for i, (step, _, _) in enumerate(runs) if step <= abs(stride))
        step, size, new_step = runs[run]
        pace, uneven = divmod(stride, step)
        if abs(pace) * (count - 1) >= size and not uneven and size % pace == 0 and count % (size // pace) == 0:
            raise Split(axis, size // abs(pace))
        (highest if pace > 0 else lowest)[run] += pace * (count - 1)
        if uneven or lowest[run] < 0 or highest[run] >= size:
            raise Unaligned
        translated.append(pace * new_step)
    return tuple(translated), sum(index * run[2] for index, run in zip(first, runs, strict=True))


def try_translate(*arguments: Ints | int) -> tuple[Ints, int] | None:
    """`translate`, for a walk whose axes cannot be cut."""
    try:
        return translate(*arguments)
    except (Split, Unaligned):
        return None


def reshaped(shape: Ints, strides: Ints, new_shape: Ints) -> Ints | None:
    """The strides with which `new_shape` visits the same elements in the same order, if there are any."""
    found = try_translate(new_shape, dense(new_shape), 0, shape, dense(shape), strides)
    return None if found is None else found[0]

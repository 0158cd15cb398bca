"""Choosing the axes and the tile that a kernel works in."""

import math
from collections.abc import Sequence

import torch

from foothill.runtime.tape import TapeBuilder, View


def memory_order(view: View) -> list[int]:
    """The view's axes, from the widest stride to the narrowest."""
    return sorted(range(view.ndim), key=lambda axis: -view.strides[axis])


def coalesce(views: Sequence[View]) -> list[View]:
    """Views of one shape with as few axes as they all allow, but at least one."""
    shape: list[int] = []
    strides: list[tuple[int, ...]] = []
    for size, *steps in zip(views[0].shape, *(view.strides for view in views), strict=True):
        if size == 1:
            continue
        if shape and strides[-1] == tuple(step * size for step in steps):
            size *= shape.pop()
            strides.pop()
        shape.append(size)
        strides.append(tuple(steps))
    return [view.as_strided(shape or [1], [steps[i] for steps in strides] or [1]) for i, view in enumerate(views)]


def grow_tile(tile: Sequence[int], shape: Sequence[int], order: Sequence[int], elements: int) -> list[int]:
    """Enlarge `tile` along the axes in `order`, last first, until it covers about `elements` on them."""
    grown, covered = list(tile), 1
    for axis in reversed(order):
        wanted = max(elements // covered, 1)
        grown[axis] = max(grown[axis], shape[axis] if shape[axis] < 2 * wanted else wanted, 1)
        if grown[axis] < shape[axis]:
            break
        covered *= grown[axis]
    return grown


def fill_tile(tile: Sequence[int], shape: Sequence[int], elements: int) -> list[int]:
    """Enlarge `tile`, the last axis first, until it has about `elements` in all."""
    filled = list(tile)
    for axis in reversed(range(len(shape))):
        filled[axis] = max(1, min(shape[axis], filled[axis] * max(1, elements // math.prod(filled))))
    return filled


def empty_like(tape: TapeBuilder, view: View, dtype: torch.dtype | None = None) -> View:
    """Dense memory whose axes lie in the view's order, or are contiguous if the view broadcasts."""
    order = memory_order(view) if all(view.strides) else list(range(view.ndim))
    dense = tape.empty(dtype or view.dtype, [view.shape[axis] for axis in order])
    return dense.permute([order.index(axis) for axis in range(view.ndim)])


def is_channels_last(view: View) -> bool:
    """As torch judges strides when it chooses a result's layout."""
    if view.ndim == 3 or not view.strides[1]:
        return False
    least = 0
    for axis in (1, *range(view.ndim - 1, 1, -1), 0):
        if view.strides[axis] < least or (axis == 0 and least == view.strides[1]):
            return False
        least = view.strides[axis] * view.shape[axis]
    return True

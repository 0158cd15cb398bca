"""The view planner: recognises how a view was cut from its storage, and names the copy as the card's profiler does."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from foothill.runtime.tape import dense_strides

RESHAPE = "contiguous_d_Reshape"
SLICE = "contiguous_d_Slice"
STRIDED_SLICE = "contiguous_d_StridedSlice"
TRANSPOSE = "contiguous_d_Transpose"
BROADCAST = "contiguous_d_BroadcastTo"
AS_STRIDED = "contiguous_d_AsStrided"
VIEW_COPY = "contiguous_d_ViewCopy"
COMBINED = "contiguous_h_combined"
MATCH = "contiguous_h_match"
PLAIN_COPY = "d2dCopyAsync"
STORAGE_COPY = "d2dCopyAsync with format"
CONVERSION = "Identity"


class Geometry(NamedTuple):
    """Sizes, strides and offset, in elements."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, sizes: Sequence[int], strides: Sequence[int], offset: int = 0) -> Geometry:
        """The planner counts a scalar as one element in one dimension."""
        return cls(tuple(sizes) or (1,), tuple(strides) or (1,), offset)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def is_contiguous(self) -> bool:
        dense = dense_strides(self.sizes)
        return all(size == 1 or got == want for size, got, want in zip(self.sizes, self.strides, dense, strict=True))

    def by_falling_stride(self) -> Geometry:
        strides, sizes = zip(*sorted(zip(self.strides, self.sizes, strict=True), reverse=True), strict=True)
        return Geometry(sizes, strides, self.offset)

    def is_permuted(self) -> bool:
        return any(outer < inner for outer, inner in itertools.pairwise(self.strides))


def name_copy(view: Geometry, base: Geometry, any_format: bool = True) -> tuple[str, ...]:
    """The events of making `view` contiguous, outermost first.

    Without `any_format`, the rules that need no conversion have already failed, on the storage's private format.
    """
    if view.is_contiguous():
        return (RESHAPE if any_format else PLAIN_COPY,)
    if 0 in view.strides:
        return (BROADCAST if _is_broadcast(view, base) else AS_STRIDED,)
    if _is_slice(view, base):
        return (SLICE,)
    if view.is_permuted():
        if _is_transpose(view, base):
            return (TRANSPOSE,)
    elif view.numel < base.numel and (_is_select(view, base) or _is_stepped(view, base)):
        return (STRIDED_SLICE,)
    return (_name_combined(view, base) if os.environ.get("COMBINED_ENABLE") == "1" else None) or (AS_STRIDED,)


def slice_starts(view: Geometry, base: Geometry) -> tuple[int, ...] | None:
    """Where `view` begins along each axis, if it is a box in `base`."""
    if view.strides != base.strides or 0 in view.strides:
        return None
    starts = _split_offset(view.offset, base)
    if starts is None or any(
        start + size > whole for start, size, whole in zip(starts, view.sizes, base.sizes, strict=True)
    ):
        return None
    return starts


def _split_offset(offset: int, base: Geometry) -> tuple[int, ...] | None:
    starts = []
    for stride in base.strides:
        start, offset = divmod(offset, stride) if stride else (0, offset)
        starts.append(start)
    return None if offset else tuple(starts)


def _is_slice(view: Geometry, base: Geometry) -> bool:
    # Picking one element of each row, from some of the rows, is a slice of width 1.
    if view.strides[-1] != 1 and len(view.sizes) < len(base.sizes) and view.numel * base.sizes[-1] < base.numel:
        view = Geometry((*view.sizes, 1), (*view.strides, 1), view.offset)
    return slice_starts(view, base) is not None


def _is_broadcast(view: Geometry, base: Geometry) -> bool:
    extra = len(view.sizes) - len(base.sizes)
    axes = list(zip(view.sizes, view.strides, strict=True))
    if extra < 0 or any(size != 1 and stride for size, stride in axes[:extra]):
        return False
    return all(
        (size, stride) == (base_size, base_stride) or (stride == 0 and base_size == 1)
        for (size, stride), base_size, base_stride in zip(axes[extra:], base.sizes, base.strides, strict=True)
    )


def _is_transpose(view: Geometry, base: Geometry) -> bool:
    return view.numel == base.numel and view.by_falling_stride().is_contiguous()


def _is_select(view: Geometry, base: Geometry) -> bool:
    """Whether `view` is `base` less one axis. Without the last there are no rows to copy, so that does not count."""
    axes, base_axes = (list(zip(each.sizes, each.strides, strict=True)) for each in (view, base))
    return any(axes == base_axes[:axis] + base_axes[axis + 1 :] for axis in range(len(base_axes) - 1))


def _is_stepped(view: Geometry, base: Geometry) -> bool:
    """Whether `view` takes every n-th index of some axes, but not of the last, and the other axes whole."""
    starts = _split_offset(view.offset, base)
    if len(view.sizes) != len(base.sizes) or 0 in base.strides or starts is None:
        return False
    steps = []
    for size, stride, whole, base_stride, start in zip(*view[:2], *base[:2], starts, strict=True):
        step, rest = divmod(stride, base_stride)
        fits = size == whole if step == 1 else size > 1 and start + (size - 1) * step < whole
        if rest or not fits:
            return False
        steps.append(step)
    return steps[-1] == 1 and max(steps) > 1


def _name_step(view: Geometry, base: Geometry) -> str | None:
    """The copies that can be a stage of a combined one."""
    if view.is_contiguous():
        return RESHAPE
    if _is_slice(view, base):
        return SLICE
    return STRIDED_SLICE if _is_select(view, base) else None


def _name_combined(view: Geometry, base: Geometry) -> tuple[str, ...] | None:
    """Two views, one on top of the other. The card copies twice; here the events nest around a single pass."""
    parent = _undo_last_view(view, base)
    first = parent and _name_step(parent, base)
    if parent is None or first is None:
        return None
    if first == RESHAPE and parent.numel == base.numel and not parent.offset:
        first = MATCH
    if view.is_permuted():
        return COMBINED, first, TRANSPOSE
    # A first stage that copies closes the gaps, and then only a transpose can still be told from the strides.
    return COMBINED, first, (first == MATCH and _name_step(view, parent)) or AS_STRIDED


def _undo_last_view(view: Geometry, base: Geometry) -> Geometry | None:
    """What `view` was most likely permuted, selected or sliced from."""
    if view.is_permuted():
        return view.by_falling_stride()
    if _looks_selected(view, base):
        return _unselect(view)
    ratios = [divmod(outer, inner) for outer, inner in itertools.pairwise(view.strides)]
    if view.numel >= base.numel or any(rest for _, rest in ratios):
        return None
    inner_sizes = [ratio for ratio, _ in ratios]
    return Geometry((base.numel // math.prod(inner_sizes), *inner_sizes), view.strides)


def _looks_selected(view: Geometry, base: Geometry) -> bool:
    """Whether each gap between neighbouring axes could hold a whole axis, at an index that the offset gives."""
    for outer, size, stride in zip(view.strides, view.sizes[1:], view.strides[1:], strict=False):
        row = size * stride
        if outer % row or (outer != row and (view.offset % row or view.strides[0] != base.strides[0])):
            return False
    return True


def _unselect(view: Geometry) -> Geometry | None:
    """Puts an axis into the innermost gap."""
    row = 1
    for axis in reversed(range(len(view.sizes))):
        outer = view.strides[axis]
        if outer != row:
            sizes = (*view.sizes[: axis + 1], outer // row, *view.sizes[axis + 1 :])
            strides = (*view.strides[: axis + 1], row, *view.strides[axis + 1 :])
            return Geometry(sizes, strides, view.offset - view.offset % outer)
        row *= view.sizes[axis]
    return None

"""The blocks that sweeps and dots work in. Triton needs powers of two that are known when it compiles."""

import math

from foothill.kernel import ir
from foothill.kernel.bounds import Bounds
from foothill.kernel.lowering.layouts import lane_axis, transposing_source
from foothill.kernel.lowering.merge import swept_shape

BLOCK_ELEMENTS = 4096
DOT_SIDES = (16, 64)  # the least that Triton takes, and the most that fits the registers well

Shapes = dict[ir.Node, tuple[int, ...]]


def block_shapes(function: ir.Function, bounds: Bounds) -> Shapes:
    """For each store; that of a dot is (rows, columns, depth)."""
    shapes: Shapes = {}
    for store in ir.walk(function.body):
        if not isinstance(store, ir.Write):
            continue
        if isinstance(dot := store.value, ir.Dot):
            sizes = (*dot.shape, dot.left.shape[1])
            shapes[store] = tuple(max(_covering(bounds.upper(size), DOT_SIDES[1]), DOT_SIDES[0]) for size in sizes)
            continue
        shape, room, sides = swept_shape(store), BLOCK_ELEMENTS, []
        for axis in reversed(range(len(shape))):
            is_square = transposing_source(store) is not None and axis == lane_axis(shape)
            sides.append(_covering(bounds.upper(shape[axis]), math.isqrt(room) if is_square else room))
            room //= sides[-1]
        shapes[store] = tuple(reversed(sides))
    return shapes


def _covering(size: float, most: int) -> int:
    return most if size >= most else 1 << max(int(size) - 1, 0).bit_length()

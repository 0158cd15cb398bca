"""The blocks that sweeps and dots work in. Triton needs powers of two that are known when it compiles."""

import math
from typing import NamedTuple

from foothill.kernel import ir
from foothill.kernel.bounds import Bounds
from foothill.kernel.lowering.layouts import lane_axis, transposing_source
from foothill.kernel.lowering.merge import swept_shape

BLOCK_ELEMENTS = 4096
DOT_SIDES = (16, 64)  # the least that Triton takes, and the most that fits the registers well
LEAST_INT8_DEPTH = 32


class Side(NamedTuple):
    length: int
    covers: bool  # the whole axis, which then needs no loop: each level of loops doubles Triton's time to read a kernel


Shapes = dict[ir.Node, tuple[Side, ...]]


def block_shapes(function: ir.Function, bounds: Bounds) -> Shapes:
    """For each store; that of a dot is (rows, columns, depth)."""
    shapes: Shapes = {}
    for store in ir.walk(function.body):
        if not isinstance(store, ir.Write):
            continue
        if isinstance(dot := store.value, ir.Dot):
            least, most = DOT_SIDES
            rows, columns = (_side(bounds.upper(size), most, least) for size in dot.shape)
            least_depth = least if dot.dtype.is_floating_point else LEAST_INT8_DEPTH
            shapes[store] = rows, columns, _side(bounds.upper(dot.left.shape[1]), most, least_depth)
            continue
        shape, room, sides = swept_shape(store), BLOCK_ELEMENTS, []
        for axis in reversed(range(len(shape))):
            is_square = transposing_source(store) is not None and axis == lane_axis(shape)
            sides.append(_side(bounds.upper(shape[axis]), math.isqrt(room) if is_square else room))
            room //= sides[-1].length
        shapes[store] = tuple(reversed(sides))
    return shapes


def _side(size: float, most: int, least: int = 1) -> Side:
    most = 1 << most.bit_length() - 1
    return Side(most if size >= most else max(1 << max(int(size) - 1, 0).bit_length(), least), size <= most)

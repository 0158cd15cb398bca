"""How one store can be cut into tiles: along which axes, and how finely."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from foothill.kernel import ir
from foothill.kernel.partition.common import largest

# In elements, of the largest tile that one task computes.
TILE = 1 << 13  # a few of these fit the first cache
LARGEST_TILE = 1 << 17  # a row up to this long stays whole, in the second cache
SHORTEST_ROW = 256  # along an axis that vectors run along
FEWEST_ROWS = 64  # along an axis that is dense in some memory, or that a partial reduction folds

Follows = tuple[int | None, ...]  # for each axis of a tile, the axis of the store that it runs along


class Use(NamedTuple):
    value: ir.Value
    follows: Follows


def operand_use(use: Use, operand: ir.Value) -> Use:
    match value := use.value:
        case ir.Rearrange():
            return Use(operand, tuple(None if axis is None else use.follows[axis] for axis in value.axes))
        case ir.Reduce():
            kept = iter(use.follows)
            return Use(operand, tuple(None if axis in value.axes else next(kept) for axis in range(len(operand.shape))))
    return Use(operand, use.follows if operand.shape else ())


def uses(root: ir.Value) -> list[Use]:
    """Every tile that `root` is computed from, and itself, operands first. Dots end the search."""
    ordered: dict[Use, None] = {}
    pending = [(Use(root, tuple(range(len(root.shape)))), False)]
    while pending:
        use, is_ready = pending.pop()
        if is_ready:
            ordered[use] = None
        elif use not in ordered and (use.value.shape or isinstance(use.value, ir.Reduce)):
            pending.append((use, True))
            if not isinstance(use.value, ir.Dot):
                pending += [(operand_use(use, operand), False) for operand in ir.operands(use.value)]
    return list(ordered)


class Plan:
    """Tiles for the store of `value` into `target`. An axis is cut only if no reduction would then be repeated."""

    def __init__(
        self, value: ir.Value, shape: Sequence[ir.Dim], target: ir.Window | None, folded: Sequence[int] = ()
    ) -> None:
        self.value, self.shape, self.uses = value, largest(shape), uses(value)
        self._tiles = [(largest(use.value.shape), use.follows, _strides(use.value)) for use in self.uses]
        self._tiles.append((self.shape, tuple(range(len(shape))), target.strides if target else ()))
        self._target, self._folded = target, folded
        self.whole_footprint = self._footprint(self.shape)
        self.tile = self._choose(LARGEST_TILE if folded else TILE)
        self.footprint = self._footprint(self.tile)

    def rereads(self) -> Iterator[Use]:
        """The reads of the memory that is being written."""
        for use in self.uses:
            if isinstance(use.value, ir.Read) and self._target and use.value.window.buffer is self._target.buffer:
                yield use

    def _is_free(self, axis: int) -> bool:
        reductions = [use for use in self.uses if isinstance(use.value, ir.Reduce)]
        return all(axis in use.follows for use in reductions) and all(
            isinstance(read, ir.Load) and self._target and read.window.same_as(self._target) and follows[axis] == axis
            for read, follows in self.rereads()
        )

    def _footprint(self, tile: Sequence[int], along: int | None = None) -> int:
        """The elements of the largest tile, among those that run `along` an axis if one is given."""
        return max(
            (
                math.prod(size if axis is None else tile[axis] for size, axis in zip(sizes, follows, strict=True))
                for sizes, follows, _ in self._tiles
                if along is None or along in follows
            ),
            default=1,
        )

    def _shortest(self, axis: int) -> int:
        """Only the largest tiles count here, since the time goes to them."""
        dense: list[int | None] = []
        for sizes, follows, strides in self._tiles:
            if math.prod(sizes) < self.whole_footprint:
                continue
            if [along for size, along in zip(sizes, follows, strict=True) if size != 1][-1:] == [axis]:
                return SHORTEST_ROW
            dense += [along for along, step in zip(follows, strides, strict=False) if step == 1]
        return FEWEST_ROWS if axis in dense or axis in self._folded else 1

    def _choose(self, elements: int) -> list[int]:
        tile = list(self.shape)
        for axis, size in enumerate(self.shape):
            if size > 1 and self._is_free(axis):
                each = self._footprint([*tile[:axis], 1, *tile[axis + 1 :]], along=axis)
                tile[axis] = _even_share(size, max(elements // max(each, 1), self._shortest(axis)))
        return tile


def _strides(value: ir.Value) -> tuple[ir.Dim, ...]:
    return value.window.strides if isinstance(value, ir.Load) else ()


def _even_share(size: int, wanted: int) -> int:
    """About `wanted`, but a divisor of `size` if one is near, so that every tile has a known size."""
    if wanted >= size:
        return size
    step = 16 if wanted >= SHORTEST_ROW else 1
    candidates = range(wanted // step * step, wanted // 2, -step)
    return next((share for share in candidates if size % share == 0), candidates[0])

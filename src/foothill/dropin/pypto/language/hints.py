"""Tile shapes. They change no result here, but those that are reported to fail on the card draw a warning."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from pypto.errors import ShapeError, TileShapeWarning, user_line
from pypto.language.builder import active, current
from pypto.language.scalars import static_shape

MOST_TILE_ELEMENTS = 16384
MOST_TILES = 2048  # of one operation
LONGEST_MATMUL_ROW = 65535

_outside_kernels: dict[str, Any] = {}
_shown: dict[str, dict[Any, Any]] = {}  # what `warnings` has shown, by file


def set_vec_tile_shapes(*shape: int) -> None:
    """The card's tile for the vector operations that follow: one size for each axis."""
    if not shape:
        raise ShapeError("set_vec_tile_shapes takes one size for each axis")
    _settings()["vector"] = tile = static_shape(shape)
    if math.prod(tile) > MOST_TILE_ELEMENTS:
        _warn("elements", f"a tile of {list(tile)} has more than {MOST_TILE_ELEMENTS} elements")


def set_cube_tile_shapes(
    m: Sequence[int], k: Sequence[int], n: Sequence[int], l1: bool = False, split_k: bool = False
) -> None:
    """The card's tiles for the matmuls that follow."""
    _settings()["cube"] = (*map(static_shape, (m, k, n)), l1, split_k)


def note_vector_operation(name: str, shape: Sequence[int]) -> None:
    tile = current().hints.get("vector") or _outside_kernels.get("vector")
    if tile is None:
        _warn("vector", f"{name} has no tile shape: call set_vec_tile_shapes first")
    elif len(tile) != len(shape):
        if math.prod(shape) > 1:
            _warn("rank", f"{name} works on shape {list(shape)}, but the tile {list(tile)} has another rank")
    elif (count := math.prod(-(-size // step) for size, step in zip(shape, tile, strict=True))) > MOST_TILES:
        _warn("count", f"{name} needs {count} tiles of {list(tile)}, and the limit is {MOST_TILES}: use pypto.loop")


def note_matmul(*shapes: Sequence[int]) -> None:
    if "cube" not in current().hints and "cube" not in _outside_kernels:
        _warn("cube", "matmul has no tile shapes: call set_cube_tile_shapes first")
    if (longest := max(shape[-1] for shape in shapes)) > LONGEST_MATMUL_ROW:
        _warn("row", f"an operand of matmul has a last axis of {longest}, and the limit is {LONGEST_MATMUL_ROW}")


def _settings() -> dict[str, Any]:
    builder = active()
    return _outside_kernels if builder is None else builder.hints


def _warn(kind: str, message: str) -> None:
    """Once for each kind in a kernel."""
    warned = _settings().setdefault("warned", set()) if active() else set()
    if kind not in warned:
        warned.add(kind)
        file, line = user_line() or ("", 0)
        text = f"{message}. This runs here, but is reported to fail on the card"
        warnings.warn_explicit(text, TileShapeWarning, file, line, registry=_shown.setdefault(file, {}))

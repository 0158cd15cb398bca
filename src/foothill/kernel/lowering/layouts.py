"""How tiles lie in memory, and which of their axes the lanes of a vector run along."""

from collections.abc import Sequence

from foothill.kernel import ir


def lane_axis(shape: Sequence[ir.Dim]) -> int | None:
    return next((axis for axis in reversed(range(len(shape))) if shape[axis] != 1), None)


def as_window(value: ir.Value) -> ir.Window | None:
    """The memory that a tile is, if it is only a load, perhaps rearranged."""
    if isinstance(value, ir.Load):
        return value.window if value.shape else None
    if not isinstance(value, ir.Rearrange) or (window := as_window(value.operand)) is None:
        return None
    strides = dict(zip(value.axes, window.strides, strict=True))
    return ir.Window(
        window.buffer, window.offset, value.shape, tuple(strides.get(i, 0) for i in range(len(value.shape)))
    )


def window_of(value: ir.Value) -> ir.Window:
    """Like `as_window`, for a tile that `materialize` has put in memory."""
    window = as_window(value)
    assert window is not None
    return window


def is_dense(window: ir.Window, axis: int) -> bool:
    return window.strides[axis] == 1 or window.shape[axis] == 1


def dense_axis(window: ir.Window) -> int | None:
    """The last axis whose elements are known to be adjacent."""
    axes = reversed(range(len(window.shape)))
    return next((axis for axis in axes if window.strides[axis] == 1 and window.shape[axis] != 1), None)


def is_transposed(window: ir.Window) -> bool:
    """Whether vectors would have to be picked element by element, although another axis is dense."""
    axis = lane_axis(window.shape)
    return axis is not None and window.strides[axis] not in (0, 1, 2) and dense_axis(window) is not None


def transposing_source(store: ir.Node) -> ir.Window | None:
    """The source of a store that only copies, between windows that are dense along different axes."""
    if not isinstance(store, ir.Store) or (source := as_window(store.value)) is None:
        return None
    axes = (dense_axis(source), dense_axis(store.window))
    crosses = None not in axes and axes[0] != axes[1]
    return source if crosses and (is_transposed(source) or is_transposed(store.window)) else None


def keeps_positions(node: ir.Rearrange) -> bool:
    """Whether it only renames sizes that are taken to agree."""
    return node.axes == tuple(range(len(node.shape)))

"""Brings the operands of dots into the types and layouts that the routines read.

    q = load(x)                             q = load(x)
    loop:                          ->       store(m0, pack(permute(q)))
      s = dot(load(y), permute(q))          loop:
                                              s = dot(load(y), load(m0))

An operand is prepared once, where it is loaded, and not at all if it can be read in place. This runs after
`materialize`, so every operand is a window, and what it adds has the form that `materialize` leaves.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable

import torch

from foothill.kernel import ir, tracing
from foothill.kernel.llvm import products
from foothill.kernel.llvm.multiply import reads_in_place
from foothill.kernel.llvm.processor import Processor
from foothill.kernel.lowering.layouts import is_dense, is_transposed, window_of
from foothill.kernel.memory import local
from foothill.kernel.panels import Panels
from foothill.kernel.rewrite import Rewriter
from foothill.kernel.tiles import Tile


def prepare_dots(function: ir.Function, processor: Processor) -> ir.Function:
    if not any(isinstance(node, ir.Dot | ir.Pack) for node in ir.walk(function.body)):
        return function
    with tracing.record():
        return _Preparer(processor).function(function)


def _staged(tile: Tile, dtype: torch.dtype) -> Tile:
    """A copy with dense rows."""
    if dtype != tile.dtype and is_transposed(window_of(tile.value)):
        tile = _staged(tile, tile.dtype)
    home = local(dtype, tile.shape)
    home.store(tile)
    return home.load()


def _with_dense_axis(tile: Tile) -> Tile:
    window = window_of(tile.value)
    return tile if is_dense(window, 0) or is_dense(window, 1) else _staged(tile, tile.dtype)


def _packed(tile: Tile, processor: Processor) -> Tile:
    panels = Panels.local(tile.dtype, tile.shape[0], tile.shape[1], processor)
    panels.store(_with_dense_axis(tile))
    return panels.ref.load()


def _is_permutation(value: ir.Rearrange) -> bool:
    return (
        None not in value.axes and len(value.axes) == len(value.shape) and set(value.shape) == set(value.operand.shape)
    )


class _Preparer(Rewriter):
    def __init__(self, processor: Processor) -> None:
        super().__init__()
        self._processor = processor
        self._after: dict[ir.Node, list[ir.Node]] = defaultdict(list)
        self._prepared: dict[Hashable, ir.Value] = {}

    def block(self, block: list[ir.Node]) -> list[ir.Node]:
        return [placed for node in super().block(block) for placed in self._with_additions(node)]

    def _with_additions(self, node: ir.Node) -> list[ir.Node]:
        return [node, *(placed for added in self._after.pop(node, []) for placed in self._with_additions(added))]

    def visit(self, node: ir.Node) -> list[ir.Node]:
        if not isinstance(node, ir.Dot | ir.Pack):
            return super().visit(node)
        copied = self.copy(node)
        with tracing.at(node.source), tracing.current().aside() as before:
            if isinstance(copied, ir.Dot):
                self.replaced[node] = self._dot(copied)
            else:
                source = Tile(copied.operand)
                narrows_columns = source.dtype != copied.dtype and not is_dense(window_of(source.value), 1)
                source = _staged(source, source.dtype) if narrows_columns else _with_dense_axis(source)
                self.replaced[node] = dataclasses.replace(copied, operand=source.value)
        return [*before, self.replaced[node]]

    def _once(self, value: ir.Value, prepare: Callable[..., Tile], *how: Hashable) -> ir.Value:
        """`prepare(value, *how)`, placed right after the load that the value is a permutation of."""
        loaded = value
        while isinstance(loaded, ir.Rearrange) and _is_permutation(loaded):
            loaded = loaded.operand
        window = window_of(value)
        key = (loaded, window.shape, window.strides, prepare, how)
        if key not in self._prepared:
            with tracing.current().aside() as added:
                again = tracing.current().add(ir.Load(value.dtype, value.shape, window))
                self._prepared[key] = prepare(Tile(again), *how).value
            self._after[loaded] += added
        return self._prepared[key]

    def _dot(self, dot: ir.Dot) -> ir.Dot:
        processor, left, right, start = self._processor, dot.left, dot.right, dot.start
        product = products.choose(processor, left.dtype, right.dtype)
        if len(right.shape) == 2 and not (reads_in_place(processor, product) and is_dense(window_of(right), 1)):
            if product.group == products.choose(processor, right.dtype, right.dtype).group:
                right = self._once(right, _packed, processor)
            else:  # its panels would be in pairs, which only a left operand of its own type can meet
                right = self._once(right, _staged, right.dtype)
        if left.dtype != product.left or (product.group > 1 and not is_dense(window_of(left), 1)):
            left = self._once(left, _staged, product.left)
        if start is not None and not is_dense(window_of(start), 1):
            start = _staged(Tile(start), start.dtype).value
        return dataclasses.replace(dot, left=left, right=right, start=start)

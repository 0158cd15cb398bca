"""Hands a kernel that is nothing but a matrix product, or an even batch of them, to the library's matmul."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from foothill.kernel import ir
from foothill.kernel.affine import Prover
from foothill.kernel.lowering.layouts import as_window
from foothill.kernel.partition.common import product_of
from foothill.kernel.target import current_target
from foothill.ops.tiling import coalesce
from foothill.runtime import backing
from foothill.runtime.tape import AtenCall, Slot, SlotKind, TapeBuilder, View


def library_product(kernel: ir.Function) -> Callable[[TapeBuilder, dict[ir.Node, Any]], None] | None:
    tasks = ir.task_loop(kernel)
    store, *others = [node for node in (tasks or kernel).body if not isinstance(node, ir.Value)] or [kernel]
    if others or not isinstance(store, ir.Store) or not (dot := product_of(store)):
        return None
    if store.value.dtype != dot.dtype and not store.value.dtype.is_floating_point:
        return None
    windows = [window for window in (as_window(dot.left), as_window(dot.right), store.window) if window]
    buffers = [window.buffer for window in windows if not isinstance(window.buffer, ir.Local)]
    if (
        len(buffers) < 3
        or buffers[2] in buffers[:2]
        or not (views := _batches(windows, tasks.indices if tasks else ()))
    ):
        return None

    def add_to(tape: TapeBuilder, words: dict[ir.Node, Any]) -> None:
        from foothill.ops.matmul.product import product
        from foothill.ops.matmul.result import Result

        left, right, out = (replace(view, slot=words[buffer].slot) for view, buffer in zip(views, buffers, strict=True))
        suits_cublas = left.dtype == right.dtype == out.dtype and out.dtype.is_floating_point
        if suits_cublas and backing.is_gpu() and current_target() == "triton":
            tape.steps.append(AtenCall(torch.ops.aten.bmm.out, (left, right), {"out": out}, (None,)))
        else:
            product(tape, left, right, Result(out))

    return add_to


def _batches(windows: Sequence[ir.Window], indices: Sequence[ir.Index]) -> list[View] | None:
    """What the windows cover in all iterations, as [batch, rows, columns], if they move in even steps."""
    prover, nowhere = Prover(), Slot(SlotKind.INPUT)
    counts = tuple(index.count for index in indices)
    starts, matrices = [], []
    for window in windows:
        offset = prover.linear(window.offset)
        steps = tuple(int(offset.terms.get(index, 0)) for index in indices)
        numbers: Any = (counts, window.shape, window.strides, steps)
        if set(offset.terms) - set(indices) or not all(isinstance(n, int) and n >= 0 for ns in numbers for n in ns):
            return None
        starts.append(View(nowhere, window.buffer.dtype, numbers[0], steps, int(offset.constant)))
        matrices.append(numbers[1:3])
    if (starts := coalesce(starts))[0].ndim > 1:
        return None
    left, right, out = (
        start.as_strided((*start.shape, *shape), (*start.strides, *strides))
        for start, (shape, strides) in zip(starts, matrices, strict=True)
    )
    if right.strides[0] == 0 and all(view.strides[0] == view.shape[1] * view.strides[1] for view in (left, out)):
        left, out = (
            view.as_strided((1, view.shape[0] * view.shape[1], view.shape[2]), view.strides) for view in (left, out)
        )
        right = right.as_strided((1, *right.shape[1:]), right.strides)
    return [left, right, out]

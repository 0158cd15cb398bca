"""Dots and packs as calls. Their routines are large, so each is compiled once and shared by every kernel."""

from typing import Any

from foothill.kernel import ir
from foothill.kernel.llvm import multiply, pack, products
from foothill.kernel.llvm.evaluate import ZERO, Evaluator
from foothill.kernel.llvm.processor import Processor
from foothill.kernel.lowering.layouts import dense_axis, is_dense, window_of

Routine = multiply.Multiply | pack.Pack


def routines(function: ir.Function, processor: Processor) -> list[Routine]:
    """Those that a lowered kernel calls."""
    nodes = list(ir.walk(function.body))
    dots = [_multiplier(node, processor) for node in nodes if isinstance(node, ir.Dot)]
    packs = [_packer(node) for node in nodes if isinstance(node, ir.Pack)]
    return list(dict.fromkeys([*dots, *packs]))


def _multiplier(dot: ir.Dot, processor: Processor) -> multiply.Multiply:
    return multiply.Multiply(products.choose(processor, dot.left.dtype, dot.right.dtype))


def _packer(node: ir.Pack) -> pack.Pack:
    narrows = node.operand.dtype != node.dtype
    return pack.Pack(node.dtype.itemsize, node.group, not is_dense(window_of(node.operand), 1), narrows)


def emit_dot(code: Evaluator, target: ir.Window, dot: ir.Dot) -> None:
    asm, routine = code.asm, _multiplier(dot, code.asm.processor)
    left, right = window_of(dot.left), window_of(dot.right)
    start = None if dot.start is None else window_of(dot.start)
    is_packed, group = len(right.shape) == 3, routine.product.group
    per_word = right.buffer.dtype.itemsize // routine.product.right.itemsize
    panel = code.dim(right.strides[0] if is_packed else products.panel_width(asm.processor))
    operands = multiply.Operands(
        rows=code.dim(dot.shape[0]),
        columns=code.dim(dot.shape[1]),
        depth=code.dim(left.shape[1]),
        left=code.address(left),
        left_row=code.dim(left.strides[0]),
        left_step=code.dim(left.strides[1] if group == 1 else group),
        right=code.address(right),
        right_panel=asm.binary("mul", panel, per_word),
        right_step=asm.binary("mul", code.dim(right.strides[-2]), per_word),
        start="null" if start is None else code.address(start),
        start_row=ZERO if start is None else code.dim(start.strides[0]),
        result=code.address(target),
        result_row=code.dim(target.strides[0]),
        **_upcoming(code, dot.upcoming),
    )
    asm.call(routine.name, operands)


def _upcoming(code: Evaluator, window: ir.Window | None) -> dict[str, Any]:
    along = dense_axis(window) if window else None
    if window is None or along is None:
        return {"upcoming": "%words", "upcoming_runs": ZERO, "upcoming_length": ZERO, "upcoming_stride": ZERO}
    size = window.buffer.dtype.itemsize
    return {
        "upcoming": code.address(window),
        "upcoming_runs": code.dim(window.shape[1 - along]),
        "upcoming_length": code.asm.binary("mul", code.dim(window.shape[along]), size),
        "upcoming_stride": code.asm.binary("mul", code.dim(window.strides[1 - along]), size),
    }


def emit_pack(code: Evaluator, target: ir.Window, node: ir.Pack) -> None:
    routine, source = _packer(node), window_of(node.operand)
    operands = pack.Operands(
        depth=code.dim(source.shape[0]),
        columns=code.dim(source.shape[1]),
        source=code.address(source),
        stride=code.dim(source.strides[1 if routine.dense_depth else 0]),
        target=code.address(target),
        target_panel=code.dim(target.strides[0]),
    )
    code.asm.call(routine.name, operands)

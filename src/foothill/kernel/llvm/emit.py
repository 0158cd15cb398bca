"""A lowered kernel as an LLVM module."""

import torch

from foothill.kernel import ir
from foothill.kernel.llvm.assembly import Assembly, Reg, constant, type_name
from foothill.kernel.llvm.dot import emit_dot, emit_pack
from foothill.kernel.llvm.evaluate import Evaluator
from foothill.kernel.llvm.processor import Processor
from foothill.kernel.llvm.sweep import emit_sweep
from foothill.kernel.llvm.transpose import emit_transposing_copy
from foothill.kernel.lowering.layouts import transposing_source
from foothill.kernel.lowering.merge import is_scalar_read, stores_of

ENTRY = "kernel"


def scratch_locals(function: ir.Function) -> list[ir.Local]:
    """Those that live in scratch memory. Their offsets follow the parameters in the kernel's words."""
    return [buffer for buffer in ir.locals_of(function) if buffer.size != 1]


def emit_module(function: ir.Function, processor: Processor, streamed: frozenset[ir.Buffer] = frozenset()) -> str:
    asm = Assembly(processor)
    code = Evaluator(asm, streamed)
    for position, node in enumerate([*function.parameters, *scratch_locals(function)]):
        word = asm.advance("%words", constant(position), torch.int64)
        if isinstance(node, ir.Argument):
            code.define(node, asm.value(f"load {type_name(node.dtype)}, ptr {word}", node.dtype))
        elif isinstance(node, ir.Local):
            code.addresses[node] = asm.advance("%scratch", asm.value(f"load i64, ptr {word}", torch.int64), torch.uint8)
        else:
            code.addresses[node] = asm.named(f"load ptr, ptr {word}")
    code.addresses |= {buffer: asm.stack("i64") for buffer in ir.locals_of(function) if buffer.size == 1}
    tasks = ir.task_loop(function)
    with code.loop(Reg("%begin", torch.int64), Reg("%end", torch.int64)) as task:
        for index in reversed(tasks.indices[1:]) if tasks else ():
            count = code.dim(index.count)
            code.define(index, asm.binary("urem", task, count))
            task = asm.binary("udiv", task, count)
        if tasks and tasks.indices:
            code.define(tasks.indices[0], task)
        _emit_block(code, (tasks or function).body)
    if streamed:
        asm.emit("fence seq_cst")  # streaming stores are not ordered with the others
    return asm.text(f"@{ENTRY}(ptr noalias %words, i64 %begin, i64 %end, ptr noalias %scratch)")


def _emit_block(code: Evaluator, block: list[ir.Node]) -> None:
    for node in block:
        match node:
            case ir.Loop():
                with code.loops([index.count for index in node.indices]) as counters, code.scope():
                    for index, counter in zip(node.indices, counters, strict=True):
                        code.define(index, counter)
                    _emit_block(code, node.body)
            case ir.When():
                with code.when(code.value(node.condition, ())):
                    _emit_block(code, node.body)
            case ir.Sweep():
                emit_sweep(code, node.shape, stores_of(node))
                _emit_block(code, list(filter(is_scalar_read, node.body)))
            case ir.Store(value=ir.Dot() as dot):
                emit_dot(code, node.window, dot)
            case ir.Store(value=ir.Pack() as packed):
                emit_pack(code, node.window, packed)
            case ir.Store() if source := transposing_source(node):
                emit_transposing_copy(code, source, node.window)
            case ir.Value() if is_scalar_read(node):
                code.value(node, ())

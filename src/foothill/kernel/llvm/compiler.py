"""The LLVM target's pipeline, and the kernels that come out of it."""

import functools
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import llvmlite

from foothill.kernel import cache, ir
from foothill.kernel.bounds import Bounds
from foothill.kernel.llvm import jit, schedule
from foothill.kernel.llvm.dot import Routine, routines
from foothill.kernel.llvm.emit import emit_module, scratch_locals
from foothill.kernel.llvm.prepare import prepare_dots
from foothill.kernel.llvm.processor import CACHE_LINE, Processor, host
from foothill.kernel.lowering.materialize import materialize
from foothill.kernel.lowering.merge import merge_sweeps
from foothill.kernel.pipeline import debug_stages, run_passes
from foothill.kernel.printer import show
from foothill.kernel.rewrite import Pass, remove_unused
from foothill.runtime.tape import KernelCall, TapeBuilder, View


class CompiledKernel:
    def __init__(self, lowered: ir.Function, processor: Processor) -> None:
        self._function = lowered
        self._entry = functools.cache(functools.partial(_kernel_address, lowered, processor))
        self._streamable = schedule.streamable_buffers(lowered)
        written = ir.written_buffers(lowered.body)
        self._written = [position for position, parameter in enumerate(lowered.parameters) if parameter in written]
        self._locals = scratch_locals(lowered)
        self._work = schedule.work_terms(lowered.body)

    def launch(self, tape: TapeBuilder, words: Sequence[View | int | float]) -> None:
        arguments = dict(zip(self._function.parameters, words, strict=True))
        bounds = Bounds(arguments)
        offsets = [0]
        for buffer in self._locals:
            size = bounds.local_size(buffer, self._function) * buffer.dtype.itemsize
            offsets.append(offsets[-1] + -(-size // CACHE_LINE) * CACHE_LINE)
        tasks = bounds.task_count(self._function)
        sizes = ((cost, map(bounds.upper, dims)) for cost, dims in self._work)
        work = sum(cost * math.prod(n if n < math.inf else schedule.UNKNOWN_SIZE for n in ns) for cost, ns in sizes)
        written = tuple(word for position in self._written if isinstance(word := words[position], View))
        chunk = schedule.tasks_per_run(tasks, work)
        entry = self._entry(schedule.streamed_buffers(self._streamable, arguments))
        words = (*words, *offsets[:-1])
        tape.steps.append(KernelCall(self._function.name, entry, words, written, tasks, chunk, offsets[-1]))


def passes(processor: Processor) -> tuple[Pass, ...]:
    prepare = functools.update_wrapper(functools.partial(prepare_dots, processor=processor), prepare_dots)
    return remove_unused, materialize, prepare, merge_sweeps


def lower(function: ir.Function, processor: Processor) -> ir.Function:
    return run_passes(function, passes(processor))


def compile_function(function: ir.Function) -> CompiledKernel:
    return CompiledKernel(lower(function, host()), host())


def _kernel_address(lowered: ir.Function, processor: Processor, streamed: frozenset[ir.Buffer]) -> int:
    module = functools.partial(emit_module, lowered, processor, streamed)
    if "llvm" in debug_stages():
        print(module(), file=sys.stderr)
    if "asm" in debug_stages():
        print(jit.assembly(module(), processor), file=sys.stderr)
    key = _cache_key(f"{sorted(buffer.name for buffer in streamed)}\n{show(lowered)}", processor)
    code = cache.cached("kernels", key, lambda: jit.object_code(module(), processor))
    called = [(routine.name, _routine_address(routine, processor)) for routine in routines(lowered, processor)]
    return jit.load(code, routines=called)


@functools.cache
def _routine_address(routine: Routine, processor: Processor) -> int:
    key = _cache_key(routine.name, processor)
    code = cache.cached("kernels", key, lambda: jit.object_code(routine.module(processor), processor))
    return jit.load(code, routine.name)


def _cache_key(description: str, processor: Processor) -> str:
    compiler = (llvmlite.__version__, cache.source_digest(Path(__file__).parents[1]))
    return "\n".join([*compiler, processor.triple, processor.cpu, *sorted(processor.features), description])

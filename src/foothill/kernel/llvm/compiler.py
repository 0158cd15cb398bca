"""The LLVM target's pipeline, and the kernels that come out of it."""

import functools
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import llvmlite

from foothill.kernel import cache, ir
from foothill.kernel.bounds import Bounds
from foothill.kernel.llvm import jit, schedule
from foothill.kernel.llvm.dot import Routine, routines
from foothill.kernel.llvm.emit import emit_module, scratch_locals
from foothill.kernel.llvm.materialize import materialize
from foothill.kernel.llvm.merge import merge_sweeps
from foothill.kernel.llvm.prepare import prepare_dots
from foothill.kernel.llvm.processor import CACHE_LINE, Processor, host
from foothill.kernel.printer import show
from foothill.kernel.rewrite import Pass, remove_unused
from foothill.kernel.verify import verify
from foothill.runtime.tape import KernelCall, View

_DEBUG_STAGES = ("ir", "passes", "llvm", "asm")


class CompiledKernel:
    def __init__(self, lowered: ir.Function, processor: Processor) -> None:
        self.name, self._parameters = lowered.name, lowered.parameters
        self._entry = functools.cache(functools.partial(_kernel_address, lowered, processor))
        self._streamable = schedule.streamable_buffers(lowered)
        written = ir.written_buffers(lowered.body)
        self._written = [position for position, parameter in enumerate(lowered.parameters) if parameter in written]
        self._locals = scratch_locals(lowered)
        tasks = ir.task_loop(lowered)
        self._counts = [index.count for index in tasks.indices] if tasks else []
        self._work = schedule.work_terms(lowered.body)

    def bind(self, words: Sequence[View | int | float]) -> KernelCall:
        arguments = dict(zip(self._parameters, words, strict=True))
        bounds = Bounds(arguments)
        offsets = [0]
        for buffer in self._locals:
            size = bounds.upper(buffer.size) * buffer.dtype.itemsize
            if not math.isfinite(size):
                raise ir.KernelError(f"kernel {self.name} keeps a tile whose size depends on data; cap it with minimum")
            offsets.append(offsets[-1] + -(-int(size) // CACHE_LINE) * CACHE_LINE)
        counts = [bounds.range(count) for count in self._counts]
        if any(low != high for low, high in counts):
            raise ir.KernelError(f"the parallel loop of kernel {self.name} must count by arithmetic on its arguments")
        tasks = math.prod(max(int(count), 0) for count, _ in counts)
        sizes = ((cost, map(bounds.upper, dims)) for cost, dims in self._work)
        work = sum(cost * math.prod(n if n < math.inf else schedule.UNKNOWN_SIZE for n in ns) for cost, ns in sizes)
        written = tuple(word for position in self._written if isinstance(word := words[position], View))
        chunk = schedule.tasks_per_run(tasks, work)
        entry = self._entry(schedule.streamed_buffers(self._streamable, arguments))
        return KernelCall(self.name, entry, (*words, *offsets[:-1]), written, tasks, chunk, offsets[-1])


def passes(processor: Processor) -> tuple[Pass, ...]:
    prepare = functools.update_wrapper(functools.partial(prepare_dots, processor=processor), prepare_dots)
    return remove_unused, materialize, prepare, merge_sweeps


def lower(function: ir.Function, processor: Processor) -> ir.Function:
    for run in passes(processor):
        function = run(function)
        verify(function)
        if "passes" in _debug_stages():
            print(f"# after {run.__name__}\n{show(function)}", file=sys.stderr)
    return function


def compile_function(function: ir.Function) -> CompiledKernel:
    if "ir" in _debug_stages():
        print(show(function), file=sys.stderr)
    return CompiledKernel(lower(function, host()), host())


def _kernel_address(lowered: ir.Function, processor: Processor, streamed: frozenset[ir.Buffer]) -> int:
    module = functools.partial(emit_module, lowered, processor, streamed)
    if "llvm" in _debug_stages():
        print(module(), file=sys.stderr)
    if "asm" in _debug_stages():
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


def _debug_stages() -> Sequence[str]:
    setting = os.environ.get("FOOTHILL_DEBUG", "")
    stages = {"": [], "0": [], "1": ["ir", "asm"]}.get(setting, setting.split(","))
    if unknown := set(stages) - set(_DEBUG_STAGES):
        raise ir.KernelError(
            f"FOOTHILL_DEBUG takes 1 or a list of {', '.join(_DEBUG_STAGES)}, not {', '.join(unknown)}"
        )
    return stages

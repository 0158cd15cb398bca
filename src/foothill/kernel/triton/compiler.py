"""Triton kernels as steps of a tape."""

import functools
import hashlib
import linecache
import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from foothill.kernel import ir
from foothill.kernel.bounds import Bounds
from foothill.kernel.lowering.materialize import materialize
from foothill.kernel.lowering.merge import merge_sweeps
from foothill.kernel.pipeline import debug_stages, run_passes
from foothill.kernel.rewrite import remove_unused
from foothill.kernel.triton.blocks import block_shapes
from foothill.kernel.triton.emit import emit_source
from foothill.kernel.triton.source import float64_bits, stored_type
from foothill.runtime.internals import never_compiled
from foothill.runtime.registration import lasting_library
from foothill.runtime.tape import AtenCall, Scope, TapeBuilder, View

MOST_PROGRAMS = 2**31 - 1  # of a grid; each takes further tasks in turn
MOST_WITH_SCRATCH = 2048  # several for each multiprocessor of the largest GPU
SCRATCH_BYTES = 256 << 20  # for all programs together, unless one alone needs more
PASSES = (remove_unused, materialize, merge_sweeps)
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False, "enable_reflect_ftz": False}


class Generated(NamedTuple):
    source: str
    parameters: tuple[torch.dtype | None, ...]  # the type that each pointer points to; None for an integer
    written: tuple[bool, ...]


GENERATED: dict[str, Generated] = {}  # every kernel that a tape of this process may launch, by its digest

_library = lasting_library("foothill")
_library.define("launch_triton(str digest, int programs, Tensor[] read, Tensor(a!)[] written, int[] integers) -> ()")


class TritonKernel:
    def __init__(self, function: ir.Function) -> None:
        self._function = run_passes(function, PASSES)
        self._locals = ir.locals_of(self._function)
        self._written = ir.written_buffers(self._function.body)
        self._digests: dict[Hashable, str] = {}

    def launch(self, tape: TapeBuilder, words: Sequence[View | int | float]) -> None:
        function = self._function
        bounds = Bounds(dict(zip(function.parameters, words, strict=True)))
        if not (tasks := bounds.task_count(function)):
            return
        sizes = [-(-bounds.local_size(buffer, function) // 16) * 16 for buffer in self._locals]
        scratch = sum(size * buffer.dtype.itemsize for size, buffer in zip(sizes, self._locals, strict=True))
        programs = min(tasks, max(1, min(MOST_WITH_SCRATCH, SCRATCH_BYTES // scratch)) if scratch else MOST_PROGRAMS)
        arguments = [
            (word, parameter in self._written) for word, parameter in zip(words, function.parameters, strict=True)
        ]
        for buffer, size in zip(self._locals, sizes, strict=True):
            arguments += [(tape.empty(buffer.dtype, [programs * size]), True), (size, False)]
        arguments.append((tasks, False))

        shapes = block_shapes(function, bounds)
        key = tuple(shapes.values()), programs < tasks
        if key not in self._digests:
            types = tuple(stored_type(word.dtype) if isinstance(word, View) else None for word, _ in arguments)
            source = emit_source(function, shapes, takes_turns=programs < tasks)
            generated = Generated(source, types, tuple(writes for _, writes in arguments))
            self._digests[key] = _register(generated)
        views = [(_as_pointer(tape, x), writes) for x, writes in arguments if isinstance(x, View)]
        integers = [float64_bits(x) if isinstance(x, float) else x for x, _ in arguments if not isinstance(x, View)]
        read, written = ([view for view, writes in views if writes == wanted] for wanted in (False, True))
        call = AtenCall(
            torch.ops.foothill.launch_triton.default, (self._digests[key], programs, read, written, integers), {}, ()
        )
        tape.steps.append(Scope(function.name, (call,), scratch))


def _as_pointer(tape: TapeBuilder, view: View) -> View:
    """An empty view gets memory of its own, since the interpreter tells storages apart by their address."""
    return replace(view if view.numel else tape.empty(view.dtype, [1]), dtype=stored_type(view.dtype))


def _register(generated: Generated) -> str:
    digest = hashlib.sha256(repr(generated).encode()).hexdigest()
    GENERATED[digest] = generated
    if "triton" in debug_stages():
        print(generated.source, file=sys.stderr)
    return digest


class _InterpretedLibdevice:
    """Triton's interpreter lacks NVIDIA's mathematical functions, so there they are NumPy's."""

    def __getattr__(self, name: str) -> Any:
        from triton.language import tensor
        from triton.runtime.interpreter import TensorHandle

        def compute(*operands: Any) -> Any:
            values = getattr(np, {"pow": "power"}.get(name, name))(*(operand.handle.data for operand in operands))
            return tensor(TensorHandle(values, operands[0].dtype), operands[0].type)

        return compute


@functools.cache
def jit_function(source: str) -> Any:
    """Triton reads a kernel's text back through `inspect`, so the text is put where that looks."""
    name = f"<foothill kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": __name__}
    try:
        exec(compile(source, name, "exec"), namespace)
    except ModuleNotFoundError as error:
        raise ir.KernelError("the Triton target needs Triton: pip install 'foothill[triton]'") from error
    if sys.modules["triton"].knobs.runtime.interpret:
        namespace["libdevice"] = _InterpretedLibdevice()
    return namespace["kernel"]


@never_compiled
def _launch(
    digest: str, programs: int, read: list[torch.Tensor], written: list[torch.Tensor], integers: list[int]
) -> None:
    generated = GENERATED[digest]
    supplies = {(False, False): iter(integers), (True, False): iter(read), (True, True): iter(written)}
    kinds = zip(generated.parameters, generated.written, strict=True)
    _start(generated, programs, [next(supplies[dtype is not None, writes]) for dtype, writes in kinds])


def _start(generated: Generated, programs: int, arguments: list[Any]) -> None:
    function = jit_function(generated.source)
    on_host = any(isinstance(argument, torch.Tensor) and argument.is_cpu for argument in arguments)
    if on_host and not sys.modules["triton"].knobs.runtime.interpret:
        raise ir.KernelError("Triton's kernels run on the CPU only in its interpreter: set TRITON_INTERPRET=1")
    with np.errstate(all="ignore"):  # the interpreter also computes the lanes that are masked off
        function[(programs,)](*arguments, **OPTIONS)


_library.impl("launch_triton", _launch, "CPU")
_library.impl("launch_triton", _launch, "CUDA")

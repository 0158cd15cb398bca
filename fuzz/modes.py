"""The ways to run a program. Each returns its outputs and then its inputs, as they are afterwards."""

import ctypes
import mmap
import random
from collections.abc import Callable, Sequence
from unittest import mock

import torch
import torch_npu
from mindiesd.compilation import CompilationConfig, MindieSDBackend

from fuzz.programs import Program

Mode = Callable[[Program], Sequence[torch.Tensor]]
_NO_ACCESS = 0


def inputs_of(program: Program, place: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
    return [described.make(number, place) for number, described in enumerate(program.inputs)]


def against_guard_page(tensor: torch.Tensor, at_end: bool) -> torch.Tensor:
    """A copy whose last byte, or first, lies next to a page that faults."""
    if not tensor.numel():
        return tensor
    page, inside = mmap.PAGESIZE, -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, inside + 2 * page)
    offset = page + (inside - tensor.nbytes if at_end else 0)
    guarded = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
    for start in (0, page + inside):
        address = ctypes.c_void_p(guarded.data_ptr() - offset + start)
        if ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), _NO_ACCESS):
            raise OSError("mprotect failed")
    return guarded.view(tensor.shape).copy_(tensor)


def _called(function: Callable[..., Sequence[torch.Tensor]], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [*function(*inputs), *inputs]


def _compiled(program: Program) -> Callable[..., Sequence[torch.Tensor]]:
    torch.compiler.reset()
    return torch.compile(program.function(), backend=MindieSDBackend(), fullgraph=True)


def reference(program: Program) -> Sequence[torch.Tensor]:
    return _called(program.function(), inputs_of(program, lambda x: x))


def eager(program: Program) -> Sequence[torch.Tensor]:
    return _called(program.function(), inputs_of(program, torch.Tensor.npu))


def formatted(program: Program) -> Sequence[torch.Tensor]:
    rng = random.Random(str(program.inputs))

    def place(tensor: torch.Tensor) -> torch.Tensor:
        return torch_npu.npu_format_cast(tensor.npu(), rng.choice([3, 4, 29])) if tensor.ndim > 1 else tensor.npu()

    return _called(program.function(), inputs_of(program, place))


def fused(program: Program) -> Sequence[torch.Tensor]:
    return _called(_compiled(program), inputs_of(program, torch.Tensor.npu))


def guarded(program: Program) -> Sequence[torch.Tensor]:
    function = _compiled(program)
    function(*inputs_of(program, lambda x: against_guard_page(x, at_end=False)))
    return _called(function, inputs_of(program, lambda x: against_guard_page(x, at_end=True)))


def replayed(program: Program) -> Sequence[torch.Tensor]:
    with mock.patch.object(CompilationConfig, "aclgraph_only", True):
        return fused(program)


def captured(program: Program) -> Sequence[torch.Tensor]:
    graph, inputs = torch.npu.NPUGraph(), inputs_of(program, torch.Tensor.npu)
    with torch.npu.graph(graph):
        results = _called(program.function(), inputs)
    graph.replay()
    return results


MODES: dict[str, Mode] = {mode.__name__: mode for mode in (eager, formatted, fused, guarded, replayed, captured)}

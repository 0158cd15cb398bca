"""A traced kernel, and the tapes that run it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from pypto.errors import PyptoError
from pypto.language.builder import Counter
from pypto.language.faults import Check
from pypto.language.probes import Probe

from foothill.kernel import ir, partition
from foothill.kernel.printer import show
from foothill.kernel.rewrite import filtered
from foothill.kernel.target import compile_function, current_target, for_device
from foothill.kernel.verify import verify
from foothill.runtime.replay import Replay, Selector
from foothill.runtime.tape import AtenCall, KernelCall, Scope, Tape, TapeBuilder, Touch

PROGRAMS_KEPT = 512
MOST_SCRATCH_BYTES = 1 << 30  # each thread takes this much, and keeps it
Words = dict[ir.Node, Any]  # a view or a number for each parameter
Argument = torch.Tensor | int


class Parameter(NamedTuple):
    name: str
    node: ir.Buffer | ir.Argument
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(eq=False)
class Program:
    traced: ir.Function
    arguments: list[Parameter]
    results: list[Parameter]
    filled: set[ir.Buffer]  # the arguments of which every element is sure to be written
    blanked: list[ir.Temporary]  # memory that must not start with whatever was there before
    faults: ir.Temporary
    checks: list[Check]
    counters: dict[ir.Index, Counter]

    @functools.cached_property
    def written(self) -> set[ir.Buffer]:
        return ir.written_buffers(self.traced.body)

    @functools.cached_property
    def checks_text(self) -> str:
        return json.dumps(self.checks)

    @functools.cached_property
    def digest(self) -> str:
        """Stands for all that the program does and says."""
        sources = [node.source for node in ir.walk(self.traced.body)]
        tensors = [(name, shape, strides) for name, _, shape, strides in (*self.arguments, *self.results)]
        facts = (show(self.traced), sources, tensors, self.checks, list(self.counters.values()), len(self.blanked))
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    @functools.cached_property
    def select(self) -> Selector:
        """Runs the program on its arguments."""
        return Selector(self.runner)

    def for_compiler(self) -> ir.Function:
        """The traced program as the first pass gets it."""
        body = filtered(self.traced.body, lambda node: not isinstance(node, Probe))
        return dataclasses.replace(self.traced, body=[*map(_blanking, self.blanked), *body])

    @functools.cached_property
    def _steps(self) -> list[tuple[ir.Function, Callable[[TapeBuilder, Words], None]]]:
        from pypto.products import library_product

        function = self.for_compiler()
        for run in partition.PASSES:
            verify(function := run(function))
        return [(kernel, library_product(kernel) or _compiled(kernel)) for kernel in partition.split(function)]

    def tape(self, arguments: Sequence[Argument]) -> Tape:
        tape, words = TapeBuilder(), Words()
        for (_, node, shape, strides), given in zip(self.arguments, arguments, strict=True):
            words[node] = tape.input(node.dtype, shape, strides) if isinstance(node, ir.Buffer) else given
            if node in self.filled:
                words[node].slot.surely = Touch.WRITES_ALL
        for _, node, shape, _ in self.results:
            words[node] = tape.empty(node.dtype, shape)
        for kernel, add_to in self._steps:
            for buffer in kernel.parameters:
                if isinstance(buffer, ir.Temporary) and buffer not in words:
                    words[buffer] = tape.empty(buffer.dtype, [buffer.size])
            add_to(tape, words)
        scratch = max((step.scratch_bytes for step in tape.steps if isinstance(step, KernelCall | Scope)), default=0)
        if scratch > MOST_SCRATCH_BYTES:
            raise PyptoError(
                f"one iteration of {self.traced.name} holds {scratch >> 20} MiB of tiles: use smaller ones"
            )
        if self.checks:
            report = torch.ops.foothill.pypto_raise_first.default
            tape.steps.append(AtenCall(report, (words[self.faults], self.checks_text), {}, ()))
        return tape.finish([words[result.node] for result in self.results])

    def runner(self, *arguments: Argument) -> Replay:
        """A native function of the tensors among `arguments`, which returns a tuple of the results."""
        with for_device(device := self.device(arguments)):
            tape = self.tape(arguments)
        is_written = [item.node in self.written for item in self.arguments if isinstance(item.node, ir.Buffer)]

        def on_copies(*tensors: torch.Tensor) -> Any:
            """An argument that is only read keeps its values, even if one that is written shares its memory."""
            pairs = zip(tensors, is_written, strict=True)
            apart = [tensor if writes else same_layout_copy(tensor, tensor.device) for tensor, writes in pairs]
            return Replay(tape, device, overlapping=self._refuse_overlap)(*apart)

        return Replay(tape, device, overlapping=on_copies)

    def device(self, arguments: Sequence[Argument]) -> torch.device:
        devices = list(dict.fromkeys(given.device for given in arguments if isinstance(given, torch.Tensor)))
        if len(devices) > 1 or any(device.type not in ("cpu", "npu") for device in devices):
            listed = " and ".join(map(str, devices))
            raise PyptoError(f"the tensors of {self.traced.name} must all be on one npu or on the CPU, not on {listed}")
        return devices[0] if devices else torch.device("npu")

    def _refuse_overlap(self, *tensors: torch.Tensor) -> None:
        raise PyptoError(f"two arguments that {self.traced.name} writes share memory")


@functools.lru_cache(PROGRAMS_KEPT)
def _programs_with(digest: str) -> list[Program]:
    return []


def interned(program: Program) -> Program:
    """The first program that was traced like this one, which may be compiled already."""
    alike = _programs_with(program.digest)
    alike[:] = alike or [program]
    return alike[0]


def same_layout_copy(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    if _is_plainly_apart(tensor):
        return copy.copy_(tensor.detach())
    span = [copy.untyped_storage().nbytes() // copy.itemsize]
    copy.as_strided(span, [1]).copy_(tensor.detach().as_strided(span, [1]))
    return copy


def _is_plainly_apart(tensor: torch.Tensor) -> bool:
    return all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _compiled(kernel: ir.Function) -> Callable[[TapeBuilder, Words], None]:
    compiled = functools.cache(functools.partial(compile_function, kernel))

    def add_to(tape: TapeBuilder, words: Words) -> None:
        compiled(current_target()).launch(tape, [words[parameter] for parameter in kernel.parameters])

    return add_to


def _blanking(buffer: ir.Temporary) -> ir.Store:
    blank = ir.Constant(buffer.dtype, (), math.nan if buffer.dtype.is_floating_point else 0)
    return ir.Store(ir.Window(buffer, 0, (buffer.size,), (1,)), blank)

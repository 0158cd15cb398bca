"""Runs a program as traced, after each pass and as native code, and stops at the first stage that is wrong."""

import re
import string
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pypto.errors import PyptoError
from pypto.language.faults import iteration, raise_first
from pypto.language.probes import Probe
from pypto.program import Argument, Parameter, Program, same_layout_copy
from pypto.verification.report import Mismatch, VerifyError, differing
from pypto.verification.settings import Golden, check_alike, check_count, settings

from foothill.kernel import ir, partition
from foothill.kernel.interpreter import NEVER_WRITTEN, Interpreter, blank
from foothill.kernel.target import current_target, for_device, lowering_passes
from foothill.kernel.verify import verify

TRACED, NATIVE = "as traced", "native"
Values = dict[Parameter, torch.Tensor]


class _Declared(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


def golden_arguments(program: Program) -> list[torch.Tensor]:
    """The data that a `function` block runs on."""
    assert settings.golden
    data = [tensor for tensor in settings.golden.data or () if tensor is not None]
    if len(data) != len(program.arguments):
        raise PyptoError(f"{program.traced.name} takes {len(program.arguments)} tensors, but the data has {len(data)}")
    for parameter, tensor in zip(program.arguments, data, strict=True):
        check_alike(f"`{parameter.name}`", _Declared(parameter.node.dtype, parameter.shape), "its data", tensor)
    return data


def verified(program: Program, arguments: Sequence[Argument]) -> tuple[torch.Tensor, ...]:
    """The results of the native code, if every stage agrees. With no golden data, the traced program is the judge."""
    golden = settings.take_golden()
    device = program.device(arguments)
    verification = _Verification(program, arguments, golden)
    if settings.options.enable_pass_verify:
        verification.compare(TRACED, verification.trace_run.values)
        with for_device(device):
            _compare_each_pass(program, verification)
    results = program.select(*arguments)
    native = zip([*program.arguments, *program.results], [*arguments, *results], strict=True)
    verification.compare(NATIVE, {item: got.detach().cpu() for item, got in native if isinstance(got, torch.Tensor)})
    return results


def _compare_each_pass(program: Program, verification: "_Verification") -> None:
    functions = [program.for_compiler()]
    lowering = lowering_passes(current_target())
    passes: list[Callable[[ir.Function], Any]] = [*partition.PASSES, partition.split, *lowering]
    for run in passes:
        try:
            functions = [made for function in functions for made in _listed(run(function))]
            values = _Run(program, verification.initial, functions).values
        except ir.KernelError as error:
            raise VerifyError(f"{verification.verdict(run.__name__)}\n{error}", run.__name__) from error
        verification.compare(run.__name__, values)


def _listed(made: ir.Function | list[ir.Function]) -> list[ir.Function]:
    return made if isinstance(made, list) else [made]


class _Run(Interpreter):
    """One interpretation of a program, on copies of its arguments."""

    def __init__(self, program: Program, arguments: Sequence[Argument], functions: Sequence[ir.Function]) -> None:
        given = {item: _on_host(value) for item, value in zip(program.arguments, arguments, strict=True)}
        given |= {item: blank(item.shape, item.node.dtype) for item in program.results}
        faults = blank([program.faults.size], torch.int64)
        super().__init__({program.faults: faults} | {item.node: value for item, value in given.items()})
        self.values: Values = {item: value for item, value in given.items() if isinstance(value, torch.Tensor)}
        self._program = program
        for function in functions:
            verify(function)
            self.run(function)
        raise_first(faults, program.checks_text)

    def execute(self, node: ir.Node) -> None:
        if not isinstance(node, Probe):
            return super().execute(node)
        if not settings.options.enable_pass_verify:  # this run only looks for the source of a mismatch
            return
        items = [item if isinstance(item, str) else self.value(item) for item in node.items]
        shown = [
            item if isinstance(item, str) else item.item() if dtype is None else item.to(dtype).contiguous()
            for item, dtype in zip(items, node.types, strict=True)
        ]
        if node.file is None:
            print(f"{node.source}{self.describe(self.iteration)}:", *shown)
        else:
            _save(shown[0], string.Template(node.file).substitute(dict(zip(node.keys, shown[1:], strict=True))))

    def describe(self, turns: Sequence[tuple[ir.Index, int]]) -> str:
        counters = self._program.counters
        return iteration([(counters[index], turn) for index, turn in turns if index in counters])


def _on_host(given: Argument) -> Argument:
    return same_layout_copy(given, "cpu") if isinstance(given, torch.Tensor) else given


def _new_file(name: str) -> Path:
    """In the output folder. Whatever had the name is removed first, so that no link is written through."""
    folder = settings.output_folder()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).unlink(missing_ok=True)
    return folder / name


def _save(tensor: Any, name: str) -> None:
    with open(_new_file(name if name.endswith(".pt") else f"{name}.pt"), "xb") as file:
        torch.save(tensor.clone(), file)


class _Verification:
    def __init__(self, program: Program, arguments: Sequence[Argument], golden: Golden | None) -> None:
        self._program, self._options = program, settings.options
        self._goldens = {} if golden is None else self._match(golden, arguments)
        self.initial = [_on_host(given) for given in arguments]
        self._trace_run: _Run | None = None

    @property
    def trace_run(self) -> _Run:
        self._trace_run = self._trace_run or _Run(self._program, self.initial, [self._program.traced])
        return self._trace_run

    def _match(self, golden: Golden, arguments: Sequence[Argument]) -> Values:
        """There is a golden for each tensor argument and each result, or for each result alone."""
        program, results = self._program, self._program.results
        tensors = [*(item for item in program.arguments if isinstance(item.node, ir.Buffer)), *results]
        tensors = results if results and len(golden.expected) == len(results) else tensors
        check_count(len(tensors), len(golden.expected))
        goldens = {item: want for item, want in zip(tensors, golden.expected, strict=True) if want is not None}
        for item, want in goldens.items():
            check_alike(self._name(item), _Declared(item.node.dtype, item.shape), "its golden", want)
        given = dict(zip(program.arguments, arguments, strict=True))
        for item, data in zip(tensors, golden.data or (), strict=False):
            if data is not None and isinstance(actual := given.get(item), torch.Tensor) and actual is not data:
                check_alike(self._name(item), actual, "its data", data)
                if item.node not in program.written and not actual.cpu().isclose(data.cpu(), 0, 0, True).all():
                    raise PyptoError(f"{self._name(item)} is not the data that set_verify_golden_data was given")
        return goldens

    def _name(self, item: Parameter) -> str:
        return f"`{item.name}`" if item in self._program.arguments else item.name

    def compare(self, stage: str, values: Values) -> None:
        mismatches = [found for item, got in values.items() if (found := self._mismatch(stage, item, got))]
        if not mismatches:
            return
        if stage == NATIVE and not self._options.enable_pass_verify:
            self.compare(TRACED, self.trace_run.values)  # the kernel itself is the likelier culprit
        parts = [self.verdict(stage)]
        for mismatch in mismatches:
            parts.append(str(mismatch))
            if self._options.draw_mismatch:
                name = re.sub(r"\W+", "_", f"mismatch {self._program.traced.name} {mismatch.tensor}").strip("_")
                mismatch.draw(path := _new_file(f"{name}.png"))
                parts.append(f"{mismatch.picture()}\nX is wrong, and ? was never written. The full picture is {path}")
        raise VerifyError("\n".join(parts), stage, mismatches)

    def verdict(self, stage: str) -> str:
        name = self._program.traced.name
        if stage == TRACED:
            return f"The kernel {name} is at fault: it is wrong as traced, before any compiler pass."
        if stage == NATIVE:
            return (
                f"The compiler is at fault, not the kernel: {name} is right until it runs as native code. If the "
                "differences are small, the kernel may only be sensitive to rounding: the interpreter sums in float64."
            )
        return f"The pass {stage} is at fault, not the kernel: {name} is right before that pass, and wrong after it."

    def _mismatch(self, stage: str, item: Parameter, got: torch.Tensor) -> Mismatch | None:
        is_result, want = item in self._program.results, self._goldens.get(item)
        if want is None:
            if not self._options.enable_pass_verify or not (is_result or item.node in self._program.written):
                return None
            want = self.trace_run.values[item]
        wrong = differing(got, want, self._options)
        if not (is_result and stage == TRACED) and not wrong.any():
            return None
        assert isinstance(item.node, ir.Buffer)
        writers = self.trace_run.written_by(item.node)
        unwritten = (writers == NEVER_WRITTEN) & (wrong | is_result)
        mismatch = Mismatch(self._name(item), got, want, wrong | unwritten, unwritten)
        if mismatch.count and not unwritten[worst := mismatch.worst]:
            writer = self.trace_run.writers[int(writers[worst])]
            mismatch.source, mismatch.iteration = writer.source, self.trace_run.describe(writer.iteration)
        return mismatch if mismatch.count else None

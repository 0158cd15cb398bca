"""The ways to run a program. Each yields, for every run that it makes, the program as run and its results."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import pypto
import torch
import torch_npu
from mindiesd.compilation import CompilationConfig, MindieSDBackend
from torch import fx

from foothill.graph.capture import call_whole, make_runner, trace_graph
from foothill.graph.options import Options
from foothill.kernel.partition import keep, plan, tile
from foothill.runtime import replay
from foothill.runtime.tape import Tape
from fuzz.generate import generate, reshaped
from fuzz.guards import guarded_copy, guarded_on_npu, guarded_replay
from fuzz.programs import Function, Program
from fuzz.pypto_lines import PyptoWriter
from fuzz.reference import Results
from fuzz.torch_lines import TorchWriter

Runs = Iterator[tuple[Program, Results]]
_FORMATS = {2: [2, 29], 3: [2, 29], 4: [0, 3, 3, 4, 29], 5: [30, 32, 33, 29]}  # by rank
_MAY_STAY_UNFUSED = ("aten::cat", "aten::gelu", "aten::mul", "aten::native_layer_norm", "aten::rms_norm")
_SETTINGS = {"aclgraph_only": 0.35, "aclgraph_with_compile": 0.25, "enable_freezing": 0.8, "safe_output_mode": 0.8}
_SMALL_TILES = {"TILE": 64, "LARGEST_TILE": 256, "SHORTEST_ROW": 16, "FEWEST_ROWS": 4, "LARGE": 128}


def _rng(program: Program) -> random.Random:
    """The same for a program that has been shrunk."""
    return random.Random(program.inputs[0].seed)


def _on_npu(program: Program) -> list[torch.Tensor]:
    return program.tensors(torch.Tensor.npu)


def _called(program: Program, function: Function, inputs: list[torch.Tensor]) -> tuple[Program, Results]:
    return program, program.results(function(*inputs), inputs)


@contextlib.contextmanager
def _other_values(inputs: list[torch.Tensor]) -> Iterator[None]:
    """For a first call, of which nothing may be remembered. The edits bump no version counter."""
    saved = [x.detach().clone() for x in inputs]
    for x in inputs:
        x.data.fill_(1)
    yield
    for x, values in zip(inputs, saved, strict=True):
        x.data.copy_(values)


def _with_other_shapes(program: Program, count: int) -> Iterator[Program]:
    rng = _rng(program)
    yield program
    yield from filter(None, (reshaped(program, rng) for _ in range(count)))


def _guarded(program: Program, tape: Tape, at_end: bool) -> tuple[Program, Results]:
    return _called(program, guarded_replay(tape, at_end), [guarded_copy(x, at_end) for x in program.tensors()])


class _AsNodes(torch.overrides.TorchFunctionMode):
    """Makes each call as the backend does for a node of Dynamo's graph."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return call_whole(function, args, kwargs or {})


def _taped(function: Function, inputs: list[torch.Tensor], options: Options) -> Function:
    """What the backend makes of a function, without the time that Dynamo takes to find its graph."""

    def traced(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with _AsNodes():
            return function(*tensors)

    graph, device = fx.Graph(), inputs[0].device
    graph.output(graph.call_function(traced, tuple(graph.placeholder(f"x{n}") for n in range(len(inputs)))))
    trace = trace_graph(mock.NonCallableMock(["graph"], graph=graph), inputs, device, options)
    return make_runner(trace, inputs, device, options, function)


def eager(program: Program) -> Runs:
    function, at_end = program.function(), _rng(program).random() < 0.7
    yield _called(program, function, _on_npu(program))
    yield _called(program, function, program.tensors(lambda dense: guarded_on_npu(dense, at_end)))


def formatted(program: Program) -> Runs:
    rng = _rng(program)

    def place(tensor: torch.Tensor) -> torch.Tensor:
        formats = _FORMATS.get(tensor.ndim)
        return torch_npu.npu_format_cast(tensor.npu(), rng.choice(formats)) if formats else tensor.npu()

    yield _called(program, program.function(), program.tensors(place))


def captured(program: Program) -> Runs:
    graph, inputs = torch.npu.NPUGraph(), _on_npu(program)
    with _other_values(inputs):
        with torch.npu.graph(graph):
            outputs = program.function()(*inputs)
        graph.replay()
    graph.replay()
    yield program, program.results(outputs, inputs)


def replayed(program: Program) -> Runs:
    """As with `aclgraph_only`, which promises eager's bits."""
    function, inputs = program.function(), _on_npu(program)
    runner = _taped(function, inputs, Options(fuse=False))
    _, results = _called(program, runner, inputs)
    yield program, results
    for name, value in _called(program, function, _on_npu(program))[1].items():
        got, want = results[name].cpu(), value.cpu()
        assert ((got == want) | (got.isnan() & want.isnan())).all(), f"{name} is not what the eager call gives"
    yield _guarded(program, runner.tape, at_end=_rng(program).random() < 0.7)


def fused(program: Program) -> Runs:
    function, rng = program.function(), _rng(program)
    unfused = frozenset(name for name in _MAY_STAY_UNFUSED if rng.random() < 0.1)
    options = Options(unfused=unfused, keep_weights=rng.random() < 0.8)
    for case in _with_other_shapes(program, 1):
        inputs = _on_npu(case)
        runner = _taped(function, inputs, options)
        with _other_values(inputs):
            runner(*inputs)
        yield _called(case, runner, inputs)
        yield _guarded(case, runner.tape, at_end=True)
        yield _guarded(case, runner.tape, at_end=False)


def compiled(program: Program) -> Runs:
    """Through `torch.compile`, where a second shape makes the sizes symbolic, at the price of seconds."""
    rng = _rng(program)
    torch._dynamo.reset_code_caches()
    backend = {"backend": MindieSDBackend()} if rng.random() < 0.8 else {}
    function = torch.compile(program.function(), fullgraph=True, **backend)
    settings = {name: rng.random() < chance for name, chance in _SETTINGS.items()}
    with mock.patch.multiple(CompilationConfig, **settings):
        for case in _with_other_shapes(program, 2 * (rng.random() < (0.03 if program.differentiates else 0.15))):
            yield _called(case, function, _on_npu(case))


def as_pypto(program: Program) -> Runs:
    kernel = pypto.jit(program.function(pypto=pypto))

    def function(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = kernel(*inputs)
        return results if isinstance(results, tuple) else (results,)

    with contextlib.ExitStack() as stack:
        if _rng(program).random() < 0.6:  # so that small tensors are cut as large ones are
            for module in (plan, keep, tile):
                for name in _SMALL_TILES.keys() & vars(module).keys():
                    stack.enter_context(mock.patch.object(module, name, _SMALL_TILES[name]))
        loads = stack.enter_context(mock.patch.object(replay, "load_program", wraps=replay.load_program))
        run = _called(program, function, _on_npu(program))
    yield run
    for at_end in (True, False) if loads.call_count == 1 else ():
        yield _guarded(program, loads.call_args.args[0], at_end)


class Mode(NamedTuple):
    run: Callable[[Program], Runs]
    generate: Callable[[int], Program]
    share: int  # of a hundred programs. The modes that compile take ten to a hundred times as long as the others.


def _torch_program(seed: int) -> Program:
    return generate(seed, TorchWriter)


def _training_program(seed: int) -> Program:
    return generate(seed, TorchWriter, differentiates=True)


def _pypto_program(seed: int) -> Program:
    return generate(seed, PyptoWriter, may_be_empty=False)


MODES = {
    "eager": Mode(eager, _torch_program, 19),
    "formatted": Mode(formatted, _torch_program, 19),
    "captured": Mode(captured, _torch_program, 18),
    "replayed": Mode(replayed, _torch_program, 18),
    "fused": Mode(fused, _torch_program, 10),
    "compiled": Mode(compiled, _torch_program, 3),
    "eager-gradients": Mode(eager, _training_program, 7),
    "compiled-gradients": Mode(compiled, _training_program, 1),
    "pypto": Mode(as_pypto, _pypto_program, 5),
}

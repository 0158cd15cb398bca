"""A kernel under `torch.compile`: one operator of the graph. Only Dynamo imports this module."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from pypto import launching
from pypto.frontend import Kernel, jit
from pypto.language.scalars import SymbolicScalar
from pypto.program import Program
from pypto.tracer import Layout

from foothill.kernel import ir
from foothill.runtime.registration import lasting_library

_programs: dict[str, Program] = {}  # by digest; a graph may call one for as long as the process lives


def call(kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    values = [*args, *kwargs.values()]
    symbolic = _symbolic_positions(id(kernel), len(args), tuple(kwargs))
    described = tuple(None if i in symbolic else _constant_form(value) for i, value in enumerate(values))
    digest, order, written = _register(id(kernel), described, tuple(kwargs))
    given = [values[source] if is_passed else source for is_passed, source in order]
    tensors = [value for value in given if isinstance(value, torch.Tensor)]
    scalars = [value for value in given if not isinstance(value, torch.Tensor)]
    outputs = torch.ops.foothill.pypto_call([tensor.detach() for tensor in tensors], scalars, digest, kernel._profiles)
    count = len(outputs) - len(written)
    for position, output in zip(written, outputs[count:], strict=True):
        given[position].detach().copy_(output)
    return outputs[:count]


@torch.compiler.disable(reason="a pypto kernel is decorated here; decorate it outside to keep it in the graph")
def jit_between_graphs(function: Any, **options: Any) -> Any:
    """Such a kernel is a new object at each call, which no graph could be guarded on."""
    decorate = torch.compiler.disable(lambda body: _BetweenGraphs(jit(body, **options)))
    return decorate if function is None else decorate(function)


class _BetweenGraphs:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._kernel(*args, **kwargs)


def _constant_form(value: Any) -> tuple[Any, ...]:
    """A program is specialised on sizes and numbers, so the graph must be too."""
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(_specialised(size) for size in value.shape)
    return (_specialised(value) if isinstance(value, int | float) else value,)


def _specialised(number: Any) -> Any:
    return torch.fx.experimental.symbolic_shapes.guard_scalar(number)


def _kernel_of(identity: int) -> Kernel:
    """In torch 2.11 a constant function takes no object. Dynamo guards on `id`, and the caller keeps the kernel."""
    return ctypes.cast(identity, ctypes.py_object).value


@torch.compiler.assume_constant_result
def _symbolic_positions(identity: int, count: int, keywords: tuple[str, ...]) -> tuple[int, ...]:
    kernel = _kernel_of(identity)
    names = [*kernel._pypto_body.__code__.co_varnames[:count], *keywords]
    return tuple(i for i, name in enumerate(names) if kernel._annotations.get(name) is SymbolicScalar)


@torch.compiler.assume_constant_result
def _register(identity: int, described: tuple[Any, ...], keywords: tuple[str, ...]) -> tuple[Any, ...]:
    """The program's digest, where each of its arguments comes from, and which of them it writes."""
    kernel = _kernel_of(identity)
    values = [SymbolicScalar if not item else item[0] if len(item) == 1 else Layout.dense(*item) for item in described]
    count = len(values) - len(keywords)
    program, given, names = kernel.prepare(values[:count], dict(zip(keywords, values[count:], strict=True)))
    passed = [*kernel._pypto_body.__code__.co_varnames[:count], *keywords]
    order = [
        (True, passed.index(name)) if name in passed else (False, default)
        for name, default in zip(names, given, strict=True)
    ]
    _programs[program.digest] = program
    return program.digest, tuple(order), tuple(_written(program))


def _written(program: Program) -> list[int]:
    return [position for position, item in enumerate(program.arguments) if item.node in program.written]


def _in_order(program: Program, tensors: Sequence[torch.Tensor], scalars: Sequence[int]) -> list[Any]:
    next_tensor, next_scalar = iter(tensors), iter(scalars)
    return [next(next_tensor if isinstance(item.node, ir.Buffer) else next_scalar) for item in program.arguments]


def _run(tensors: list[torch.Tensor], scalars: list[int], digest: str, profiles: bool) -> list[torch.Tensor]:
    """The results, and then a changed copy of each argument that the program writes."""
    program = _programs[digest]
    for scalar in scalars:
        launching.check_scalar(f"a SymbolicScalar argument of {program.traced.name}", scalar)
    arguments, written = _in_order(program, tensors, scalars), _written(program)
    for position in written:
        arguments[position] = arguments[position].clone(memory_format=torch.contiguous_format)
    return [*launching.launch_dense(program, arguments, profiles), *(arguments[position] for position in written)]


def _shapes(tensors: list[torch.Tensor], scalars: list[int], digest: str, profiles: bool) -> list[torch.Tensor]:
    program = _programs[digest]
    outputs = [*program.results, *(program.arguments[position] for position in _written(program))]
    return [torch.empty(item.shape, dtype=item.node.dtype, device=program.device(tensors)) for item in outputs]


library = lasting_library("foothill")
library.define("pypto_call(Tensor[] tensors, SymInt[] scalars, str digest, bool profiles) -> Tensor[]")
library.impl("pypto_call", _run, "CompositeExplicitAutograd")
torch.library.register_fake("foothill::pypto_call", _shapes, lib=library)

"""From a kernel's body to a program: its arguments come in, and its results go out."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from pypto.dtypes import type_name
from pypto.errors import DTypeError, PyptoError, ShapeError, UnwrittenError
from pypto.language.builder import Builder, building, left_early
from pypto.language.memory import Kind, Place, Storage, allocate
from pypto.language.regions import Region
from pypto.language.scalars import SymbolicScalar, static_shape
from pypto.language.tensor import DYNAMIC, Tensor, place_of
from pypto.program import Parameter, Program

from foothill.kernel import ir
from foothill.kernel import language as tl
from foothill.kernel.rewrite import filtered
from foothill.kernel.verify import verify
from foothill.runtime.tape import dense_strides, may_overlap


class Layout(NamedTuple):
    """What a program is specialised on in a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def dense(dtype: torch.dtype, shape: Sequence[int]) -> "Layout":
        return Layout(dtype, tuple(shape), dense_strides(shape))


class Tracer:
    def __init__(self, name: str, builder: Builder) -> None:
        self._name, self.builder = name, builder
        self._arguments: list[Parameter] = []
        self._results: list[Parameter] = []
        self._partly_written: list[ir.Temporary] = []

    def tensor_argument(self, name: str, layout: Layout) -> Place:
        buffer, shape = ir.Buffer(name, layout.dtype), static_shape(layout.shape)
        storage = Storage(Kind.GIVEN, buffer, layout.dtype, f"`{name}`", self.builder.scopes[0], None)
        storage.unwritable = (
            "several of its elements share one address" if may_overlap(layout.shape, layout.strides) else ""
        )
        self._arguments.append(Parameter(name, buffer, shape, layout.strides))
        return Place.whole(storage, shape, layout.strides)

    def scalar_argument(self, name: str) -> SymbolicScalar:
        self._arguments.append(Parameter(name, argument := ir.Argument(torch.int64, (), name), (), ()))
        return SymbolicScalar(tl.Tile(argument).to(torch.int32).to(torch.int64))  # whose range helps proofs

    def check_closed(self) -> None:
        if len(self.builder.scopes) > 1:
            raise left_early(self.builder.scopes[-1])

    def results(self, returned: Any, annotation: Any, definition: ir.Source) -> None:
        tensors = [] if returned is None else list(returned) if isinstance(returned, tuple | list) else [returned]
        if strangers := [type(tensor).__name__ for tensor in tensors if not isinstance(tensor, Tensor)]:
            raise DTypeError(f"{self._name} must return pypto tensors, not {strangers[0]}", definition)
        declared = list(annotation) if isinstance(annotation, tuple | list) else [annotation]
        if all(isinstance(item, Tensor) for item in declared):
            if len(declared) != len(tensors):
                raise DTypeError(f"{self._name} declares {len(declared)} results, but has {len(tensors)}", definition)
            for position, (item, tensor) in enumerate(zip(declared, tensors, strict=True)):
                check_declared(f"result {position} of {self._name}", item, tensor.dtype.value, tensor.dims, definition)
        for tensor in tensors:
            with tl.at(tensor._place and tensor._place.storage.source or definition):
                self._result(place_of(tensor))

    def _result(self, place: Place) -> None:
        storage = place.storage
        if storage.kind is Kind.DECLARED and not storage.is_written:
            raise UnwrittenError("this tensor is returned, but never written", storage.source)
        is_taken = any(result.node is storage.buffer for result in self._results)
        if storage.kind is Kind.GIVEN or is_taken or not place.is_dense_whole or storage.buffer.dtype != place.dtype:
            copy = allocate(Kind.COMPUTED, place.dtype, place.shape)
            copy.narrowed(place.valid).store(place.load())
            is_whole, place = place.is_all_valid, copy
        else:
            is_whole = storage.shadow is None or self.builder.is_written(Region.whole(storage.buffer, place.layout))
        assert isinstance(buffer := place.storage.buffer, ir.Temporary)
        self._partly_written += [] if is_whole else [buffer]
        self._results.append(Parameter(f"result {len(self._results)}", buffer, place.shape, dense_strides(place.shape)))

    def program(self) -> Program:
        builder = self.builder
        faults = [builder.faults] if builder.checks else []
        parameters = (*(item.node for item in (*self._arguments, *self._results)), *faults)
        unread = builder.unread_shadows
        body = filtered(builder.body, lambda node: not (isinstance(node, ir.Store) and node.window.buffer in unread))
        traced = ir.Function(self._name, parameters, body)
        verify(traced)
        blanked = [*self._partly_written, *faults]
        given = ((node, shape) for _, node, shape, _ in self._arguments if isinstance(node, ir.Buffer))
        filled = {buffer for buffer, shape in given if builder.is_written(Region.whole(buffer, shape))}
        return Program(
            traced, self._arguments, self._results, filled, blanked, builder.faults, builder.checks, builder.counters
        )


@contextlib.contextmanager
def tracing_program(name: str) -> Iterator[Tracer]:
    with building() as builder:
        try:
            yield Tracer(name, builder)
        except ir.KernelError as error:
            if type(error) is not ir.KernelError:
                raise
            raise PyptoError(error.message, error.source) from None  # the tile language's own complaints


def check_declared(
    what: str, declared: Tensor, dtype: torch.dtype, shape: Sequence[int], source: ir.Source | None = None
) -> None:
    if dtype != declared.dtype.value:
        raise DTypeError(f"{what} is declared as {declared.dtype}, but is {type_name(dtype)}", source)
    if len(shape) != declared.ndim or any(
        want not in (DYNAMIC, got) for want, got in zip(declared.dims, shape, strict=True)
    ):
        raise ShapeError(f"{what} is declared with shape {declared.shape}, but has shape {list(shape)}", source)

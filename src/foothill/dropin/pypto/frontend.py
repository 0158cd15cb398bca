"""The two ways to make a kernel: the `jit` decorator, and `with function(...)`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from pypto import launching
from pypto.dtypes import DataType, data_type
from pypto.errors import DTypeError, PyptoError, ScopeError
from pypto.fingerprint import Bindings, fingerprint
from pypto.language import builder
from pypto.language.scalars import SymbolicScalar
from pypto.language.tensor import Tensor, place_of
from pypto.program import Program, interned
from pypto.tracer import Layout, check_declared, tracing_program
from pypto.verification.settings import settings

from foothill.kernel import ir
from foothill.runtime.internals import never_compiled
from foothill.runtime.replay import Selector

KERNELS_KEPT = 512  # of those that may be decorated again
PROGRAMS_KEPT = 256  # for each kernel
_KNOWN_OPTIONS = {"runtime_options": {"run_mode": (0, 1)}, "debug_options": {"runtime_debug_mode": (0, 1)}}
# A selector compares with ==, which does not tell (1,) from (1.0,), so it is trusted with these alone.
_TOLD_APART = frozenset({int, float, bool, str, type(None), DataType, torch.dtype})
Options = Mapping[str, Any] | None


class _Unknown(Exception):
    """The selector has not seen arguments like these."""


class _Specialisations:
    """What kernels with one fingerprint share. It holds no function, since each traces with its own."""

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.programs: dict[Hashable, Program] = {}
        self.offered = threading.local()
        self.select = Selector(functools.partial(_take_offer, self.offered), PROGRAMS_KEPT)


def _take_offer(offered: threading.local, *args: Any) -> Any:
    if (runner := vars(offered).pop("runner", None)) is None:
        raise _Unknown
    return runner


@functools.lru_cache(KERNELS_KEPT)
def _shared(key: Hashable) -> _Specialisations:
    return _Specialisations(key)


class Kernel:
    """Call it with npu or CPU tensors. It is traced once for each layout of those and each value of other arguments."""

    def __init__(self, body: FunctionType, annotations: dict[str, Any], profiles: bool) -> None:
        self._pypto_body, self._annotations, self._profiles = body, annotations, profiles
        self._known: _Specialisations | None = None
        self._bindings: Bindings | None = None

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__wrapped__"):
            raise AttributeError(f"a pypto kernel has no attribute {name!r}")
        return self._pypto_body if name == "__wrapped__" else getattr(self._pypto_body, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Kernel:
        return self  # as a function does, so that a module which holds a kernel can be copied

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            from pypto import compiling

            return launching.unpacked(compiling.call(self, args, kwargs))
        if builder.active():
            return self._inline(args, kwargs)
        if kwargs or self._profiles or settings.watches:
            return self._call_slowly(args, kwargs)
        try:
            results = self._current().select(*args)
        except (_Unknown, TypeError):  # the second is for an argument that has no hash
            results = None
        return launching.unpacked(self._learn(args) if results is None else results)

    @never_compiled
    def _fingerprint(self) -> Hashable:
        return fingerprint((self._pypto_body, tuple(self._annotations.values())))

    @never_compiled
    def _current(self) -> _Specialisations:
        if self._known is None or self._bindings is None or self._bindings.have_changed():
            key = self._fingerprint()
            if self._known or key is None:  # many kernels are called only once, and the key can tell a change till then
                self._bindings = Bindings(self._pypto_body)
            self._known = _Specialisations(None) if key is None else _shared(key)
        return self._known

    def _inline(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for name, value in self._bind(args, kwargs).arguments.items():
            if isinstance(declared := self._annotations.get(name), Tensor):
                place = place_of(value)
                check_declared(f"argument `{name}` of {self.__name__}", declared, place.dtype, place.shape)
        return self._pypto_body(*args, **kwargs)

    @never_compiled
    def _learn(self, args: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        program, given, _ = self.prepare(args, {})
        constants = [type(arg) for arg in args if not isinstance(arg, torch.Tensor)]
        has_default_tensor = len(launching.tensors_among(given)) != len(args) - len(constants)
        if has_default_tensor or not _TOLD_APART.issuperset(constants):
            return program.select(*given)
        known = self._known
        assert known
        known.offered.runner = program.runner(*given)
        try:
            return known.select(*args)
        finally:
            vars(known.offered).clear()

    @never_compiled
    def _call_slowly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self._profiles and not settings.watches and (bound := self._bind(args, kwargs)).kwargs == {}:
            return self(*bound.args)
        with settings.forgetting_golden_data_on_error():
            program, given, _ = self.prepare(args, kwargs)
        return launching.unpacked(launching.launch(program, given, self._profiles))

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        try:
            bound = _signature(self._pypto_body).bind(*args, **kwargs)
        except TypeError as error:
            raise DTypeError(f"{self.__name__}: {error}") from None
        bound.apply_defaults()
        return bound

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Program, list[Any], list[str]]:
        """The program for these arguments, and the values and names of those that it takes when it runs."""
        values = self._bind(args, kwargs).arguments
        described = {name: self._describe(name, value) for name, value in values.items()}
        names = [name for name, item in described.items() if isinstance(item, Layout) or item is SymbolicScalar]
        known, key = self._current(), fingerprint(tuple(map(_as_key, described.values())))
        if (program := known.programs.get(key)) is None:
            if known.key is not None and self._fingerprint() != known.key:
                known = self._known = _Specialisations(None)  # what the body sees has changed since it was shared
            program = known.programs[key] = interned(self._trace(described))
            if len(known.programs) > PROGRAMS_KEPT:
                known.programs.pop(next(iter(known.programs)), None)
        return program, [values[name] for name in names], names

    def _describe(self, name: str, value: Any) -> Any:
        declared, what = self._annotations.get(name), f"argument `{name}` of {self.__name__}"
        if isinstance(value, torch.Tensor):
            if declared is SymbolicScalar or value.layout != torch.strided:
                raise DTypeError(f"{what} cannot be this kind of tensor")
            value = Layout(value.dtype, tuple(value.shape), value.stride())
        if isinstance(value, Layout):
            if isinstance(declared, Tensor):
                check_declared(what, declared, value.dtype, value.shape)
            data_type(value.dtype)
            return value
        if isinstance(declared, Tensor) or declared is Tensor:
            raise DTypeError(f"{what} must be a torch tensor, not {type(value).__name__}")
        if declared is SymbolicScalar:
            if value is not SymbolicScalar:
                launching.check_scalar(what, value)
            return SymbolicScalar
        if not isinstance(value, Hashable) or fingerprint((value,)) is None or callable(value):
            raise DTypeError(f"{what} must be a tensor, a number, a string, a type, None or a tuple of constants")
        return value

    def _trace(self, described: dict[str, Any]) -> Program:
        with tracing_program(self.__name__) as tracer:
            bound = _signature(self._pypto_body).bind_partial()
            for name, item in described.items():
                if isinstance(item, Layout):
                    item = Tensor.of(tracer.tensor_argument(name, item))
                bound.arguments[name] = tracer.scalar_argument(name) if item is SymbolicScalar else item
            returned = self._pypto_body(*bound.args, **bound.kwargs)
            tracer.check_closed()
            code = self._pypto_body.__code__
            tracer.results(returned, self._annotations.get("return"), ir.Source(code.co_filename, code.co_firstlineno))
            return tracer.program()


def _as_key(described: Any) -> Any:
    return ("tensor", *described) if isinstance(described, Layout) else ("constant", described)


def _signature(body: FunctionType) -> inspect.Signature:
    signature = inspect.signature(body, follow_wrapped=False)
    if any(item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD) for item in signature.parameters.values()):
        raise PyptoError(f"{body.__name__} takes *args or **kwargs, which a kernel cannot")
    return signature


@never_compiled
def _kernel(body: FunctionType, profiles: bool, depth: int) -> Kernel:
    if not isinstance(body, FunctionType):
        raise DTypeError(f"jit takes a Python function, not {type(body).__name__}")
    annotations = body.__annotations__
    if str in map(type, annotations.values()):  # as after `from __future__ import annotations`
        annotations = inspect.get_annotations(body, locals=dict(sys._getframe(depth + 1).f_locals), eval_str=True)
    return Kernel(body, annotations, profiles)


def jit(
    function: FunctionType | None = None, /, *, runtime_options: Options = None, debug_options: Options = None
) -> Any:
    """Make a kernel of a function, as `@jit` or `@jit(...)`. `runtime_debug_mode` 1 writes a profile of each call."""
    if torch.compiler.is_compiling():
        from pypto import compiling

        return compiling.jit_between_graphs(function, runtime_options=runtime_options, debug_options=debug_options)
    for group, options in (("runtime_options", runtime_options), ("debug_options", debug_options)):
        for name, value in options.items() if options else ():
            if name not in _KNOWN_OPTIONS[group]:
                warnings.warn(f"{group}[{name!r}] has no effect in foothill", stacklevel=2)
            elif value not in _KNOWN_OPTIONS[group][name]:
                raise PyptoError(f"{group}[{name!r}] must be 0 or 1, not {value!r}")
    profiles = bool(debug_options and debug_options.get("runtime_debug_mode"))
    if function is not None:
        return _kernel(function, profiles, depth=1)
    return lambda body: _kernel(body, profiles, depth=1)


class Function:
    """What `with function(...) as kernel` gives. After the block, call it with one torch tensor for each argument."""

    def __init__(self, name: str, declared: Sequence[Tensor]) -> None:
        self._name, self._declared = name, declared
        self.program: Program | None = None

    def __call__(self, *tensors: torch.Tensor) -> None:
        if self.program is None:
            raise ScopeError(f"{self._name} can be called only after its `with` block has ended")
        if len(tensors) != len(self._declared) or not all(isinstance(item, torch.Tensor) for item in tensors):
            raise DTypeError(f"{self._name} takes {len(self._declared)} torch tensors")
        for parameter, declared, tensor in zip(self.program.arguments, self._declared, tensors, strict=True):
            check_declared(f"`{parameter.name}` of {self._name}", declared, tensor.dtype, tensor.shape)
        launching.launch_dense(self.program, tensors)


@contextlib.contextmanager
def function(name: str, *tensors: Tensor) -> Iterator[Function]:
    """Trace the block as a kernel over declared tensors. If golden data is set, it then runs on that data."""
    if not all(isinstance(item, Tensor) and item._place is None for item in tensors):
        raise DTypeError("function takes a name, and then tensors that pypto.tensor declared outside any kernel")
    if len(set(map(id, tensors))) < len(tensors):
        raise PyptoError("function was given one tensor twice")
    kernel, variables = Function(str(name), tensors), dict(sys._getframe(2).f_locals)
    with settings.forgetting_golden_data_on_error(), tracing_program(str(name)) as tracer:
        for position, item in enumerate(tensors):
            label = item.name or next((key for key, value in variables.items() if value is item), f"tensor {position}")
            tracer.builder.declared[id(item)] = tracer.tensor_argument(label, Layout.dense(item.dtype.value, item.dims))
        yield kernel
        tracer.check_closed()
        kernel.program = interned(tracer.program())
    if settings.golden is not None:
        launching.launch_on_golden_data(kernel.program)

"""A key for all that a Python function can see, so that a kernel which is decorated again is not traced again."""

import dis
import enum
import functools
import math
import numbers
import operator
import sys
from collections.abc import Hashable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from pypto.dtypes import DataType
from pypto.errors import FRONT_END
from pypto.language.scalars import SymbolicScalar
from pypto.language.tensor import Tensor

from foothill.runtime.internals import never_compiled

_OWN_KEYS = frozenset({int, str, type(None), DataType, torch.dtype, bytes})  # none equals a value of another
_PURE_CLASSES = (Tensor, SymbolicScalar, DataType, int, float, bool, str)
_BACK_DOORS = frozenset({"globals", "eval", "exec", "open", "__import__"})
_UNBOUND = object()
DEEPEST = 12  # of nested containers and functions, which also stops at a cycle


class _Opaque(Exception):
    """The function can see something whose value is not known, or may change unseen."""


def fingerprint(value: Any) -> Hashable | None:
    """Equal for two functions, or constants, only if they trace alike. None if that cannot be told without tracing."""
    try:
        return _key(value, 0)
    except _Opaque:
        return None


def _key(value: Any, depth: int) -> Hashable:
    kind: Any = type(value)
    if kind in _OWN_KEYS:
        return value
    if kind is Tensor and value._place is None:
        return Tensor, value.dtype, _key(value.dims, depth)
    if kind is float or kind is bool:
        return kind, float(value).hex()
    if depth > DEEPEST:
        raise _Opaque
    if kind is tuple or kind is list or kind is torch.Size:
        return kind, *[item if type(item) is int else _key(item, depth + 1) for item in value]
    if kind is FunctionType:
        return value if value.__code__.co_filename.startswith(FRONT_END) else _function_key(value, depth + 1)
    if kind is ModuleType and (value is math or value is operator or value is sys.modules["pypto"]):
        return value
    if kind is dict:
        return kind, _key(list(value.items()), depth + 1)
    if kind is BuiltinFunctionType and value.__module__ in ("math", "_operator"):
        return value
    if isinstance(value, enum.Enum) or any(value is pure for pure in _PURE_CLASSES):
        return kind, value
    if isinstance(value, numbers.Number):  # such as NumPy's
        return kind, repr(value)
    if callable(body := getattr(value, "_pypto_body", None)):
        return _key(body, depth + 1)
    raise _Opaque


def _function_key(function: FunctionType, depth: int) -> Hashable:
    code, scope = function.__code__, function.__globals__
    names = _global_names(code)
    if not _BACK_DOORS.isdisjoint(names) or function.__dict__:
        raise _Opaque
    seen = [_content(cell) for cell in function.__closure__ or ()]
    seen += [scope[name] for name in names if name in scope]
    if function.__defaults__ or function.__kwdefaults__:
        seen += function.__defaults__, function.__kwdefaults__
    return code, code.co_filename, *[item if type(item) is int else _key(item, depth) for item in seen]


class Bindings:
    """The objects that the outer variables of a function, and of the user's functions among those, name now."""

    def __init__(self, function: FunctionType) -> None:
        self._cells: list[tuple[CellType, Any]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        functions = [function]
        for each in functions:
            scope = each.__globals__
            self._cells += (cells := [(cell, _content(cell)) for cell in each.__closure__ or ()])
            self._globals += (named := [(scope, name, scope.get(name)) for name in _global_names(each.__code__)])
            for binding in (*cells, *named):
                value = binding[-1]
                called: Any = getattr(value, "_pypto_body", value) if callable(value) else None
                is_users = type(called) is FunctionType and not called.__code__.co_filename.startswith(FRONT_END)
                if is_users and called not in functions:
                    functions.append(called)

    @never_compiled
    def have_changed(self) -> bool:
        for scope, name, value in self._globals:
            if scope.get(name) is not value:
                return True
        for cell, value in self._cells:  # noqa: SIM110 (every call comes here, and a generator costs twice as much)
            if _content(cell) is not value:
                return True
        return False


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


@functools.lru_cache(1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    """Those that the code, and any code inside it, reads."""
    names: dict[str, None] = {}
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names[instruction.argval] = None
        elif instruction.opname == "IMPORT_NAME":
            names["__import__"] = None
    for inner in (_global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        names.update(dict.fromkeys(inner))
    return tuple(names)

"""A key for all that a Python function can see, so that a kernel which is decorated again is not traced again."""

import dis
import enum
import functools
import math
import numbers
import operator
import sys
from collections.abc import Hashable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from pypto.dtypes import DataType
from pypto.errors import FRONT_END
from pypto.language.scalars import SymbolicScalar
from pypto.language.tensor import Tensor

_OWN_KEYS = frozenset({int, str, type(None), DataType, torch.dtype, bytes})  # none equals a value of another
_PURE_CLASSES = (Tensor, SymbolicScalar, DataType, int, float, bool, str)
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
    if names is None or function.__dict__:
        raise _Opaque
    try:
        seen = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a variable that is not yet bound
        raise _Opaque from None
    seen += [scope[name] for name in names if name in scope]
    if function.__defaults__ or function.__kwdefaults__:
        seen += function.__defaults__, function.__kwdefaults__
    return code, code.co_filename, *[item if type(item) is int else _key(item, depth) for item in seen]


@functools.lru_cache(1024)
def _global_names(code: CodeType) -> tuple[str, ...] | None:
    """Those that the code, and any code inside it, reads. None if it can also reach values in another way."""
    names: dict[str, None] = {}
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names[instruction.argval] = None
        elif instruction.opname == "IMPORT_NAME":
            return None
    for inner in (_global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        if inner is None:
            return None
        names.update(dict.fromkeys(inner))
    return tuple(names) if names.keys().isdisjoint(("globals", "eval", "exec", "open", "__import__")) else None

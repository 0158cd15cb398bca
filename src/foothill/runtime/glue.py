"""Loads the glue. That alone registers no device: `foothill.device.activate` does."""

import ctypes
import types
from collections.abc import Callable
from typing import Any

import torch

from foothill.runtime.build import BuildError, library_path
from foothill.runtime.internals import identity_of, never_compiled
from foothill.runtime.locks import fork_safe_lock
from foothill.runtime.registration import lasting_library

# The Python functions that the glue calls, by name.
HOOKS: dict[str, Callable[..., Any]] = {}

_lock = fork_safe_lock()
_library = lasting_library("foothill")
_functions: types.SimpleNamespace | None = None
_failure: str | None = None  # a process tries to build only once


def native() -> Any:
    """The functions that native/glue.cpp defines. The first call builds them if need be, or raises `BuildError`."""
    global _functions, _failure
    if _functions is None:
        with _lock:
            if _failure is not None:
                raise BuildError(_failure)
            try:
                _functions = _functions or _load()
            except BuildError as error:
                _failure = str(error)
                raise
    return _functions


@never_compiled
def _call_hook(name: str, arguments: list[Any]) -> Any:
    return HOOKS[name](*arguments)


def _load() -> types.SimpleNamespace:
    path = library_path()
    try:
        library = ctypes.PyDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"foothill could not load its native glue: {error}. Delete that file to have it built again, or, "
            "if its folder forbids executable files, set FOOTHILL_CACHE_DIR to one that does not."
        ) from None
    functions = types.SimpleNamespace()
    library.foothill_define.restype = None
    library.foothill_define(ctypes.py_object(vars(functions)), ctypes.c_size_t(object.__basicsize__))
    probe = torch.Tensor()
    if functions.tensor_address(probe) != identity_of(probe):
        raise BuildError(f"this build of torch {torch.__version__} lays tensors out unlike its releases: install one")
    _library.define("_hook(str name, Any[] arguments) -> Any")
    _library.impl("_hook", _call_hook, "CPU")
    return functions

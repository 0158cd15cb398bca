"""The operators of `torch.ops.npu` and `torch.ops.atb`, and the dtype codes, under their names in `torch_npu`.

Defining the operators takes a tenth of a second, so it waits until a program first asks for one.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from foothill.runtime.internals import OpNamespace

_NAMESPACES = ("npu", "atb")


class _DefinedOnDemand(OpNamespace):
    __module__ = OpNamespace.__module__  # each operator takes it, and FX prints and pickles them by it

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            importlib.import_module("foothill.fused")
        # Asking torch again would replace the object under which the import has just registered the operator.
        return vars(self)[name] if name in vars(self) else super().__getattr__(name)


def define_on_demand() -> None:
    for namespace in _NAMESPACES:
        getattr(torch.ops, namespace).__class__ = _DefinedOnDemand


def _with_state_as_out(operator: Any) -> Callable[..., Any]:
    """torch_npu takes an optimizer step's three written arguments as one tuple."""

    def step(*args: Any, out: Sequence[torch.Tensor], **kwargs: Any) -> Any:
        var, m, v = out
        return operator(*args, var=var, m=m, v=v, **kwargs)

    return step


def lookup(name: str) -> Any:
    """What `torch_npu.<name>` is. An operator that foothill lacks is no attribute, so that callers' fallbacks work."""
    if not name.startswith("__"):
        from foothill.fused.dtypes import CARD_CODES

        if name in CARD_CODES and name != "bool":  # as a global of torch_npu, that one would hide the builtin
            return CARD_CODES[name]
        for namespace in _NAMESPACES:
            if hasattr(getattr(torch.ops, namespace), name) and name != "name":
                operator = getattr(getattr(torch.ops, namespace), name)
                return _with_state_as_out(operator) if name.startswith("npu_apply_adam") else operator
    if name.lstrip("_").startswith("npu_"):
        raise AttributeError(f"foothill does not implement torch_npu.{name}; docs/coverage.md lists what it does")
    raise AttributeError(f"foothill does not implement torch_npu.{name}")

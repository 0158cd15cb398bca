"""An operator's schema, read from the annotations of its composition."""

from __future__ import annotations

import inspect
import string
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

# Annotations that say more about an argument than its Python type does.
Written = Tensor  # the operator writes it in place; as a result, it is the next written argument itself
Given = Tensor  # a result that is an item of the operator's one written list
HostTensor = Tensor  # it may be on the CPU
DtypeCode = int  # a torch.dtype, which torch passes as its number, or one of the card's own: see `dtypes`
SymInt = int  # a compiled graph may leave its value open

_TYPES = {
    "Tensor": "Tensor",
    "Given": "Tensor(a!)",
    "HostTensor": "Tensor",
    "DtypeCode": "int",
    "torch.dtype": "ScalarType",
    **{name: name for name in ("int", "SymInt", "float", "bool", "str")},
}


def schema_of(function: Callable[..., Any]) -> str:
    """The schema without the name. The function's module must use `from __future__ import annotations`."""
    signature = inspect.signature(function)
    letters = iter(string.ascii_lowercase)
    arguments: list[str] = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        arguments.append(f"{_spell(parameter.annotation, letters)} {parameter.name}{default}")

    letters = iter(string.ascii_lowercase)
    returned = signature.return_annotation
    results = [] if returned == "None" else returned.removeprefix("tuple[").split(", ")
    if returned.startswith("tuple["):
        results[-1] = results[-1].removesuffix("]")
    return f"({', '.join(arguments)}) -> ({', '.join(_spell(result, letters) for result in results)})"


def _spell(annotation: str, letters: Iterator[str]) -> str:
    if annotation.endswith(" | None"):
        return _spell(annotation.removesuffix(" | None"), letters) + "?"
    if annotation.startswith("list["):
        return _spell(annotation[len("list[") : -1], letters) + "[]"
    return f"Tensor({next(letters)}!)" if annotation == "Written" else _TYPES[annotation]


def extend_signature(
    function: Callable[..., Any], base: Callable[..., Any], keywords: dict[str, tuple[str, Any]], returned: str
) -> Callable[..., Any]:
    """Give `function` the parameters of `base`, and then `keywords`, which maps names to (annotation, default)."""
    extra = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
        for name, (annotation, default) in keywords.items()
    ]
    parameters = [*inspect.signature(base).parameters.values(), *extra]
    function.__dict__["__signature__"] = inspect.Signature(parameters, return_annotation=returned)
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters} | {"return": returned}
    return function

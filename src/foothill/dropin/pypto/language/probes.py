"""Printing and saving tensors from inside a kernel. These run under verification, and cost nothing otherwise."""

import os
import string
from dataclasses import dataclass
from typing import Any

import torch
from pypto.errors import PyptoError
from pypto.language import scalars
from pypto.language.builder import current
from pypto.language.scalars import SymbolicScalar
from pypto.language.tensor import Tensor, place_of

from foothill.kernel import ir, tracing
from foothill.kernel import language as tl


@dataclass(eq=False)
class Probe(ir.Node):
    """Prints `items`, or with a `file` saves the first of them under a name that the rest fill in."""

    items: tuple[ir.Value | str, ...]
    types: tuple[torch.dtype | None, ...]  # of the items that are tensors
    file: str | None = None
    keys: tuple[str, ...] = ()


def pass_verify_print(*values: Any) -> None:
    """Print tensors, symbolic scalars and anything else, each time that the interpreter comes here."""
    tracing.current().add(Probe(*_items(values)))


def pass_verify_save(tensor: Tensor, name: str, /, **fields: Any) -> None:
    """Save the valid part of a tensor in the output folder. `$key` in `name` stands for the value of a keyword."""
    place_of(tensor)
    template = string.Template(name) if isinstance(name, str) else None
    if template is None or not template.is_valid():
        raise PyptoError(f"{name!r} is not a name in which each $ starts a key; write $$ for a dollar sign")
    if missing := [key for key in template.get_identifiers() if key not in fields]:
        raise PyptoError(f"the name {name!r} needs the keyword {missing[0]}")
    if any(isinstance(value, Tensor) for value in fields.values()):
        raise PyptoError("a tensor cannot be part of a file's name")
    file = template.substitute(
        {key: 0 if isinstance(value, SymbolicScalar) else value for key, value in fields.items()}
    )
    if not file or file.startswith(".") or any(mark in file for mark in (os.sep, "\\", "\0")):
        raise PyptoError(f"{file!r} is not a plain file name. Files are written only in the output folder")
    tracing.current().add(Probe(*_items([tensor, *fields.values()]), name, tuple(fields)))


def _items(values: Any) -> tuple[tuple[ir.Value | str, ...], tuple[torch.dtype | None, ...]]:
    current()
    items = tuple(map(_item, values))
    return items, tuple(value.dtype.value if isinstance(value, Tensor) else None for value in values)


def _item(value: Any) -> ir.Value | str:
    if isinstance(value, Tensor):
        return place_of(value).ref().load().value  # what is unwritten may be shown, and shows as NaN
    return tl.as_tile(scalars.operand(value)).value if isinstance(value, SymbolicScalar) else str(value)

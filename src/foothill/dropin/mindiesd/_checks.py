"""Argument checks that raise `ParametersInvalid`. Dynamo traces them, and a message is built only on failure."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

from mindiesd.utils.exception import ParametersInvalid
from torch import Tensor


def check_type(name: str, value: Any, expected: type) -> None:
    if not isinstance(value, expected):
        raise ParametersInvalid(f"{name} must be of type {expected.__name__}, but got {type(value).__name__}.")


def check_tensor(name: str, value: Any, *ranks: int) -> None:
    check_type(name, value, Tensor)
    if value.ndim not in ranks:
        wanted = " or ".join(f"{rank}D" for rank in ranks)
        raise ParametersInvalid(f"Expected {name} to be {wanted}, but got shape {list(value.shape)}.")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise ParametersInvalid(f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}.")


def warn_of_unknown(function: str, options: Mapping[str, Any], known: Collection[str] = ()) -> None:
    """MindIE-SD drops keywords that it does not know, so programs that pass them must go on running."""
    for name in options:
        if name not in known:
            hint = f"; its options are {', '.join(known)}" if known else ""
            warnings.warn(f"{function} has no option {name!r}, which has no effect{hint}", stacklevel=3)

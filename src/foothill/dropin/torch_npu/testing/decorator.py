"""One test for each combination of types and formats."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch

_Test = Callable[..., Any]


class Dtypes:
    def __init__(self, *dtypes: torch.dtype) -> None:
        if not dtypes or not all(isinstance(dtype, torch.dtype) for dtype in dtypes):
            raise RuntimeError(f"Dtypes takes one or more torch dtypes, not {dtypes}")
        self.args = dtypes

    def __call__(self, test: Any) -> _Test:
        test.dtypes = self.args
        return test


class Formats:
    def __init__(self, *formats: int) -> None:
        if not formats:
            raise RuntimeError("Formats takes one or more formats")
        self.args = formats

    def __call__(self, test: Any) -> _Test:
        test.formats = self.args
        return test


def instantiate_tests(cls: type) -> type:
    """Replace each method marked with `Dtypes` or `Formats` by methods named like `test_add_float16_29`."""
    for name, test in list(vars(cls).items()):
        axes = {word: getattr(test, f"{word}s") for word in ("dtype", "format") if hasattr(test, f"{word}s")}
        if not axes:
            continue
        parameters = [_parameter_for(word, test) for word in axes]
        device = {"device": "npu"} if "device" in inspect.signature(test).parameters else {}
        delattr(cls, name)
        for values in itertools.product(*axes.values()):
            label = "_".join([name, *(str(value).removeprefix("torch.") for value in values)])
            setattr(cls, label, _bound(test, label, dict(zip(parameters, values, strict=True), **device)))
    return cls


def _parameter_for(word: str, test: _Test) -> str:
    matches = [name for name in inspect.signature(test).parameters if word in name]
    if len(matches) != 1:
        raise RuntimeError(f"{test.__name__} needs one parameter with {word!r} in its name, and has {matches}")
    return matches[0]


def _bound(test: _Test, name: str, arguments: dict[str, Any]) -> _Test:
    @functools.wraps(test)
    def instance(self: Any) -> Any:
        return test(self, **arguments)

    instance.__name__ = name
    del instance.__wrapped__  # else pytest takes the bound parameters for fixtures
    return instance

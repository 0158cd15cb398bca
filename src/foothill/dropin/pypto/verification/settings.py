"""The options of verification, and the golden data that waits for the next kernel."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pypto.dtypes import type_name
from pypto.errors import DTypeError, PyptoError, ShapeError


class Golden(NamedTuple):
    data: Sequence[torch.Tensor | None] | None
    expected: Sequence[torch.Tensor | None]


@dataclass(frozen=True)
class Options:
    enable_pass_verify: bool = False
    rtol: float | None = None
    atol: float | None = None
    output_dir: Path | None = None
    draw_mismatch: bool = False


@dataclass
class Settings:
    options: Options = field(default_factory=Options)
    golden: Golden | None = None
    watches: bool = False  # whether the next call of a kernel is to be checked

    def set_golden(self, golden: Golden | None) -> None:
        self.golden = golden
        self.watches = self.options.enable_pass_verify or golden is not None

    def take_golden(self) -> Golden | None:
        golden = self.golden
        self.set_golden(None)
        return golden

    @contextlib.contextmanager
    def forgetting_golden_data_on_error(self) -> Iterator[None]:
        """The data was meant for the kernel that failed, and must not meet the next one."""
        try:
            yield
        except Exception:
            self.take_golden()
            raise

    def output_folder(self) -> Path:
        return self.options.output_dir or Path(os.environ.get("TILE_FWK_OUTPUT_DIR") or "pypto_output").absolute()


settings = Settings()
_UNCHANGED: Any = object()


def set_verify_options(
    *,
    enable_pass_verify: bool = _UNCHANGED,
    rtol: float | None = _UNCHANGED,
    atol: float | None = _UNCHANGED,
    output_dir: str | os.PathLike[str] | None = _UNCHANGED,
    draw_mismatch: bool = _UNCHANGED,
) -> None:
    """Change the options that are named. None brings back the default of a tolerance or of the folder."""
    changes = {name: value for name, value in locals().items() if value is not _UNCHANGED}
    for name in ("rtol", "atol"):
        value = changes.get(name)
        if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise PyptoError(f"{name} must be a finite number that is not negative, not {value!r}")
    if changes.get("output_dir") is not None:
        changes["output_dir"] = Path(changes["output_dir"]).absolute()
    settings.options = replace(settings.options, **changes)
    settings.set_golden(settings.golden)


def set_verify_golden_data(
    data: Sequence[torch.Tensor | None] | None = None, goldens: Sequence[torch.Tensor | None] | None = None
) -> None:
    """What the next kernel must leave in its tensor arguments, and then return. None skips one.

    `data` is what a `function` block runs on, in the same order. With no arguments, this forgets both.
    """
    for what, items in (("data", data), ("goldens", goldens)):
        if items is not None and not (isinstance(items, Sequence) and all(map(_is_tensor_or_none, items))):
            raise DTypeError(f"{what} must be a list of torch tensors and None")
    if data is not None:
        if goldens is None:
            raise PyptoError("data was given with no goldens; a decorated kernel takes `goldens=[...]` alone")
        check_count(len(data), len(goldens))
        for position, (tensor, golden) in enumerate(zip(data, goldens, strict=True)):
            if tensor is not None and golden is not None:
                check_alike(f"tensor {position}", tensor, "its golden", golden)
    # Copies, since a golden may be the very tensor that the kernel is about to overwrite.
    copies = [None if golden is None else golden.detach().to("cpu", copy=True) for golden in goldens or ()]
    settings.set_golden(None if goldens is None else Golden(None if data is None else list(data), copies))


def _is_tensor_or_none(item: Any) -> bool:
    return item is None or isinstance(item, torch.Tensor)


def check_count(tensors: int, goldens: int) -> None:
    if tensors != goldens:
        raise PyptoError(f"there are {tensors} tensors, but {goldens} goldens; give None for one that is not compared")


def check_alike(name: str, tensor: Any, other_name: str, other: Any) -> None:
    """Both have a `dtype` and a `shape`."""
    if tensor.dtype != other.dtype:
        types = type_name(tensor.dtype), type_name(other.dtype)
        raise DTypeError(f"ErrCode: FB4003: {name} is {types[0]}, but {other_name} is {types[1]}")
    if tuple(tensor.shape) != tuple(other.shape):
        shapes = list(tensor.shape), list(other.shape)
        raise ShapeError(f"ErrCode: FB4002: {name} has shape {shapes[0]}, but {other_name} has shape {shapes[1]}")

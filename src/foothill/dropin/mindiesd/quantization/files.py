"""The two files that msmodelslim exports: a JSON description of the layers, and their tensors beside it."""

import json
import math
import re
from collections.abc import Collection, KeysView
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
from mindiesd.utils.exception import ConfigError, ParametersInvalid
from torch import Tensor

_RANK_SUFFIX = re.compile(r"_[0-9]+$")


class Weights(Protocol):
    """What layers need of an open safetensors file."""

    def keys(self) -> Collection[str]: ...

    def get_tensor(self, name: str) -> Tensor: ...


def for_this_rank(path: Path) -> Path:
    """A description whose name ends in `_<digits>` stands for one file for each rank."""
    if not _RANK_SUFFIX.search(path.stem):
        return path
    if not (dist.is_available() and dist.is_initialized()):
        raise ConfigError(
            f"{path.name} ends in a rank, so it needs a process group. Call torch.distributed.init_process_group, "
            "or for one device remove the suffix from the names of the description and the weights."
        )
    return path.with_stem(_RANK_SUFFIX.sub(f"_{dist.get_rank()}", path.stem))


def read_description(path: Path) -> dict[str, Any]:
    """The entries, with the names of algorithms in upper case."""

    def entries(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            key, value = key.strip(), value.strip().upper() if isinstance(value, str) else value
            if key in result and result[key] != value:
                raise ConfigError(f"{path} gives {key!r} twice, as {result[key]!r} and as {value!r}.")
            result[key] = value
        return result

    if path.is_dir():
        raise ConfigError(f"{path} is a folder. Pass the quant_model_description*.json file in it.")
    try:
        description = json.loads(path.read_bytes(), object_pairs_hook=entries, strict=False)
    except ValueError as error:
        raise ConfigError(f"{path} is not a JSON description: {error}") from error
    if not isinstance(description, dict) or not isinstance(description.get("model_quant_type"), str):
        raise ParametersInvalid(f'{path} must be a JSON object with an entry such as "model_quant_type": "W8A8".')
    return description


class WeightFile:
    """The tensors that belong to a description. Only safetensors is read, so nothing is ever unpickled."""

    def __init__(self, description: Path, quant_type: str) -> None:
        import safetensors

        rank = _RANK_SUFFIX.search(description.stem)
        path = description.with_name(f"quant_model_weight_{quant_type.lower()}{rank[0] if rank else ''}.safetensors")
        if not path.is_file():
            others = ", ".join(sorted(other.name for other in path.parent.glob("*.safetensors"))) or "none"
            raise FileNotFoundError(
                f"model_quant_type {quant_type} needs the weights in {path}. The safetensors files there: {others}."
            )
        try:
            self._file = safetensors.safe_open(path, framework="pt")
        except safetensors.SafetensorError as error:
            raise ConfigError(f"{path} is not a whole safetensors file: {error}") from error
        self._names = dict.fromkeys(self._file.keys())

    def keys(self) -> KeysView[str]:
        return self._names.keys()

    def get_tensor(self, name: str) -> Tensor:
        return self._file.get_tensor(name).clone()  # the file is mapped, and may be overwritten while the model lives


class LayerTensors:
    """One layer's tensors, each checked as it is read."""

    def __init__(self, weights: Weights | None, prefix: str | None) -> None:
        if weights is None or prefix is None:
            raise ParametersInvalid("A quantised layer needs weights and the prefix of its tensors.")
        self._weights, self.prefix = weights, prefix

    def __contains__(self, name: str) -> bool:
        names = self._weights.keys()
        return f"{self.prefix}.{name}" in names

    def get(self, name: str, dtypes: Collection[torch.dtype] | None = None) -> Tensor:
        if name not in self:
            raise ParametersInvalid(f"The quantised weights lack {self.prefix}.{name}.")
        tensor = self._weights.get_tensor(f"{self.prefix}.{name}")
        if dtypes is not None and tensor.dtype not in dtypes:
            raise self.refuse(name, f"must be {' or '.join(map(str, dtypes))}, but is {tensor.dtype}")
        return tensor

    def shaped(self, name: str, *shapes: tuple[int, ...], dtypes: Collection[torch.dtype] | None = None) -> Tensor:
        """The tensor in the first of `shapes` that it has, apart from dimensions of size 1."""
        tensor = self.get(name, dtypes)
        for shape in shapes:
            if [size for size in shape if size != 1] == [size for size in tensor.shape if size != 1]:
                return tensor.reshape(shape)
        wanted = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise self.refuse(name, f"must have shape {wanted} to fit the model, but has {list(tensor.shape)}")

    def per_channel(self, name: str, *shape: int, dtypes: Collection[torch.dtype] | None = None) -> Tensor:
        """A tensor of `shape`, whose last dimension may be stored as one value for all channels."""
        return self.shaped(name, shape, (*shape[:-1], 1), dtypes=dtypes).expand(shape).contiguous()

    def columns(self, name: str, rows: int) -> int:
        """The number of values that the tensor has for each of `rows` rows."""
        return max(1, math.ceil(self.get(name).numel() / rows))

    def refuse(self, name: str, reason: str) -> ParametersInvalid:
        return ParametersInvalid(f"{self.prefix}.{name} {reason}.")

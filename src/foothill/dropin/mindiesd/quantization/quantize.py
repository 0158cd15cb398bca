"""`quantize`: replaces a model's layers as a description says."""

import inspect
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mindiesd._checks import check_choice, check_type, warn_of_unknown
from mindiesd.quantization import layer as layers
from mindiesd.quantization.files import LayerTensors, WeightFile, for_this_rank, read_description
from mindiesd.quantization.timestep import TimestepPolicyConfig
from mindiesd.utils.exception import ConfigError, ParametersInvalid
from torch import nn

_STATIC = (
    "W8A8",
    "W8A8_PER_CHANNEL",
    "W8A8_PER_TENSOR",
    "W8A8_PER_CHANNEL_PER_TOKEN",
    "W8A8_PER_CHANNEL_PER_TENSOR",
    "W8A8_PER_TENSOR_PER_TOKEN",
)
# For each algorithm, the class that replaces nn.Linear and the options that it is given.
_LINEAR: dict[str, tuple[type[nn.Module], dict[str, bool]]] = {
    **{name: (layers.W8A8QuantLinear, {}) for name in _STATIC},
    **{name: (layers.WeightQuantLinear, {}) for name in ("W8A16", "W8A16_GPTQ")},
    **{name: (layers.WeightQuantLinear, {"is_w4": True}) for name in ("W4A16", "W4A16_AWQ", "W4A16_GPTQ")},
    "W8A8_TIMESTEP": (layers.W8A8TimeStepQuantLinear, {}),
    "W8A8_DYNAMIC": (layers.W8A8QuantLinear, {"is_dynamic": True}),
    "W4A4_DYNAMIC": (layers.W4A4QuantLinear, {"is_dynamic": True}),
    "W8A8_MXFP8": (layers.W8A8MXFP8QuantLinear, {"is_dynamic": True}),
    "W4A4_MXFP4": (layers.W4A4MXFP4QuantLinear, {"is_dynamic": True}),
    "W4A4_MXFP4_DUALSCALE": (layers.W4A4MXFP4DualQuantLinear, {"is_dynamic": True}),
}
_ATTENTION = "FP8_DYNAMIC"
_FLOAT = ("FLOAT", "NO_QUANT")
_MODEL_TYPES = (*_LINEAR, _ATTENTION, "NO_QUANT", "INT8", "MIXED_PERCISION", "W4A8_AWQ", "W4A4_MXFP4_SVD")
# The entries that describe a module, in order of precedence.
_SUFFIXES = (".linear.weight", ".weight", "", ".fa_q.scale", ".quant_type")


def quantize(model: nn.Module, quant_des_path: str | os.PathLike[str], **kwargs: Any) -> nn.Module:
    """Replace layers of `model` in place with quantised ones, and return it. On an error it stays as it was.

    Options: `dtype` (bfloat16 or float16), `timestep_config`, `use_nz`, and `map`, which gives the class that
    replaces each class of module.
    """
    check_type("model", model, nn.Module)
    if not isinstance(quant_des_path, str | os.PathLike) or not str(quant_des_path).strip():
        raise ConfigError(f"quant_des_path must be the path of a description, but got {quant_des_path!r}.")
    classes = _check_options(kwargs)
    path = for_this_rank(Path(quant_des_path))
    description = read_description(path)
    check_choice(f"model_quant_type in {path}", description["model_quant_type"], _MODEL_TYPES)
    weights = WeightFile(path, description["model_quant_type"])

    built: dict[str, nn.Module] = {}
    applied: set[str] = set()
    for name, module in model.named_modules(remove_duplicate=False):
        keys = [name + suffix for suffix in _SUFFIXES if name + suffix in description]
        if not name or not keys or any(description[key] in _FLOAT for key in keys):
            continue
        algorithm = description[keys[0]]
        if algorithm == _ATTENTION and not isinstance(module, nn.Linear):
            built[f"{name}.fa_quant"] = _placed_like(layers.FP8RotateQuantFA(name, weights), module)
        elif issubclass(type(module), (*classes, nn.Linear)):
            check_choice(f"The algorithm of {keys[0]} in {path}", algorithm, (*_LINEAR, "FLOAT"))
            built[name] = _placed_like(_replacement(name, module, algorithm, weights, classes, kwargs), module)
        else:
            continue
        applied.update(keys)

    _report_unused(path, description, applied)
    for name, replacement in built.items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, replacement)
    return model


def _check_options(options: dict[str, Any]) -> Mapping[type[nn.Module], type[nn.Module]]:
    """Returns `map`."""
    check_choice("dtype", options.get("dtype", torch.bfloat16), (torch.bfloat16, torch.float16))
    if options.get("timestep_config") is not None:
        check_type("timestep_config", options["timestep_config"], TimestepPolicyConfig)
    classes = options.get("map") or {}
    check_type("map", classes, dict)
    if not all(isinstance(item, type) and issubclass(item, nn.Module) for item in (*classes, *classes.values())):
        raise ParametersInvalid(f"map must go from classes of modules to their replacements, but got {classes}.")
    if not classes:  # the classes in a map may have options of their own
        warn_of_unknown("quantize", options, ("dtype", "timestep_config", "use_nz", "map"))
    return classes


def _replacement(
    name: str,
    module: nn.Module,
    algorithm: str,
    weights: WeightFile,
    classes: Mapping[type[nn.Module], type[nn.Module]],
    options: dict[str, Any],
) -> nn.Module:
    default, fixed = _LINEAR[algorithm]
    replacing = next((new for old, new in classes.items() if isinstance(module, old)), default)
    # The new layer takes what it shares with the old one's attributes, such as in_features.
    arguments = {
        parameter: getattr(module, parameter)
        for parameter in inspect.signature(replacing).parameters
        if parameter != "dtype" and hasattr(module, parameter)
    }
    arguments |= {"bias": getattr(module, "bias", None) is not None, "weights": weights, "prefix": name}
    tensors = LayerTensors(weights, name)
    if "div.mul_scale" in tensors:
        width = arguments.get("in_features") or tensors.columns("div.mul_scale", 1)
        arguments |= {"mul_scale": tensors.per_channel("div.mul_scale", width), "prefix": f"{name}.linear"}
    return replacing(**{**options, **arguments, **fixed})


def _placed_like(layer: nn.Module, module: nn.Module) -> nn.Module:
    tensor = next(module.parameters(), None)
    if tensor is not None and tensor.device.type == "npu":
        layer.to(tensor.device)
    return layer.train(module.training)


def _report_unused(path: Path, description: dict[str, Any], applied: set[str]) -> None:
    """Quantised entries that changed nothing, as when the description is of another model or has another prefix."""
    entries = {key: value for key, value in description.items() if key not in applied and value not in _FLOAT}
    unused = [key for key in entries if key.endswith(tuple(filter(None, _SUFFIXES)))]
    if not applied and not unused:  # layers may go by their bare names, or sit in a nested object
        del entries["model_quant_type"]
        unused = [key for key, value in entries.items() if value in _MODEL_TYPES or (value and isinstance(value, dict))]
    if not unused:
        return
    listed = ", ".join(unused[:3]) + (f" and {len(unused) - 3} more" if len(unused) > 3 else "")
    if not applied:
        raise ConfigError(f"{path} quantises no layer: the model has no linear or attention layer for {listed}.")
    warnings.warn(f"{path}: the model has no linear or attention layer for {listed}, so that stays float", stacklevel=3)

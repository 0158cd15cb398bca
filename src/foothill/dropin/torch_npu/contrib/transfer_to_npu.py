"""Importing this module sends a program that was written for CUDA to the npu device. It does so by patching torch."""

import functools
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed
import torch_npu
import torch_npu.profiler

from foothill.runtime import backing
from foothill.runtime.internals import DeviceContext, allow_on_lazy_parameters, factory_functions, settle_triton_support

_DEVICE_KEYWORDS = {"backend", "device", "device_id", "device_ids", "device_type", "map_location", "output_device"}
_CUDA_DEVICE = re.compile(r"cuda(:\d+)?")
_CUDA_BACKEND = re.compile(r"(\w+:\w+,)*(cuda:)?nccl(,\w+:\w+)*")
_OTHER_FACTORIES = [
    "empty_like",
    "full_like",
    "normal",
    "ones_like",
    "rand_like",
    "randint_like",
    "randn_like",
    "zeros_like",
    "hamming_window",
    "from_file",
    "load",
]
_TENSOR_METHODS = ["new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros", "npu", "to"]


def _to_npu(value: Any) -> Any:
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if isinstance(value, str) and (_CUDA_DEVICE.fullmatch(value) or _CUDA_BACKEND.fullmatch(value)):
        return value.replace("cuda", "npu").replace("nccl", "hccl")
    return value


def _keyword_to_npu(value: Any) -> Any:
    if isinstance(value, dict):
        return {source: _to_npu(target) for source, target in value.items()}
    return [_to_npu(item) for item in value] if isinstance(value, list) else _to_npu(value)


def _translate(args: Iterable[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    keywords = {name: _keyword_to_npu(value) if name in _DEVICE_KEYWORDS else value for name, value in kwargs.items()}
    return [_to_npu(value) for value in args], keywords


def _translated(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        positional, keywords = _translate(args, kwargs)
        return function(*positional, **keywords)

    return call


def _translate_arguments(owner: Any, names: Iterable[str]) -> None:
    for name in names:
        setattr(owner, name, _translated(getattr(owner, name)))


def _translated_class(original: Any) -> type:
    """A native class takes no patch, so stand in for it, in `isinstance` too."""

    class StandIn(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return _translated(original if cls is stand_in else super().__call__)(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original) if cls is stand_in else super().__instancecheck__(instance)

    stand_in = StandIn(original.__name__, (original,), {})
    return stand_in


def _patch_tensors() -> None:
    # The set is cached first, since a default device looks for the original functions in it.
    factories = {function.__name__ for function in factory_functions()}
    _translate_arguments(torch, {name for name in factories if hasattr(torch, name)}.union(_OTHER_FACTORIES))
    _translate_arguments(torch.fft, ["fftfreq", "rfftfreq"])
    _translate_arguments(torch.Tensor, _TENSOR_METHODS)
    allow_on_lazy_parameters(torch.Tensor.to)  # type: ignore[attr-defined]
    _translate_arguments(torch.nn.Module, ["npu", "to", "to_empty"])
    for context in (DeviceContext, torch.amp.autocast, torch.amp.GradScaler):
        _translate_arguments(context, ["__init__"])
    for name in ("Event", "Generator", "Stream"):
        setattr(torch, name, _translated_class(getattr(torch, name)))
    for owner, old, new in (
        (torch.Tensor, "cuda", "npu"),
        (torch.Tensor, "is_cuda", "is_npu"),
        (torch.nn.Module, "cuda", "npu"),
    ):
        setattr(owner, old, getattr(owner, new))


def _patch_cuda_module() -> None:
    npu = torch_npu.npu
    npu.utils._DEVICE_TYPES.add("cuda")
    for source in (npu, npu.amp, npu.amp.autocast_mode, npu.amp.grad_scaler, npu.memory, npu.random):
        target = sys.modules[source.__name__.replace("torch_npu.npu", "torch.cuda")]
        for name in dir(target):
            ours = getattr(source, name.replace("CUDA", "NPU"), None)
            if not name.startswith("_") and getattr(ours, "__module__", "").startswith("torch_npu"):
                setattr(target, name, ours)
    vars(torch.cuda).update({name: getattr(npu, name) for name in dir(npu) if name.endswith("Tensor")})
    vars(torch.cuda).update(default_generators=npu.default_generators, DoubleTensor=npu.FloatTensor)
    vars(torch.cuda.amp).update(custom_fwd=npu.amp.custom_fwd, custom_bwd=npu.amp.custom_bwd)


def _patch_distributed() -> None:
    _translate_arguments(torch.distributed, ["init_process_group", "new_group", "init_device_mesh"])
    _translate_arguments(torch.distributed.device_mesh, ["init_device_mesh"])
    _translate_arguments(torch.nn.parallel.DistributedDataParallel, ["__init__"])
    vars(torch.distributed)["is_nccl_available"] = lambda: torch.distributed.is_backend_available("hccl")


def _patch_profiler() -> None:
    ours = torch_npu.profiler
    vars(torch.profiler).update(
        profile=ours.profile, schedule=ours.schedule, tensorboard_trace_handler=ours.tensorboard_trace_handler
    )


def _disable_scripting() -> None:
    """TorchScript cannot compile the patched functions, so scripted code runs as Python, as it does on the card."""
    vars(torch.jit).update(script=lambda obj, *args, **kwargs: obj, script_method=lambda method: method)


if backing.is_gpu():
    raise NotImplementedError(
        "transfer_to_npu needs the CPU backing: it replaces torch.cuda, on which FOOTHILL_BACKING=cuda depends"
    )
# torch caches these answers, and must not take the patched torch.cuda for a GPU that Triton can use.
settle_triton_support()
_patch_tensors()
_patch_cuda_module()
_patch_distributed()
_patch_profiler()
_disable_scripting()

"""The changes to torch that no registration hook allows, each with its reason."""

import warnings
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.distributed import BackendConfig
from torch.multiprocessing.reductions import reduce_storage
from torch.utils.dlpack import DLDeviceType

from foothill.device import data_parallel, saving
from foothill.runtime.internals import InductorBackend, allow_on_lazy_parameters, set_native_functions, tree_leaves
from foothill.runtime.storage import is_tiled

_stock_dlpack_device = torch.Tensor.__dlpack_device__
_stock_backend_config = BackendConfig.__init__
_stock_compile = InductorBackend.__call__


def install() -> None:
    allow_on_lazy_parameters(torch.Tensor.npu)  # type: ignore[attr-defined]
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
    torch.Tensor.__dlpack_device__ = _dlpack_device  # type: ignore[method-assign, assignment]
    InductorBackend.__call__ = _compile_by_device  # type: ignore[method-assign, assignment]
    set_native_functions(data_parallel.FUNCTIONS)
    saving.install()
    BackendConfig.__init__ = _configure_backends  # type: ignore[method-assign, assignment]


def _configure_backends(config: BackendConfig, backend: Any) -> None:
    """A group with no backend named serves only the accelerator, so a CPU program would lose its gloo to hccl."""
    _stock_backend_config(config, backend)
    if backend == torch.distributed.Backend.UNDEFINED:
        config.device_backend_map.setdefault("cpu", torch.distributed.Backend("gloo"))


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    """torch sends only CPU and CUDA memory to another process. npu memory goes as a copy."""
    if storage.device.type != "npu":
        return reduce_storage(storage)
    return _rebuild_storage, (storage.cpu(), storage.device)


def _rebuild_storage(host: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    return torch.UntypedStorage(host.nbytes(), device=device).copy_(host)


def _dlpack_device(tensor: torch.Tensor) -> Any:
    """torch looks for its outside device under a name that the device never has."""
    if tensor.device.type != "npu":
        return _stock_dlpack_device(tensor)
    if is_tiled(tensor):
        raise BufferError("DLPack cannot describe a private format: cast the tensor to a base format first")
    return DLDeviceType.kDLExtDev, tensor.device.index


def _compile_by_device(inductor: Any, module: torch.fx.GraphModule, inputs: Any, **kwargs: Any) -> Any:
    """`torch.compile`'s default backend has no code generator for npu, so ours takes the graphs that use one."""
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    uses_npu = any(isinstance(value, torch.Tensor) and value.device.type == "npu" for value in values)
    if not uses_npu or type(inductor) is not InductorBackend:
        return _stock_compile(inductor, module, inputs, **kwargs)
    from foothill.graph.backend import compile_graph
    from foothill.graph.options import Options

    if unused := sorted(inductor.config.keys() - {"triton.cudagraphs"}):  # every graph here is replayed
        warnings.warn(f"Inductor's options have no effect on an npu graph: {', '.join(unused)}", stacklevel=2)
    return compile_graph(module, inputs, Options())

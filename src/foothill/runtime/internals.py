"""All that foothill takes from torch's private Python API, so that a new torch is checked against one file.

Operators whose names start with an underscore are not here, nor are the methods that a subclass overrides.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import _C, Tensor, _ops, _prims_common
from torch._prims_common import wrappers
from torch._subclasses import fake_tensor
from torch.utils import _device, _python_dispatch, _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Operators

OpOverload = _ops.OpOverload
OpOverloadPacket = _ops.OpOverloadPacket
OpNamespace = _ops._OpNamespace
operators_with_kernel = _C._dispatch_get_registrations_for_dispatch_key
has_kernel = _C._dispatch_has_kernel_for_dispatch_key
takes_numbers_as_tensors = _C._should_allow_numbers_as_tensors
factory_functions = _device._device_constructors


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def packet_name(op: OpOverload) -> str:
    """For aten::add.Tensor it is `add`."""
    return op._opname


def overload_name(op: OpOverload) -> str:
    return op._overloadname


def call_composite(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Runs torch's definition of `op` in terms of other operators."""
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def decomposition_of(op: OpOverload) -> Callable[..., Any]:
    from torch._decomp import decomposition_table

    return decomposition_table[op]


# The dispatcher's state in this thread

DispatchKey = _C.DispatchKey
DispatchKeySet = _C.DispatchKeySet
DeviceContext = _device.DeviceContext
TorchDispatchMode = _python_dispatch.TorchDispatchMode
push_dispatch_mode = _C._push_on_torch_dispatch_stack
pop_dispatch_mode = _C._pop_torch_dispatch_stack
dispatch_mode_count = _C._len_torch_dispatch_stack
set_grad_enabled = _C._set_grad_enabled
set_deterministic_algorithms = _C._set_deterministic_algorithms
enter_autocast = torch.amp.autocast_mode._enter_autocast
exit_autocast = torch.amp.autocast_mode._exit_autocast
enter_inference_mode = torch.autograd.grad_mode._enter_inference_mode
exit_inference_mode = torch.autograd.grad_mode._exit_inference_mode
no_torch_function = _C._disabled_torch_function_impl

# Context managers

below_autograd = _C._AutoDispatchBelowAutograd
forcing_dispatch_keys = _C._ForceDispatchKeyGuard
in_inference_mode = _C._InferenceMode
preserving_dispatch_keys = _C._PreserveDispatchKeyGuard
without_autocast = _C._DisableAutocast
without_dispatch_modes = _python_dispatch._disable_current_modes
without_subclass_functions = _C.DisableTorchFunctionSubclass
without_torch_dispatch = _C._DisableTorchDispatch
without_torch_function = _C.DisableTorchFunction


def allowed_attention_backends() -> list[Any]:
    return torch.nn.attention._cur_sdpa_kernel_backends()


# Tensors and storages

MKLDNN_LAYOUT: torch.layout = torch._mkldnn  # type: ignore[attr-defined]
any_requires_grad = _C._any_requires_grad
channels_last_strides = _prims_common.make_channels_last_strides_for
dispatch_keys = _C._dispatch_keys
has_storage = _C._has_storage
is_functional = torch._is_functional_tensor
is_view = Tensor._is_view
is_wrapper_subclass = _python_dispatch.is_traceable_wrapper_subclass
is_zero_tensor = Tensor._is_zerotensor
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
resized_out = wrappers._maybe_resize_out
stock_get_metadata = torch._utils.get_tensor_metadata
stock_set_metadata = torch._utils.set_tensor_metadata
storage_if_alive = torch.UntypedStorage._new_with_weak_ptr
suggest_memory_format = _prims_common.suggest_memory_format


def identity_of(value: Tensor | torch.UntypedStorage) -> int:
    """The address of its C++ object."""
    return value._cdata


def use_count(storage: torch.UntypedStorage) -> int:
    return _C._storage_Use_Count(storage._cdata)


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def handle_saved_metadata(getter: Callable[..., Any], setter: Callable[..., Any]) -> None:
    """Replaces the functions by which `torch.save` reads a tensor's metadata, and `torch.load` restores it."""
    vars(torch._utils).update(get_tensor_metadata=getter, set_tensor_metadata=setter)


def replace_functional_value(target: Tensor, value: Tensor) -> None:
    torch._functionalize_replace(target, torch._from_functional_tensor(value))
    torch._functionalize_commit_update(target)
    torch._sync(target)


# Fake tensors

FakeTensorMode = fake_tensor.FakeTensorMode
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
NoFakeKernel = fake_tensor.UnsupportedOperatorException
fake_mode_of = fake_tensor.maybe_get_fake_mode
is_fake = fake_tensor.is_fake
FAKE_ANSWERS_KEPT = 2048


def new_fake_mode(**settings: Any) -> FakeTensorMode:
    """All fake modes share one cache of answers, which torch never trims."""
    if len(FakeTensorMode.cache) > FAKE_ANSWERS_KEPT:
        FakeTensorMode.cache.clear()
    return FakeTensorMode(**settings)


# Nested containers

tree_flatten = _pytree.tree_flatten
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
tree_unflatten = _pytree.tree_unflatten

# Compilation. Importing Dynamo takes seconds, so only code that Dynamo calls may do so.

InductorBackend = torch._TorchCompileInductorWrapper
disable_dynamo = torch._disable_dynamo


def never_compiled(function: _Function) -> _Function:
    """Keeps Dynamo out of a function that native code calls, and out of its callees."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def forget_compiled_code() -> None:
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()


def aot_autograd(**settings: Any) -> Callable[..., Any]:
    """torch would lay an output's gradient out as the output is, which loses values where that overlaps itself."""
    from torch._dynamo.backends import common
    from torch._functorch import config

    def compile_graph(*args: Any) -> Any:
        with config.patch(guess_tangent_strides_as_outputs=False):
            return common.aot_autograd(**settings)(*args)

    return compile_graph


def boxed(takes_list: Callable[..., Any]) -> Callable[..., Any]:
    """AOTAutograd gives a function with this mark a list of the arguments, and keeps no other reference to them."""
    marked: Any = functools.partial(takes_list)
    marked._boxed_call = True
    return marked


def is_marked_static(tensor: Tensor) -> bool:
    """As Dynamo marks a module's buffers."""
    return hasattr(tensor, "_dynamo_static_input_type")


def donate_no_buffers() -> None:
    """While AOTAutograd compiles a forward graph: say that its backward graph overwrites no saved tensor."""
    from torch._guards import TracingContext

    context = TracingContext.try_get()
    if context and context.fw_metadata and context.fw_metadata.bw_donated_idxs:
        context.fw_metadata.bw_donated_idxs.clear()  # in place, since the check at run time may hold another owner


def partitioners() -> Any:
    from torch._functorch import partitioners

    return partitioners


def settle_triton_support() -> None:
    """Has torch work out now, and cache, whether there is a GPU that Triton can use."""
    from torch.utils import _triton

    _triton.has_triton()
    getattr(_triton, "_device_supports_tma" if torch.__version__ < "2.14" else "_device_supports_tensor_descriptor")()


# Devices and modules

OUTSIDE_DEVICE_TYPE: int = _C._autograd.DeviceType.PrivateUse1.value
STATIC_RUNTIME_SCOPE: int = _C._profiler.RecordScope.STATIC_RUNTIME_OP.value
available_device_type = torch._utils._get_available_device_type
device_statistics = _C._accelerator_getDeviceStats
outside_device_name = _C._get_privateuse1_backend_name
register_device_module = torch._register_device_module


def profiler_config(**settings: Any) -> Any:
    return torch.profiler._ExperimentalConfig(**settings)


def set_native_functions(functions: Iterable[Callable[..., Any]]) -> None:
    for function in functions:
        setattr(_C, function.__name__, function)


def allow_on_lazy_parameters(method: Callable[..., Any]) -> None:
    """A lazy module's parameters refuse every method that is not on a list."""
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(method)  # type: ignore[attr-defined]


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


# Process groups


def resolve_group(name: Any) -> torch.distributed.ProcessGroup:
    return _C._distributed_c10d._resolve_process_group(name)


def group_names() -> set[str]:
    return set(torch.distributed.distributed_c10d._world.pg_names.values())


def backend_of(group: torch.distributed.ProcessGroup, device: torch.device) -> Any:
    return group._get_backend(device)


def work_from_future(future: Any) -> Any:
    return _C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def gloo_options_at(hostname: str, timeout: timedelta) -> Any:
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=hostname)], timeout
    return options


def timeout_of(options: Any) -> timedelta:
    return options._timeout


def all_gather_into(backend: Any, gathered: Tensor, own: Tensor) -> None:
    backend._allgather_base(gathered, own).wait()

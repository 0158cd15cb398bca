"""The npu kernels of torch's `c10d` operators, which every form of collective reaches. The card's rules apply here."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from foothill.card import chips, faults, rules
from foothill.device.hccl import reductions, steps
from foothill.device.hccl.links import Links
from foothill.device.hccl.steps import Parts, Step
from foothill.runtime.internals import backend_of, never_compiled, schema_of
from foothill.runtime.registration import lasting_library
from foothill.runtime.storage import is_tiled

Tensors = Sequence[Tensor]
# Takes the group's links, and then the operator's arguments but for the group, `async_op` and `timeout`.
_Planner = Callable[..., list[Step]]

_NPU = torch.device("npu")
_REDUCTIONS = {value.value: name for name, value in dist.ReduceOp.RedOpType.__members__.items()}
_REDUCED = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
_REDUCED_ON_950 = {torch.uint64, torch.float64}
_REDUCED_AS_INT32 = {torch.bool, torch.uint8}  # by torch_npu, but not in reduce_scatter

_planners: dict[str, _Planner] = {}
_library = lasting_library("c10d", "IMPL")


@functools.cache
def install(backend_type: type) -> None:
    for name, planner in _planners.items():
        op = getattr(torch.ops.c10d, name).default
        kernel = _kernel(op, planner, backend_type)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it replaces torch's kernel
            _library.impl(name, kernel, "PrivateUse1", with_keyset=True, allow_override=True)


def _kernel(op: Any, planner: _Planner, backend_type: type) -> Callable[..., Any]:
    stock = torch.library.get_kernel(op, "PrivateUse1")
    names = [argument.name for argument in schema_of(op).arguments]
    defaults = tuple(argument.default_value for argument in schema_of(op).arguments)
    group_at = names.index("process_group")
    async_at, timeout_at = (names.index(name) if name in names else None for name in ("async_op", "timeout"))
    returns_outputs = len(schema_of(op).returns) == 2

    @never_compiled
    def kernel(keys: Any, *args: Any) -> Any:
        backend = backend_of(dist.ProcessGroup.unbox(args[group_at]), _NPU)
        backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
        if not isinstance(backend, backend_type):
            return stock.call_boxed(keys, *args)
        args += defaults[len(args) :]
        planned = planner(backend.links, *args[:group_at], *args[group_at + 1 : async_at])  # type: ignore[attr-defined]
        milliseconds = -1 if timeout_at is None else args[timeout_at]
        timeout = timedelta(milliseconds=milliseconds) if milliseconds > 0 else None
        work = backend.issue(planned, async_at is None or args[async_at], timeout)  # type: ignore[attr-defined]
        return (args[0], work) if returns_outputs else work

    return kernel


def _plans(name: str) -> Callable[[_Planner], _Planner]:
    return lambda planner: _planners.setdefault(name, planner)


def _one(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"hccl: a process has one device, so a call takes one tensor or list, not {len(items)}")
    return items[0]


def _dense(tensor: Tensor) -> Tensor:
    """For the arguments that the card hands to HCCL as they are."""
    if not tensor.is_contiguous():
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        if not tensor.is_contiguous(memory_format=formats.get(tensor.ndim, torch.contiguous_format)):
            layout = f"shape {list(tensor.shape)} and strides {list(tensor.stride())}"
            faults.report(rules.HCCL_LAYOUT, f"hccl takes contiguous tensors, but this one has {layout}")
    if tensor.storage_offset() and is_tiled(tensor):
        faults.report(rules.HCCL_LAYOUT, "hccl takes a view of a private format only from the start of its storage")
    return tensor


def _reduction(boxed: Any, tensor: Tensor, widens: bool) -> str:
    name, dtype = _REDUCTIONS[boxed.op()], tensor.dtype
    if name not in reductions.COMBINE:
        raise NotImplementedError(f"foothill does not implement ReduceOp.{name}: scale the tensor, and use SUM")
    if name in ("BAND", "BOR", "BXOR"):
        faults.report(rules.HCCL_OPERATION, f"hccl has no ReduceOp.{name}")
    known = dtype in _REDUCED or (widens and dtype in _REDUCED_AS_INT32)
    if not known and not (dtype in _REDUCED_ON_950 and chips.current().key == "950"):
        faults.report(rules.HCCL_DTYPE, f"hccl cannot {'reduce' if widens else 'reduce and scatter'} {dtype}")
    return name


@_plans("allreduce_")
def _all_reduce(links: Links, tensors: Tensors, op: Any, sparse_indices: Tensor | None) -> list[Step]:
    if sparse_indices is not None:
        raise NotImplementedError("the npu device has no sparse tensors")
    return [steps.all_reduce(links, _dense(_one(tensors)), _reduction(op, tensors[0], True))]


@_plans("allreduce_coalesced_")
def _all_reduce_each(links: Links, tensors: Tensors, op: Any) -> list[Step]:
    return [steps.all_reduce(links, tensor, _reduction(op, tensor, True)) for tensor in tensors]


@_plans("reduce_")
def _reduce(links: Links, tensors: Tensors, op: Any, root: int, root_tensor: int) -> list[Step]:
    _one(tensors)
    return [steps.reduce(links, _dense(tensors[root_tensor]), _reduction(op, tensors[0], True), root)]


@_plans("broadcast_")
def _broadcast(links: Links, tensors: Tensors, root: int, root_tensor: int) -> list[Step]:
    _one(tensors)
    return [steps.broadcast(links, _dense(tensors[root_tensor]), root)]


@_plans("allgather_")
def _all_gather(links: Links, outputs: Sequence[Tensors], inputs: Tensors) -> list[Step]:
    return [steps.all_gather(links, Parts.of_list(links, _one(outputs)), _dense(_one(inputs)))]


@_plans("_allgather_base_")
def _all_gather_whole(links: Links, output: Tensor, tensor: Tensor) -> list[Step]:
    return _all_gather_each_whole(links, [_dense(output)], [_dense(tensor)])


@_plans("allgather_into_tensor_coalesced_")
def _all_gather_each_whole(links: Links, outputs: Tensors, inputs: Tensors) -> list[Step]:
    pairs = zip(outputs, inputs, strict=True)
    return [steps.all_gather(links, Parts.of_whole(links, output, tensor), tensor) for output, tensor in pairs]


@_plans("allgather_coalesced_")
def _all_gather_each(links: Links, by_rank: Sequence[Tensors], inputs: Tensors) -> list[Step]:
    pairs = zip(zip(*by_rank, strict=True), inputs, strict=True)
    return [steps.all_gather(links, Parts.of_list(links, outputs), tensor) for outputs, tensor in pairs]


@_plans("reduce_scatter_")
def _reduce_scatter(links: Links, outputs: Tensors, inputs: Sequence[Tensors], op: Any) -> list[Step]:
    output = _dense(_one(outputs))
    return [steps.reduce_scatter(links, output, Parts.of_list(links, _one(inputs)), _reduction(op, output, False))]


@_plans("_reduce_scatter_base_")
def _reduce_scatter_whole(links: Links, output: Tensor, tensor: Tensor, op: Any) -> list[Step]:
    return _reduce_scatter_each_whole(links, [output], [_dense(tensor)], op)


@_plans("reduce_scatter_tensor_coalesced_")
def _reduce_scatter_each_whole(links: Links, outputs: Tensors, inputs: Tensors, op: Any) -> list[Step]:
    return [
        steps.reduce_scatter(links, output, Parts.of_whole(links, tensor, output), _reduction(op, output, False))
        for output, tensor in zip(outputs, inputs, strict=True)
    ]


@_plans("alltoall_")
def _all_to_all(links: Links, outputs: Tensors, inputs: Tensors) -> list[Step]:
    sides = (Parts.of_list(links, [_dense(tensor) for tensor in side]) for side in (outputs, inputs))
    return [steps.all_to_all(links, *sides)]


@_plans("alltoall_base_")
def _all_to_all_whole(
    links: Links, output: Tensor, tensor: Tensor, output_rows: list[int], input_rows: list[int]
) -> list[Step]:
    outputs = Parts.of_rows(links, _dense(output), output_rows)
    return [steps.all_to_all(links, outputs, Parts.of_rows(links, _dense(tensor), input_rows))]


@_plans("gather_")
def _gather(links: Links, outputs: Sequence[Tensors], inputs: Tensors, root: int) -> list[Step]:
    return [steps.gather(links, _one(outputs) if outputs else (), _dense(_one(inputs)), root)]


@_plans("scatter_")
def _scatter(links: Links, outputs: Tensors, inputs: Sequence[Tensors], root: int) -> list[Step]:
    return [steps.scatter(links, _dense(_one(outputs)), _one(inputs) if inputs else (), root)]


@_plans("barrier")
def _barrier(links: Links, tensor: Tensor, device_ids: list[int]) -> list[Step]:
    return [steps.barrier(links, tensor.get_device())]


# HCCL has no tags: the messages from one rank to another arrive in order.
@_plans("send")
def _send(links: Links, tensors: Tensors, target: int, tag: int) -> list[Step]:
    return [steps.transfer(links, _dense(_one(tensors)), target, sends=True)]


@_plans("recv_")
def _receive(links: Links, tensors: Tensors, source: int, tag: int) -> list[Step]:
    return [steps.transfer(links, _dense(_one(tensors)), source, sends=False)]


@_plans("recv_any_source_")
def _receive_from_any(links: Links, tensors: Tensors, tag: int) -> list[Step]:
    faults.refuse(rules.HCCL_OPERATION, "hccl has no recv from any rank")

"""What an operator returns, given only the layouts of its arguments. Answers are remembered: layers repeat."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch

from foothill.graph.results import Layout, usual_results
from foothill.runtime.internals import OpOverload, new_fake_mode, suggest_memory_format
from foothill.runtime.tape import span

aten = torch.ops.aten
ANSWERS_KEPT = 16_384

_RETURN_SIZES = {aten.is_same_size.default, aten._scaled_dot_product_flash_attention.default}  # or facts about them

# Their second and third results are statistics.
_NORMS = {
    aten.native_layer_norm,
    aten.native_group_norm,
    aten.native_batch_norm,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten._batch_norm_with_update,
    aten._batch_norm_with_update_functional,
    aten._batch_norm_no_update,
}
# On meta tensors these may answer with other strides or side results than the kernels that will run.
_DEPEND_ON_DEVICE = {
    *_NORMS,
    aten.convolution,
    aten.convolution_backward,
    aten._embedding_bag,
    aten._embedding_bag_forward_only,
    aten.log_sigmoid_forward,
}


class Untraceable(Exception):
    """The code needs values, or does something else that a tape cannot hold."""


class Returned(NamedTuple):
    """A tensor that an operator returns."""

    layout: Layout
    aliases: int | None  # which of the tensor arguments has the same storage
    is_argument: bool  # it is that very tensor


class Number(NamedTuple):
    """Keeps 1, 1.0 and True apart in a key."""

    kind: type
    value: Any


@functools.lru_cache(ANSWERS_KEPT)
def infer(
    op: OpOverload, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...], default: torch.dtype, on_gpu: bool
) -> Any:
    """The operator's result, with a `Returned` for each tensor. Arguments hold a `Layout` for each tensor."""
    depends = op.overloadpacket in _DEPEND_ON_DEVICE
    plain = [_unwrapped(arg) for arg in args], {name: _unwrapped(arg) for name, arg in kwargs}
    if not (depends and on_gpu) and (layouts := usual_results(op, *plain)):
        results = tuple(Returned(layout, None, False) for layout in layouts)
        return results if len(results) > 1 else results[0]
    device = torch.device("meta" if not depends else "cuda:0" if on_gpu else "cpu")
    tensors: list[torch.Tensor] = []

    def thaw(item: Any) -> Any:
        if isinstance(item, Layout):
            storage = torch.empty(item.offset + span(item.shape, item.strides), dtype=item.dtype, device=device)
            tensors.append(storage.as_strided(item.shape, item.strides, item.offset))
            return tensors[-1]
        if isinstance(item, Number):
            return item.value
        if isinstance(item, tuple):
            return [thaw(part) for part in item]
        return device if isinstance(item, torch.device) else item

    def describe(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return type(item)(map(describe, item)) if type(item) is list else tuple(map(describe, item))
        if item is None or (op in _RETURN_SIZES and isinstance(item, int)):
            return item
        if not isinstance(item, torch.Tensor) or item.layout != torch.strided or item.is_conj() or item.is_neg():
            raise Untraceable(f"{op} returns something other than plain tensors")
        source = next((i for i, tensor in enumerate(tensors) if _share_storage(tensor, item)), None)
        layout = Layout(
            item.dtype, tuple(item.shape), item.stride(), 0 if source is None else int(item.storage_offset())
        )
        return Returned(layout, source, source is not None and tensors[source] is item)

    with new_fake_mode() if depends else contextlib.nullcontext():
        try:
            result = op(*thaw(args), **{name: thaw(value) for name, value in kwargs})
        except Exception as error:  # the real call will raise the real error, if there is one
            raise Untraceable(f"the result of {op} is not known without running it: {error}") from error
        return describe(_as_real_norm(op, result, tensors) if op.overloadpacket in _NORMS else result)


def _as_real_norm(op: OpOverload, results: tuple[torch.Tensor, ...], arguments: list[torch.Tensor]) -> Any:
    """Fake tensors differ from the kernels on a batch norm's layout, and on the types of a half input's statistics."""
    x, *parameters = arguments
    y, centre, spread, *others = results
    if x.is_cpu:
        centre, spread = (statistic.to((parameters or [x])[0].dtype) for statistic in (centre, spread))
    if x.is_cpu and "batch_norm" in op.name():
        y = torch.empty_like(y, memory_format=_batch_norm_format(x, parameters))
    if len(others) >= 2:  # the new running statistics
        others[-2:] = (new.to(old.dtype) for new, old in zip(others[-2:], parameters[-2:], strict=True))
    return y, centre, spread, *others


def _batch_norm_format(x: torch.Tensor, parameters: list[torch.Tensor]) -> torch.memory_format:
    if all(parameter.is_contiguous() for parameter in parameters):
        for candidate in (torch.contiguous_format, torch.channels_last_3d, torch.channels_last):
            if x.is_contiguous(memory_format=candidate):
                return candidate
    return suggest_memory_format(x)


def _unwrapped(item: Any) -> Any:
    return item.value if isinstance(item, Number) else item


def _share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()

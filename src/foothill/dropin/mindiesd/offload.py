"""Keeps most of a model's blocks in host memory, and brings each to the device just before it runs."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_npu import npu

from foothill.runtime.internals import disable_dynamo


def enable_offload(model: nn.Module, blocks: nn.ModuleList, min_reserved_blocks_count: int = 2) -> None:
    """Keep the first n blocks on the device, load the others n blocks ahead of their turn, and free them after it.

    An offloaded tensor keeps its shape and device, but has no memory. Its values are in its attribute `p_cpu`.
    """
    for name, value, expected in (
        ("model", model, nn.Module),
        ("blocks", blocks, nn.ModuleList),
        ("min_reserved_blocks_count", min_reserved_blocks_count, int),
    ):
        if not isinstance(value, expected):
            raise TypeError(f"{name} must be of type {expected.__name__}, but got {type(value).__name__}")
    if not 0 <= min_reserved_blocks_count < len(blocks):
        raise ValueError(
            f"min_reserved_blocks_count must be at least 0 and less than the number of blocks, {len(blocks)}, "
            f"but got {min_reserved_blocks_count}"
        )
    if any(hasattr(tensor, "p_cpu") for _, tensor in _named_tensors(blocks)):
        raise ValueError("offload is already enabled for these blocks")

    offloader = _Offloader(blocks, min_reserved_blocks_count, _shared_tensors(model, blocks))
    vars(model).update(
        h2d_stream=offloader.h2d_stream,
        d2h_stream=offloader.d2h_stream,
        event=offloader.ready,
        min_reserved_blocks_count=min_reserved_blocks_count,
    )
    for index, block in enumerate(blocks):
        block.register_forward_pre_hook(partial(offloader.before, index))
        block.register_forward_hook(partial(offloader.after, index), always_call=True)
        block.register_state_dict_post_hook(_save_host_copies)


def _named_tensors(module: nn.Module) -> Iterator[tuple[str, Any]]:
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def _shared_tensors(model: nn.Module, blocks: nn.ModuleList) -> set[Tensor]:
    """Tensors that are used outside one block. They stay on the device."""
    in_blocks = Counter(tensor for _, tensor in _named_tensors(blocks))
    in_model = Counter(tensor for _, tensor in _named_tensors(model))
    shared = set()
    for block in blocks:
        for tensor, uses in Counter(tensor for _, tensor in _named_tensors(block)).items():
            if max(in_blocks[tensor], in_model[tensor]) > uses:
                shared.add(tensor)
    return shared


def _save_host_copies(block: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, tensor in _named_tensors(block):
        if hasattr(tensor, "p_cpu") and prefix + name in state:
            state[prefix + name] = tensor.p_cpu


class _Offloader:
    def __init__(self, blocks: nn.ModuleList, reserved: int, shared: set[Tensor]) -> None:
        self.h2d_stream, self.d2h_stream = npu.Stream(), npu.Stream()
        self.ready = [npu.Event() for _ in blocks]
        self._ahead = reserved
        self._loaded: set[int] = set()
        self._sizes: dict[int, dict[Any, int]] = {}  # by block, the bytes of each offloaded tensor
        for index, block in enumerate(blocks):
            block.to("npu")  # one at a time, so that the whole model is never on the device
            if index >= reserved:
                tensors = dict.fromkeys(tensor for _, tensor in _named_tensors(block) if tensor not in shared)
                self._sizes[index] = {tensor: _move_to_host(tensor) for tensor in tensors}

    @disable_dynamo
    def before(self, index: int, block: nn.Module, args: Any) -> None:
        # A cache skips blocks, so this one may not have been fetched, and others may have been fetched in vain.
        window = range(index, index + self._ahead + 1)
        for other in self._loaded.difference(window):
            self._free(other)
        for other in window:
            if other in self._sizes and other not in self._loaded:
                self._load(other)
        if index in self._loaded:
            npu.current_stream().wait_event(self.ready[index])

    @disable_dynamo
    def after(self, index: int, block: nn.Module, args: Any, output: Any) -> None:
        if index not in self._loaded:
            return
        self.d2h_stream.wait_stream(npu.current_stream())
        with npu.stream(self.d2h_stream):
            for tensor in self._sizes[index]:
                if not isinstance(tensor, nn.Parameter):  # the block may have updated it
                    tensor.p_cpu.copy_(tensor.data)
        self._free(index)

    def _load(self, index: int) -> None:
        # The memory may be that of a block just freed, so whatever used that block has to finish first.
        self.h2d_stream.wait_stream(npu.current_stream())
        self.h2d_stream.wait_stream(self.d2h_stream)
        self._loaded.add(index)
        with npu.stream(self.h2d_stream):
            for tensor, size in self._sizes[index].items():
                tensor.untyped_storage().resize_(size)
                tensor.data.copy_(tensor.p_cpu, non_blocking=True)
            self.ready[index].record()

    def _free(self, index: int) -> None:
        self._loaded.remove(index)
        for tensor in self._sizes[index]:
            tensor.untyped_storage().resize_(0)


def _move_to_host(tensor: Any) -> int:
    """Returns the number of bytes that the tensor needs on the device."""
    tensor.data = tensor.data.clone()  # freeing a storage that others share would take their values too
    tensor.p_cpu = torch.empty_like(tensor.data, device="cpu", pin_memory=True).copy_(tensor.data)
    size = tensor.untyped_storage().nbytes()
    tensor.untyped_storage().resize_(0)
    return size

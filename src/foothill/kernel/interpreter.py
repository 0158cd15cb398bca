"""The meaning of the IR: a slow interpreter over torch, for a kernel as traced and after any pass.

It checks every access, accumulates in float64, and remembers which statement, in
which iteration, last wrote each element of the memory that it was given.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from foothill.kernel import ir
from foothill.kernel.panels import panel_format
from foothill.kernel.pointwise import OPERATIONS, identity

NEVER_WRITTEN = -1
_FOLDS: dict[str, Callable[..., torch.Tensor]] = {
    "add": torch.sum,
    "mul": torch.prod,
    "maximum": torch.amax,
    "minimum": torch.amin,
}
Known = dict[ir.Node, torch.Tensor]


class Writer(NamedTuple):
    source: ir.Source | None
    iteration: tuple[tuple[ir.Index, int], ...]  # outermost first


def blank(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """What memory holds before it is written."""
    return torch.full(shape, math.nan if dtype.is_floating_point else 0, dtype=dtype, device="cpu")


class Interpreter:
    """Runs functions over `arguments`: a CPU tensor for each buffer, written in place, and a number for the rest."""

    def __init__(self, arguments: Mapping[Any, torch.Tensor | int | float]) -> None:
        self.writers: list[Writer] = []
        self.iteration: tuple[tuple[ir.Index, int], ...] = ()
        self._tensors = {node: given for node, given in arguments.items() if isinstance(given, torch.Tensor)}
        self._memory = {buffer: _flattened(tensor) for buffer, tensor in self._tensors.items()}
        self._written_by: Known = {}
        numbers = arguments.keys() - self._tensors.keys()
        self._known: Known = {node: _scalar(arguments[node], node.dtype) for node in numbers}
        self._recomputes = False

    def run(self, function: ir.Function) -> None:
        # Once there are sweeps, a tile is computed where it is stored, and not where it stands.
        self._recomputes = any(isinstance(node, ir.Sweep) for node in ir.walk(function.body))
        self._run_block(function.body)

    def written_by(self, buffer: ir.Buffer) -> torch.Tensor:
        """For each element of a given tensor, the position of its last writer in `writers`, or `NEVER_WRITTEN`."""
        tensor = self._tensors[buffer]
        return self._history(buffer).as_strided(tensor.shape, tensor.stride())

    def number(self, dim: ir.Dim) -> Any:
        return dim if isinstance(dim, int) else self.value(dim).item()

    def value(self, value: ir.Value) -> torch.Tensor:
        if value not in self._known:
            self._known[value] = self._compute(value)
        return self._known[value]

    def execute(self, node: ir.Node) -> None:
        """Run one node of a block. A front end that has statements of its own extends this."""
        match node:
            case ir.Loop():
                for counters in itertools.product(*(range(self.number(index.count)) for index in node.indices)):
                    self._run_block(node.body, tuple(zip(node.indices, counters, strict=True)))
            case ir.When():
                if self.number(node.condition):
                    self._run_block(node.body)
            case ir.Sweep():
                for inner in sorted(node.body, key=lambda inner: not isinstance(inner, ir.Write)):
                    self.execute(inner)
            case ir.Store() | ir.Scatter():
                self._write(node)
            case ir.Value():
                if not (self._recomputes and _is_computed_by_stores(node)):
                    self.value(node)
            case _:
                raise ir.KernelError(f"the interpreter cannot run a {type(node).__name__}", node.source)

    def _run_block(self, block: list[ir.Node], iteration: tuple[tuple[ir.Index, int], ...] = ()) -> None:
        outer = self._known, self.iteration
        self._known = self._known | {index: _scalar(counter, torch.int64) for index, counter in iteration}
        self.iteration += iteration
        for node in block:
            self.execute(node)
        self._known, self.iteration = outer

    def _shape(self, dims: Sequence[ir.Dim]) -> list[int]:
        return [max(self.number(dim), 0) for dim in dims]

    def _compute(self, value: ir.Value) -> torch.Tensor:
        shape = self._shape(value.shape)
        match value:
            case ir.Constant():
                return _scalar(value.value, value.dtype)
            case ir.Iota():
                return torch.arange(shape[0], device="cpu").to(value.dtype)
            case ir.Pointwise():
                operands = [self.value(operand).expand(shape) for operand in value.operands]
                result_type = [value.dtype] if value.op in ("cast", "bitcast") else []
                return OPERATIONS[value.op].reference(*operands, *result_type)
            case ir.Rearrange():
                return _rearranged(self.value(value.operand), value, shape)
            case ir.Reduce():
                return _reduced(self.value(value.operand), value, shape)
            case ir.Dot():
                left, right = self.value(value.left), _unpacked(self.value(value.right))
                product = left.double() @ right[: left.shape[1], : shape[1]].double()
                total = product if value.start is None else product + self.value(value.start)
                return (total if value.dtype.is_floating_point else total.long()).to(value.dtype)
            case ir.Pack():
                return _packed(self.value(value.operand), value.group, shape)
            case ir.Load():
                memory, index = self._locate(value)
                return index.read(memory)
            case ir.Gather():
                memory, offsets, mask = self._locate_each(value, shape)
                return torch.zeros(shape, dtype=value.dtype, device="cpu").masked_scatter(mask, memory[offsets])
        raise ir.KernelError(f"a {type(value).__name__} is used where it has no value", value.source)

    def _write(self, node: ir.Store | ir.Scatter) -> None:
        buffer = node.window.buffer
        if isinstance(node, ir.Store):
            memory, index = self._locate(node)
            value = self.value(node.value)
        else:
            memory, offsets, mask = self._locate_each(node, self._shape(node.value.shape))
            index, value = _Listed(offsets), self.value(node.value)[mask]
        index.write(memory, value)
        if buffer in self._tensors:
            index.write(self._history(buffer), _scalar(len(self.writers), torch.int32))
            self.writers.append(Writer(node.source, self.iteration))
        if self._recomputes:
            self._known = {key: known for key, known in self._known.items() if not _is_computed_by_stores(key)}

    def _history(self, buffer: ir.Buffer) -> torch.Tensor:
        if buffer not in self._written_by:
            self._written_by[buffer] = torch.full_like(self._memory[buffer], NEVER_WRITTEN, dtype=torch.int32)
        return self._written_by[buffer]

    def _memory_of(self, buffer: ir.Buffer) -> torch.Tensor:
        if buffer not in self._tensors:
            if not isinstance(buffer, ir.Local | ir.Temporary):
                raise ir.KernelError(f"the interpreter was given no tensor for {buffer.name}")
            size = self._shape([buffer.size])
            if buffer not in self._memory or len(self._memory[buffer]) < size[0]:
                self._memory[buffer] = blank(size, buffer.dtype)
        return self._memory[buffer]

    def _locate(self, node: ir.Load | ir.Store) -> "tuple[torch.Tensor, _Strided | _Listed]":
        window = node.window
        memory, offset = self._memory_of(window.buffer), self.number(window.offset)
        shape, strides = self._shape(window.shape), [self.number(stride) for stride in window.strides]
        if not all(shape):
            return memory, _Listed(torch.zeros(shape, dtype=torch.int64, device="cpu"))
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        first = offset + sum(reach for reach in reaches if reach < 0)
        _check_inside(node, memory, first, first + sum(map(abs, reaches)))
        backwards = [axis for axis, reach in enumerate(reaches) if reach < 0]
        return memory, _Strided(shape, [abs(stride) for stride in strides], first, backwards)

    def _locate_each(
        self, node: ir.Gather | ir.Scatter, shape: list[int]
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The memory, the offset of each element that the mask leaves on, and the mask."""
        window, memory = node.window, self._memory_of(node.window.buffer)
        offsets = _scalar(self.number(window.offset), torch.int64)
        for index, stride in zip(node.indices, window.strides, strict=True):
            offsets = offsets + self.value(index).long() * self.number(stride)
        mask = (_scalar(True, torch.bool) if node.mask is None else self.value(node.mask)).expand(shape)
        offsets = offsets.expand(shape)[mask]
        if len(offsets):
            _check_inside(node, memory, int(offsets.min()), int(offsets.max()))
        return memory, offsets, mask


class _Strided(NamedTuple):
    shape: list[int]
    strides: list[int]
    first: int
    backwards: list[int]  # torch has no negative strides, so these axes are flipped

    def read(self, memory: torch.Tensor) -> torch.Tensor:
        return self._view(memory).flip(self.backwards)  # always a copy

    def write(self, memory: torch.Tensor, value: torch.Tensor) -> None:
        self._view(memory).copy_(value.expand(self.shape).flip(self.backwards))

    def _view(self, memory: torch.Tensor) -> torch.Tensor:
        return memory[self.first :].as_strided(self.shape, self.strides)


class _Listed(NamedTuple):
    offsets: torch.Tensor

    def read(self, memory: torch.Tensor) -> torch.Tensor:
        return memory[self.offsets]

    def write(self, memory: torch.Tensor, value: torch.Tensor) -> None:
        memory[self.offsets] = value


def _is_computed_by_stores(node: ir.Node) -> bool:
    return isinstance(node, ir.Reduce) or (isinstance(node, ir.Value) and bool(node.shape))


def _scalar(number: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float64 if dtype.is_floating_point else torch.int64, device="cpu").to(dtype)


def _flattened(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from a tensor's first element to its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided([reach + 1 if tensor.numel() else 0], [1])


def _check_inside(node: ir.Read | ir.Write, memory: torch.Tensor, first: int, last: int) -> None:
    if first < 0 or last >= len(memory):
        name = node.window.buffer.name
        raise ir.KernelError(f"elements {first} to {last} lie outside {name}, which has {len(memory)}", node.source)


def _rearranged(operand: torch.Tensor, node: ir.Rearrange, shape: list[int]) -> torch.Tensor:
    if not all(shape):
        return operand.new_empty(shape)
    strides = [0] * len(shape)
    for size, stride, axis in zip(operand.shape, operand.stride(), node.axes, strict=True):
        if size < (1 if axis is None else shape[axis]):
            raise ir.KernelError(f"a tile of shape {list(operand.shape)} is used as one of shape {shape}", node.source)
        if axis is not None:
            strides[axis] = stride
    return operand.as_strided(shape, strides)


def _reduced(operand: torch.Tensor, node: ir.Reduce, shape: list[int]) -> torch.Tensor:
    if not operand.numel():
        return _scalar(identity(node.op, node.dtype), node.dtype).expand(shape)
    total = operand.double() if operand.is_floating_point() else operand
    for axis in reversed(node.axes):
        total = _FOLDS[node.op](total, axis)
    return total.to(node.dtype)


def _unpacked(right: torch.Tensor) -> torch.Tensor:
    if right.ndim == 2:
        return right
    form, (panels, groups, _) = panel_format(right.dtype), right.shape
    by_depth = right.reshape(panels, groups, form.width, form.group).permute(1, 3, 0, 2)
    return by_depth.reshape(groups * form.group, panels * form.width)


def _packed(matrix: torch.Tensor, group: int, shape: list[int]) -> torch.Tensor:
    panels, groups, width = shape[0], shape[1], shape[2] // group
    padded = matrix.new_zeros(groups * group, panels * width)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded.reshape(groups, group, panels, width).permute(2, 0, 3, 1).reshape(shape)

"""Windows, changes of shape, and gathers. A window or a rearrangement shares its tensor's memory, as in torch."""

import functools
import math
import operator
from collections.abc import Sequence

import torch
from pypto.dtypes import type_name
from pypto.errors import DTypeError, OutOfBoundsError, ShapeError
from pypto.language.creation import ValidShape
from pypto.language.faults import fail_if
from pypto.language.memory import Kind, Place, allocate, computed, copied
from pypto.language.scalars import Scalar, integers, smaller, static_shape
from pypto.language.tensor import ANY, Tensor, assign, axis_of, common_type, place_of, with_rank

from foothill.kernel import language as tl


def view(input: Tensor, shape: Sequence[int], offsets: Sequence[Scalar], valid_shape: ValidShape = None) -> Tensor:
    """The window of `shape` at `offsets`. Only `valid_shape`, cut down to `shape`, is read and computed on."""
    place, sizes = place_of(input), static_shape(shape)
    if len(sizes) != len(place.shape):
        at_start = isinstance(offsets, Sequence) and all(isinstance(at, int) and at == 0 for at in offsets)
        if math.prod(sizes) != math.prod(place.shape) or not at_start or valid_shape is not None:
            raise ShapeError(f"a view of {input.shape} as {list(sizes)} changes the rank, so it must take the whole")
        return reshape(input, sizes)
    valid = sizes if valid_shape is None else integers(valid_shape, len(sizes), "valid_shape")
    return Tensor.of(place.window(sizes, integers(offsets, len(sizes), "the offsets"), valid, "view"))


def assemble(input: Tensor, offsets: Sequence[Scalar], out: Tensor) -> None:
    """Write the valid part of `input` into `out` at `offsets`."""
    target = place_of(out)
    source = with_rank(place_of(input), len(target.shape))
    if len(source.shape) != len(target.shape):
        raise ShapeError(f"cannot assemble a tensor of shape {input.shape} into one of shape {out.shape}")
    starts = integers(offsets, len(target.shape), "the offsets")
    assign(target.window(source.shape, starts, source.valid, "write"), input)


def clone(input: Tensor) -> Tensor:
    return Tensor.of(copied(place_of(input)))


def reshape(input: Tensor, shape: Sequence[int]) -> Tensor:
    """One size may be -1. It copies, unless it takes a whole contiguous tensor or changes only axes of size 1."""
    place = place_of(input)
    sizes = _with_inferred_size(shape, math.prod(place.shape))
    if math.prod(sizes) != math.prod(place.shape):
        raise ShapeError(f"cannot reshape {input.shape} to {list(shape)}")
    long = [axis for axis, size in enumerate(place.shape) if size != 1]
    units_are_valid = all(isinstance(valid, int) and valid for i, valid in enumerate(place.valid) if i not in long)
    if units_are_valid and [place.shape[axis] for axis in long] == [size for size in sizes if size != 1]:
        return Tensor.of(place.arranged([None if size == 1 else long.pop(0) for size in sizes]))
    if not place.is_dense_whole:
        place = copied(place)
        place.storage.unwritable = "it is a copy that reshape made. Write to the original, or to a pypto.clone"
    return Tensor.of(Place.whole(place.storage, sizes).narrowed(_valid_after_reshape(place, sizes)))


def _with_inferred_size(shape: Sequence[int], elements: int) -> tuple[int, ...]:
    unknown = [isinstance(size, int) and size == -1 for size in shape] if isinstance(shape, Sequence) else []
    if sum(unknown) != 1:
        return static_shape(shape)
    rest = math.prod(static_shape(size for size, is_unknown in zip(shape, unknown, strict=True) if not is_unknown))
    return static_shape(max(elements // rest, 1) if flag else size for size, flag in zip(shape, unknown, strict=True))


def _valid_after_reshape(place: Place, sizes: tuple[int, ...]) -> list[tl.Size]:
    """A partly valid axis must lead one of the new axes, so that the valid elements still make a box."""
    valid: list[tl.Size] = list(sizes)
    leading = {math.prod(sizes[:axis]): axis for axis in range(len(sizes))}
    for axis, (size, own) in enumerate(zip(place.shape, place.valid, strict=True)):
        if isinstance(own, int) and own == size:
            continue
        new = leading.get(math.prod(place.shape[:axis]))
        if new is None or sizes[new] % size or not isinstance(valid[new], int) or valid[new] != sizes[new]:
            raise ShapeError(f"axis {axis} is only partly valid, so reshape cannot split it or merge it into another")
        valid[new] = own * (sizes[new] // size)
    return valid


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    order = list(range(len(place_of(input).shape)))
    first, second = axis_of(dim0, len(order)), axis_of(dim1, len(order))
    order[first], order[second] = second, first
    return permute(input, order)


def permute(input: Tensor, dims: Sequence[int]) -> Tensor:
    place = place_of(input)
    order = [axis_of(dim, len(place.shape)) for dim in dims]
    if sorted(order) != list(range(len(place.shape))):
        raise ShapeError(f"{list(dims)} does not name each axis of {input.shape} once")
    return Tensor.of(place.arranged(order))


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    place = place_of(input)
    order: list[int | None] = list(range(len(place.shape)))
    order.insert(axis_of(dim, len(order) + 1), None)
    return Tensor.of(place.arranged(order))


def squeeze(input: Tensor, dim: int) -> Tensor:
    place = place_of(input)
    axis = axis_of(dim, len(place.shape))
    if place.shape[axis] != 1:
        raise ShapeError(f"cannot squeeze axis {axis} of {input.shape}")
    return Tensor.of(place.at(axis, 0, "view").arranged([i for i in range(len(place.shape)) if i != axis]))


def expand_clone(input: Tensor, shape: Sequence[int]) -> Tensor:
    """A copy with axes of size 1 repeated to fill `shape`."""
    sizes = static_shape(shape)
    place = with_rank(place_of(input), len(sizes))
    if len(place.shape) != len(sizes) or any(
        own not in (1, size) for own, size in zip(place.shape, sizes, strict=True)
    ):
        raise ShapeError(f"cannot expand {input.shape} to {list(sizes)}")
    kept = [own == size for own, size in zip(place.shape, sizes, strict=True)]
    valid = [place.valid_along(axis, size) for axis, size in enumerate(sizes)]
    tile = place.narrowed([valid[axis] if kept[axis] else 1 for axis in range(len(sizes))]).load()
    return Tensor.of(computed(tile.expand(valid), place.dtype, sizes, valid))


def concat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not isinstance(tensors, Sequence):
        raise DTypeError("concat takes a list of tensors")
    places = [place_of(item) for item in tensors]
    dtype, rank = common_type("concat", ANY, tensors), len(places[0].shape)
    axis = axis_of(dim, rank)
    if len({(len(place.shape), place.shape[:axis], place.shape[axis + 1 :]) for place in places}) > 1:
        raise ShapeError(f"cannot join shapes {', '.join(str(item.shape) for item in tensors)} along axis {axis}")
    if any(not isinstance(own := place.valid[axis], int) or own != place.shape[axis] for place in places[:-1]):
        raise ShapeError(f"only the last of the tensors may be partly valid along axis {axis}")
    shape = list(places[0].shape)
    valid = [functools.reduce(smaller, sizes) for sizes in zip(*(place.valid for place in places), strict=True)]
    shape[axis] = sum(place.shape[axis] for place in places)
    valid[axis] = shape[axis] - places[-1].shape[axis] + places[-1].valid[axis]
    held = functools.reduce(torch.promote_types, [place.storage.buffer.dtype for place in places])
    result, start = allocate(Kind.COMPUTED, dtype, tuple(shape), held=held).narrowed(valid), 0
    for place in places:
        part = place.narrowed([*valid[:axis], place.valid[axis], *valid[axis + 1 :]])
        result.ref().as_strided(part.valid, result.strides, start * result.strides[axis]).store(part.load())
        start += place.shape[axis]
    return Tensor.of(result)


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """As `torch.gather`."""
    place, positions = place_of(input), place_of(index)
    axis = axis_of(dim, len(place.shape))
    others = [i for i in range(len(place.shape)) if i != axis]
    if len(positions.shape) != len(place.shape) or any(positions.shape[i] > place.shape[i] for i in others):
        raise ShapeError(f"cannot gather along axis {axis} of {input.shape} with an index of shape {index.shape}")
    valid = [smaller(own, place.valid[i]) if i in others else own for i, own in enumerate(positions.valid)]
    return _gathered(place, axis, positions.narrowed(valid), positions.shape, valid)


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """As `torch.index_select`."""
    place, positions = place_of(input), place_of(index)
    axis = axis_of(dim, len(place.shape))
    if len(positions.shape) != 1:
        raise ShapeError(f"index_select takes an index of one axis, not of shape {index.shape}")
    shape = (*place.shape[:axis], *positions.shape, *place.shape[axis + 1 :])
    valid = (*place.valid[:axis], *positions.valid, *place.valid[axis + 1 :])
    return _gathered(
        place, axis, positions.arranged([0 if i == axis else None for i in range(len(shape))]), shape, valid
    )


def _gathered(place: Place, axis: int, positions: Place, shape: Sequence[int], valid: Sequence[tl.Size]) -> Tensor:
    if positions.dtype not in (torch.int32, torch.int64):
        raise DTypeError(f"an index must be DT_INT32 or DT_INT64, not {type_name(positions.dtype)}")
    picked = positions.load()
    if place.shape[axis] >= 2**31:
        picked = picked.to(torch.int64)
    is_inside = (picked >= 0) & (picked < place.valid[axis])
    message = f"an index is out of bounds on axis {axis} of {place.storage.name}, of shape {list(place.shape)}"
    fail_if(~is_inside.min(), OutOfBoundsError, message)
    indices = [picked.expand(valid) if i == axis else _counting(valid, i) for i in range(len(valid))]
    read = operator.methodcaller("gather", *indices, mask=is_inside)
    shadow = place.storage.shadow
    place.note_read(None if shadow is None else read(place.ref(shadow)))
    return Tensor.of(computed(read(place.ref()), place.dtype, shape, valid))


def _counting(shape: Sequence[tl.Size], axis: int) -> tl.Tile:
    """Each element's own position along an axis."""
    return functools.reduce(tl.Tile.unsqueeze, [-1] * (len(shape) - axis - 1), tl.arange(shape[axis])).expand(shape)

"""The card's storage formats. One table says where each element of a private format lives."""

from __future__ import annotations

import enum
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from foothill.runtime.tape import View, dense_strides


class Format(enum.IntEnum):
    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Tiling:
    """`order` lists the axes as memory holds them, outermost first.

    The axis `blocked` is cut into blocks of `width`: its letter there counts blocks, and the place within a block comes
    last of all. The axis `padded` is rounded up to 16. In an ND tensor, M and K are the last two axes and B the rest.
    """

    base: Format
    order: str
    blocked: str = ""
    padded: str = ""
    width: int | None = 16  # None: 32 for types of one byte, otherwise 16


BASE_FORMATS = (Format.NCHW, Format.NHWC, Format.ND, Format.NCDHW)
NZ_BY_WIDTH = {width: Format[f"FRACTAL_NZ_C0_{width}"] for width in (2, 4, 8, 16, 32)}
TILINGS = {
    Format.NC1HWC0: Tiling(Format.NCHW, "NCHW", blocked="C"),
    Format.FRACTAL_Z: Tiling(Format.NCHW, "CHWN", blocked="C", padded="N"),
    Format.NDHWC: Tiling(Format.NCDHW, "NDHWC"),
    Format.NDC1HWC0: Tiling(Format.NCDHW, "NDCHW", blocked="C"),
    Format.FRACTAL_Z_3D: Tiling(Format.NCDHW, "DCHWN", blocked="C", padded="N"),
    Format.FRACTAL_NZ: Tiling(Format.ND, "BKM", blocked="K", padded="M", width=None),
    **{name: Tiling(Format.ND, "BKM", blocked="K", padded="M", width=width) for width, name in NZ_BY_WIDTH.items()},
}
_NCHW_AXES = {1: "C", 2: "CH", 3: "CHW", 4: "NCHW"}


def format_named(code: int) -> Format:
    if code not in TILINGS and code not in BASE_FORMATS:
        known = ", ".join(f"{name} ({name.value})" for name in sorted((*BASE_FORMATS, *TILINGS)))
        raise RuntimeError(f"unknown storage format {code}: the formats are {known}")
    return Format(code)


def default_format(rank: int) -> Format:
    return {4: Format.NCHW, 5: Format.NCDHW}.get(rank, Format.ND)


def base_format(name: Format) -> Format:
    return TILINGS[name].base if name in TILINGS else name


def corrected(name: Format, shape: Sequence[int]) -> Format:
    """The format that the card gives a new tensor of `shape` when it is asked for `name`."""
    rank = len(shape)
    if name in TILINGS and base_format(name) is Format.ND and rank < 2:
        warnings.warn(
            "Cannot create tensor with NZ format while dim < 2, tensor will be created with ND format.", stacklevel=2
        )
        return Format.ND
    if rank == 0 or (name is Format.NCHW and rank != 4) or (name is Format.ND and rank != 4):
        return Format.ND
    return default_format(rank) if name in (Format.ND, Format.NCDHW) else name


class Layout:
    """A private format, applied to the shape that a storage was allocated with."""

    def __init__(self, name: Format, shape: Sequence[int], item_bytes: int) -> None:
        tiling = TILINGS[name]
        rank = len(shape)
        if tiling.base is Format.ND:
            letters = "B" * (rank - 2) + "MK"
        elif tiling.base is Format.NCHW and rank in _NCHW_AXES:
            letters = _NCHW_AXES[rank]
        elif tiling.base is Format.NCDHW and rank == 5:
            letters = "NCDHW"
        else:
            ranks = "1 to 4" if tiling.base is Format.NCHW else "5"
            raise RuntimeError(f"the format {name} needs a tensor of {ranks} dimensions, but got shape {list(shape)}")
        # An axis that the tensor lacks has size 1, and may still be padded.
        letters += "".join(letter for letter in tiling.order if letter not in letters)
        self.rank = rank
        self.shape = (*shape, *[1] * (len(letters) - rank))
        self.blocked = letters.find(tiling.blocked) if tiling.blocked else None
        self.width = (tiling.width or (32 if item_bytes == 1 else 16)) if tiling.blocked else 1
        multiples = [
            self.width if letter == tiling.blocked else 16 if letter == tiling.padded else 1 for letter in letters
        ]
        self.padded_shape = tuple(-(-size // step) * step for size, step in zip(self.shape, multiples, strict=True))
        self.numel = math.prod(self.padded_shape)

        order = sorted(range(len(letters)), key=lambda axis: tiling.order.index(letters[axis]))
        counts = [self.padded_shape[axis] // (self.width if axis == self.blocked else 1) for axis in order]
        strides = dict(zip(order, dense_strides((*counts, self.width)), strict=False))
        self.strides = tuple(strides[axis] for axis in range(len(letters)))

    def pieces(self, storage: View, starts: Sequence[int], plain: View) -> Iterator[tuple[View, View]]:
        """Pairs views of `storage` with views of `plain`, which holds the box of elements that begins at `starts`."""
        missing = len(self.shape) - plain.ndim
        plain = plain.as_strided((*plain.shape, *[1] * missing), (*plain.strides, *[0] * missing))
        starts = (*starts, *[0] * missing)
        axis = self.blocked
        skip = sum(
            start * stride for at, (start, stride) in enumerate(zip(starts, self.strides, strict=True)) if at != axis
        )
        if axis is None:
            yield storage.as_strided(plain.shape, self.strides, skip), plain
            return
        step = plain.strides[axis]
        for first, blocks, length in _runs(starts[axis], starts[axis] + plain.shape[axis], self.width):
            shape = (*_with(plain.shape, axis, blocks), length)
            block, within = divmod(first, self.width)
            yield (
                storage.as_strided(shape, (*self.strides, 1), skip + block * self.strides[axis] + within),
                plain.as_strided(
                    shape, (*_with(plain.strides, axis, step * self.width), step), (first - starts[axis]) * step
                ),
            )

    def padding(self) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
        """The starts and sizes of boxes that cover the padding."""
        for axis, (size, padded) in enumerate(zip(self.shape, self.padded_shape, strict=True)):
            if padded > size:
                yield _with([0] * len(self.shape), axis, size), _with(self.padded_shape, axis, padded - size)


def _runs(begin: int, end: int, width: int) -> Iterator[tuple[int, int, int]]:
    """Cuts a range into part of a block, whole blocks and part of a block: first index, blocks, length of each."""
    while begin < end:
        if begin % width or end - begin < width:
            blocks, length = 1, min(end - begin, width - begin % width)
        else:
            blocks, length = (end - begin) // width, width
        yield begin, blocks, length
        begin += blocks * length


def _with(values: Sequence[int], axis: int, value: int) -> tuple[int, ...]:
    return (*values[:axis], value, *values[axis + 1 :])

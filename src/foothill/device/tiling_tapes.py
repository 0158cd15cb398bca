"""The tapes that move bytes into, out of and between private formats."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from foothill.device import views
from foothill.device.copies import move, named
from foothill.device.formats import Format
from foothill.device.records import Record
from foothill.device.views import Geometry
from foothill.runtime.replay import Replay
from foothill.runtime.tape import TapeBuilder, View

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_tapes = functools.lru_cache(maxsize=1024)


def _storage_input(tape: TapeBuilder, record: Record) -> View:
    """Declares an input for a storage's bytes, and returns them as elements."""
    numel = record.layout.numel if record.tiled else record.numel
    slot = tape.input(torch.uint8, (numel * record.item_bytes,), (1,)).slot
    return View(slot, BITS[record.item_bytes], (numel,), (1,))


def _read(tape: TapeBuilder, record: Record, storage: View, starts: Sequence[int], target: View) -> None:
    for tiles, plain in record.layout.pieces(storage, starts, target):
        move(tape, tiles, plain)


def _write(tape: TapeBuilder, record: Record, storage: View, starts: Sequence[int], source: View) -> None:
    for tiles, plain in record.layout.pieces(storage, starts, source):
        move(tape, plain, tiles)


def _zero(tape: TapeBuilder, dtype: torch.dtype, shape: Sequence[int]) -> View:
    return tape.constant(torch.zeros((), dtype=dtype, device="cpu")).expand(shape)


def _zero_padding(tape: TapeBuilder, record: Record, storage: View) -> None:
    for starts, shape in record.layout.padding():
        _write(tape, record, storage, starts, _zero(tape, storage.dtype, shape))


@_tapes
def untile_tape(record: Record, device: torch.device, keep: bool) -> Replay:
    """A kept copy ends in zeros to be as long as the storage, since `torch.save` views all of that as bytes."""
    tape = TapeBuilder()
    storage = _storage_input(tape, record)

    def fill(plain: View) -> None:
        with named(tape, views.CONVERSION):
            _read(tape, record, storage, [0] * len(record.sizes), plain.as_strided(record.sizes, record.strides))
            if rest := plain.numel - record.numel:
                move(tape, _zero(tape, plain.dtype, (rest,)), plain.as_strided((rest,), (1,), record.numel))

    if keep:
        plain = tape.derive(storage, record, storage.dtype, storage.shape, fill)
    else:
        fill(plain := tape.empty(storage.dtype, (record.numel,)))
    return Replay(tape.finish([View(plain.slot, torch.uint8, (plain.slot.nbytes,), (1,))]), device, raw=True)


@_tapes
def write_tape(
    record: Record,
    device: torch.device,
    starts: tuple[int, ...],
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
) -> Replay:
    tape = TapeBuilder()
    storage = _storage_input(tape, record)
    source = View(tape.input(dtype, shape, strides).slot, storage.dtype, tuple(shape), tuple(strides))
    with named(tape, views.CONVERSION):
        _write(tape, record, storage, starts, source)
    return Replay(tape.finish([]), device, raw=True)


@_tapes
def tile_tape(record: Record, device: torch.device) -> Replay:
    tape = TapeBuilder()
    plain = _storage_input(tape, record._replace(format=Format.ND))
    storage = tape.empty(plain.dtype, (record.layout.numel,))
    with named(tape, views.CONVERSION):
        _write(tape, record, storage, [0] * len(record.sizes), plain.as_strided(record.sizes, record.strides))
        _zero_padding(tape, record, storage)
    return Replay(tape.finish([storage]), device, raw=True)


@_tapes
def padding_tape(record: Record, device: torch.device) -> Replay:
    tape = TapeBuilder()
    _zero_padding(tape, record, _storage_input(tape, record))
    return Replay(tape.finish([]), device, raw=True)


@_tapes
def slice_tape(record: Record, device: torch.device, starts: tuple[int, ...], target_record: Record) -> Replay:
    """Reads only the tiles that the box touches."""
    tape = TapeBuilder()
    storage, target = _storage_input(tape, record), _storage_input(tape, target_record)
    box = Geometry.of(target_record.sizes, target_record.strides)
    with named(tape, views.SLICE):
        plain = tape.empty(storage.dtype, box.sizes) if target_record.tiled else target.as_strided(*box)
        _read(tape, record, storage, starts, plain)
        if target_record.tiled:
            _write(tape, target_record, target, [0] * plain.ndim, plain)
    return Replay(tape.finish([]), device, raw=True)


@_tapes
def run_tape(event: str, device: torch.device, first: int, length: int, source_bytes: int, target_bytes: int) -> Replay:
    tape = TapeBuilder()
    source, target = (tape.input(torch.uint8, (nbytes,), (1,)) for nbytes in (source_bytes, target_bytes))
    with named(tape, event):
        move(tape, source.as_strided((length,), (1,), first), target.as_strided((length,), (1,)))
    return Replay(tape.finish([]), device, raw=True)


@_tapes
def move_tape(
    events: tuple[str, ...], device: torch.device, dtype: torch.dtype, shape: Sequence[int], *strides: Sequence[int]
) -> Replay:
    tape = TapeBuilder()
    source, target = (tape.input(dtype, shape, each) for each in strides)
    with named(tape, *events):
        move(tape, source, target)
    return Replay(tape.finish([]), device)

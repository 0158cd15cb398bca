"""Winograd's 3×3 convolution: a square of 2×2 or 4×4 outputs takes 16 or 36 products, in place of 36 or 144.

Along each axis, the inputs and the filter are evaluated as polynomials at a few points and at infinity, multiplied
there, and interpolated. All of it runs in float32.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from foothill.kernel import language as tl
from foothill.ops.convolution.geometry import Axis
from foothill.ops.convolution.padding import pad
from foothill.ops.copy import contiguous
from foothill.ops.matmul.blocks import multiply, parts
from foothill.ops.matmul.product import STREAMING_COST, share_out
from foothill.ops.matmul.result import Function, Result, finish
from foothill.runtime.tape import TapeBuilder, View

# By the side of a square: the points are 0 and plus and minus these. They lose less than the textbook's 1 and 2.
POINTS = {2: (1.0,), 4: (0.625, 1.5)}
STEP_CHANNELS = 128  # of one square's inputs, which then stay in the first cache
SUMMED_CHANNELS = 256  # in one run of additions; interpolation magnifies the error that a longer one gathers
TASK_BYTES = 512 << 10  # of transformed inputs
FEWEST_SQUARES, MOST_SQUARES = 36, 96  # of a task
MOST_EXTRA_BYTES = 64 << 20  # by which one layer's filters may grow
WORTH_LARGE_SQUARES = 32  # their filters take four times the memory, and with fewer squares they gain little

# In the time of one product of two elements: to transform an element, and to bring a filter's from main memory.
TRANSFORM_COST, FETCH_COST = 10, 22


def _evaluate(inputs: Sequence[tl.Tile]) -> list[tl.Tile]:
    """For each point, the inputs weighted by the polynomial that is zero at the other points."""
    if len(inputs) == 4:
        return [inputs[2] - inputs[0], inputs[2] + inputs[1], inputs[2] - inputs[1], inputs[3] - inputs[1]]
    a, b = POINTS[4]
    ends = [tl.fma(inputs[i], (a * b) ** 2, tl.fma(inputs[i + 2], -a * a - b * b, inputs[i + 4])) for i in (0, 1)]
    middle = []
    for point, other in ((a, b), (b, a)):
        odd, even = (tl.fma(inputs[i], -other * other, inputs[i + 2]) for i in (1, 2))
        middle += [tl.fma(odd, point, even), tl.fma(odd, -point, even)]
    return [ends[0], *middle, ends[1]]


def _interpolate(values: Sequence[tl.Tile]) -> list[tl.Tile]:
    at_zero, *paired, at_infinity = values
    side = len(values) - 2
    folded = [(plus + minus, plus - minus) for plus, minus in zip(paired[::2], paired[1::2], strict=True)]
    outputs = []
    for power in range(side):
        total = {0: at_zero, side - 1: at_infinity}.get(power)
        for point, pair in zip(POINTS[side], folded, strict=True):
            term, weight = pair[power % 2], point**power
            total = term * weight if total is None else tl.fma(term, weight, total)
        outputs.append(total)
    return outputs  # type: ignore[return-value]


def _filter_weights(side: int, position: tl.Tile) -> list[tl.Operand]:
    """What each of the three taps counts for at one of the points."""
    points = [0.0, *(sign * point for point in POINTS[side] for sign in (1, -1))]
    weights: list[tl.Operand] = [0.0, 0.0, 1.0]
    for number, point in enumerate(points):
        scale = math.prod(point - other for other in points if other != point)
        weights = [tl.where(position == number, point**tap / scale, weight) for tap, weight in enumerate(weights)]
    return weights


@tl.kernel
def transform_filters(filters: tl.Ref, packed: tl.Ref, *, side: int) -> None:
    """From [3, 3, inputs, outputs] to the panels of [point, point, inputs] × outputs."""
    form, (inputs, outputs) = tl.panel_format(torch.float32), filters.shape[2:]
    for columns, i, j in tl.parallel(tl.Blocks(outputs, form.width), side + 2, side + 2):
        total = tl.as_tile(0.0)
        for row, down in enumerate(_filter_weights(side, i)):
            for column, across in enumerate(_filter_weights(side, j)):
                total = tl.fma(filters[row, column, :, columns].load(), down * across, total)
        depth = tl.Span((i * (side + 2) + j) * inputs, inputs)
        tl.Panels(packed, outputs, form)[depth, columns].store(total)


def _store_each(targets: Sequence[tl.Ref], values: Sequence[tl.Tile]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.store(value)


def _transform_square(image: tl.Ref, top: tl.Tile, left: tl.Tile, target: tl.Ref) -> None:
    """Fill `target` [point, point, channel] from the inputs at (top, left), which are zero outside the image."""
    (height, width, _), span = image.shape, len(target.unbind())
    first, stop = (tl.minimum(tl.maximum(edge - left, 0), span) for edge in (0, width))
    for channels in tl.loop(tl.Blocks(image.shape[2], STEP_CHANNELS)):
        halfway = tl.local(torch.float32, (span, span, channels.length))
        with tl.when(stop - first < span):
            halfway.store(0)
        inside = tl.Span(first, stop - first)
        rows = []
        for row in (top + i for i in range(span)):
            nearest = tl.minimum(tl.maximum(row, 0), height - 1)
            loaded = image[nearest, tl.Span(left + first, inside.length), channels].load()
            rows.append(tl.where(nearest == row, loaded, 0.0))
        _store_each(halfway[:, inside].unbind(), _evaluate(rows))
        _store_each(target[..., channels].unbind(1), _evaluate([column.load() for column in halfway.unbind(1)]))


def _restore_square(sums: tl.Ref) -> tl.Ref:
    """[row, column, channel] from [point, point, channel]."""
    span, _, channels = sums.shape
    halfway, square = (tl.local(torch.float32, (span - 2, width, channels)) for width in (span, span - 2))
    _store_each(halfway.unbind(), _interpolate([row.load() for row in sums.unbind()]))
    _store_each(square.unbind(1), _interpolate([column.load() for column in halfway.unbind(1)]))
    return square


def _sum_directly(image: tl.Ref, top: tl.Tile, left: tl.Tile, taps: tl.Ref, square: tl.Ref) -> None:
    """Evaluation turns an infinity into NaN and spreads it over the square, so such a square is done again."""
    square.store(0)
    for i, j in tl.loop(3, 3):
        weights = taps[i, j].load()
        for row in tl.loop(square.shape[0]):
            y, x = top + row + i, (tl.arange(square.shape[1]) + left + j).unsqueeze(1)
            inside = (y >= 0) & (y < image.shape[0]) & (x >= 0) & (x < image.shape[1])
            inputs = image.gather(y, x, tl.arange(image.shape[2]), mask=inside).to(torch.float32)
            square[row].store(tl.dot(inputs, weights, square[row].load()))


@tl.kernel
def convolve_winograd(
    x: tl.Ref,
    filters: tl.Ref,
    taps: tl.Ref,
    result: Sequence[Any],
    padding: Sequence[tl.Tile],
    task: Sequence[tl.Tile],
    *,
    side: int,
    function: Function,
) -> None:
    form, span, inputs = tl.panel_format(torch.float32), side + 2, x.shape[3]
    batch, height, width, outputs = result[0].shape
    down, across = tl.Blocks(height, side), tl.Blocks(width, side)

    def locate(square: tl.Tile) -> tuple[tl.Tile, tl.Span, tl.Span]:
        line = square // across.count()
        return line // down.count(), down.span(line % down.count()), across.span(square % across.count())

    count = batch * down.count() * across.count()
    for squares, columns in tl.parallel(tl.Blocks(count, task[0]), tl.Blocks(outputs, task[1])):
        # One row more than is used, or the points would lie a power of two apart and share their cache sets.
        transformed = tl.local(torch.float32, (span, span, squares.length + 1, inputs))[:, :, : squares.length]
        for square in tl.loop(squares.length):
            image, rows, positions = locate(squares.start + square)
            corner = rows.start - padding[0], positions.start - padding[1]
            _transform_square(x[image], *corner, transformed[:, :, square])
        for part in parts(columns, form.width):
            sums = tl.local(torch.float32, (span, span, squares.length + 1, part.length))[:, :, : squares.length]
            for i, j in tl.loop(span, span):
                factor = tl.Panels(filters, outputs, form)[tl.Span((i * span + j) * inputs, inputs), part]
                multiply(transformed[i, j], factor, tl.Span(0, part.length), SUMMED_CHANNELS, total=sums[i, j])
            for square in tl.loop(squares.length):
                image, rows, positions = locate(squares.start + square)
                total = _restore_square(sums[:, :, square])[: rows.length, : positions.length]
                with tl.when((total.load() * 0.0).sum() != 0.0):
                    corner = rows.start - padding[0], positions.start - padding[1]
                    _sum_directly(x[image], *corner, taps[..., part], total)
                finish(total.load(), result, (image, rows, positions, part), function)


def _squares(out: View, side: int) -> int:
    return out.shape[0] * tl.ceil_div(out.shape[1], side) * tl.ceil_div(out.shape[2], side)


def best_side(filters: View, out: View, axes: Sequence[Axis]) -> int | None:
    """The side of the squares that is estimated to be fastest, or None if the direct kernel is."""
    groups, *taps, inputs, outputs = filters.shape
    if groups != 1 or taps != [3, 3] or any(axis.stride != 1 or axis.dilation != 1 for axis in axes):
        return None
    if not filters.slot.is_weight:
        return None

    def cost(points: int, computing: float, itemsize: int) -> float:
        fetching = FETCH_COST * itemsize / 4
        return points * (max(computing, fetching) + min(computing, fetching) / 4)

    speed = tl.panel_format(filters.dtype).group  # of the direct kernel, where the type has an instruction of its own
    transforms = TRANSFORM_COST * (1 / inputs + 1 / max(outputs, 32))
    costs: dict[int | None, float] = {None: cost(9, _squares(out, 1) / speed, filters.dtype.itemsize)}
    for side, is_worth_memory in ((2, speed == 1), (4, _squares(out, 4) >= WORTH_LARGE_SQUARES)):
        points = (side + 2) ** 2
        if is_worth_memory and (points - 9) * inputs * outputs * 4 <= MOST_EXTRA_BYTES:
            costs[side] = cost(points, _squares(out, side) * (1 + transforms), 4)
    return min(costs, key=costs.__getitem__)


def winograd(tape: TapeBuilder, x: View, filters: View, result: Result, padding: Sequence[int], side: int) -> None:
    def ungrouped(view: View) -> View:
        return view.as_strided((*view.shape[:3], view.shape[4]), (*view.strides[:3], view.strides[4]))

    taps = filters.as_strided(filters.shape[1:], filters.strides[1:])

    def fill(target: View) -> None:
        transform_filters.launch(tape, contiguous(tape, taps), target, side=side)

    form, (inputs, outputs), points = tl.panel_format(torch.float32), filters.shape[-2:], (side + 2) ** 2
    packed = tape.derive(filters, ("winograd", side), torch.float32, form.shape(points * inputs, outputs), fill)
    tallest = min(max(TASK_BYTES // (4 * points * inputs), FEWEST_SQUARES), MOST_SQUARES)
    sizes, multiples = (_squares(result.out, side), outputs), (2, form.width)
    task = share_out(1, sizes, multiples, tallest, (TRANSFORM_COST, STREAMING_COST))
    x, result = ungrouped(pad(tape, x, (0, 0), (0, 0))), result.map(ungrouped)
    convolve_winograd.launch(
        tape, x, packed, taps, result.arguments(), padding, task, side=side, function=result.function
    )

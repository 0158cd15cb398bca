"""Winograd's 3×3 convolution: a square of 2×2 or 4×4 outputs takes 16 or 36 products, in place of 36 or 144.

Along each axis, the inputs and the filter are evaluated as polynomials at a few points and at infinity, multiplied
there, and interpolated. All of it runs in float32. Evaluated filters are up to eight times as large as the weight, so
they are not kept between calls: making them in cache also costs less than reading them from main memory.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from foothill.kernel import language as tl
from foothill.kernel.caches import SECOND_CACHE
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
TASK_BYTES = SECOND_CACHE // 2  # of transformed inputs
FEWEST_SQUARES, MOST_SQUARES = 36, 96  # of a task
FILTER_CHANNELS = 64  # of the filters that a task evaluates at a time
MANY_SQUARES = 512  # from here up, the filters are evaluated once for all tasks, and are small beside the image

# In the time of one product of two elements: to transform an input or an output, to evaluate a filter at a point, and
# to bring four bytes of the weight from main memory.
TRANSFORM_COST, FILTER_COST, FETCH_COST = 10, 10, 22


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


def _tap_weights(side: int) -> list[list[float]]:
    """For each point, what each of the three taps counts for."""
    points = [0.0, *(sign * point for point in POINTS[side] for sign in (1, -1))]
    scales = [math.prod(point - other for other in points if other != point) for point in points]
    finite = [[point**tap / scale for tap in range(3)] for point, scale in zip(points, scales, strict=True)]
    return [*finite, [0.0, 0.0, 1.0]]


def _weighted(taps: Sequence[tl.Tile], weights: Sequence[tl.Operand]) -> tl.Tile:
    """The odd tap comes last, so that opposite points share the rest."""
    return tl.fma(taps[1], weights[1], tl.fma(taps[2], weights[2], taps[0] * weights[0]))


def _evaluate_filters(taps: tl.Ref, position: tl.Tile, target: tl.Ref) -> None:
    """Fill `target` [point, input, output], which is one row of points, from `taps` [input, 3, 3, output]."""
    targets = target.unbind()
    table = _tap_weights(len(targets) - 2)
    down: list[Any] = table[0]
    for number, weights in enumerate(table[1:], 1):
        down = [tl.where(position == number, weight, other) for weight, other in zip(weights, down, strict=True)]
    across = [_weighted([taps[:, row, column].load() for row in range(3)], down) for column in range(3)]
    middle = [_weighted(across, weights) for weights in table[1:-1]]
    _store_each(targets, [across[0] * table[0][0], *middle, across[2]])


@tl.kernel
def pack_taps(taps: tl.Ref, packed: tl.Ref) -> None:
    """From [input, 3, 3, output] to a panel of that form for each run of outputs."""
    for columns in tl.parallel(tl.Blocks(taps.shape[3], packed.shape[4])):
        panel = packed[columns.start // packed.shape[4]]
        panel[..., : columns.length].store(taps[..., columns].load())
        panel[..., columns.length :].store(0)


@tl.kernel
def transform_filters(packed: tl.Ref, evaluated: tl.Ref, *, side: int) -> None:
    """Fill `evaluated` [panel, point, point, input, output]."""
    panels, inputs, _, _, width = packed.shape
    for panel, channels, i in tl.parallel(panels, tl.Blocks(inputs, FILTER_CHANNELS), side + 2):
        _evaluate_filters(packed[panel, channels], i, evaluated[panel, i, : side + 2, channels, :width])


def _multiply_evaluated(transformed: tl.Ref, evaluated: tl.Ref, sums: tl.Ref) -> None:
    """At each point, `sums` [square, output] is `transformed` [square, input] times one panel of the filters."""
    form, outputs = tl.panel_format(torch.float32), sums.shape[3]
    for i, j in tl.loop(*sums.shape[:2]):
        factor = tl.Panels(evaluated[None, i, j], outputs, form)
        multiply(transformed[i, j], factor, tl.Span(0, outputs), SUMMED_CHANNELS, total=sums[i, j])


def _evaluate_and_multiply(transformed: tl.Ref, taps: tl.Ref, sums: tl.Ref) -> None:
    """The same from a panel of taps. Each product fetches its share of the next taps."""
    form, (span, _, _, outputs) = tl.panel_format(torch.float32), sums.shape
    for channels, i in tl.loop(tl.Blocks(taps.shape[0], FILTER_CHANNELS), span):
        evaluated = tl.local(torch.float32, (span, channels.length + 1, form.width))[:, : channels.length]
        _evaluate_filters(taps[channels, :, :, : form.width], i, evaluated)
        share = tl.ceil_div(FILTER_CHANNELS * taps.strides[0], span * span)
        for j in tl.loop(span):
            skip = (channels.start + channels.length) * taps.strides[0] + (i * span + j) * share
            upcoming = taps.as_strided((1, share), (0, 1), skip)
            left, right = transformed[i, j, :, channels], tl.Panels(evaluated[None, j], outputs, form)
            with tl.when(channels.start == 0):
                sums[i, j].store(tl.dot(left.load(), right, None, upcoming))
            with tl.when(channels.start > 0):
                sums[i, j].store(tl.dot(left.load(), right, sums[i, j].load(), upcoming))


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
        weights = taps[:, i, j].load()
        for row in tl.loop(square.shape[0]):
            y, x = top + row + i, (tl.arange(square.shape[1]) + left + j).unsqueeze(1)
            inside = (y >= 0) & (y < image.shape[0]) & (x >= 0) & (x < image.shape[1])
            inputs = image.gather(y, x, tl.arange(image.shape[2]), mask=inside).to(torch.float32)
            square[row].store(tl.dot(inputs, weights, square[row].load()))


@tl.kernel
def convolve_winograd(
    x: tl.Ref,
    taps: tl.Ref,
    evaluated: tl.Ref | None,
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
            panel = part.start // form.width
            if evaluated:
                _multiply_evaluated(transformed, evaluated[panel], sums)
            else:
                _evaluate_and_multiply(transformed, taps[panel], sums)
            for square in tl.loop(squares.length):
                image, rows, positions = locate(squares.start + square)
                total = _restore_square(sums[:, :, square])[: rows.length, : positions.length]
                with tl.when((total.load() * 0.0).sum() != 0.0):
                    corner = rows.start - padding[0], positions.start - padding[1]
                    _sum_directly(x[image], *corner, taps[panel, ..., : part.length], total)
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

    fetching = 9 * FETCH_COST * filters.dtype.itemsize / 4
    speed = tl.panel_format(filters.dtype).group  # of the direct kernel, where the type has an instruction of its own
    transforms = TRANSFORM_COST * (1 / inputs + 1 / max(outputs, 32))
    computing: dict[int | None, float] = {None: 9 * _squares(out, 1) / speed}
    for side in POINTS:
        squares = _squares(out, side)
        evaluations = 1 if squares >= MANY_SQUARES else tl.ceil_div(squares, _tallest_task(side, inputs))
        computing[side] = (side + 2) ** 2 * (squares * (1 + transforms) + evaluations * FILTER_COST)
    best = min(computing, key=computing.__getitem__)
    return best if max(computing[best], fetching) < 0.9 * computing[None] else None


def _tallest_task(side: int, inputs: int) -> int:
    return min(max(TASK_BYTES // (4 * (side + 2) ** 2 * inputs), FEWEST_SQUARES), MOST_SQUARES)


def winograd(tape: TapeBuilder, x: View, filters: View, result: Result, padding: Sequence[int], side: int) -> None:
    def ungrouped(view: View) -> View:
        return view.as_strided((*view.shape[:3], view.shape[4]), (*view.strides[:3], view.strides[4]))

    form, (inputs, outputs) = tl.panel_format(torch.float32), filters.shape[-2:]
    taps = filters.as_strided(filters.shape[1:], filters.strides[1:]).permute((2, 0, 1, 3))
    panels, squares = tl.ceil_div(outputs, form.width), _squares(result.out, side)

    def fill(target: View) -> None:
        pack_taps.launch(tape, contiguous(tape, taps), target)

    packed = tape.derive(filters, "taps", filters.dtype, (panels, inputs, 3, 3, form.width), fill)
    evaluated = None
    if squares >= MANY_SQUARES:
        evaluated = tape.empty(torch.float32, (panels, side + 2, side + 2, inputs, form.width))
        transform_filters.launch(tape, packed, evaluated, side=side)
    costs = TRANSFORM_COST, STREAMING_COST + (0 if evaluated else FILTER_COST)
    task = share_out(1, (squares, outputs), (2, form.width), _tallest_task(side, inputs), costs)
    x, result = ungrouped(pad(tape, x, (0, 0), (0, 0))), result.map(ungrouped)
    convolve_winograd.launch(
        tape, x, packed, evaluated, result.arguments(), padding, task, side=side, function=result.function
    )

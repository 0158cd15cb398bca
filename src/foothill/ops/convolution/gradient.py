"""The gradient of a convolution's filters: the output's gradient times the input's windows, summed over positions."""

import math
from collections.abc import Sequence

import torch

from foothill.kernel import language as tl
from foothill.kernel.caches import SECOND_CACHE
from foothill.ops.convolution.direct import box_of, merge_taps
from foothill.ops.convolution.forward import margins
from foothill.ops.convolution.geometry import Axis, filters_of, split_groups, unflatten, windows
from foothill.ops.convolution.padding import pad
from foothill.ops.copy import copy
from foothill.ops.matmul.blocks import DEEPEST_BLOCK, even_block, is_dense, staged
from foothill.runtime.tape import TapeBuilder, View, dense_strides

STEP_POSITIONS = min(SECOND_CACHE // 4096, DEEPEST_BLOCK)
# The sums of a task and the operands of a step fit the second cache together.
TASK_CHANNELS, TASK_TAPS = 3 * STEP_POSITIONS // 4, 384


@tl.kernel
def sum_filter_gradient(
    windows: tl.Ref, gradient: tl.Ref, sums: tl.Ref, box: Sequence[tl.Tile], tile: Sequence[tl.Tile]
) -> None:
    """`sums` is [group, output channel, *the windows' own axes], and a task owns one `tile` of it."""
    form, positions = tl.panel_format(windows.dtype), gradient.shape[:-2]
    tiles = [tl.Blocks(size, step) for size, step in zip(sums.shape[1:], tile, strict=True)]
    for group, channels, *taps in tl.parallel(sums.shape[0], *tiles):
        lengths = [span.length for span in taps]
        total = tl.variable(tl.full((channels.length, math.prod(lengths)), 0, torch.float32))
        for spans in tl.loop(*(tl.Blocks(size, step) for size, step in zip(positions, box, strict=True))):
            sides, source = [span.length for span in spans], gradient[(*spans, group, channels)]
            gathered = tl.local(windows.dtype, (math.prod(sides), total.shape[1]))
            unflatten(gathered, sides, lengths).store(windows[(*spans, group, *taps)].load())
            if is_dense(source):
                left = tl.local(form.left, (math.prod(sides), channels.length))
                unflatten(left, sides, [channels.length]).store(source.load())
                left = staged(left.permute(1, 0), form.left)
            else:
                left = tl.local(form.left, (channels.length, math.prod(sides)))
                unflatten(left, [channels.length], sides).store(source.permute(len(sides), *range(len(sides))).load())
            total.store(tl.dot(left.load(), gathered.load(), total.load()))
        sums[(group, channels, *taps)].store(unflatten(total, [channels.length], lengths).load())


def filter_gradient(tape: TapeBuilder, x: View, gradient: View, out: View, axes: Sequence[Axis], groups: int) -> None:
    """Of a convolution that is not transposed. The views have torch's order of axes."""
    x, gradient, out = split_groups(x, groups), split_groups(gradient, groups), filters_of(out, groups, False)
    *positions, _, channels = gradient.shape
    slides = [axis.slides(size, False) for axis, size in zip(axes, positions[1:], strict=True)]
    before, after = margins(slides, x.shape[1:-2])
    seen = windows(pad(tape, x, before, after), [slide for (slide,) in slides], before)
    seen = merge_taps(seen, len(positions) + 1)
    taps, form = seen.shape[len(positions) + 1 :], tl.panel_format(x.dtype)

    tap_box = box_of(taps, TASK_TAPS)
    tap_box[-1] = even_block(taps[-1], TASK_TAPS, form.width) if taps[-1] > TASK_TAPS else taps[-1]
    others = groups * math.prod(map(tl.ceil_div, taps, tap_box))
    per_thread = tl.ceil_div(channels, tl.ceil_div(4 * torch.get_num_threads(), others))
    task_channels = even_block(channels, min(TASK_CHANNELS, max(per_thread, 4 * form.rows)), form.rows)
    sums = tape.empty(out.dtype, (groups, channels, *taps))
    sum_filter_gradient.launch(tape, seen, gradient, sums, box_of(positions, STEP_POSITIONS), (task_channels, *tap_box))
    target = out.permute((0, out.ndim - 1, *range(1, out.ndim - 1)))
    copy(tape, sums.as_strided(target.shape, dense_strides(target.shape)), target)

"""Cache blocking, as the kernels of products and convolutions do it around `dot`."""

from collections.abc import Iterator

import torch

from foothill.kernel import language as tl
from foothill.kernel.caches import SECOND_CACHE

FLOAT_TYPES = (torch.float32, *tl.HALF_TYPES)
DEEPEST_BLOCK = 512  # instructions along the depth; a longer run would gather more rounding error
PANEL_BYTES = SECOND_CACHE // 8  # of the right operand in one step, while the next is fetched beside it


def round_up(size: int, multiple: int) -> int:
    return tl.ceil_div(size, multiple) * multiple


def even_block(size: int, limit: int, multiple: int = 1) -> int:
    """The block that cuts `size` in as few pieces as blocks of `limit` would, but equal ones."""
    size = max(size, 1)
    return round_up(tl.ceil_div(size, tl.ceil_div(size, limit)), multiple)


def depth_block(depth: int, form: tl.PanelFormat) -> int:
    """Sums are rounded block by block, so nothing but the depth and the type may enter this."""
    return even_block(depth, min(DEEPEST_BLOCK, PANEL_BYTES // (4 * form.width)) * form.group, 16 * form.group)


def parts(span: tl.Span, size: tl.Size) -> Iterator[tl.Span]:
    for part in tl.loop(tl.Blocks(span.length, size)):
        yield tl.Span(span.start + part.start, part.length)


def staged(source: tl.Ref, dtype: torch.dtype) -> tl.Ref:
    """`source` with dense rows of `dtype`: itself, or a copy in scratch memory."""
    if source.dtype == dtype and is_dense(source):
        return source
    copy = tl.local(dtype, source.shape)
    copy.store(source.load())
    return copy


def is_dense(ref: tl.Ref, axis: int = -1) -> bool:
    return isinstance(stride := ref.strides[axis], int) and stride == 1


def multiply(
    left: tl.Ref,
    right: tl.Ref | tl.Panels,
    columns: tl.Span,
    block: tl.Size,
    packs: bool = False,
    total: tl.Ref | None = None,
) -> tl.Ref:
    """left @ right[:, columns], `block` of the depth at a time, in `total` or else in new scratch memory."""

    def dot(depth: tl.Span, start: tl.Ref | None) -> tl.Tile:
        factor: tl.Tile | tl.Panels
        if isinstance(right, tl.Panels):
            factor = right[depth, columns]
            upcoming = factor.following(left.shape[0])
        else:
            # Past the last columns, what lies deeper is most likely the next matrix of a batch.
            end = columns.start + columns.length
            moves_on = (depth.start + block >= left.shape[1]) & (end < right.shape[1])
            deeper = tl.Span(tl.where(moves_on, 0, depth.start + depth.length), depth.length)
            upcoming = right[deeper, tl.Span(tl.where(moves_on, end, columns.start), columns.length)]
            factor = right[depth, columns].load()
            if packs:
                matrix, factor = factor, tl.Panels.local(right.dtype, depth.length, columns.length)
                factor.store(matrix)
        return tl.dot(left[:, depth].load(), factor, start.load() if start else None, upcoming)

    first = tl.Span(0, tl.minimum(left.shape[1], block))
    sums = dot(first, None)
    total = total or tl.local(sums.dtype, sums.shape)
    total.store(sums)
    for depth in parts(tl.Span(block, left.shape[1] - first.length), block):
        total.store(dot(depth, total))
    return total

"""Checks that each family of kernels indexes rightly past 2**31 elements. It times nothing, and needs 8 GB.

A spread operand is small, but one of its strides takes it past that. A large result really has so many elements: it
comes from a batch whose items overlap in memory, and some of its items are checked.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pypto
import torch
import torch.nn.functional as F
import torch_npu
from mindiesd.compilation import MindieSDBackend

import foothill.fused.rows  # it defines write_rows
from benchmarks import harness

SLOW = True
FAR = 2**31 + 2**20
Function = Callable[..., Any]


class Case(NamedTuple):
    kernel: str  # that must run
    function: Function
    shapes: Sequence[Sequence[int]]
    ours: Function | None = None  # if it is not `function`
    dtype: torch.dtype = torch.bfloat16


def compiled(kernel: str, function: Function, shapes: Sequence[Sequence[int]], **rest: Any) -> Case:
    return Case(kernel, function, shapes, torch.compile(function, backend=MindieSDBackend(), dynamic=False), **rest)


def gradients(function: Function) -> Function:
    """The first operand is the result's gradient."""

    def backward(gradient: torch.Tensor, *operands: torch.Tensor) -> Any:
        leaves = [operand.detach().requires_grad_() for operand in operands]
        return torch.autograd.grad(function(*leaves), leaves, gradient)

    return backward


@pypto.frontend.jit
def squares(x):
    pypto.set_vec_tile_shapes(1, 4096)
    return x * x


@pypto.frontend.jit
def squares_by_row(x):
    pypto.set_vec_tile_shapes(1, 4096)
    out = pypto.tensor(x.shape, x.dtype)
    for row in pypto.loop(x.shape[0]):
        out[row : row + 1] = x[row : row + 1] * x[row : row + 1]
    return out


def write_cache(cache: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    if cache.is_cpu:
        return cache.index_copy(0, torch.tensor([3, 0]), rows)
    torch.ops.foothill.write_rows(cache, torch.tensor([3, 0]).npu(), rows)
    return cache


def mix_rows(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    places = torch.tensor([[3, 0], [1, 2]])
    if rows.is_cpu:
        return (rows[places] * weights[..., None]).sum(1)
    return torch_npu.npu_moe_token_unpermute(rows, places.flatten().int().npu(), weights)


def through_a_format(x: torch.Tensor) -> torch.Tensor:
    return x if x.is_cpu else torch_npu.npu_format_cast(x, torch_npu.Format.FRACTAL_NZ)


def spread_cases() -> dict[str, Case]:
    image, heads = (2, 16, 12, 12), (2, 2, 40, 32)
    attention, padded = F.scaled_dot_product_attention, functools.partial(F.conv2d, padding=1)
    return {
        "copy": Case("copy_tiles", lambda x: x.transpose(1, 2).contiguous(), [(3, 40, 50)], dtype=torch.int8),
        "copy into": Case("copy_tiles", lambda out, x: out.copy_(x.t()), [(400, 500), (500, 400)], dtype=torch.int8),
        "fused": compiled("fused", lambda x, y: ((x * y).softmax(-1), x.flip(0).sum(1)), [(3, 20, 50), (20, 50)]),
        "fused in place": compiled("fused", lambda x, y: x.mul_(y), [(20, 50), (20, 50)]),
        "resample": Case("resample_tiles", lambda x: F.interpolate(x, (20, 30), mode="bilinear"), [image]),
        "pooling": Case("max_pool", lambda x: F.max_pool2d(x, 2), [image]),
        "matmul": Case("matmul", torch.bmm, [(2, 40, 50), (2, 50, 70)]),
        "matmul, int8": Case("matmul", _integer_product, [(40, 48), (48, 72)], dtype=torch.int8),
        "matmul, one row": Case("products", F.linear, [(1, 300), (70, 300)]),
        "convolution": Case("convolve", padded, [image, (24, 16, 3, 3)]),
        "convolution, depthwise": Case(
            "convolve_narrow", lambda x, w: F.conv2d(x, w, groups=16), [image, (16, 1, 3, 3)]
        ),
        "convolution, backward": Case("sum_filter_gradient", gradients(padded), [image, image, (16, 16, 3, 3)]),
        "attention": Case("attention", attention, [heads, heads, heads, (2, 2, 40, 40)]),
        "attention, backward": Case("attention_gradients", gradients(attention), [heads] * 4),
        "rows, written": Case("scatter_rows", write_cache, [(4, 50), (2, 50)]),
        "rows, summed": Case("weighted_rows", mix_rows, [(4, 64), (2, 2)]),
        "pypto": Case("squares", torch.square, [(20, 50)], squares),
    }


def large_cases() -> dict[str, Case]:
    """The first operand is one item of the batch."""
    weight = torch.nn.Parameter(torch.randn(32, 32, 3, 3, dtype=torch.float16).npu() / 16, requires_grad=False)

    def by_weight(x: torch.Tensor) -> torch.Tensor:
        return F.conv2d(x, weight.cpu().double() if x.is_cpu else weight, padding=1)

    return {
        "copy": Case("copy_tiles", lambda x: x.mT.contiguous(), [(500, 300)], dtype=torch.int8),
        "format": Case("copy_tiles", through_a_format, [(64, 64)], dtype=torch.int8),
        "fused": compiled("fused", lambda x: x * 3 + x.flip(1), [(5000,)], dtype=torch.int8),
        "fused rows": Case("fused", lambda x: x.softmax(-1), [(1000,)]),
        "resample": Case("resample_tiles", lambda x: F.interpolate(x, scale_factor=8, mode="linear"), [(4, 500)]),
        "pooling": Case("max_pool", lambda x: F.max_pool2d(x.permute(0, 3, 1, 2), 2, 1), [(9, 9, 64)]),
        "matmul": Case("matmul", F.linear, [(16,), (4096, 16)]),
        "convolution": Case("convolve", functools.partial(F.conv2d, padding=1), [(4, 30, 30), (128, 4, 3, 3)]),
        "convolution, depthwise": Case("narrow", lambda x, w: F.conv2d(x, w, groups=4), [(4, 34, 66), (4, 1, 3, 3)]),
        "convolution, compiled": compiled("convolve", by_weight, [(32, 32, 32)], dtype=torch.float16),
        "attention": Case("attention", _attend_to_two, [(2, 32, 128), (1, 2, 2, 128)]),
        "pypto": Case("squares", torch.square, [(4096,)], squares),
        "pypto loop": Case("squares_by_row", torch.square, [(4096,)], squares_by_row),
    }


def _integer_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    with foothill.ignore("cpu-fallback"):
        return left @ right if left.is_cpu else torch._int_mm(left, right)


def _attend_to_two(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(query, *[key.expand(len(query), -1, -1, -1)] * 2)


def random(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(shape).to(dtype) if dtype.is_floating_point else torch.randint(-20, 20, shape, dtype=dtype)


def expected(case: Case, operands: Sequence[torch.Tensor]) -> Any:
    return case.function(
        *(each.cpu().to(torch.float64 if each.is_floating_point() else torch.int64) for each in operands)
    )


def spread(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    """The same values on the device. The memory between them is never touched, and so costs nothing."""
    strides = list(torch.empty(tensor.select(axis, 0).shape).stride())
    strides.insert(axis, FAR // (tensor.shape[axis] - 1))
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="npu").copy_(tensor)


def check_spread(case: Case) -> Iterator[tuple[Any, Any]]:
    """Along each axis of each operand in turn."""
    for position, shape in enumerate(case.shapes):
        for axis in (axis for axis, size in enumerate(shape) if size > 1):
            values = [random(shape, case.dtype) for shape in case.shapes]
            given = [spread(each, axis) if i == position else each.npu() for i, each in enumerate(values)]
            torch._dynamo.reset()
            yield (case.ours or case.function)(*given), expected(case, values)


def check_large(case: Case) -> Iterator[tuple[Any, Any]]:
    item, *others = (random(shape, case.dtype) for shape in case.shapes)
    item_size = expected(case, [item[None], *others]).numel()
    count = math.ceil(FAR / item_size) + 1
    memory = random([count + item.numel()], case.dtype)
    shape, strides = (count, *item.shape), (1, *item.stride())
    result = (case.ours or case.function)(memory.npu().as_strided(shape, strides), *(each.npu() for each in others))
    assert result.numel() > FAR
    boundary = 2**31 // item_size
    for index in (*range(0, count, count // 20), boundary - 1, boundary, boundary + 1, count - 1):
        yield result[index : index + 1], expected(case, [memory.as_strided(shape, strides)[index : index + 1], *others])


def check_one_long_axis(case: Case) -> Iterator[tuple[Any, Any]]:
    x = torch.zeros(FAR, dtype=torch.int8, device="npu")
    x[-1], x[2**31], x[5] = 7, 3, 1
    assert case.ours is not None
    total, place, shifted = case.ours(x)
    yield (total, place, shifted[[0, 2**20 - 1, FAR - 6]]), tuple(map(torch.tensor, (11, FAR - 1, [8, 4, 2])))


def _over_one_axis(x: torch.Tensor) -> Any:
    return x.sum(), torch.where(x > 0, torch.arange(len(x), device=x.device), 0).amax(), x.flip(0) + 1


def main() -> None:
    print("\n## Indices past 2**31\n")
    torch.manual_seed(0)
    tables = {
        "spread operands": (check_spread, spread_cases()),
        "large result": (check_large, {} if harness.settings.check_only else large_cases()),
        "one long axis": (check_one_long_axis, {"fused": compiled("fused", _over_one_axis, [])}),
    }
    failures = 0
    for title, (check, cases) in tables.items():
        for name, case in cases.items():
            if harness.selected(label := f"{title}: {name}"):
                fault = _fault(check, case)
                print(f"{label}: {fault or 'values agree'}", flush=True)
                failures += fault is not None
                torch.npu.empty_cache()
    if failures:
        raise SystemExit(f"{failures} cases failed")


def _fault(check: Callable[[Case], Iterator[tuple[Any, Any]]], case: Case) -> str | None:
    with torch.autograd.profiler.profile() as profile:
        for got, want in check(case):
            try:
                harness.check(harness.Case("wrong values", {"foothill": lambda got=got: got}, want))
            except AssertionError as error:
                return str(error)
    return None if any(case.kernel in event.name for event in profile.function_events) else f"{case.kernel} did not run"

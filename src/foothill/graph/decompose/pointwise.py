"""Pointwise operators. Each becomes one node, which holds a function over tiles."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from foothill.graph.decompose.table import DECOMPOSITIONS, aten, decomposes
from foothill.graph.nodes import Operand, Strided, apply, as_tensor
from foothill.graph.results import Layout
from foothill.kernel import language as tl
from foothill.kernel.language import Tile
from foothill.kernel.pointwise import compute_type
from foothill.runtime.internals import OpOverload, OpOverloadPacket, schema_of

_OVERLOADS = ("default", "Tensor", "Scalar")
# log2 of the normal distribution's mass above x >= 0, lowest power first. The mass is within 2e-8, and falls to zero.
_NORMAL_TAIL = (
    *(-1.0, -1.15110604, -0.459198281, -0.0525336139, 0.00712686621),
    *(-0.000191704342, -0.000161293513, 3.37377507e-05, -2.33494373e-06),
)


def _overloads(*packets: OpOverloadPacket) -> list[OpOverload]:
    """Those that take a tensor and return a new one."""
    found = [getattr(packet, name) for packet in packets for name in _OVERLOADS if name in packet.overloads()]
    return [op for op in found if any(str(argument.type) == "Tensor" for argument in schema_of(op).arguments)]


def _plain(function: Callable[..., Tile], is_costly: bool = False, bool_too: bool = False) -> Callable[..., Any]:
    def decompose(out: Layout, *args: Operand, **kwargs: Operand) -> Any:
        if out.dtype == torch.bool and not bool_too:
            return NotImplemented
        return apply(function, *args, *kwargs.values(), dtype=out.dtype, is_costly=is_costly)

    return decompose


def transcendental(function: Callable[..., Tile]) -> Callable[..., Any]:
    """Kernels compute these in float64 one element at a time, and torch is faster."""
    plain = _plain(function, is_costly=True)
    return lambda out, *args, **kwargs: NotImplemented if out.dtype == torch.float64 else plain(out, *args, **kwargs)


def _limited(function: Callable[..., Tile]) -> Callable[..., Any]:
    """For operators whose scalars are limits, which must not wrap round."""

    def decompose(out: Layout, x: Strided, *limits: Operand) -> Any:
        are_in_range = all(fits(limit, out.dtype) for limit in limits)
        return _plain(function)(out, x, *limits) if are_in_range else NotImplemented

    return decompose


def _stepped(function: Callable[..., Tile]) -> Callable[..., Any]:
    return lambda out, x: apply(function, x.exactly(), dtype=out.dtype) if x.dtype.is_floating_point else x


def _comparison(function: Callable[..., Tile]) -> Callable[..., Any]:
    def decompose(out: Layout, left: Strided, right: Operand) -> Any:
        dtype = common_type(left, right)
        if isinstance(right, int) and not dtype.is_floating_point and dtype != torch.bool:
            limits = torch.iinfo(dtype)
            if not limits.min <= right <= limits.max:
                return NotImplemented
        operands = (as_tensor(operand, dtype).exactly() for operand in (left, right))
        return apply(function, *operands, dtype=torch.bool, compute=compute_type(dtype))

    return decompose


def _logical(function: Callable[..., Tile]) -> Callable[..., Any]:
    return lambda out, *args: apply(function, *(arg.exactly() for arg in args), dtype=torch.bool)


def _test(function: Callable[..., Tile]) -> Callable[..., Any]:
    return lambda out, x: apply(
        function, x.exactly(), dtype=torch.bool, compute=torch.promote_types(x.dtype, torch.float32)
    )


def common_type(*operands: Operand) -> torch.dtype:
    kinds: list[Any] = [
        (item.dtype, min(item.ndim, 1)) if isinstance(item, Strided) else type(item) for item in operands
    ]
    return _common_type(tuple(kinds), torch.get_default_dtype())


@functools.cache
def _common_type(kinds: tuple[Any, ...], default: torch.dtype) -> torch.dtype:
    samples = [
        kind() if isinstance(kind, type) else torch.empty((0,) * kind[1], dtype=kind[0], device="meta")
        for kind in kinds
    ]
    return torch.result_type(*samples)


def silu(x: Tile) -> Tile:
    return x / (1.0 + tl.exp(-x))


def gelu(x: Tile) -> Tile:
    size, exponent = abs(x), tl.as_tile(_NORMAL_TAIL[-1])
    for coefficient in reversed(_NORMAL_TAIL[:-1]):
        exponent = tl.fma(exponent, size, coefficient)
    tail = tl.exp2(exponent)
    return x * tl.where(x > 0, 1.0 - tail, tail)


def gelu_tanh(x: Tile) -> Tile:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel.
    scale = -2 * math.sqrt(2 / math.pi)
    return x / (1.0 + tl.exp(x * tl.fma(x * x, scale * 0.044715, scale)))


def softplus(x: Tile, beta: Tile, threshold: Tile) -> Tile:
    return tl.where(x * beta > threshold, x, tl.log1p(tl.exp(x * beta)) / beta)


def elu(x: Tile, alpha: Tile, scale: Tile, input_scale: Tile) -> Tile:
    return tl.where(x > 0, x * scale, tl.expm1(x * input_scale) * (alpha * scale))


def clamp(x: Tile, low: Tile | float, high: Tile | float) -> Tile:
    return tl.minimum(tl.maximum(x, low), high)


def lerp(start: Tile, end: Tile, weight: Tile) -> Tile:
    is_near_start = abs(weight) < 0.5
    return tl.fma(tl.where(is_near_start, weight, weight - 1.0), end - start, tl.where(is_near_start, start, end))


def sign(x: Tile) -> Tile:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


for _packet, _decomposition in {
    aten.mul: _plain(operator.mul),
    aten.neg: _plain(operator.neg),
    aten.abs: _plain(abs),
    aten.maximum: _plain(tl.maximum),
    aten.minimum: _plain(tl.minimum),
    aten.clamp_min: _limited(tl.maximum),
    aten.clamp_max: _limited(tl.minimum),
    aten.hardtanh: _limited(clamp),
    aten.relu: _plain(lambda x: tl.where(x < 0, 0, x)),
    aten.leaky_relu: _plain(lambda x, slope: tl.where(x > 0, x, x * slope)),
    aten.threshold: _limited(lambda x, limit, value: tl.where(x <= limit, value, x)),
    aten.hardsigmoid: _plain(lambda x: clamp(x + 3.0, 0.0, 6.0) / 6.0, is_costly=True),
    aten.hardswish: _plain(lambda x: x * clamp(x + 3.0, 0.0, 6.0) / 6.0, is_costly=True),
    aten.addcmul: _plain(lambda x, a, b, value: x + value * a * b),
    aten.addcdiv: _plain(lambda x, a, b, value: x + value * a / b, is_costly=True),
    aten.lerp: _plain(lerp),
    aten.sign: _plain(sign),
    aten.sgn: _plain(sign),
    aten.copysign: _plain(tl.copysign),
    aten.div: _plain(operator.truediv, is_costly=True),
    aten.reciprocal: _plain(lambda x: 1.0 / x, is_costly=True),
    aten.sqrt: _plain(tl.sqrt, is_costly=True),
    aten.rsqrt: _plain(tl.rsqrt, is_costly=True),
    aten.bitwise_and: _plain(operator.and_, bool_too=True),
    aten.bitwise_or: _plain(operator.or_, bool_too=True),
    aten.bitwise_xor: _plain(operator.xor, bool_too=True),
    aten.bitwise_not: _plain(operator.invert, bool_too=True),
    aten.exp: transcendental(tl.exp),
    aten.expm1: transcendental(tl.expm1),
    aten.log: transcendental(tl.log),
    aten.log2: transcendental(lambda x: tl.log(x) * math.log2(math.e)),
    aten.log10: transcendental(lambda x: tl.log(x) * math.log10(math.e)),
    aten.log1p: transcendental(tl.log1p),
    aten.tanh: transcendental(tl.tanh),
    aten.erf: transcendental(tl.erf),
    aten.sin: transcendental(tl.sin),
    aten.cos: transcendental(tl.cos),
    aten.sigmoid: transcendental(tl.sigmoid),
    aten.silu: transcendental(silu),
    aten.softplus: transcendental(softplus),
    aten.mish: transcendental(lambda x: x * tl.tanh(tl.log1p(tl.exp(x)))),
    aten.elu: transcendental(elu),
    aten.floor: _stepped(tl.floor),
    aten.ceil: _stepped(tl.ceil),
    aten.trunc: _stepped(tl.trunc),
    aten.round: _stepped(tl.round_even),
    aten.eq: _comparison(operator.eq),
    aten.ne: _comparison(operator.ne),
    aten.lt: _comparison(operator.lt),
    aten.le: _comparison(operator.le),
    aten.gt: _comparison(operator.gt),
    aten.ge: _comparison(operator.ge),
    aten.logical_and: _logical(operator.and_),
    aten.logical_or: _logical(operator.or_),
    aten.logical_xor: _logical(operator.xor),
    aten.logical_not: _logical(operator.invert),
    aten.isnan: _test(lambda x: x != x),
    aten.isinf: _test(lambda x: abs(x) == math.inf),
}.items():
    DECOMPOSITIONS.update(dict.fromkeys(_overloads(_packet), _decomposition))


def _add_scaled(x: Tile, y: Tile, alpha: Tile) -> Tile:
    """With one rounding, as in torch, so the product alone cannot overflow."""
    return tl.fma(y, alpha, x) if x.dtype.is_floating_point else x + y * alpha


@decomposes(aten.add.Tensor, aten.add.Scalar)
def _add(out: Layout, x: Operand, y: Operand, alpha: Any) -> Any:
    if alpha == 1:
        return _plain(operator.add)(out, x, y)
    return _plain(_add_scaled)(out, x, y, alpha)


@decomposes(aten.sub.Tensor, aten.sub.Scalar)
def _sub(out: Layout, x: Operand, y: Operand, alpha: Any) -> Any:
    return _plain(operator.sub)(out, x, y) if alpha == 1 else _add(out, x, y, -alpha)


@decomposes(aten.rsub.Tensor, aten.rsub.Scalar)
def _rsub(out: Layout, x: Operand, y: Operand, alpha: Any) -> Any:
    return _sub(out, y, x, alpha)


@decomposes(aten.gelu.default)
def _gelu(out: Layout, x: Strided, approximate: str) -> Any:
    function = {"none": gelu, "tanh": gelu_tanh}.get(approximate)
    return NotImplemented if function is None else transcendental(function)(out, x)


@decomposes(aten.clamp.default, aten.clamp.Tensor)
def _clamp(out: Layout, x: Strided, low: Operand | None, high: Operand | None) -> Any:
    if low is None or high is None:
        return _limited(tl.minimum)(out, x, high) if low is None else _limited(tl.maximum)(out, x, low)
    return _limited(clamp)(out, x, low, high)


_POWERS: dict[float, Callable[..., Any]] = {
    1: _plain(lambda x: x),
    2: _plain(lambda x: x * x),
    3: _plain(lambda x: x * x * x),
    4: _plain(lambda x: (x * x) * (x * x)),
    0.5: _plain(tl.sqrt, is_costly=True),
    -0.5: _plain(tl.rsqrt, is_costly=True),
    -1: _plain(lambda x: 1.0 / x, is_costly=True),
    -2: _plain(lambda x: 1.0 / (x * x), is_costly=True),
}


@decomposes(aten.pow.Tensor_Scalar)
def _pow(out: Layout, x: Strided, exponent: float) -> Any:
    if exponent not in _POWERS or (exponent < 0 and not out.dtype.is_floating_point):
        return NotImplemented
    return _POWERS[exponent](out, x)


def _by_positive_integer(function: Callable[..., Tile]) -> Callable[..., Any]:
    """Any other integer divisor may be zero, for which torch raises."""

    def decompose(out: Layout, x: Strided, divisor: Operand, rounding_mode: str | None = "floor") -> Any:
        if rounding_mode is None:
            return _plain(operator.truediv, is_costly=True)(out, x, divisor)
        if out.dtype not in (torch.int32, torch.int64) or rounding_mode != "floor":
            return NotImplemented
        fits = isinstance(divisor, int) and 0 < divisor <= torch.iinfo(out.dtype).max
        return _plain(function, is_costly=True)(out, x, divisor) if fits else NotImplemented

    return decompose


decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode, aten.floor_divide.default)(
    _by_positive_integer(operator.floordiv)
)
decomposes(aten.remainder.Scalar)(_by_positive_integer(operator.mod))


@decomposes(aten.where.self)
def where(out: Layout, condition: Strided, if_true: Operand, if_false: Operand) -> Strided:
    choices = (as_tensor(if_true, out.dtype), as_tensor(if_false, out.dtype))
    return apply(tl.where, condition, *choices, dtype=out.dtype, casts=False)


@decomposes(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(out: Layout, x: Strided, mask: Strided, value: Operand) -> Any:
    return where(out, mask, value, x) if fits(value, out.dtype) else NotImplemented


def fits(value: Operand, dtype: torch.dtype) -> bool:
    """Whether a scalar is in range. If it is not, torch's kernel decides between wrapping and raising."""
    if isinstance(value, Strided) or dtype == torch.bool:
        return True
    if dtype.is_floating_point:
        return not torch.finfo(dtype).max < abs(value) < math.inf
    return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


def _nan_to_num(x: Tile, nan: Tile, high: Tile, low: Tile) -> Tile:
    return tl.where(x != x, nan, tl.where(x == math.inf, high, tl.where(x == -math.inf, low, x)))


@decomposes(aten.nan_to_num.default)
def _finite(out: Layout, x: Strided, nan: float | None, high: float | None, low: float | None) -> Strided:
    if not x.dtype.is_floating_point:
        return x
    most = torch.finfo(x.dtype).max
    limits = (most if high is None else high, -most if low is None else low)
    return apply(_nan_to_num, x.exactly(), nan or 0.0, *limits, dtype=out.dtype)

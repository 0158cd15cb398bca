"""exp, log, tanh, erf, sin and cos in float32, from arithmetic that vectorises.

Each is within 4 units in the last place. The coefficients, lowest power first, are minimax fits over the stated range.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from foothill.kernel import ir, tracing
from foothill.kernel.tiles import Operand, Tile, apply, as_tile, where

_Code = TypeVar("_Code")

_EXP_TAIL = (0.500000006, 0.166665427, 0.0416662811, 0.00836663138, 0.00139465306)  # (e^r - 1 - r) / r², |r| < 0.35
EXP2 = (1.0, 0.693146978, 0.240222421, 0.055507336, 0.00967151135, 0.00132647665)  # 2^r, |r| <= 0.5
_LOG_TAIL = (  # (log(1 + f) - f) / f², -0.293 < f < 0.415
    *(-0.499999892, 0.333333082, -0.250015181, 0.200030252, -0.166112161),
    *(0.141632692, -0.132082247, 0.130061865, -0.0782632367),
)
_SIN_TAIL = (-0.166666599, 0.0083330702, -0.000198096575, 2.60545447e-06)  # (sin r - r) / r³ in r², |r| < 1.59
_ERFC_RATE = (  # -log(erfc x) / x, 0 < x < 4
    *(1.12837921, 0.636616486, 0.102814532, -0.0193222029),
    *(0.000206599387, 0.00125095991, -0.000380666949, 4.06543302e-05),
)
# As sums of float32 numbers. The first part of log 2 is short, so that its multiples are exact.
_LN2 = (0.693145751953125, 1.4286068203094173e-06)
_PI = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)
_ROUNDER = 1.5 * 2**23  # adding this rounds to a whole number, and leaves that number in the low bits

LARGEST_ARGUMENT = {"sin": 1e5, "cos": 1e5}  # beyond, the C library reduces the argument


def _fma(a: Operand, b: Operand, c: Operand) -> Tile:
    return apply("fma", a, b, c)


def _polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    return functools.reduce(lambda total, c: _fma(total, x, c), coefficients[-2::-1], as_tile(coefficients[-1]))


def _minus_multiple(x: Tile, times: Tile, parts: Sequence[float]) -> Tile:
    return functools.reduce(lambda rest, part: _fma(times, -part, rest), parts, x)


def _clamp(x: Tile, low: float, high: float) -> Tile:
    return apply("minimum", apply("maximum", x, low), high)


def _scale(x: Tile, exponent: Tile) -> Tile:
    return Tile(ir.Pointwise(x.dtype, (), "scale", (x.value, exponent.value)))


def _split_exponent(x: Tile) -> tuple[Tile, Tile]:
    """n + _ROUNDER and e^r - 1, for x = n log 2 + r."""
    shifted = _fma(x, 1 / math.log(2), _ROUNDER)
    r = _minus_multiple(x, shifted - _ROUNDER, _LN2)
    return shifted, _fma(_polynomial(r, _EXP_TAIL), r * r, r)


def _exp(x: Tile) -> Tile:
    shifted, rest = _split_exponent(_clamp(x, -104.0, 89.0))
    return _scale(rest + 1.0, shifted - _ROUNDER)


def _exp2(x: Tile) -> Tile:
    clamped = _clamp(x, -152.0, 130.0)
    whole = apply("round", clamped)
    return _scale(_polynomial(clamped - whole, EXP2), whole)


def _moderate_expm1(x: Tile) -> Tile:
    """For |x| < 87."""
    shifted, rest = _split_exponent(x)
    power = ((shifted.bitcast(torch.int32) << 23) + (127 << 23)).bitcast(torch.float32)
    return _fma(rest, power, power - 1.0)


def _expm1(x: Tile) -> Tile:
    return apply("copysign", where(x > 80.0, _exp(x), _moderate_expm1(_clamp(x, -80.0, 80.0))), x)


def _tanh(x: Tile) -> Tile:
    grown = _moderate_expm1(apply("minimum", abs(x), 10.0) * 2.0)
    return apply("copysign", grown / (grown + 2.0), x)


def _erf(x: Tile) -> Tile:
    size = apply("minimum", abs(x), 4.0)
    return apply("copysign", _moderate_expm1(size * _polynomial(size, [-c for c in _ERFC_RATE])), x)


def _log(x: Tile) -> Tile:
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**23, x).bitcast(torch.int32)
    exponent = (bits - 0x3F3504F3) >> 23  # the bits of sqrt(1/2), so that the mantissa lies around 1
    f = (bits - (exponent << 23)).bitcast(torch.float32) - 1.0
    n = where(subnormal, exponent - 23, exponent).to(torch.float32)
    result = _fma(n, _LN2[0], _fma(_polynomial(f, _LOG_TAIL), f * f, _fma(n, _LN2[1], f)))
    special = where(x == 0.0, -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), result, special)


def _log1p(x: Tile) -> Tile:
    rounded = x + 1.0
    lost = where((rounded > 0.0) & (x < 2.0**24), (x - (rounded - 1.0)) / rounded, 0.0)
    return where(x == 0.0, x, _log(rounded) + lost)


def _wave(x: Tile, phase: float) -> Tile:
    """sin(x + phase * pi)."""
    shifted = _fma(x, 1 / math.pi, phase) + _ROUNDER
    r = _minus_multiple(x, shifted - _ROUNDER - phase, _PI)
    square = r * r
    sine = _fma(_polynomial(square, _SIN_TAIL), square * r, r)
    return (sine.bitcast(torch.int32) ^ (shifted.bitcast(torch.int32) << 31)).bitcast(torch.float32)


FUNCTIONS: dict[str, Callable[[Tile], Tile]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "erf": _erf,
    "sin": lambda x: where(x == 0.0, x, _wave(x, 0.0)),
    "cos": lambda x: _wave(x, 0.5),
}


@functools.cache
def _traced(name: str) -> tuple[ir.Value, ir.Value]:
    """A scalar argument, and the function of it."""
    argument = ir.Argument(torch.float32, (), "x")
    with tracing.record():
        return argument, FUNCTIONS[name](Tile(argument)).value


def evaluate(name: str, x: _Code, constant: Callable[..., _Code], compute: Callable[..., _Code]) -> _Code:
    """A function of `x`, through a target's `constant(value, dtype)` and `compute(op, dtype, *operands)`."""
    argument, formula = _traced(name)
    known: dict[ir.Value, _Code] = {argument: x}

    def code_for(value: ir.Value) -> _Code:
        if isinstance(value, ir.Constant):
            return constant(value.value, value.dtype)
        if value not in known and isinstance(value, ir.Pointwise):
            known[value] = compute(value.op, value.dtype, *map(code_for, value.operands))
        return known[value]

    return code_for(formula)

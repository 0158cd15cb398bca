"""Pointwise operations and casts as LLVM instructions, with torch's results for NaN, infinity and overflow."""

import functools
import math

import torch

from foothill.kernel.llvm.assembly import Assembly, Cell, Reg, constant, type_name
from foothill.kernel.lowering import elementary
from foothill.kernel.pointwise import HALF_TYPES

_FLOAT_OPCODES = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_OPCODES |= {"eq": "fcmp oeq", "ne": "fcmp une", "lt": "fcmp olt", "le": "fcmp ole"}
_FLOAT_INTRINSICS = {"abs": "fabs", "round": "roundeven"}  # the others have their own name
_BEATS = {"maximum": "ogt", "minimum": "olt"}
_BOOL_OPERATIONS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}


def compute(asm: Assembly, op: str, dtype: torch.dtype, *operands: Reg) -> Reg:
    """`dtype` is the result's type."""
    if op == "cast":
        return cast(asm, operands[0], dtype)
    if op == "bitcast":
        return asm.convert("bitcast", operands[0], dtype)
    if op == "where":
        return asm.select(*operands)
    return (_float if operands[0].dtype.is_floating_point else _integer)(asm, op, *operands)


def fold_lanes(asm: Assembly, op: str, wide: Reg, narrow: Reg) -> Reg:
    """All the lanes of two vectors, folded into one value."""
    # An extreme looks for NaN once, which leaves one instruction at each level of the tree.
    beats = _BEATS.get(op) if wide.dtype.is_floating_point else None

    def combine(a: Reg, b: Reg) -> Reg:
        return _better(asm, beats, a, b) if beats else compute(asm, op, a.dtype, a, b)

    def halved(value: Reg, lanes: int) -> Reg:
        while value.lanes > lanes:
            half = value.lanes // 2
            value = combine(asm.part(value, 0, half), asm.part(value, half, half))
        return value

    total = halved(combine(halved(wide, narrow.lanes), narrow), 1)
    if not beats:
        return total
    has_nan = asm.binary("or", *(asm.any(asm.binary("fcmp uno", part, part)) for part in (wide, narrow)))
    return asm.select(has_nan, constant(math.nan, total.dtype), total)


def _float(asm: Assembly, op: str, *operands: Reg) -> Reg:
    if op in _BEATS:
        return _float_extreme(asm, _BEATS[op], *operands)
    if op in _FLOAT_OPCODES:
        return asm.binary(_FLOAT_OPCODES[op], *operands)
    x, *others = asm.level(*operands)
    if op == "neg":
        return asm.value(f"fneg {x}", x.dtype, x.lanes)
    if op == "scale":
        return _scale(asm, x, *others)
    if op == "exp2" and x.dtype == torch.float32 and asm.processor.name == "avx512" and x.lanes % 16 == 0:
        return join(asm, [_unclamped_exp2(asm, asm.part(x, at, 16)) for at in range(0, x.lanes, 16)])
    if op in elementary.FUNCTIONS:
        return _elementary(asm, op, x) if x.dtype == torch.float32 else _from_libm(asm, op, x)
    return asm.intrinsic(_FLOAT_INTRINSICS.get(op, op), x.dtype, x.lanes, x, *others)


def _float_extreme(asm: Assembly, beats: str, a: Reg, b: Reg) -> Reg:
    """One instruction passes on the NaN of `a`. That of `b` takes two more, which LLVM drops for a constant."""
    if not a.name.startswith("%"):
        a, b = b, a
    return asm.select(asm.binary("fcmp uno", b, b), b, _better(asm, beats, a, b))


def _better(asm: Assembly, beats: str, a: Reg, b: Reg) -> Reg:
    return asm.select(asm.binary(f"fcmp {beats}", b, a), b, a)


def _scale(asm: Assembly, x: Reg, exponent: Reg) -> Reg:
    """x * 2**exponent, for a whole exponent of at most 250 either way."""
    native = asm.processor.lanes
    if asm.processor.name == "avx512" and x.lanes % native == 0:
        rest = (constant(0, x.dtype, native), constant(-1, torch.int16), constant(4, torch.int32))  # all lanes, as set
        pairs = [(asm.part(x, at, native), asm.part(exponent, at, native)) for at in range(0, x.lanes, native)]
        parts = [asm.intrinsic("x86.avx512.mask.scalef.ps.512", x.dtype, native, *pair, *rest) for pair in pairs]
        return join(asm, parts)
    whole = cast(asm, exponent, torch.int32)
    half = asm.binary("ashr", whole, 1)
    for part in (half, asm.binary("sub", whole, half)):  # in two steps, so that each factor is a normal number
        x = asm.binary("fmul", x, asm.convert("bitcast", asm.binary("shl", asm.binary("add", part, 127), 23), x.dtype))
    return x


def _unclamped_exp2(asm: Assembly, x: Reg) -> Reg:
    """The same bits in fewer steps: AVX-512 takes the fraction of infinity to be 0, and scales by any exponent."""
    rest = (constant(0, x.dtype, x.lanes), constant(-1, torch.int16), constant(4, torch.int32))
    fraction = asm.intrinsic("x86.avx512.mask.reduce.ps.512", x.dtype, x.lanes, x, constant(8, torch.int32), *rest)
    power = constant(elementary.EXP2[-1], x.dtype, x.lanes)
    for coefficient in elementary.EXP2[-2::-1]:
        power = _float(asm, "fma", power, fraction, constant(coefficient, x.dtype))
    return _scale(asm, power, asm.binary("fsub", x, fraction))


def join(asm: Assembly, parts: list[Reg]) -> Reg:
    while len(parts) > 1:
        parts = [asm.shuffle(a, b, range(2 * a.lanes)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _elementary(asm: Assembly, op: str, x: Reg) -> Reg:
    approximation = elementary.evaluate(op, x, constant, functools.partial(compute, asm))
    if op not in elementary.LARGEST_ARGUMENT:
        return approximation
    result = Cell(asm, approximation)
    too_large = asm.binary("fcmp ogt", _float(asm, "abs", x), elementary.LARGEST_ARGUMENT[op])
    with asm.when(asm.any(too_large)):
        result.set(asm.select(too_large, _from_libm(asm, op, x), result.get()))
    return result.get()


def _from_libm(asm: Assembly, op: str, x: Reg) -> Reg:
    element = type_name(x.dtype)
    function = asm.declare(f"{element} @{op}{'f' if x.dtype == torch.float32 else ''}", element)
    if x.lanes == 1:
        return asm.value(f"call {function}({x})", x.dtype)
    result = Cell(asm, x)
    with asm.loop(constant(0), constant(x.lanes)) as lane:
        answer = asm.value(f"call {function}({asm.value(f'extractelement {x}, {lane}', x.dtype)})", x.dtype)
        result.set(asm.value(f"insertelement {result.get()}, {answer}, {lane}", x.dtype, x.lanes))
    return result.get()


def _integer(asm: Assembly, op: str, *operands: Reg) -> Reg:
    a, *others = asm.level(*operands)
    b = others[0] if others else a
    sign = "s" if a.dtype.is_signed else "u"
    match _BOOL_OPERATIONS.get(op, op) if a.dtype == torch.bool else op:
        case "neg":
            return asm.binary("sub", 0, a)
        case "not":
            return asm.binary("xor", a, -1)
        case "abs":
            return asm.intrinsic("abs", a.dtype, a.lanes, a, "i1 false") if a.dtype.is_signed else a
        case "maximum" | "minimum":
            return asm.intrinsic(sign + op[:3], a.dtype, a.lanes, a, b)
        case "eq" | "ne":
            return asm.binary(f"icmp {op}", a, b)
        case "lt" | "le":
            return asm.binary(f"icmp {sign}{op}", a, b)
        case "shl" | "shr":
            return _shift(asm, op, a, b)
        case "floordiv" | "mod":
            return _floor_division(asm, op, operands[0], operands[1])
        case opcode:
            return asm.binary(opcode, a, b)


def _shift(asm: Assembly, op: str, a: Reg, count: Reg) -> Reg:
    bits = 8 * a.dtype.itemsize
    in_range = asm.binary("icmp ult", count, bits)
    if op == "shr" and a.dtype.is_signed:
        return asm.binary("ashr", a, asm.select(in_range, count, bits - 1))
    return asm.select(in_range, asm.binary("shl" if op == "shl" else "lshr", a, count), 0)


def _floor_division(asm: Assembly, op: str, a: Reg, b: Reg) -> Reg:
    if b.name.isdigit() and int(b.name).bit_count() == 1 and a.dtype.is_signed:
        power = int(b.name)
        return asm.binary("ashr", a, power.bit_length() - 1) if op == "floordiv" else asm.binary("and", a, power - 1)
    by_zero = asm.binary("icmp eq", b, 0)
    if a.dtype.is_signed:
        by_minus_one = asm.binary("icmp eq", b, -1)  # the processor traps on these two
        divisor = asm.select(asm.binary("or", by_zero, by_minus_one), 1, b)
        truncated, left = asm.binary("sdiv", a, divisor), asm.binary("srem", a, divisor)
        opposed = asm.binary("icmp slt", asm.binary("xor", left, divisor), 0)
        rounds_down = asm.binary("and", asm.binary("icmp ne", left, 0), opposed)
        quotient = asm.binary("add", truncated, asm.convert("sext", rounds_down, a.dtype))
        quotient = asm.select(by_minus_one, asm.binary("sub", 0, a), quotient)
    else:
        quotient = asm.binary("udiv", a, asm.select(by_zero, 1, b))
    return asm.select(
        by_zero, 0, quotient if op == "floordiv" else asm.binary("sub", a, asm.binary("mul", quotient, b))
    )


def cast(asm: Assembly, x: Reg, dtype: torch.dtype) -> Reg:
    if x.dtype == dtype:
        return x
    if x.dtype in HALF_TYPES:
        return cast(asm, _widen(asm, x), dtype)
    if dtype in HALF_TYPES:
        return _narrow(asm, cast(asm, x, torch.float32), dtype)
    if dtype == torch.bool:
        return asm.binary("fcmp une" if x.dtype.is_floating_point else "icmp ne", x, 0)
    wider = dtype.itemsize > x.dtype.itemsize or x.dtype == torch.bool
    if dtype.is_floating_point:
        if x.dtype.is_floating_point:
            return asm.convert("fpext" if wider else "fptrunc", x, dtype)
        return asm.convert("sitofp" if x.dtype.is_signed else "uitofp", x, dtype)
    if x.dtype.is_floating_point:
        whole = asm.convert("fptosi", x, torch.int64 if dtype == torch.int64 else torch.int32)
        return cast(asm, asm.value(f"freeze {whole}", whole.dtype, whole.lanes), dtype)  # out of range is not poison
    if wider:
        return asm.convert("sext" if x.dtype.is_signed else "zext", x, dtype)
    return asm.convert("trunc" if dtype.itemsize < x.dtype.itemsize else "bitcast", x, dtype)


def _half_type(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"


def _widen(asm: Assembly, x: Reg) -> Reg:
    if x.dtype == torch.bfloat16:
        return asm.convert("bitcast", asm.binary("shl", asm.convert("zext", x, torch.int32), 16), torch.float32)
    half = asm.named(f"bitcast {x} to {_half_type(x.lanes)}")
    return asm.value(
        f"fpext {_half_type(x.lanes)} {half} to {type_name(torch.float32, x.lanes)}", torch.float32, x.lanes
    )


def _narrow(asm: Assembly, x: Reg, dtype: torch.dtype) -> Reg:
    if dtype == torch.float16:
        half = asm.named(f"fptrunc {x} to {_half_type(x.lanes)}")
        return asm.value(f"bitcast {_half_type(x.lanes)} {half} to {type_name(dtype, x.lanes)}", dtype, x.lanes)
    if "avx512bf16" not in asm.processor.features or x.lanes % 16:
        return _round_by_hand(asm, x)
    # The instruction flushes subnormal numbers, and keeps the payload of a NaN where torch does not.
    parts = [asm.part(x, at, 16) for at in range(0, x.lanes, 16)]
    narrowed = [asm.named(f"call <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512({part})") for part in parts]
    result = Cell(asm, join(asm, [asm.value(f"bitcast <16 x bfloat> {n} to <16 x i16>", dtype, 16) for n in narrowed]))
    nan_or_subnormal = constant(0b1010_0001, torch.int32)
    odd = [asm.intrinsic("x86.avx512.fpclass.ps.512", torch.bool, 16, part, nan_or_subnormal) for part in parts]
    any_odd = asm.any(functools.reduce(functools.partial(asm.binary, "or"), odd))
    with asm.when(asm.intrinsic("expect", torch.bool, 1, any_odd, "i1 false")):
        result.set(_round_by_hand(asm, x))
    return result.get()


def _round_by_hand(asm: Assembly, x: Reg) -> Reg:
    bits = asm.convert("bitcast", x, torch.int32)
    odd = asm.binary("and", asm.binary("lshr", bits, 16), 1)
    rounded = asm.binary("add", asm.binary("add", bits, 0x7FFF), odd)
    rounded = asm.select(asm.binary("fcmp uno", x, x), 0x7FC00000, rounded)
    return asm.convert("trunc", asm.binary("lshr", rounded, 16), torch.bfloat16)

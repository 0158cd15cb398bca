"""Pointwise operations and reductions as Triton expressions, with torch's results for NaN and signed zero."""

import torch

from foothill.kernel import ir
from foothill.kernel.lowering import elementary
from foothill.kernel.triton.source import Source, Term, type_name

_EXPRESSIONS = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "where": "tl.where({0}, {1}, {2})"},
    **{"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"},
    **{"eq": "{0} == {1}", "ne": "{0} != {1}", "lt": "{0} < {1}", "le": "{0} <= {1}"},
    **{op: f"tl.{op}({{0}})" for op in ("abs", "floor", "ceil", "exp2", "log", "erf", "sin", "cos")},
    **{op: f"tl.{op}({{0}}, {{1}}, tl.PropagateNan.ALL)" for op in ("maximum", "minimum")},
    "fma": "tl.fma({0}, {1}, {2})",
    "trunc": "tl.where({0} < 0, tl.ceil({0}), tl.floor({0}))",
    "scale": "{0} * tl.exp2(tl.floor({1} * 0.5)) * tl.exp2({1} - tl.floor({1} * 0.5))",
    "exp": "libdevice.exp({0})",  # Triton's own loses bits as its argument grows
}
_BY_TYPE = {  # Triton's plain float32 division and root are approximate
    torch.float32: {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"},
    torch.float64: {"div": "{0} / {1}", "sqrt": "tl.sqrt({0})"}
    | {op: f"libdevice.{op}({{0}})" for op in ("tanh", "expm1", "log1p")},
}
_FOLDS = {"add": "tl.sum", "maximum": "tl.max", "minimum": "tl.min"}


def compute(source: Source, op: str, dtype: torch.dtype, *operands: Term) -> Term:
    """`dtype` is the result's type."""
    x = operands[0]
    if op == "cast":
        return source.cast(x, dtype)
    if op == "bitcast":
        return source.let(f"{x}.to({type_name(dtype)}, bitcast=True)", dtype)
    if x.dtype == torch.bool and op in ("add", "mul", "maximum", "minimum", "lt", "le"):
        numbers = [source.cast(operand, torch.int32) for operand in operands]
        return source.cast(compute(source, op, torch.int32, *numbers), dtype)
    if op == "pow":  # libdevice does not broadcast
        base, power = (source.let(f"tl.broadcast({x}, {operands[1]})[{side}]", dtype) for side in (0, 1))
        return source.let(f"libdevice.pow({base}, {power})", dtype)
    if expression := _BY_TYPE.get(x.dtype, {}).get(op) or _EXPRESSIONS.get(op):
        result = source.let(expression.format(*operands), dtype)
        return source.let(f"{result}.to({type_name(dtype)})", dtype) if dtype.itemsize < 4 else result
    if op in elementary.FUNCTIONS:
        return _elementary(source, op, x)
    return (_float if dtype.is_floating_point else _integer)(source, op, *operands)


def _elementary(source: Source, op: str, x: Term) -> Term:
    return elementary.evaluate(op, x, source.constant, lambda *operation: compute(source, *operation))


def _float(source: Source, op: str, x: Term, sign: Term | None = None) -> Term:
    integer = torch.int32 if x.dtype == torch.float32 else torch.int64
    sign_bit = source.constant(torch.iinfo(integer).min, integer)

    def bits(value: Term | None) -> str:
        return f"{value}.to({type_name(integer)}, bitcast=True)"

    def number(expression: str) -> Term:
        return source.let(f"({expression}).to({type_name(x.dtype)}, bitcast=True)", x.dtype)

    if op == "neg":
        return number(f"{bits(x)} ^ {sign_bit}")
    if op == "copysign":
        return number(f"({bits(x)} & ~{sign_bit}) | ({bits(sign)} & {sign_bit})")
    if op == "round":
        whole = source.constant(1 / torch.finfo(x.dtype).eps, x.dtype)  # from here on, every number is whole
        size = source.let(f"tl.where(tl.abs({x}) < {whole}, tl.abs({x}) + {whole} - {whole}, tl.abs({x}))", x.dtype)
        return _float(source, "copysign", size, x)
    raise ir.KernelError(f"the Triton target has no {op} for {x.dtype}")


def _integer(source: Source, op: str, a: Term, b: Term | None = None) -> Term:
    width = 8 * a.dtype.itemsize
    if op == "neg":
        expression = f"0 - {a}"
    elif op in ("shl", "shr"):
        inside = source.let(f"({b} >= 0) & ({b} < {width})", torch.bool)
        shifted = f"{a} {'<<' if op == 'shl' else '>>'} tl.where({inside}, {b}, {width - 1}).to({type_name(a.dtype)})"
        expression = shifted if op == "shr" and a.dtype.is_signed else f"tl.where({inside}, {shifted}, 0)"
    else:  # Triton's division truncates
        divisor = source.let(f"tl.where({b} == 0, 1, {b}).to({type_name(a.dtype)})", a.dtype)
        truncated = source.let(f"{a} // {divisor}", a.dtype)
        rest = source.let(f"{a} - {truncated} * {divisor}", a.dtype)
        rounds_down = source.let(f"({rest} != 0) & (({rest} < 0) != ({divisor} < 0))", torch.bool)
        down, exact = (f"{truncated} - 1", truncated) if op == "floordiv" else (f"{rest} + {divisor}", rest)
        expression = f"tl.where({b} == 0, 0, tl.where({rounds_down}, {down}, {exact}))"
    return source.let(f"({expression}).to({type_name(a.dtype)})", a.dtype)


def fold(source: Source, op: str, block: Term, axis: int) -> Term:
    """Reduce one axis of a block to size 1."""
    values = source.cast(block, torch.int32) if block.dtype == torch.bool else block
    if op == "mul":
        folded = f"tl.reduce({values}, {axis}, product, keep_dims=True)"
    else:
        folded = f"{_FOLDS[op]}({values}, {axis}, keep_dims=True)"
    if op in ("maximum", "minimum") and block.dtype.is_floating_point:  # Triton's own would skip a NaN
        poison = source.let(f"tl.sum(tl.where({block} != {block}, {block}, 0), {axis}, keep_dims=True)", block.dtype)
        folded = f"tl.where({poison} != {poison}, {poison}, {folded})"
    return source.cast(source.let(f"{folded}.to({type_name(values.dtype)})", values.dtype), block.dtype)

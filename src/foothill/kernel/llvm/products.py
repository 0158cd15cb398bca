"""The instruction that multiplies and accumulates for each pair of types, and the register blocking around it."""

from typing import NamedTuple

import torch

from foothill.kernel.llvm.assembly import Assembly, Reg
from foothill.kernel.llvm.processor import Processor

ROWS = 6  # of a block of accumulators; with `vectors_across` they fill three quarters of the registers


class Product(NamedTuple):
    """Each lane gains the sum of `group` products, of neighbours along the depth."""

    instruction: str
    left: torch.dtype  # as it must lie in memory; the right operand is widened as it is loaded
    right: torch.dtype
    group: int

    @property
    def total(self) -> torch.dtype:
        return torch.float32 if self.left.is_floating_point else torch.int32

    @property
    def left_excess(self) -> int:
        """What is added to each element of the left operand, where the instruction takes it unsigned."""
        return 128 if self.instruction == "vpdpbusd" else 0


def choose(processor: Processor, left: torch.dtype, right: torch.dtype) -> Product:
    features = processor.features
    if right == torch.int32:  # panels whose words each hold a group
        right = left
    if right == torch.int8:
        if ("avx512vnni" if processor.name == "avx512" else "avxvnni") in features:
            return Product("vpdpbusd", torch.int8, right, 4)
        if "dotprod" in features:
            return Product("sdot", torch.int8, right, 4)
        if "avx2" in features:
            return Product("pmaddwd", torch.int16, right, 2)
        return Product("mla", torch.int32, right, 1)
    # Arm's bfloat16 instruction is left out: it does not round to nearest.
    if left == right == torch.bfloat16 and "avx512bf16" in features:
        return Product("vdpbf16ps", left, right, 2)
    return Product("fma", torch.float32, right, 1)


def vectors_across(processor: Processor) -> int:
    return processor.registers // 8


def panel_width(processor: Processor) -> int:
    """The columns that one block of accumulators covers."""
    return vectors_across(processor) * processor.lanes


def accumulate(asm: Assembly, product: Product, total: Reg, left: Reg, right: Reg) -> Reg:
    """`left` and `right` hold `group` elements for each lane of `total`."""
    lanes, bits = total.lanes, 32 * total.lanes
    match product.instruction:
        case "fma":
            return asm.intrinsic("fma", total.dtype, lanes, left, right, total)
        case "vdpbf16ps":
            kind = f"<{2 * lanes} x bfloat>"
            pairs = [f"{kind} {asm.named(f'bitcast {operand} to {kind}')}" for operand in (right, left)]
            return asm.intrinsic(f"x86.avx512bf16.dpbf16ps.{bits}", total.dtype, lanes, total, *pairs)
        case "vpdpbusd":
            return asm.intrinsic(f"x86.avx512.vpdpbusd.{bits}", total.dtype, lanes, total, left, right)
        case "sdot":
            return asm.intrinsic("aarch64.neon.sdot", total.dtype, lanes, total, right, left)
        case "pmaddwd":
            name = "x86.avx512.pmaddw.d.512" if bits == 512 else "x86.avx2.pmadd.wd"
            return asm.binary("add", total, asm.intrinsic(name, total.dtype, lanes, left, right))
        case _:
            return asm.binary("add", total, asm.binary("mul", left, right))

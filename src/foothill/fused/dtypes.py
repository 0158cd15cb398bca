"""The card's dtype codes, and the narrow number formats that torch lacks."""

from __future__ import annotations

import torch
from torch import Tensor

from foothill.fused.checks import built, check_tensor, require

# An `int` argument receives a torch.dtype as torch's number for it. The card's own codes start at 256.
_TORCH_CODES = {
    0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32", 7: "float64",
    8: "complex32", 9: "complex64", 10: "complex128", 11: "bool", 12: "qint8", 13: "quint8", 14: "qint32",
    15: "bfloat16", 16: "quint4x2", 23: "float8_e5m2", 24: "float8_e4m3fn", 27: "uint16", 28: "uint32", 29: "uint64",
    40: "int4", 44: "float8_e8m0fnu", 45: "float4_e2m1fn_x2",
}  # fmt: skip
CARD_CODES = {
    "float32": 256, "float16": 257, "int8": 258, "int32": 259, "uint8": 260, "int16": 262, "uint16": 263,
    "uint32": 264, "int64": 265, "uint64": 266, "float64": 267, "bool": 268, "complex64": 272, "complex128": 273,
    "bfloat16": 283, "int4": 285, "uint1": 286, "complex32": 289, "hifloat8": 290, "float8_e5m2": 291,
    "float8_e4m3fn": 292, "float8_e8m0fnu": 293, "float4_e2m1fn_x2": 296, "float4_e1m2fn_x2": 297,
}  # fmt: skip
_NAMES = _TORCH_CODES | {code: name for name, code in CARD_CODES.items()}
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
_SAME_AS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32, torch.quint4x2: INT4}

FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOAT4 = torch.float4_e2m1fn_x2


def dtype_of(name: str, code: int | None, default: torch.dtype | None = None) -> torch.dtype:
    """The dtype that an `int` argument stands for. Quantised dtypes become the plain ones."""
    if code is None and default is not None:
        return default
    require(code in _NAMES, f"{name} must be a dtype, but is {code}")
    dtype = getattr(torch, _NAMES[code or 0], None)
    built(isinstance(dtype, torch.dtype), f"{name}=torch_npu.{_NAMES[code or 0]}")
    assert dtype is not None
    return _SAME_AS.get(dtype, dtype)


def limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype in (INT4, FLOAT4):
        return (-8, 7) if dtype == INT4 else (-6.0, 6.0)
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round float32 to the nearest even value of `dtype`, saturating. 4-bit values come back packed."""
    low, high = limits(dtype)
    if dtype == FLOAT4:
        return _pack_float4(x)
    if dtype.is_floating_point:
        return x.clamp(low, high).to(dtype)
    if dtype == INT4:
        return pack_int4(x.round().clamp(low, high).to(torch.int32))
    if dtype == torch.int32:  # its largest value is no float32
        return torch.where(x >= 2.0**31, high, x.round().clamp(low, 2.0**31 - 128).to(dtype))
    return x.round().clamp(low, high).to(dtype)


def pack_int4(values: Tensor) -> Tensor:
    """Eight int32 values in [-8, 7] to each int32 of the last dimension, the first in the lowest bits."""
    require(values.shape[-1] % 8 == 0, f"int4 needs a last dimension that is a multiple of 8, not {values.shape[-1]}")
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=values.device)
    return ((values.unflatten(-1, (-1, 8)) & 15) << shifts).sum(-1, dtype=torch.int32)


def unpack_int4(packed: Tensor, dim: int = -1) -> Tensor:
    """The int8 values that `pack_int4` packed along `dim`."""
    shifts = torch.arange(28, -4, -4, dtype=torch.int32, device=packed.device)
    values = (packed.movedim(dim, -1).unsqueeze(-1) << shifts) >> 28
    return values.to(torch.int8).flatten(-2).movedim(-1, dim)


def _pack_float4(x: Tensor) -> Tensor:
    """Two e2m1 values to each uint8 of the last dimension, the first in the low bits."""
    require(x.shape[-1] % 2 == 0, f"float4 needs an even last dimension, not {x.shape[-1]}")
    size = x.abs()
    steps = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4))
    codes = steps.round().clamp(max=7).to(torch.uint8) + torch.signbit(x).to(torch.uint8) * 8
    return codes[..., 0::2] + codes[..., 1::2] * 16


def unpack_float4(packed: Tensor, dim: int = -1) -> Tensor:
    """The float32 values of e2m1 pairs along `dim`."""
    pairs = packed.view(torch.uint8).movedim(dim, -1)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).movedim(-1, dim)
    steps = (codes & 7).float()
    size = torch.where(steps < 4, steps / 2, torch.where(steps < 6, steps - 2, steps * 2 - 8))
    return torch.where(codes >= 8, -size, size)


def scale_values(name: str, scale: Tensor) -> Tensor:
    """A scale as float32. In an int64, as `npu_trans_quant_param` writes it, it is the low 32 bits."""
    check_tensor(name, scale, (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint64))
    if scale.is_floating_point():
        return scale.float()
    return scale.view(torch.int64).to(torch.int32).view(torch.float32)


def power_of_two(exponents: Tensor) -> Tensor:
    """The float32 values of e8m0 scales, which may be held as uint8."""
    biased = exponents.view(torch.uint8).float()
    return torch.where(biased == 255, torch.nan, torch.exp2(biased - 127))


def truncated_to_19_bits(scale: Tensor, nearest: bool = False) -> Tensor:
    """A float32 with the 10 bits of mantissa that the card's matrix unit keeps of a scale."""
    bits = scale.view(torch.int32)
    if nearest:
        bits = bits + 0xFFF + (bits >> 13 & 1)
    return (bits & -0x2000).view(torch.float32)


def scale_offset(scale: Tensor) -> Tensor:
    """The signed 9-bit offset inside an int64 scale."""
    return (scale.view(torch.int64) << 18 >> 55).float()


def pack_bits(flags: Tensor, fill: bool = False) -> Tensor:
    """Eight flags to a byte, the first in its lowest bit. `fill` completes the last byte."""
    if missing := -flags.shape[0] % 8:
        flags = torch.cat([flags, flags.new_full([missing], fill)])
    bits = flags.unflatten(0, (flags.shape[0] // 8, 8)).to(torch.uint8)
    return (bits << torch.arange(8, dtype=torch.uint8, device=flags.device)).sum(-1, dtype=torch.uint8)


def unpack_bits(name: str, packed: Tensor, count: int) -> Tensor:
    check_tensor(name, packed, [torch.uint8])
    require(packed.numel() * 8 >= count, f"{name} must hold {count} bits, but holds {packed.numel() * 8}")
    bits = packed.reshape(-1, 1) >> torch.arange(8, dtype=torch.uint8, device=packed.device)
    return (bits & 1).flatten()[:count].bool()

"""The card's switches. docs/settings.md lists those that have no effect here."""

import enum
import warnings
from collections.abc import Container
from typing import Any

from foothill.device import options

_SWITCH = ("enable", "disable")
# The values that each option takes, or None for any.
_OPTIONS: dict[str, Container[str] | None] = {
    "ACL_AICORE_NUM": [str(count) for count in range(1, 33)],
    "ACL_DEBUG_DIR": None,
    "ACL_OPTYPELIST_FOR_IMPLMODE": None,
    "ACL_OP_COMPILER_CACHE_DIR": None,
    "ACL_OP_COMPILER_CACHE_MODE": (*_SWITCH, "force"),
    "ACL_OP_DEBUG_LEVEL": ("0", "1", "2", "3", "4"),
    "ACL_OP_DEBUG_OPTION": None,
    "ACL_OP_SELECT_IMPL_MODE": ("high_performance", "high_precision"),
    "ACL_PRECISION_MODE": ("allow_fp32_to_fp16", "must_keep_origin_dtype"),
    "ALLOW_CONV_HF32": _SWITCH,
    "ALLOW_INTERNAL_FORMAT": _SWITCH,
    "ALLOW_MATMUL_HF32": _SWITCH,
    "CUBE_MATH_TYPE": ("0", "1", "2", "3", "4"),
    "FORCE_ACLNN_OP_LIST": None,
    "MM_BMM_ND_ENABLE": _SWITCH,
    "NPU_FUZZY_COMPILE_BLACKLIST": None,
    "OP_HOOK_ENABLE": None,
    "STRONG_CONSISTENCY": None,
    "TORCH_NPU_USE_COMPATIBLE_IMPL": None,
    "jitCompile": _SWITCH,
}


class CubeMathType(enum.IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    USE_FP32_ADD = 4


def set_option(option: dict[str, Any]) -> None:
    if not isinstance(option, dict):
        raise TypeError(f"npu option must be a dict, not {type(option).__name__}")
    values = {name: str(value) for name, value in option.items()}
    for name, value in values.items():
        if name not in _OPTIONS:
            warnings.warn(f"foothill does not know the option {name!r}, so it has no effect", stacklevel=2)
        elif (allowed := _OPTIONS[name]) is not None and value not in allowed:
            raise ValueError(f"value of {name} should be in {allowed}, but got {value}")
    options.update(values)


def set_compile_mode(jit_compile: bool = False) -> None:
    _set_switch("jitCompile", jit_compile)


def is_jit_compile_false() -> bool:
    return not options.jit_compile()


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    _set_switch("MM_BMM_ND_ENABLE", is_nd)


def get_mm_bmm_format_nd() -> bool:
    return options.enabled("MM_BMM_ND_ENABLE", True)


def use_compatible_impl(is_enable: bool) -> None:
    options.update({"TORCH_NPU_USE_COMPATIBLE_IMPL": "1" if is_enable else "0"})


def are_compatible_impl_enabled() -> bool:
    return options.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1"


def _set_switch(name: str, on: bool) -> None:
    options.update({name: "enable" if on else "disable"})


def _hf32_switch(name: str, default: bool) -> Any:
    def assign(self: object, on: bool) -> None:
        if not isinstance(on, bool):
            raise TypeError(f"allow_hf32 must be a bool, but got {type(on).__name__}")
        _set_switch(name, on)

    return property(lambda self: options.enabled(name, default), assign)


class _Config:
    # As on the card, it can be set and not read.
    allow_internal_format = property(fset=lambda self, on: _set_switch("ALLOW_INTERNAL_FORMAT", on))


class _Conv:
    allow_hf32 = _hf32_switch("ALLOW_CONV_HF32", True)


class _Matmul:
    allow_hf32 = _hf32_switch("ALLOW_MATMUL_HF32", False)

    @property
    def cube_math_type(self) -> CubeMathType | None:
        value = options.get("CUBE_MATH_TYPE")
        return None if value is None else CubeMathType(int(value))

    @cube_math_type.setter
    def cube_math_type(self, value: CubeMathType) -> None:
        if not isinstance(value, CubeMathType):
            raise TypeError(f"cube_math_type must be a CubeMathType, but got {type(value).__name__}")
        options.update({"CUBE_MATH_TYPE": str(value.value)})


config, conv, matmul = _Config(), _Conv(), _Matmul()

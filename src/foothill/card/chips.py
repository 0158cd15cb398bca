"""The chips that foothill can stand in for, chosen by FOOTHILL_CHIP."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

_GIB = 1 << 30


@dataclass(frozen=True)
class Chip:
    """One model of each family. Memory and core counts are nominal, and vary between the models of a family."""

    key: str  # the value of FOOTHILL_CHIP
    name: str  # torch.npu.get_device_name()
    soc_version: int
    memory: int  # bytes on each device
    cube_cores: int
    vector_cores: int
    bfloat16: bool = True
    float8: bool = False  # also float4 and hifloat8
    inf_nan: bool = True  # False where an overflow saturates and sets a flag
    aclop: bool = True  # whether it has the older operator path, which compiles kernels at run time
    allow_internal_format: bool = False  # the default of torch.npu.config.allow_internal_format
    jit_compile: bool = False  # the default of torch.npu.set_compile_mode


CHIPS = {
    chip.key: chip
    for chip in (
        Chip("a2", "Ascend910B1", 220, 64 * _GIB, cube_cores=24, vector_cores=48),
        Chip("a3", "Ascend910_9391", 250, 64 * _GIB, cube_cores=24, vector_cores=48),
        Chip(
            "310p",
            "Ascend310P3",
            202,
            24 * _GIB,
            cube_cores=8,
            vector_cores=7,
            bfloat16=False,
            inf_nan=False,
            allow_internal_format=True,
            jit_compile=True,
        ),
        Chip("950", "Ascend950DT_9582", 260, 96 * _GIB, cube_cores=32, vector_cores=64, float8=True, aclop=False),
    )
}

# Called after the chip has changed, by whatever holds decisions that depend on it.
on_change: list[Callable[[], None]] = []
_current: Chip | None = None


def named(key: str) -> Chip:
    if key.lower() not in CHIPS:
        raise ValueError(f"unknown chip {key!r}: FOOTHILL_CHIP takes {', '.join(CHIPS)}")
    return CHIPS[key.lower()]


def current() -> Chip:
    global _current
    if _current is None:
        _current = named(os.environ.get("FOOTHILL_CHIP") or "a2")
    return _current


@contextlib.contextmanager
def use(key: str) -> Iterator[Chip]:
    """Stand in for another chip inside the block, in every thread."""
    previous = current()
    try:
        _switch(named(key))
        yield current()
    finally:
        _switch(previous)


def _switch(chip: Chip) -> None:
    global _current
    _current = chip
    for listener in on_change:
        listener()

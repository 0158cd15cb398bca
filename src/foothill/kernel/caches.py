"""The sizes of the processor's caches, from which kernels take the sizes of their blocks."""

import contextlib
from pathlib import Path
from typing import NamedTuple


class Caches(NamedTuple):
    second: int  # bytes for each core
    last: int  # bytes for all the cores that share it


_ASSUMED = Caches(512 << 10, 16 << 20)  # where the system does not say, as in some sandboxes
# Smaller blocks would cost more in calls than they save, and a virtual machine reports a last cache that others fill.
_LEAST, _MOST = Caches(256 << 10, 4 << 20), Caches(2 << 20, 64 << 20)


def _processors(mask: Path) -> int:
    return int(mask.read_text().replace(",", ""), 16).bit_count()


def read_caches(processor: Path) -> Caches:
    """From Linux's folder for one logical processor."""
    sizes = _ASSUMED
    with contextlib.suppress(OSError, ValueError, KeyError, ZeroDivisionError):
        levels = {int((folder / "level").read_text()): folder for folder in processor.glob("cache/index*")}
        second, last = (int((levels[n] / "size").read_text().rstrip("K\n")) << 10 for n in (2, max(levels, default=2)))
        cores = _processors(levels[2] / "shared_cpu_map") // _processors(processor / "topology/thread_siblings")
        sizes = Caches(second // max(cores, 1), last)
    return Caches(*(min(max(size, least), most) for size, least, most in zip(sizes, _LEAST, _MOST, strict=True)))


SECOND_CACHE, LAST_CACHE = read_caches(Path("/sys/devices/system/cpu/cpu0"))

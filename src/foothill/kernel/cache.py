"""Compiled code on disk. An entry that is not exactly what was written under its key counts as missing."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from foothill.runtime.paths import BYTES_KEPT, cache_dir, disk_bytes, read_sealed, seal, trim

_room: dict[Path, int] = {}  # bytes that this process may add to a folder before it trims it again


def cached(folder: str, key: str, build: Callable[[], bytes]) -> bytes:
    name = hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        if (stored := read_sealed(cache_dir(folder) / name)) is not None:
            return stored
    content = build()
    with contextlib.suppress(OSError):  # a full or read-only disk costs only the next start some time
        _store(cache_dir(folder) / name, content)
    return content


@functools.cache
def source_digest(package: Path) -> str:
    """Stands for the code under `package` in a key."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))).hexdigest()


def _store(path: Path, content: bytes) -> None:
    stored, folder = content + seal(path, content), path.parent
    size, bound = disk_bytes(len(stored)), BYTES_KEPT[folder.name]
    if size > bound:
        return
    if size > _room.get(folder, 0):
        _room[folder] = max(size, bound // 16)
        trim(folder, _room[folder])
    _room[folder] -= size
    # It is named like an entry, so what a killed process leaves is trimmed and cleared with them.
    part = path.with_suffix(f".{os.urandom(8).hex()}.part")
    try:
        part.write_bytes(stored)
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)

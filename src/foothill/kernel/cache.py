"""Compiled code on disk. An entry that is not exactly what was written under its key counts as missing."""

import contextlib
import functools
import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from foothill.runtime.paths import cache_dir, entries, read_sealed, seal

BYTES_KEPT = 256 << 20  # for each folder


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
    _trim(path.parent)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        staged = Path(staging, path.name)
        staged.write_bytes(content + seal(path, content))
        staged.replace(path)


@functools.cache
def _trim(folder: Path) -> None:
    """Once a process, drop the entries that were used longest ago."""
    found = [(path.stat(), path) for path in entries(folder)]
    total = 0
    for status, path in sorted(found, key=lambda entry: -entry[0].st_atime):
        total += status.st_size
        if total > BYTES_KEPT:
            path.unlink()

"""Where foothill keeps what it builds, how much of it, and how it knows that a file there is whole."""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from pathlib import Path

BYTES_KEPT = {"glue": 32 << 20, "kernels": 256 << 20, "graphs": 256 << 20}  # by folder
_BLOCK_BYTES = 4096  # the least that a file takes of a disk
_SEAL_BYTES = hashlib.sha256().digest_size


def cache_dir(name: str) -> Path:
    """The folder `name` in this user's cache, made if it is missing. Code is loaded from it, so it is private."""
    if chosen := os.environ.get("FOOTHILL_CACHE_DIR"):
        return _first_usable((Path(chosen).absolute(),), name)
    base = os.environ.get("XDG_CACHE_HOME", "")
    home = Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"))
    return _first_usable((home / "foothill", Path(tempfile.gettempdir(), f"foothill-{os.getuid()}")), name)


def entries(folder: Path) -> dict[Path, os.stat_result]:
    """The files that foothill put in a cache folder, which are named by digests. Any other file is its user's."""
    found = {}
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another process has just renamed or removed it
            if re.match("[0-9a-f]{24}", path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                found[path] = status
    return found


def disk_bytes(size: int) -> int:
    return max(1, -(-size // _BLOCK_BYTES)) * _BLOCK_BYTES


def trim(folder: Path, room: int = 0) -> None:
    """Drops the entries that were used longest ago, until the folder is `room` bytes short of its bound."""
    total = room
    for path, status in sorted(entries(folder).items(), key=lambda entry: -entry[1].st_mtime_ns):
        total += disk_bytes(status.st_size)
        if total > BYTES_KEPT[folder.name]:
            path.unlink(missing_ok=True)


def seal(path: Path, content: bytes) -> bytes:
    """The bytes to store after `content` at `path`, by which `read_sealed` knows it."""
    return hashlib.sha256(path.name.encode() + content).digest()


def read_sealed(path: Path) -> bytes | None:
    """None if the file cannot be read, or is not exactly what was written under its name."""
    try:
        stored = path.read_bytes() if path.is_file() else b""  # reading a pipe would never end
    except OSError:
        return None
    content = stored[:-_SEAL_BYTES]
    if stored[-_SEAL_BYTES:] != seal(path, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # for `trim`, since many disks keep no times of access
    return content


def _first_usable(roots: tuple[Path, ...], name: str) -> Path:
    faults = []
    for root in roots:
        try:
            folder = _private(_private(root) / name)
            if root is roots[-1] or os.access(folder, os.W_OK):  # the last resort still serves what it holds
                return folder
            faults.append(f"{folder} is read-only")
        except OSError as error:
            faults.append(str(error))
    raise PermissionError(
        f"foothill has no cache folder ({'; '.join(faults)}). "
        "Set FOOTHILL_CACHE_DIR to a folder that only you can write."
    )


def _private(folder: Path) -> Path:
    if not folder.is_absolute():
        raise FileNotFoundError("this user has no home folder")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if {status.st_uid, folder.lstat().st_uid} != {os.getuid()} or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {folder}")
    return folder

"""Where foothill keeps what it builds, and how it knows that a file there is whole."""

import hashlib
import os
import re
import stat
import tempfile
from pathlib import Path

FOLDERS = ("glue", "kernels", "graphs")
_SEAL_BYTES = hashlib.sha256().digest_size


def cache_dir(name: str) -> Path:
    """The folder `name` in this user's cache, made if it is missing. Code is loaded from it, so it is private."""
    if chosen := os.environ.get("FOOTHILL_CACHE_DIR"):
        return _first_usable((Path(chosen).absolute(),), name)
    base = os.environ.get("XDG_CACHE_HOME", "")
    home = Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"))
    return _first_usable((home / "foothill", Path(tempfile.gettempdir(), f"foothill-{os.getuid()}")), name)


def entries(folder: Path) -> list[Path]:
    """The files that foothill put in a cache folder, which are named by digests. Any other file is its user's."""
    return [path for path in folder.iterdir() if re.match("[0-9a-f]{24}", path.name) and path.is_file()]


def seal(path: Path, content: bytes) -> bytes:
    """The bytes to store after `content` at `path`, by which `read_sealed` knows it."""
    return hashlib.sha256(path.name.encode() + content).digest()


def read_sealed(path: Path) -> bytes | None:
    """None if the file is missing, or is not exactly what was written under its name."""
    try:
        stored = path.read_bytes()
    except FileNotFoundError:
        return None
    content = stored[:-_SEAL_BYTES]
    return content if stored[-_SEAL_BYTES:] == seal(path, content) else None


def _first_usable(roots: tuple[Path, ...], name: str) -> Path:
    faults = []
    for root in roots:
        try:
            return _private(_private(root) / name)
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
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} is read-only")
    return folder

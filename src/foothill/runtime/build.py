"""Compiles the glue against the installed torch, once for each version of either."""

import errno
import fcntl
import hashlib
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import torch

from foothill.runtime.paths import cache_dir, read_sealed, seal, trim

SOURCES = Path(__file__).parent / "native"
TORCH = Path(torch.__file__).parent
_FLAGS = (
    "-std=c++20",
    "-O2",
    "-DNDEBUG",
    "-fopenmp",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
)
_REMEDY = "It needs a C++20 compiler with OpenMP: install g++ 11 or later, or name one in CXX."
_ELSEWHERE = "FOOTHILL_CACHE_DIR names another place for it."
_LARGEST_BYTES = 2 << 20  # the room that is made for a build
_TIME_LIMIT = 900  # seconds, so that a compiler that hangs cannot hold every other process at the lock


class BuildError(RuntimeError):
    """The glue could not be built or loaded. The message gives the remedy."""


def library_path() -> Path:
    """The built glue. If it is missing or damaged, one process builds it while the others wait."""
    try:
        folder = cache_dir("glue")
        library = folder / f"{_fingerprint()}.so"
        if read_sealed(library) is None:
            # The system drops this lock when its holder dies, however it dies.
            with open(library.with_suffix(".lock"), "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if read_sealed(library) is None:
                    _build(library)
    except OSError as error:
        raise BuildError(f"foothill could not store its native glue: {error}. {_ELSEWHERE}") from error
    return library


def _fingerprint() -> str:
    system = platform.machine(), platform.libc_ver()  # machines may share a home folder
    digest = hashlib.sha256(repr((torch.__version__, torch.version.git_version, system, _FLAGS)).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _build(library: Path) -> None:
    for abandoned in library.parent.glob(f"{library.stem}.*.part"):
        abandoned.unlink(missing_ok=True)
    # The compiler of a killed build may still be running, so each build writes a file of its own.
    part = library.with_suffix(f".{os.getpid()}.part")
    trim(library.parent, _LARGEST_BYTES)
    try:
        _compile(part)
        with open(part, "r+b") as built:
            built.write(seal(library, built.read()))  # the loader ignores what follows a library's end
            built.flush()
            os.fsync(built.fileno())
        part.replace(library)
    finally:
        part.unlink(missing_ok=True)


def _compile(part: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [*compiler, *_FLAGS, "-isystem", str(TORCH / "include"), str(SOURCES / "glue.cpp"), "-o", str(part)]
    command += ["-L", str(TORCH / "lib"), "-lc10", "-ltorch_cpu", "-ltorch_python"]
    if sys.stderr is not None and sys.stderr.isatty():
        print("foothill: building its native glue, once (under a minute)", file=sys.stderr)
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIME_LIMIT)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"foothill could not run {compiler[0]} to build its native glue: {error}. {_REMEDY}") from None
    if done.returncode:
        complaint = done.stderr.decode(errors="replace")[:3000]
        is_full = any(os.strerror(code) in complaint for code in (errno.ENOSPC, errno.EDQUOT))
        remedy = f"A disk is full: that of TMPDIR, or of the cache. {_ELSEWHERE}" if is_full else _REMEDY
        raise BuildError(f"foothill could not build its native glue. {remedy}\n{shlex.join(command)}\n{complaint}")

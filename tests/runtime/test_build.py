"""However the first build goes, it ends in a library or in a message with the remedy. The compilers here are fakes."""

import errno
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from foothill.runtime import build
from foothill.runtime.paths import BYTES_KEPT, cache_dir, read_sealed

WRITE_OUTPUT = 'while [ "$1" != -o ]; do shift; done; echo built > "$2"'


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("FOOTHILL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def install(script, name="compiler"):
        (tmp_path / name).write_text(script)
        monkeypatch.setenv("CXX", f"sh '{tmp_path / name}'")

    return install


def test_no_compiler(compiler, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(build.BuildError, match="no-such-compiler.*install g\\+\\+"):
        build.library_path()


def test_a_compiler_that_fails_is_quoted(compiler):
    compiler("echo unknown option -fopenmp >&2; exit 1")
    with pytest.raises(build.BuildError, match="(?s)name one in CXX.*unknown option"):
        build.library_path()


def test_a_full_disk_is_named_and_keeps_nothing(compiler):
    compiler(f"{WRITE_OUTPUT}; echo final link failed: {os.strerror(errno.ENOSPC)} >&2; exit 1")
    with pytest.raises(build.BuildError, match="disk is full.*FOOTHILL_CACHE_DIR"):
        build.library_path()
    assert not list(cache_dir("glue").glob("*.part"))


def test_ctrl_c_in_a_build_leaves_nothing_in_the_way(compiler):
    compiler(f"{WRITE_OUTPUT}; kill -INT {os.getpid()}; exec sleep 30")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        build.library_path()
    signal.signal(signal.SIGINT, previous)
    assert not list(cache_dir("glue").glob("*.part"))
    compiler(WRITE_OUTPUT)
    assert read_sealed(build.library_path()) == b"built\n"


def test_old_builds_make_room(compiler, monkeypatch):
    compiler(f'{WRITE_OUTPUT}; head -c 1000000 /dev/zero > "$2"')
    monkeypatch.setitem(BYTES_KEPT, "glue", 4 << 20)
    for version in range(8):
        monkeypatch.setattr("torch.version.git_version", str(version))
        assert build.library_path().exists()
    assert 1 < len(list(cache_dir("glue").glob("*.so"))) <= 4


def test_a_read_only_cache_serves_what_it_holds(compiler, monkeypatch):
    compiler(WRITE_OUTPUT)
    library = build.library_path()

    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr("os.access", lambda *_: False)
    monkeypatch.setattr("os.utime", refuse)
    monkeypatch.setattr(build, "open", refuse, raising=False)
    assert build.library_path() == library
    library.unlink()
    with pytest.raises(build.BuildError, match="Read-only.*FOOTHILL_CACHE_DIR"):
        build.library_path()


def test_a_library_for_another_torch_is_not_taken(compiler, monkeypatch):
    compiler(WRITE_OUTPUT)
    foreign = build.library_path()
    monkeypatch.setattr("torch.version.git_version", "another")
    foreign.replace(build.library_path())
    compiler(f'{WRITE_OUTPUT}; echo again > "$2"')
    assert read_sealed(build.library_path()) == b"again\n"


def test_a_compiler_that_hangs_is_given_up_on(compiler, monkeypatch):
    compiler("exec sleep 30")
    monkeypatch.setattr(build, "_TIME_LIMIT", 0.1)
    with pytest.raises(build.BuildError, match="timed out"):
        build.library_path()


def test_first_imports_at_once_build_once(compiler, tmp_path):
    compiler(f"echo run >> runs; sleep 0.2; {WRITE_OUTPUT}")
    with ThreadPoolExecutor(8) as pool:
        contents = list(pool.map(lambda _: read_sealed(build.library_path()), range(8)))
    assert contents == [b"built\n"] * 8 and (tmp_path / "runs").read_text() == "run\n"


@pytest.mark.parametrize("damage", [lambda whole: whole[:3], lambda whole: b"B" + whole[1:], lambda whole: b""])
def test_a_damaged_library_is_built_again(compiler, tmp_path, damage):
    compiler(f"echo run >> runs; {WRITE_OUTPUT}")
    whole = build.library_path().read_bytes()
    build.library_path().write_bytes(damage(whole))
    assert build.library_path().read_bytes() == whole and (tmp_path / "runs").read_text() == "run\n" * 2


def test_a_killed_build_leaves_nothing_in_the_way(compiler, tmp_path):
    compiler(f"{WRITE_OUTPUT}; echo $$ > pid; mv pid started; exec sleep 30")
    builder = os.fork()
    if not builder:
        try:
            build.library_path()
        finally:
            os._exit(0)
    deadline = time.monotonic() + 30
    while not (tmp_path / "started").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    os.kill(builder, signal.SIGKILL)
    os.waitpid(builder, 0)
    try:
        assert not list(cache_dir("glue").glob("*.so"))
        compiler(WRITE_OUTPUT, name="second")
        assert read_sealed(build.library_path()) == b"built\n"
        assert not list(cache_dir("glue").glob("*.part"))
    finally:
        os.kill(int((tmp_path / "started").read_text()), signal.SIGKILL)


def test_the_cache_is_private_and_follows_the_settings(tmp_path, monkeypatch):
    monkeypatch.delenv("FOOTHILL_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = cache_dir("glue")
    assert folder == tmp_path / "foothill" / "glue"
    assert folder.stat().st_mode & 0o777 == folder.parent.stat().st_mode & 0o777 == 0o700
    monkeypatch.setenv("FOOTHILL_CACHE_DIR", str(folder.parent))
    folder.parent.chmod(0o777)
    with pytest.raises(PermissionError, match="other users can write.*FOOTHILL_CACHE_DIR"):
        cache_dir("glue")


def test_an_unwritable_home_falls_back_to_a_temporary_folder(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # a file stops root too, which permissions do not
    for name in ("FOOTHILL_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert cache_dir("glue") == tmp_path / f"foothill-{os.getuid()}" / "glue"
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "home"))
    with pytest.raises(build.BuildError, match="FOOTHILL_CACHE_DIR"):
        build.library_path()

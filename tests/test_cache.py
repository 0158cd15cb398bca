import multiprocessing
import os
import resource
import signal

import pytest

from foothill import cli
from foothill.kernel.cache import cached
from foothill.runtime.paths import BYTES_KEPT


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FOOTHILL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


@pytest.mark.parametrize("damage", ["truncated", "flipped", "empty", "foreign"])
def test_a_damaged_entry_is_built_again(folder, damage):
    cached("kernels", "other", lambda: b"other code")
    (foreign,) = folder.iterdir()
    cached("kernels", "key", lambda: b"code")
    (entry,) = set(folder.iterdir()) - {foreign}
    assert cached("kernels", "key", lambda: pytest.fail("built twice")) == b"code"
    whole = entry.read_bytes()
    damaged = {"truncated": whole[:-1], "flipped": whole[:-1] + b"E", "empty": b"", "foreign": foreign.read_bytes()}
    entry.write_bytes(damaged[damage])
    assert cached("kernels", "key", lambda: b"code") == b"code"
    assert entry.read_bytes() == whole


def in_children(*functions):
    children = [multiprocessing.get_context("fork").Process(target=function, daemon=True) for function in functions]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    return [child.exitcode for child in children]


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: os.symlink("nowhere", path)])
def test_an_entry_that_is_no_file_is_passed_over(folder, make):
    cached("kernels", "key", lambda: b"code")
    (entry,) = folder.iterdir()
    entry.unlink()
    make(entry)
    assert cached("kernels", "key", lambda: b"code") == b"code"
    assert list(folder.iterdir()) == [entry]


def test_an_unusable_folder_costs_only_time(folder):
    folder.parent.touch()
    assert cached("kernels", "key", lambda: b"code") == b"code"


@pytest.mark.parametrize("dies", [False, True])
def test_a_full_disk_and_a_kill_in_mid_write(folder, dies):
    def write():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if dies else signal.SIG_IGN)
        assert cached("kernels", "key", lambda: bytes(5000)) == bytes(5000)

    assert in_children(write) == [-signal.SIGXFSZ if dies else 0]
    assert [path.stat().st_size for path in folder.iterdir()] == [1000] * dies
    assert cached("kernels", "key", lambda: b"whole") == b"whole"
    cli.main(["cache", "--clear"])
    assert not list(folder.iterdir())


def test_one_long_process_stays_in_the_bound_and_keeps_what_it_uses(folder, monkeypatch):
    monkeypatch.setitem(BYTES_KEPT, "kernels", 1 << 20)
    cached("kernels", "used", lambda: b"code")
    for number in range(200):
        cached("kernels", str(number), lambda: bytes(20_000))
        assert cached("kernels", "used", lambda: pytest.fail("dropped")) == b"code"
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 1 << 20
    assert len(list(folder.iterdir())) > 40


def test_eight_processes_write_trim_and_clear_at_once(folder, monkeypatch):
    monkeypatch.setitem(BYTES_KEPT, "kernels", 256 << 10)

    def work():
        for number in range(150):
            content = bytes([number % 40]) * 10_000
            assert cached("kernels", str(number % 40), lambda content=content: content) == content
            if number == 70:
                assert cli.main(["cache", "--clear"]) == 0

    assert in_children(*[work] * 8) == [0] * 8
    assert not list(folder.glob("*.part"))


def test_the_command_shows_and_clears_only_the_cache(folder, capsys):
    cached("kernels", "key", lambda: bytes(2**20))
    (folder / "notes.txt").write_text("mine")
    cli.main(["cache"])
    assert f"1 files      1.0 of 256 MiB  {folder}" in capsys.readouterr().out
    cli.main(["cache", "--clear"])
    assert [path.name for path in folder.parent.rglob("*") if path.is_file()] == ["notes.txt"]

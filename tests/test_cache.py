import pytest

from foothill import cli
from foothill.kernel.cache import cached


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


def test_the_command_shows_and_clears_only_the_cache(folder, capsys):
    cached("kernels", "key", lambda: bytes(2**20))
    (folder / "notes.txt").write_text("mine")
    cli.main(["cache"])
    assert f"1 files      1.0 MiB  {folder}" in capsys.readouterr().out
    cli.main(["cache", "--clear"])
    assert [path.name for path in folder.parent.rglob("*") if path.is_file()] == ["notes.txt"]

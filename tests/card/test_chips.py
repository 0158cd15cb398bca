import pytest

from foothill.card import chips


@pytest.mark.parametrize(
    ("setting", "family", "soc_versions"),
    [
        ("", "Ascend910B", range(220, 226)),
        ("a3", "Ascend910_93", range(250, 257)),
        ("310P", "Ascend310P", range(200, 206)),
        ("950", "Ascend950", [260]),
    ],
)
def test_environment_picks_the_chip(monkeypatch, setting, family, soc_versions):
    monkeypatch.setattr(chips, "_current", None)
    monkeypatch.setenv("FOOTHILL_CHIP", setting)
    assert chips.current().name.startswith(family)
    assert chips.current().soc_version in soc_versions


def test_unknown_chip_is_named():
    with pytest.raises(ValueError, match="'910c'.*a2, a3, 310p, 950"):
        chips.named("910c")


def test_use_tells_listeners_and_restores(monkeypatch):
    before, seen = chips.current(), []
    monkeypatch.setattr(chips, "on_change", [lambda: seen.append(chips.current().key)])
    with pytest.raises(KeyError), chips.use("310p"):
        raise KeyError
    assert seen == ["310p", before.key]

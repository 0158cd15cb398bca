"""pytest loads this for every project, so it imports no torch, and does nothing until the device is in use."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from foothill import activation
from foothill.card import chips

_FROM_WORKERS = pytest.StashKey[list[dict[str, Any]]]()
_COUNTS_BEFORE = pytest.StashKey[dict[tuple[str, ...], int]]()  # of each fault, before a test's fixtures


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("foothill").addoption(
        "--npu-chip",
        metavar="CHIPS",
        help=f"the chip to stand in for, or a comma-separated list of {', '.join(chips.CHIPS)}. Tests run on the "
        "first, and those that use the fixture npu_chip on each",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "npu_hardware: needs a real card, so it is skipped under foothill")
    config.addinivalue_line("markers", "npu_chips(*chips): limits the fixture npu_chip to these chips")
    if chosen := _chosen(config):
        restore = contextlib.ExitStack()
        restore.enter_context(chips.use(chosen[0]))
        restore.enter_context(pytest.MonkeyPatch.context()).setenv("FOOTHILL_CHIP", chosen[0])
        config.add_cleanup(restore.close)


def _chosen(config: pytest.Config) -> list[str]:
    return _keys(name for name in (config.getoption("npu_chip") or "").split(",") if name)


def _keys(names: Any) -> list[str]:
    try:
        return [chips.named(name).key for name in names]
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "npu_chip" not in metafunc.fixturenames:
        return
    keys = _chosen(metafunc.config) or list(chips.CHIPS)
    if marker := metafunc.definition.get_closest_marker("npu_chips"):
        keys = [key for key in keys if key in _keys(marker.args)]
    metafunc.parametrize("npu_chip", keys, indirect=True)


@pytest.fixture
def npu_chip(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[chips.Chip]:
    """Runs the test on each chip of --npu-chip, or else on all. Its value is the chip's profile."""
    if reason := activation.why_hidden():
        pytest.skip(f"foothill cannot choose the chip: {reason}")
    monkeypatch.setenv("FOOTHILL_CHIP", request.param)
    with chips.use(request.param) as chip:
        yield chip


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if _device_works():
        from foothill.card import faults

        item.stash[_COUNTS_BEFORE] = {key: fault.count for key, fault in faults.journal.items()}
    if item.get_closest_marker("npu_hardware") and (activation.is_active() or activation.why_hidden() is None):
        pytest.skip("needs a real card: this npu is foothill's")


def _device_works() -> bool:
    if not activation.is_active():
        return False
    from foothill.device import core

    return core.is_active()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """A fault that a passing test caught was expected. One that was let pass fails the test."""
    try:
        yield
    finally:
        if _device_works():
            from foothill.device import races

            races.forget_everything()
    if _device_works():
        _judge_new_faults(item.stash.get(_COUNTS_BEFORE, {}))


def _judge_new_faults(from_before: dict[tuple[str, ...], int]) -> None:
    from foothill.card import faults, rules

    new = [
        fault
        for key, fault in faults.journal.items()
        if fault.rule.action is rules.Action.RAISE and fault.count > from_before.get(key, 0)
    ]
    if new and faults.keeps_going():
        pytest.fail("\n\n".join(map(str, new)), pytrace=False)
    for fault in new:
        fault.count = from_before.get(fault.key, 0)
        if not fault.count:
            del faults.journal[fault.key]


def pytest_sessionfinish(session: pytest.Session) -> None:
    if hasattr(session.config, "workeroutput") and _device_works():  # under pytest-xdist
        from foothill.card import report

        session.config.workeroutput["foothill"] = report.of_this_process()


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    if part := getattr(node, "workeroutput", {}).get("foothill"):
        node.config.stash.setdefault(_FROM_WORKERS, []).append(part)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    parts = config.stash.get(_FROM_WORKERS, [])
    if not parts and not _device_works():
        return
    from foothill.card import report

    summary = report.merge([*parts, report.of_this_process()] if _device_works() else parts)
    if summary["faults"] or any(summary["operators"].values()):
        terminalreporter.section("foothill")
        terminalreporter.line(report.as_text(summary))

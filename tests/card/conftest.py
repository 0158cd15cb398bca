import contextlib
import inspect
import warnings

import pytest
import torch_npu  # noqa: F401

from foothill.card import faults, rules
from foothill.device import dispatch


@pytest.fixture(autouse=True)
def fresh_rules():
    """Each warning can be given again, and one that a test does not expect fails it."""
    faults.journal.clear()
    dispatch.forget_plans()
    with warnings.catch_warnings():
        warnings.simplefilter("error", faults.CardWarning)
        yield
    faults.journal.clear()


@pytest.fixture
def breaks():
    """`with breaks(name) as caught` expects the block to break that rule. `caught.fault` is the fault."""

    @contextlib.contextmanager
    def expect(name):
        raises = rules.named(name).action is rules.Action.RAISE
        with (pytest.raises if raises else pytest.warns)(
            faults.CardError if raises else faults.CardWarning, match=rf"\[{name}, on Ascend"
        ) as caught:
            yield caught
        caught.fault = next(fault for fault in reversed(faults.journal.values()) if fault.rule.name == name)

    return expect


@pytest.fixture
def here():
    """Returns the caller's line, as a fault names it."""

    def line():
        frame = inspect.currentframe().f_back
        return f"{frame.f_code.co_filename}:{frame.f_lineno}"

    return line


@pytest.fixture
def keep_going(monkeypatch):
    """A context in which faults are let pass. It yields the list that receives them."""

    @contextlib.contextmanager
    def context():
        found = []
        with monkeypatch.context() as patch:
            patch.setattr(faults, "keeps_going", lambda: True)
            yield found
        found.extend(faults.journal.values())

    return context

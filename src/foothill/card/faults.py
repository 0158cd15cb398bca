"""What happens when a program breaks a rule: the error or the warning, the journal, and the switches."""

import contextlib
import contextvars
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from foothill.card import chips, lines, rules
from foothill.card.rules import Action, Rule

MOST_KEPT = 1000


class CardError(RuntimeError):
    """The card would refuse this, or get it wrong. `fault` has the parts of the message."""

    def __init__(self, fault: "Fault | str") -> None:
        super().__init__(str(fault))
        self.fault = fault if isinstance(fault, Fault) else None  # torch rebuilds a worker's error from its text


class CardNotImplementedError(CardError, NotImplementedError):
    """Where the card's own error is a NotImplementedError."""


class CardWarning(UserWarning):
    """The card would run this, but not as the program may expect."""


@dataclass
class Fault:
    rule: Rule
    chip: str
    what: str
    line: str
    earlier_line: str | None = None  # of the other half of a race
    subject: str = ""  # the operator, if the rule warns once for each
    can_pass: bool = True
    count: int = 1

    @property
    def key(self) -> tuple[str, ...]:
        return self.rule.name, self.chip, self.subject if self.rule.action is Action.WARN else self.line

    def __str__(self) -> str:
        name = self.rule.name
        details = {"at": self.line, "after": self.earlier_line, "card's error": self.rule.code, "fix": self.rule.fix}
        if self.can_pass:
            details["allow"] = f'FOOTHILL_IGNORE={name}, or `with foothill.ignore("{name}"):`'
        heading = f"{self.what} [{name}, on {chips.named(self.chip).name}]"
        return "\n".join([heading, *(f"  {label}: {text}" for label, text in details.items() if text)])


journal: dict[tuple[str, ...], Fault] = {}  # one entry for each faulty line, and for each warning
on_new_fault: list[Callable[[], None]] = []
# Goes up whenever a fault is let pass. A call during which it went up must not be remembered as checked.
passed_over = 0
_ignored_here: contextvars.ContextVar[frozenset[Rule]] = contextvars.ContextVar("ignored", default=frozenset())


@functools.cache
def keeps_going() -> bool:
    return os.environ.get("FOOTHILL_KEEP_GOING", "") not in ("", "0")


@functools.cache
def _ignored_everywhere() -> frozenset[Rule]:
    names = os.environ.get("FOOTHILL_IGNORE", "").replace(",", " ").split()
    return frozenset(map(rules.named, names))


@contextlib.contextmanager
def ignore(*names: str) -> Iterator[None]:
    """Switches the named rules off for this thread, inside the block."""
    token = _ignored_here.set(_ignored_here.get().union(map(rules.named, names)))
    try:
        yield
    finally:
        _ignored_here.reset(token)


def holds(rule: Rule) -> bool:
    """Whether the rule is on for this chip and this process."""
    return chips.current().key in rule.chips and rule not in _ignored_everywhere()


def is_on(rule: Rule) -> bool:
    return holds(rule) and rule not in _ignored_here.get()


def refuse(rule: Rule, what: str) -> NoReturn:
    """For a call that has no meaning, and so cannot go on even if the rule is off."""
    _enter(fault := Fault(rule, chips.current().key, what, lines.current(), can_pass=False))
    raise CardError(fault)


def report(
    rule: Rule,
    what: str,
    *,
    line: str | None = None,
    earlier_line: str | None = None,
    subject: str = "",
    error: type[CardError] = CardError,
) -> bool:
    """Raises or warns, as the rule says. If it returns, the caller goes on; False means that the rule is off."""
    global passed_over
    if not holds(rule):
        return False
    if rule in _ignored_here.get() or lines.is_printing():
        passed_over += 1
        return False
    fault = Fault(rule, chips.current().key, what, line or lines.current(), earlier_line, subject)
    is_new = _enter(fault)
    if rule.action is Action.WARN:
        if is_new:
            file, _, number = fault.line.rpartition("called from ")[2].rpartition(":")
            warnings.warn_explicit(str(fault), CardWarning, file, int(number) if number.isdecimal() else 0)
    elif keeps_going():
        passed_over += 1
    else:
        raise error(fault)
    return True


def _enter(fault: Fault) -> bool:
    if fault.key in journal:
        journal[fault.key].count += 1
        return False
    if len(journal) < MOST_KEPT or fault.rule.action is Action.WARN:
        journal[fault.key] = fault
        for listener in on_new_fault:
            listener()
    return True

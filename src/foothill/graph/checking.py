"""The card's rules in compiled graphs. They are checked while a graph is traced, and reported whenever it is called."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from foothill.card import checks, faults, lines, report, rules, tables
from foothill.card.checks import Call, Finding
from foothill.runtime.internals import OpOverload

Runner = Callable[..., Any]
_WHOLE = {name.partition(".")[0] for name in tables.SEEN_WHOLE}


@dataclass
class Checked:
    """What the rules make of one trace. It is saved with the trace, so it names nodes rather than lines."""

    findings: list[tuple[str, Finding]] = field(default_factory=list)
    operators: set[str] = field(default_factory=set)
    node: str | None = None  # that is being traced, unless its operators are pieces of one that the card has whole

    def enter(self, node: fx.Node) -> None:
        self.node = None if _whole_name(node) else node.name

    def see(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns the keyword arguments that the card would use."""
        if self.node is None or op.is_view or op is torch.ops.aten._unsafe_view.default:
            return kwargs
        call = Call.of(op, args, kwargs)
        found = checks.findings(call)
        if checks.is_double_cast(call) and faults.is_on(rules.DOUBLE_CAST):
            found.append(checks.DOUBLE_CAST)
            kwargs = kwargs | {"dtype": torch.float32}
        self.findings += [(self.node, finding) for finding in found]
        if call.is_on_device:
            self.operators.add(op.name())
        return kwargs


def whole_findings(graph: fx.Graph, example: Callable[[fx.Node], Any]) -> list[tuple[str, Finding]]:
    """For the operators that torch takes apart before a trace can see them."""
    found = []
    for node in graph.nodes:
        if name := _whole_name(node):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), example)
            call = Call(name, "", {**{str(position): value for position, value in enumerate(args)}, **kwargs})
            found += [(node.name, finding) for finding in checks.findings(call)]
            report.note_operators([f"aten::{name}"] * call.is_on_device)
    return found


def reporting(runner: Runner, findings: Iterable[tuple[str, Finding]], graph: fx.Graph) -> Runner:
    """`runner` itself, unless it breaks a rule that raises. Warnings are given now."""
    faulty = []
    for name, finding in findings:
        line = _line_of(next(node for node in graph.nodes if node.name == name))
        rule = rules.RULES[finding.rule]
        if rule.action is rules.Action.WARN:
            finding.report(line)
        elif faults.holds(rule):
            faulty.append((finding, line))

    def run(*args: Any) -> Any:
        for finding, line in faulty:
            finding.report(line)
        return runner(*args)

    return run if faulty else runner


def _whole_name(node: fx.Node) -> str | None:
    if node.op == "call_method":
        name = str(node.target)
    elif node.op == "call_function" and (getattr(node.target, "__module__", None) or "").startswith("torch"):
        name = getattr(node.target, "__name__", "")
    else:
        return None
    return name if name in _WHOLE else None


def _line_of(node: fx.Node) -> str | None:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    line = lines.describe((file, int(number)) for file, number in reversed(frames))
    return None if line == lines.UNKNOWN else line

"""What a run did, as JSON and as text. `foothill run` and the pytest plugin both end with it."""

import atexit
import json
import os
import sys
import textwrap
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from foothill.card import chips, faults, rules
from foothill.card.rules import Action

Report = dict[str, Any]
FOLDER_SETTING = "FOOTHILL_REPORT_DIR"  # where each process of a run leaves its part

_SECTIONS = ("faults", "warnings", "cpu_fallbacks")
_OPERATOR_KINDS = ("with_rules", "merely_ran")
_operators: set[str] = set()
_token = uuid.uuid4().hex  # with the process id, it names this process's file, also after a fork


def note_operators(names: Iterable[str]) -> None:
    """For operators that the glue does not see, such as those of a compiled graph."""
    _operators.update(names)


def of_this_process() -> Report:
    """The device must be active."""
    import torch

    from foothill.card import checks
    from foothill.runtime.glue import native

    report = merge([])
    for fault in list(faults.journal.values()):
        section = "faults" if fault.rule.action is Action.RAISE else "warnings"
        report["cpu_fallbacks" if fault.rule is rules.CPU_FALLBACK else section].append(_entry(fault))
    note_operators(native().take_called())
    for name in sorted(_operators):
        report["operators"]["with_rules" if checks.has_rules(name) else "merely_ran"].append(name)
    peaks = (torch.accelerator.max_memory_allocated(index) for index in range(native().device_count()))
    report["peak_memory_bytes"] = max(peaks, default=0)
    return merge([report])


def _entry(fault: faults.Fault) -> dict[str, Any]:
    return {
        "rule": fault.rule.name,
        "chip": fault.chip,
        "what": fault.what,
        "operator": fault.subject or None,
        "line": fault.line,
        "earlier_line": fault.earlier_line,
        "code": fault.rule.code,
        "fix": fault.rule.fix,
        "count": fault.count,
    }


def merge(parts: Iterable[Report], chip: str | None = None) -> Report:
    """Several processes' reports as one. Counts and peaks are the highest of any process."""
    parts = list(parts)
    report: Report = {"chip": chip or chips.current().key}
    for section in _SECTIONS:
        entries: dict[tuple[str, ...], dict[str, Any]] = {}
        for entry in (entry for part in parts for entry in part[section]):
            kept = entries.setdefault((entry["rule"], entry["chip"], entry["line"], entry["operator"]), entry)
            kept["count"] = max(kept["count"], entry["count"])
        report[section] = list(entries.values())
    report["peak_memory_bytes"] = max((part["peak_memory_bytes"] for part in parts), default=0)
    report["operators"] = {
        kind: sorted({name.partition(".")[0] for part in parts for name in part["operators"][kind]})
        for kind in _OPERATOR_KINDS
    }
    with_rules = report["operators"]["with_rules"]
    report["operators"]["merely_ran"] = [name for name in report["operators"]["merely_ran"] if name not in with_rules]
    return report


def save_if_asked() -> None:
    """Saves at each new fault as well as at exit, since a crash or a forked worker never reaches the exit."""
    if folder := os.environ.get(FOLDER_SETTING):

        def save() -> None:
            path = Path(folder, f"{os.getpid()}-{_token}.json")
            try:
                path.with_suffix(".part").write_text(json.dumps(of_this_process()))
                path.with_suffix(".part").replace(path)
            except OSError as error:  # this process may have outlived the run
                print(f"foothill could not save its report: {error}", file=sys.stderr)

        faults.on_new_fault.append(save)
        atexit.register(save)


def load(folder: str, chip: str) -> Report:
    return merge((json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))), chip)


def as_text(report: Report) -> str:
    chip = chips.named(report["chip"])
    counts = ", ".join(
        f"{len(report[section])} {noun}{'s' * (len(report[section]) != 1)}"
        for section, noun in zip(_SECTIONS, ("fault", "warning", "CPU fallback"), strict=True)
    )
    rows = [f"foothill on {chip.name}: {counts}"]
    for label, section in (("FAULT", "faults"), ("warning", "warnings")):
        for entry in report[section]:
            on_chip = f", on {entry['chip']}" * (entry["chip"] != chip.key)
            times = f", {entry['count']} times" * (entry["count"] > 1 and section == "faults")
            rows += ["", f"{label} [{entry['rule']}{on_chip}] at {entry['line']}{times}", f"  {entry['what']}"]
            details = {"after": entry["earlier_line"], "card's error": entry["code"], "fix": entry["fix"]}
            rows += [f"  {name}: {text}" for name, text in details.items() if text]
    rows.append("")
    rows += [f"CPU fallback: {entry['operator']}, first at {entry['line']}" for entry in report["cpu_fallbacks"]]
    rows.append(f"Peak device memory: {report['peak_memory_bytes'] / 2**20:,.1f} MiB of {chip.memory >> 30} GiB")
    for kind, label in zip(_OPERATOR_KINDS, ("Operators with rules of their own", "Merely ran"), strict=True):
        names = [name.partition("::")[2] for name in report["operators"][kind]]
        text = f"{label} ({len(names)}): {', '.join(names) or 'none'}"
        rows.append(textwrap.shorten(text, 300, placeholder=" ..."))
    return "\n".join(rows)

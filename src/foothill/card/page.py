"""Prints docs/rules.md: `python -m foothill.card.page`."""

import textwrap
from collections.abc import Iterable

from foothill.card import rules, tables
from foothill.card.rules import Rule


def text() -> str:
    blocks = [
        "# The card's rules",
        "`make docs` generates this page from `foothill.card`. [card-rules.md](card-rules.md) says how to use them.",
        _table(
            ("Rule", "Chips", "foothill", "The card's error"),
            [
                (f"[`{rule.name}`](#{rule.name})", _chips(rule), rule.action.value, rule.code or "")
                for rule in rules.RULES.values()
            ],
        ),
    ]
    for rule in rules.RULES.values():
        blocks += [f"## {rule.name}", _paragraph(rule.behaviour), *_details(rule), _paragraph(f"**Fix.** {rule.fix}")]
        blocks.append("\n".join(f"- {_link(source)}" for source in rule.evidence))
    return "\n\n".join(blocks) + "\n"


def _details(rule: Rule) -> list[str]:
    if rule is rules.OPERATOR_DTYPE:
        rows = [
            (_names(lack.operators.split()), _names(map(str, lack.dtypes)), ", ".join(map(_link, lack.evidence)))
            for lack in tables.LACKS
        ]
        return [_table(("Operators", "Refused", "Evidence"), rows)]
    lists = {
        rules.DOUBTFUL_DTYPE: {"In float64": tables.DOUBTFUL_IN_FLOAT64},
        rules.OPERATOR_CHIP: {"Only on the 950": tables.ONLY_ON_950, "Not on the 950": tables.NOT_ON_950},
        rules.CPU_FALLBACK: {"The operators": tables.CPU_FALLBACKS},
    }
    return [_paragraph(f"{label}: {_names(names)}.") for label, names in lists.get(rule, {}).items()]


def _chips(rule: Rule) -> str:
    return "all" if rule.chips == rules.EVERY_CHIP else ", ".join(rule.chips)


def _link(source: str) -> str:
    repository, _, number = source.partition("#")
    if number:
        return f"[{source}](https://github.com/{repository}/issues/{number})"
    repository, _, path = source.partition(": ")
    return f"[{repository}: {path.rpartition('/')[2]}](https://github.com/{repository}/blob/HEAD/{path})"


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name.removeprefix('torch.')}`" for name in names)


def _paragraph(words: str) -> str:
    return textwrap.fill(words, 120, break_on_hyphens=False)


def _table(heading: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


if __name__ == "__main__":
    print(text(), end="")

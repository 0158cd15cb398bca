"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


# The tutorial's own test also checks what it prints.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page.name != "pypto.md"], ids=lambda page: page.name
)
def test_each_example_runs_alone_or_is_quoted_from_the_source(page):
    for example in examples(page):
        if example.startswith("@"):
            assert any(example in path.read_text() for path in (ROOT / "src").rglob("*.py")), example
        else:
            exec(compile(example, str(page), "exec"), {"__name__": "example"})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / (name or page.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    assert broken == []

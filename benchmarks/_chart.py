"""Draws docs/speed.svg from the first table of docs/performance.md: python -m benchmarks._chart"""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = ("#2a6f97", "#e09f3e")


def first_table(text: str) -> list[list[str]]:
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), text.splitlines())
    header, _, *rows = itertools.takewhile(lambda line: line.startswith("|"), lines)
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in (header, *rows)]


def main() -> None:
    header, *rows = first_table((DOCS / "performance.md").read_text())
    plt.rcParams.update({"svg.hashsalt": "foothill", "font.size": 10})
    figure, axes = plt.subplots(figsize=(8, 0.55 * len(rows) + 1), layout="constrained")
    for column, colour in enumerate(COLOURS, start=1):
        cells = {place: row[column] for place, row in enumerate(rows) if "×" in row[column]}
        places = [place + 0.38 * (column - 1.5) for place in cells]
        ratios = [float(cell.partition("×")[0]) for cell in cells.values()]
        axes.bar_label(axes.barh(places, ratios, 0.36, color=colour, label=header[column]), cells.values(), padding=3)
    axes.axvline(1, color="grey", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(rows)), [row[0].partition("]")[0].lstrip("[") for row in rows])
    axes.set_xlabel("Times as fast, on two CPU cores. This is no Ascend timing.")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

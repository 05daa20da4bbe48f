"""Draws the docs' plots from their tables, so that each figure is written once. It needs matplotlib.

An image in docs/plots is drawn from the table that follows it, whose columns are numbers of tokens.
A row that starts in bold opens a panel.
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

from .compare.plot import label_axes, save

DOCS = Path(__file__).parents[1] / "docs"
PLOT = re.compile(r"!\[(?P<title>.*)\]\((?P<path>(?:\.\./)?plots/.*\.svg)\)\n\n(?P<table>(?:\|.*\n)+)")
Panels = dict[str, dict[str, dict[int, float]]]


def panels_of(table: str) -> Panels:
    heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    panels: Panels = {}
    panel = ""
    for name, *cells in rows:
        if name.startswith("**"):
            panel, _, name = name.rpartition(": ")
        times = {
            int(tokens): float(cell)
            for tokens, cell in zip(heading[1:], cells, strict=True)
            if tokens.isdigit() and cell
        }
        panels.setdefault(re.sub("[*`]", "", panel), {})[name.replace("`", "")] = times
    return panels


def draw(title: str, panels: Panels, path: Path) -> None:
    figure = Figure(figsize=(max(5.2 * len(panels), 7), 3.8), layout="constrained")
    for axes, (name, lines) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for label, times in lines.items():
            axes.plot(
                list(times), list(times.values()), ":" if "floor" in label else "o-", ms=3.5, label=label
            )
        axes.set_title(name, fontsize=10)
        label_axes(axes, sorted({count for times in lines.values() for count in times}))
    figure.suptitle(title)
    save(figure, path)


if __name__ == "__main__":
    for page in DOCS.rglob("*.md"):
        for plot in PLOT.finditer(page.read_text()):
            draw(plot["title"], panels_of(plot["table"]), page.parent / plot["path"])

"""Results as an SVG: a panel for each activation type and routing."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import Results, Series
from .standings import standings

OUR_COLOURS = ["#0b5cad", "#7fb2e5"]
PEER_COLOURS = ["#e08a00", "#2a9d6f", "#777777"]


def _panel(axes: Axes, group: list[Series], routing: str, tokens: list[int]) -> None:
    ours, peers = iter(OUR_COLOURS), iter(PEER_COLOURS)
    for series in group:
        times = series.times(routing)
        style, colours = ("o-", ours) if series.package is None else ("s--", peers)
        axes.plot(list(times), list(times.values()), style, color=next(colours), ms=3.5, label=series.label)
    if lost := [each for each in standings(group, routing) if each.lost]:
        places = [each.tokens for each in lost], [each.ours for each in lost]
        axes.plot(*places, "o", color="#d01c1c", fillstyle="none", ms=10, label="Billfish loses")
    label_axes(axes, tokens)


def label_axes(axes: Axes, tokens: list[int]) -> None:
    axes.set(xscale="log", yscale="log", xlabel="Tokens", ylabel="Microseconds (lower is better)")
    axes.set_xticks(tokens, [str(count) for count in tokens], fontsize=8)
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25)
    axes.legend(fontsize=8)


def draw(results: Results, path: Path) -> None:
    groups = results.measured()
    figure = Figure(
        figsize=(max(5.5 * len(groups), 8), 3.8 * len(results.routings) + 0.6), layout="constrained"
    )
    panels = figure.subplots(len(results.routings), len(groups), squeeze=False, sharey=True)
    for row, routing in zip(panels, results.routings, strict=True):
        for axes, (activations, group) in zip(row, groups.items(), strict=True):
            _panel(axes, group, routing, results.tokens)
            axes.set_title(f"{activations} activations, {routing} routing", fontsize=10)
    figure.suptitle(results.title)
    figure.supxlabel(results.versions, fontsize=8)
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    # The same results give the same bytes, so that a regenerated plot makes no diff.
    with matplotlib.rc_context({"svg.hashsalt": "billfish", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})

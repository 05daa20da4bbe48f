"""Results as Markdown."""

from statistics import geometric_mean

from .results import Results, Series
from .standings import TIE, standings


def _microseconds(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"


def _row(label: str, cells: dict[int, str], tokens: list[int]) -> str:
    return "| " + " | ".join([label, *(cells.get(count, "-") for count in tokens)]) + " |"


def _table(group: list[Series], routing: str, tokens: list[int]) -> list[str]:
    lines = [_row("Tokens", {count: str(count) for count in tokens}, tokens), "|---|" + "--:|" * len(tokens)]
    for series in group:
        cells = {point.tokens: "failed" for point in series.points if point.routing == routing}
        cells |= {count: _microseconds(time) for count, time in series.times(routing).items()}
        lines.append(_row(series.label, cells, tokens))
    if found := standings(group, routing):
        cells = {
            each.tokens: ("**{:.2f}**" if each.lost else "{:.2f}").format(each.speedup) for each in found
        }
        lines.append(_row("Best peer / Billfish", cells, tokens))
        lines += ["", f"Geometric mean: {geometric_mean(each.speedup for each in found):.2f}x."]
    return lines


def _losses(results: Results) -> list[str]:
    compared = [
        (activations, routing, standing)
        for activations, group in results.measured().items()
        for routing in results.routings
        for standing in standings(group, routing)
    ]
    if not compared:
        return ["No point has a time from both Billfish and a peer."]
    losses = [
        f"- {activations}, {routing} routing, {each.tokens} token{'s' * (each.tokens > 1)}: "
        f"{_microseconds(each.ours)} us against {_microseconds(each.theirs)} us ({each.peer})"
        for activations, routing, each in compared
        if each.lost
    ]
    summary = f"{len(losses)} of the {len(compared)} points compared. Within {TIE - 1:.0%} is a tie."
    return [summary, "", *losses] if losses else [summary]


def _failures(results: Results) -> list[str]:
    lines = []
    for name, series in results.subjects.items():
        if series.failure:
            lines.append(f"- `{name}`: {series.failure}")
        places: dict[str, list[str]] = {}
        for point in series.points:
            if point.failure:
                places.setdefault(point.failure, []).append(f"{point.routing} {point.tokens}")
        lines += [f"- `{name}` at {', '.join(where)}: {reason}" for reason, where in places.items()]
    return lines


def markdown(results: Results) -> str:
    configuration = (
        "the fastest of the configurations tried" if results.tuned else "their default configuration"
    )
    lines = [f"## {results.title}", "", f"Microseconds for the whole call. Peers run {configuration}."]
    if results.versions:
        lines.append(f"{results.versions}.")
    for activations, group in results.measured().items():
        for routing in results.routings:
            lines += ["", f"### `{activations}` activations, {routing} routing", ""]
            lines += _table(group, routing, results.tokens)
    lines += ["", "### Where Billfish loses", "", *_losses(results)]
    if failures := _failures(results):
        lines += ["", "### Not measured", "", *failures]
    return "\n".join(lines) + "\n"

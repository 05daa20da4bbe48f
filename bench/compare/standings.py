"""Billfish against the best peer, point by point."""

from dataclasses import dataclass

from .results import Series

TIE = 1.02


@dataclass(frozen=True)
class Standing:
    tokens: int
    ours: float
    theirs: float
    peer: str

    @property
    def speedup(self) -> float:
        return self.theirs / self.ours

    @property
    def lost(self) -> bool:
        return self.ours > TIE * self.theirs


def standings(group: list[Series], routing: str) -> list[Standing]:
    """The fastest backend against the fastest peer, wherever `group` has both."""
    ours = [series.times(routing) for series in group if series.package is None]
    peers = {series.label: series.times(routing) for series in group if series.package is not None}
    found = []
    for tokens in sorted(set().union(*ours) & set().union(*peers.values())):
        theirs, peer = min((times[tokens], label) for label, times in peers.items() if tokens in times)
        found.append(Standing(tokens, min(times[tokens] for times in ours if tokens in times), theirs, peer))
    return found

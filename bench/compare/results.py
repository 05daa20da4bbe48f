"""What a run found, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Measurement:
    microseconds: float
    error: float
    tolerance: float
    variant: str
    screened: dict[str, float]  # the rough microseconds of every variant that passed the check
    rejected: dict[str, str]  # why the others do not count


@dataclass
class Point:
    routing: str
    tokens: int
    measurement: Measurement | None = None
    failure: str | None = None


@dataclass
class Series:
    label: str
    activations: str
    package: str | None  # None for Billfish
    version: str | None = None
    failure: str | None = None  # why it did not run at all
    points: list[Point] = field(default_factory=list)

    def times(self, routing: str) -> dict[int, float]:
        return {
            point.tokens: point.measurement.microseconds
            for point in self.points
            if point.routing == routing and point.measurement
        }


@dataclass
class Results:
    model: str
    tp: int
    tokens: list[int]
    routings: list[str]
    tuned: bool
    machine: dict[str, str] = field(default_factory=dict)
    subjects: dict[str, Series] = field(default_factory=dict)

    @property
    def title(self) -> str:
        shard = f", one of {self.tp} tensor-parallel ranks," if self.tp > 1 else ""
        return f"{self.model} experts{shard} on {self.machine.get('card', 'an unknown card')}"

    @property
    def versions(self) -> str:
        versions = {
            each.package or "Billfish": each.version for each in self.subjects.values() if each.version
        }
        if self.machine:
            versions |= {"torch": self.machine["torch"], "CUDA": self.machine["cuda"]}
        return ", ".join(f"{name} {version}" for name, version in versions.items())

    def measured(self) -> dict[str, list[Series]]:
        """The subjects that have points, by activation type."""
        groups: dict[str, list[Series]] = {}
        for series in self.subjects.values():
            if series.points:
                groups.setdefault(series.activations, []).append(series)
        return groups

    def save(self, path: Path) -> None:
        # Renamed into place, so that a run killed at any moment leaves a whole file.
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n")
        partial.replace(path)

    @staticmethod
    def load(path: Path) -> "Results":
        fields = json.loads(path.read_text())
        for series in fields["subjects"].values():
            for point in series["points"]:
                point["measurement"] = point["measurement"] and Measurement(**point["measurement"])
            series["points"] = [Point(**point) for point in series["points"]]
        fields["subjects"] = {name: Series(**series) for name, series in fields["subjects"].items()}
        return Results(**fields)

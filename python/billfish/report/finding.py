"""What one part of the report found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    summary: str  # our own words and numbers, never a server's or another program's
    quotation: str = ""  # theirs
    failed: bool = False

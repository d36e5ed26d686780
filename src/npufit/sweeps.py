"""What `sweep` returns. Field names are the JSON keys."""

from dataclasses import dataclass
from pathlib import Path

from npufit.results import Layers


@dataclass(frozen=True)
class SweepRow:
    model: str
    target: str
    precision: str
    ok: bool = False
    verified: bool = False
    layers: Layers | None = None
    # Paths from the sweep's folder.
    bundle: str | None = None
    report: str | None = None
    # Of the worst output: its error, and what it loses of its meaning, in words.
    error: float | None = None
    accuracy: str | None = None
    estimated_seconds: float | None = None
    message: str = "not built yet"
    worker: str | None = None


@dataclass(frozen=True)
class SweepResult:
    ok: bool
    rows: tuple[SweepRow, ...]
    output: Path
    report: Path
    notices: tuple[str, ...]

"""What `bench` and `--tune` return. Field names are the JSON keys."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """One candidate of `--tune`, with the time of a run if it ran."""

    engine: str
    form: str
    seconds: float | None
    outcome: str


@dataclass(frozen=True)
class Tuning:
    reason: str
    candidates: tuple[Timing, ...]
    seconds: float


@dataclass(frozen=True)
class LayerTime:
    """In the engine's own names, as it fuses nodes."""

    name: str
    operator: str
    seconds: float


@dataclass(frozen=True)
class Bench:
    name: str
    engine: str
    load_seconds: float | None = None
    first_run_seconds: float | None = None
    median_seconds: float | None = None
    # The 10th and the 90th percentile.
    spread_seconds: tuple[float, float] | None = None
    runs: int = 0
    peak_bytes: int | None = None
    # Why it has no times.
    note: str | None = None


@dataclass(frozen=True)
class BenchResult:
    ok: bool
    results: tuple[Bench, ...]
    # The first of them that was timed, and its layers, the dearest first.
    profiled: str | None
    layers: tuple[LayerTime, ...]
    notices: tuple[str, ...]

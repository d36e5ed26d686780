"""Times: measured by `bench` and `--tune`, or estimated. Field names are the JSON keys."""

from __future__ import annotations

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


@dataclass(frozen=True)
class CompiledLayer:
    """A row of a compiler's layer table. It has no cycles where the compiler counts none."""

    nodes: tuple[str, ...]
    operator: str
    device: str
    cycles: int
    # What it reads and writes.
    bytes: int
    values: int
    # Of a layer that multiplies, and has no cycles.
    operations: int = 0


@dataclass(frozen=True)
class LayerEstimate:
    nodes: tuple[str, ...]
    operator: str
    # "npu", "cpu", or "crossing" for a tensor that passes between two parts.
    device: str
    seconds: float
    # "compiler" or "roofline".
    source: str


@dataclass(frozen=True)
class Estimate:
    """The time of one run on one core of the chip. Nothing of it is measured."""

    seconds: float
    npu_seconds: float
    cpu_seconds: float
    crossing_seconds: float
    # The slowest first.
    layers: tuple[LayerEstimate, ...]
    # Of the file as given, where the compiler takes it.
    vendor_alone_seconds: float | None = None
    # In its place if the file's opset is too new: of the file with only that converted.
    converted_seconds: float | None = None
    # The share of the chip's multipliers that the model keeps busy, where their number is known.
    peak_share: float | None = None

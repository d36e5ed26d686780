"""Times in the terminal: those of `bench`, of the candidates of `--tune`, and an estimate."""

from collections.abc import Iterator

from rich.filesize import decimal
from rich.text import Text

from npufit.report.cells import printable, show_time, table
from npufit.report.headline import count
from npufit.timings import Bench, BenchResult, Estimate, Tuning

_MOST_LAYERS, _MOST_LETTERS = 10, 110


def tuning_lines(tuning: Tuning) -> list[Text]:
    rows = [
        [
            f"       {candidate.engine}",
            candidate.form,
            show_time(candidate.seconds),
            candidate.outcome[:_MOST_LETTERS],
        ]
        for candidate in tuning.candidates
    ]
    title = f"  in {tuning.seconds:.0f} s: {printable(tuning.reason)}"
    return [Text.assemble(("tuned", "bold green"), title), *table(rows)]


def estimate_lines(estimate: Estimate, most: int) -> list[Text]:
    shares = {
        "on the NPU": estimate.npu_seconds,
        "on the CPU": estimate.cpu_seconds,
        "to copy tensors between parts": estimate.crossing_seconds,
    }
    parts = [f"{show_time(seconds)} {where}" for where, seconds in shares.items() if seconds]
    split = f": {', '.join(parts)}" if parts[1:] else ""
    rows = [
        [
            f"       {layer.seconds / estimate.seconds:4.0%}",
            show_time(layer.seconds),
            layer.device,
            layer.operator,
            next(iter(layer.nodes), ""),
        ]
        for layer in estimate.layers[:most]
        if layer.seconds
    ]
    time = f"about {show_time(estimate.seconds)}".replace("about under", "under")
    title = f"   {time} a run on one core, by an estimate{split}"
    return [Text.assemble(("time", "bold"), title), *table(rows)]


def bench_paragraphs(result: BenchResult) -> Iterator[list[Text]]:
    timed = [row for row in result.results if row.median_seconds]
    fastest = min((row.median_seconds or 0 for row in timed), default=0)
    header = ["", "engine", "load", "first run", "median", "10% to 90%", "relative", "peak memory"]
    yield table([header, *(_row(row, fastest) for row in timed)]) if timed else []
    yield [
        Text(printable(f"{row.name} ({row.engine}): {row.note}"))
        for row in result.results
        if row.note
    ]
    total = sum(layer.seconds for layer in result.layers)
    rows = [
        [
            f"  {layer.name}",
            layer.operator,
            show_time(layer.seconds),
            f"{layer.seconds / total:.0%}",
        ]
        for layer in result.layers[:_MOST_LAYERS]
    ]
    title = f"the slowest of {count(len(result.layers), 'layer')} of {result.profiled}:"
    yield [Text(printable(title)), *table(rows)] if rows else []


def _row(row: Bench, fastest: float) -> list[str]:
    return [
        row.name,
        row.engine,
        *map(show_time, (row.load_seconds, row.first_run_seconds, row.median_seconds)),
        " to ".join(map(show_time, row.spread_seconds or ())),
        f"{(row.median_seconds or 0) / fastest:.2f}",
        decimal(row.peak_bytes or 0),
    ]

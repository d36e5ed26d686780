"""A sweep as one table, in the terminal and as a page."""

from collections import defaultdict
from collections.abc import Iterator

from rich.text import Text

from npufit.report.cells import printable, show_time, some_names, table
from npufit.report.headline import count
from npufit.results import SweepResult, SweepRow

SWEEP_HEADER = [
    "model",
    "target",
    "precision",
    "fits",
    "CPU layers",
    "accuracy",
    "estimate",
    "bundle",
]


def sweep_cells(row: SweepRow) -> list[str]:
    return [
        *(row.model, row.target, row.precision),
        "no" if not row.ok else "yes" if row.verified else "not verified",
        f"{row.layers.cpu} of {row.layers.cpu + row.layers.npu}" if row.layers else "",
        row.accuracy or ("" if row.error is None else f"error {row.error:.2g}"),
        show_time(row.estimated_seconds),
        row.bundle or "",
    ]


def sweep_headline(result: SweepResult) -> str:
    built = sum(row.ok for row in result.rows)
    return f"{built} of {count(len(result.rows), 'build')} gave a bundle."


def sweep_lines(result: SweepResult) -> Iterator[Text]:
    yield from table([SWEEP_HEADER, *map(sweep_cells, result.rows)])
    failures = defaultdict(list)
    for row in result.rows:
        if not row.ok:
            failures[row.message].append(f"{row.model} on {row.target} in {row.precision}")
    for message, names in failures.items():
        yield from (Text(), Text(f"{some_names(names)}:", "bold"), Text(f"  {printable(message)}"))
    yield Text()
    yield from (Text.assemble(("note: ", "dim"), notice) for notice in result.notices)
    said = f"{sweep_headline(result)} The page is {printable(str(result.report))}"
    yield Text(said, "bold green" if result.ok else "bold red")

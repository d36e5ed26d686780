"""A result as one HTML file that works offline."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import jinja2
from rich.text import Text

from npufit.files import whole_file
from npufit.importing.source import Source
from npufit.report.comparisons import comparison_lines, metric_lines
from npufit.report.domain import domain_lines
from npufit.report.drawing import ROW, error_against_time, lay_out, plot
from npufit.report.groups import grouped_findings, grouped_rewrites, what_it_does
from npufit.report.headline import headline
from npufit.report.layers import fault_lines, show_error, unmatched_lines
from npufit.report.pictures import SideBySide
from npufit.report.speed import estimate_lines, tuning_lines
from npufit.report.sweep import SWEEP_HEADER, sweep_cells, sweep_headline
from npufit.report.text import int8_lines, target_lines
from npufit.results import (
    SEVERITY,
    AllTargetsResult,
    BuildResult,
    CheckResult,
    DiffResult,
    SweepResult,
)
from npufit.version import __version__

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("npufit.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_SLOWEST_LAYERS = 20
# Each state of a node, and its words in the legend.
_STATES = {
    "npu": "NPU",
    "gpu": "GPU",
    "host": "CPU",
    "cpu": "falls to the CPU",
    "refused": "refused",
    "wrong": "wrong",
    "risk": "risk",
    "slow": "slow",
    "unknown": "unknown",
    "agrees": "agrees",
    "noise": "rounding",
    "inherits": "inherits",
    "fault": "fault",
    "none": "not compared",
}
_DEVICES = dict.fromkeys(("aarch64", "copy", "cpu", "onnxruntime"), "host") | {"cuda": "gpu"}


def write_page(
    path: Path,
    result: CheckResult | DiffResult,
    source: Source,
    errors: Sequence[tuple[str, float]] = (),
    pictures: Sequence[SideBySide] = (),
) -> None:
    """`errors` are those of some nodes, for a result that holds none."""
    graph, inferred = source.as_given.graph, source.simplified.graph
    findings = grouped_findings(result.findings)
    lanes = lay_out(graph, inferred, [name for finding in findings for name in finding.nodes])
    inputs = len(graph.inputs)
    row_of = {row.name: place for place, row in reversed([*enumerate(lanes.rows)][inputs:])}
    named, default = _states(result)
    states = ["input"] * inputs + [named.get(row.name, default) for row in lanes.rows[inputs:]]
    if isinstance(result, DiffResult):
        errors = [
            (layer.node, math.inf if layer.error is None else layer.error)
            for layer in result.layers
        ]
    by_row = {row_of[name]: error for name, error in errors if name in row_of}
    rewrites = [*result.rewrites, *result.declined] if isinstance(result, BuildResult) else []
    fault = result.first if isinstance(result, DiffResult) else None
    int8 = result.int8 if isinstance(result, BuildResult) else None
    tolerance = result.comparisons[-1].tolerance if result.comparisons else None
    page = _TEMPLATES.get_template("page.html").render(
        title=source.name,
        version=__version__,
        ok=result.ok,
        headline=headline(result),
        notices=result.notices,
        tables=[[line.plain for line in lines] for lines in _tables(result)],
        findings=findings,
        pictures=pictures,
        fault=fault,
        fault_lines=fault_lines(fault) if fault else [],
        unmatched=unmatched_lines(result) if isinstance(result, DiffResult) else [],
        rewrites=[
            (
                group[0],
                what_it_does(group[0]),
                [*dict.fromkeys(n for r in group for n in r.nodes[:1])],
            )
            for group in grouped_rewrites(rewrites)
        ],
        rewritten={name for rewrite in rewrites if not rewrite.declined for name in rewrite.nodes},
        lanes=lanes,
        tries=error_against_time(int8.tried if int8 else ()),
        row_height=ROW,
        row_of=row_of,
        states=states,
        stretches=[(state, len([*run])) for state, run in groupby(states)],
        legend=[(key, words, n) for key, words in _STATES.items() if (n := Counter(states)[key])],
        words=_STATES,
        errors={
            row: show_error(error if error < math.inf else None) for row, error in by_row.items()
        },
        plot=plot(by_row, len(lanes.rows), tolerance) if by_row else None,
        tapped=isinstance(result, BuildResult),
    )
    with whole_file(path) as file:
        file.write_text(page, encoding="utf-8", errors="replace")


def sweep_page(result: SweepResult) -> str:
    return _TEMPLATES.get_template("sweep.html").render(
        ok=result.ok,
        headline=sweep_headline(result),
        version=__version__,
        header=SWEEP_HEADER,
        rows=[(row, sweep_cells(row)[:-1]) for row in result.rows],
    )


def _states(result: CheckResult | DiffResult) -> tuple[dict[str, str], str]:
    """Of the nodes that the result names, and of all others."""
    mildest_first = sorted(result.findings, key=lambda finding: SEVERITY[finding.verdict])
    states: dict[str, str] = {
        name: finding.verdict for finding in mildest_first for name in finding.nodes
    }
    if isinstance(result, DiffResult):
        states |= {layer.node: layer.status for layer in result.layers}
        return states | dict.fromkeys(result.first.nodes if result.first else (), "fault"), "none"
    if isinstance(result, AllTargetsResult):
        return states, "unknown"
    for part in result.parts if isinstance(result, BuildResult) else ():
        states = dict.fromkeys(part.nodes, _DEVICES.get(part.device, "npu")) | states
    return states, _DEVICES.get(result.target, "npu")


def _tables(result: CheckResult | DiffResult) -> list[list[Text]]:
    tables = [*map(comparison_lines, result.comparisons)]
    if isinstance(result, AllTargetsResult):
        tables.append(target_lines(result))
    if isinstance(result, BuildResult | DiffResult) and result.metrics:
        tables.append(metric_lines(result.metrics))
    if isinstance(result, BuildResult):
        tables += [domain_lines(result.domain)] if result.domain else []
        tables += [[*int8_lines(result.int8)]] if result.int8 else []
        tables += [tuning_lines(result.tuning)] if result.tuning else []
        tables += [estimate_lines(result.estimate, _SLOWEST_LAYERS)] if result.estimate else []
    return tables

"""Results as lines of styled text. Users' names are never read as markup."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence

from rich.filesize import decimal
from rich.text import Text

from npufit.report.cells import printable, some_names, table
from npufit.report.comparisons import comparison_lines, metric_lines
from npufit.report.groups import grouped_findings, grouped_rewrites, what_it_does
from npufit.report.headline import count, fitness, headline, tally
from npufit.report.layers import first_lines, layer_paragraphs
from npufit.report.speed import bench_paragraphs, estimate_lines, tuning_lines
from npufit.results import (
    AllTargetsResult,
    BuildResult,
    CheckResult,
    Cost,
    DiffResult,
    ExplainResult,
    ExportResult,
    Finding,
    FixResult,
    Int8,
    Outcome,
    ProbeResult,
    QuantizeResult,
    ReduceResult,
    Result,
    Rewrite,
    RunResult,
    RuntimeResult,
    SdkResult,
    StripResult,
    TargetsResult,
    VerifyResult,
)
from npufit.tensors.spec import show_shape
from npufit.timings import BenchResult

_COLOURS = {"cpu": "yellow", "refused": "red", "wrong": "red", "risk": "magenta", "unknown": "cyan"}
_SLOWEST_LAYERS = 3
_KEPT = {
    "mixed ranges": "so that parts of unlike ranges keep scales of their own",
    "sensitive": "as rounding there harms the outputs most",
}


def lines(result: Result) -> Iterator[Text]:
    """Paragraphs with an empty line between them, and the outcome last."""
    if isinstance(result, TargetsResult):
        yield from table(_target_rows(result))
    elif isinstance(result, ExplainResult):
        yield from _explanations(result)
    elif isinstance(result, RuntimeResult):
        name = printable(result.output.name)
        yield Text(f"Wrote {printable(str(result.output))}. On a board: python3 {name} verify DIR")
    elif isinstance(result, ExportResult):
        yield from _next_steps(result)
    elif isinstance(result, SdkResult):
        yield from table(_sdk_rows(result))
    else:
        for paragraph in _paragraphs(result):
            yield from [*paragraph, Text()] if paragraph else []
        yield outcome(result)


def outcome(result: Outcome) -> Text:
    return Text(printable(headline(result)), "bold green" if result.ok else "bold red")


def _paragraphs(result: Outcome) -> Iterator[list[Text]]:
    if isinstance(result, ProbeResult):
        return
    if isinstance(result, AllTargetsResult):
        yield target_lines(result)
    if isinstance(result, FixResult | BuildResult):
        yield list(_rewrites([*result.rewrites, *result.declined]))
    if isinstance(result, BuildResult):
        yield table(
            [
                [each.file, each.device, count(len(each.nodes), "node"), some_names(each.nodes)]
                for each in result.parts
            ]
        )
        yield [
            Text(f"in {result.bundle}, run: {printable(each)}")
            for each in result.commands
            if result.bundle
        ]
    if isinstance(result, BuildResult) and result.tuning:
        yield tuning_lines(result.tuning)
    if isinstance(result, BuildResult) and result.estimate:
        yield estimate_lines(result.estimate, _SLOWEST_LAYERS)
    if isinstance(result, BenchResult):
        yield from bench_paragraphs(result)
    if isinstance(result, StripResult):
        yield table(list(_integer_rows(result)))
    if isinstance(result, BuildResult | QuantizeResult) and result.int8:
        yield list(int8_lines(result.int8))
    if isinstance(result, DiffResult):
        yield from layer_paragraphs(result)
    if isinstance(result, CheckResult | DiffResult | QuantizeResult | ReduceResult | StripResult):
        yield from _findings(result.findings)
    if isinstance(result, RunResult):
        yield table(
            [
                [name, str(each.dtype), show_shape(each.shape)]
                for name, each in result.outputs.items()
            ]
        )
    elif not isinstance(result, BenchResult | ReduceResult):
        yield from map(comparison_lines, result.comparisons)
    if isinstance(result, VerifyResult) and result.first:
        yield first_lines(result.first)
    if isinstance(result, BuildResult | DiffResult | QuantizeResult):
        yield metric_lines(result.metrics)
    yield [Text.assemble(("note: ", "dim"), printable(notice)) for notice in result.notices]


def int8_lines(report: Int8) -> Iterator[Text]:
    samples = count(report.calibration_samples, "sample")
    yield Text.assemble(("int8 ", "bold"), f"  calibrated by {report.method} on {samples}")
    rows = [
        [
            f"       tried {each.method}",
            f"{count(each.kept_nodes, 'node')} kept" if each.kept_nodes else "",
            "refused" if each.error is None else f"error {each.error:.2g}",
        ]
        for each in report.tried
    ]
    yield from table(rows) if len(rows) > 1 else ()
    for each in report.kept:
        yield Text.assemble(("kept ", "bold yellow"), "  ", (some_names(each.nodes), "bold"))
        cost = f"{each.operations:.1%} of the operations"
        yield Text(f"       in {each.precision}, {_KEPT[each.reason]}; that is {cost}")


def _next_steps(result: ExportResult) -> Iterator[Text]:
    yield from (Text.assemble(("note: ", "dim"), printable(each)) for each in result.notices)
    header, folder = printable(str(result.header)), printable(shlex.quote(str(result.output)))
    yield Text(f"Wrote a C project; its calls are in {header}. Build it, and run its check:")
    options = "".join(f" -D{each}=FOLDER" for each in result.variables)
    yield Text(f"  cd {folder} && cmake -B build{options} && cmake --build build && build/verify")


def _integer_rows(result: StripResult) -> Iterator[list[str]]:
    for side, tensors in (("input", result.inputs), ("output", result.outputs)):
        for name, each in tensors.items():
            scales = (
                f"scale {each.scale:.6g}" if isinstance(each.scale, float) else "scales by place"
            )
            yield [side, name, each.dtype, show_shape(each.shape), scales]


def _rewrites(rewrites: Sequence[Rewrite]) -> Iterator[Text]:
    for group in grouped_rewrites(rewrites):
        code, declined = group[0].code, group[0].declined
        label = ("left ", "bold yellow") if declined else ("fixed", "bold green")
        nodes = some_names([name for each in group for name in each.nodes[:1]])
        yield Text.assemble(label, f"  {code}  ", (nodes, "bold"))
        yield Text(f"       {what_it_does(group[0])}")
        if not declined and not group[0].exact:
            ends = [end for each in group for end in each.valid_range or ()]
            span = f" on [{min(ends):.3g}, {max(ends):.3g}]" if ends else ""
            error = max(each.error or 0 for each in group)
            yield Text(f"       approximate: error {error:.2g} of the result's range{span}")
        if declined == "cost" or (not declined and group[0].cures == "cpu"):
            before = _price([each.cost_before for each in group])
            after = _price([each.cost_after for each in group])
            yield Text(f"       estimate: from {before} to {after}", "dim")


def _price(costs: Sequence[Cost]) -> str:
    operations = sum(each.operations for each in costs)
    moved = decimal(sum(each.bytes for each in costs))
    trips = count(sum(each.cpu_round_trips for each in costs), "CPU round trip")
    return f"({operations:,} operations, {moved}, {trips})"


def _explanations(result: ExplainResult) -> list[Text]:
    rows = table([[each.code, each.kind, each.summary] for each in result.codes])
    if len(rows) > 1:
        return rows
    return [*rows, Text(), Text(textwrap.fill(result.codes[0].text, 88))]


def target_lines(result: AllTargetsResult) -> list[Text]:
    def curable(each: CheckResult) -> str:
        cures = [(found.fix or "").startswith("`npufit fix`") for found in each.findings]
        return f"`npufit fix` has a cure for {sum(cures)} of them" if any(cures) else ""

    return table(
        [
            [
                each.target,
                fitness(each),
                tally(each.findings),
                curable(each),
            ]
            for each in result.targets
        ]
    )


def _findings(findings: Sequence[Finding]) -> Iterator[list[Text]]:
    for finding in grouped_findings(findings):
        place = some_names(finding.nodes) or "the whole model"
        operator = f" ({printable(finding.operator)})" if finding.operator else ""
        indent = " " * (len(finding.verdict) + 2)
        verdict = (finding.verdict, f"bold {_COLOURS[finding.verdict]}")
        yield [
            Text.assemble(verdict, f"  {finding.code}  ", (place, "bold"), operator),
            Text(indent + printable(finding.message)),
            Text(f"{indent}fix: {printable(str(finding.fix))}"),
        ]


def _target_rows(result: TargetsResult) -> list[list[str]]:
    return [["target", "precisions", "toolchain", ""]] + [
        [
            each.name,
            ", ".join(each.precisions),
            f"{each.toolchain} {each.installed or '(not installed)'}",
            each.description,
        ]
        for each in result.targets
    ]


def _sdk_rows(result: SdkResult) -> list[list[str]]:
    return [
        [
            each.name,
            each.version,
            f"installed: {each.python}" if each.installed else "not installed",
        ]
        for each in result.sdks
    ]

"""Results as lines of styled text. Users' names are never read as markup."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence

from rich.text import Text

from npufit.listings import ExplainResult, ExportResult, RuntimeResult, SdkResult, TargetsResult
from npufit.report.brief import brief_paragraphs, how_quantized
from npufit.report.cells import printable, some_names, table
from npufit.report.comparisons import comparison_lines, metric_lines
from npufit.report.domain import domain_lines
from npufit.report.findings import finding_lines, rewrite_lines
from npufit.report.groups import grouped_findings
from npufit.report.headline import count, fitness, headline, tally
from npufit.report.layers import first_lines, layer_paragraphs
from npufit.report.marks import prediction_lines
from npufit.report.speed import bench_paragraphs, estimate_lines, tuning_lines
from npufit.report.sweep import sweep_lines
from npufit.results import (
    AllTargetsResult,
    BuildResult,
    CheckResult,
    DiffResult,
    FixResult,
    Int8,
    Outcome,
    PredictResult,
    ProbeResult,
    QuantizeResult,
    ReduceResult,
    Result,
    RunResult,
    StripResult,
    SweepResult,
    VerifyResult,
)
from npufit.tensors.spec import show_shape
from npufit.timings import BenchResult

_SLOWEST_LAYERS, _LINES_ON_A_SCREEN = 3, 30
_KEPT = {
    "mixed ranges": "so that values with different ranges keep their own scales",
    "sensitive": "as rounding there harms the outputs most",
    "speed": "as int8 would be no faster there",
}


def lines(result: Result | SweepResult, *, verbose: bool = False) -> Iterator[Text]:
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
    elif isinstance(result, PredictResult):
        yield from (Text(printable(line)) for line in prediction_lines(result))
    elif isinstance(result, SdkResult):
        yield from table(_sdk_rows(result))
    elif isinstance(result, SweepResult):
        yield from sweep_lines(result)
    else:
        yield from _report(result, verbose=verbose)


def _report(result: Outcome, *, verbose: bool) -> list[Text]:
    notes = [Text.assemble(("note: ", "dim"), printable(note)) for note in _notes(result)]
    shown = _joined([*_paragraphs(result), notes])
    is_long = len(shown) > _LINES_ON_A_SCREEN and not isinstance(result, AllTargetsResult)
    if is_long and not verbose and isinstance(result, CheckResult | QuantizeResult):
        page = f", and so does {result.report}" if isinstance(result, BuildResult) else ""
        summary = f"This is a summary. --verbose shows everything{page}."
        shown = _joined([*brief_paragraphs(result), [*notes, Text(printable(summary), "dim")]])
    return [*shown, outcome(result)]


def _notes(result: Outcome) -> list[str]:
    commands = result.commands if isinstance(result, BuildResult) and result.bundle else ()
    return [
        *getattr(result, "notices", ()),
        *(f"in the bundle's folder, run: {command}" for command in commands),
    ]


def _joined(paragraphs: Sequence[list[Text]]) -> list[Text]:
    return [line for paragraph in paragraphs if paragraph for line in (*paragraph, Text())]


def outcome(result: Outcome) -> Text:
    return Text(printable(headline(result)), "bold green" if result.ok else "bold red")


def _paragraphs(result: Outcome) -> Iterator[list[Text]]:
    if isinstance(result, AllTargetsResult):
        yield target_lines(result)
    if isinstance(result, FixResult | BuildResult):
        yield list(rewrite_lines([*result.rewrites, *result.declined]))
    if isinstance(result, BuildResult):
        yield table(
            [
                [part.file, part.device, count(len(part.nodes), "node"), some_names(part.nodes)]
                for part in result.parts
            ]
        )
        yield domain_lines(result.domain) if result.bundle else []
        yield tuning_lines(result.tuning) if result.tuning else []
        yield estimate_lines(result.estimate, _SLOWEST_LAYERS) if result.estimate else []
    if isinstance(result, BenchResult):
        yield from bench_paragraphs(result)
    if isinstance(result, StripResult):
        yield table(list(_integer_rows(result)))
    if isinstance(result, BuildResult | QuantizeResult) and result.int8:
        yield list(int8_lines(result.int8))
    if isinstance(result, DiffResult):
        yield from layer_paragraphs(result)
    if isinstance(result, CheckResult | DiffResult | QuantizeResult | ReduceResult | StripResult):
        yield from (finding_lines([finding]) for finding in grouped_findings(result.findings))
    if isinstance(result, RunResult):
        yield table(
            [
                [name, str(array.dtype), show_shape(array.shape)]
                for name, array in result.outputs.items()
            ]
        )
    elif not isinstance(result, BenchResult | ProbeResult | ReduceResult):
        yield from map(comparison_lines, result.comparisons)
    if isinstance(result, VerifyResult) and result.first:
        yield first_lines(result.first)
    if isinstance(result, BuildResult | DiffResult | QuantizeResult):
        yield metric_lines(result.metrics)


def int8_lines(report: Int8) -> Iterator[Text]:
    yield Text.assemble(("int8 ", "bold"), f"  {how_quantized(report)}")
    rows = [
        [
            "       tried weights alone"
            if trial.form == "weights"
            else f"       tried {trial.method}",
            "" if trial.form in ("standard", "weights") else f"form {trial.form!r}",
            f"{count(trial.kept_nodes, 'node')} kept" if trial.kept_nodes else "",
            "refused" if trial.error is None else f"error {trial.error:.2g}",
            f"estimated {trial.estimated_seconds * 1e3:.3g} ms" if trial.estimated_seconds else "",
        ]
        for trial in report.tried
    ]
    yield from table(rows) if len(rows) > 1 else ()
    for kept in report.kept:
        yield Text.assemble(("kept ", "bold yellow"), "  ", (some_names(kept.nodes), "bold"))
        cost = f"{kept.operations:.1%} of the operations"
        yield Text(f"       in {kept.precision}, {_KEPT[kept.reason]}; that is {cost}")


def _next_steps(result: ExportResult) -> Iterator[Text]:
    yield from (Text.assemble(("note: ", "dim"), printable(notice)) for notice in result.notices)
    header, folder = printable(str(result.header)), printable(shlex.quote(str(result.output)))
    wrote = f"Wrote a C project; its calls are in {header}."
    options = "".join(f" -D{variable}=FOLDER" for variable in result.variables)
    if result.preset:  # a PC has no NPU, and many boards have no compiler
        preset = f"--preset {result.preset}"
        yield Text(f"{wrote} Build it for the board:")
        yield Text(f"  cd {folder} && cmake {preset}{options} && cmake --build {preset}")
        yield Text(f"Copy build-{result.preset}/install to the board, and run ./verify in it.")
        yield Text("Its README.md has the compiler that this needs, and the other ways to build.")
        return
    yield Text(f"{wrote} Build it, and run its check:")
    yield Text(f"  cd {folder} && cmake -B build{options} && cmake --build build && build/verify")
    if result.predicts:
        yield Text("Then try it on a picture:\n  build/predict model PICTURE --draw drawn")
    yield Text("Its README.md says how to build it for a board.")


def _integer_rows(result: StripResult) -> Iterator[list[str]]:
    for side, tensors in (("input", result.inputs), ("output", result.outputs)):
        for name, tensor in tensors.items():
            scales = (
                f"scale {tensor.scale:.6g}"
                if isinstance(tensor.scale, float)
                else "scales by place"
            )
            yield [side, name, tensor.dtype, show_shape(tensor.shape), scales]


def _explanations(result: ExplainResult) -> list[Text]:
    rows = table([[entry.code, entry.kind, entry.summary] for entry in result.codes])
    if len(rows) > 1:
        return rows
    return [*rows, Text(), Text(textwrap.fill(result.codes[0].text, 88))]


def target_lines(result: AllTargetsResult) -> list[Text]:
    rows = []
    for checked in result.targets:
        fixable = sum(finding.fixed_by == "fix" for finding in checked.findings)
        fixes = f"`npufit fix` can fix {fixable} of them" if fixable else ""
        rows.append([checked.target, fitness(checked), tally(checked.findings), fixes])
    return table(rows)


def _target_rows(result: TargetsResult) -> list[list[str]]:
    return [["target", "precisions", "toolchain", ""]] + [
        [
            target.name,
            ", ".join(target.precisions),
            f"{target.toolchain} {target.installed or '(not installed)'}",
            target.description,
        ]
        for target in result.targets
    ]


def _sdk_rows(result: SdkResult) -> list[list[str]]:
    return [
        [
            sdk.name,
            sdk.version,
            f"installed: {sdk.python}" if sdk.installed else "not installed",
        ]
        for sdk in result.sdks
    ]

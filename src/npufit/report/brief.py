"""What a command prints of a large result without --verbose, so that it fits on a screen."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from npufit.report.cells import some_names, table
from npufit.report.comparisons import comparison_lines, metric_lines
from npufit.report.domain import domain_lines
from npufit.report.findings import finding_lines, rewrite_title
from npufit.report.groups import grouped_rewrites, like_findings, what_it_does
from npufit.report.headline import count
from npufit.report.speed import estimate_lines, tuning_lines
from npufit.results import BuildResult, CheckResult, FixResult, Int8, QuantizeResult

# How many of each kind. The findings are all that `check` has to say, so it shows more.
_MOST, _MOST_CHECKED = 3, 8


def brief_paragraphs(result: CheckResult | QuantizeResult) -> Iterator[list[Text]]:
    built = result if isinstance(result, BuildResult) else None
    if isinstance(result, FixResult | BuildResult):
        groups = sorted(
            grouped_rewrites(result.rewrites), key=lambda group: (group[0].exact, -len(group))
        )
        shown = (rewrite_title(group, f": {what_it_does(group[0])}", 1) for group in groups[:_MOST])
        yield [*shown, *_more(groups, _MOST, "other rule")]
    if built:
        yield _parts(built)
        yield domain_lines(built.domain) if built.bundle else []
        yield tuning_lines(built.tuning)[: 1 + _MOST] if built.tuning else []
        yield estimate_lines(built.estimate, 0) if built.estimate else []
    if isinstance(result, BuildResult | QuantizeResult) and result.int8:
        yield [_int8(result.int8)]
    found = like_findings(
        result.findings, built.estimate.layers if built and built.estimate else ()
    )
    most = _MOST_CHECKED if type(result) is CheckResult else _MOST
    yield [
        *(line for group in found[:most] for line in finding_lines(group)),
        *_more(found, most, "other finding"),
    ]
    if result.comparisons:
        differing = (comparison for comparison in result.comparisons if not comparison.agrees)
        yield comparison_lines(next(differing, result.comparisons[-1]), _MOST)
    if isinstance(result, BuildResult | QuantizeResult):
        yield metric_lines(result.metrics)


def _more(things: Sequence[object], shown: int, noun: str) -> list[Text]:
    return [Text(f"and {count(len(things) - shown, noun)}", "dim")] if things[shown:] else []


def _parts(result: BuildResult) -> list[Text]:
    rows = []
    for device in dict.fromkeys(part.device for part in result.parts):
        parts = [part for part in result.parts if part.device == device]
        nodes = [node for part in parts for node in part.nodes]
        counts = count(len(parts), "part"), count(len(nodes), "node")
        rows.append([device, *counts, some_names(nodes)])
    return table(rows)


def how_quantized(report: Int8) -> str:
    if report.form == "weights":
        return "only the weights are in int8"
    samples = count(report.calibration_samples, "sample")
    form = "" if report.form == "standard" else f", in the form {report.form!r}"
    return f"calibrated by the method {report.method!r} on {samples}{form}"


def _int8(report: Int8) -> Text:
    said = f"  {how_quantized(report)}"
    if kept := [name for layers in report.kept for name in layers.nodes]:
        precisions = " or ".join(dict.fromkeys(layers.precision for layers in report.kept))
        share = sum(layers.operations for layers in report.kept)
        said += f"; kept in {precisions} ({share:.1%} of the operations): {some_names(kept)}"
    return Text.assemble(("int8 ", "bold"), said)

"""Results as lines of styled text. Users' names are never read as markup."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from npufit.report.headline import count, headline
from npufit.results import (
    SEVERITY,
    BuildResult,
    CheckResult,
    Comparison,
    Finding,
    FixResult,
    Result,
    Rewrite,
    RunResult,
    SdkResult,
    TargetsResult,
    VerifyResult,
)
from npufit.tensors.spec import show_shape

_COLOURS = {"cpu": "yellow", "refused": "red", "wrong": "red", "risk": "magenta", "unknown": "cyan"}
_PLACES = {
    "onnxruntime": "in onnxruntime",
    "simulator": "in the simulator",
    "board": "on this board",
}
_MOST_NAMES = 4


def lines(result: Result) -> Iterator[Text]:
    """Paragraphs with an empty line between them, and the outcome last."""
    if isinstance(result, TargetsResult):
        yield from _table(_target_rows(result))
    elif isinstance(result, SdkResult):
        yield from _table(_sdk_rows(result))
    else:
        for paragraph in _paragraphs(result):
            yield from [*paragraph, Text()] if paragraph else []
        yield outcome(result)


def outcome(result: CheckResult | RunResult | VerifyResult) -> Text:
    return Text(_printable(headline(result)), "bold green" if result.ok else "bold red")


def _paragraphs(result: CheckResult | RunResult | VerifyResult) -> Iterator[list[Text]]:
    if isinstance(result, FixResult | BuildResult):
        yield list(_rewrites(result.rewrites))
    if isinstance(result, CheckResult):
        yield from _findings(result.findings)
    if isinstance(result, RunResult):
        yield _table(
            [
                [name, str(each.dtype), show_shape(each.shape)]
                for name, each in result.outputs.items()
            ]
        )
    else:
        yield from map(_comparison, result.comparisons)
    yield [Text.assemble(("note: ", "dim"), _printable(notice)) for notice in result.notices]


def _printable(text: str) -> str:
    """Control characters in a node's name must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _names(names: Sequence[str]) -> str:
    unique = list(dict.fromkeys(names))
    rest = len(unique) - _MOST_NAMES
    return _printable(", ".join(unique[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else ""))


def _rewrites(rewrites: Sequence[Rewrite]) -> Iterator[Text]:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for rewrite in rewrites:
        groups[rewrite.code, rewrite.description] += rewrite.nodes[:1]
    for (code, description), nodes in groups.items():
        yield Text.assemble(("fixed", "bold green"), f"  {code}  ", (_names(nodes), "bold"))
        yield Text(f"       npufit {description}")


def _findings(findings: Sequence[Finding]) -> Iterator[list[Text]]:
    """The worst first. Those that differ only in their nodes stand once."""
    groups: dict[Finding, list[str]] = defaultdict(list)
    for finding in sorted(findings, key=lambda each: -SEVERITY[each.verdict]):
        groups[replace(finding, nodes=())] += finding.nodes
    for finding, nodes in groups.items():
        place = _names(nodes) or "the whole model"
        operator = f" ({_printable(finding.operator)})" if finding.operator else ""
        indent = " " * (len(finding.verdict) + 2)
        verdict = (finding.verdict, f"bold {_COLOURS[finding.verdict]}")
        yield [
            Text.assemble(verdict, f"  {finding.code}  ", (place, "bold"), operator),
            Text(indent + _printable(finding.message)),
            Text(f"{indent}fix: {finding.fix or 'none known'}"),
        ]


def _comparison(comparison: Comparison) -> list[Text]:
    title = (
        f"against the original, {_PLACES[comparison.engine]} "
        f"({count(comparison.samples, 'sample')}, tolerance {comparison.tolerance:g}):"
    )
    rows = _table(
        [
            [
                f"  {output.name}",
                "agrees" if output.agrees else "DIFFERS",
                "" if output.error is None else f"error {output.error:.2g}",
                output.detail or "",
            ]
            for output in comparison.outputs
        ]
    )
    for row, output in zip(rows, comparison.outputs, strict=True):
        row.style = "" if output.agrees else "red"
    return [Text(title), *rows]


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


def _table(rows: list[list[str]]) -> list[Text]:
    rows = [list(map(_printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [Text("  ".join(map(set_cell_size, row, widths)).rstrip()) for row in rows]

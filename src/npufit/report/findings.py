"""Findings and rewrites as lines of styled text."""

from collections.abc import Iterator, Sequence

from rich.filesize import decimal
from rich.text import Text

from npufit.report.cells import MOST_NAMES, printable, show_time, some_names
from npufit.report.groups import grouped_rewrites, what_it_does
from npufit.report.headline import count
from npufit.results import Cost, Finding, Rewrite

_COLOURS = {"cpu": "yellow", "refused": "red", "wrong": "red", "risk": "magenta", "unknown": "cyan"}
_COLOURS["slow"] = _COLOURS["cpu"]


def finding_lines(group: Sequence[Finding]) -> list[Text]:
    """The first stands for the others, which have its code and operator."""
    finding, nodes = group[0], [name for member in group for name in member.nodes]
    place = some_names(nodes) or "the whole model"
    operator = f" ({printable(finding.operator)})" if finding.operator else ""
    indent = " " * (len(finding.verdict) + 2)
    verdict = (finding.verdict, f"bold {_COLOURS[finding.verdict]}")
    example = "for the first of these nodes: " * bool(group[1:] and finding.nodes)
    return [
        Text.assemble(verdict, f"  {finding.code}  ", (place, "bold"), operator),
        Text(indent + example + printable(finding.message)),
        Text(f"{indent}fix: {printable(str(finding.fix))}"),
    ]


def rewrite_title(group: Sequence[Rewrite], rest: str = "", most: int = MOST_NAMES) -> Text:
    label = ("left ", "bold yellow") if group[0].declined else ("fixed", "bold green")
    nodes = some_names([name for rewrite in group for name in rewrite.nodes[:1]], most)
    inexact = " (approximate)" * bool(rest and not group[0].exact)
    return Text.assemble(label, f"  {group[0].code}  ", (nodes, "bold"), rest, inexact)


def rewrite_lines(rewrites: Sequence[Rewrite]) -> Iterator[Text]:
    for group in grouped_rewrites(rewrites):
        declined = group[0].declined
        yield rewrite_title(group)
        yield Text(f"       {what_it_does(group[0])}")
        if not declined and not group[0].exact:
            ends = [end for rewrite in group for end in rewrite.valid_range or ()]
            span = f" on [{min(ends):.3g}, {max(ends):.3g}]" if ends else ""
            error = max(rewrite.error or 0 for rewrite in group)
            yield Text(f"       approximate: error {error:.2g} of the result's range{span}")
        if declined == "cost" or (not declined and group[0].cures == "cpu"):
            before = _price([rewrite.cost_before for rewrite in group])
            after = _price([rewrite.cost_after for rewrite in group])
            yield Text(f"       estimate: from {before} to {after}", "dim")
        elif not declined and group[0].cures == "slow":
            before = show_time(sum(rewrite.cost_before.seconds for rewrite in group))
            after = show_time(sum(rewrite.cost_after.seconds for rewrite in group))
            yield Text(f"       by the compiler's figures: from {before} to {after}", "dim")


def _price(costs: Sequence[Cost]) -> str:
    operations = sum(cost.operations for cost in costs)
    moved = decimal(sum(cost.bytes for cost in costs))
    trips = count(sum(cost.cpu_round_trips for cost in costs), "CPU round trip")
    return f"({operations:,} operations, {moved}, {trips})"

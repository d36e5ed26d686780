"""Findings and rewrites as every report groups them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from npufit.codes import OWN_PART
from npufit.results import SEVERITY, Finding, Rewrite
from npufit.timings import LayerEstimate

_DECLINED = {
    "cost": "that would cost more than it saves",
    "compiler": "the compiler did no better with it",
    "comparison": "with it, the model's answers differed from the original's",
}


def grouped_findings(findings: Iterable[Finding]) -> list[Finding]:
    """The worst first, each with a fix. Those that differ only in their nodes stand once."""
    groups: dict[Finding, list[str]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: -SEVERITY[finding.verdict]):
        none = "none is needed" if finding.code == OWN_PART else "none known"
        advice = finding.fix or f"{none}; `npufit explain {finding.code}` says more"
        groups[replace(finding, nodes=(), fix=advice)] += finding.nodes
    return [
        replace(finding, nodes=tuple(dict.fromkeys(nodes))) for finding, nodes in groups.items()
    ]


def like_findings(
    findings: Iterable[Finding], layers: Sequence[LayerEstimate] = ()
) -> list[list[Finding]]:
    """Groups of one code and operator: the worst first, and among those the slowest."""
    groups: dict[object, list[Finding]] = defaultdict(list)
    for finding in grouped_findings(findings):
        groups[finding.verdict, finding.code, finding.operator].append(finding)

    def cost(group: Sequence[Finding]) -> tuple[int, float, int]:
        nodes = {name for finding in group for name in finding.nodes}
        slow = (layer for layer in layers if layer.device != "npu" and nodes & {*layer.nodes})
        return SEVERITY[group[0].verdict], sum(layer.seconds for layer in slow), len(nodes)

    ordered = (
        sorted(group, key=lambda finding: cost([finding]), reverse=True)
        for group in groups.values()
    )
    return sorted(ordered, key=cost, reverse=True)


def grouped_rewrites(rewrites: Iterable[Rewrite]) -> list[list[Rewrite]]:
    groups: dict[tuple[str, str | None], list[Rewrite]] = defaultdict(list)
    for rewrite in rewrites:
        groups[rewrite.code, rewrite.declined].append(rewrite)
    return list(groups.values())


def what_it_does(rewrite: Rewrite) -> str:
    if rewrite.declined:
        return f"the rule {rewrite.description}, but here {_DECLINED[rewrite.declined]}"
    return f"npufit {rewrite.description}"

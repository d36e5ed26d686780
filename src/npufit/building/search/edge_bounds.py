"""From the edge samples that a build gets wrong, to the domain that keeps them out."""

import math
from collections.abc import Iterator

from npufit.bounds import Bounds
from npufit.building.search.edge_check import EdgeFault, EdgeResults
from npufit.building.search.integers import WIDER_SAMPLE
from npufit.codes import AT_AN_EDGE
from npufit.graph.lineage import origins
from npufit.precisions import PRECISIONS
from npufit.reference.edge_answers import Edges
from npufit.results import Finding
from npufit.runtime.domain import Domain, intersection

# New data passes the peak of the samples now and then, so a domain has at least this much room.
_LEAST_ROOM = 1.25
# In int8 it has as much as the samples' own peaks differ, up to this. One cut value does no harm.
_MOST_ROOM_IN_INT8 = 2.0
# With no edge that was right in between, a bound lies this far from the one that was wrong.
_AWAY = 8.0


def edge_domain(results: EdgeResults, edges: Edges, precision: str) -> tuple[Domain, list[Finding]]:
    """And a finding for each fault that no bound keeps out."""
    domains, findings = [], []
    for fault in sorted(results.faults, key=lambda fault: fault.edge.peak):
        if bounds := _bounds(fault, results, edges, precision):
            domains.append({fault.edge.input: bounds})
        else:
            findings.append(as_finding(fault, precision))
    return intersection(*domains), list(dict.fromkeys(findings))


def _bounds(fault: EdgeFault, results: EdgeResults, edges: Edges, precision: str) -> Bounds | None:
    edge, reason = fault.edge, _reason(fault, precision)
    quietest, loudest, lowest = edges.seen[edge.input]
    right = [*_right_peaks(fault, results)]
    if edge.kind == "loud":
        below = max((peak for peak in right if peak < edge.peak), default=edge.peak / _AWAY)
        varies = min(loudest / (quietest or 1e-30), _MOST_ROOM_IN_INT8)
        varies *= PRECISIONS[precision].is_integer
        bound = _rounded(max(below, max(varies, _LEAST_ROOM) * loudest))
        bound = bound if edge.input in edges.floats else round(max(below, loudest))
        # A mask that comes as an input holds huge fills, and the samples have shown them right.
        return Bounds(-bound if lowest >= -bound else None, bound, reason=reason)
    if edge.kind == "negative":
        return Bounds(min=-_rounded((_LEAST_ROOM - 1) * loudest), reason=reason)
    if edge.kind != "quiet" or quietest <= edge.peak:
        return None
    if edge.input not in edges.floats:
        return Bounds(least_peak=1, reason=reason)
    above = min((peak for peak in right if peak > edge.peak), default=math.inf)
    bound = min(above, max(_AWAY * edge.peak, quietest / _AWAY**3), quietest / _LEAST_ROOM)
    silent = any(f.edge.kind == "quiet" and not f.edge.peak for f in results.faults)
    return Bounds(least_peak=_rounded(bound), reason=reason, or_zeros=not silent)


def _right_peaks(fault: EdgeFault, results: EdgeResults) -> Iterator[float]:
    """Of the like edges. Where the build is at fault, what the imitation passed shows nothing."""
    for edge in results.built if fault.in_the_build else results.passed:
        if (edge.kind, edge.input) == (fault.edge.kind, fault.edge.input):
            yield edge.peak


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")


def _reason(fault: EdgeFault, precision: str) -> str:
    """It follows "takes only values from -8 to 8:"."""
    quiet = "smaller values" if fault.edge.peak else "only zeros"
    size = {"loud": "larger values", "negative": "negative values"}.get(fault.edge.kind, quiet)
    where = f", at {origins(*fault.nodes)[0]!r}" if origins(*fault.nodes) else ""
    fix = f"; {WIDER_SAMPLE}" * (PRECISIONS[precision].is_integer or fault.edge.ordinary)
    return f"with {size} the answer goes wrong in {precision}{where}{fix}"


def as_finding(fault: EdgeFault, precision: str) -> Finding:
    where = "the build" if fault.in_the_build else f"an imitation of {precision}"
    return Finding(
        AT_AN_EDGE,
        "risk",
        origins(*fault.nodes),
        f"with {fault.edge.words}, the output {fault.reason} in {where}",
        "if your data holds that, add such a sample to --inputs",
        source="simulator" if fault.in_the_build else "onnxruntime",
    )

"""Holding nodes against a profile."""

from collections import defaultdict
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from npufit.model.graph import is_constant, operator_of, reads
from npufit.model.lineage import origins
from npufit.profiles.measures import MEASURES, Quantity
from npufit.profiles.patterns import PATTERNS
from npufit.profiles.schema import Limit, Profile
from npufit.results import Finding, Verdict

OPERATOR_CODES: dict[Verdict, str] = {"cpu": "NF101", "refused": "NF102", "unknown": "NF103"}
CODES = (
    *OPERATOR_CODES.values(),
    *(measure.code for measure in MEASURES.values()),
    *(pattern.code for pattern in PATTERNS.values()),
)
_CONSEQUENCES = {
    "cpu": "runs that on the CPU",
    "refused": "does not build that",
    "wrong": "builds that with wrong answers and no warning",
    "risk": "may give other answers for that",
}
_STANDARD_DOMAINS = ("", "ai.onnx.ml")
_ANY_OPERATOR = ""


class Assessor:
    """`conditions` says under what the profile's facts were found, as "toolkit 1.2, fp16"."""

    def __init__(self, profile: Profile, conditions: str) -> None:
        self._profile = profile
        self._conditions = conditions
        self._limits: dict[str, list[Limit]] = defaultdict(list)
        for limit in profile.limits.values():
            for operator in limit.operators or [_ANY_OPERATOR]:
                self._limits[operator].append(limit)

    def findings(self, node: ir.Node) -> list[Finding]:
        if not node.domain and all(map(is_constant, reads(node))):
            return []  # a compiler computes it once, ahead of time
        limits = (*self._limits[_ANY_OPERATOR], *self._limits[operator_of(node)])
        broken = [finding for limit in limits for finding in self._against(node, limit)]
        if any(finding.verdict == "refused" for finding in broken):
            return broken  # where it would run is beside the point
        return [*broken, *self._placement(node)]

    def _placement(self, node: ir.Node) -> Iterator[Finding]:
        operators, operator, target = self._profile.operators, operator_of(node), self._profile.name
        basis = f"({operators.evidence}, {self._conditions})"
        verdict: Verdict
        advice = None
        if operator in operators.cpu:
            verdict, message = "cpu", f"{target} runs {operator} on the CPU {basis}"
        elif operator in operators.refused:
            verdict, message = "refused", f"{target} does not build {operator} {basis}"
        elif operator in operators.supported or (operators.all_standard and _is_standard(node)):
            return
        else:
            verdict, message = "unknown", f"nobody has measured {operator} on {target}"
            advice = "`npufit check --compiler` asks the compiler"
        yield Finding(OPERATOR_CODES[verdict], verdict, origins(node), message, advice, operator)

    def _against(self, node: ir.Node, limit: Limit) -> Iterator[Finding]:
        target, basis = self._profile.name, f"({limit.evidence}, {self._conditions})"
        if limit.pattern:
            pattern = PATTERNS[limit.pattern]
            if match := pattern.match(node):
                message = f"{match.seen}; {target} {_CONSEQUENCES[limit.verdict]} {basis}"
                nodes = origins(node, *match.others)
                yield Finding(
                    pattern.code, limit.verdict, nodes, message, pattern.advice, operator_of(node)
                )
        elif limit.measure:
            measure = MEASURES[limit.measure]
            seen = measure.read(node)
            if seen is not None and (bound := _broken_bound(seen, limit)):
                message = f"{measure.label} is {_show(seen)}; {target} takes {bound} {basis}"
                yield Finding(
                    measure.code, limit.verdict, origins(node), message, None, operator_of(node)
                )


def _is_standard(node: ir.Node) -> bool:
    return node.domain in _STANDARD_DOMAINS and onnx.defs.has(node.op_type, node.domain)


def _broken_bound(seen: Quantity, limit: Limit) -> str | None:
    if limit.one_of is not None and seen not in limit.one_of:
        return " or ".join(map(_show, limit.one_of))
    if limit.max is not None and not isinstance(seen, str) and seen > limit.max:
        return f"{_show(limit.max)} at most"
    return None


def _show(quantity: Quantity) -> str:
    if isinstance(quantity, str):
        return quantity
    return f"{quantity:,}" if isinstance(quantity, int) else f"{quantity:g}"

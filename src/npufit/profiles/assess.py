"""Holding nodes against a profile."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from npufit.analysis.switches import constant_advice
from npufit.codes import OPERATOR_CODES
from npufit.graph.lineage import origins
from npufit.graph.queries import is_constant, is_foreign, operator_of, reads
from npufit.graph.work import gathers_in_order
from npufit.precisions import PRECISIONS
from npufit.profiles.constants import lost_constant, off_the_grid, wide_fill
from npufit.profiles.fusions import is_fused
from npufit.profiles.measure import Quantity
from npufit.profiles.measures import MEASURES, layout_of
from npufit.profiles.patterns import PATTERNS
from npufit.profiles.schema import ANY, BOUNDARY, Arithmetic, Limit, Profile
from npufit.results import Finding, Verdict

EDGE_WIDTH, MOVES_AT_OUTPUT = MEASURES["edge_width"].code, PATTERNS["moves_at_output"].code
EDGE_SHAPES = frozenset({EDGE_WIDTH, MEASURES["edge_layout"].code})
EDGE_CODES = EDGE_SHAPES | {MOVES_AT_OUTPUT}
_CONSEQUENCES = {
    "cpu": "runs {} on the CPU",
    "refused": "does not build {}",
    "wrong": "builds {} with wrong answers and no warning",
    "risk": "may give other answers for {}",
}
_STANDARD_DOMAINS = ("", "ai.onnx.ml")


class Assessor:
    """`conditions` says under what the profile's facts were found, as "toolkit 1.2, fp16"."""

    def __init__(self, profile: Profile, conditions: str) -> None:
        self._profile = profile
        self._conditions = conditions
        self.cost, self.precision = profile.cost, profile.precision
        self._general = [*profile.limits.get(ANY, []), *profile.limits.get(BOUNDARY, [])]

    def findings(self, node: ir.Node) -> list[Finding]:
        if not node.domain and all(map(is_constant, reads(node))):
            return []  # a compiler computes it once, ahead of time
        operator = operator_of(node)
        found = [finding for limit in self._general for finding in self._against(node, limit)]
        limits = self._profile.limits.get(operator, [])
        own = [finding for limit in limits for finding in self._against(node, limit)]
        if not any(finding.verdict == "refused" for finding in (*found, *own)):
            own += self._placement(node)
        if own and is_fused(node, self._profile.operators):
            own = [finding for finding in own if finding.verdict == "wrong"]
        # Probed limits overlap, and one reason for a verdict is enough.
        found += {finding.verdict: finding for finding in reversed(own)}.values()
        if advice := constant_advice(node):
            found = [replace(finding, fix=advice) for finding in found]
        return [self.on_board(finding) for finding in found]

    def lost_constant(self, node: ir.Node) -> Finding | None:
        in_fp16 = PRECISIONS[self.precision].has_fp16_range
        return lost_constant(node, self._profile.operators) if in_fp16 else None

    def lost_in_int8(self, node: ir.Node) -> Finding | None:
        chip = self._profile.int8 or Arithmetic()
        return wide_fill(node) or (off_the_grid(node) if chip.symmetric_weights else None)

    def _basis(self, evidence: str) -> str:
        said = "measured on a board" if evidence == "board" else self._profile.caveat or evidence
        return f"{said}, {self._conditions}"

    def never_loads(self, node: ir.Node) -> bool:
        """Whether each form of its operator is a CPU layer, on a board that takes none."""
        profile = self._profile
        on_cpu = profile.operators.get(operator_of(node)) == "cpu"
        return on_cpu and profile.board.refuses_every_cpu_layer

    def on_request(self, node: ir.Node) -> bool:
        return operator_of(node) in self._profile.npu_on_request

    def is_slow_at_edge(self, shape: Sequence[int]) -> bool:
        """Whether an input or output of this shape can cost a CPU layer, which rank 4 does not."""
        seen: dict[str | None, Quantity] = {
            "edge_width": (1, *shape)[-1],
            "edge_layout": layout_of(shape),
        }
        limits = self._profile.limits.get(BOUNDARY, [])
        return len(shape) != 4 and any(
            limit.measure in seen and not within(seen[limit.measure], limit) for limit in limits
        )

    def on_board(self, finding: Finding) -> Finding:
        """A CPU layer that the board will not load is as good as refused."""
        board = self._profile.board
        listed = board.refuses_every_cpu_layer or finding.operator in board.refuses_on_cpu
        if finding.verdict != "cpu" or not listed:
            return finding
        message = f"{finding.message}, and the board does not load that CPU layer (documented)"
        return replace(finding, verdict="refused", message=message)

    def _placement(self, node: ir.Node) -> Iterator[Finding]:
        profile, operator = self._profile, operator_of(node)
        runs = profile.operators.get(operator)
        if runs == "npu" or (runs == "cpu" and gathers_in_order(node)):  # that is a Reshape
            return
        foreign = is_foreign(node)
        standard = node.domain in _STANDARD_DOMAINS and not foreign
        if runs is None and standard and profile.all_standard_operators:
            return
        verdict: Verdict = runs or "unknown"
        if verdict == "unknown" and foreign:
            message = f"{operator} is not in ONNX, and nobody has measured it on {profile.name}"
            advice = (
                "unless onnxruntime has it, no other command takes this model: export it without "
                f"that operator, or define it with npufit.register_expansion({operator!r}, f)"
            )
        elif verdict == "unknown":
            message = f"nobody has measured {operator} on {profile.name}"
            advice = "`npufit check --compiler` asks the compiler"
        else:
            message = f"{profile.name} {_CONSEQUENCES[verdict].format(operator)}"
            message, advice = f"{message} ({self._basis(profile.evidence)})", None
        yield Finding(OPERATOR_CODES[verdict], verdict, origins(node), message, advice, operator)

    def _against(self, node: ir.Node, limit: Limit) -> Iterator[Finding]:
        if limit.operators and operator_of(node) not in limit.operators:
            return
        met = {name: MEASURES[name].read(node) for name in limit.when}
        if any(met[name] not in values for name, values in limit.when.items()):
            return
        clauses = [f"{MEASURES[name].label} is {show(seen)}" for name, seen in met.items()]
        nodes, advice = origins(node), None
        consequence = _CONSEQUENCES[limit.verdict].format("that")
        if limit.pattern:
            pattern = PATTERNS[limit.pattern]
            if (match := pattern.match(node)) is None:
                return
            code, nodes, advice = pattern.code, origins(node, *match.others), pattern.advice
            clauses.insert(0, match.seen)
        elif limit.measure:
            measure = MEASURES[limit.measure]
            seen = measure.read(node)
            if seen is None or within(seen, limit):
                return
            code, consequence = measure.code, f"takes {show_bound(limit)}"
            advice = measure.advice
            if measure.aside and (aside := measure.aside(node)):
                consequence += f", and {aside}"
            clauses.insert(0, f"{measure.label} is {show(seen)}")
        else:
            code = MEASURES[next(iter(limit.when))].code
        message = (
            f"{', and '.join(clauses)}; {self._profile.name} {consequence} "
            f"({self._basis(limit.evidence)})"
        )
        yield Finding(code, limit.verdict, nodes, message, advice, operator_of(node))


def within(seen: Quantity, limit: Limit) -> bool:
    if limit.one_of is not None and seen not in limit.one_of:
        return False
    return isinstance(seen, str) or (
        (limit.min is None or seen >= limit.min)
        and (limit.max is None or seen <= limit.max)
        and (limit.multiple_of is None or seen % limit.multiple_of == 0)
    )


def show_bound(limit: Limit) -> str:
    parts = [" or ".join(map(show, limit.one_of))] if limit.one_of is not None else []
    forms = {
        "{} at least": limit.min,
        "{} at most": limit.max,
        "multiples of {}": limit.multiple_of,
    }
    parts += [form.format(show(bound)) for form, bound in forms.items() if bound is not None]
    return ", ".join(parts)


def show(quantity: Quantity | None) -> str:
    if isinstance(quantity, int):
        return f"{quantity:,}"
    if isinstance(quantity, float):
        return f"{quantity:g}"
    return f"({quantity})" if quantity and "," in quantity else str(quantity)

"""Trying rules where findings ask for them, and keeping those that are equal and better."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache

import onnx_ir as ir

from npufit.analysis.indices import Span
from npufit.analysis.ranges import Ranges
from npufit.codes import (
    AT_AN_EDGE,
    HUGE_FILL,
    LOST_FLOOR,
    OFF_THE_GRID,
    OVERFLOW,
    REGISTRY,
    WIDE_FILL,
    can_be_disabled,
    register,
)
from npufit.errors import NpufitError
from npufit.graph.declined import Declined, need
from npufit.graph.edit import Editor
from npufit.graph.lineage import origins
from npufit.graph.opsets.convert import WORKING_OPSET
from npufit.graph.queries import operator_of, opset_of
from npufit.graph.views import is_input_cast, is_output_cast
from npufit.listings import Explanation
from npufit.profiles.assess import EDGE_CODES, EDGE_SHAPES, Assessor
from npufit.profiles.measures import register_vendors_codes
from npufit.profiles.overflow import overflow
from npufit.results import Cost, Finding, Rewrite, weight
from npufit.transforms.rewrites import alternatives, speed  # noqa: F401  # for their rules' codes
from npufit.transforms.rewrites.assumptions import Assumptions
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.duplicates import merge_duplicates
from npufit.transforms.rewrites.equality import apply_if_equal
from npufit.transforms.rewrites.fast_forms import slow_layers  # noqa: F401  # for its codes
from npufit.transforms.rewrites.proposal import Proposal
from npufit.transforms.rewrites.rule import Rule
from npufit.transforms.rewrites.rules import all_rules

# A finding about a node's readers does not show in a draft, so a rule can seem to fix it forever.
_MOST_ROUNDS = 32
# These give wrong answers beyond the samples, so a fix is worth a CPU layer, and any time.
OUT_OF_RANGE = frozenset({AT_AN_EDGE, HUGE_FILL, LOST_FLOOR, OFF_THE_GRID, WIDE_FILL})
# A command, and what it does.
_Fix = tuple[str, str]
# Three rules that are no functions: the driver, the importer and the runtime carry them out.
ASKS = "asks the compiler to put it on the NPU, by a setting"
REQUEST = register(
    "NF700",
    f"as a profile lists: {ASKS}",
    "Only `build` can: the setting is not part of an ONNX file. See `npu_on_request`.",
    "exact rule",
)
WRITES_OUT = "writes it out in plain operators"
WRITTEN_OUT = register(
    "NF702",
    f"on import: {WRITES_OUT}",
    "ATen nodes, operators with a registered expansion, TensorFlow's ExtractImagePatches and "
    "the identity Conv that tf2onnx makes of it, for every target. Patches become two Gathers.",
    "exact rule",
)
ADAPTS = "lets the runtime change the shape or the type at the model's edge"
AT_EDGES = register(
    "NF703",
    f"at an input or output: {ADAPTS}",
    "Only `build` can. The compiled file has an input or an output in float32, or at rank 4. "
    "The values and their order stay, and the manifest's `parts` have the file's own shapes "
    "and types.",
    "exact rule",
)


@dataclass(frozen=True)
class Permissions:
    """A rule's code in `disabled` stops that rule; a finding's keeps every rule away from it."""

    disabled: frozenset[str] = frozenset()
    approximate: bool = False
    # Nodes of the user's file at which the compiler found the rewrites worse than the original.
    taken_back: frozenset[str] = frozenset()
    # Whether a setting of the compiler can stand in for a rewrite, as it can in a build.
    requests: bool = False
    # Whether the runtime may reshape and cast the inputs and outputs.
    edges: bool = False
    # Whether the runtime refuses an index outside its table.
    checks_indices: bool = False
    # By input: the bounds outside which the original fails.
    known: Mapping[str, Span] = field(default_factory=dict)
    # The masks that a bundle's domain may bound, with what their samples hold.
    masks: Mapping[str, Span] = field(default_factory=dict)
    # Nodes of the user's file at which an edge sample has left the chip's range.
    out_of_range: frozenset[str] = frozenset()
    # Whether each tensor will get an int8 range from the samples, which then bounds its values.
    calibrated: bool = False
    # Whether tensors may be rotated and split so that they round better. They lose their names.
    eases_outliers: bool = False

    def in_a_build(self) -> "Permissions":
        return replace(self, edges=AT_EDGES not in self.disabled, checks_indices=True)


@dataclass(frozen=True)
class _Weighed:
    proposal: Proposal
    record: Rewrite
    before: list[Finding]
    after: list[Finding]

    @property
    def is_milder(self) -> bool:
        return self.fixes_a_range or weight(self.after) < weight(self.before)

    @property
    def fixes_a_range(self) -> bool:
        refuses = any(finding.verdict in ("refused", "wrong") for finding in self.after)
        return bool(OUT_OF_RANGE.intersection(self.proposal.rule.asked_by)) and not refuses


@cache
def all_codes() -> Mapping[str, Explanation]:
    """A code is registered when its module is imported. This one imports all but the rules."""
    all_rules()
    register_vendors_codes()
    return dict(sorted(REGISTRY.items()))


def permissions(disable_rules: Iterable[str], *, approximate: bool) -> Permissions:
    codes = [disable_rules] if isinstance(disable_rules, str) else disable_rules
    disabled = frozenset(code.upper() for code in codes)
    for code in sorted(disabled - {*filter(can_be_disabled, all_codes())}):
        raise NpufitError(f"--disable-rule: there is no {code}. `npufit explain` lists the codes.")
    return Permissions(disabled, approximate)


class Driver:
    """`fp16` says whether the target's arithmetic ends where fp16's does.

    `obstacles` are findings at nodes that cannot go to the target's opset.
    """

    def __init__(
        self,
        model: ir.Model,
        assessor: Assessor,
        allowed: Permissions,
        ranges: Ranges,
        fp16: bool,
        obstacles: Sequence[Finding] = (),
    ) -> None:
        self._obstacles = {(finding.operator, finding.nodes): finding for finding in obstacles}
        self.requested: set[ir.Node] = set()
        self._model, self._editor = model, Editor(model)
        self._assessor, self._cost, self._allowed = assessor, assessor.cost, allowed
        self._ranges, self._fp16 = ranges, fp16
        self._rules: dict[str, list[Rule]] = defaultdict(list)
        for rule in all_rules() if opset_of(model) == WORKING_OPSET else ():
            for operator in rule.operators if rule.code not in allowed.disabled else ():
                self._rules[operator].append(rule)
        self._out_of_range = {n for n in model.graph if allowed.out_of_range & {*origins(n)}}
        self.too_slow: dict[ir.Node, Rewrite] = {}
        # By input: the bounds that the rewrites need, and the graph does not prove.
        self.assumed: dict[str, Span] = {}

    def predict_findings(self, *, rewritten: bool = False) -> list[Finding]:
        """The model's findings, each with a rule that would fix it. The model is unchanged.

        Once `rewritten`, the rules that have had their turn are not named again.
        """
        predicted, fixes = [], dict[ir.Node, _Fix]()
        at_edge = "build", f"{ADAPTS} (rule {AT_EDGES})"
        in_build = copy(self)
        in_build._allowed = self._allowed.in_a_build()
        for node in self._model.graph:
            findings = self._findings(node)
            if node not in fixes:
                fixes |= self._fixes(node, findings, "fix", rewritten=rewritten)
            if node not in fixes and findings and not rewritten:
                fixes |= in_build._fixes(node, in_build._findings(node), "build", rewritten=False)
            if node not in fixes and not rewritten and self._request(node):
                fixes[node] = "build", f"{ASKS} (rule {REQUEST})"
            predicted += [
                (node, finding.with_fix(*at_edge) if _runtime_fixes(node, finding) else finding)
                for finding in findings
            ]
        # An obstacle can lie in a subgraph, or in what an operator expands to.
        placed = {finding for _, finding in predicted}
        rest = [finding for finding in self._obstacles.values() if finding not in placed]
        if rewritten and opset_of(self._model) == WORKING_OPSET:
            rest = []  # rules have fixed these, or the conversion will name them again
        return rest + [
            found.with_fix(*fixes[node]) if node in fixes else found for node, found in predicted
        ]

    def _fixes(
        self, node: ir.Node, findings: list[Finding], command: str, *, rewritten: bool
    ) -> dict[ir.Node, _Fix]:
        for weighed in self._improvements(node, findings):
            proposal, rule = weighed.proposal, weighed.proposal.rule
            if not (rewritten and self._permits(weighed)):
                option = "" if rule.exact else " --approximate"
                fix = command + option, f"{rule.description} (rule {rule.code})"
                return dict.fromkeys([node, *proposal.removed_nodes], fix)
        return {}

    def rewrite(self) -> list[Rewrite]:
        """Runs until nothing improves."""
        made, own = list[Rewrite](), set(self._model.graph)
        for _ in range(_MOST_ROUNDS):
            fresh = [done for node in list(self._model.graph) if (done := self._rewrite(node))]
            if not fresh:
                break
            made += fresh
            self._model.graph.sort()  # a draft may read tensors that are made after its node
            merge_duplicates(self._model.graph, own)
        self._out_of_range.clear()  # the edge samples will tell what is left
        return made

    def _permits(self, weighed: _Weighed) -> bool:
        rule, is_needed = weighed.proposal.rule, weighed.record.cures == "refused"
        unasked = rule.finer_than_int8 and self._allowed.calibrated and is_needed
        return rule.exact or self._allowed.approximate or unasked

    def _findings(self, node: ir.Node) -> list[Finding]:
        if obstacle := self._obstacles.get((node.op_type, origins(node))):
            return [obstacle]
        if node in self.requested:
            return []
        risk = overflow(node, self._ranges) if self._fp16 else None
        risk = self._assessor.lost_in_int8(node) if self._allowed.calibrated else risk
        found = self._assessor.findings(node)
        if self._allowed.edges:
            found = [finding for finding in found if not _runtime_fixes(node, finding)]
        if node in self._out_of_range:
            found.append(Finding(AT_AN_EDGE, "risk", origins(node), "", None, operator_of(node)))
        return [*found, *filter(None, [risk, self._assessor.lost_constant(node)])]

    def _rewrite(self, node: ir.Node) -> Rewrite | None:
        if node.graph is None:
            return None
        if self._allowed.requests and (request := self._request(node)):
            self.requested.add(node)
            return request
        for weighed in self._improvements(node, self._findings(node)):
            if not self._permits(weighed):
                continue
            error = apply_if_equal(weighed.proposal, self._model.opset_imports)
            if error is not None:
                self.too_slow.pop(node, None)
                self.assumed |= weighed.proposal.attempt.integers.made
                return replace(weighed.record, error=error)
        return None

    def _request(self, node: ir.Node) -> Rewrite | None:
        findings, allowed = self._findings(node), self._allowed
        if not self._assessor.on_request(node) or {f.verdict for f in findings} != {"cpu"}:
            return None
        if REQUEST in allowed.disabled or allowed.taken_back.intersection(origins(node)):
            return None
        costs = self._cost.estimate([node], [node]), self._cost.estimate([node])
        return Rewrite(REQUEST, origins(node), ASKS, "cpu", True, None, None, *costs)

    def _improvements(
        self, node: ir.Node, findings: list[Finding], *, follow_ups: bool = True
    ) -> Iterator[_Weighed]:
        """Proposals with milder findings that are no slower. One that is not applied is discarded.

        Those that need other rules after them come last, so that two rules never undo each other.
        """
        asking = [finding for finding in findings if finding.verdict != "unknown"]
        if not asking or any(finding.code in self._allowed.disabled for finding in asking):
            return
        if self._allowed.taken_back.intersection(origins(node)):
            return
        codes = {finding.code for finding in asking}
        # A draft's results are no outputs yet and have no ranges, so any rule would seem to fix
        # an edge or an overflow.
        general = codes - EDGE_CODES - OUT_OF_RANGE - {OVERFLOW}
        turns = [
            (rule, False)
            for rule in self._rules[operator_of(node)]
            if (codes & {*rule.asked_by} if rule.asked_by else general)
        ]
        # Another rule would hide the constant that is out of range.
        turns.sort(key=lambda turn: OUT_OF_RANGE.isdisjoint(turn[0].asked_by))
        for rule, followed in turns:
            allowed = self._allowed
            known = {**allowed.known, **self.assumed}
            integers = Assumptions(known, allowed.masks, checks_indices=allowed.checks_indices)
            attempt = Attempt(self._editor, node, self._ranges, self._assessor.precision, integers)
            try:
                weighed = self._weigh(Proposal.written(rule, attempt), asking, followed=followed)
                if weighed and weighed.is_milder:
                    yield weighed
                elif weighed and follow_ups and not followed:
                    turns.append((rule, True))
            except Declined:
                continue
            finally:
                attempt.discard()

    def _weigh(
        self, proposal: Proposal, asking: list[Finding], *, followed: bool
    ) -> _Weighed | None:
        """None: it only clears a CPU layer, and is slower."""
        (before, old_cost), (after, new_cost) = map(
            self._price, (proposal.removed_nodes, proposal.attempt.nodes)
        )
        node = proposal.attempt.node
        if node.graph is None and node in proposal.removed_nodes:
            before = before or asking  # a second draft reads its inputs too, which hides a pattern
        need(before, "it leaves the node as it is")
        if followed:
            after, new_cost = self._followed_up(proposal, asking, after, new_cost)
        record = Rewrite(
            code=proposal.rule.code,
            nodes=tuple(dict.fromkeys([*asking[0].nodes, *origins(*proposal.removed_nodes)])),
            description=proposal.rule.description,
            cures=max(before, key=lambda finding: weight([finding])).verdict,
            exact=proposal.rule.exact,
            valid_range=next(iter(proposal.attempt.covered.values()), None),
            error=None,
            cost_before=old_cost,
            cost_after=new_cost,
        )
        weighed = _Weighed(proposal, record, before, after)
        if weighed.fixes_a_range:
            return replace(weighed, record=replace(record, cures="risk"))
        if weighed.is_milder and record.cures == "cpu" and new_cost.seconds > old_cost.seconds:
            self.too_slow.setdefault(node, replace(record, declined="cost"))
            return None
        return weighed

    def _followed_up(
        self, proposal: Proposal, asking: list[Finding], findings: list[Finding], cost: Cost
    ) -> tuple[list[Finding], Cost]:
        """What a draft's findings and cost become, once the rules have had their turn at it."""
        left, drafted, price = Counter(findings), set(proposal.attempt.nodes), self._cost.estimate
        unfixed = {(finding.code, finding.operator) for finding in asking}
        for node in proposal.attempt.nodes:
            own = self._findings(node) if node in drafted else []
            if not own or any((finding.code, finding.operator) in unfixed for finding in own):
                continue
            if self._allowed.requests and self._request(node):
                left -= Counter(own)
                cost = _changed(cost, price([node], [node]), price([node]))
                continue
            for improvement in self._improvements(node, own, follow_ups=False):
                removed = improvement.proposal.removed_nodes
                if self._permits(improvement) and drafted.issuperset(removed):
                    drafted -= set(removed)
                    left = left - Counter(improvement.before) + Counter(improvement.after)
                    cost = _changed(
                        cost, improvement.record.cost_before, improvement.record.cost_after
                    )
                    break
        return list(left.elements()), cost

    def _price(self, nodes: Sequence[ir.Node]) -> tuple[list[Finding], Cost]:
        found = {node: self._findings(node) for node in nodes}
        on_cpu = {node for node in nodes if any(f.verdict == "cpu" for f in found[node])}
        return [f for node in nodes for f in found[node]], self._cost.estimate(nodes, on_cpu)


def _runtime_fixes(node: ir.Node, finding: Finding) -> bool:
    return finding.code in EDGE_SHAPES or is_input_cast(node) or is_output_cast(node)


def _changed(cost: Cost, old: Cost, new: Cost) -> Cost:
    return Cost(
        cost.operations - old.operations + new.operations,
        cost.bytes - old.bytes + new.bytes,
        cost.cpu_round_trips - old.cpu_round_trips + new.cpu_round_trips,
        cost.seconds - old.seconds + new.seconds,
    )

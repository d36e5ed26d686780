"""Trying rules where findings ask for them, and keeping those that are equal and better."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import onnx_ir as ir

from npufit.errors import NpufitError, choices
from npufit.model.edit import Draft, Editor
from npufit.model.graph import operator_of, opset_of
from npufit.model.opsets.convert import WORKING_OPSET
from npufit.profiles.assess import CODES, Assessor
from npufit.results import SEVERITY, Finding, Rewrite
from npufit.rewrites.equality import is_equal
from npufit.rewrites.rule import Rule, all_rules


def disabled_codes(codes: Iterable[str]) -> frozenset[str]:
    """A rule's code keeps that rule from firing; a finding's keeps every rule away from it."""
    known = [*(each.code for each in all_rules()), *CODES]
    disabled = frozenset(code.upper() for code in codes)
    for code in sorted(disabled.difference(known)):
        raise NpufitError(f"--disable-rule: there is no {code}. {choices(code, known)}")
    return disabled


class Driver:
    def __init__(self, model: ir.Model, assessor: Assessor, disabled: Collection[str]) -> None:
        self._model = model
        self._editor = Editor(model)
        self._assessor = assessor
        self._disabled = disabled
        self._rules: dict[str, list[Rule]] = defaultdict(list)
        for each in all_rules() if opset_of(model) == WORKING_OPSET else ():
            for operator in each.operators if each.code not in disabled else ():
                self._rules[operator].append(each)

    def foresee(self) -> list[Finding]:
        """The model's findings, each with the rule that would cure it. The model is unchanged."""
        foreseen = []
        for node in self._model.graph:
            findings = self._assessor.findings(node)
            cure = next((each for each, _, _ in self._improvements(node, findings)), None)
            if cure:
                fix = f"`npufit fix` {cure.description} (rule {cure.code})"
                findings = [replace(finding, fix=fix) for finding in findings]
            foreseen += findings
        return foreseen

    def rewrite(self) -> list[Rewrite]:
        """Runs until nothing improves. That ends, as each rewrite leaves milder findings."""
        made: list[Rewrite] = []
        while True:
            fresh = [done for node in list(self._model.graph) if (done := self._rewrite(node))]
            if not fresh:
                return made
            made += fresh

    def findings(self) -> list[Finding]:
        return [found for node in self._model.graph for found in self._assessor.findings(node)]

    def _rewrite(self, node: ir.Node) -> Rewrite | None:
        if node.graph is None:
            return None
        findings = self._assessor.findings(node)
        for each, draft, result in self._improvements(node, findings):
            if is_equal(draft, result, self._model.opset_imports):
                draft.commit([result])
                return Rewrite(each.code, findings[0].nodes, each.description)
        return None

    def _improvements(
        self, node: ir.Node, findings: list[Finding]
    ) -> Iterator[tuple[Rule, Draft, ir.Value]]:
        """Drafts with milder findings than the node's. One that is not committed is discarded."""
        asking = [each for each in findings if each.verdict != "unknown"]
        if not asking or any(each.code in self._disabled for each in asking):
            return
        for each in self._rules[operator_of(node)]:
            draft = self._editor.draft(node)
            try:
                result = each.write(draft)
                after = [found for new in draft.nodes for found in self._assessor.findings(new)]
                if result is not None and _weight(after) < _weight(findings):
                    yield each, draft, result
            finally:
                if node.graph is not None:
                    draft.discard()


def _weight(findings: list[Finding]) -> list[int]:
    return sorted((SEVERITY[finding.verdict] for finding in findings), reverse=True)

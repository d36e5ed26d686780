"""Fitting with the compiler in the loop: rewrites that it finds no better are taken back."""

from dataclasses import dataclass, replace
from pathlib import Path

from npufit import progress
from npufit.model.graph import is_quantized
from npufit.model.io import save_model
from npufit.results import Comparison, Finding, Objection, Rewrite, weight
from npufit.rewrites.driver import Permissions
from npufit.stages import codes
from npufit.stages.evidence import Evidence
from npufit.stages.fitting import Fitted, fit, verify_fitted
from npufit.stages.hunting import hunt
from npufit.stages.judge import Judgement, judge
from npufit.stages.precision import PrecisionSearch
from npufit.stages.source import Source
from npufit.stages.target import Target

_MOST_WORKAROUNDS, _MOST_HUNTS = 4, 4


@dataclass(frozen=True)
class Candidate:
    # With the vendor options that the build needed.
    target: Target
    fitted: Fitted
    # The fitted ONNX, its own file last. Empty: it was not shown to be equal.
    files: list[Path]
    findings: list[Finding]
    comparisons: list[Comparison]
    judgement: Judgement | None = None


@dataclass(frozen=True)
class Search:
    source: Source
    target: Target
    evidence: Evidence
    compiler: bool
    scratch: Path
    file_name: str
    # Whether an int8 build that is over its budget may keep nodes in a higher precision.
    repair: bool = False

    def best(self, allowed: Permissions) -> Candidate:
        best = self._best_by_findings(allowed)
        for turn in range(_MOST_HUNTS + 1):
            if best.judgement is None or not best.judgement.unexplained:
                break
            *rest, difference = best.findings
            catch = hunt(
                best.fitted,
                best.judgement,
                difference,
                best.target,
                self.evidence,
                allowed.disabled,
            )
            best = replace(best, findings=[*rest, catch.finding])
            if catch.cured is None or turn == _MOST_HUNTS:
                break
            cured = self._assess(catch.cured, allowed, f"cured-{turn}")
            if not cured.files or _badness(cured)[0]:
                break
            best = cured
        return best

    def _best_by_findings(self, allowed: Permissions) -> Candidate:
        first = self._make(allowed, "first")
        if not first.files and any(not each.exact for each in first.fitted.rewrites):
            allowed = replace(allowed, approximate=False)
            first = self._make(allowed, "exact")
            first.fitted.notices.append("the approximations added up to too much, so none is used")
        if not first.files and (optional := _optional(first.fitted.rewrites)):
            return self._without(optional, allowed, "comparison")
        suspects = _suspects(first)
        if not suspects:
            return first
        second = self._without(suspects, allowed, "compiler")
        return first if not second.files or _badness(second) > _badness(first) else second

    def _without(self, rewrites: list[Rewrite], allowed: Permissions, why: Objection) -> Candidate:
        progress.step(f"trying again without {len(rewrites)} of the rewrites")
        nodes = frozenset(name for each in rewrites for name in each.nodes)
        candidate = self._make(replace(allowed, taken_back=nodes), "second")
        candidate.fitted.declined.extend(replace(each, declined=why) for each in rewrites)
        return candidate

    def _make(self, allowed: Permissions, name: str) -> Candidate:
        return self._assess(fit(self.source, self.target, allowed, self.evidence), allowed, name)

    def _assess(self, fitted: Fitted, allowed: Permissions, name: str) -> Candidate:
        folder = self.scratch / name
        (folder / "fitted").mkdir(parents=True)
        int8 = self.target.settings.precision == "int8"
        files = save_model(fitted.model, folder / "fitted" / self.file_name)
        comparisons, faults = verify_fitted(files[-1], fitted, self.evidence, int8=int8)
        if faults or not self.compiler:
            findings = fitted.findings + faults
            return Candidate(self.target, fitted, [] if faults else files, findings, comparisons)
        target, judgement = self.target, self._judge(fitted, self.target, folder / "built")
        options: dict[str, object] = {}
        for index in range(_MOST_WORKAROUNDS if allowed.requests else 0):
            if not judgement.compilation.workaround:
                break
            options |= judgement.compilation.workaround
            target = self.target.with_options(options)
            judgement = self._judge(fitted, target, folder / f"built-{index}")
        fitted.notices.extend(
            f"the compiler failed in a step of its own, so it got {key}={value}"
            for key, value in options.items()
        )
        comparisons += judgement.comparisons
        return Candidate(target, fitted, files, judgement.findings, comparisons, judgement)

    def _judge(self, fitted: Fitted, target: Target, folder: Path) -> Judgement:
        folder.mkdir()
        if target.settings.precision == "int8" and not is_quantized(fitted.model.graph):
            return PrecisionSearch(fitted, target, self.evidence, folder).best(repair=self.repair)
        return judge(fitted.model, fitted.findings, target, self.evidence, folder, fitted.requested)


def _optional(rewrites: list[Rewrite]) -> list[Rewrite]:
    return [each for each in rewrites if each.cures in ("cpu", "risk")]


def _suspects(candidate: Candidate) -> list[Rewrite]:
    """Rewrites where the compiler still complains; all optional ones if it names no node."""
    if candidate.judgement is None:
        return []
    rewrites = [each for each in candidate.fitted.rewrites if each.cures != "wrong"]
    complaints = [each for each in candidate.findings if each.source != "profile"]
    if any(each.code == codes.OVER_BUDGET for each in complaints):
        return _optional(rewrites)  # each moves a layer from floats into int8
    if any(not each.nodes and each.verdict in ("refused", "wrong") for each in complaints):
        return _optional(rewrites) or rewrites
    nodes = {name for each in complaints for name in each.nodes}
    return [each for each in rewrites if nodes.intersection(each.nodes)]


def _badness(candidate: Candidate) -> tuple[bool, list[int], int, int]:
    assert candidate.judgement is not None
    built, findings = candidate.judgement.compilation, candidate.findings
    failures = weight(each for each in findings if each.verdict in ("refused", "wrong"))
    risks = sum(each.verdict == "risk" for each in findings)
    return built.part is None, failures, risks, built.layers.cpu if built.layers else 0

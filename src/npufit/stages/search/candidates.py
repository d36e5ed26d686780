"""Fitting with the compiler in the loop: rewrites that it finds no better are taken back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from npufit import progress
from npufit.model.graph import is_quantized
from npufit.model.io import save_model
from npufit.model.lineage import origins
from npufit.placement.wishes import CPU, Wishes
from npufit.results import Comparison, Finding, Objection, Ran, Rewrite, weight
from npufit.rewrites.driver import WRITTEN_OUT, Permissions
from npufit.stages import codes
from npufit.stages.compiler.judge import Judgement, judge
from npufit.stages.given.evidence import Evidence
from npufit.stages.given.source import Source
from npufit.stages.given.target import Target
from npufit.stages.search.fitting import Fitted, fit, verify_fitted
from npufit.stages.search.hunting import hunt
from npufit.stages.search.placing import at_home, complaints
from npufit.stages.search.precision import PrecisionSearch

_MOST_WORKAROUNDS, _MOST_HUNTS, _MOST_SPLITS = 4, 4, 12
_NOTHING_LEFT = (
    "with the refused nodes on the CPU, nothing worth the trip is left for the chip; "
    "--target cpu builds it"
)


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
    # None: the model must stay in one piece.
    wishes: Wishes | None = None
    # Whether the fitted file is itself what the user gets.
    ships_onnx: bool = False

    def best(self, allowed: Permissions) -> Candidate:
        if self.wishes:
            allowed = replace(allowed, taken_back=allowed.taken_back | self.wishes.elsewhere)
        best, known = self._around_refusals(self._best_by_findings(allowed), allowed)
        for turn in range(_MOST_HUNTS + 1):
            if best.judgement is None or not best.judgement.unexplained:
                break
            difference = best.judgement.findings[-1]
            rest = [each for each in best.findings if each != difference]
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
            cured = self._assess(catch.cured, allowed, f"cured-{turn}", known)
            if not cured.files or _badness(cured)[0]:
                break
            best = cured
        return best

    def _around_refusals(
        self, whole: Candidate, allowed: Permissions
    ) -> tuple[Candidate, list[Finding]]:
        """Moves what the chip refuses to the CPU. Also returns the complaints that led there."""
        best, known = whole, list[Finding]()
        splits = self.wishes is not None and whole.judgement and self.target.home != CPU
        for turn in range(_MOST_SPLITS if splits else 0):
            assert best.judgement is not None
            found = complaints(
                best.judgement.findings, best.fitted.model, best.target, self.evidence
            )
            refused = any(each.verdict == "refused" for each in found)
            if not (refused or self.wishes) or not {*found} - {*known}:
                break
            found += [
                each for each in best.fitted.findings if each.verdict == "cpu" and not self.wishes
            ]
            target, notes = self._placed(best.fitted, [*known, *found])
            if not self.wishes and not at_home(best.fitted.model, target):
                whole.fitted.notices.append(_NOTHING_LEFT)
                return whole, []
            known += found
            if target.devices == best.target.devices:
                return replace(best, findings=[*notes, *best.judgement.findings]), known
            progress.step("moving what the chip does not run to the CPU")
            best = self._assess(best.fitted, allowed, f"split-{turn}", known)
        return best, known

    def _placed(self, fitted: Fitted, known: Sequence[Finding]) -> tuple[Target, list[Finding]]:
        if self.wishes is None or not (self.wishes or known):
            return self.target, []
        from npufit.placement.assignment import assign  # its library is slow to import

        placement = assign(fitted.model.graph, self.wishes, known)
        whole = {*placement.devices.values()} <= {self.target.home}
        return replace(self.target, devices={} if whole else placement.devices), placement.findings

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

    def _assess(
        self, fitted: Fitted, allowed: Permissions, name: str, known: Sequence[Finding] = ()
    ) -> Candidate:
        folder = self.scratch / name
        (folder / "fitted").mkdir(parents=True)
        int8 = self.target.settings.precision == "int8"
        files = save_model(fitted.model, folder / "fitted" / self.file_name)
        ran: Ran = "binary" if self.ships_onnx else "stand-in"
        comparisons, faults = verify_fitted(files[-1], fitted, self.evidence, ran, int8=int8)
        placed, notes = self._placed(
            fitted, fitted.findings if self.wishes and not self.compiler else known
        )
        if placed.devices:
            home = {*origins(*at_home(fitted.model, placed))}
            fitted = replace(
                fitted,
                findings=[
                    each for each in fitted.findings if not each.nodes or each.nodes[0] in home
                ],
            )
        if faults or not self.compiler:
            findings = notes + fitted.findings + faults
            return Candidate(placed, fitted, [] if faults else files, findings, comparisons)
        target, judgement = placed, self._judge(fitted, placed, folder / "built")
        options: dict[str, object] = {}
        for index in range(_MOST_WORKAROUNDS if allowed.requests else 0):
            if not judgement.compilation.workaround:
                break
            options |= judgement.compilation.workaround
            target = placed.with_options(options)
            judgement = self._judge(fitted, target, folder / f"built-{index}")
        fitted.notices.extend(
            f"the compiler failed in a step of its own, so it got {key}={value}"
            for key, value in options.items()
        )
        comparisons += judgement.comparisons
        return Candidate(target, fitted, files, notes + judgement.findings, comparisons, judgement)

    def _judge(self, fitted: Fitted, target: Target, folder: Path) -> Judgement:
        folder.mkdir()
        evidence = fitted.held_to(self.evidence)
        if target.settings.precision == "int8" and not is_quantized(fitted.model.graph):
            return PrecisionSearch(fitted, target, evidence, folder).best(repair=self.repair)
        return judge(fitted.model, fitted.findings, target, evidence, folder, fitted.requested)


def _optional(rewrites: list[Rewrite]) -> list[Rewrite]:
    return [each for each in rewrites if each.cures in ("cpu", "risk")]


def _suspects(candidate: Candidate) -> list[Rewrite]:
    """Rewrites where the compiler still complains; all optional ones if it names no node."""
    if candidate.judgement is None:
        return []
    rewrites = [
        each
        for each in candidate.fitted.rewrites
        if each.cures != "wrong" and each.code != WRITTEN_OUT
    ]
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

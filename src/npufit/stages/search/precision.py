"""An int8 build within its budget: the best calibration, and few nodes in a higher precision."""

import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from npufit import progress
from npufit.backends.protocol import Plan
from npufit.errors import NpufitError
from npufit.model.cut import free_inputs
from npufit.model.graph import name_of
from npufit.model.lineage import origins
from npufit.model.ranges import Ranges
from npufit.quantization.balancing import balance_products
from npufit.quantization.calibration import METHODS, calibrate
from npufit.quantization.convolutions import correct_biases, equalize_convolutions
from npufit.quantization.layers import around, integer_nodes, rounded_tensors, tensors_of
from npufit.quantization.mixing import mixing_nodes
from npufit.quantization.qdq import to_qdq
from npufit.quantization.sensitivity import sensitivities
from npufit.results import Finding, Int8, Kept, Trial
from npufit.rewrites.cost import estimate
from npufit.stages import codes
from npufit.stages.compiler.compiling import MOST_FOR_A_VENDOR
from npufit.stages.compiler.judge import Judgement, judge
from npufit.stages.given.evidence import Evidence
from npufit.stages.given.target import Target
from npufit.stages.search.fitting import Fitted
from npufit.tensors.compare import TOLERANCES, Answer
from npufit.tensors.guard import guard, worst
from npufit.tensors.spec import Sample
from npufit.verdict.judge import is_only_imprecise, severity

_TENSORS_TO_KEEP = (1, 2, 4, 8, 16, 32)
# With more of its operations in a higher precision, it is no int8 model.
_MOST_KEPT = 0.5
_SAMPLES_FOR_RANKING, _SAMPLES_FOR_RANGES, _SAMPLES_FOR_CHANNELS, _BLAMED = 4, 16, 64, 3
_WORTH_KEEPING = 0.95
_NOT_ROUNDING = ", but explains little: suspect the weights or the compiler"
_WAYS_OUT = (
    "calibrate on more real samples, end the model earlier with --outputs, or use a float precision"
)


@dataclass(frozen=True)
class _Attempt:
    plan: Plan
    judgement: Judgement

    @property
    def error(self) -> float | None:
        """None: it did not build."""
        return next(map(worst, self.judgement.comparisons), None)

    @property
    def severity(self) -> float:
        return next(map(severity, self.judgement.comparisons), math.inf)

    def rank(self, share: float) -> tuple[bool, float, float]:
        """Lower is better. Among those that hold, the loss is too coarse to tell, so errors do."""
        return not self.holds, 0 if self.holds else share * self.severity, self.error or 0.0

    @property
    def holds(self) -> bool:
        return any(each.agrees for each in self.judgement.comparisons)


class PrecisionSearch:
    def __init__(self, fitted: Fitted, target: Target, evidence: Evidence, folder: Path) -> None:
        self._fitted, self._target, self._evidence, self._folder = fitted, target, evidence, folder
        self._model, self._by_vendor = fitted.model, bool(target.backend.methods)
        if not self._by_vendor:
            self._model = fitted.model.clone()
            balance_products(self._model, evidence.calibration.spread(_SAMPLES_FOR_RANGES))
            samples = evidence.calibration.spread(_SAMPLES_FOR_CHANNELS)
            self._means = equalize_convolutions(self._model, samples)
        graph = self._model.graph
        self._nodes = list(graph) if self._by_vendor else integer_nodes(graph)
        if not self._nodes:
            raise NpufitError(
                "the model has no Conv, Gemm or MatMul with float32 weights, so int8 would change "
                "nothing. Keep its precision, or export it in float32."
            )
        self._operations = max(estimate(graph, ()).operations, 1)
        self._tried: list[Trial] = []
        self._ranking: list[tuple[ir.Value, float]] | None = None

    def best(self, *, repair: bool) -> Judgement:
        first, *others = self._target.backend.methods or METHODS
        best = self._attempt(Plan(first))
        if best.error is None:
            return best.judgement
        if repair and not best.holds and self._mixing:
            best = self._better(best, replace(best.plan, mixing=[*map(name_of, self._mixing)]))
        for method in others:
            # Each try of a vendor's is a whole build, so it is made only where it is needed.
            if not self._by_vendor or (repair and not best.holds):
                best = self._better(best, replace(best.plan, method=method))
        for sensitive in self._ever_more_sensitive(best) if repair and not best.holds else ():
            if (best := self._better(best, replace(best.plan, sensitive=sensitive))).holds:
                break
        findings, unexplained = best.judgement.findings, False
        if not best.holds and not any(each.verdict == "wrong" and each.nodes for each in findings):
            findings = [each for each in findings if each.code != codes.COMPILED_DIFFERS]
            findings.append(self._blame(best, repair=repair))
            unexplained = self._by_vendor and not is_only_imprecise(*best.judgement.comparisons)
        report = self._report(best.plan)
        return replace(best.judgement, findings=findings, int8=report, unexplained=unexplained)

    def _attempt(self, plan: Plan) -> _Attempt:
        kept, model = {*plan.sensitive, *plan.mixing}, self._model
        if not self._by_vendor:
            ranges = self._ranges[str(plan.method)]
            nodes = [each for each in self._nodes if each.name not in kept]
            model = to_qdq(
                correct_biases(model, [*map(name_of, nodes)], self._means), nodes, ranges
            )
        progress.step(f"trying int8 by {plan.method}" + f", nodes kept: {len(kept)}" * bool(kept))
        folder, fitted = self._folder / str(len(self._tried)), self._fitted
        folder.mkdir()
        made = _Attempt(
            plan,
            judge(
                model, fitted.findings, self._target, self._evidence, folder, fitted.requested, plan
            ),
        )
        finite = made.error is not None and made.error < math.inf
        self._tried.append(Trial(str(plan.method), len(kept), made.error if finite else None))
        progress.step(f"its error is {made.error:.2g}" if finite else "that try failed")
        return made

    def _better(self, best: _Attempt, plan: Plan) -> _Attempt:
        new = self._attempt(plan)
        needed = _WORTH_KEEPING if plan.sensitive and not new.holds else 1.0
        wins = new.error is not None and new.rank(1.0) < best.rank(needed)
        # One output's repair does not show while another is worse, and it costs next to nothing.
        wins |= new.severity == best.severity and plan.mixing != best.plan.mixing
        if _refusals(new) > _refusals(best):
            wins, self._tried[-1] = False, replace(self._tried[-1], error=None)
        winner, loser = (new, best) if wins else (best, new)
        shutil.rmtree(loser.judgement.folder)
        return winner

    @cached_property
    def _ranges(self) -> dict[str, Ranges]:
        samples = self._evidence.calibration
        samples = samples.spread(MOST_FOR_A_VENDOR) if self._by_vendor else samples
        progress.step(f"calibrating on {len(samples):,} samples")
        return calibrate(self._model, [*map(name_of, tensors_of(self._nodes))], samples)

    @cached_property
    def _mixing(self) -> list[ir.Node]:
        samples = list(self._evidence.calibration.spread(_SAMPLES_FOR_RANGES))
        return [each for each in mixing_nodes(self._model, samples) if each in self._nodes]

    def _ranked(self, best: _Attempt) -> list[tuple[ir.Value, float]]:
        """Once, on the samples that fare worst, as these also show where a range clips."""
        if self._ranking is None:
            answers, results = self._evidence.answers, best.judgement.compilation.outputs
            errors = [_harm([a.outputs], [b]) for a, b in zip(answers, results, strict=True)]
            hardest = sorted(range(len(errors)), key=lambda index: -errors[index])
            samples = [self._evidence.samples[index] for index in hardest[:_SAMPLES_FOR_RANKING]]
            rounded = rounded_tensors(self._nodes, float_products=not self._by_vendor)
            tensors = {name_of(each): each for each in rounded}
            method = "minmax" if self._by_vendor else str(best.plan.method)
            ranges = {name: self._ranges[method][name] for name in tensors}
            harms = sensitivities(self._model, ranges, samples, _harm)
            self._ranking = [(tensors[name], error) for name, error in harms.items()]
        return self._ranking

    def _share(self, nodes: Sequence[ir.Node]) -> float:
        return estimate(nodes, ()).operations / self._operations

    def _ever_more_sensitive(self, best: _Attempt) -> Iterator[list[str]]:
        kept: list[ir.Node] = []
        count, fresh = 0, False
        for value, _ in self._ranked(best):
            new = [each for each in dict.fromkeys(around(value)) if each in self._nodes]
            new = [each for each in new if each not in (*kept, *self._mixing)]
            if new and self._share([*kept, *new]) <= _MOST_KEPT and count < _TENSORS_TO_KEEP[-1]:
                kept, count, fresh = [*kept, *new], count + 1, True
                if count in _TENSORS_TO_KEEP:
                    fresh = False
                    yield [*map(name_of, kept)]
        if fresh:
            yield [*map(name_of, kept)]

    def _blame(self, best: _Attempt, *, repair: bool) -> Finding:
        (comparison,), kept = best.judgement.comparisons, {*best.plan.sensitive, *best.plan.mixing}
        rounded = {
            value.producer() or value.consumers()[0]: error
            for value, error in reversed(self._ranked(best))
            if not kept >= {name_of(node) for node in around(value) if node in self._nodes}
        }
        blamed = sorted(rounded, key=lambda node: -rounded[node])[:_BLAMED]
        failing = [each for each in comparison.outputs if not each.agrees]
        names = ", ".join(repr(each.name) for each in failing)
        alone = ", ".join(f"{rounded[node]:.2g}" for node in blamed)
        message = (
            f"int8 is over its budget at {names}: {failing[0].reason}; rounding harms most at "
            f"these nodes (each alone: {alone})"
        )
        message += _NOT_ROUNDING * (not is_only_imprecise(comparison))
        fix = _WAYS_OUT if repair else "`build` and `quantize` repair this, without --no-repair"
        if repair and self._mixing and not best.plan.mixing:
            parts = ",".join(map(name_of, free_inputs(self._mixing)))
            fix = f"end the model before unlike ranges are joined: --outputs {parts}"
        source: Literal["simulator", "onnxruntime"] = (
            "simulator" if self._by_vendor else "onnxruntime"
        )
        return Finding(codes.OVER_BUDGET, "wrong", origins(*blamed), message, fix, None, source)

    def _report(self, plan: Plan) -> Int8:
        higher = partial(self._target.backend.higher_precision, self._target.settings.chip)
        mixing, sensitive = (
            [node for node in self._nodes if node.name in names]
            for names in (plan.mixing, plan.sensitive)
        )
        kept = (
            Kept(origins(*mixing), "mixed ranges", higher(mixing=True), self._share(mixing)),
            Kept(origins(*sensitive), "sensitive", higher(mixing=False), self._share(sensitive)),
        )
        count = len(self._evidence.calibration)
        count = min(count, MOST_FOR_A_VENDOR) if self._by_vendor else count
        return Int8(
            str(plan.method), count, tuple(each for each in kept if each.nodes), tuple(self._tried)
        )


def _harm(exact: list[Sample], rounded: list[Sample]) -> float:
    return worst(guard([*map(Answer, exact)], rounded, TOLERANCES["int8"], "onnxruntime"))


def _refusals(attempt: _Attempt) -> int:
    return sum(each.verdict == "refused" for each in attempt.judgement.findings)

"""Carrying out a plan: fit, place, quantize, compile and compare."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path

from npufit.backends.onnx_part import ONNX_PART
from npufit.model.graph import is_quantized
from npufit.model.io import save_model
from npufit.model.lineage import origins
from npufit.results import Comparison, Finding, Ran
from npufit.runtime.domain import intersection
from npufit.stages.compiler.judge import judge
from npufit.stages.job.job import Job
from npufit.stages.job.target import Target
from npufit.stages.search.fitting import Fitted, fit, verify_fitted
from npufit.stages.search.integers import exact_devices, exact_integers
from npufit.stages.search.plan import Plan, Trial
from npufit.stages.search.quantizer import Quantizer


@dataclass
class _Fit:
    """What plans with the same rewrites share."""

    job: Job
    fitted: Fitted
    files: list[Path]
    comparisons: list[Comparison]
    faults: list[Finding]

    @cached_property
    def quantizer(self) -> Quantizer:
        return Quantizer(self.fitted.model, self.job)


class Builder:
    """With a `file_name`, the fitted ONNX is itself what the user gets."""

    def __init__(self, job: Job, scratch: Path, file_name: str | None, *, compiles: bool) -> None:
        self._job, self._file_name, self._compiles = job, file_name, compiles
        self._folders = (scratch / f"trial-{number}" for number in count())
        self._fits: dict[object, _Fit] = {}
        # What the last plan took without fitting and calibration, which the next one can share.
        self.own_seconds = 0.0

    def build(self, plan: Plan) -> Trial:
        job, shared = self._job, self._fit(plan)
        fitted, foretold = shared.fitted, bool(job.constraints) and not self._compiles
        target, notes = self.placed(fitted, fitted.findings if foretold else plan.complaints)
        target, foreseen = target.with_options(plan.vendor_options), fitted.findings
        if target.devices:
            own = {*origins(*target.own_nodes(fitted.model))}
            foreseen = [each for each in foreseen if not each.nodes or each.nodes[0] in own]
        files, findings = [] if shared.faults else shared.files, [*notes, *foreseen, *shared.faults]
        notices = [*fitted.notices, *plan.notices]
        trial = Trial(plan, target, fitted, files, findings, notices, [*shared.comparisons])
        trial.domain = fitted.domain
        if not files or not self._compiles:
            return trial
        quantizer, reference = self.quantizer(trial), fitted.held_to(job.reference)
        start = job.budget.spent
        model = quantizer.model(plan.int8) if quantizer else fitted.model
        made = judge(
            model, foreseen, target, reference, self._folder(), fitted.requested, plan.int8
        )
        self.own_seconds = job.budget.spent - start
        comparisons = [*trial.comparisons, *made.comparisons]
        return replace(
            trial, findings=[*notes, *made.findings], comparisons=comparisons, judgement=made
        )

    def placed(self, fitted: Fitted, complaints: Sequence[Finding]) -> tuple[Target, list[Finding]]:
        """The target with a device for each node, and what there is to say of that."""
        constraints, target = self._job.constraints, self._job.target
        if constraints is None or not (constraints or complaints or fitted.inexact):
            return target, []
        from npufit.placement.assignment import assign  # its library is slow to import

        placement = assign(
            fitted.model.graph, constraints, complaints, target.profile.cost, fitted.inexact
        )
        devices = placement.devices | exact_devices(target, fitted.inexact)
        whole = {*devices.values()} <= {target.default_device}
        return replace(target, devices={} if whole else devices), placement.findings

    def quantizer(self, trial: Trial) -> Quantizer | None:
        """None: it is no int8 build, or the model came with its scales."""
        chooses = self._compiles and self._job.precision == "int8" and trial.files
        return (
            self._fit(trial.plan).quantizer
            if chooses and not is_quantized(trial.fitted.model.graph)
            else None
        )

    def _folder(self) -> Path:
        (folder := next(self._folders)).mkdir(parents=True)
        return folder

    def _fit(self, plan: Plan) -> _Fit:
        job, key = self._job, (plan.approximate, plan.declined, plan.forms)
        if key not in self._fits:
            spared = {name for each in plan.declined for name in each.nodes}
            spared |= job.constraints.elsewhere if job.constraints else set()
            allowed = replace(
                job.permissions(), approximate=plan.approximate, taken_back=frozenset(spared)
            )
            fitted = fit(job.source, job.target, allowed, job.reference, plan.forms)
            if job.constraints is not None:
                exact = exact_integers(job, job.target, fitted.model, fitted.domain)
                domain = intersection(fitted.domain, exact.domain)
                fitted = replace(fitted, domain=domain, inexact=exact.moved)
            fitted.declined.extend(plan.declined)
            files = save_model(fitted.model, self._folder() / (self._file_name or ONNX_PART))
            ran: Ran = "binary" if self._file_name else "stand-in"
            checked = verify_fitted(
                files[-1], fitted, job.reference, ran, int8=job.precision == "int8"
            )
            self._fits[key] = _Fit(job, fitted, files, *checked)
        return self._fits[key]

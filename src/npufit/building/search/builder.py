"""Carrying out a plan: fit, place, quantize, compile and compare."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path

from npufit.backends.onnx_part import ONNX_PART
from npufit.building.compiler.judge import judge
from npufit.building.search.edge_bounds import edge_domain
from npufit.building.search.edge_check import EdgeCheck, EdgeResults
from npufit.building.search.fitting import Fitted, fit, verify_fitted
from npufit.building.search.integers import calibrated_flags, exact_devices, exact_integers
from npufit.building.search.plan import Plan, Trial
from npufit.building.search.quantizer import Quantizer
from npufit.graph.io import save_model
from npufit.graph.lineage import origins
from npufit.graph.queries import is_quantized, name_of
from npufit.job.job import Job
from npufit.job.target import Target
from npufit.results import Comparison, Finding, Ran
from npufit.runtime.domain import intersection


@dataclass
class _Fit:
    """What plans with the same rewrites share."""

    job: Job
    fitted: Fitted
    files: list[Path]
    comparisons: list[Comparison]
    faults: list[Finding]
    _edge_checks: dict[object, EdgeCheck] = field(default_factory=dict)

    def edge_check(self, target: Target) -> EdgeCheck:
        if (key := frozenset(target.devices.items())) not in self._edge_checks:
            self._edge_checks[key] = EdgeCheck(self.job, self.fitted, self.files[-1], target)
        return self._edge_checks[key]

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
        fitted, only_predicted = shared.fitted, bool(job.constraints) and not self._compiles
        target, notes = self.placed(fitted, fitted.findings if only_predicted else plan.unsupported)
        target, predicted = target.with_options(plan.vendor_options), fitted.findings
        if target.devices:
            own = {*origins(*target.own_nodes(fitted.model))}
            predicted = [each for each in predicted if not each.nodes or each.nodes[0] in own]
        files, findings = (
            [] if shared.faults else shared.files,
            [*notes, *predicted, *shared.faults],
        )
        notices = [*fitted.notices, *plan.notices]
        trial = Trial(plan, target, fitted, files, findings, notices, [*shared.comparisons])
        trial.domain = fitted.domain
        if not files:
            return trial
        trial.edge_check = check = shared.edge_check(target)
        if not self._compiles:
            return self._with_edges(trial, check.results())
        quantizer, reference = self.quantizer(trial), fitted.held_to(job.reference)
        start = job.budget.spent
        model = quantizer.model(plan.int8) if quantizer else fitted.model
        edges = [edge.sample for edge in check.for_the_build] if plan.builds_edges else []
        place = self._folder(), fitted.requested, plan.int8
        made = judge(model, predicted, target, reference, *place, edges, check.steps)
        self.own_seconds = job.budget.spent - start
        comparisons = [*trial.comparisons, *made.comparisons]
        trial = replace(
            trial, findings=[*notes, *made.findings], comparisons=comparisons, judgement=made
        )
        built = trial.built
        return (
            self._with_edges(trial, check.results(made.edge_outputs, built.ran)) if built else trial
        )

    def _with_edges(self, trial: Trial, results: EdgeResults) -> Trial:
        """A plain file has no domain, so its user is told the bounds."""
        job = self._job
        domain, findings = edge_domain(results, job.edges, job.precision)
        trial = replace(trial, edge_faults=results.faults)
        if self._file_name:
            trial.notices += [f"input {name!r} must have {each}" for name, each in domain.items()]
        else:
            trial.domain = intersection(trial.domain, domain)
        if trial.agrees:  # else the difference on the samples is the one to look at
            trial.findings = [*trial.findings, *findings]
        return trial

    def fitted(self, plan: Plan) -> Fitted:
        return self._fit(plan).fitted

    def placed(
        self, fitted: Fitted, unsupported: Sequence[Finding]
    ) -> tuple[Target, list[Finding]]:
        """The target with a device for each node, and what there is to say of that."""
        constraints, target = self._job.constraints, self._job.target
        if constraints is None or not (constraints or unsupported or fitted.inexact):
            return target, []
        from npufit.transforms.placement.assignment import assign  # its library is slow to import

        placement = assign(
            fitted.model.graph, constraints, unsupported, target.profile.cost, fitted.inexact
        )
        devices = placement.devices | exact_devices(target, fitted.inexact)
        whole = {*devices.values()} <= {target.default_device}
        return replace(target, devices={} if whole else devices), placement.findings

    def quantizer(self, trial: Trial) -> Quantizer | None:
        """None: it is no int8 build, or the model came with its scales."""
        chooses = self._compiles and self._job.traits.needs_calibration and trial.files
        return (
            self._fit(trial.plan).quantizer
            if chooses and not is_quantized(trial.fitted.model.graph)
            else None
        )

    def _folder(self) -> Path:
        (folder := next(self._folders)).mkdir(parents=True)
        return folder

    def _fit(self, plan: Plan) -> _Fit:
        job, key = self._job, (plan.approximate, plan.declined, plan.forms, plan.out_of_range)
        if key not in self._fits:
            spared = {name for each in plan.declined for name in each.nodes}
            spared |= job.constraints.elsewhere if job.constraints else set()
            allowed = replace(
                job.permissions(),
                approximate=plan.approximate,
                taken_back=frozenset({*spared, *job.wide_nodes}),
                out_of_range=frozenset(plan.out_of_range),
            )
            fitted = fit(job.source, job.target, allowed, job.reference, plan.forms)
            if job.constraints is not None:
                known = intersection(fitted.domain, job.made_inputs)
                exact = exact_integers(job, job.target, fitted.model, known)
                domain = intersection(fitted.domain, exact.domain, calibrated_flags(job))
                fitted = replace(
                    fitted, domain=domain, inexact={**exact.moved, **_wide(job, fitted)}
                )
            fitted.declined.extend(plan.declined)
            files = save_model(fitted.model, self._folder() / (self._file_name or ONNX_PART))
            ran: Ran = "binary" if self._file_name else "stand-in"
            checked = verify_fitted(
                files[-1], fitted, job.reference, ran, int8=job.traits.needs_calibration
            )
            self._fits[key] = _Fit(job, fitted, files, *checked)
        return self._fits[key]


def _wide(job: Job, fitted: Fitted) -> dict[str, str]:
    """The nodes of a state that need float32. On a CPU, int8 leaves them so in any case."""
    nodes = () if job.has_engine and job.traits.needs_calibration else fitted.model.graph
    wide = job.wide_nodes
    return {name_of(node): wide[name] for node in nodes for name in origins(node) if name in wide}

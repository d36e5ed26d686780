"""Carrying out a plan: fit, place, quantize, compile and compare."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path

import onnx_ir as ir

from npufit.backends.onnx_part import ONNX_PART
from npufit.building.compiler.judge import judge
from npufit.building.search.edge_bounds import edge_domain
from npufit.building.search.edge_check import EdgeCheck, EdgeResults
from npufit.building.search.engines import EngineBuild, engine_build
from npufit.building.search.fitting import Fitted, fit, verify_fitted
from npufit.building.search.form_search import FormSearch
from npufit.building.search.host_tail import with_tail
from npufit.building.search.integers import calibrated_flags, exact_devices, exact_integers
from npufit.building.search.plan import Plan, Trial
from npufit.building.search.quantizer import Quantizer
from npufit.graph.io import save_model
from npufit.graph.lineage import origins
from npufit.graph.queries import is_quantized, name_of
from npufit.job.job import Job
from npufit.job.target import Target
from npufit.kinds import Ran
from npufit.results import Comparison, Finding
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
    def quantizer(self) -> Quantizer | None:
        calibrates = _calibrates(self.job, self.fitted.model)
        return Quantizer(self.fitted, self.files, self.job) if calibrates else None


class Builder:
    """With a `file_name`, the fitted ONNX is itself what the user gets."""

    def __init__(self, job: Job, scratch: Path, file_name: str | None = None) -> None:
        self.job, self._file_name = job, file_name
        self._folders = (scratch / f"trial-{number}" for number in count())
        self.forms = FormSearch(job)
        self._fits: dict[object, _Fit] = {}
        self._engine_builds: dict[str, EngineBuild | None] = {}
        # What the last plan took without fitting and calibration, which the next one can share.
        self.own_seconds = 0.0

    def build(self, plan: Plan) -> Trial:
        job, shared = self.job, self._fit(plan)
        fitted, only_predicted = shared.fitted, bool(job.constraints) and not job.compiles
        target, notes = self.placed(fitted, fitted.findings if only_predicted else plan.unsupported)
        target, predicted = target.with_options(plan.vendor_options), fitted.findings
        target = with_tail(target, job, plan, fitted.model, predicted)
        if target.devices:
            own = {*origins(*target.own_nodes(fitted.model))}
            predicted = [found for found in predicted if not found.nodes or found.nodes[0] in own]
        files = [] if shared.faults else shared.files
        findings = [*notes, *predicted, *shared.faults]
        notices, comparisons = [*fitted.notices, *plan.notices], shared.comparisons
        trial = Trial(plan, target, fitted, files, findings, notices, comparisons, fitted.domain)
        if not files:
            return trial
        trial = replace(trial, edge_check=(check := shared.edge_check(target)))
        if not job.compiles:
            return self._with_edges(trial, check.results())
        trial = self._compiled(trial, predicted, check)
        made = trial.judgement
        assert made is not None
        trial = replace(trial, findings=[*notes, *made.findings]).noted(*made.compilation.notices)
        if not trial.built:
            return trial
        return self._with_edges(trial, check.results(made.edge_outputs, trial.built.ran))

    def _compiled(self, trial: Trial, predicted: Sequence[Finding], check: EdgeCheck) -> Trial:
        job, plan, fitted, target = self.job, trial.plan, trial.fitted, trial.target
        reference, host = fitted.held_to(job.reference), plan.engine and self.engine_build(plan)
        quantizer = self.quantizer(trial)  # its calibration is no part of this plan's own time
        if quantizer and target.wide_activations:
            plan = replace(plan, int8=quantizer.all_in_higher_precision(plan.int8, target))
            trial = replace(trial, plan=plan)
        start = job.budget.spent
        if host:
            model, target, folder = host.model, host.target, host.folder
            fitted = replace(fitted, rewrites=[*host.rewrites])
            trial = replace(trial, fitted=fitted, domain=intersection(trial.domain, host.domain))
        else:
            model, folder = self._model(plan, target), self._folder()
        if plan.final_options:
            target = target.with_options(target.backend.final_options(model, target.settings))
        edges = [edge.sample for edge in check.for_the_build] if plan.builds_edges else []
        given = model, predicted, target, reference, folder, fitted.requested, plan.int8
        made = judge(*given, edges, check.steps, host.run if host else None)
        self.own_seconds = job.budget.spent - start
        comparisons = [*trial.comparisons, *made.comparisons]
        return replace(trial, target=target, comparisons=comparisons, judgement=made)

    def _with_edges(self, trial: Trial, results: EdgeResults) -> Trial:
        """A plain file has no domain, so its user is told the bounds."""
        domain, findings = edge_domain(results, self.job.edges, self.job.precision)
        trial = replace(trial, edge_faults=results.faults)
        if trial.agrees:  # else the difference on the samples is the one to look at
            trial = replace(trial, findings=[*trial.findings, *findings])
        if self._file_name:
            return trial.noted(*(f"input {name!r} must have {own}" for name, own in domain.items()))
        return replace(trial, domain=intersection(trial.domain, domain))

    def engine_build(self, plan: Plan) -> EngineBuild | None:
        """A race compiles it and a trial runs it, so they share it."""
        if (key := repr((plan.engine, plan.int8))) not in self._engine_builds and plan.engine:
            model = self._model(plan, self.job.target)
            given = plan.engine, model, self.fitted(plan).rewrites, self._folder()
            self._engine_builds[key] = engine_build(self.job, *given)
        return self._engine_builds.get(key)

    def fitted(self, plan: Plan) -> Fitted:
        return self._fit(plan).fitted

    def placed(
        self, fitted: Fitted, unsupported: Sequence[Finding]
    ) -> tuple[Target, list[Finding]]:
        """The target with a device for each node, and what there is to say of that."""
        constraints, target = self.job.constraints, self.job.target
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
        return self._fit(trial.plan).quantizer if trial.files else None

    def _model(self, plan: Plan, target: Target) -> ir.Model:
        """What the compiler gets."""
        shared = self._fit(plan)
        return (
            shared.quantizer.model(plan.int8, target) if shared.quantizer else shared.fitted.model
        )

    def _folder(self) -> Path:
        (folder := next(self._folders)).mkdir(parents=True)
        return folder

    def _fit(self, plan: Plan) -> _Fit:
        job = self.job
        key = plan.approximate, plan.declined, plan.forms, plan.fast_forms, plan.out_of_range
        if key not in self._fits:
            spared = {name for rewrite in plan.declined for name in rewrite.nodes}
            spared |= job.constraints.elsewhere if job.constraints else set()
            calibrated = _calibrates(job, job.source.simplified) and not job.has_engine
            in_8_bits = calibrated and not job.target.wide_activations
            allowed = replace(
                job.permissions(),
                approximate=plan.approximate,
                taken_back=frozenset({*spared, *job.wide_nodes}),
                out_of_range=frozenset(plan.out_of_range),
                calibrated=calibrated,
                eases_outliers=in_8_bits and job.options.search.repair,
            )
            fitted = fit(job.source, job.target, allowed, job.reference, plan.forms)
            if plan.fast_forms:
                fitted.rewrites.extend(self.forms.speed_up(fitted, allowed.taken_back))
            if job.constraints is not None:
                known = intersection(fitted.domain, job.made_inputs)
                exact = exact_integers(job, job.target, fitted.model, known)
                domain = intersection(fitted.domain, exact.domain, calibrated_flags(job))
                inexact = {**exact.moved, **_wide(job, fitted)}
                fitted = replace(fitted, domain=domain, inexact=inexact)
            fitted.declined.extend(plan.declined)
            files = save_model(fitted.model, self._folder() / (self._file_name or ONNX_PART))
            ran: Ran = "binary" if self._file_name else "stand-in"
            checked = verify_fitted(
                files[-1], fitted, job.reference, ran, int8=job.traits.needs_calibration
            )
            self._fits[key] = _Fit(job, fitted, files, *checked)
        return self._fits[key]


def _calibrates(job: Job, model: ir.Model) -> bool:
    return job.compiles and job.traits.needs_calibration and not is_quantized(model.graph)


def _wide(job: Job, fitted: Fitted) -> dict[str, str]:
    """The nodes of a state that need float32. On a CPU, int8 leaves them so in any case."""
    nodes = () if job.has_engine and job.traits.needs_calibration else fitted.model.graph
    wide = job.wide_nodes
    return {name_of(node): wide[name] for node in nodes for name in origins(node) if name in wide}

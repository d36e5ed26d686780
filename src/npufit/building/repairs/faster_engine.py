"""On this machine, other engines and forms may be faster. `--tune` times them."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import onnx_ir as ir

from npufit.backends.copy.backend import copied_nodes
from npufit.building.search.engines import (
    COPIED,
    UNTOUCHED,
    EngineChoice,
    installed_engines,
    with_rules,
)
from npufit.building.search.plan import Plan, Trial
from npufit.building.search.quantizer import Quantizer
from npufit.building.search.search import Proposals, Repair, Search
from npufit.building.speed.tuning import Tuner
from npufit.job.job import Job
from npufit.results import Int8Form
from npufit.transforms.placement.constraints import NPU
from npufit.transforms.quantization.forms import STANDARD, WEIGHTS
from npufit.transforms.quantization.layers import PRODUCTS
from npufit.transforms.rewrites.rules.attention import drop_nan_guard, mask_in_place_of_guard
from npufit.transforms.rewrites.speed import prelu_by_convolutions

# int8 weights alone speed up products, and no Conv. They race where those do this much of the work.
_MOSTLY = 0.5
# onnxruntime's blocked layout helps most networks, and costs some more in reordering than it saves.
_PLAIN_LAYOUT = {"optimization.disable_specified_optimizers": "NchwcTransformer"}
# Its kernel for a sum with a LayerNormalization can be slower than the two apart.
_SEPARATE_NORMALISATION = {"optimization.disable_specified_optimizers": "SkipLayerNormFusion"}


def propose(search: Search, trial: Trial) -> Proposals:
    job, seconds = search.job, search.job.options.search.tune
    if not trial.judgement or (job.traits.needs_calibration and not trial.agrees):
        return
    if not seconds:  # nothing is timed, but large patches are still copied
        if _is_plain_cpu_build(job) and copied_nodes(trial.judgement.model.graph):
            choice = EngineChoice(job.target.profile.backend, COPIED)
            yield choice.label, replace(trial.plan, engine=choice)
        return
    if job.target.default_device == NPU:  # there the time is for the layers' forms
        return
    choices = _choices(job, trial.judgement.model)
    plans = [replace(trial.plan, engine=choice) for choice in choices]
    if quantizer := search.builder.quantizer(trial):
        plans = [*_in_other_forms(plans, quantizer, trial.plan)]
    tuner = Tuner(search.builder, plans, seconds)
    try:
        with closing(tuner.fastest_first()) as ranked:
            yield from (("the fastest on all samples", plan) for plan in ranked)
    finally:
        search.interrupted |= tuner.interrupted


def keeps(old: Trial, new: Trial) -> bool:
    return new.works and (not old.works or new.ordinary_faults <= old.ordinary_faults)


def _is_plain_cpu_build(job: Job) -> bool:
    is_free = job.bundles and not (job.target.engine or job.constraints)
    return is_free and job.target.profile.chip == "cpu" and not job.traits.needs_calibration


def _choices(job: Job, fitted: ir.Model) -> Iterator[EngineChoice]:
    """The untouched model first, and TVM last, as it takes what is left of the time."""
    engines, disabled = installed_engines(job.target), job.allowed.disabled
    quick, operators = [name for name in engines if name != "tvm"], _operators(fitted)

    def in_each(form: str, *rules: str) -> list[EngineChoice]:
        fires = not rules or with_rules(fitted, rules, job.target)[1]
        return [EngineChoice(name, form, rules) for name in quick if fires]

    yield from in_each(UNTOUCHED) if not job.traits.needs_calibration else ()
    yield from in_each(COPIED) if copied_nodes(fitted.graph) else ()
    if job.traits.needs_calibration or _operators(job.source.as_given) != operators:
        yield from in_each("fitted")
    if "PRelu" in operators and prelu_by_convolutions.code not in disabled:
        yield from in_each("PRelu rewritten", prelu_by_convolutions.code)
    # An exporter's check for NaN behind a Softmax keeps an engine from fusing the attention.
    guards = tuple(
        r.code for r in (drop_nan_guard, mask_in_place_of_guard) if r.code not in disabled
    )
    plain = in_each("plain attention", *guards) if guards and "IsNaN" in operators else []
    yield from plain
    if "onnxruntime" in quick and "Softmax" in operators:
        form = "plain attention, " * bool(plain) + "separate normalisation"
        yield EngineChoice("onnxruntime", form, guards * bool(plain), _SEPARATE_NORMALISATION)
    if "onnxruntime" in quick and "Conv" in operators:
        yield EngineChoice("onnxruntime", "plain layout", (), _PLAIN_LAYOUT)
    if "tvm" in engines:
        yield EngineChoice("tvm", "channels last, tuned")


def _in_other_forms(plans: Sequence[Plan], quantizer: Quantizer, best: Plan) -> Iterator[Plan]:
    """Those of the search's int8 model, and its other forms where an engine fuses them."""
    own = best.int8
    # A repair has shown that the forms before its own lose too much.
    others = quantizer.forms_after(own) if own.form else [*quantizer.forms]
    others = [form for form in others if form != quantizer.form(own)]
    if quantizer.share([node for node in quantizer.nodes if node.op_type in PRODUCTS]) < _MOSTLY:
        others = [form for form in others if form != WEIGHTS]

    def in_form(choice: EngineChoice, form: Int8Form) -> Plan:
        return replace(best, engine=choice, int8=replace(own, form=form))

    quick = [plan for plan in plans if plan.engine and plan.engine.name != "tvm"]
    yield from quick
    for name in dict.fromkeys(plan.engine.name for plan in quick if plan.engine):
        fused = [form for form in others if name != "onnxruntime" or form in (STANDARD, WEIGHTS)]
        yield from (in_form(EngineChoice(name, f"int8 {form}"), form) for form in fused)
    for plan in plans[len(quick) :]:
        form = quantizer.fastest_form("tvm")
        yield in_form(plan.engine, form) if plan.engine and form in others else plan


def _operators(model: ir.Model) -> list[str]:
    return [node.op_type for node in model.graph if node.op_type != "Constant"]


REPAIR = Repair(95, propose, keeps, last=True)

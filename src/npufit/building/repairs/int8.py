"""An int8 build gets its best calibration and, if need be, less of it is rounded."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from npufit import codes
from npufit.backends.protocol import Int8Plan, get_backend
from npufit.building.search.plan import Trial
from npufit.building.search.quantizer import Quantizer
from npufit.building.search.search import Proposals, Repair, Search
from npufit.graph.ending import with_ends
from npufit.graph.lineage import origins
from npufit.graph.queries import name_of
from npufit.job.job import Job
from npufit.job.target import ENGINES
from npufit.results import Finding, Int8Form
from npufit.runtime.onnxruntime_executor import VERSION
from npufit.transforms.quantization.forms import STANDARD, WEIGHTS
from npufit.verdict.comparisons import is_another_function

_TENSORS_TO_KEEP, _BLAMED = (1, 2, 4, 8, 16, 32), 3
# With more of its operations in a higher precision, it is no int8 model.
_MOST_KEPT = 0.5
# Nodes are not kept for less gain than this.
_WORTH_KEEPING = 0.95
_FIRST_FAST_WITH_WEIGHTS = (1, 25)
_WAYS_OUT = "calibrate on more real samples, or {}"


def propose(search: Search, trial: Trial) -> Proposals:
    quantizer, plan, own = search.builder.quantizer(trial), trial.plan, trial.plan.int8
    # What the chip refuses is settled first, as that changes what there is to round.
    if quantizer is None or trial.built is None or trial.refusals:
        return
    if quantizer.form(own) == WEIGHTS:
        return
    tried = [other.int8 for other in search.tried if other.differs_only_in_int8(plan)]
    repairs = search.job.options.search.repair and not trial.agrees
    # A detector within its budget still has better scores if they do not share the boxes' scale.
    detects = any(output.task == "detections" for output in trial.built.outputs)
    parts = repairs or (search.job.options.search.repair and detects)
    if parts and not any(other.mixing for other in tried) and (nodes := _mixing(quantizer, trial)):
        mixing = replace(own, mixing=tuple(map(name_of, nodes)))
        yield "int8 with unlike ranges kept apart", replace(plan, int8=mixing)
    # Each try of a vendor's is a whole build, so it is made only where it is needed.
    for method in quantizer.methods if repairs or not quantizer.by_vendor else ():
        if method not in map(quantizer.method, tried):
            yield f"int8 by {method}", replace(plan, int8=replace(own, method=method))
    # In an engine that fuses them, unrounded activations cost less than layers in floats.
    forms = quantizer.forms_after(own) if repairs else []
    yield from _in_forms(trial, forms[:-1] if _may_fuse(search.job) else [])
    yield from _with_sensitive(quantizer, trial, own, tried) if repairs else ()
    # A tensor that is rounded on both sides of an activation needs a form and a kept layer at once.
    for later in forms[:-1]:
        yield from _in_forms(trial, [later])
        yield from _with_sensitive(quantizer, trial, replace(own, form=later), tried)
    yield from _in_forms(trial, forms[-1:])
    if repairs and trial.target.higher_precision == "int16":  # its user has no floats to turn to
        yield "all layers in int16", replace(plan, int8=quantizer.all_in_higher_precision(own))


def _with_sensitive(
    quantizer: Quantizer, trial: Trial, own: Int8Plan, tried: Sequence[Int8Plan]
) -> Proposals:
    form = quantizer.form(own)
    most = max((len(plan.sensitive) for plan in tried if quantizer.form(plan) == form), default=0)
    for nodes in _ever_more_sensitive(quantizer, trial, own):
        if len(nodes) > most:
            words = f"int8 with a higher precision at {len(nodes)} of the nodes"
            yield words, replace(trial.plan, int8=replace(own, sensitive=nodes))


def _in_forms(trial: Trial, forms: Sequence[Int8Form]) -> Proposals:
    for form in forms:
        own = replace(trial.plan.int8, form=form)
        own = Int8Plan(form=form) if form == WEIGHTS else own
        yield f"int8 in the form {form!r}", replace(trial.plan, int8=own)


def _may_fuse(job: Job) -> bool:
    """onnxruntime computes a Conv in integers only if its result is rounded too."""
    races = job.options.search.tune and not job.target.engine
    engines = ENGINES if races else [job.target.profile.backend]
    return any(e != "onnxruntime" and get_backend(e).installed_version(None) for e in engines)


def keeps(old: Trial, new: Trial) -> bool:
    if new.built is None or new.refusals > old.refusals:
        return False
    if (
        old.agrees
        and new.agrees
        and {output.task for output in new.built.outputs} == {"detections"}
    ):
        return (new.severity, new.error) < (old.severity, old.error)  # most values are no result
    if old.agrees or new.agrees:  # then the loss is too coarse to tell, so the errors do
        return new.agrees and (not old.agrees or new.error < old.error)
    if new.plan.int8.form == WEIGHTS:  # no repair follows it, and it leaves no layer to blame
        return False
    # One output's repair does not show while another is worse, and it costs next to nothing.
    if new.plan.int8.mixing != old.plan.int8.mixing:
        return new.severity <= old.severity
    share = _WORTH_KEEPING if new.plan.int8.sensitive != old.plan.int8.sensitive else 1.0
    return new.severity < share * old.severity or (
        new.severity <= old.severity and new.error < share * old.error
    )


def _ranked(quantizer: Quantizer, trial: Trial, own: Int8Plan) -> list[tuple[ir.Value, float]]:
    assert trial.judgement is not None
    ranked, tail = quantizer.ranked(own, trial.judgement.all_outputs), trial.target.tail
    return [(v, harm) for v, harm in ranked if not (node := v.producer()) or node.name not in tail]


def _mixing(quantizer: Quantizer, trial: Trial) -> list[ir.Node]:
    """The host's tail is in floats already."""
    return [node for node in quantizer.mixing if node.name not in trial.target.tail]


def _ever_more_sensitive(
    quantizer: Quantizer, trial: Trial, own: Int8Plan
) -> Iterator[tuple[str, ...]]:
    kept, count = list[ir.Node](), 0
    for value, _ in _ranked(quantizer, trial, own):
        near = quantizer.around(value, own)
        new = [node for node in near if node not in (*kept, *quantizer.mixing)]
        if new and count < _TENSORS_TO_KEEP[-1] and quantizer.share([*kept, *new]) <= _MOST_KEPT:
            kept, count = [*kept, *new], count + 1
            if count in _TENSORS_TO_KEEP:
                yield tuple(map(name_of, kept))
    if count not in _TENSORS_TO_KEEP:
        yield tuple(map(name_of, kept))


def conclude(search: Search, trial: Trial) -> Trial:
    """Names the layers to blame, unless a fault has been placed."""
    quantizer, built, own = search.builder.quantizer(trial), trial.built, trial.plan.int8
    placed = any(finding.verdict == "wrong" and finding.nodes for finding in trial.findings)
    if quantizer is None or built is None or placed:
        return trial
    form = quantizer.form(own)
    if built.agrees or form == WEIGHTS:
        return trial.noted(*_where_slow(search.job, quantizer, form)) if built.agrees else trial
    rounded = {
        value.producer() or value.consumers()[0]: error
        for value, error in reversed(_ranked(quantizer, trial, own))
        if not own.kept >= {*map(name_of, quantizer.around(value, own))}
    }
    blamed = sorted(rounded, key=lambda node: -rounded[node])[:_BLAMED]
    failing = [output for output in built.outputs if not output.agrees]
    message = (
        f"int8 loses too much at {', '.join(repr(output.name) for output in failing)}: "
        f"{failing[0].reason}; rounding harms most at these nodes (each alone: "
        f"{', '.join(f'{rounded[node]:.2g}' for node in blamed)})"
    )
    if is_another_function(built):
        message += ", but explains little: suspect the weights or the compiler"
    has_floats = trial.target.higher_precision != "int16"
    fix = usual = _WAYS_OUT.format(
        "use a float precision" if has_floats else "--place these nodes on cpu"
    )
    if not search.job.options.search.repair:
        fix = "`build` and `quantize` repair this, without --no-repair"
    elif not search.job.budget.is_ample:
        fix = "the time ran out: run the same command again to continue, or give a larger --budget"
    elif _mixing(quantizer, trial) and not own.mixing:
        fix = "end the model before values with different ranges are joined: --outputs"
        fix = with_ends(fix, search.job.source.as_given.graph, origins(*quantizer.mixing)) or usual
    if search.job.options.reference.tolerance is not None and not is_another_function(built):
        fix += f"; a --tolerance over {trial.error:.2g} would accept this result"
    blame = Finding(
        codes.OVER_BUDGET,
        "wrong",
        origins(*blamed),
        message,
        fix,
        None,
        "simulator" if quantizer.by_vendor else "onnxruntime",
    )
    rest = [finding for finding in trial.findings if finding.code != codes.COMPILED_DIFFERS]
    return replace(trial, findings=[*rest, blame])


def _where_slow(job: Job, quantizer: Quantizer, form: Int8Form) -> Iterator[str]:
    convs = any(node.op_type == "Conv" for node in quantizer.nodes)
    if convs and form == WEIGHTS:
        yield "with int8 weights alone, Convs are smaller than in fp32 but not faster"
    if form == STANDARD or _may_fuse(job):
        return
    if form != WEIGHTS:
        yield (
            f"onnxruntime computes many Convs of the form {form!r} in floats; for speed, give "
            "--engine openvino or --tune"
        )
    elif tuple(map(int, VERSION.split(".")[:2])) < _FIRST_FAST_WITH_WEIGHTS:
        yield (
            f"onnxruntime {VERSION} turns int8 weights into floats in each run, which is slow; "
            "upgrade it, or give --engine openvino"
        )


REPAIR = Repair(30, propose, keeps, conclude)

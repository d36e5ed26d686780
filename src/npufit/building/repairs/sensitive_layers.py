"""Where the chip's best precision still spoils the answers, the layers to blame go to the CPU."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from npufit.analysis.ranges import observe_ranges
from npufit.building.search.plan import Trial
from npufit.building.search.search import Proposals, Repair, Search
from npufit.graph.lineage import origins
from npufit.graph.queries import name_of
from npufit.graph.work import count_operations
from npufit.transforms.placement.constraints import MOST_MOVED
from npufit.transforms.quantization.layers import around, tensors_of
from npufit.transforms.quantization.sensitivity import hardest, sensitivities
from npufit.verdict.comparisons import is_another_function

_TENSORS_TO_MOVE = (1, 3, 8, 20)


def propose(search: Search, trial: Trial) -> Proposals:
    job, plan, built = search.job, trial.plan, trial.built
    if not job.may_move_to_cpu or job.budget.left <= 0:
        return
    if built is None or built.agrees or is_another_function(built):
        return
    precision, quantizer = job.precision, search.builder.quantizer(trial)
    if quantizer and trial.target.higher_precision == "int16":
        precision = "int16"
        plan = replace(plan, int8=quantizer.all_in_higher_precision(plan.int8, trial.target))
    if precision not in ("fp16", "int16"):
        return
    message = f"rounding to {precision} here changes the answers too much"
    for nodes in _ever_more(search, trial, precision):
        words = f"the CPU for the most sensitive of the nodes ({len(nodes)})"
        yield words, plan.with_on_cpu(dict.fromkeys(origins(*nodes), message))


def _ever_more(search: Search, trial: Trial, precision: str) -> Iterator[list[ir.Node]]:
    assert trial.judgement is not None
    model, reference = trial.fitted.model, search.job.reference
    tensors = {name_of(value): value for value in tensors_of(trial.target.own_nodes(model))}
    ranges = observe_ranges(model, reference.samples)
    wide = reference.widened()
    samples = hardest(wide.samples, wide.answers, trial.judgement.all_outputs, wide.sole_reader)
    own = {name: ranges[name] for name in tensors if name in ranges}
    moved, most = list[ir.Node](), MOST_MOVED * count_operations(model.graph)
    for count, name in enumerate(
        sensitivities(model, own, samples, precision, wide.sole_reader), 1
    ):
        more = [*dict.fromkeys([*moved, *around(tensors[name])])]
        moved = more if count_operations(more) <= most else moved
        if moved and count in (*_TENSORS_TO_MOVE, len(own)):
            yield moved
        if count == _TENSORS_TO_MOVE[-1]:
            return


def keeps(old: Trial, new: Trial) -> bool:
    """Placement may move the rest too, and then nothing is built for the chip."""
    return new.agrees and bool(new.target.own_nodes(new.fitted.model))


REPAIR = Repair(65, propose, keeps)

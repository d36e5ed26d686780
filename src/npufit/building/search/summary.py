"""What `fix`, `quantize` and `build` report of their search."""

import math
from typing import Any

from npufit.building.search.plan import Trial
from npufit.building.search.search import Search
from npufit.graph.ending import findings_with_ends
from npufit.graph.lineage import origins
from npufit.results import Int8, Int8Try, Kept
from npufit.transforms.quantization.forms import WEIGHTS, left_in_floats


def common_fields(search: Search, best: Trial) -> dict[str, Any]:
    notices = (*search.job.notices, *best.notices, *search.job.reference.notices)
    return {
        "findings": findings_with_ends(best.findings, search.job.source.as_given.graph),
        "comparisons": tuple(best.comparisons),
        "notices": notices,
    }


def int8_summary(search: Search, best: Trial) -> Int8 | None:
    quantizer, plan = search.builder.quantizer(best), best.plan.int8
    if quantizer is None or best.built is None:
        return None
    kept, form, rounded = [], quantizer.form(plan), quantizer.nodes_of(plan)
    if quantizer.by_vendor and best.judgement:  # its forms may have added nodes
        rounded = [*best.judgement.model.graph]
    for names, mixing in ((plan.mixing, True), (plan.sensitive, False)):
        if nodes := [node for node in rounded if node.name in names]:
            higher = best.target.backend.higher_precision(best.target.settings.chip, mixing=mixing)
            share, named = quantizer.share(nodes), origins(*nodes)
            kept.append(Kept(named, "mixed ranges" if mixing else "sensitive", higher, share))
    if nodes := left_in_floats(quantizer.nodes, form):
        kept.append(Kept(origins(*nodes), "speed", "fp32", quantizer.share(nodes)))
    tried = [
        Int8Try(
            quantizer.method(trial.plan.int8),
            len(trial.plan.int8.kept),
            trial.error if trial.error < math.inf and trial.refusals <= best.refusals else None,
            quantizer.form(trial.plan.int8),
            trial.estimate.seconds if trial.estimate else None,
        )
        for trial in search.trials
        if trial.plan.differs_only_in_int8(best.plan)
    ]
    samples = 0 if form == WEIGHTS else len(quantizer.calibration)
    return Int8(quantizer.method(plan), samples, tuple(kept), tuple(tried), form)

"""Equal forms for a place at which the compiler fails, tried on that place alone."""

from collections.abc import Iterator
from itertools import islice

import onnx_ir as ir

from npufit import progress
from npufit.building.compiler.shrinking import Shrinker, cut
from npufit.building.search.fitting import Form, in_form
from npufit.graph.lineage import origins
from npufit.graph.opsets.convert import WORKING_OPSET, convert
from npufit.graph.queries import name_of
from npufit.graph.section import live_nodes
from npufit.job.job import Job
from npufit.results import Verdict
from npufit.tensors.spec import Sample
from npufit.transforms.rewrites.alternatives import alternatives

MOST_PLACES, _MOST_FORMS = 4, 16


def fixing_form(
    job: Job, model: ir.Model, place: set[str], cures: Verdict, shrinker: Shrinker, sample: Sample
) -> Form | None:
    """`place` names nodes of the user's file."""
    for form, changed in islice(_forms(job, model, place, cures), _MOST_FORMS):
        if job.budget.left <= 0:
            return None
        progress.step(f"trying rule {form.rule} at {form.node}")
        section = cut(changed, _at(changed, place), sample)
        if section and all(f.finding.verdict == "cpu" for f in shrinker.failures(section)):
            return form
    return None


def _forms(
    job: Job, model: ir.Model, place: set[str], cures: Verdict
) -> Iterator[tuple[Form, ir.Model]]:
    base, obstacles = convert(model, WORKING_OPSET)
    for rule, node in () if obstacles else alternatives(_at(base, place), job.allowed.disabled):
        form = Form(rule.code, name_of(node), cures)
        changed, rewrites = in_form(model, form, job.target)
        if any(place.intersection(rewrite.nodes) for rewrite in rewrites):
            yield form, changed


def _at(model: ir.Model, place: set[str]) -> list[ir.Node]:
    return [node for node in live_nodes(model.graph) if place.intersection(origins(node))]

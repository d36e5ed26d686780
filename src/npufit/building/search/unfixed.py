"""A model as it stands before a compiler, with no fix beyond what lets the compiler load it."""

import onnx_ir as ir

from npufit.building.compiler.shrinking import Failure, Shrinker
from npufit.building.search.fitting import newest_opset, start_conversion
from npufit.errors import NpufitError
from npufit.graph.ending import findings_with_ends
from npufit.graph.queries import opset_of
from npufit.graph.section import live_nodes
from npufit.importing.source import Source
from npufit.job.target import Target
from npufit.tensors.spec import Sample


def loadable(source: Source, target: Target) -> tuple[ir.Model, list[str]]:
    """The model, and a notice if it had to change."""
    own, newest = opset_of(source.as_given), newest_opset(target)
    if newest is None or own == newest or (own < newest and not target.opset):
        return source.as_given, []
    conversion = start_conversion(source.simplified.clone(), target)
    if conversion.findings:
        first = findings_with_ends(conversion.findings, source.as_given.graph)[0]
        raise NpufitError(
            f"at {', '.join(first.nodes)}, {first.message}. To continue, {first.fix}."
        )
    model = conversion.finish()[0]
    return model, [f"converted from opset {own} to {opset_of(model)}, and otherwise unchanged"]


def smallest(
    source: Source, model: ir.Model, sample: Sample, shrinker: Shrinker, failure: Failure
) -> Failure:
    """`failure` is of the whole of `model`, which is `loadable`."""
    plain = source.simplified
    if model is source.as_given and len(live_nodes(plain.graph)) != len(failure.section.nodes):
        # A cut through the arithmetic on shapes would make them inputs, so it is folded first.
        for found in shrinker.whole(plain, sample):
            if found.is_like(failure):
                return shrinker.shrink(plain, sample, found)
    return shrinker.shrink(model, sample, failure)

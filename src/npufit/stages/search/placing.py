"""A build's wishes for placement, and what a failed build teaches about it."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from npufit.backends.protocol import get_backend
from npufit.errors import NpufitError
from npufit.model.graph import name_of
from npufit.model.lineage import origins
from npufit.model.section import live_nodes
from npufit.placement.wishes import CUDA, Place, Wishes, WishReader
from npufit.results import Finding
from npufit.stages.compiler.shrinking import Shrinker
from npufit.stages.given.evidence import Evidence
from npufit.stages.given.source import Source
from npufit.stages.given.target import Target


def read_wishes(
    source: Source, target: Target, place: Place | None, colocate: Sequence[Sequence[str]]
) -> Wishes | None:
    """None: the build cannot be split."""
    if target.settings.raw_outputs or target.settings.compiled_camera:
        if place or colocate:
            raise NpufitError(
                "--raw-outputs and --input-format need the model in one part. Leave out --place "
                "and --colocate, or end the model earlier with --outputs."
            )
        return None
    reader, own = (
        WishReader(source.as_given.graph, target.profile.name, target.home),
        source.framework,
    )
    devices = reader.devices(place, own.pins if own else {})
    absent = {}
    if any(each.device == CUDA for each in devices.values()) and target.home != CUDA:
        if get_backend("cuda").installed_version(None) is None:
            absent[CUDA] = "onnxruntime has no CUDA provider here"
        elif not place:
            absent[CUDA] = f"the target is {target.profile.name}"
    return Wishes(target.home, devices, reader.groups(colocate, own.groups if own else ()), absent)


def at_home(model: ir.Model, target: Target) -> list[ir.Node]:
    nodes = live_nodes(model.graph)
    return [each for each in nodes if target.devices.get(name_of(each), target.home) == target.home]


def complaints(
    findings: Sequence[Finding], model: ir.Model, target: Target, evidence: Evidence
) -> list[Finding]:
    """The refusals and CPU layers with their nodes. A refusal that names none is traced."""
    named = [each for each in findings if each.nodes and each.verdict in ("cpu", "refused")]
    unnamed = [each for each in findings if not each.nodes and each.verdict == "refused"]
    if not unnamed or any(each.verdict == "refused" for each in named):
        return named
    shrinker = Shrinker(target, evidence.noise(target.settings.precision))
    sample, nodes = evidence.samples[0], at_home(model, target)
    for whole in shrinker.whole(model, sample, nodes):
        if whole.finding.verdict == "refused":
            last = shrinker.shrink(model, sample, whole).section.nodes[-1]
            twins = [
                n for n in nodes if (n.op_type, n.attributes) == (last.op_type, last.attributes)
            ]
            twins = twins if last.attributes else [last]
            return named + [
                replace(unnamed[0], nodes=origins(n), operator=n.op_type) for n in twins
            ]
    return named

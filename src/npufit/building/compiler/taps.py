"""A build's inner tensors, read by building it again with those as outputs too."""

import tempfile
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from npufit import progress
from npufit.building.compiler.compiling import compile_for
from npufit.building.compiler.judge import Judgement
from npufit.errors import NpufitError
from npufit.graph.lineage import origins
from npufit.graph.queries import given, is_float, name_of
from npufit.graph.section import declare, live_nodes
from npufit.graph.shapes import size_in_bytes, weight_bytes
from npufit.graph.stepwise import compute, feed
from npufit.importing.source import Source
from npufit.job.job import Job
from npufit.job.target import Target
from npufit.reference.reference import Reference
from npufit.tensors.spec import Sample
from npufit.transforms.placement.constraints import COPY

_MOST_BYTES = 1 << 30
_QUICK_BUILD, _LEAST_SECONDS = 60.0, 10.0
# With more weights than these, a vendor's compile is most of a build, and a plot would double it.
_MOST_WEIGHT_BYTES = 16 << 20
_POINTS_IN_A_PLOT, _MOST_BYTES_A_POINT = 24, 32 << 20
# A compiler merges these into the layer before, so their results are where its layers end.
_ENDS = ("Add", "Clip", "Gelu", "HardSwish", "LayerNormalization", "LeakyRelu", "PRelu", "Relu")


def tappable(source: Source, model: ir.Model, most: int | None = None) -> list[ir.Value]:
    """Float tensors of the original that `model` still has, spread evenly if they are too many."""
    kept = {name_of(value) for node in model.graph for value in given(node.outputs)}
    values = [
        value
        for node in live_nodes(source.simplified.graph)
        # A compiler may merge that into the input's layout, and then nothing makes the tap.
        if not (node.op_type == "Transpose" and given(node.inputs)[0].is_graph_input())
        for value in given(node.outputs)
        if value.name in kept and not value.is_graph_output()
        if is_float(value) and size_in_bytes(value) != 0
    ]
    if most:
        values = [value for value in values if (size_in_bytes(value) or 0) <= _MOST_BYTES_A_POINT]
        ends = [value for value in values if (node := value.producer()) and node.op_type in _ENDS]
        values = ends if len(ends) >= most else values
    total = sum(size_in_bytes(value) or 0 for value in values)
    step = max(-(-total // _MOST_BYTES), -(-len(values) // most) if most else 1, 1)
    return values[step - 1 :: step]


def tapped_run(
    judgement: Judgement, target: Target, reference: Reference, sample: Sample, exact: Sample
) -> Sample:
    """The tensors named in `exact`, as the target computes them. Empty: it does not build so."""
    model = judgement.model.clone()
    made = {name_of(value): value for node in model.graph for value in given(node.outputs)}
    taps = [made[name] for name in exact]
    declare(taps, exact)
    model.graph.outputs.extend(taps)
    target = replace(target, settings=replace(target.settings, raw_outputs=False))
    progress.step(f"building it again to read inner tensors ({len(taps):,})")
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch, progress.muted():
        one = replace(reference, samples=[sample])
        built = compile_for(target, model, one, Path(scratch), judgement.requested, judgement.plan)
    return built.outputs[0] if built.outputs else {}


def exact_values(source: Source, values: list[ir.Value], sample: Sample) -> Sample:
    model = source.simplified
    tensors = compute(model, values, feed(model.graph, sample))
    return {name_of(value): array for value, array in tensors.items()}


def errors_by_depth(job: Job, judgement: Judgement, target: Target) -> list[tuple[str, float]]:
    """For a build's report: some nodes, and the error of their outputs on the first sample.

    It takes another compile, which gets little time, as it only decorates the report.
    """
    source, reference, budget = job.source, job.reference, job.budget
    if not judgement.compilation.outputs:
        return []
    sample, noise = reference.samples[0], reference.noise(target.settings.precision)
    # TVM takes too long to build twice, and a tap would cut a strided copy in two.
    cheap = (
        target.backend.runs_its_builds
        and target.backend.engine != "tvm"
        and COPY not in target.devices.values()
        and not (target.backend.recipe and weight_bytes(judgement.model.graph) > _MOST_WEIGHT_BYTES)
        and budget.spent < min(_QUICK_BUILD, budget.left)
    )
    values = tappable(source, judgement.model, _POINTS_IN_A_PLOT) if cheap else []
    try:
        exact = exact_values(source, values, sample)
        with budget.cutting(max(budget.spent, _LEAST_SECONDS)):
            got = tapped_run(judgement, target, reference, sample, exact) if exact else {}
    except NpufitError:  # a plot is not worth a verified bundle
        exact, got = {}, {}
    exact, got = exact | reference.answers[0].outputs, got | judgement.compilation.outputs[0]
    return [
        (origins(node)[0], noise.distance(exact[name], got[name]))
        for node in source.simplified.graph
        for name in map(name_of, node.outputs)
        if name in got and exact[name].shape == got[name].shape
    ]

"""The real compiler's word on a model, which outranks the profile's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import onnx_ir as ir

from npufit import codes, progress
from npufit.analysis.switches import constant_advice
from npufit.backends.protocol import Compilation, Int8Plan, get_backend
from npufit.backends.worker import while_waiting
from npufit.building.compiler.compiling import compile_for
from npufit.graph.lineage import origins
from npufit.job.target import Target
from npufit.kinds import Ran
from npufit.reference.reference import Reference
from npufit.results import Comparison, Finding
from npufit.runtime.processor import lacking
from npufit.tensors.spec import Sample
from npufit.verdict.comparisons import is_only_imprecise, with_screened


@dataclass(frozen=True)
class Judgement:
    compilation: Compilation
    findings: list[Finding]
    comparisons: list[Comparison]
    # Holds the files of `compilation.part`.
    folder: Path
    # What the compiler got.
    model: ir.Model
    requested: Sequence[str] = ()
    plan: Int8Plan = field(default_factory=Int8Plan)
    # Whether it differs, and no known limit says why.
    unexplained: bool = False
    # On the reference's samples and the calibrated ones: the outputs, and their comparison.
    all_outputs: Sequence[Sample] = ()
    widened: Comparison | None = None
    edge_outputs: Sequence[Sample] = ()


def judge(
    model: ir.Model,
    predicted: Sequence[Finding],
    target: Target,
    reference: Reference,
    folder: Path,
    requested: Sequence[str] = (),
    plan: Int8Plan | None = None,
    edges: Sequence[Sample] = (),
    idle_tasks: Iterable[object] = (),
    run: Callable[[Sequence[Sample]], Compilation] | None = None,
) -> Judgement:
    """The build also runs the `edges`. `idle_tasks` are drawn from while the compiler works.

    `run` stands for the compiler, where the model is compiled already.
    """
    wide, plan = reference.widened(), plan or Int8Plan()
    samples = wide.samples
    fed = replace(reference, samples=[*samples, *edges])
    with while_waiting(chain(_measure_floor(target, reference), idle_tasks)):
        given = target, model, fed, folder, requested, plan
        compilation = run(fed.samples) if run else compile_for(*given)
    outputs, at_edges = compilation.outputs[: len(samples)], compilation.outputs[len(samples) :]
    compilation = replace(compilation, outputs=outputs[: len(reference.samples)])
    findings = _explained([*map(target.assessor.on_board, compilation.findings)], predicted)
    findings = _with_advice(findings, model.graph)
    if compilation.part is None:
        # The compiler stops at its first error, so the profile's are still worth knowing.
        confirmed = {replace(finding, source="profile") for finding in findings}
        rest = [
            finding
            for finding in predicted
            if finding not in confirmed and finding.verdict != "unknown"
        ]
        if any(finding.verdict == "refused" for finding in rest):
            findings = [
                finding
                if finding.fix or replace(finding, source="profile") in predicted
                else replace(finding, fix="see the finding above")
                for finding in findings
            ]
        return Judgement(compilation, rest + findings, [], folder, model)
    engine = compilation.engine or target.backend.engine
    ran: Ran = "simulator" if engine == "simulator" else "binary"
    ran = "stand-in" if stand_ins(compilation, target) else ran
    precision = target.settings.precision
    own = reference.compare(compilation.outputs, engine, precision, "built", ran)
    widened = None if wide is reference else wide.compare(outputs, engine, precision, "built", ran)
    comparison = with_screened(own, widened)
    findings += [finding for finding in predicted if finding.verdict == "risk"]
    known = [finding for finding in predicted if finding.verdict == "wrong"]
    if not comparison.agrees:
        findings += [*known, difference(comparison, explained=bool(known))]
    unexplained = not comparison.agrees and not known
    made = Judgement(
        compilation, findings, [comparison], folder, model, requested, plan, unexplained
    )
    return replace(made, all_outputs=outputs, widened=widened, edge_outputs=at_edges)


def _measure_floor(target: Target, reference: Reference) -> Iterator[object]:
    """Sample by sample. The comparison of a vendor's build in floats nearly always needs it."""
    if target.backend.recipe and not (target.settings.traits.is_integer or reference.quantized):
        floor = reference.criteria(target.settings.precision, "built").floor
        for sample in range(len(reference.samples)):
            with progress.muted():
                noise = floor.noise(0, sample)
            yield noise


def stand_ins(built: Compilation, target: Target) -> list[str]:
    """Why what ran here is not what ships."""
    reasons = [
        f"{part.file} is for {part.needs[0]}, so a build of the same model for this processor ran "
        "in its place"
        if lacking(part.needs)
        else get_backend(part.engine).stand_in(target.settings)
        for part in built.parts
    ]
    return list(dict.fromkeys(filter(None, reasons)))


def _explained(reported: Sequence[Finding], predicted: Sequence[Finding]) -> list[Finding]:
    """A compiler rarely says why. Where the profile predicted its verdict, that has the reason."""
    reasons = {
        (finding.verdict, finding.nodes[0]): finding for finding in predicted if finding.nodes
    }
    findings = []
    for finding in reported:
        keys = ((finding.verdict, name) for name in finding.nodes)
        reason = next((reasons[key] for key in keys if key in reasons), None)
        findings.append(replace(reason, source=finding.source) if reason else finding)
    return list(dict.fromkeys(findings))


def _with_advice(findings: Sequence[Finding], graph: ir.Graph) -> list[Finding]:
    advice = {origins(node): fix for node in graph if (fix := constant_advice(node))}
    return [
        replace(finding, fix=advice[finding.nodes], fixed_by=None)
        if finding.nodes in advice
        else finding
        for finding in findings
    ]


def difference(comparison: Comparison, *, explained: bool = False) -> Finding:
    failing = [output for output in comparison.outputs if not output.agrees]
    names = ", ".join(repr(output.name) for output in failing)
    where = "the simulator" if comparison.engine == "simulator" else comparison.engine
    fix = "none known; `npufit diff --target` names the layer, and `npufit build` looks for a fix"
    if explained:
        fix = "see the finding above"
    elif is_only_imprecise(comparison):
        fix = (
            "rounding alone does that. Give real --inputs if the samples were random, check the "
            "outputs' --task, or keep the layers that are most sensitive in floats with --place "
            "NODES=cpu"
        )
    elif not all(output.same_shape for output in failing):
        fix = (
            "a size depends on the data, and rounding moves values across its threshold; "
            "--place the layers before it on cpu"
        )
    return Finding(
        codes.COMPILED_DIFFERS,
        "wrong",
        (),
        f"in {where}, the built model's answers differ from the original's at {names}: "
        f"{failing[0].reason}",
        fix,
        source="simulator" if comparison.engine == "simulator" else "onnxruntime",
    )

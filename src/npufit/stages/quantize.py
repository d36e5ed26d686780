"""`npufit quantize`."""

from collections.abc import Sequence
from pathlib import Path

from npufit.files import StrPath, publish_files, require_file_output, staging
from npufit.model.io import save_model
from npufit.model.meanings import Tasks
from npufit.model.reference import Runner
from npufit.model.shapes import Shapes
from npufit.results import QuantizeResult, TaskMetric
from npufit.rewrites.driver import Permissions
from npufit.stages.given.evidence import gather_evidence, scale_notices
from npufit.stages.given.source import Model, open_source
from npufit.stages.given.target import choose_target
from npufit.stages.given.truth import labelled_inputs, read_truth
from npufit.stages.search.candidates import Search
from npufit.tensors.camera import Numbers, PictureOptions
from npufit.tensors.samples import Inputs, sample_files
from npufit.verdict.judge import Metric


def quantize(
    model: Model,
    inputs: Inputs | None,
    output: StrPath,
    *,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    tolerance: float | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    channel_order: str | None = None,
    repair: bool = True,
    metric: Metric | None = None,
    task: Tasks | None = None,
    labels: StrPath | None = None,
) -> QuantizeResult:
    """Writes the model as standard QDQ in int8, only if it keeps within its budget.

    With `repair`, the few nodes that int8 harms most may stay in floats. `metric(wanted, got)`
    replaces the task's measure: it gets both models' outputs, as one mapping for each sample.
    `task` says what the outputs mean, and with `labels` the result has the task's own metric.
    """
    inputs = labelled_inputs(inputs, labels)
    target = choose_target("cpu", None, "int8")
    source = open_source(
        model, target.profile, shapes, outputs, PictureOptions(mean, std, channel_order), inputs
    )
    notices, path = scale_notices(source, inputs), Path(output)
    protected = [*source.files, *sample_files(inputs)]
    require_file_output(path, protected)
    with staging(path) as stage:
        evidence = gather_evidence(source, inputs, tolerance, "int8", metric, task=task)
        truth = read_truth(labels, inputs, source, evidence)
        best = Search(source, target, evidence, True, stage / "search", path.name, repair).best(
            Permissions()
        )
        made = best.judgement
        ok = made is not None and any(each.agrees for each in made.comparisons)
        metrics: tuple[TaskMetric, ...] = ()
        if made and ok:
            files = save_model(made.model, stage / path.name)
            if truth:
                metrics = truth.measure(Runner(files[-1], list(evidence.meanings)).run)
            publish_files(files, path, protected)
    return QuantizeResult(
        ok=ok,
        findings=tuple(best.findings),
        comparisons=tuple(made.comparisons if made else best.comparisons),
        notices=(
            *source.notices,
            *best.fitted.notices,
            *notices,
            *evidence.notices,
            *(truth.notices if truth else ()),
        ),
        int8=made.int8 if made else None,
        output=path if ok else None,
        metrics=metrics,
    )

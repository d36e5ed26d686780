"""`npufit quantize`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from npufit.arguments import Constants, Model, Shapes, Tasks
from npufit.building.repairs import all_repairs
from npufit.building.search.builder import Builder
from npufit.building.search.search import Search
from npufit.building.search.summary import common_fields, int8_summary
from npufit.files import StrPath, publish_files, require_file_output, staging
from npufit.graph.io import save_model
from npufit.graph.session import Runner
from npufit.job.job import Job
from npufit.options import Options
from npufit.results import QuantizeResult, TaskMetric
from npufit.tensors.camera import Numbers
from npufit.tensors.samples import Inputs
from npufit.verdict.judge import Metric


def quantize(
    model: Model,
    inputs: Inputs | None,
    output: StrPath,
    *,
    shapes: Shapes | None = None,
    constants: Constants | None = None,
    outputs: Sequence[str] | None = None,
    tolerance: float | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    channel_order: str | None = None,
    resize: str | None = None,
    decode: StrPath | None = None,
    threshold: float | None = None,
    overlap: float | None = None,
    anchors: StrPath | Sequence[float] | None = None,
    repair: bool = True,
    metric: Metric | None = None,
    task: Tasks | None = None,
    labels: StrPath | None = None,
    budget: float | None = None,
) -> QuantizeResult:
    """Writes the model as standard QDQ in int8, only if it keeps within its budget.

    With `repair`, the few nodes that int8 harms most may stay in floats. `metric(wanted, got)`
    replaces the task's measure: it gets both models' outputs, as one mapping for each sample.
    `task` says what the outputs mean, and with `labels` the result has the task's own metric.
    """
    job = Job(model, "cpu", Options.of(locals()).updated(precision="int8"))
    path = Path(output)
    job.require_scales()
    require_file_output(path, job.files)
    with job.budget.running(), staging(path) as stage:
        job.run_original()
        search, truth = Search(Builder(job, stage / "search"), all_repairs()), job.truth
        best, metrics = search.run(), tuple[TaskMetric, ...]()
        if best.judgement and best.agrees:
            files = save_model(best.judgement.model, stage / path.name)
            if truth and not search.interrupted:
                metrics = truth.measure(Runner(files[-1], list(job.reference.meanings)).run)
                best = best.noted(*truth.notices)
            publish_files(files, path, job.files)
    search.raise_if_interrupted(path)
    best = replace(best, comparisons=[best.built]) if best.built else best
    return QuantizeResult(
        ok=best.agrees,
        int8=int8_summary(search, best),
        output=path if best.agrees else None,
        metrics=metrics,
        **common_fields(search, best),
    )

"""`npufit reduce`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from npufit.arguments import Constants, Model, Shapes
from npufit.building.compiler.shrinking import Failure, Shrinker
from npufit.building.search.unfixed import loadable, smallest
from npufit.diagnose.disguise import disguised
from npufit.errors import NpufitError
from npufit.files import StrPath, publish_files, require_file_output, staging
from npufit.graph.io import save_model
from npufit.graph.lineage import origins
from npufit.graph.queries import is_quantized
from npufit.job.job import Job
from npufit.options import Options
from npufit.reference.reference import make_reference
from npufit.report.reproducer import reproducer
from npufit.results import ReduceResult
from npufit.tensors.archive import write_npz
from npufit.tensors.camera import Numbers
from npufit.tensors.samples import Inputs

_SAMPLES_TO_TRY = 3


def reduce(
    model: Model,
    target: StrPath,
    output: StrPath,
    *,
    random_weights: bool = False,
    inputs: Inputs | None = None,
    shapes: Shapes | None = None,
    constants: Constants | None = None,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    toolkit: str | None = None,
    tolerance: float | None = None,
    opset: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    channel_order: str | None = None,
    resize: str | None = None,
    decode: StrPath | None = None,
    threshold: float | None = None,
    overlap: float | None = None,
    anchors: StrPath | Sequence[float] | None = None,
    vendor_options: Mapping[str, Any] | None = None,
    budget: float | None = None,
) -> ReduceResult:
    """Writes the fewest nodes that fail as the model does, with their inputs and a script.

    Of several failures it takes the worst: wrong answers, then a refusal, then a CPU layer.
    """
    job = Job(model, target, Options.of(locals()).updated(compiler=False))
    chosen, source = job.target, job.source
    chosen.require_compiler(optional=False)
    build_and_run = chosen.backend.reproducer(chosen.settings)
    path = Path(output)
    files = path, path.with_name(f"{path.stem}.inputs.npz"), path.with_name(f"{path.stem}.repro.py")
    for file in files:
        require_file_output(file, job.files)
    with job.budget.running(), staging(path) as stage:
        reference = make_reference(source, job.options.reference, "fp32")
        whole, notices = loadable(source, chosen)
        shrinker = Shrinker(chosen, reference.noise(chosen.settings.precision))
        tried = reference.samples[:_SAMPLES_TO_TRY]
        # A fault can be small beside an offset or a peak, so the last look is the strict one.
        for sample, strict in [*((call, False) for call in tried), (tried[0], True)]:
            shrinker.noise = replace(shrinker.noise, strict=strict)
            if found := shrinker.whole(whole, sample):
                break
        else:
            raise NpufitError(
                f"{source.name} builds for {chosen.profile.name}, agrees, and has no CPU "
                "layer, so there is nothing to reduce. Give the --inputs, --precision and "
                "--toolkit with which it fails."
            )
        failure = smallest(source, whole, sample, shrinker, found[0])
        if job.budget.left <= 0:
            notices.append("the time ran out, so fewer nodes may fail too; give a larger --budget")
        if failure.is_rounding:
            notices.append(f"rounding to {chosen.settings.precision} alone explains this error")
        hidden = _with_random_weights(failure, shrinker) if random_weights else None
        if random_weights and not hidden:
            notices.append("it does not fail with random weights, so the files hold YOUR weights")
        failure = hidden or failure
        section, nodes = failure.section, origins(*failure.section.nodes)
        write_npz(stage / files[1].name, section.sample)
        script = reproducer(
            build_and_run,
            failure.finding,
            f"{chosen.backend.toolchain} {chosen.installed}",
            (files[0].name, files[1].name),
            shrinker.noise.tolerance,
            quantized=is_quantized(section.model.graph),
        )
        (stage / files[2].name).write_text(script, encoding="utf-8")
        beside = [stage / made.name for made in files[1:]]
        publish_files([*beside, *save_model(section.model, stage / path.name)], path, job.files)
    fix = (
        "`npufit build` may fix it; if not, send these files to the makers of "
        f"{chosen.backend.toolchain}"
    )
    if chosen.settings.traits.needs_calibration:
        notices.append(
            "it is calibrated on its one sample; for a loss through calibration, see `diff`"
        )
    return ReduceResult(
        ok=True,
        target=chosen.profile.name,
        findings=(replace(failure.finding, nodes=failure.finding.nodes or nodes, fix=fix),),
        nodes_before=len(source.as_given.graph),
        nodes=nodes,
        compiles=shrinker.compiles,
        random_weights=hidden is not None,
        output=files[0],
        inputs=files[1],
        script=files[2],
        notices=(*job.notices, *notices),
    )


def _with_random_weights(failure: Failure, shrinker: Shrinker) -> Failure | None:
    section, rounding = failure.section, failure.is_rounding
    model, sample = disguised(section.model, section.sample)
    for found in shrinker.failures(replace(section, model=model, sample=sample)):
        if found.is_like(failure) and found.is_rounding == rounding:
            return found
    return None

"""`npufit fix`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from npufit.arguments import Constants, Model, Shapes, Tasks
from npufit.building.repairs import all_repairs
from npufit.building.search.builder import Builder
from npufit.building.search.search import Search
from npufit.building.search.summary import common_fields
from npufit.errors import NpufitError
from npufit.files import StrPath, publish_files, require_file_output, staging
from npufit.job.job import Job
from npufit.options import Options
from npufit.results import FixResult, fits
from npufit.runtime.plugins import compiled_suffixes
from npufit.tensors.camera import Numbers
from npufit.tensors.samples import Inputs


def fix(
    model: Model,
    target: StrPath,
    output: StrPath,
    *,
    compiler: bool | None = None,
    approximate: bool = False,
    inputs: Inputs | None = None,
    expected: Inputs | None = None,
    shapes: Shapes | None = None,
    constants: Constants | None = None,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    toolkit: str | None = None,
    tolerance: float | None = None,
    disable_rules: Iterable[str] = (),
    opset: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    channel_order: str | None = None,
    resize: str | None = None,
    decode: StrPath | None = None,
    threshold: float | None = None,
    overlap: float | None = None,
    anchors: StrPath | Sequence[float] | None = None,
    task: Tasks | None = None,
    budget: float | None = None,
) -> FixResult:
    """Writes the best-fitting equal model that npufit can make, and never an unequal one.

    The target's compiler judges the result if it is installed, unless `compiler` says otherwise.
    """
    options, path = Options.of(locals()).updated(repair=False), Path(output)
    if path.suffix.lower() in compiled_suffixes():
        raise NpufitError(
            f"`fix` writes an ONNX file, so the name {path} must end in .onnx. To compile the "
            "model, use `npufit build`."
        )
    job = Job(model, target, options, plain_file=True)
    require_file_output(path, job.files)
    with job.budget.running(), staging(path) as stage:
        job.run_original()
        search = Search(Builder(job, stage, path.name), all_repairs())
        best = search.run()
        publish_files(best.files, path, job.files)
    search.raise_if_interrupted(path)
    return FixResult(
        ok=fits(best.findings),
        compiled=best.judgement is not None,
        layers=best.judgement.compilation.layers if best.judgement else None,
        output=path if best.files else None,
        target=job.target.profile.name,
        rewrites=tuple(best.fitted.rewrites),
        declined=tuple(best.fitted.declined),
        **common_fields(search, best),
    )

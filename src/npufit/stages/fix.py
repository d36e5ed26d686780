"""`npufit fix`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from npufit.errors import NpufitError
from npufit.files import StrPath, publish_files, require_file_output, staging
from npufit.model.meanings import Tasks
from npufit.model.shapes import Shapes
from npufit.results import FixResult, fits
from npufit.rewrites.driver import permissions
from npufit.stages.given.evidence import gather_evidence
from npufit.stages.given.source import Model, open_source
from npufit.stages.given.target import choose_target
from npufit.stages.search.candidates import Search
from npufit.tensors.camera import Numbers, PictureOptions
from npufit.tensors.samples import Inputs, sample_files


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
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    toolkit: str | None = None,
    tolerance: float | None = None,
    disable_rules: Iterable[str] = (),
    opset: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    channel_order: str | None = None,
    task: Tasks | None = None,
) -> FixResult:
    """Writes the best-fitting equal model that npufit can make, and never an unequal one.

    The target's compiler judges the result if it is installed, unless `compiler` says otherwise.
    """
    chosen = choose_target(target, toolkit, precision, opset=opset)
    allowed = permissions(disable_rules, approximate=approximate)
    if compiler:
        chosen.require_compiler()
    path = Path(output)
    if path.suffix.lower() in (".bin", ".om", ".rknn"):
        raise NpufitError(f"fix writes ONNX, so name {path} .onnx; `npufit build` compiles.")
    source = open_source(
        model, chosen.profile, shapes, outputs, PictureOptions(mean, std, channel_order), inputs
    )
    protected = [*source.files, *sample_files(inputs), *sample_files(expected), Path(target)]
    require_file_output(path, protected)
    with staging(path) as stage:
        evidence = gather_evidence(
            source, inputs, tolerance, chosen.settings.precision, None, expected, task
        )
        ask = compiler is not False and chosen.installed is not None and not chosen.takes_qdq
        best = Search(source, chosen, evidence, ask, stage, path.name, ships_onnx=True).best(
            allowed
        )
        publish_files(best.files, path, protected)
    return FixResult(
        ok=fits(best.findings),
        target=chosen.profile.name,
        compiled=best.judgement is not None,
        findings=tuple(best.findings),
        layers=best.judgement.compilation.layers if best.judgement else None,
        comparisons=tuple(best.comparisons),
        notices=(*chosen.notices, *source.notices, *best.fitted.notices, *evidence.notices),
        rewrites=tuple(best.fitted.rewrites),
        declined=tuple(best.fitted.declined),
        output=path if best.files else None,
    )

"""`npufit build`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from npufit.arguments import Constants, Model, Place, SeveralShapes, Tasks
from npufit.budget import Budget
from npufit.building.bundle.unchanged import Record
from npufit.files import StrPath
from npufit.results import BuildResult
from npufit.tensors.camera import Numbers
from npufit.tensors.samples import Inputs
from npufit.verdict.judge import Metric


def build(
    model: Model,
    target: StrPath,
    output: StrPath,
    *,
    compiler: bool = True,
    strict: bool = False,
    approximate: bool = False,
    place: Place | None = None,
    colocate: Sequence[Sequence[str]] = (),
    strict_placement: bool = False,
    engine: str | None = None,
    tune: float | None = None,
    inputs: Inputs | None = None,
    expected: Inputs | None = None,
    shapes: SeveralShapes | None = None,
    state: Mapping[str, str] | None = None,
    max_length: int | None = None,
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
    names: StrPath | Sequence[str] | None = None,
    input_format: str | None = None,
    raw_outputs: bool = False,
    repair: bool = True,
    metric: Metric | None = None,
    task: Tasks | None = None,
    labels: StrPath | None = None,
    threads: int | None = None,
    vendor_options: Mapping[str, Any] | None = None,
    budget: float | None = None,
) -> BuildResult:
    """Fits, compiles and verifies a model, and writes the bundle only if its answers agree.

    A failed build leaves `OUTPUT.report.html` alone. With `strict`, CPU layers fail it too.
    What the chip refuses runs in CPU parts. `place` is rules such as "MatMul=cpu", or a function
    from a node to its device. A name in `shapes` may have a list of shapes, one for each entry.
    `state` maps an input to the output that is its next value, for `load(...).stream()`.
    `repair`, `metric`, `task` and `labels` are as in `quantize`.
    """
    arguments = dict(locals())
    record = Record(arguments)
    if earlier := record.read():
        return earlier
    # Importing ONNX alone takes longer than finding that nothing has changed.
    from npufit.building.steps import run_build
    from npufit.options import Options

    with Budget(budget).running() as clock:
        options = Options.of(arguments | {"shapes": None})
        result, application = run_build(model, target, options, shapes or {}, Path(output))
    if result.verified and application.source.original and clock.is_ample:
        record.write(result, application.source.files, application.jobs[0].target.profile.backend)
    return result

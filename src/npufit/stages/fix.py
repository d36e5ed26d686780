"""`npufit fix`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from npufit.files import StrPath, require_file_output, staging
from npufit.model.io import save_model
from npufit.model.shapes import Shapes
from npufit.results import FixResult, fits
from npufit.rewrites.driver import disabled_codes
from npufit.stages.evidence import gather_evidence
from npufit.stages.fitting import fit, verify_fitted
from npufit.stages.judge import judge
from npufit.stages.source import open_source
from npufit.stages.target import choose_target
from npufit.tensors.samples import Inputs, sample_files


def fix(
    model: StrPath,
    target: StrPath,
    output: StrPath,
    *,
    compiler: bool | None = None,
    inputs: Inputs | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    toolkit: str | None = None,
    tolerance: float | None = None,
    disable_rules: Iterable[str] = (),
) -> FixResult:
    """Writes the best-fitting equal model that npufit can make, and never an unequal one.

    The target's compiler judges the result if it is installed, unless `compiler` says otherwise.
    """
    chosen = choose_target(target, toolkit, precision)
    disabled = disabled_codes(disable_rules)
    if compiler:
        chosen.require_compiler()
    path = Path(output)
    source = open_source(model, chosen.profile, shapes, outputs)
    protected = [*source.files, *sample_files(inputs), Path(target)]
    require_file_output(path, protected)
    with staging(path) as stage:
        evidence = gather_evidence(source, inputs, tolerance)
        fitted = fit(source, chosen, disabled)
        files = save_model(fitted.model, stage / path.name)
        comparisons, faults = verify_fitted(files[-1], evidence)
        findings, layers = fitted.findings + faults, None
        compiled = not faults and compiler is not False and chosen.installed is not None
        if compiled:
            with staging(stage / "build") as scratch:
                judgement = judge(fitted.model, findings, chosen, evidence, scratch)
            findings, layers = judgement.findings, judgement.compilation.layers
            comparisons += judgement.comparisons
        for file in [] if faults else files:
            require_file_output(path.with_name(file.name), protected)
            file.replace(path.with_name(file.name))
    return FixResult(
        ok=fits(findings),
        target=chosen.profile.name,
        compiled=compiled,
        findings=tuple(findings),
        layers=layers,
        comparisons=tuple(comparisons),
        notices=(*chosen.notices, *source.notices, *fitted.notices, *evidence.notices),
        rewrites=tuple(fitted.rewrites),
        output=None if faults else path,
    )

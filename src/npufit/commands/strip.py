"""`npufit strip`."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from npufit import codes, progress
from npufit.arguments import Shapes
from npufit.errors import NpufitError
from npufit.files import StrPath, publish_files, require_file_output, staging
from npufit.graph.ending import findings_with_ends
from npufit.graph.io import save_model
from npufit.graph.queries import name_of
from npufit.graph.session import Runner
from npufit.importing.source import open_source
from npufit.options import Options
from npufit.precisions import PRECISIONS
from npufit.profiles.load import load_profile
from npufit.reference.reference import Reference, make_reference
from npufit.report.c_header import HEADER_START, c_header
from npufit.results import Comparison, Finding, StripResult
from npufit.tensors.samples import Inputs, sample_files
from npufit.transforms.stripping.stripper import Scales, Stripper

SCALES_FORMAT = 1
_SCALES_START = '{\n "format_version": 1,\n "inputs": {'


def strip(
    model: StrPath,
    output: StrPath,
    *,
    inputs: Inputs | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
) -> StripResult:
    """Gives a QDQ model integer inputs and outputs, with their scales in OUT.json and OUT.h."""
    options = Options.of(locals()).updated(tolerance=PRECISIONS["fp32"].tolerance)
    source = open_source(model, load_profile("cpu"), options)
    path = Path(output)
    beside = [path.with_suffix(".json"), path.with_suffix(".h")]
    if path in beside:
        raise NpufitError(
            f"strip writes ONNX, and {path.name} beside it. Give -o a name that ends in .onnx."
        )
    protected = [*source.files, *sample_files(inputs)]
    for file in (path, *beside):
        require_file_output(file, protected)
    for file, start in zip(beside, (_SCALES_START, HEADER_START), strict=True):
        if file.exists() and not file.read_text("latin-1").startswith(start):
            raise NpufitError(
                f"strip would replace {file}, which npufit did not write. Choose another -o."
            )
    stripped = source.simplified.clone()
    if not any(node.op_type.endswith("uantizeLinear") for node in stripped.graph):
        raise NpufitError(f"{model} has no QuantizeLinear or DequantizeLinear. Quantize it first.")
    reference = make_reference(source, options.reference, "fp32")
    with staging(path) as stage:
        progress.step("moving the scales to the edges")
        stripper = Stripper(stripped, reference.samples[0], stage / "scratch")
        raw_inputs, raw_outputs = stripper.strip()
        findings = findings_with_ends(stripper.findings, source.as_given.graph)
        notices = (*stripper.notices, *reference.notices)
        nothing = StripResult(False, {}, {}, findings, (), notices, None, None, None)
        if not raw_inputs and not raw_outputs:
            return nothing
        files = save_model(stripped, stage / path.name)
        comparison = _compare(files[-1], raw_inputs, raw_outputs, reference)
        if not comparison.agrees:
            message = "the stripped model differs from the original"
            fault = Finding(codes.FITTED_DIFFERS, "wrong", (), message, "please report it")
            return replace(nothing, findings=(fault,), comparisons=(comparison,))
        places = {name_of(value): place for place, value in enumerate(stripped.graph.outputs)}
        texts = [
            _scales_text(raw_inputs, raw_outputs),
            c_header(path.stem, raw_inputs, raw_outputs, {}, places),
        ]
        for file, text in zip(beside, texts, strict=True):
            (stage / file.name).write_text(text, encoding="utf-8")
        publish_files([*(stage / made.name for made in beside), *files], path, protected)
    return StripResult(
        not findings, raw_inputs, raw_outputs, findings, (comparison,), notices, path, *beside
    )


def _compare(file: Path, inputs: Scales, outputs: Scales, reference: Reference) -> Comparison:
    runner, results = Runner(file, list(reference.answers[0].outputs)), []
    for sample, answer in zip(reference.samples, reference.answers, strict=True):
        got = runner.run(
            sample | {name: scale.to_raw(sample[name]) for name, scale in inputs.items()}
        )
        reals = {
            name: scale.to_real(got[name]).astype(answer.outputs[name].dtype)
            for name, scale in outputs.items()
        }
        results.append(got | reals)
    return reference.compare(results, "onnxruntime", "fp32", "fitted", "binary")


def _scales_text(inputs: Scales, outputs: Scales) -> str:
    sides = {
        key: {name: asdict(scale) for name, scale in side.items()}
        for key, side in (("inputs", inputs), ("outputs", outputs))
    }
    return json.dumps({"format_version": SCALES_FORMAT, **sides}, indent=1) + "\n"

"""The samples that a model is verified on, and the original's answers to them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import onnx_ir as ir

from npufit import progress
from npufit.errors import NpufitError
from npufit.model.graph import specs_of
from npufit.model.reference import Reference
from npufit.model.seeded import SYMBOLIC_SIZE, seeded_samples
from npufit.results import Comparison, Engine, Subject
from npufit.stages.source import Source
from npufit.tensors.camera import Camera, framed
from npufit.tensors.compare import TOLERANCES, Answer, compare, require_tolerance
from npufit.tensors.samples import Inputs, read_samples
from npufit.tensors.spec import Sample

_SEEDED_SAMPLES = 3
# A simulator takes seconds a sample, and a calibration folder holds hundreds.
MOST_SAMPLES = 16
_MOST_CALIBRATION_SAMPLES = 100


@dataclass(frozen=True)
class Evidence:
    samples: Sequence[Sample]
    calibration: Sequence[Sample]
    answers: Sequence[Answer]
    notices: Sequence[str]
    # The user's, which replaces every default.
    tolerance: float | None
    # The original's own precision, finer than which nothing can be asked.
    precision: str

    def compare(
        self, results: Sequence[Sample], engine: Engine, precision: str, subject: Subject
    ) -> Comparison:
        default = max(TOLERANCES[precision], TOLERANCES[self.precision])
        tolerance = default if self.tolerance is None else self.tolerance
        return compare(self.answers, results, tolerance, engine, subject)


def gather_evidence(
    source: Source, inputs: Inputs | None, tolerance: float | None, precision: str
) -> Evidence:
    require_tolerance(tolerance)
    graph = source.simplified.graph
    calibration: list[Sample] = []
    camera = source.camera
    if inputs is None:
        for spec in specs_of(graph.inputs):
            if spec.shape is None:
                raise NpufitError(f"input {spec.name!r} has no shape. Give --shape or --inputs.")
        samples = [_as_seen(each, camera) for each in seeded_samples(graph, _SEEDED_SAMPLES)]
        notices = ["the samples are seeded random values; --inputs verifies on real ones"]
        if any(spec.static_shape is None for spec in specs_of(graph.inputs)):
            notices.append(f"in them a symbolic batch is 1, other symbolic sizes {SYMBOLIC_SIZE}")
    else:
        most = _MOST_CALIBRATION_SAMPLES if precision == "int8" else MOST_SAMPLES
        calibration = list(islice(real_samples(source, inputs), most + 1))
        notices = [f"only the first {most} samples are used"] if len(calibration) > most else []
        del calibration[most:]
        samples = calibration[:MOST_SAMPLES]
        if precision == "int8":
            notices.append("int8 is verified on samples that it was calibrated on")

    progress.step("running the original")
    reference = Reference(source.files[0], source.as_given.graph)
    answers = _answers(reference, samples, seeded=inputs is None)
    if inputs is None and any(map(_nan_outputs, answers)):
        samples = [
            _as_seen(each, camera) for each in seeded_samples(graph, _SEEDED_SAMPLES, positive=True)
        ]
        answers = _answers(reference, samples, seeded=True)
    notices += _weak_outputs(answers)
    if reference.notice:
        notices.append(reference.notice)
    halves = any(value.dtype == ir.DataType.FLOAT16 for node in graph for value in node.outputs)
    return Evidence(
        samples, calibration or samples, answers, notices, tolerance, "fp16" if halves else "fp32"
    )


def real_samples(source: Source, inputs: Inputs) -> Iterator[Sample]:
    camera = source.camera
    for sample in read_samples(inputs, specs_of(source.simplified.graph.inputs), camera):
        if camera and camera.format and sample[camera.input].dtype.kind == "f":
            pixels = camera.pixels_of(sample[camera.input])
            if pixels.min() < -1 or pixels.max() > 256:
                raise NpufitError(
                    f"by --mean and --std, a sample of {camera.input!r} has pixels from "
                    f"{pixels.min():.0f} to {pixels.max():.0f}, which no frame holds. Correct "
                    "those options, or give --inputs pictures."
                )
        yield _as_seen(sample, camera)


def _as_seen(sample: Sample, camera: Camera | None) -> Sample:
    """The original runs on the very picture that the compiled model gets as a frame."""
    if camera is None or camera.format is None:
        return sample
    return sample | {camera.input: camera.from_frame(framed(sample, camera)[camera.input])}


def _answers(reference: Reference, samples: Sequence[Sample], *, seeded: bool) -> list[Answer]:
    try:
        return [reference.answer(sample) for sample in samples]
    except NpufitError as error:
        kind = "seeded values" if seeded else "these samples"
        raise NpufitError(
            f"the original does not run on {kind} ({error}). Give --inputs samples that it "
            "takes, and check any --shape; if no sample will do, export the model again."
        ) from error


def _nan_outputs(answer: Answer) -> bool:
    return any(np.isnan(array).any() for array in answer.outputs.values())


def _weak_outputs(answers: Sequence[Answer]) -> list[str]:
    """A comparison of nothing but NaN would pass any model, and one of zeros many."""
    notices = []
    for name in answers[0].outputs:
        arrays = [answer.outputs[name] for answer in answers if answer.outputs[name].size]
        if arrays and all(np.isnan(array).all() for array in arrays):
            raise NpufitError(
                f"the original's output {name!r} is all NaN on every sample, so nothing can be "
                "compared. Give --inputs samples that the model is made for."
            )
        if not any(array.any() for array in arrays):
            notices.append(f"output {name!r} is zero or empty on every sample, which shows little")
    return notices

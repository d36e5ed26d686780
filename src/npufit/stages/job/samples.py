"""Samples for the user's model, real or seeded, in the form that it takes."""

from collections.abc import Iterator

from npufit.errors import NpufitError
from npufit.model.graph import specs_of
from npufit.model.seeded import seeded_samples
from npufit.stages.job.source import Source
from npufit.tensors.camera import Camera, framed
from npufit.tensors.samples import Inputs, read_samples
from npufit.tensors.spec import Sample


def seeded(source: Source, count: int, *, positive: bool = False) -> list[Sample]:
    graph, long = source.simplified.graph, source.not_batches
    samples = seeded_samples(graph, count, positive=positive, long=long)
    return [as_seen(each, source.camera) for each in samples]


def real_samples(source: Source, inputs: Inputs, *, calibrating: bool = False) -> Iterator[Sample]:
    camera, specs = source.camera, specs_of(source.simplified.graph.inputs)
    for sample in read_samples(
        inputs, specs, camera, calibrating=calibrating, constants=source.constants
    ):
        if camera and camera.format and sample[camera.input].dtype.kind == "f":
            pixels = camera.pixels_of(sample[camera.input])
            if pixels.min() < -1 or pixels.max() > 256:
                raise NpufitError(
                    f"by --mean and --std, a sample of {camera.input!r} has pixels from "
                    f"{pixels.min():.0f} to {pixels.max():.0f}, which no frame holds. Correct "
                    "those options, or give --inputs pictures."
                )
        yield as_seen(sample, camera)


def as_seen(sample: Sample, camera: Camera | None) -> Sample:
    """The original runs on the very picture that the compiled model gets as a frame."""
    if camera is None or camera.format is None:
        return sample
    return sample | {camera.input: camera.from_frame(framed(sample, camera)[camera.input])}

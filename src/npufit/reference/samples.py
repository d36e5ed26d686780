"""Samples for the user's model, real or seeded, in the form that it takes."""

from collections.abc import Iterable, Iterator

from npufit.analysis.random_samples import seeded_samples
from npufit.analysis.state import state_options
from npufit.errors import NpufitError
from npufit.graph.queries import specs_of
from npufit.graph.stepwise import compute, feed
from npufit.importing.source import Source
from npufit.runtime.constants import without_constants
from npufit.runtime.noise import missing_noise
from npufit.tensors.camera import Camera, framed
from npufit.tensors.repeats import check_repeats, digest_of
from npufit.tensors.samples import Inputs, read_samples
from npufit.tensors.spec import MissingInput, Sample, TensorSpec, optional


def seeded(source: Source, count: int, *, positive: bool = False) -> list[Sample]:
    graph, long = source.simplified.graph, source.not_batches
    samples = seeded_samples(graph, count, positive=positive, long=long)
    noise = {drawn.input for drawn in source.noise}
    own = ({name: sample[name] for name in sample if name not in noise} for sample in samples)
    return [as_seen(sample, source.camera) for sample in completed(source, own)]


def sample_specs(source: Source) -> list[TensorSpec]:
    """What the user's samples may hold."""
    specs = specs_of(source.simplified.graph.inputs)
    return [
        *optional(specs, [noise.input for noise in source.noise]),
        *(constant.spec for constant in source.pinned),
    ]


def completed(
    source: Source, samples: Iterable[Sample], *, in_any_order: bool = False
) -> Iterator[Sample]:
    """Without the constants, and with seeded noise where they hold none."""
    specs, pinned = specs_of(source.simplified.graph.inputs), source.pinned
    for index, sample in enumerate(samples):
        whole = without_constants(sample, pinned)
        by_content = in_any_order and source.noise
        seed = int.from_bytes(digest_of(sample), "little") if by_content else index
        whole |= missing_noise(source.noise, specs, sample, seed, fp16=True)  # for any precision
        yield {spec.name: whole[spec.name] for spec in specs}


def real_samples(source: Source, inputs: Inputs, *, calibrating: bool = False) -> Iterator[Sample]:
    camera = source.camera
    for sample in completed(source, _read(source, inputs, calibrating), in_any_order=True):
        if camera and camera.format and sample[camera.input].dtype.kind == "f":
            pixels = camera.pixels_of(sample[camera.input])
            if pixels.min() < -1 or pixels.max() > 256:
                raise NpufitError(
                    f"by --mean and --std, a sample of {camera.input!r} has pixels from "
                    f"{pixels.min():.0f} to {pixels.max():.0f}, and a camera's pixels are from 0 "
                    "to 255. Correct those options, or give pictures with --inputs."
                )
        yield as_seen(sample, camera)


def repeat_notices(source: Source, inputs: Inputs) -> list[str]:
    """Of the samples as the user gave them, before noise makes each one different."""
    return check_repeats(_read(source, inputs, calibrating=True))


def _read(source: Source, inputs: Inputs, calibrating: bool) -> Iterator[Sample]:
    specs = sample_specs(source)
    try:
        yield from read_samples(inputs, specs, source.camera, calibrating=calibrating)
    except MissingInput as error:
        fixes = ["An input that never changes can get its value from --constant NAME=VALUE."]
        if options := state_options(source.simplified.graph):
            fixes.append(f"If the model runs step by step, build it with {options}")
        raise NpufitError(f"{error}. {' '.join(fixes)}") from None


def passes_an_end(source: Source, inputs: Inputs) -> bool:
    """Whether a sample shows that a Slice at a run-time offset has no fixed length after all."""
    model, indices = source.simplified, source.indices.of_slices
    for sample in real_samples(source, inputs) if indices else ():
        made = compute(model, [index.value for index in indices], feed(model.graph, sample))
        if any(made[i.value].min() < 0 or made[i.value].max() > i.widest[1] for i in indices):
            return True
    return False


def as_seen(sample: Sample, camera: Camera | None) -> Sample:
    """The original runs on the very picture that the compiled model gets as a frame."""
    if camera is None or camera.format is None:
        return sample
    return sample | {camera.input: camera.from_frame(framed(sample, camera)[camera.input])}

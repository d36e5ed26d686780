"""`--max-length`: a decoder as a step for one token, and a start for its cross-attention."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import onnx_ir as ir

from npufit import progress
from npufit.analysis.decoder import named_pairs
from npufit.applications.application import Application
from npufit.applications.decoders.calls import real_sequences
from npufit.applications.decoders.plan import FixedDecoder, fix_decoder
from npufit.applications.decoders.sizes import size_of, symbol_sizes
from npufit.applications.decoders.streams import Decoding
from npufit.arguments import Model, Shapes
from npufit.bounds import Bounds
from npufit.files import StrPath
from npufit.graph.io import save_model
from npufit.graph.queries import specs_of
from npufit.importing.source import Source, open_source
from npufit.job.job import Job
from npufit.job.target import choose_target
from npufit.options import ModelOptions, Options
from npufit.profiles.schema import Profile
from npufit.reference.original import Original
from npufit.reference.reference import Reference, scale_notices
from npufit.runtime.constants import without_constants
from npufit.runtime.manifest import Manifest
from npufit.tensors.samples import Inputs, read_samples, sample_files
from npufit.tensors.selection import Selection
from npufit.tensors.spec import Sample, TensorSpec, optional
from npufit.transforms.placement.constraints import CPU, NPU, Constraint

# The search compiles and runs these many of the steps. The last comparison runs all.
_STEPS_FOR_THE_SEARCH, _MOST_SEQUENCES = 4, 200


class DecoderApplication(Application):
    def __init__(
        self, model: Model, target: StrPath, options: Options, shapes: Shapes, scratch: Path
    ) -> None:
        chosen = choose_target(target, options.target)
        source = _open(model, chosen.profile.model_copy(update={"static_shapes": False}), options)
        # On a CPU only its weights are rounded.
        calibrates = chosen.settings.traits.needs_calibration and chosen.default_device != CPU
        if calibrates:
            scale_notices(source, options.reference.inputs)
        original = Original(source)
        progress.step("giving the cache a fixed size")
        self._fixed = fixed = fix_decoder(
            source.as_given,
            lambda sample: original.answer(sample).outputs,
            options.model.max_length or 0,
            options.model.state or {},
            {**_shapes_of(source, options, shapes), **shapes},
        )
        files = [_saved(fixed.step.model, scratch / "step")]
        files += [_saved(fixed.start, scratch / "start")] if fixed.start else []
        real = _sequences(fixed, source, options.reference.inputs)
        self._decoding = Decoding(fixed, original, files, real, calibrates=calibrates)
        # These options speak of the user's file, and the pieces have them built in.
        plain = options.updated(state=None, constants=None, outputs=None, task=None, metric=None)
        jobs = []
        for file, samples in zip(files, self._decoding.samples, strict=True):
            every = Selection.of_all(samples.__iter__)
            few = samples if calibrates else list(every.spread(_STEPS_FOR_THE_SEARCH))
            jobs.append(Job(file, target, plain.updated(inputs=few), bundles=True))
            plain = plain.updated(place=None, colocate=())
        jobs[0].made_inputs = {fixed.cache.length: Bounds(0, fixed.cache.max_length - 1)}
        _place(jobs[0], fixed)
        super().__init__(jobs, source)
        self.files += sample_files(options.reference.inputs)
        self._options = options.reference

    def run_original(self) -> None:
        super().run_original()
        for job, samples in zip(self.jobs, self._decoding.samples, strict=True):
            # The user never sees the cache, and no repair could make it more precise.
            every, is_a_step = Selection.of_all(samples.__iter__), job.rounds_weights_only
            job.reference = replace(job.reference, calibration=every, is_a_step=is_a_step)

    def names(self) -> list[str]:
        return ["a token", "the start of a stream"] if self.jobs[1:] else [""]

    def references(self) -> dict[str, Reference]:
        options = self._options
        made = self._decoding.reference(self.jobs[0].source, options.task)
        return {"": replace(made, tolerance=options.tolerance, metric=options.metric)}

    def calls(self) -> list[float]:
        return [float(self._fixed.cache.max_length), 1.0]

    def notices(self) -> list[str]:
        cache = self._fixed.cache
        notices = [f"a stream takes up to {cache.max_length:,} tokens, and runs them one by one"]
        if not cache.prompts:
            notices.append(
                "give one token in each call: the original does not read a prompt that way"
            )
        return notices

    def program(self, manifest: Manifest, folder: Path) -> Manifest:
        cache = self._fixed.cache
        return replace(manifest, inputs=cache.own_inputs, outputs=cache.outputs, cache=cache)


def _open(model: Model, profile: Profile, options: Options) -> Source:
    """Where `--outputs` ends the model, the cache's outputs stay."""
    plain = Options(ModelOptions(constants=options.model.constants))
    source, outputs = open_source(model, profile, plain), options.model.outputs
    if not outputs:
        return source
    ends = [outputs] if isinstance(outputs, str) else [*outputs]
    ends += (named_pairs(source.as_given.graph) | dict(options.model.state or {})).values()
    return open_source(model, profile, plain.updated(outputs=ends))


def _samples(source: Source, inputs: Inputs, specs: Sequence[TensorSpec]) -> Iterator[Sample]:
    """The tokens come first. What a sample lacks of the other inputs is made up."""
    specs = optional(specs, [spec.name for spec in specs[1:]])
    for sample in read_samples(inputs, [*specs, *(constant.spec for constant in source.pinned)]):
        yield without_constants(sample, source.pinned)


def _shapes_of(source: Source, options: Options, given: Shapes) -> Shapes:
    """As in any build, an open batch counts samples unless `--shape` sets it."""
    if options.reference.inputs is None:
        return {}
    graph = source.as_given.graph
    specs, caches = specs_of(graph.inputs), {*named_pairs(graph), *(options.model.state or {})}
    sizes, batched = symbol_sizes(specs, given), []
    for spec in specs:
        first, *rest = spec.shape or [1]
        if rest and not isinstance(first, int) and spec.name not in caches:
            spec = replace(spec, shape=(size_of(spec, 0, given, sizes) or 1, *rest))
        batched.append(spec)
    sample = next(_samples(source, options.reference.inputs, batched))
    return {name: array.shape for name, array in sample.items() if array.size}


def _sequences(fixed: FixedDecoder, source: Source, inputs: Inputs | None) -> list[list[Sample]]:
    if inputs is None:
        return []
    samples = _samples(source, inputs, fixed.cache.loose_inputs)
    return list(islice(real_sequences(fixed.cache, samples), _MOST_SEQUENCES))


def _saved(model: ir.Model, folder: Path) -> Path:
    folder.mkdir()
    return save_model(model, folder / f"{folder.name}.onnx")[-1]


def _place(job: Job, fixed: FixedDecoder) -> None:
    """The control stays on the CPU: its sizes change, and positions need more than fp16."""
    if job.constraints is not None and job.constraints.default_device == NPU:
        pins = dict.fromkeys(fixed.step.control, Constraint(CPU, "--max-length"))
        pairs, kept = fixed.cache.pairs, fixed.cache.kept
        job.constraints = replace(
            job.constraints,
            devices={**job.constraints.devices, **pins},
            resident=frozenset({*pairs, *pairs.values(), *kept}),
        )

"""The samples that a model is verified on, and the original's answers to them."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import onnx_ir as ir

from npufit import progress
from npufit.analysis.flags import other_settings
from npufit.analysis.patches.recognise import has_unbuilt_kernel
from npufit.analysis.random_samples import SYMBOLIC_SIZE
from npufit.arguments import Tasks
from npufit.errors import NpufitError
from npufit.graph.queries import is_quantized, specs_of
from npufit.graph.shapes import size_in_bytes
from npufit.importing.source import Source
from npufit.kinds import Engine, Ran
from npufit.options import ReferenceOptions
from npufit.precisions import PRECISIONS, coarser
from npufit.reference.held_out import held_out
from npufit.reference.inner_tensors import Noise
from npufit.reference.large_integers import large_settings
from npufit.reference.meanings import meanings_and_decoder
from npufit.reference.original import Original, as_expected
from npufit.reference.rounding.runs import MeasuredFloor
from npufit.reference.samples import real_samples, repeat_notices, seeded
from npufit.reference.screening import screened
from npufit.results import Comparison, Subject
from npufit.runtime.decoder import Decoder
from npufit.runtime.stream import shown_outputs
from npufit.tensors.compare import Answer, require_tolerance
from npufit.tensors.samples import Inputs, has_pictures, sample_notices
from npufit.tensors.selection import Selection
from npufit.tensors.spec import Array, Sample
from npufit.verdict.floor import Floor
from npufit.verdict.judge import Criteria, Metric, by_metric, judge
from npufit.verdict.meaning import Meaning
from npufit.verdict.reading import Reader
from npufit.verdict.sameness import Allowance
from npufit.verdict.samples import are_unlike, is_informative

_SEEDED_SAMPLES, _TINY_INPUT_BYTES, _TINY_OUTPUT_BYTES = 3, 1 << 16, 16
# A simulator takes seconds a sample, and a calibration folder holds hundreds.
MOST_SAMPLES, _MOST_ANSWER_BYTES = 16, 1 << 30
_NO_OBJECTS = (
    "the original is sure of no object in the samples, so its outputs are compared as plain "
    "values; give --inputs pictures that show its objects, and check --mean and --std"
)
_FOR_APPROXIMATIONS, _FOR_ANOTHER_MACHINE = Allowance(5e-3, 5e-3), Allowance(1e-3)


@dataclass(frozen=True)
class Calibrated:
    """Samples that int8 was calibrated on. `floor` is of the held-out ones and then these."""

    samples: Sequence[Sample]
    answers: Sequence[Answer]
    floor: Callable[[str], Floor]


@dataclass(frozen=True)
class Reference:
    samples: Sequence[Sample]
    calibration: Selection
    answers: Sequence[Answer]
    notices: Sequence[str]
    # The user's, which replaces every default.
    tolerance: float | None
    # The original's own precision, finer than which nothing can be asked.
    precision: str
    meanings: Mapping[str, Meaning]
    # From a precision to its floor, which remembers what it has measured.
    floor: Callable[[str], Floor]
    quantized: bool
    seeded: bool
    varied: bool
    metric: Metric | None = None
    # Whether the answers are another framework's or the user's, and not those of an ONNX file.
    foreign: bool = False
    # What was declared to be no fault: approximations, or another machine's arithmetic.
    allowance: Allowance = field(default_factory=Allowance)
    # From inputs to outputs. With it, the samples are steps of streams that begin at `starts`.
    state: Mapping[str, str] = field(default_factory=dict)
    starts: Sequence[int] = (0,)
    # Whether it need only be the same function, as whole streams show if it is precise enough.
    is_a_step: bool = False
    # By sample, answers that npufit's own form of the model has given too. The floor reads them.
    reproduced: dict[int, Sample] = field(default_factory=dict)
    # Whether `calibration` holds other samples than `samples`, and those of them that are compared.
    holds_out: bool = False
    calibrated: Calibrated | None = None
    asks_sameness: bool = True
    # None: nothing says what result the user takes from the outputs.
    decoder: Decoder | None = None

    @property
    def reader(self) -> Reader | None:
        """Of a detector whose tail is known, unless --task says that its outputs are not boxes."""
        read = self.decoder.tail.inputs if self.decoder else ()
        aims = read and all(self.meanings[name].task == "detections" for name in read)
        return self.decoder.reader if self.decoder and aims else None

    @property
    def sole_reader(self) -> Reader | None:
        """Where the detections are all that the outputs hold, so that repairs aim at them alone."""
        alone = all(meaning.task == "detections" for meaning in self.meanings.values())
        return (self.reader or Reader.of(self.meanings)) if alone else None

    def widened(self) -> "Reference":
        """With the calibrated samples after its own, which have answered the first question."""
        if (more := self.calibrated) is None:
            return self
        samples, answers = [*self.samples, *more.samples], [*self.answers, *more.answers]
        wide = replace(self, samples=samples, answers=answers, floor=more.floor, calibrated=None)
        return replace(wide, asks_sameness=False)

    def note_reproduced(self, results: Sequence[Sample]) -> None:
        """Where they equal the original's to the last bit, the floor needs no exact run."""
        for index, (answer, result) in enumerate(zip(self.answers, results, strict=True)):
            if all(np.array_equal(array, result[name]) for name, array in answer.outputs.items()):
                self.reproduced[index] = result

    def given(self, index: int) -> Sample:
        """What a caller gives of that sample."""
        return {n: array for n, array in self.samples[index].items() if n not in self.state}

    def approximated(self) -> "Reference":
        precision = coarser("fp16", self.precision)
        return replace(self, precision=precision, allowance=_FOR_APPROXIMATIONS)

    def noise(self, precision: str) -> Noise:
        precision = coarser(precision, self.precision)
        usual = PRECISIONS[precision].tolerance
        return Noise(precision, usual if self.tolerance is None else self.tolerance)

    def worst_sample(self, results: Sequence[Sample], precision: str) -> int:
        noise = self.noise(precision)

        def error(wanted: Array, got: Array) -> float:
            return noise.distance_as_output(wanted, got) if wanted.shape == got.shape else np.inf

        errors = [
            max((error(answer.outputs[name], got) for name, got in result.items()), default=0.0)
            for answer, result in zip(self.answers, results, strict=True)
        ]
        return int(np.argmax(errors))

    def criteria(self, precision: str, subject: Subject) -> Criteria:
        precision = self.noise(precision).precision
        floor = self.floor("int8" if self.quantized else precision)
        usual = PRECISIONS[precision].tolerance
        plain = Criteria(self.answers, self.meanings, floor, precision, usual, seeded=self.seeded)
        plain, given = replace(plain, allowance=self.allowance, varied=self.varied), self.tolerance
        plain = replace(plain, asks_sameness=self.asks_sameness, reader=self.reader)
        if subject == "fitted":  # an option may only tighten this
            tighter = given is not None and given <= usual and not self.metric
            return replace(plain, tolerance=given or 0.0, bounded=True) if tighter else plain
        if self.metric:
            return replace(plain, loss_factor=None)
        plain = plain if given is None else plain.within(given)
        return replace(plain, loss_factor=None, bounded=False) if self.is_a_step else plain

    def compare(
        self, results: Sequence[Sample], engine: Engine, precision: str, subject: Subject, ran: Ran
    ) -> Comparison:
        criteria = self.criteria(precision, subject)
        outputs, tolerance = judge(criteria, results), criteria.tolerance
        if self.metric and subject != "fitted" and all(o.error is not None for o in outputs):
            tolerance = self.noise(precision).tolerance
            value = self.metric([answer.outputs for answer in self.answers], results)
            outputs = [by_metric(value, tolerance), *(o for o in outputs if not o.agrees)]
        agrees = all(output.agrees for output in outputs)
        made = Comparison(agrees, subject, engine, tolerance, len(results), tuple(outputs), ran)
        bounded = criteria.bounded or (bool(self.metric) and self.tolerance is not None)
        return replace(made, streamed=bool(self.state), bounded=bounded)


def make_reference(source: Source, options: ReferenceOptions, precision: str) -> Reference:
    inputs, expected, metric = options.inputs, options.expected, options.metric
    require_tolerance(options.tolerance)
    calibrates = PRECISIONS[precision].needs_calibration
    if expected is not None and (inputs is None or calibrates):
        fix = "Give --inputs too" if inputs is None else "It is not for int8: leave it out"
        raise NpufitError(f"--expected holds the original's answers to the samples. {fix}.")
    if metric is not None and not callable(metric):
        raise NpufitError("metric must be a function of the two models' outputs.")
    graph = source.simplified.graph
    calibration, holds_out = None, False
    camera = source.camera
    places: Sequence[int] = ()
    answer_bytes = sum(size_in_bytes(value) or 0 for value in graph.outputs)
    most = max(_MOST_ANSWER_BYTES // max(answer_bytes, 1), 1)
    if inputs is None:
        for spec in specs_of(graph.inputs):
            if spec.shape is None:
                raise NpufitError(f"input {spec.name!r} has no shape. Give --shape or --inputs.")
        samples = seeded(source, MOST_SAMPLES if _is_tiny(graph) else _SEEDED_SAMPLES)
        notices = ["the samples are random values; to verify on real ones, give --inputs"]
        if any(spec.static_shape is None for spec in specs_of(graph.inputs)):
            notices.append(
                "in the random samples, a symbolic batch is 1 and other symbolic sizes are "
                f"{SYMBOLIC_SIZE}"
            )
    elif calibrates and not is_quantized(graph):
        progress.step("reading the samples")
        given = Selection.by_content(lambda: real_samples(source, inputs, calibrating=True))
        samples, calibration, notices = held_out(given)
        holds_out = len(calibration) < len(given)
        notices += repeat_notices(source, inputs)
    else:
        chosen, notices = screened(source, inputs, min(most, MOST_SAMPLES))
        samples, places = list(chosen), chosen.indices
    notices = [*sample_notices(inputs, camera), *notices]
    if camera and not camera.format and inputs is not None and not has_pictures(inputs):
        notices.append("--mean and --std are for pictures, so these arrays are taken as they are")

    most = 1 if inputs is None and any(map(has_unbuilt_kernel, source.replaced)) else most
    if samples[most:]:
        notices.append(f"its tensors are so large that the comparison takes {most} of the samples")
        del samples[most:]

    progress.step("running the original")
    original = Original(source)
    answers = answers_of(original, samples, seeded=inputs is None)
    if inputs is None and any(map(_nan_outputs, answers)):
        samples = seeded(source, len(samples), positive=True)
        answers = answers_of(original, samples, seeded=True)
    more = []
    if expected is not None:
        answers = as_expected(source, answers, expected, places)
    elif inputs is None:
        settings = [*other_settings(graph, samples[0]), *large_settings(graph, samples[0])]
        more = [samples[place % len(samples)] | setting for place, setting in enumerate(settings)]
    elif not calibrates and not any(map(is_informative, samples, answers)):
        more = seeded(source, _SEEDED_SAMPLES)
        notices.append("the samples or their answers are all constant, so random samples are added")
    for sample in more[: most - len(samples)]:
        with suppress(NpufitError):  # the model need not take every value
            if not _nan_outputs(answer := original.answer(sample)):
                samples, answers = [*samples, sample], [*answers, answer]
    notices += original.basis() if expected is None else ["the reference is --expected"]
    made = reference_to(source, samples, answers, notices, options.task, seeded=inputs is None)
    made = replace(made, tolerance=options.tolerance, metric=metric)
    if expected is not None:
        return replace(made, foreign=True, allowance=_FOR_ANOTHER_MACHINE)
    return replace(made, calibration=calibration or made.calibration, holds_out=holds_out)


def reference_to(
    source: Source,
    samples: Sequence[Sample],
    answers: Sequence[Answer],
    notices: Sequence[str],
    task: Tasks | None,
    *,
    seeded: bool,
    state: Mapping[str, str] | None = None,
    starts: Sequence[int] = (0,),
) -> Reference:
    """With `state`, each sample holds the original's own at that step, and the answers lose it."""
    graph = source.simplified.graph
    if state:
        shown = shown_outputs(answers[0].outputs, state.values())
        answers = [replace(a, outputs={name: a.outputs[name] for name in shown}) for a in answers]
    halves = any(value.dtype == ir.DataType.FLOAT16 for node in graph for value in node.outputs)
    own = "int8" if source.rounds_elsewhere else "fp16" if halves else "fp32"
    reproduced: dict[int, Sample] = {}

    @cache
    def floor(precision: str) -> Floor:
        return MeasuredFloor(
            source.simplified, samples, precision, state, starts, source.kernel_errors, reproduced
        )

    meanings, decoder = meanings_and_decoder(source, [answer.outputs for answer in answers], task)
    made = Reference(
        samples,
        Selection.of_all(samples.__iter__),
        answers,
        [*notices, *_weak_outputs(answers)],
        None,
        own,
        meanings,
        floor,
        quantized=is_quantized(graph),
        seeded=seeded,
        varied=not seeded and not state and are_unlike(samples),
        foreign=bool(source.framework),
        state=state or {},
        starts=starts,
        reproduced=reproduced,
        decoder=decoder,
    )
    if made.reader and not made.reader.is_sure_of_any([answer.outputs for answer in answers]):
        return replace(made, notices=[*made.notices, _NO_OBJECTS])
    return made


def _is_tiny(graph: ir.Graph) -> bool:
    """Three samples of a lone number show little, and a small model runs more in no time."""
    inputs, outputs = (
        sum(size_in_bytes(value) or math.inf for value in side)
        for side in (graph.inputs, graph.outputs)
    )
    return inputs <= _TINY_INPUT_BYTES and outputs <= _TINY_OUTPUT_BYTES


def scale_notices(source: Source, inputs: Inputs | None) -> list[str]:
    """For an int8 build, which needs scales from the model or from real samples."""
    if is_quantized(source.simplified.graph):
        return ["the model is already quantized, and keeps its scales"]
    if inputs is None:
        raise NpufitError(
            "int8 takes its scales from real samples. Give about 100 of them with --inputs."
        )
    return []


def answers_of(original: Original, samples: Sequence[Sample], *, seeded: bool) -> list[Answer]:
    try:
        return [original.answer(sample) for sample in samples]
    except NpufitError as error:
        kind = "seeded values" if seeded else "these samples"
        hint = f" Input {original.cache_hint}." * bool(seeded and original.cache_hint)
        raise NpufitError(
            f"the original does not run on {kind} ({error}). Give --inputs samples that it takes, "
            f"and check any --shape; if it takes no sample at all, export the model again.{hint}"
        ) from error


def _nan_outputs(answer: Answer) -> bool:
    return any(np.isnan(array).any() for array in answer.outputs.values())


def _weak_outputs(answers: Sequence[Answer]) -> list[str]:
    """A comparison with no finite value would pass any model, and one of zeros many."""
    notices = []
    finite = {
        name: sum(np.count_nonzero(np.isfinite(answer.outputs[name])) for answer in answers)
        for name in answers[0].outputs
    }
    for name, count in finite.items():
        arrays = [answer.outputs[name] for answer in answers]
        size = sum(array.size for array in arrays)
        # Beside other outputs, one of infinities may be meant, as a mask is.
        alone = not any(finite.values())
        if size and not count and (alone or any(np.isnan(array).any() for array in arrays)):
            raise NpufitError(
                f"the original's output {name!r} is all NaN or infinite on every sample, so "
                "nothing can be compared. Give --inputs samples that the model is made for, "
                "within the range of its types."
            )
        if count < size:
            notices.append(
                f"{size - count:,} of the original's {size:,} values of {name!r} are NaN or "
                "infinite, so those cannot be compared closely"
            )
        if not any(array.any() for array in arrays):
            notices.append(f"output {name!r} is zero or empty on every sample; give other --inputs")
    return notices

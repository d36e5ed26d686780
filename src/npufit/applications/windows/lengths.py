"""Samples of several lengths, for a model whose sizes depend on the data."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from npufit.arguments import Shapes
from npufit.errors import NpufitError
from npufit.graph.queries import specs_of
from npufit.importing.source import Source
from npufit.options import ReferenceOptions
from npufit.precisions import PRECISIONS
from npufit.reference.original import Original
from npufit.reference.reference import Reference, make_reference, reference_to
from npufit.reference.samples import seeded
from npufit.tensors.compare import Answer
from npufit.tensors.spec import Sample, TensorSpec

# Of a sample's open sizes. The later ones are for models that take only some sizes.
_FACTORS = (1, 0.71, 0.43, 1.19, 0.5, 2, 0.75, 0.25)
_SAMPLES_WANTED = 4
# A float input with so few values is a setting, such as the speed of speech.
_MOST_SETTINGS = 4
_SEEDED = "the samples are random values; to verify on real ones, give --inputs"


class Lengths:
    """The reference of the whole model, and more samples that show what follows the length."""

    def __init__(
        self, source: Source, options: ReferenceOptions, precision: str, sets: Sequence[Shapes]
    ) -> None:
        self._source, self._original = source, Original(source)
        self._specs = specs_of(source.as_given.graph.inputs)
        made = list[tuple[Sample, Answer]]()
        if options.inputs is None and options.expected is None:
            made = self._that_run(self._seeded(sets), max(_SAMPLES_WANTED, len(sets)))
        inputs = [sample for sample, _ in made] or options.inputs
        own = make_reference(source, replace(options, inputs=inputs), precision)
        if made:
            own = replace(own, seeded=True, varied=False, notices=[_SEEDED, *own.notices])
        self.reference = own
        resized = self._that_run(self._at_other_sizes(own.samples), _SAMPLES_WANTED - 1)
        if resized and not PRECISIONS[precision].needs_calibration and options.expected is None:
            self.reference, resized = self._with(resized, options), []
        # Those at other sizes that are not in the reference.
        self.resized = [sample for sample, _ in resized]

    def more(self) -> Iterator[Sample]:
        """The original need not run on these."""
        yield from self._seeded([{}])

    def inputs(self, seen: Sequence[Sample]) -> tuple[TensorSpec, ...]:
        """An open size that is the same in each run may have been built into a window."""

        def narrowed(spec: TensorSpec) -> TensorSpec:
            runs = zip(*(sample[spec.name].shape for sample in seen), strict=False)
            pairs = zip(spec.shape or cycle([None]), runs, strict=False)
            return replace(spec, shape=tuple(own if {*n} - {n[0]} else n[0] for own, n in pairs))

        return tuple(map(narrowed, self._specs))

    def _with(
        self, resized: Sequence[tuple[Sample, Answer]], options: ReferenceOptions
    ) -> Reference:
        own, (samples, answers) = self.reference, zip(*resized, strict=True)
        notice = f"{len(samples)} more samples are the given ones, cut or repeated to other lengths"
        made = reference_to(
            self._source,
            [*own.samples, *samples],
            [*own.answers, *answers],
            [],
            options.task,
            seeded=own.seeded,
        )
        notices = [*own.notices, *[notice] * (not own.seeded)]
        return replace(
            own,
            samples=made.samples,
            answers=made.answers,
            floor=made.floor,
            reproduced=made.reproduced,
            notices=notices,
        )

    def _that_run(self, samples: Iterable[Sample], count: int) -> list[tuple[Sample, Answer]]:
        def answered() -> Iterator[tuple[Sample, Answer]]:
            for sample in samples:
                try:
                    answer = self._original.answer(sample)
                except NpufitError:
                    continue
                if not any(np.isnan(array).any() for array in answer.outputs.values()):
                    yield sample, answer

        return list(islice(answered(), count))

    def _open_sizes(self, sample: Sample) -> dict[tuple[str, int], int]:
        return {
            (spec.name, axis): size
            for spec in self._specs
            for axis, size in enumerate(sample[spec.name].shape)
            if spec.shape is None or not isinstance(spec.shape[axis], int)
        }

    def _at_other_sizes(self, samples: Sequence[Sample]) -> Iterator[Sample]:
        """None, if each open size differs between the samples as they are."""
        sizes = [[*self._open_sizes(sample).values()] for sample in samples]
        if any(len({*column}) == 1 for column in zip(*sizes, strict=False)):
            yield from map(self._scaled, cycle(samples), _FACTORS[1:])

    def _scaled(self, sample: Sample, factor: float) -> Sample:
        sizes = self._open_sizes(sample)
        return _resized(sample, {key: max(round(n * factor), 1) for key, n in sizes.items()})

    def _seeded(self, sets: Sequence[Shapes]) -> Iterator[Sample]:
        """First with lone integers as lengths, and then as for any model."""
        count = max(len(_FACTORS), len(sets))
        plain, positive = (seeded(self._source, count, positive=flag) for flag in (False, True))
        noise = {source.input for source in self._source.noise}
        arrays = {name: array for name, array in plain[0].items() if name not in noise}
        settings = [
            n for n, a in arrays.items() if a.dtype.kind == "f" and a.size <= _MOST_SETTINGS
        ]
        lone = [n for n, array in arrays.items() if array.dtype.kind == "i" and array.size == 1]
        lengths = [name for name in lone if all(call[name] == 1 for call in plain)]
        # A text's ids tell its length better than the features beside them.
        main = max(arrays.values(), key=lambda a: (a.dtype.kind == "i" and a.size > 1, a.size))
        sizes = self._open_sizes(plain[0])
        longest = max(sizes.values(), default=max(main.shape, default=1))
        for index, factor in zip(range(count), cycle(_FACTORS), strict=False):
            sample = plain[index] | {name: positive[index][name] for name in settings}
            length = longest if sizes else max(round(longest * min(factor, 1 / factor)), 1)
            sample |= {name: np.full_like(sample[name], length) for name in lengths}
            if sets[1:] and sets[index:]:
                own = sets[index]
                yield _resized(sample, {(n, axis): own[n][axis] for n, axis in sizes if n in own})
            else:
                yield self._scaled(sample, factor)
        yield from map(self._scaled, [*plain, *positive], cycle(_FACTORS))


def _resized(sample: Sample, sizes: dict[tuple[str, int], int]) -> Sample:
    """Cut or repeated along those axes. A lone integer that was such a size follows it."""
    changes = {sample[name].shape[axis]: size for (name, axis), size in sizes.items()}
    made = {
        name: np.full_like(array, changes.get(array.item(), array.item()))
        if array.dtype.kind == "i" and array.size == 1
        else array
        for name, array in sample.items()
    }
    for (name, axis), size in sizes.items():
        if made[name].size:
            made[name] = made[name].take(np.arange(size), axis, mode="wrap")
    return made

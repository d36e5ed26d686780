"""A decoder's streams, run by the original and by the fixed models, each on its own cache."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path

import onnx_ir as ir

from npufit import progress
from npufit.applications.decoders.calls import at_the_end, calls_for
from npufit.applications.decoders.carrying import with_whole_cache
from npufit.applications.decoders.plan import FixedDecoder, OriginalStream
from npufit.arguments import Tasks
from npufit.graph.queries import name_of, specs_of
from npufit.graph.session import Runner
from npufit.graph.shapes import size_in_bytes, weight_bytes
from npufit.importing.source import Source
from npufit.reference.original import Original
from npufit.reference.reference import Reference, answers_of, reference_to
from npufit.reference.rounding.runs import MeasuredFloor
from npufit.reference.rounding.tokens import CallFloor
from npufit.runtime.cache import NEW, CacheStream, size_in
from npufit.tensors.compare import Answer
from npufit.tensors.spec import Sample

# A simulator reads all weights for each token, and each token's cache is held in memory.
_FEWEST_TOKENS, _MOST_TOKENS, _MOST_BYTES_READ, _MOST_BYTES_HELD = 10, 64, 8 << 30, 1 << 29
_TO_CALIBRATE, _MOST_COMPARED = 256, 4


@dataclass(frozen=True)
class _Calls(Reference):
    """Its samples are calls as a user makes them. One that holds a cache hands it over."""

    def given(self, index: int) -> Sample:
        return self.samples[index]


class _Recorder:
    def __init__(self, model: ir.Model, file: Path, growing: Sequence[str]) -> None:
        self.inputs, self._growing = specs_of(model.graph.inputs), growing
        self._runner = Runner(file, [*map(name_of, model.graph.outputs)])
        self.samples, self.results = list[Sample](), list[Sample]()

    def run(self, tensors: Sample) -> Sample:
        self.samples.append({n: a.copy() if n in self._growing else a for n, a in tensors.items()})
        self.results.append(self._runner.run(tensors))
        return self.results[-1]


class Decoding:
    def __init__(
        self,
        fixed: FixedDecoder,
        original: Original,
        files: Sequence[Path],
        real: Sequence[list[Sample]],
        *,
        calibrates: bool,
    ) -> None:
        self._fixed, self._original, self._seeded = fixed, original, not real
        models = [fixed.step.model, *filter(None, [fixed.start])]
        pairs = zip(models, files, strict=True)
        entries = [_Recorder(model, file, [*fixed.cache.pairs]) for model, file in pairs]
        self._steps, self._results = entries[0].samples, entries[0].results
        self._calls, self._answers = list[Sample](), list[Answer]()
        self._starts, self._tokens = list[int](), list[range]()
        progress.step("running the original over many steps")
        longest, (tokens, affordable) = fixed.cache.max_length, self._budget()
        count = min(len(real) or 1, _MOST_COMPARED, max(tokens // _FEWEST_TOKENS, 1))
        # A cache that is short enough is filled to its last slot.
        length = longest if longest <= tokens // count + 2 else tokens // count
        for seed, own in enumerate(real[:count] or [[]]):
            held = self._compare(calls_for(fixed, own, length, seed), entries)
        if length < longest:
            self._compare(at_the_end(fixed, own, held), entries)
        for seed, own in enumerate(real[count:] if calibrates else (), count):
            if len(self._steps) < min(_TO_CALIBRATE, affordable):
                stream = CacheStream(fixed.cache, entries)
                given = sum(size_in(fixed.cache, sample, NEW) or 1 for sample in own)
                for call in calls_for(fixed, own, min(given, length), seed):
                    stream.run(call)
        # For each fixed model, the inputs that really occur.
        self.samples = [entry.samples for entry in entries]

    def _budget(self) -> tuple[int, int]:
        """The tokens to compare, and those whose inputs can be held."""
        graph, pairs = self._fixed.step.model.graph, self._fixed.cache.pairs
        weights = weight_bytes(graph)
        held = sum(size_in_bytes(value) or 0 for value in graph.inputs if value.name in pairs)
        affordable = _MOST_BYTES_HELD // max(held, 1)
        most = min(_MOST_BYTES_READ // max(weights, 1), affordable, _MOST_TOKENS)
        return max(most, _FEWEST_TOKENS), affordable

    def _compare(self, calls: Sequence[Sample], entries: Sequence[_Recorder]) -> Sample:
        """Notes one stream. Returns the cache that the original has after it."""
        cache, shown = self._fixed.cache, [spec.name for spec in self._fixed.cache.outputs]
        theirs, ours = OriginalStream(cache), CacheStream(cache, entries)
        self._starts.append(len(self._calls))
        for call in calls:
            sample = theirs.complete(call)
            (answer,) = answers_of(self._original, [sample], seeded=self._seeded)
            theirs.take(sample, answer.outputs)
            before = len(self._steps)
            ours.run(call)
            self._calls.append(call)
            self._tokens.append(range(before, len(self._steps)))
            self._answers.append(replace(answer, outputs={n: answer.outputs[n] for n in shown}))
        return theirs.held

    def reference(self, step: Source, task: Tasks | None) -> Reference:
        """The floor is that of the step, feeding on its own rounded cache."""
        own, last = self._fixed.cache, self._tokens[-1].stop
        notices = ["the tokens are random; to verify on real ones, give --inputs"]
        notices = [*notices * self._seeded, *self._original.basis()]
        made = reference_to(
            step,
            self._calls,
            self._answers,
            notices,
            task,
            seeded=self._seeded,
            state=own.pairs,
            starts=self._starts,
        )
        starts = [self._tokens[start].start for start in self._starts]

        @cache
        def floor(precision: str) -> CallFloor:
            model = with_whole_cache(step.simplified, own)
            tokens = MeasuredFloor(
                model, self._steps[:last], precision, own.pairs, starts, step.kernel_errors
            )
            return CallFloor(own, tokens, self._tokens, self._results)

        values = {field.name: getattr(made, field.name) for field in fields(made)}
        return replace(_Calls(**values), floor=floor)

"""From a decoder as it was exported to its fixed models, and how a stream calls them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from npufit.analysis.decoder import read_decoder
from npufit.applications.decoders.feeds import Feeds
from npufit.applications.decoders.sizes import Run, find_sizes, grows, pin_free_sizes
from npufit.applications.decoders.step import Step, for_one_token, make_step
from npufit.errors import NpufitError, require_known
from npufit.graph.queries import name_of, specs_of, static_shape
from npufit.runtime.cache import FIRST, LATER, NEW, PAST, Cache, axis_of, joined, shape_at, token_of
from npufit.tensors.spec import Sample, TensorSpec, show_shape

_PROMPT = 3


@dataclass(frozen=True)
class FixedDecoder:
    cache: Cache
    step: Step
    start: ir.Model | None
    feeds: Feeds
    # The calls in which the original itself takes several tokens.
    own_prompts: tuple[str, ...]


class OriginalStream:
    """The original, fed its own cache as its user would feed it."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self.held: Sample = {}

    def complete(self, given: Sample) -> Sample:
        """With the cache, and zeros for an input that this call does not read."""
        cache, known = self._cache, self.held | given
        missing = (spec for spec in cache.inputs if spec.name not in known)
        empty = {spec.name: np.zeros(shape_at(spec, 0, 1), spec.dtype) for spec in missing}
        if cache.flag in empty and any(name in known for name in cache.pairs):
            empty[cache.flag] = np.ones_like(empty[cache.flag])
        return empty | known

    def take(self, sample: Sample, outputs: Sample) -> None:
        cache = self._cache
        starts = cache.flag and not sample[cache.flag].any()
        self.held = {name: outputs[output] for name, output in cache.pairs.items()} | {
            name: outputs[output] if output and starts else sample[name]
            for name, output in cache.kept.items()
        }

    def run(self, original: Run, given: Sample) -> Sample:
        outputs = original(sample := self.complete(given))
        self.take(sample, outputs)
        return outputs


def users_inputs(cache: Cache, sample: Sample, *, first: bool) -> Sample:
    """Of all the original's inputs, those that a stream's user gives."""
    names = [spec.name for spec in cache.own_inputs if first or spec.name not in cache.kept]
    return {name: sample[name] for name in names if name in sample}


def fix_decoder(
    model: ir.Model,
    run: Run,
    max_length: int,
    states: Mapping[str, str],
    shapes: Mapping[str, Sequence[int]],
) -> FixedDecoder:
    """`run` runs the original for all of the model's outputs."""
    if isinstance(max_length, bool) or not isinstance(max_length, int) or max_length < 2:
        raise NpufitError(f"--max-length is {max_length!r}. Give a number of tokens, 2 or more.")
    declared, decoder = specs_of(model.graph.inputs), read_decoder(model, states)
    _require_takes(declared, shapes)
    found = find_sizes(decoder, declared, run, shapes)
    start, shapes = None, dict(shapes)
    if decoder.start:
        start = for_one_token(
            decoder.start, pin_free_sizes(declared, found, shapes, _read(decoder.start))
        )
        made = {name_of(value): static_shape(value) for value in start.graph.outputs}
        shapes |= {n: shape for n, out in decoder.kept.items() if out and (shape := made[out])}
        for spec in (other for other in found if other.name in map(name_of, start.graph.inputs)):
            if grows(spec) or axis_of(spec, NEW) is not None:
                raise NpufitError(
                    f"--max-length: the cache that stays the same depends on input {spec.name!r}, "
                    "which changes in each call. Export the decoder without merging it."
                )
    specs = pin_free_sizes(declared, found, shapes, _read(decoder.step))
    step, feeds = make_step(decoder, specs, max_length), Feeds(decoder)
    counters = tuple(s.name for s in specs if feeds.is_counter(s) and s.name not in decoder.pairs)
    cache = Cache(
        max_length,
        step.length,
        specs,
        step.outputs,
        decoder.pairs,
        decoder.kept,
        decoder.flag,
        counters,
    )
    cache, own_prompts = _with_prompts(cache, run, feeds)
    return FixedDecoder(cache, step, start, feeds, own_prompts)


def _require_takes(specs: Sequence[TensorSpec], shapes: Mapping[str, Sequence[int]]) -> None:
    by_name = {spec.name: spec for spec in specs}
    for name, shape in shapes.items():
        require_known(name, by_name, "--shape: the model has no input")
        if not by_name[name].takes(shape):
            raise NpufitError(
                f"--shape: input {name!r} is {show_shape(by_name[name].shape)} and cannot be "
                f"{show_shape(shape)}. Only symbolic sizes can be pinned."
            )


def _read(model: ir.Model) -> list[str]:
    return [name_of(value) for value in model.graph.inputs if value.uses()]


def _with_prompts(cache: Cache, run: Run, feeds: Feeds) -> tuple[Cache, tuple[str, ...]]:
    """A stream runs a prompt token by token, which is right where the original is causal."""
    takes: list[str] = []
    if any(axis_of(s, PAST) is not None for s in cache.inputs if s.name not in cache.pairs):
        return cache, ()  # a mask of the past alone says nothing of the prompt's own tokens
    if all(axis_of(spec, NEW) is None for spec in cache.inputs):
        return cache, ()
    for call, past in ((FIRST, 0), (LATER, 1)):
        stream, count = OriginalStream(cache), min(_PROMPT, cache.max_length - past)
        try:
            if past:
                stream.run(run, users_inputs(cache, feeds.at(cache.inputs, 0, 1), first=True))
            prompt = users_inputs(cache, feeds.at(cache.inputs, past, count), first=not past)
            whole = run(stream.complete(prompt))
        except NpufitError:
            if cache.prompts:  # the original has no answer that a stream could contradict
                cache = replace(cache, prompts=(*cache.prompts, call))
            continue
        prompt.pop(cache.flag or "", None)
        singles = [stream.run(run, token_of(cache, prompt, past, index)) for index in range(count)]
        if count > 1 and not takes:
            cache = replace(cache, outputs=tuple(_by_token(s, whole) for s in cache.outputs))
        if all(_same(whole[name], array) for name, array in joined(cache, singles).items()):
            takes.append(call)
            cache = replace(cache, prompts=(*cache.prompts, call))
    return cache, tuple(takes)


def _by_token(spec: TensorSpec, whole: Sample) -> TensorSpec:
    sizes = zip(spec.shape or (), whole[spec.name].shape, strict=False)
    return replace(spec, shape=tuple(one if one == several else NEW for one, several in sizes))


def _same(wanted: np.ndarray, got: np.ndarray) -> bool:
    if wanted.shape != got.shape or wanted.dtype.kind != "f":
        return np.array_equal(wanted, got)
    finite = wanted[np.isfinite(wanted)].astype(np.float64)
    rounding = max(1e-3, 30 * float(np.finfo(wanted.dtype).eps)) * (
        finite.std() if finite.size else 0
    )
    return np.allclose(got, wanted, rtol=10 * np.finfo(wanted.dtype).eps, atol=rounding)

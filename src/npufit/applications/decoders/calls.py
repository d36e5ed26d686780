"""The calls that a decoder is verified on: prompts, single tokens, and the cache's last slot."""

from collections.abc import Iterable, Iterator

import numpy as np

from npufit.applications.decoders.plan import FixedDecoder, users_inputs
from npufit.applications.decoders.sizes import grows
from npufit.errors import NpufitError
from npufit.graph.queries import name_of
from npufit.runtime.cache import FIRST, LATER, NEW, PAST, TOTAL, Cache, axis_of, size_in, token_of
from npufit.tensors.spec import Sample

_PROMPT, _LATER_PROMPT_AT = 3, 5


def real_sequences(cache: Cache, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    """A sample's flag, mask or cache tells whether it starts a sequence. Else a prompt does.

    The cache and the masks over it are left out: those are made for each call.
    """
    sequence: list[Sample] = []
    made = {s.name for s in cache.inputs if s not in cache.own_inputs or grows(s)} | {cache.flag}
    for sample in samples:
        if sequence and _starts(cache, sample):
            yield sequence
            sequence = []
        sequence.append({name: array for name, array in sample.items() if name not in made})
    if not sequence:
        raise NpufitError("--inputs holds no sample. Give at least one.")
    yield sequence


def _starts(cache: Cache, sample: Sample) -> bool:
    if cache.flag in sample:
        return not sample[cache.flag].any()
    new, total, past = (size_in(cache, sample, size) for size in (NEW, TOTAL, PAST))
    if total is not None:
        return total <= (new or 1)
    return (new or 1) > 1 if past is None else not past


def calls_for(fixed: FixedDecoder, real: list[Sample], length: int, seed: int) -> list[Sample]:
    """One stream of `length` tokens: those of `real`, then seeded ones."""
    cache, calls, past = fixed.cache, list[Sample](), 0
    queue = [(call, index) for call in real for index in range(size_in(cache, call, NEW) or 1)]
    while past < length:
        kind = {0: FIRST, _LATER_PROMPT_AT: LATER}.get(past)
        count = min(_PROMPT, length - past) if kind in fixed.own_prompts else 1
        given = _lasting(cache, real[0]) if real else {}
        if queue:
            sample, index = queue[0]
            count = min(count, (size_in(cache, sample, NEW) or 1) - index)
            given |= token_of(cache, sample, 0, index, count)
            del queue[:count]
        calls.append(_call(fixed, given, past, count, seed, first=not past))
        past += count
    return calls


def at_the_end(fixed: FixedDecoder, real: list[Sample], held: Sample) -> list[Sample]:
    """The last two slots, behind a cache that repeats `held`. That spares the steps up to there."""
    cache, past = fixed.cache, fixed.cache.max_length - 2
    full = dict(held)
    for spec in cache.inputs:
        if spec.name in held and (axis := axis_of(spec, PAST)) is not None:
            full[spec.name] = held[spec.name].take(np.arange(past), axis, mode="wrap")
    given = _lasting(cache, real[0]) if real else {}
    first, last = (_call(fixed, given, count, 1, 0, first=False) for count in (past, past + 1))
    return [first | full, last]


def _lasting(cache: Cache, sample: Sample) -> Sample:
    """What is not about one token, such as the encoder's output and its mask."""
    specs = (s for s in cache.inputs if s.name in sample and axis_of(s, NEW) is None)
    return {s.name: sample[s.name] for s in specs if sample[s.name].size > 1}


def _call(
    fixed: FixedDecoder, given: Sample, past: int, count: int, seed: int, *, first: bool
) -> Sample:
    cache, read = fixed.cache, {*map(name_of, fixed.step.model.graph.inputs), fixed.cache.flag}
    specs = [spec for spec in cache.own_inputs if first or spec.name not in cache.kept]
    call = fixed.feeds.at(specs, past, count, seed, gaps=past % 4 == 3) | given
    needed = {
        s.name for s in specs if first or s.name in read or axis_of(s, NEW, PAST, TOTAL) is not None
    }
    return {n: a for n, a in users_inputs(cache, call, first=first).items() if n in needed}

"""A decoder's stream: the original's growing cache, kept in arrays of a fixed size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Optional, Protocol

import numpy as np

from npufit.errors import NpufitError, require_known
from npufit.runtime.finite import require_finite
from npufit.runtime.program import Entry
from npufit.runtime.stream import require_by_name
from npufit.tensors.spec import Array, Arrays, Sample, TensorSpec, optional, show_shape

# The sizes that change from call to call: the tokens of this call, those before it, and both.
NEW, PAST, TOTAL = "new", "past", "total"
# The calls in which the original reads several tokens as it would read them one by one.
FIRST, LATER = "first", "later"
_ALL = slice(None)


@dataclass(frozen=True)
class Cache:
    """The bundle's first entry runs one token. A second one runs once, when a stream starts."""

    max_length: int
    # The step's input that counts the tokens in the cache.
    length: str
    # The original's inputs, and its outputs other than the cache.
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # For each input that the step feeds, its output. Where the input grows, that is one slot.
    pairs: dict[str, str]
    # Inputs that stay as they are, such as cross-attention's cache, with the output of the second
    # entry that gives each. None: the user gives it.
    kept: dict[str, Optional[str]] = field(default_factory=dict)
    # A merged decoder's input that is false in a stream's first call.
    flag: Optional[str] = None
    # Inputs that hold the position of a call's first token.
    counters: tuple[str, ...] = ()
    prompts: tuple[str, ...] = ()

    @property
    def own_inputs(self) -> tuple[TensorSpec, ...]:
        """Those that a stream's user gives."""
        return tuple(s for s in self.inputs if not (s.name in self.pairs or self.kept.get(s.name)))

    @property
    def loose_inputs(self) -> list[TensorSpec]:
        """As a sample may hold them: a merged decoder's first call has a cache of any shape."""
        unread = [name for name, output in self.kept.items() if output]
        return [replace(s, shape=None) if s.name in unread else s for s in self.inputs]

    def sample_specs(self, step: Sequence[TensorSpec]) -> list[TensorSpec]:
        """All of the original's inputs. A sample needs only those that each token reads."""
        needed = {spec.name for spec in step} - {*self.pairs, *self.kept}
        return optional(self.loose_inputs, {spec.name for spec in self.inputs} - needed)

    def check(self, entries: Sequence[Entry]) -> None:
        """Raises a ValueError if it names what the entries do not have."""
        inputs = {spec.name for spec in self.inputs}
        made = [{spec.name for spec in entry.outputs} for entry in (*entries, entries[0])]
        if (
            self.max_length < 2
            or not {*self.pairs, *self.kept, *self.counters} <= inputs
            or not {*self.pairs.values(), *(spec.name for spec in self.outputs)} <= made[0]
            or not {*self.kept.values()} <= {None, *made[1]}
        ):
            raise ValueError("its cache does not match its entries")


class Runs(Protocol):
    @property
    def inputs(self) -> Sequence[TensorSpec]: ...

    def run(self, tensors: Sample, /) -> Sample: ...


def axis_of(spec: TensorSpec, *sizes: str) -> int | None:
    return next((axis for axis, size in enumerate(spec.shape or ()) if size in sizes), None)


def shape_at(spec: TensorSpec, past: int, new: int) -> tuple[int, ...]:
    """A size that nothing depends on is 1."""
    sizes: dict[object, int] = {NEW: new, PAST: past, TOTAL: past + new}
    return tuple(size if isinstance(size, int) else sizes.get(size, 1) for size in spec.shape or ())


def size_in(cache: Cache, given: Sample, size: str) -> int | None:
    """NEW, PAST or TOTAL, as the first of these inputs that has such an axis tells it."""
    axes = ((s.name, axis_of(s, size)) for s in cache.inputs if s.name in given)
    return next((given[name].shape[axis] for name, axis in axes if axis is not None), None)


def token_of(cache: Cache, given: Sample, past: int, index: int, count: int = 1) -> Sample:
    """What a call for one token of a prompt, or for `count` of them, would have been given."""
    end = index + count
    cuts: dict[object, slice] = {NEW: slice(index, end), TOTAL: slice(past + end)}
    token = {
        spec.name: np.asarray(given[spec.name][tuple(cuts.get(s, _ALL) for s in spec.shape or ())])
        for spec in cache.inputs
        if spec.name in given
    }
    token.update({n: np.asarray(given[n] + index) for n in cache.counters if n in given})
    return token


def joined(cache: Cache, results: Sequence[Sample]) -> Sample:
    """A call's outputs from its steps'. One without an axis for the tokens is the last step's."""
    whole = {}
    for spec in (output for output in cache.outputs if output.name in results[0]):
        arrays, axis = [result[spec.name] for result in results], axis_of(spec, NEW)
        if spec.shape is not None and all(isinstance(s, int) or s == NEW for s in spec.shape):
            arrays = [array.reshape(shape_at(spec, 0, 1)) for array in arrays]
        whole[spec.name] = np.array(arrays[-1]) if axis is None else np.concatenate(arrays, axis)
    return whole


def by_token(cache: Cache, results: Sequence[Sample]) -> Sample:
    """Stacked as if each token had been a call. An output without that axis has one a call."""
    stacks = {}
    for spec in cache.outputs:
        arrays = [result[spec.name] for result in results]
        if (axis := axis_of(spec, NEW)) is not None:
            arrays = [one for array in arrays for one in np.split(array, array.shape[axis], axis)]
        stacks[spec.name] = np.stack(arrays)
    return stacks


class CacheStream:
    """One stream's cache. A call that fails leaves it as it was.

    `complete` takes pinned inputs out of a call, and adds its noise. The `finite` outputs may
    hold no NaN or infinity.
    """

    def __init__(
        self,
        cache: Cache,
        entries: Sequence[Runs],
        complete: Callable[[Arrays], Arrays] = dict,
        finite: Sequence[str] = (),
    ) -> None:
        self._cache, self._step, self._complete = cache, entries[0], complete
        self._finite = finite
        self._start = entries[1] if entries[1:] else None
        self._specs = {spec.name: spec for spec in cache.inputs}
        self._fixed = {spec.name: spec for spec in self._step.inputs}
        self.reset()

    def reset(self) -> None:
        self._past = 0
        self._held: Sample = {}

    def run(self, arrays: Arrays) -> Sample:
        cache, (own, held, past, new) = self._cache, self._call(arrays)
        try:
            results = [
                self._token(token_of(cache, own, past, index), held, past + index)
                for index in range(new)
            ]
        except BaseException:
            for name in cache.pairs:
                if (axis := axis_of(self._specs[name], PAST)) is not None:
                    held[name].swapaxes(0, axis)[past:] = 0
            raise
        self._past, self._held = past + new, held
        return joined(cache, results)

    def first_feeds(self, arrays: Arrays) -> Sample:
        """What the step would get for the first token of this call."""
        own, held, past, _ = self._call(arrays)
        return self._feeds(token_of(self._cache, own, past, 0), held, past)

    def _call(self, arrays: Arrays) -> tuple[Sample, Sample, int, int]:
        """The tokens' own inputs, the cache, and the number of tokens in that and in the call."""
        cache, given = self._cache, self._accepted(arrays)
        past, held = self._past, dict(self._held)
        if cache.flag in given and not given[cache.flag].any():
            past, held = 0, {}  # the original ignores its cache then
        loads = any(name in given for name in cache.pairs)
        if loads:
            past = size_in(cache, given, PAST) or 0
        new = size_in(cache, given, NEW)
        new = 1 if new is None else new
        self._require_fit(given, past, new)
        if loads or not held:
            held.update({name: self._filled(name, given.get(name)) for name in cache.pairs})
        held.update({name: given[name].copy() for name in cache.kept if name in given})
        held.update(self._started(given, held))
        own = {name: array for name, array in given.items() if name not in held}
        self._require([name for name in self._fixed if name != cache.length], {**own, **held})
        return own, held, past, new

    def _feeds(self, token: Sample, held: Sample, past: int) -> Sample:
        feeds = {n: self._filled(n, a) for n, a in token.items() if n in self._fixed}
        feeds.update({name: array for name, array in held.items() if name in self._fixed})
        if self._cache.length in self._fixed:
            feeds[self._cache.length] = np.array([past], np.int64)
        return feeds

    def _token(self, token: Sample, held: Sample, past: int) -> Sample:
        cache, feeds = self._cache, self._feeds(token, held, past)
        result = self._step.run(feeds)
        require_finite(self._finite, result, feeds)
        for name, output in cache.pairs.items():
            if (axis := axis_of(self._specs[name], PAST)) is None:
                held[name] = np.array(result[output])
            elif past < cache.max_length - 1:  # no step reads the last token's slot
                held[name].swapaxes(0, axis)[past] = result[output].swapaxes(0, axis)[0]
        return {spec.name: np.array(result[spec.name]) for spec in cache.outputs}

    def _started(self, given: Sample, held: Sample) -> Sample:
        wanted = {n: out for n, out in self._cache.kept.items() if out and n not in held}
        if not wanted or self._start is None:
            return {}
        names = [spec.name for spec in self._start.inputs]
        self._require(names, given)
        result = self._start.run({name: given[name] for name in names})
        require_finite(self._finite, result, given)
        return {name: np.array(result[output]) for name, output in wanted.items()}

    def _filled(self, name: str, array: Array | None) -> Array:
        """A copy at the step's size, with zeros behind the values."""
        spec = self._specs[name]
        filled = np.zeros(shape_at(spec, self._cache.max_length - 1, 1), spec.dtype)
        if array is not None:
            filled[tuple(slice(size) for size in array.shape)] = array
        return filled

    def _accepted(self, arrays: Arrays) -> Sample:
        require_by_name(arrays, self._cache.own_inputs)
        arrays = self._complete(arrays)
        for name in arrays:
            require_known(name, self._specs, "the model has no input")
        flag, own = self._cache.flag, {*self._cache.pairs, *self._cache.kept}
        starts = flag is not None and flag in arrays and not np.any(arrays[flag])
        return {
            name: self._specs[name].accept(array)
            for name, array in arrays.items()
            if not (starts and name in own)  # placeholders of any shape
        }

    def _require(self, names: Sequence[str], given: Sample) -> None:
        for name in names:
            if name not in given:
                once = name not in self._fixed or name in self._cache.kept
                when = "in a stream's first call" if once else "in each call"
                when = "with the rest of the cache" if name in self._cache.pairs else when
                raise NpufitError(f"input {name!r} is missing. Give it {when}.")

    def _require_fit(self, given: Sample, past: int, new: int) -> None:
        cache = self._cache
        if past + new > cache.max_length:
            raise NpufitError(
                f"the stream holds {past} tokens, and {new} more would pass its length of "
                f"{cache.max_length}. Call reset(), or build with a larger --max-length."
            )
        if new == 0:
            raise NpufitError("this call holds no token. Give at least one.")
        if new > 1 and (LATER if past else FIRST) not in cache.prompts:
            raise NpufitError(
                f"the original does not read {new} tokens in this call as it reads them one by "
                "one, and the bundle can only do that. Give one token in each call."
            )
        if any(name in given for name in cache.pairs):
            self._require(list(cache.pairs), given)
        for name, array in given.items():
            spec = self._specs[name]
            wanted = shape_at(spec, past, new)
            if axis_of(spec, NEW, PAST, TOTAL) is not None and array.shape != wanted:
                raise NpufitError(
                    f"with {past} tokens in the stream and {new} in this call, input {name!r} "
                    f"takes shape {show_shape(wanted)}, not {show_shape(array.shape)}. "
                    "To start a new sequence, call reset()."
                )

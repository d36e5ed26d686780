"""What each open size of a decoder's inputs means, found by running the original.

The names of the sizes are no guide: exporters leave them out, or give two sizes one name.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from npufit.analysis.decoder import Decoder
from npufit.applications.decoders.feeds import Feeds
from npufit.errors import NpufitError
from npufit.runtime.cache import NEW, PAST, TOTAL, axis_of, shape_at
from npufit.tensors.spec import Sample, Size, TensorSpec, show_shape

Run = Callable[[Sample], Sample]
Axis = tuple[str, int]
# A size that is free, as an encoder's length, is tried with one that is too short for a mask.
_PAST, _FREE = 5, 3
_MOST_UNKNOWN = 6


def find_sizes(
    decoder: Decoder, specs: Sequence[TensorSpec], run: Run, given: Mapping[str, Sequence[int]]
) -> tuple[TensorSpec, ...]:
    """The inputs with NEW, PAST and TOTAL for those sizes, and None for a free one.

    `given` are the shapes that the user gave. They tell the batch.
    """
    for spec in specs:
        if spec.shape is None:
            raise NpufitError(f"input {spec.name!r} has no shape. Export the model with shapes.")
    feeds, why = Feeds(decoder), ""
    for new in (2, 1):
        for guess in _guesses(decoder, specs, given):
            tried = [*map(_with_free_sizes, guess)]
            try:
                outputs = run(feeds.at(tried, _PAST, new))
            except NpufitError as error:
                why = why or f"the original stops with: {error}"
                continue
            for spec in (other for other in tried if other.name in decoder.pairs):
                shape = outputs[decoder.pairs[spec.name]].shape
                if shape != shape_at(spec, _PAST + new, 0):
                    why = (
                        f"input {spec.name!r} of shape {show_shape(shape_at(spec, _PAST, 0))} "
                        f"gives {decoder.pairs[spec.name]!r} of shape {show_shape(shape)}"
                    )
                    break
            else:
                return guess
    raise NpufitError(
        f"--max-length: no sizes of the inputs make the cache grow by one slot a token ({why}). "
        "Check each --state, and give sizes such as the number of heads with --shape."
    )


def _with_free_sizes(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=tuple(_FREE if size is None else size for size in spec.shape or ()))


def _open(spec: TensorSpec) -> list[int]:
    return [axis for axis, size in enumerate(spec.shape or ()) if not isinstance(size, int)]


def _guesses(
    decoder: Decoder, specs: Sequence[TensorSpec], given: Mapping[str, Sequence[int]]
) -> Iterator[tuple[TensorSpec, ...]]:
    caches = [spec for spec in specs if spec.name in decoder.pairs]
    others = [spec for spec in specs if spec.name not in decoder.pairs]
    firsts = {(spec.shape or [None])[0] for spec in others if len(_open(spec)) > 1} - {None}
    growing = [s for s in caches if _open(s) and (_open(s) != [0] or _size(s, 0) not in firsts)]
    if not growing:
        raise NpufitError(
            f"--max-length: input {caches[0].name!r} is {show_shape(caches[0].shape)}, so it does "
            "not grow. Leave the option out, and give --state alone."
            if caches
            else "--max-length: no output adds to the cache. Export the decoder with its cache."
        )
    sizes = symbol_sizes(specs, given)
    for back in range(1, max(len(_open(spec)) for spec in growing) + 1):
        known: dict[Axis, Size] = {(s.name, _open(s)[-back:][0]): PAST for s in growing}
        rest = [(s, axis) for s in caches for axis in _open(s) if (s.name, axis) not in known]
        batches = {_size(spec, axis) for spec, axis in rest} - {None}
        for spec in others:
            named = [axis for axis in _open(spec) if _size(spec, axis) in batches]
            plain = _open(spec)[:1] == [0] and len(spec.shape or ()) > 1 and _open(spec)[1:]
            rest += [(spec, axis) for axis in named[:1] or ([0] if plain else [])]
        known |= {(s.name, axis): size_of(s, axis, given, sizes) or 1 for s, axis in rest}
        groups: dict[object, list[Axis]] = {}
        for spec in others:
            for axis in (other for other in _open(spec) if (spec.name, other) not in known):
                key = "kept" if spec.name in decoder.kept else (spec.name, axis)
                groups.setdefault(key, []).append((spec.name, axis))
        known |= dict.fromkeys(groups.pop("kept", []))
        if len(groups) > _MOST_UNKNOWN:
            raise NpufitError(
                f"--max-length: beside the cache, the inputs have {len(groups)} open sizes, which "
                "is too many to tell apart. Check that each part of the cache has its --state."
            )
        for roles in product((None, TOTAL, NEW, PAST), repeat=len(groups)):
            pairs = zip(groups.values(), roles, strict=True)
            every = known | {axis: role for axes, role in pairs for axis in axes}
            yield tuple(
                replace(s, shape=tuple(every.get((s.name, a), n) for a, n in _numbered(s)))
                for s in specs
            )


def _numbered(spec: TensorSpec) -> list[tuple[int, Size]]:
    return list(enumerate(spec.shape or ()))


def _size(spec: TensorSpec, axis: int) -> Size:
    return (spec.shape or ())[axis]


def symbol_sizes(specs: Sequence[TensorSpec], given: Mapping[str, Sequence[int]]) -> dict[str, int]:
    return {
        symbol: size
        for spec in specs
        for symbol, size in zip(spec.shape or (), given.get(spec.name, ()), strict=False)
        if isinstance(symbol, str)
    }


def size_of(
    spec: TensorSpec, axis: int, given: Mapping[str, Sequence[int]], symbols: Mapping[str, int]
) -> int | None:
    return given[spec.name][axis] if spec.name in given else symbols.get(str(_size(spec, axis)))


def pin_free_sizes(
    declared: Sequence[TensorSpec],
    found: Sequence[TensorSpec],
    given: Mapping[str, Sequence[int]],
    needed: Sequence[str],
) -> tuple[TensorSpec, ...]:
    """Free sizes as the user gave them. Those of inputs that are not `needed` may stay free."""
    symbols, pinned = symbol_sizes(declared, given), []
    for own, spec in zip(declared, found, strict=True):
        shape = tuple(
            size_of(own, axis, given, symbols) or (None if axis else 1) if size is None else size
            for axis, size in _numbered(spec)
        )
        if None in shape and spec.name in needed:
            pattern = ",".join("N" if size is None else str(size) for size in shape)
            raise NpufitError(
                f"input {spec.name!r} is {show_shape(own.shape)}, and --max-length fixes only the "
                f"sizes that grow with the cache. Pin each size N with --shape {spec.name}="
                + pattern.replace(NEW, "1").replace(TOTAL, "1").replace(PAST, "1")
            )
        pinned.append(replace(spec, shape=shape))
    return tuple(pinned)


def grows(spec: TensorSpec) -> bool:
    return axis_of(spec, PAST, TOTAL) is not None

"""Whether zeros after a short input change the original's answer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from npufit.analysis.integer_bounds import is_integer, type_span
from npufit.analysis.masks import is_mask
from npufit.errors import NpufitError
from npufit.graph.queries import name_of, specs_of
from npufit.importing.source import Source
from npufit.reference.original import Original
from npufit.reference.samples import seeded
from npufit.runtime.padding import Crop, Padding
from npufit.tensors.spec import Array, Sample, TensorSpec

# Of an output's spread: what another order of summing does in fp32.
_ROUNDING = 1e-4
# Padding this loud shows in any maximum, mean or window that reaches it.
_LOUD = 30.0


def harmless_padding(sources: Sequence[Source]) -> Padding | None:
    """`sources` are one model in several shapes, which may differ in one length only.

    Zeros may change nothing by chance, as in a maximum. So any other values there must not either.
    """
    padding = _layout(sources)
    if padding is None or sources[0].camera:
        return None
    original, longest = Original(sources[0]), max(sources, key=_size)
    samples, shown, masks = seeded(longest, 2), [], dict[str, str]()
    inputs = [value for value in longest.simplified.graph.inputs if value.name in padding.inputs]
    mask_names = [name_of(value) for value in inputs if is_mask(value)]
    # Seeded integers are zeros and ones, and in a maximum the padding's zeros change only others.
    signed = [
        name_of(v) for v in inputs if type_span(v)[0] < 0 and is_integer(v) and not is_mask(v)
    ]
    samples += [samples[1] | {name: -1 - samples[1][name] for name in signed}] if signed else []
    for length in _lengths_to_try(padding.lengths):
        # The second sample's masks are all ones.
        for whole in samples:
            short = _first(whole, padding, length)
            zeros = padding.padded(short, length)
            forms = zeros, _filled(zeros, whole, padding, length)
            if (changes := _changes(original, padding, short, forms, length)) is None:
                break
            if changes:
                return None
            shown.append(length)
    for name in mask_names if shown else ():
        short = _first(samples[1], padding, length := max(shown))
        for needed, hidden in (("any", length), ("first", 1)):
            edge = short | {name: short[name].copy()}
            np.moveaxis(edge[name], padding.inputs[name][-1], 0)[:hidden] = 0
            if _changes(original, padding, edge, [padding.padded(edge, length)], length):
                masks[name] = needed
    return replace(padding, shortest=min(shown), masks=masks) if shown else None


def _changes(
    original: Original, padding: Padding, short: Sample, padded: Sequence[Sample], length: int
) -> bool | None:
    """Whether a padded form of the sample has another answer. None: it has none itself."""
    try:
        wanted = original.answer(short).outputs
    except NpufitError:  # too short for the model
        return None
    try:
        answers = [padding.cropped(original.answer(form).outputs, length) for form in padded]
    except (NpufitError, IndexError):
        return True
    return not all(_same(array, got[name]) for got in answers for name, array in wanted.items())


def _size(source: Source) -> int:
    return sum(sum(spec.static_shape or ()) for spec in specs_of(source.simplified.graph.inputs))


def _layout(sources: Sequence[Source]) -> Padding | None:
    graphs = [node.simplified.graph for node in sorted(sources, key=_size)]
    inputs = _varied([specs_of(graph.inputs) for graph in graphs])
    outputs = _varied([specs_of(graph.outputs) for graph in graphs])
    if not inputs or outputs is None or len({*inputs.values()}) > 1:
        return None
    lengths = next(iter(inputs.values()))
    axes, crops = dict[str, tuple[int, ...]](), dict[str, tuple[Crop, ...]]()
    for name, axis in inputs:
        axes[name] = (*axes.get(name, ()), axis)
    for (name, axis), sizes in outputs.items():
        times = (sizes[-1] - sizes[0]) // (lengths[-1] - lengths[0])
        crop = Crop(axis, times, sizes[0] - times * lengths[0])
        if sizes != tuple(crop.times * length + crop.plus for length in lengths):
            return None
        crops[name] = (*crops.get(name, ()), crop)
    return Padding(axes, crops, lengths, lengths[0])


def _varied(sets: Sequence[Sequence[TensorSpec]]) -> dict[tuple[str, int], tuple[int, ...]] | None:
    """The sizes of each axis that differs. None: a size is open, or a rank differs."""
    found = {}
    for specs in zip(*sets, strict=True):
        shapes = [spec.static_shape for spec in specs if spec.static_shape is not None]
        if len(shapes) < len(specs) or len({*map(len, shapes)}) > 1:
            return None
        for axis, sizes in enumerate(zip(*shapes, strict=True)):
            if len({*sizes}) > 1:
                found[specs[0].name, axis] = sizes
    return found


def _lengths_to_try(lengths: Sequence[int]) -> Iterator[int]:
    """For each entry: the least padding, odd and even, then some, and the most."""
    for before, length in zip((0, *lengths), lengths, strict=False):
        near = (length - 1, length - 2, (before + length) // 2, before + 2, before + 1)
        yield from (size for size in dict.fromkeys(near) if before < size < length)


def _first(sample: Sample, padding: Padding, length: int) -> Sample:
    return sample | {
        name: sample[name][_start(sample[name], axes, length)].copy()
        for name, axes in padding.inputs.items()
    }


def _start(array: Array, axes: Sequence[int], length: int) -> tuple[slice, ...]:
    return tuple(slice(length if axis in axes else None) for axis in range(array.ndim))


def _filled(zeros: Sample, whole: Sample, padding: Padding, length: int) -> Sample:
    """With other values in the padding, but for masks, whose zeros are what hides it."""
    made = dict(zeros)
    for name, axes in padding.inputs.items():
        if not np.isin(whole[name], (0, 1)).all():
            other = whole[name][_start(whole[name], axes, zeros[name].shape[axes[0]])]
            made[name] = other * _LOUD if other.dtype.kind == "f" else other.copy()
            own = _start(other, axes, length)
            made[name][own] = zeros[name][own]
    return made


def _same(wanted: Array, got: Array) -> bool:
    if wanted.shape != got.shape or wanted.dtype.kind != "f" or not wanted.size:
        return np.array_equal(wanted, got)
    spread = np.abs(wanted - np.median(wanted)).mean() or np.abs(wanted).max()
    return bool((np.abs(wanted - got) <= _ROUNDING * spread).all())

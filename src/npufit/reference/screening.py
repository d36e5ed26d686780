"""Of many samples, the few to verify on. All of them are run, so their order does not count."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from npufit import progress
from npufit.analysis.ranges import ranges_by_sample
from npufit.importing.source import Source
from npufit.reference.samples import real_samples
from npufit.tensors.repeats import digest_of
from npufit.tensors.samples import Inputs
from npufit.tensors.selection import Selection
from npufit.tensors.spec import Array, Sample

# A size counts by its logarithm down to this share of the usual one.
_LEAST_SHARE = 1e-3
# Features that hardly vary do not make a small difference look large.
_LEAST_DEVIATION = 0.05
# Of each input. The first is its peak.
_MEASURES: tuple[Callable[..., Any], ...] = (
    lambda values: np.abs(values).max(),
    np.min,
    np.max,
    np.std,
    lambda values: np.mean(values == 0),
    np.size,
)


def screened(source: Source, inputs: Inputs, most: int) -> tuple[Selection, list[str]]:
    """And what to say of that."""
    given = Selection.of_all(partial(real_samples, source, inputs))
    if len(given) <= most:
        return given, []
    places = sorted(most_informative(source.simplified, given.read, most))
    notice = (
        f"all {len(given):,} samples were run in the original, and the comparison takes "
        f"{len(places)} of them, the most unusual ones included"
    )
    return Selection(given.read, places), [notice]


def most_informative(model: ir.Model, read: Callable[[], Iterator[Sample]], most: int) -> list[int]:
    """The places of `most` samples: the most unusual ones first, and then ordinary ones."""
    progress.step("running all samples, to choose those to verify on")
    keys, of_inputs = zip(*((digest_of(s), _features(s)) for s in read()), strict=True)
    order = sorted({key: place for place, key in enumerate(keys)}.values(), key=keys.__getitem__)
    inner = [
        [end for span in ranges.values() for end in span]
        for ranges in ranges_by_sample(model, read())
    ]
    outer = np.array(of_inputs)[order]
    table = np.hstack([outer, np.array(inner)[order]]) if len(inner) == len(keys) else outer
    scores = _unusualness(table)
    # The ends of each input are always among them, so that no domain leaves out a sample.
    ends = [
        int(row)
        for column in outer[:, :: len(_MEASURES)].T
        for row in (column.argmax(), column.argmin())
    ]
    chosen = list(dict.fromkeys([int(np.abs(scores).max(axis=1).argmax()), *ends]))[:most]
    distances = np.min([np.abs(scores - scores[row]).max(axis=1) for row in chosen], axis=0)
    while len(chosen) < most * 2 // 3 and distances.any():
        chosen.append(int(distances.argmax()))
        distances = np.minimum(distances, np.abs(scores - scores[chosen[-1]]).max(axis=1))
    return [order[row] for row in dict.fromkeys([*chosen, *range(len(order))])][:most]


def _features(sample: Sample) -> list[float]:
    arrays = [array.astype(np.float32) if array.size else np.zeros(1) for array in sample.values()]
    with np.errstate(all="ignore"):
        return [float(measure(array)) for array in arrays for measure in _MEASURES]


def _unusualness(table: Array) -> Array:
    """For each sample and feature, how many deviations it lies from the usual value."""
    table = np.clip(np.nan_to_num(table, nan=np.inf), -1e30, 1e30)
    sizes = np.arcsinh(table / (_LEAST_SHARE * np.median(np.abs(table), axis=0) + 1e-12))
    offsets = sizes - np.median(sizes, axis=0)
    return np.asarray(offsets / (np.median(np.abs(offsets), axis=0) + _LEAST_DEVIATION))

"""Whether samples can show a fault."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from npufit.tensors.compare import Answer
from npufit.tensors.repeats import digest_of
from npufit.tensors.spec import Array, Sample

SHOWS_LITTLE = "the stored sample or its answer is constant; build again with real --inputs"
# Frames of a fixed camera differ by less than this share of their spread.
_UNLIKE = 0.3


def is_informative(sample: Sample, answer: Answer) -> bool:
    """A constant input leaves most weights untried, and a constant answer is any dead model's."""

    def varies(array: Array) -> bool:
        return bool(array.any() if array.size <= 1 else (array != array.flat[:1]).any())

    return all(any(map(varies, side.values())) for side in (sample, answer.outputs))


def are_unlike(samples: Sequence[Sample]) -> bool:
    def differs(first: Array, second: Array) -> bool:
        if first.shape != second.shape or first.dtype.kind != "f":
            return not np.array_equal(first, second)
        with np.errstate(all="ignore"):
            return bool(first.size and np.abs(first - second).mean() > _UNLIKE * first.std())

    ordered = sorted(samples, key=digest_of)
    pairs = list(zip(ordered, ordered[1:]))
    unlike = sum(any(differs(a[name], b[name]) for name in a) for a, b in pairs)
    return unlike > len(pairs) / 2

"""Equal samples add nothing to a calibration, and show that something went wrong before it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import numpy as np

from npufit.errors import NpufitError
from npufit.tensors.spec import Sample


def digest_of(sample: Sample) -> bytes:
    """Of its values, in the order of the model's inputs. Their names have no effect."""
    own = (hashlib.sha256(np.asarray(array).tobytes()).digest() for array in sample.values())
    return hashlib.sha256(b"".join(own)).digest()


def check_repeats(samples: Iterable[Sample]) -> list[str]:
    """Refuses samples that are all equal. Where only some are, it returns a notice."""
    digests, first = [], None
    for sample in samples:
        first = first or sample
        digests.append(digest_of(sample))
    count, different = len(digests), len({*digests})
    if different == count:
        return []
    if first and different == 1:
        is_blank = all(np.unique(array).size == 1 for array in first.values())
        raise NpufitError(
            f"all {count:,} samples are equal{', and each holds one value only' * is_blank}, so "
            "they cannot show the ranges that int8 needs. Check how they were saved, and give "
            "--inputs about 100 different ones."
        )
    return [
        f"only {different:,} of the {count:,} samples differ from one another, and equal ones "
        "add nothing to the calibration"
    ]

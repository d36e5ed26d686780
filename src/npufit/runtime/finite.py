"""A NaN or an infinity that only the bundle's precision makes is an error, and no answer."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from npufit.errors import NpufitError
from npufit.tensors.spec import Array, as_array

# The end of the error, after the output's name. The exported C says the same.
NOT_FINITE = (
    "holds NaN or infinity, though each input is finite. On the build's samples the original gave "
    "none, so this input is probably past the range of the bundle's precision. Build the bundle "
    "again with this input among --inputs."
)


def is_finite(array: Array) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def require_finite(
    names: Collection[str], outputs: Mapping[str, Array], inputs: Mapping[str, object]
) -> None:
    """The inputs are read only after an output has failed."""
    for name in names:
        fails = name in outputs and not is_finite(outputs[name])
        if fails and all(is_finite(as_array(given)) for given in inputs.values()):
            raise NpufitError(f"output {name!r} {NOT_FINITE}")

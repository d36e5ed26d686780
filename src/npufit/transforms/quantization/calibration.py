"""The range that each tensor is rounded to, from one pass over any number of samples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from npufit.analysis.ranges import Ranges
from npufit.errors import NpufitError
from npufit.graph.session import running
from npufit.tensors.spec import Array, Sample

# A value's bin is its sign, exponent and first four fraction bits, so no range is needed ahead.
_DROPPED_BITS = 19
_BINS = 1 << 32 - _DROPPED_BITS
_CENTRES = ((np.arange(_BINS, dtype=np.uint32) << _DROPPED_BITS) + (1 << _DROPPED_BITS - 1)).view(
    np.float32
)
STEPS = 255
_CLIPPED_SHARE = 1e-5


@contextmanager
def sample_runs(model: ir.Model, names: Sequence[str]) -> Iterator[Callable[[Sample], Sample]]:
    with running(model, names) as runner:

        def run(sample: Sample) -> Sample:
            try:
                return runner.run(sample)
            except NpufitError as error:
                raise NpufitError(
                    f"the model does not run on one of the samples ({error}). Remove it."
                ) from error

        yield run


def tensor_values(
    model: ir.Model, names: Sequence[str], samples: Iterable[Sample]
) -> Iterator[Sample]:
    with sample_runs(model, names) as run:
        yield from map(run, samples)


class Histogram:
    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)
        # Every range holds zero, which padding needs.
        self._low = self._high = 0.0

    def add(self, values: Array) -> None:
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        if not np.isfinite(high - low):
            return self.add(values[np.isfinite(values)])
        self._low, self._high = min(self._low, low), max(self._high, high)
        bins = values.ravel().view(np.uint32) >> _DROPPED_BITS
        self._counts += np.bincount(bins, minlength=_BINS)
        return None

    def _seen(self) -> tuple[Array, Array]:
        """Values in rising order, and how often each came."""
        bins = np.flatnonzero(self._counts)
        bins = bins[np.argsort(_CENTRES[bins], kind="stable")]
        return np.clip(_CENTRES[bins].astype(float), self._low, self._high), self._counts[bins]

    def whole(self) -> tuple[float, float]:
        return self._low, self._high

    def percentile(self) -> tuple[float, float]:
        values, counts = self._seen()
        if not counts.size:
            return self.whole()
        shares = np.cumsum(counts) / counts.sum()
        low, high = values[np.searchsorted(shares, [_CLIPPED_SHARE, 1 - _CLIPPED_SHARE])]
        return min(float(low), 0.0), max(float(high), 0.0)

    def least_squares(self) -> tuple[float, float]:
        """The range at which the squared errors of clipping and of rounding add up to least."""
        values, counts = self._seen()
        shares = np.geomspace(1, 0.02, 48)[:, None]
        lows, highs = self._low * shares, self._high * shares
        below = np.square(np.maximum(lows - values, 0)) @ counts
        above = np.square(np.maximum(values - highs, 0)) @ counts
        # Zero is on the grid, and is half of all values behind a Relu.
        rounded = counts[np.abs(values) > np.finfo(np.float32).tiny].sum()
        errors = below[:, None] + above + rounded * np.square((highs.T - lows) / STEPS) / 12
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return float(lows[low, 0]), float(highs[high, 0])


METHODS: dict[str, Callable[[Histogram], tuple[float, float]]] = {
    "minmax": Histogram.whole,
    "least squares": Histogram.least_squares,
    "percentile": Histogram.percentile,
}


def calibrate(
    model: ir.Model, names: Sequence[str], samples: Iterable[Sample]
) -> dict[str, Ranges]:
    """The ranges of these tensors by each method."""
    histograms = {name: Histogram() for name in names}
    for tensors in tensor_values(model, names, samples):
        for name, values in tensors.items():
            histograms[name].add(values)
    return {
        method: {name: choose(histogram) for name, histogram in histograms.items()}
        for method, choose in METHODS.items()
    }

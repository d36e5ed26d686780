"""The range for a tensor at which clipping and rounding together harm the result least."""

from dataclasses import dataclass

import numpy as np

from npufit.tensors.spec import Array
from npufit.transforms.quantization.layers import STEPS

# A value's bin is its sign, exponent and first four fraction bits, so no range is needed ahead.
_DROPPED_BITS = 19
_BINS = 1 << 32 - _DROPPED_BITS
_CENTRES = ((np.arange(_BINS, dtype=np.uint32) << _DROPPED_BITS) + (1 << _DROPPED_BITS - 1)).view(
    np.float32
)
_SHARES = np.append(np.geomspace(1, 1 / 64, 43), np.geomspace(1 / 80, 1 / 8192, 21))
# Other samples may pass the highest peak by this share of its lead over the usual peak.
_MARGIN = 0.3
# Up to so many steps from zero, a bin is much narrower than a step.
_FINE_BINS, _STEPS_TRIED = 4, 64
# The next layer's bias takes the mean of such errors, and leaves this share of their harm.
_PAST_A_BIAS = 0.2
_MOST_ROOM = 16.0
# No usual activation goes below this.
_BOUNDED_LOW = -0.4


@dataclass(frozen=True)
class Choice:
    low: float
    high: float
    # Noise over signal at the model's outputs, as a ratio of powers.
    harm: float
    is_bounded_below: bool = False

    def with_room(self, spare: float) -> "Choice":
        """As much wider as this much more harm allows. A new sample may be far louder."""
        if not self.harm:
            return self
        times = min(float(np.sqrt(1 + spare / self.harm)), _MOST_ROOM)
        # The low end of a SiLU stays, and one that was idle may yet rise.
        more = (times - 1) * (self.high - self.low)
        below = 0 if self.is_bounded_below else -self.low / (self.high - self.low)
        return Choice(self.low - more * below, self.high + more * (1 - below), self.harm * times**2)


class Ends:
    """The lowest and the highest value of each sample. Every range holds zero, as padding needs."""

    def __init__(self) -> None:
        self._ends: list[tuple[float, float]] = []

    def add(self, values: Array) -> None:
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        if np.isfinite(high - low):
            self._ends.append((low, high))
        else:
            self.add(values[np.isfinite(values)])

    @property
    def seen(self) -> tuple[float, float]:
        return min(low for low, _ in self._ends), max(high for _, high in self._ends)

    @property
    def with_margin(self) -> tuple[float, float]:
        """A tensor whose peaks are all alike has a bound, and gets none."""
        seen = np.array(self.seen)
        low, high = seen + _MARGIN * (seen - np.median(self._ends, axis=0))
        return float(low), float(high)


class Histogram:
    """For each size of value: how many there are, and how much the result depends on them."""

    def __init__(self) -> None:
        self._counts, self._weights = np.zeros(_BINS), np.zeros(_BINS)
        # For each sample, its bins and their sums of gradients. Clipping moves all the same way.
        self._sums: list[tuple[Array, Array]] = []

    def add(self, values: Array, gradient: Array) -> None:
        bins = (values.astype(np.float32, copy=False).view(np.uint32) >> _DROPPED_BITS).ravel()
        bins, gradient = bins.astype(np.intp), gradient.astype(np.float64).ravel()
        self._counts += np.bincount(bins, minlength=_BINS)
        sums = np.bincount(bins, gradient, _BINS)
        self._weights += np.bincount(bins, np.square(gradient, out=gradient), _BINS)
        self._sums.append((np.flatnonzero(sums), sums[sums != 0]))

    def best(self, ends: Ends, *, symmetric: bool, clips: bool = True) -> Choice:
        """Without `clips`, the range holds every value."""
        (low, high), (lowest, highest) = ends.seen, ends.with_margin
        bins = np.flatnonzero((self._counts > 0) & np.isfinite(_CENTRES))
        bins = bins[np.argsort(_CENTRES[bins], kind="stable")]
        values = np.clip(_CENTRES[bins].astype(float), low, high)
        # Nothing depends on it; or it is a mask, whose one value ends the range.
        if np.count_nonzero(np.abs(values) > 1e-30) <= 1:
            return Choice(low, high, 0.0)
        shares = _SHARES if clips else _SHARES[:1]
        lows, highs = lowest * shares, highest * shares
        reach = max(-lowest, highest) * shares
        if symmetric:
            lows, highs = np.maximum(-reach, lowest), np.minimum(reach, highest)
        below = self._clipping(bins[::-1], -values[::-1], -lows, lowest / (low or 1))
        above = self._clipping(bins, values, highs, highest / (high or 1))
        if symmetric:
            harms = below + above + self._rounding(bins, values, 2 * reach)
            first = second = int(harms.argmin())
        else:
            harms = below[:, None] + above + self._rounding(bins, values, highs - lows[:, None])
            first, second = divmod(int(harms.argmin()), len(shares))
        return Choice(
            float(lows[first]),
            float(highs[second]),
            float(harms.min()) / len(self._sums),
            bool(low > _BOUNDED_LOW and lowest > 1.01 * low),
        )

    def _rounding(self, bins: Array, values: Array, spans: Array) -> Array:
        """A value near zero is rounded to zero, so it loses no more than itself."""
        order = np.argsort(np.abs(values))
        squares, weights = np.square(values[order]), self._weights[bins[order]]
        noise = np.square(spans / STEPS) / 12
        small = np.searchsorted(squares, noise)
        lost, counted = (np.append(0, np.cumsum(a)) for a in (squares * weights, weights))
        white = lost[small] + noise * (counted[-1] - counted[small])
        # Values that lie close together are all rounded the same way, and no sum averages that out.
        steps = np.geomspace(spans.min(), spans.max(), _STEPS_TRIED)[:, None] / STEPS
        errors = (np.rint(values / steps) * steps - values) * (np.abs(values) < _FINE_BINS * steps)
        alike = np.square(self._sums_of(bins) @ errors.T).sum(0)
        return np.asarray(
            np.maximum(white, _PAST_A_BIAS * np.interp(spans / STEPS, steps[:, 0], alike))
        )

    def _sums_of(self, bins: Array) -> Array:
        sums = np.zeros((len(self._sums), _BINS))
        for row, (own, amounts) in zip(sums, self._sums, strict=True):
            row[own] = amounts
        return sums[:, bins]

    def _clipping(self, bins: Array, values: Array, ends: Array, stretch: float) -> Array:
        """At each of these upper ends. `values` rise. New samples are `stretch` times as loud.

        A value far out in a Sigmoid has no gradient, but it would have one where it is clipped to.
        So it also takes on the slopes of all values on its way there.
        """
        values = np.where(values > 0, values * stretch, values)
        counts, lost = self._counts[bins], np.maximum(values - ends[:, None], 0)
        slopes = np.sqrt(self._weights[bins] / counts)
        between = np.sqrt(slopes[1:] * slopes[:-1]) * np.diff(values)
        way = np.append(0, np.cumsum(between))
        on_the_way = np.maximum(way - np.interp(ends, values, way)[:, None], 0)
        alone = np.maximum(np.square(lost * slopes), np.square(on_the_way)) @ counts
        return np.asarray(np.maximum(alone, np.square(self._sums_of(bins) @ lost.T).sum(0)))

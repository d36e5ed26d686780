"""What the rounding of each tensor does to the user's result, from gradients on real samples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from npufit import progress
from npufit.graph.gradients import Gradients
from npufit.graph.queries import name_of
from npufit.graph.work import count_operations, is_view, value_count
from npufit.tensors.spec import Array, Sample
from npufit.transforms.quantization.calibration import sample_runs
from npufit.transforms.quantization.ranges import Histogram
from npufit.transforms.quantization.seeds import Seeds

Tensors = Mapping[ir.Value, Array]
_EXAMPLES = 8
# Of all passes of a quantization together, on one core. A count by a formula is the same each time.
_OPERATIONS_A_SECOND, _VALUES_A_SECOND = 6e9, 2e7
_USUAL_SECONDS, _OF_THE_BUDGET = 60.0, 0.4
_FEWEST_SAMPLES, _USUALLY_AT_LEAST, _MOST_SAMPLES = 4, 16, 64
# One tensor of all samples is in memory several times.
_MOST_VALUES = 1 << 26


def runs_with_gradients(
    model: ir.Model, samples: Iterable[Sample], seeds: Seeds, words: str
) -> Iterator[tuple[Tensors, Callable[[], Iterator[tuple[ir.Value, Array]]]]]:
    """For each sample: all tensors, and what gives their gradients."""
    gradients = Gradients(model)
    made = [value for value in gradients.live if value.producer() and _is_tensor(value)]
    with sample_runs(model, [*map(name_of, made)]) as run:
        for number, sample in enumerate(samples, 1):
            progress.step(f"{words} (sample {number})")
            arrays = sample | run(sample)
            tensors = {v: arrays[name_of(v)] for v in (*model.graph.inputs, *made)}
            outputs = {name_of(value): value for value in model.graph.outputs if value in tensors}

            def backwards(
                tensors: Tensors = tensors, outputs: Mapping[str, ir.Value] = outputs
            ) -> Iterator[tuple[ir.Value, Array]]:
                own = seeds.of({name: tensors[value] for name, value in outputs.items()})
                return gradients.backwards(tensors, {outputs[name]: s for name, s in own.items()})

            yield tensors, backwards


def _is_tensor(value: ir.Value) -> bool:
    return not isinstance(value.type, ir.SequenceType | ir.OptionalType)


def affordable(graph: ir.Graph, seconds: float) -> int:
    """The number of samples to take gradients on, with this much time left. 0: it is too short."""
    values = [value_count(value) for node in graph if not is_view(node) for value in node.outputs]
    a_sample = (
        count_operations(graph) / _OPERATIONS_A_SECOND + sum(values) / _VALUES_A_SECOND + 1e-9
    )
    usual = min(max(_USUAL_SECONDS / a_sample, _USUALLY_AT_LEAST), _MOST_SAMPLES)
    count = min(usual, _OF_THE_BUDGET * seconds / a_sample, _MOST_VALUES / max([1, *values]))
    return int(count) if count >= _FEWEST_SAMPLES and sum(values) < 8 * _MOST_VALUES else 0


def histograms_of(
    model: ir.Model,
    wanted: Iterable[ir.Value],
    samples: Iterable[Sample],
    seeds: Seeds,
    also: Callable[[ir.Value, Array, Tensors], None] | None = None,
) -> dict[ir.Value, Histogram]:
    """`also` sees each tensor with its gradient, and all tensors of that sample."""
    histograms = {value: Histogram() for value in wanted}
    for tensors, backwards in runs_with_gradients(model, samples, seeds, "choosing ranges"):
        for value, gradient in backwards():
            if value in histograms:
                histograms[value].add(tensors[value], gradient)
            if also:
                also(value, gradient, tensors)
    return histograms


def by_channel(array: Array, axis: int) -> Array:
    """As [before, channels, after]."""
    return array.reshape(int(np.prod(array.shape[:axis])), array.shape[axis], -1)


def _sum_of_squares(rows: Array) -> Array:
    return np.asarray(np.einsum("bca,bca->c", rows, rows), np.float64)


@dataclass
class Channels:
    """Of one tensor, for each channel."""

    axis: int
    low: Array = field(default_factory=lambda: np.zeros(()))
    high: Array = field(default_factory=lambda: np.zeros(()))
    # For each sample.
    peaks: list[Array] = field(default_factory=list)
    _sum: Array = field(default_factory=lambda: np.zeros(()))
    _squares: Array = field(default_factory=lambda: np.zeros(()))
    _gradients: Array = field(default_factory=lambda: np.zeros(()))
    _examples: list[Array] = field(default_factory=list)
    _count: int = 0
    _seeds: int = 0

    def add(self, array: Array) -> None:
        rows = by_channel(
            array if np.isfinite(array.sum()) else np.nan_to_num(array, posinf=0, neginf=0),
            self.axis,
        )
        low, high = rows.min((0, 2), initial=0), rows.max((0, 2), initial=0)
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        self.peaks.append(np.maximum(-low, high))
        self._sum, self._squares = (
            self._sum + rows.sum((0, 2)),
            self._squares + _sum_of_squares(rows),
        )
        self._count += (count := rows.shape[0] * rows.shape[2])
        places = np.random.default_rng(self._count).integers(
            count or 1, size=_EXAMPLES * bool(count)
        )
        self._examples.append(rows[places // rows.shape[2], :, places % rows.shape[2]])

    def add_gradient(self, gradient: Array) -> None:
        self._gradients = self._gradients + _sum_of_squares(by_channel(gradient, self.axis))
        self._seeds += 1

    @property
    def mean(self) -> Array:
        return self._sum / max(self._count, 1)

    @property
    def variance(self) -> Array:
        return np.asarray(np.maximum(self._squares / max(self._count, 1) - self.mean**2, 0))

    @property
    def examples(self) -> Array:
        """Some of its values, with the channels last."""
        return np.concatenate(self._examples)

    @property
    def weight(self) -> Array:
        """The harm of noise with a power of 1 in that channel."""
        return np.asarray(self._gradients / max(self._seeds, 1) + np.zeros(self.low.shape))


def channel_effects(
    model: ir.Model,
    axes: Mapping[ir.Value, int],
    samples: Sequence[Sample],
    seeds: Seeds,
    most: int,
) -> dict[ir.Value, Channels]:
    """Gradients are taken on `most` of the samples. Peaks are rare, and need them all."""
    found = {value: Channels(axis) for value, axis in axes.items()}
    every = -(-len(samples) // most)
    runs = runs_with_gradients(model, samples, seeds, "measuring channels") if axes else ()
    for number, (tensors, backwards) in enumerate(runs):
        for value, channels in found.items():
            channels.add(tensors[value])
        for value, gradient in backwards() if number % every == 0 else ():
            if value in found:
                found[value].add_gradient(gradient)
    return found

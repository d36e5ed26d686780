"""A job's edge samples, the original's answers to them, and the judge's word on another's."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from npufit import progress
from npufit.errors import NpufitError
from npufit.graph.queries import name_of
from npufit.importing.source import Source
from npufit.precisions import PRECISIONS
from npufit.reference.edge_samples import (
    Edge,
    float_edges,
    integer_edges,
    is_quantity,
    loud_peaks,
    louder,
    negated,
    peak_of,
)
from npufit.reference.original import Original
from npufit.reference.reference import Reference
from npufit.reference.rounding.runs import MeasuredFloor
from npufit.reference.samples import as_seen
from npufit.runtime.finite import is_finite
from npufit.runtime.stream import shown_outputs
from npufit.tensors.compare import Answer
from npufit.tensors.spec import Array, Sample
from npufit.verdict.floor import Floor, KnownFloor, TieTolerance
from npufit.verdict.judge import judge
from npufit.verdict.sameness import Allowance
from npufit.verdict.scale import groups_of

# An edge's answer is wrong from four times this share of the spread, unless rounding explains it.
_ALLOWED, _ALLOWED_IN_INT8 = Allowance(0.002, 0.002), Allowance(0.05, 0.05)
_ALLOWED_PAST_A_SCALE = Allowance(0.035)
_NEAR, _MOST_OVERDRIVE = 4.0, 4.0
# Of one sample and its answer. Some twenty edges are held in memory.
_MOST_BYTES = 1 << 27


class Edges:
    """`fixed` inputs keep their values, as the runtime makes them and the user does not."""

    def __init__(
        self, source: Source, reference: Reference, state: Mapping[str, str], fixed: Collection[str]
    ) -> None:
        self._source, self._reference = source, reference
        self._shown = shown_outputs(reference.answers[0].outputs, [*state.values()])
        self._answers: dict[Edge, Answer | None] = {}
        # The one of middling size, whatever their order.
        order = sorted(range(len(reference.samples)), key=lambda n: _size(reference.samples[n]))
        self._place = order[len(order) // 2]
        self._base = base = reference.samples[self._place]
        arrays = *base.values(), *reference.answers[self._place].outputs.values()
        is_huge = sum(array.nbytes for array in arrays) > _MOST_BYTES
        free = [name for name in base if name not in fixed and base[name].size and not is_huge]
        self.floats = [name for name in free if base[name].dtype.kind == "f"]
        self._integers = [name for name in free if name not in self.floats]
        # A frame of a camera holds no louder values than its samples.
        camera = source.camera
        frame = camera.input if camera and camera.format else None
        self.unbounded = [n for n in self.floats if n != frame and peak_of(base[n])]
        graph = source.simplified.graph
        quantities = [name_of(value) for value in graph.inputs if is_quantity(graph, value)]
        self.unbounded += [name for name in quantities if name in free]
        self.loud, self.negative = cache(self._loud), cache(partial(negated, base))

    @cached_property
    def not_loud(self) -> list[Edge]:
        """Silence, padding, quiet values, indices and flags."""
        graph, camera = self._source.simplified.graph, self._source.camera
        made = (
            *float_edges(self._base, self.floats),
            *integer_edges(graph, self._base, self._integers),
        )
        return [replace(edge, sample=as_seen(edge.sample, camera)) for edge in made]

    def _loud(self, name: str, peak: float) -> Edge:
        """From the sample with the highest peak, as that is how new data passes a bound."""
        samples = self._reference.widened().samples
        loudest = max(samples, key=lambda sample: (peak_of(sample[name]), _size(sample)))
        # Far from the samples a bound refuses no ordinary data, so it may allow for the worst.
        gain = peak / (peak_of(loudest[name]) or 1.0)
        return louder(loudest, name, peak, min(max(gain / _NEAR, 1.0), _MOST_OVERDRIVE))

    def loud_peaks(self, name: str) -> list[float]:
        return loud_peaks(self.seen[name][1], self._base[name].dtype)

    @cached_property
    def seen(self) -> dict[str, tuple[float, float, float]]:
        """For each input, over all samples: the least peak, the greatest, and the lowest value."""
        reference = self._reference
        rows = [
            [(peak_of(sample[name]), float(sample[name].min(initial=0))) for name in self._base]
            for samples in (reference.samples, reference.calibration)
            for sample in samples
        ]
        peaks, lows = np.array(rows).reshape(len(rows), -1, 2).T
        ends = zip(peaks.min(1), peaks.max(1), lows.min(1), strict=True)
        return {
            n: (float(a), float(b), float(c)) for n, (a, b, c) in zip(self._base, ends, strict=True)
        }

    @cached_property
    def _original(self) -> Original:
        return Original(self._source)

    def answer(self, edge: Edge) -> Answer | None:
        """None: the original does not take it, or gives NaN or infinity for it."""
        if edge not in self._answers:
            self._answers[edge] = None
            with suppress(NpufitError), progress.muted():
                answer = self._original.answer(edge.sample)
                usual = self._reference.answers[self._place].outputs
                if all(is_finite(answer.outputs[n]) >= is_finite(usual[n]) for n in self._shown):
                    self._answers[edge] = answer
        return self._answers[edge]

    def fault(self, edge: Edge, outputs: Sample, precision: str) -> str | None:
        """What is wrong with these outputs. An ordinary sample beside the edge sets the scale."""
        if (answer := self.answer(edge)) is None:
            return None
        reference, source = self._reference, self._source
        usual = reference.answers[self._place]
        if edge.kind == "quiet" and all(
            _is_close_at_usual_scale(answer.outputs[name], outputs[name], usual.outputs[name])
            for name in self._shown
        ):
            return None
        answers = [replace(r, outputs=self._only_shown(r.outputs)) for r in (answer, usual)]
        criteria = reference.criteria(precision, "fitted")
        floor: Floor = MeasuredFloor(
            source.simplified,
            [edge.sample, self._base],
            criteria.floor.precision,
            kernel_errors=source.kernel_errors,
            underflow=False,
        )
        coarse = PRECISIONS[floor.precision].is_coarse
        allowance = _ALLOWED_IN_INT8 if coarse else _ALLOWED
        # A measured floor would excuse what int8 cuts off, and a large integer's lost digits.
        if edge.kind in ("loud", "negative") and (coarse or edge.input not in self.floats):
            floor = KnownFloor(floor.precision, all_ties=[floor.ties(0), TieTolerance()])
            allowance = _ALLOWED_PAST_A_SCALE if coarse else allowance
        allowance = replace(allowance, of_spread=max(allowance.of_spread, reference.tolerance or 0))
        criteria = replace(criteria, answers=answers, floor=floor, allowance=allowance)
        criteria = replace(criteria, loss_factor=None, bounded=False, varied=False)
        with progress.muted(), np.errstate(all="ignore"):
            judged = judge(criteria, [self._only_shown(outputs), answers[1].outputs])
        for output in judged:
            if output.same_function is False:
                fault = f"has a fault ({output.detail})" if output.error is None else "is wrong"
                return f"{output.name!r} {fault}"
        return None

    def _only_shown(self, outputs: Sample) -> Sample:
        return {name: outputs[name] for name in self._shown}


def _is_close_at_usual_scale(wanted: Array, got: Array, usual: Array) -> bool:
    """The judge would hold a quiet answer to its own size, and its user holds it to the usual."""
    if wanted.dtype.kind != "f" or wanted.shape != got.shape or not usual.size:
        return False
    spread = min(group.finest for group in groups_of(np.nan_to_num(usual)[None]))
    with np.errstate(all="ignore"):
        return bool(np.abs(got - wanted).max(initial=0) <= _ALLOWED.of_spread * spread)


def _size(sample: Sample) -> tuple[float, ...]:
    with np.errstate(all="ignore"):
        sizes = [np.abs(array.astype(np.float64)).sum() for array in sample.values()]
    return tuple(np.nan_to_num(sizes).tolist())

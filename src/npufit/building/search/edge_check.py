"""A fitted model on the edge samples: all of them in an imitation, and the worst in the build."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from npufit.analysis.fills import FP16_LARGEST
from npufit.analysis.range_regions import reading_large
from npufit.analysis.ranges import observe_ranges
from npufit.building.search.fitting import Fitted
from npufit.errors import NpufitError
from npufit.graph.queries import is_quantized, name_of
from npufit.graph.session import Runner
from npufit.graph.work import count_operations
from npufit.job.job import Job
from npufit.job.target import Target
from npufit.kinds import Ran
from npufit.reference.edge_samples import Edge
from npufit.reference.rounding.in_fp16 import Fp16Imitation, Imitated, is_delicate
from npufit.runtime.domain import contains
from npufit.tensors.spec import Sample
from npufit.transforms.placement.constraints import NPU

# The build runs as many edges as have this many operations together, within these counts.
_OPERATIONS_IN_THE_BUILD, _FEWEST_BUILT, _MOST_BUILT = 1e10, 2, 16
# int8 cuts off what it was not calibrated on, so these multiples of the samples' peak are built.
_LOUDER_IN_INT8, _LOUDER = (2, 4, 16), 16
_SMALL_AGAIN, _OPERATIONS_FOR_EACH_PEAK = 32.0, 1e8


@dataclass(frozen=True)
class EdgeFault:
    edge: Edge
    # Such as "'y' is wrong".
    reason: str
    # The nodes of the fitted model that leave the chip's range on it. They may be unknown.
    nodes: Sequence[ir.Node] = ()
    # False: the imitation shows it.
    in_the_build: bool = False
    # Whether the build's outputs are not finite, which a bundle's runtime refuses.
    is_caught: bool = False


@dataclass
class EdgeResults:
    faults: list[EdgeFault] = field(default_factory=list)
    passed: list[Edge] = field(default_factory=list)
    # Those of them that passed in the build itself.
    built: list[Edge] = field(default_factory=list)


class EdgeCheck:
    """For one fitted model and placement."""

    def __init__(self, job: Job, fitted: Fitted, file: Path, target: Target) -> None:
        self._job, self._edges, self._domain = job, job.edges, fitted.domain
        self._model, self._file, self._rewrites = fitted.model, file, fitted.rewrites
        own = target.own_nodes(fitted.model)
        in_fp16 = job.traits.has_fp16_range and target.default_device == NPU
        self._imitation = Fp16Imitation(fitted.model, {*own}) if in_fp16 else None
        self._is_delicate = any(map(is_delicate, fitted.model.graph))
        rounds = job.traits.needs_calibration and not job.rounds_weights_only
        self._cuts_off = rounds and not is_quantized(job.source.simplified.graph)
        self._runs: dict[Edge, Imitated | None] = {}
        self._imitated = EdgeResults()
        # It can be drawn from while a compiler works.
        self.steps = self._imitate_all()

    @cached_property
    def for_the_build(self) -> list[Edge]:
        """Those that the imitation finds hardest, and that the original takes."""
        edges = self._edges
        integers = [edge for edge in self._not_loud if edge.input not in edges.floats]
        if self._cuts_off:
            loud = [
                edges.loud(name, times * (edges.seen[name][1] or 1.0))
                for name in edges.unbounded
                for times in _LOUDER_IN_INT8
            ]
            loud += [
                edges.negative(name)
                for name in edges.unbounded
                if name in edges.floats and edges.seen[name][2] >= 0
            ]
            silent = [e for e in self._not_loud if e.kind == "quiet" and not e.peak and e.ordinary]
            return [edge for edge in (*loud, *silent[-1:], *integers[:1]) if edges.answer(edge)]
        chosen = [*self._not_loud, *self._loud_for_the_build()] if self._is_delicate else integers
        if self._is_delicate and self._imitation:
            chosen = sorted(chosen, key=self._ease)
        affordable = _OPERATIONS_IN_THE_BUILD // max(count_operations(self._model.graph), 1)
        most = int(min(max(affordable, _FEWEST_BUILT), _MOST_BUILT))
        return [edge for edge in chosen[:most] if edges.answer(edge)]

    def results(self, built: Sequence[Sample] = (), ran: Ran | None = None) -> EdgeResults:
        """`built` are the build's outputs for `for_the_build`, if there is one."""
        imitated = self._all_imitated()
        made = EdgeResults([*imitated.faults], [*imitated.passed])
        for edge, outputs in zip(self.for_the_build, built, strict=True) if built else ():
            if reason := self._edges.fault(edge, outputs, self._job.precision):
                made.faults = [fault for fault in made.faults if fault.edge is not edge]
                caught = not all(np.isfinite(array).all() for array in outputs.values())
                made.faults.append(EdgeFault(edge, reason, self._blamed(edge), True, caught))
            else:
                made.built.append(edge)
                # The build outranks the imitation, but a simulator of the graph hides an overflow.
                if ran == "binary" or not ((run := self._run(edge)) and run.overflows):
                    made.faults = [fault for fault in made.faults if fault.edge is not edge]
        faulty = {fault.edge for fault in made.faults}
        made.passed = [edge for edge in (*made.passed, *made.built) if edge not in faulty]
        return made

    def out_of_range(self, sample: Sample) -> list[ir.Node]:
        """For one of the user's samples, the nodes that overflow or are strained."""
        return self._blamed(Edge("a sample", sample, ""))

    @cached_property
    def _not_loud(self) -> list[Edge]:
        edges = [edge for edge in self._edges.not_loud if contains(self._domain, edge.sample)]
        floats = [edge for edge in edges if edge.input in self._edges.floats]
        # Products and simple activations treat all small values alike, so one edge shows them.
        return edges if self._is_delicate else [edge for edge in edges if edge not in floats[1:]]

    def _loud_for_the_build(self) -> Iterator[Edge]:
        passed = self._all_imitated().passed
        for name in self._edges.unbounded:
            right = [edge.peak for edge in passed if edge.kind == "loud" and edge.input == name]
            peaks = self._edges.loud_peaks(name)
            peaks = [p for p in peaks if not self._imitation or p <= 1.01 * max(right, default=0)]
            lower = [peak for peak in peaks if peak <= 1.01 * _LOUDER * self._edges.seen[name][1]]
            chosen = dict.fromkeys([*lower[-1:], *lower[1:2], *peaks[-1:], *peaks[-4:-3]])
            yield from (self._edges.loud(name, peak) for peak in chosen)

    def _ease(self, edge: Edge) -> tuple[bool, bool, bool]:
        run, is_right = self._run(edge), edge in self._all_imitated().passed
        return edge.kind == "loud" or not edge.ordinary, is_right, not (run and run.strained)

    def _blamed(self, edge: Edge) -> list[ir.Node]:
        run = self._run(edge)
        if run and edge.kind == "loud" and edge.input not in self._edges.floats:
            return _large_with(self._model, edge)
        return (run.overflows[:1] or run.strained) if run else []

    def _all_imitated(self) -> EdgeResults:
        for _ in self.steps:
            pass
        return self._imitated

    def _imitate_all(self) -> Iterator[None]:
        if not self._imitation and not self._rewrites:
            return
        for edge in self._not_loud:
            self._try(edge)
            yield
        for name in self._edges.unbounded:
            yield from self._find_the_loudest(name)

    def _find_the_loudest(self, name: str) -> Iterator[None]:
        """By halving, from a guess that the largest tensor grows with the input."""
        usual, peaks = self._edges.seen[name][1] or 1.0, self._edges.loud_peaks(name)
        largest = max((run.peak for run in self._runs.values() if run), default=0.0)
        guess = sum(peak / usual * largest < FP16_LARGEST for peak in peaks) - 1
        guesses = [guess, guess + 1, guess - 1, len(peaks) - 1]
        # Where small results vanish, a fault can come and go again as the input grows.
        if self._is_delicate and count_operations(self._model.graph) <= _OPERATIONS_FOR_EACH_PEAK:
            guesses = [*range(len(peaks))]
        right, wrong = -1, len(peaks)
        while wrong - right > 1:
            place = next((n for n in guesses if right < n < wrong), (right + wrong) // 2)
            if self._try(self._edges.loud(name, peaks[place])):
                right = place
            else:
                wrong = place
            yield

    def _try(self, edge: Edge) -> bool:
        run = self._run(edge)
        exact = all(rewrite.exact for rewrite in self._rewrites)
        in_range = run and not (run.overflows or run.strained)
        # Without a rewrite to doubt, values in range need no answer of the original.
        # A form for speed is the same arithmetic for all values, so it raises no doubt.
        doubted = any(rewrite.cures != "slow" for rewrite in self._rewrites)
        is_plain = in_range and (not doubted or (exact and edge.kind == "loud"))
        is_plain = is_plain and edge.input in self._edges.floats
        precision = "fp16" if self._imitation or not exact else "fp32"
        reason = run and not is_plain and self._edges.fault(edge, run.outputs, precision)
        if reason:
            self._imitated.faults.append(EdgeFault(edge, reason, self._blamed(edge)))
        else:
            self._imitated.passed.append(edge)
        return not reason

    def _run(self, edge: Edge) -> Imitated | None:
        """None: onnxruntime cannot run it."""
        if edge not in self._runs:
            try:
                self._runs[edge] = (
                    self._imitation.run(edge.sample)
                    if self._imitation
                    else Imitated(self._runner.run(edge.sample), [], [], 0.0)
                )
            except NpufitError:
                self._runs[edge] = None
        return self._runs[edge]

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self._file, [*map(name_of, self._model.graph.outputs)])


def _large_with(model: ir.Model, edge: Edge) -> list[ir.Node]:
    """The nodes that compute with a large integer, up to where its results are small again."""
    ranges = observe_ranges(model, [edge.sample])

    def is_large(name: str) -> bool:
        return name not in ranges or max(map(abs, ranges[name])) > _SMALL_AGAIN

    return [*reading_large(model.graph, [edge.input], is_large)]

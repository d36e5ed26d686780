"""The floor, measured: the original run node by node, exactly and rounded."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TypeGuard

import numpy as np
import onnx_ir as ir

from npufit import progress
from npufit.errors import NpufitError
from npufit.graph.cut import upstream
from npufit.graph.queries import constant, is_constant, name_of, reads
from npufit.graph.simplifying.dequantize import output_scales
from npufit.graph.stepwise import Stepper, Tensors, feed, last_reads
from npufit.precisions import PRECISIONS
from npufit.reference.rounding.decisions import decided, decides, deciding_inputs
from npufit.reference.rounding.modes import Extent, RoundingMode, extent_of, modes_of
from npufit.reference.rounding.near_ties import tail_of, tie_tolerance
from npufit.runtime.stream import shown_outputs
from npufit.tensors.spec import Array, Sample
from npufit.verdict.floor import TieTolerance


def _is_float(array: object) -> TypeGuard[Array]:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f" and bool(array.size)


class MeasuredFloor:
    """Decisions are taken as in the exact run, so that a flipped near-tie does not lift the floor.

    Where onnxruntime cannot run the nodes one by one, only the least floor holds.

    With `state`, from inputs to outputs, the samples are steps of streams that begin at `starts`.
    A rounded run then feeds on its own state, so the floor holds the drift of rounding.

    `known` has the model's exact outputs for some samples, and may still grow.
    """

    def __init__(
        self,
        model: ir.Model,
        samples: Sequence[Sample],
        precision: str,
        state: Mapping[str, str] | None = None,
        starts: Sequence[int] = (0,),
        kernel_errors: Mapping[str, float] | None = None,
        known: Mapping[int, Sample] | None = None,
        underflow: bool = True,
    ) -> None:
        by_name = {name_of(value): value for value in model.graph.outputs}
        self._state = {
            v: by_name[state[name_of(v)]] for v in model.graph.inputs if state and v.name in state
        }
        self._shown = [by_name[name] for name in shown_outputs(by_name, [*(state or {}).values()])]
        # int8 needs the ranges of a run, and in fp32 the order of a sum is part of the floor.
        self._traits = traits = PRECISIONS[precision]
        self._known = {} if known is None or traits.is_integer or traits.is_full else known
        self._starts = starts
        # For each mode, the last step that it ran and the state that this left.
        self._carried: dict[int, tuple[int, Tensors]] = {}
        self.precision, self._samples, self._graph = precision, samples, model.graph
        self._stepper, self._nodes = Stepper(model), upstream(model.graph.outputs)
        self._extents: dict[ir.Value, Extent] = {}
        self._modes = modes_of(precision, self._extents, kernel_errors or {}, underflow)
        self._noises: dict[tuple[int, int], Sample] = {}
        self._ties: dict[int, TieTolerance] = {}
        self._said: set[str] = set()
        self._exacts: dict[int, Tensors] = {}
        self._weights_mode: RoundingMode | None = None
        self._weights: dict[tuple[ir.Node, ir.Value], Array] = {}

    def noise(self, draw: int, sample: int) -> Sample | None:
        try:
            return self._noise(draw, sample) if draw < len(self._modes) else None
        except NpufitError:
            return None

    def ties(self, sample: int) -> TieTolerance:
        if sample not in self._ties and self._tail:
            self._say("looking for near-ties in the original")
            needed = {v for node in self._tail for v in reads(node) if not is_constant(v)}
            try:
                exact = self._run(sample, {*needed, *self._graph.outputs})
                rounded = self._rounded(sample, needed, 0)
                self._ties[sample] = tie_tolerance(
                    self._graph, self._tail, exact, rounded, self._stepper.evaluate, self.precision
                )
            except NpufitError:
                self._ties[sample] = TieTolerance()
        return self._ties.get(sample, TieTolerance())

    def _say(self, step: str) -> None:
        if step not in self._said:
            self._said.add(step)
            progress.step(step)

    @cached_property
    def _tail(self) -> list[ir.Node]:
        return tail_of(self._nodes)

    def _noise(self, draw: int, sample: int) -> Sample:
        if (draw, sample) not in self._noises:
            self._say(f"measuring what {self.precision} rounding does to the original")
            rounded = self._rounded(sample, set(self._graph.outputs), draw)
            exact = dict(self._exact(sample))
            for value in self._shown:
                if scales := output_scales(value):
                    exact[value], rounded[value] = (
                        run[value] * np.float32(scales[0]) for run in (exact, rounded)
                    )
            with np.errstate(invalid="ignore", over="ignore"):
                self._noises[draw, sample] = {
                    name_of(value): np.nan_to_num(rounded[value] - exact[value], posinf=0, neginf=0)
                    for value in self._shown
                    if _is_float(exact[value]) and rounded[value].shape == exact[value].shape
                }
        return self._noises[draw, sample]

    def _exact(self, sample: int) -> Tensors:
        """The outputs and the decisions. On the way it notes the ranges."""

        def note(value: ir.Value, array: Array) -> Array:
            self._extents.setdefault(value, ([], array.size))[0].append(extent_of(array))
            return array

        if sample not in self._exacts:
            kept = {value for node in self._nodes if decides(node) for value in decided(node)}
            outputs, known = self._graph.outputs, self._known.get(sample, {})
            if not kept and all(value.name in known for value in outputs):
                return {value: known[name_of(value)] for value in outputs}
            kept.update(outputs)
            self._exacts[sample] = self._run(
                sample, kept, note if self._traits.is_integer else None
            )
        return self._exacts[sample]

    def _rounded(self, sample: int, kept: set[ir.Value], draw: int) -> Tensors:
        for index in range(len(self._samples)) if self._traits.is_integer else ():
            self._exact(index)
        mode = self._modes[draw]
        if not self._state:
            return self._run(sample, kept, mode.result, mode)
        start = max(first for first in self._starts if first <= sample)
        last, state = self._carried.get(draw, (-1, {}))
        if not start <= last < sample:
            last, state = start - 1, {}
        for step in range(last + 1, sample + 1):
            made = self._run(step, {*kept, *self._state.values()}, mode.result, mode, state)
            # A merged decoder gives an empty tensor for a cache that stays as it is.
            state = state | {v: made[value] for v, value in self._state.items() if made[value].size}
        self._carried[draw] = sample, state
        return made

    def _run(
        self,
        sample: int,
        kept: set[ir.Value],
        result: Callable[[ir.Value, Array], Array] | None = None,
        mode: RoundingMode | None = None,
        state: Tensors | None = None,
    ) -> Tensors:
        def passed(made: Tensors) -> Tensors:
            return {v: result(v, a) if result and _is_float(a) else a for v, a in made.items()}

        exact = self._exact(sample) if mode else {}
        tensors = passed(feed(self._graph, self._samples[sample]) | (state or {}))
        spent = last_reads(self._nodes, kept)
        for node in self._nodes:
            operands = {tensor: tensors[tensor] for tensor in reads(node) if tensor in tensors}
            made = self._stepper.evaluate(node, operands | self._weights_of(node, mode))
            if mode and decides(node) and deciding_inputs(node, operands):
                made |= {tensor: exact[tensor] for tensor in decided(node)}
            tensors |= passed(made)
            for value in spent.get(node, ()):
                tensors.pop(value, None)
        constants = {value: array for value in kept if (array := constant(value)) is not None}
        return constants | {tensor: tensors[tensor] for tensor in kept if tensor in tensors}

    def _weights_of(self, node: ir.Node, mode: RoundingMode | None) -> Tensors:
        """Those of one mode are kept, for its next sample."""
        if mode is None:
            return {}
        if self._weights_mode is not mode:
            self._weights_mode, self._weights = mode, {}
        known = self._weights
        for value in reads(node):
            if (node, value) not in known and _is_float(array := constant(value)):
                known[node, value] = mode.weight(node, value, array)
        return {tensor: known[node, tensor] for tensor in reads(node) if (node, tensor) in known}

"""The nodes of a state that a low precision cannot carry through a long stream."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from npufit import progress
from npufit.analysis.range_regions import reading_large
from npufit.analysis.ranges import observe_ranges
from npufit.graph.cut import upstream
from npufit.graph.lineage import origins
from npufit.graph.queries import PRODUCTS, given, is_constant, made_by, name_of, reads
from npufit.graph.work import VIEWS, count_operations
from npufit.importing.source import Source
from npufit.precisions import PRECISIONS
from npufit.reference.original import Original
from npufit.reference.reference import MOST_SAMPLES, Reference
from npufit.reference.rounding.modes import FloatRounding, RoundingMode
from npufit.tensors.compare import Answer
from npufit.tensors.spec import Array, Sample
from npufit.transforms.placement.constraints import MOST_MOVED
from npufit.verdict.floor import KnownFloor
from npufit.verdict.judge import judge

# A change in a state is followed for so many steps, to see what share of it is kept.
_STEPS_TO_FORGET, _NEVER_FORGOTTEN = 64, 0.99
# fp16 stops counting at 2,048.
_MOST_STEPS, _MOST_OPERATIONS, _MOST_NODE_RUNS = 4096, 2e10, 1e6
_ROUNDING = ("Add", "CumSum", "Div", "Mean", "Mul", "ReduceMean", "ReduceSum", "Sub", "Sum")
_GROWN, _GROWS_WITH_IT, _DRIFTED = 1024, 16, 0.01


def wide_nodes(source: Source, stream: Reference, precision: str) -> dict[str, str]:
    """Nodes of the user's file that must compute in float32, each with the reason."""
    if PRECISIONS[precision].is_full:
        return {}
    progress.step("looking for a state that drifts in a long stream")
    return _LongStream(source, stream, precision).wide_nodes()


class _LongStream:
    """It repeats the steps of `stream`."""

    def __init__(self, source: Source, stream: Reference, precision: str) -> None:
        self._model, self._stream, self._precision = source.simplified, stream, precision
        self._original, self._state = Original(source), stream.state
        self._traits = PRECISIONS[precision]
        graph = self._model.graph
        ends = {name_of(value): value for value in (*graph.outputs, *graph.inputs)}
        self._loops = {
            name: _between(ends[name], [v for v in graph.outputs if v.name == result])
            for name, result in self._state.items()
        }

    def wide_nodes(self) -> dict[str, str]:
        sums = [name for name, loop in self._loops.items() if _is_plain_sum(loop)]
        kept = {n: 1.0 if _only_adds(self._loops[n]) else self._kept_share(n) for n in sums}
        slow = [name for name in sums if kept[name] >= self._traits.drifts_from]
        most = MOST_MOVED * count_operations(self._model.graph)
        others = self._drifting([name for name in self._state if name not in slow])
        others = [name for name in others if count_operations(self._loops[name]) <= most]
        reason = f"{self._precision} cannot carry the state {{!r}} through a long stream".format
        growing = [name for name in slow if kept[name] >= _NEVER_FORGOTTEN]
        found = {node: reason(name) for node, name in self._growing_with(growing).items()}
        found |= {node: reason(name) for name in (*slow, *others) for node in self._loops[name]}
        return {name: why for node, why in found.items() for name in origins(node)}

    def _run(
        self, steps: int, change: Sample | None = None, rounded: Sequence[str] = ()
    ) -> Iterator[tuple[Answer, Sample]]:
        """Each step's answer, and the state after it."""
        samples, mode = self._stream.samples, FloatRounding(self._precision, 0, {})
        state = {name: samples[0][name] for name in self._state} | (change or {})
        for step in range(steps):
            answer = self._original.answer(samples[step % len(samples)] | state)
            state = {name: answer.outputs[result] for name, result in self._state.items()}
            state |= {name: _rounded(mode, state[name]) for name in rounded}
            yield answer, state

    @cached_property
    def _early_state(self) -> Sample:
        return [state for _, state in self._run(_STEPS_TO_FORGET)][-1]

    def _kept_share(self, name: str) -> float:
        """Of a change to the first state, after some steps."""
        first, usual = self._stream.samples[0][name], self._early_state[name]
        change = max(float(np.abs(usual).max(initial=0)), 1.0)
        changed = {name: np.asarray(first + change, first.dtype)}
        last = [state for _, state in self._run(_STEPS_TO_FORGET, changed)][-1][name]
        with np.errstate(invalid="ignore"):
            return float(np.nan_to_num(np.abs(last.astype(float) - usual)).max(initial=0)) / change

    def _growing_with(self, names: Sequence[str]) -> dict[ir.Node, str]:
        """The nodes that read a tensor which grows as a state does, such as a sum's Div."""
        if not names:
            return {}
        sample = self._stream.samples[0] | self._early_state
        grown = {name: np.asarray(sample[name] * _GROWN, sample[name].dtype) for name in names}
        before, after = (observe_ranges(self._model, [call]) for call in (sample, sample | grown))

        def grows(name: str) -> bool:
            if name not in before:
                return True
            return max(map(abs, after[name])) > _GROWS_WITH_IT * max(map(abs, before[name]))

        return reading_large(self._model.graph, names, grows)

    def _drifting(self, names: Sequence[str]) -> list[str]:
        """The states to blame, if rounding them at each step spoils the late answers."""
        names = [n for n in names if self._stream.samples[0][n].dtype.kind == "f"]
        graph = self._model.graph
        affordable = min(
            _MOST_OPERATIONS / max(count_operations(graph), 1), _MOST_NODE_RUNS / len(graph)
        )
        steps = int(min(affordable, _MOST_STEPS))
        # The scales of int8 are not known yet, and the search compares its streams.
        if not names or self._traits.needs_calibration or steps <= len(self._stream.samples):
            return []
        every = max(steps // (2 * MOST_SAMPLES), 1)
        exact, rounded = (
            [
                step
                for n, step in enumerate(self._run(steps, rounded=own))
                if not (steps - 1 - n) % every
            ][-MOST_SAMPLES:]
            for own in ((), names)
        )
        shown = self._stream.answers[0].outputs
        wanted, got = (
            [{n: a.outputs[n] for n in shown} for a, _ in run] for run in (exact, rounded)
        )
        criteria = replace(
            self._stream.criteria(self._precision, "built"),
            answers=[*map(Answer, wanted)],
            floor=KnownFloor(self._precision),
        )
        if not any(o.loss and o.limit and o.loss > o.limit for o in judge(criteria, got)):
            return []
        return [name for name in names if _has_drifted(exact[-1][1][name], rounded[-1][1][name])]


def _rounded(mode: RoundingMode, array: Array) -> Array:
    return mode.result(ir.Value(), array)


def _has_drifted(exact: Array, rounded: Array) -> bool:
    return bool(np.abs(rounded - exact).max() > _DRIFTED * np.abs(exact).max())


def _between(start: ir.Value, ends: Sequence[ir.Value]) -> list[ir.Node]:
    reached, nodes = {start}, []
    for node in upstream(ends):
        if reached.intersection(reads(node)):
            reached.update(node.outputs)
            nodes.append(node)
    return nodes


def _only_adds(loop: Sequence[ir.Node]) -> bool:
    """Nothing in it fades, though the samples may reset it before that shows."""
    inside = {value for node in loop for value in node.outputs}

    def keeps(node: ir.Node) -> bool:
        if node.op_type in ("Add", "Mul", "Sub"):
            others = [value for value in given(node.inputs) if value not in inside]
            return bool(others) and not (node.op_type == "Mul" and any(map(is_constant, others)))
        return node.op_type in (*VIEWS, "Cast", "Clip", "Max", "Min", "Where")

    return all(map(keeps, loop))


def _is_plain_sum(loop: Sequence[ir.Node]) -> bool:
    """As a count or an average is. A recurrent cell has products, or gates that they make."""
    gates = [
        value
        for node in loop
        if node.op_type == "Mul"
        for value in given(node.inputs)
        if not is_constant(value) and value.producer() not in loop and not made_by(value, "Cast")
    ]
    learnt = any(node.op_type in PRODUCTS for node in (*loop, *upstream(gates)))
    return not learnt and any(node.op_type in _ROUNDING for node in loop)

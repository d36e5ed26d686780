"""Holding the original's tensors against another run's, layer by layer.

Each layer of the original is also run on the other's own values of its inputs. What is left of the
difference then is the layer's own, and the rest it inherits. That second run also predicts the
other's next tensor, by which one with a new name is recognised even behind a fault.
"""

import math
from collections import ChainMap
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import onnx_ir as ir

from npufit.diagnose.candidates import Candidates, Pair
from npufit.errors import NpufitError
from npufit.graph.cut import upstream
from npufit.graph.lineage import origins
from npufit.graph.queries import name_of, reads
from npufit.graph.section import live_nodes
from npufit.graph.stepwise import Tensors, evaluate, feed, last_reads
from npufit.reference.inner_tensors import Noise, masked
from npufit.results import Layer, LayerStatus
from npufit.tensors.dump import Recorded
from npufit.tensors.spec import Array, Sample

_NODES_TO_LOOK_AHEAD, _GUESSES, _CONVINCING = 16, 2, 2
_FAR_OFF = 0.8
_DROPPING = ("Clip", "GlobalMaxPool", "HardSigmoid", "HardSwish", "MaxPool", "ReduceMax", "Relu")


@dataclass(frozen=True)
class Departure:
    """A tensor that its own nodes made wrong."""

    value: ir.Value
    # The nodes from the nearest matched tensors to it, and the other's values of those tensors.
    nodes: list[ir.Node]
    known: Tensors
    wanted: Array
    got: Array
    error: float
    # Nodes whose results are right but for a scale.
    cleared: Container[ir.Node] = ()
    # Whether `got` comes from integers, at a scale that is a guess.
    guessed_scale: bool = False


class Alignment:
    def __init__(
        self,
        model: ir.Model,
        sample: Sample,
        records: Sequence[Recorded],
        noise: Noise,
        *,
        verbatim: bool,
    ) -> None:
        self._model, self._verbatim, self.noise = model, verbatim, noise
        self._nodes, self._live = list(model.graph), set(live_nodes(model.graph))
        self._candidates = Candidates(records, noise, verbatim=verbatim)
        inputs = feed(model.graph, sample)
        named = {value: self._candidates.named(value)[:1] for value in inputs}
        self._taken = {record for group in named.values() for record in group}
        self._records = [record for record in records if record not in self._taken]
        # Arrays whose names are those of tensors still to come.
        self._awaited = {
            record: value
            for node in self._nodes
            for value in node.outputs
            for record in self._candidates.named(value)
            if not (verbatim and name_of(value).isdigit())  # older exporters count anew each time
        }
        self._exact, self._followed = dict(inputs), dict(inputs)
        self._rescaled: set[ir.Value] = set()
        self._spoiled: set[ir.Value] = set()
        self.matched: Tensors = dict(inputs)
        self.layers: list[Layer] = []
        self.unmatched: list[str] = []
        self.first: Departure | None = None
        for value, own in named.items():
            self._match_input(value, own)
        self._walk()

    @property
    def unused(self) -> list[str]:
        return [record.label for record in self._records if record not in self._taken]

    def _match_input(self, value: ir.Value, records: Sequence[Recorded]) -> None:
        """A board may dump an input before its own normalisation, so one that differs counts only
        if the first layers follow it."""
        sample = self._exact[value]
        if sample.dtype.kind != "f" or self._candidates.agreeing(value, [sample], self._records):
            return
        floats = [record for record in records if record.array.dtype.kind == "f"]
        pairs, ahead = [*self._candidates.pairs(floats, sample, every=True)], self._ahead(value, -1)
        scores = [self._agreements(value, pair, ahead, len(ahead)) for pair in pairs]
        if pairs and max(scores) > self._agreements(value, None, ahead, len(ahead)):
            pair = pairs[scores.index(max(scores))]
            self._followed[value] = self.matched[value] = pair.array
            self._spoiled.add(value)
            readers = [node for node in ahead if value in reads(node)][:1]
            self.first = self.first or Departure(
                value, readers, {value: sample}, sample, pair.array, pair.error
            )

    def _unavailable(self, value: ir.Value) -> set[Recorded]:
        """Where its own name finds nothing, it must not take a later tensor's array by a guess."""
        if self._candidates.named(value):
            return self._taken
        return {*self._taken, *self._awaited}

    def _walk(self) -> None:
        spent = last_reads(self._nodes)
        for place, node in enumerate(self._nodes):
            exact = followed = evaluate(self._model, node, self._exact)
            if any(self._followed.get(t) is not self._exact.get(t) for t in reads(node)):
                followed = self._try(node, self._followed) or exact
            self._exact |= exact
            self._followed |= followed
            if self._spoiled.intersection(reads(node)):
                self._spoiled.update(node.outputs)
            for value, array in followed.items() if node in self._live else ():
                if isinstance(array, np.ndarray) and array.dtype.kind in "biuf" and array.size:
                    self._match(value, place)
            for value in node.outputs:
                for record in self._candidates.named(value):
                    self._awaited.pop(record, None)
            for value in spent.get(node, ()):
                self._exact.pop(value, None)
                self._followed.pop(value, None)

    def _try(self, node: ir.Node, tensors: Tensors | ChainMap[ir.Value, Array]) -> Tensors:
        try:
            return evaluate(self._model, node, tensors)
        except NpufitError:  # the other's indices can be out of range
            return {}

    def _match(self, value: ir.Value, place: int) -> None:
        exact, predicted = self._exact[value], self._followed[value]
        alike = exact is not predicted and exact.shape == predicted.shape
        # int8's tolerance is so wide that neighbours pass for each other.
        barred = self._unavailable(value) if self.noise.traits.is_coarse else self._taken
        pair = self._candidates.agreeing(value, [predicted, *[exact] * alike], barred)
        pair = pair or self._disagreeing(value, place)
        if pair is None:
            if reshaped := self._reshaped(value):
                self._record(value, Pair(reshaped, None, reshaped.array, math.inf))
            else:
                self.unmatched.append(name_of(value))
                self._rescaled.update([value] * self._is_rescaled(value))
            return
        self._record(value, pair)
        self._followed[value] = self.matched[value] = _followable(pair.array, predicted)

    def _is_rescaled(self, value: ir.Value) -> bool:
        """Whether its namesake differs by a gain a channel alone, as after equalization."""
        wanted = self._followed[value]
        if wanted.ndim < 3 or wanted.dtype.kind != "f":
            return False
        axes = (0, *range(2, wanted.ndim))
        for pair in self._candidates.pairs(self._candidates.named(value), wanted):
            with np.errstate(all="ignore"):
                sizes = [np.abs(array).sum(axes, keepdims=True) for array in (wanted, pair.array)]
                scaled = pair.array * np.nan_to_num(sizes[0] / sizes[1], posinf=0)
            return self.noise.distance(wanted, scaled) <= self.noise.tolerance
        return False

    def _reshaped(self, value: ir.Value) -> Recorded | None:
        """The same tensor of another model, if its size has changed and nothing before it has."""
        named = [record for record in self._candidates.named(value) if record not in self._taken]
        node, size = value.producer(), self._followed[value].size
        assert node is not None
        sure = value.is_graph_output() or all(
            t.const_value is not None or self._candidates.named(t) for t in reads(node)
        )
        numbered = name_of(value).isdigit()  # older exporters count anew in each export
        if not (self._verbatim and named and sure) or numbered or value in self._spoiled:
            return None
        # Where names have shifted, the tensor is there as it should be, under another.
        wanted, candidates = self._followed[value], self._candidates
        others = candidates.pairs(candidates.shaped(wanted, self._taken), wanted)
        if not value.is_graph_output() and any(o.error <= self.noise.tolerance for o in others):
            return None
        return named[0] if named[0].array.size != size else None

    def _record(self, value: ir.Value, pair: Pair) -> None:
        node, exact, noise = value.producer(), self._exact[value], self.noise
        assert node is not None
        whole = noise.distance(exact, pair.array) if exact.shape == pair.array.shape else math.inf
        status: LayerStatus = "agrees"
        is_suspect = replace(noise, strict=noise.strict and not self.first).suspects(pair.error)
        if self._is_cut_for_its_readers(value, pair):
            whole = min(whole, noise.tolerance)
        elif is_suspect and not noise.explains(pair.array, self._model, value, self.matched):
            status = "fault"
            self._spoiled.add(value)
            self.first = self.first or self._departure(value, pair)
        elif whole > noise.tolerance:
            status = "inherits" if value in self._spoiled else "noise"
        self._taken.add(pair.record)
        error, own = (size if math.isfinite(size) else None for size in (whole, pair.error))
        names = origins(node)[0], name_of(value), node.op_type
        self.layers.append(Layer(*names, status, error, own, pair.record.label, pair.layout))

    def _is_cut_for_its_readers(self, value: ir.Value, pair: Pair) -> bool:
        """int8 need not cover values that the next layers drop, as a MaxPool does the lowest."""
        wanted, got, noise = self._followed[value], pair.array, self.noise
        if not noise.traits.is_coarse or pair.error <= noise.tolerance or value.is_graph_output():
            return False
        if wanted.shape != got.shape or wanted.dtype.kind != "f":
            return False
        cut = wanted.clip(got.min(), got.max()).astype(wanted.dtype)
        if noise.distance(cut, got) > noise.tolerance:
            return False
        for reader in value.consumers():
            if reader.op_type not in _DROPPING:
                return False
            before, after = (self._try(reader, self._followed | {value: a}) for a in (wanted, cut))
            if not before or any(
                noise.distance(before[v], after[v]) > noise.tolerance for v in after
            ):
                return False
        return True

    def _departure(self, value: ir.Value, pair: Pair) -> Departure:
        nodes = [node for node in upstream([value], self.matched) if node in self._live]
        read = (tensor for node in nodes for tensor in reads(node))
        known = {tensor: self.matched[tensor] for tensor in read if tensor in self.matched}
        cleared = set(
            upstream(self._rescaled.intersection(v for n in nodes for v in n.outputs), known)
        )
        scaled = pair.record.array.dtype.kind in "iu" and pair.array.dtype.kind == "f"
        return Departure(
            value, nodes, known, self._followed[value], pair.array, pair.error, cleared, scaled
        )

    def _disagreeing(self, value: ir.Value, place: int) -> Pair | None:
        """An array that is this tensor made wrong: with it, the next layers agree again.

        A name alone does not show that, as a compiler gives a fused layer's result the name of any
        tensor in it, and two exports use one name for different tensors.
        """
        predicted, candidates = self._followed[value], self._candidates
        free = [record for record in candidates.named(value) if record not in self._taken]
        named = list(candidates.pairs(free, predicted, every=True))
        others = candidates.shaped(predicted, {*self._unavailable(value), *free})
        if not named and not others:
            return None
        ahead = self._ahead(value, place)
        without = self._agreements(value, None, ahead, len(ahead) if named else 1)
        guesses = [] if without else self._guesses(others, predicted)
        pairs = [*named, *guesses]
        if not pairs:
            return None
        agreements = [self._agreements(value, pair, ahead, len(ahead)) for pair in pairs]
        score, by_name, _, index = max(
            (agreements[index], pair in named, self._plausibility(pair), index)
            for index, pair in enumerate(pairs)
        )
        needed = without if by_name else max(1, min(_CONVINCING, len(ahead) - 1))
        return pairs[index] if score >= needed else None

    def _plausibility(self, pair: Pair) -> float:
        """Among layouts that are all far off, the one that is commonest so far is the likeliest."""
        if pair.error < _FAR_OFF:
            return -pair.error
        alike = sum(layer.layout == pair.layout for layer in self.layers) + (pair.layout is None)
        return -1.0 - 1 / (1 + alike)

    def _guesses(self, records: Sequence[Recorded], predicted: Array) -> list[Pair]:
        """The next ones in the other's order, and of some more those that are nearest."""
        pairs = list(self._candidates.pairs(records[: 4 * _NODES_TO_LOOK_AHEAD], predicted))
        nearest = sorted(pairs[_GUESSES:], key=lambda pair: pair.error)
        return [*pairs[:_GUESSES], *nearest[:_GUESSES]]

    def _ahead(self, value: ir.Value, place: int) -> list[ir.Node]:
        def descendants() -> Iterator[ir.Node]:
            reached = {value}
            for node in islice(self._nodes, place + 1, None):
                if reached.intersection(reads(node)):
                    reached.update(node.outputs)
                    yield node

        return list(islice(descendants(), _NODES_TO_LOOK_AHEAD))

    def _agreements(
        self, value: ir.Value, pair: Pair | None, ahead: Sequence[ir.Node], enough: int
    ) -> int:
        """How many tensors of the nodes `ahead` agree, if `pair` is taken for `value`."""
        tensors: ChainMap[ir.Value, Array] = ChainMap({}, self._followed)
        taken, count = set(self._taken), 0
        if pair:
            tensors[value] = _followable(pair.array, tensors[value])
            taken.add(pair.record)
        for last in ahead:
            for node in upstream(last.outputs[:1], tensors):
                if not (made := self._try(node, tensors)):
                    return count
                tensors.update(made)
                for tensor, array in made.items():
                    comparable = isinstance(array, np.ndarray) and array.size
                    if comparable and (found := self._candidates.agreeing(tensor, [array], taken)):
                        count += node is last and found.record not in taken
                        tensors[tensor] = _followable(found.array, array)
                        taken.add(found.record)
            if count >= enough:
                return enough
        return count


def _followable(array: Array, predicted: Array) -> Array:
    """With the original's form of a mask, of which fp16 makes an infinity."""
    if (
        array.dtype.kind == "f"
        and (mask := masked(predicted) & (predicted < 0) & (array < 0)).any()
    ):
        return np.where(mask, predicted, array)
    return array

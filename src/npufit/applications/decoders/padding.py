"""From a one-token decoder with a cache of any length to one whose network has fixed sizes.

With p tokens in a cache of N - 1 slots, slots p to N - 2 are padding. The new token comes behind
them, so the model's own Concat stays. The control keeps the original's nodes and true sizes, and
what it hands to the network is padded in the same way.
"""

from collections.abc import Container, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from npufit.applications.decoders.trace import PRODUCTS, Trace, network, refusal
from npufit.errors import NpufitError
from npufit.graph.edit import Draft, Editor
from npufit.graph.queries import (
    MEASURING,
    attribute,
    constant,
    given,
    made_by,
    name_of,
    opset_of,
    reads,
    sole_consumer,
    subgraphs,
)
from npufit.graph.section import depending_on, live_nodes
from npufit.runtime.cache import PAST, TOTAL, axis_of, shape_at
from npufit.tensors.spec import Array, TensorSpec

# The model's own masks end at the first, and ours is lower. Their sum fits fp16.
_MASKED, _PADDING = -1e4, -2e4
_TAKE_SIZES = ("Expand", "Gather", "Pad", "Reshape", "Slice", "Split", "Tile", "Trilu")
_SOFTMAXES = ("LogSoftmax", "Softmax")
# What a node must find in the padding to leave it out: a value to add, or None for zeros.
_IGNORED = dict.fromkeys((*_SOFTMAXES, "ReduceLogSumExp", "ReduceMax"), _PADDING) | {
    "ReduceSum": None
}
_LOOSE = ("Compress", "NonZero", "Unique")


class Padder:
    def __init__(self, model: ir.Model, trace: Trace, caches: Container[str], slots: int) -> None:
        self._model, self._trace, self._slots = model, trace, slots
        self._editor, graph = Editor(model), model.graph
        self._network = network(graph, caches)
        self._live = live_nodes(graph)
        self._layers = [node for node in self._live if node.outputs[0] in self._network]
        self._changing = {*graph.inputs, *(v for node in self._live for v in node.outputs)}
        self._from_values = depending_on(graph, graph.inputs)
        self.length = ir.val(self._editor.names.fresh("past_length"), ir.DataType.INT64, [1])
        # The nodes that see the padding and whose results do not have it.
        self.mixers = [
            node
            for node in self._layers
            if any(map(trace.growing_axes, reads(node)))
            and not any(map(trace.growing_axes, given(node.outputs)))
        ]

    def pad(self, specs: Sequence[TensorSpec], pairs: Mapping[str, str]) -> None:
        graph, by_name = self._model.graph, {spec.name: spec for spec in specs}
        graph.inputs.append(self.length)
        for node in self._layers:
            self._require_regular(node)
        guards = {where: n.outputs[0] for n in self._layers for where in _guards(n)}
        scores = self._scores()
        for node in self._layers:
            draft = self._editor.draft(node)
            for place, value in enumerate(node.inputs):
                if value is not None and value not in self._network:
                    node.replace_input_with(place, self._enter(draft, place, value, node in scores))
            self._hide_padding(draft)
            draft.keep_node()
            if node.op_type == "Where" and node in scores:
                self._choose_by_arithmetic(node)
        for name, output in pairs.items():
            if (axis := axis_of(by_name[name], PAST)) is not None:
                self._end_in_new_slot(next(v for v in graph.outputs if v.name == output), axis)
        for node in self._live:
            if node.op_type in MEASURING and node.graph and node.inputs[0] in self._network:
                self._measure(node)
        for where, weights in guards.items():  # no mask holds -inf now
            self._editor.draft(where).commit([weights])
        for value in graph.inputs[:-1]:
            spec = by_name[name_of(value)]
            if value not in self._network and axis_of(spec, PAST, TOTAL) is not None:
                self._cut_to_size(value, spec)
            value.shape = ir.Shape(shape_at(spec, self._slots, 1))

    def _require_regular(self, node: ir.Node) -> None:
        if node.op_type in _LOOSE:
            raise refusal(node, "gives a size that depends on the data")
        if any(self._trace.shape(value) is None for value in (*reads(node), *given(node.outputs))):
            raise refusal(node, "has a size that does not grow evenly with the cache")
        if any(subgraphs(node)) and any(map(self._trace.growing_axes, reads(node))):
            raise refusal(node, "reads the cache in a subgraph")

    def _line(self, value: ir.Value) -> tuple[Array, Array]:
        line = self._trace.shape(value)
        assert line is not None
        return line

    def _scores(self) -> set[ir.Node]:
        """The nodes between a product and a Softmax, where masks are applied."""
        pending = [n for n in self._layers if n.op_type == "Softmax" or self._padded_axis(n)]
        found = set(pending)
        while pending:
            makers = (v.producer() for v in given(pending.pop().inputs) if v in self._network)
            more = {node for node in makers if node and node.op_type not in PRODUCTS} - found
            found |= more
            pending += more
        return found

    def _enter(self, draft: Draft, place: int, value: ir.Value, in_scores: bool) -> ir.Value:
        """A tensor of the control, or a weight, as the network takes it."""
        node, dtype = draft.node, (value.dtype or ir.DataType.FLOAT).numpy()
        masks = in_scores and dtype.kind == "f"
        if value not in self._changing:
            array = constant(value) if masks else None
            if array is None or array.min(initial=0) >= _MASKED:
                return value
            return draft.constant(np.maximum(array, dtype.type(_MASKED)))
        if value not in self._from_values and (line := self._trace.value(value)):
            grows = any(map(self._trace.growing_axes, (*reads(node), *given(node.outputs))))
            if not line[1].any() or (grows and place and node.op_type in _TAKE_SIZES):
                return draft.constant(np.asarray(line[0] + line[1] * self._slots).astype(dtype))
        if isinstance(value.type, ir.SequenceType):
            return value
        base, slope = self._line(value)
        if slope.sum() > 1:
            raise refusal(node, "takes a mask or positions that grow faster than the cache")
        if masks:
            value = draft.op("Max", value, _MASKED)
        if slope.any():
            axis = int(slope.argmax())
            zeros = np.zeros(np.where(slope, 1, base), dtype)
            longer = draft.op("Concat", value, zeros, axis=axis)
            value = draft.op("Gather", longer, self._places(draft, int(base[axis])), axis=axis)
        shape = (base + slope * self._slots).tolist()
        known = value.shape is not None and list(value.shape) == shape
        return value if known else draft.op("Reshape", value, shape)

    def _in_padding(self, draft: Draft, extra: int) -> ir.Value:
        """Of an axis that has `extra` slots behind the cache."""
        places = np.arange(self._slots + extra)
        return draft.op("Less", self.length, np.where(places < self._slots, places + 1, 0))

    def _places(self, draft: Draft, extra: int) -> ir.Value:
        """Where each slot is along the axis at its true size. The padding is one past its end."""
        places = np.arange(self._slots + extra)
        behind = (places >= self._slots).astype(np.int64)
        true = draft.op("Add", draft.op("Mul", self.length, behind), places - behind * self._slots)
        end = draft.op("Add", self.length, extra)
        return draft.op("Where", self._in_padding(draft, extra), end, true)

    def _padded_axis(self, node: ir.Node) -> list[int]:
        """The growing axis that this node sums over, if it can be told to leave slots out."""
        if node.op_type not in _IGNORED:
            return []
        base, slope = self._line(given(node.inputs)[0])
        if slope.sum() != 1:
            return []
        axis = int(slope.argmax())
        if node.op_type not in _SOFTMAXES:
            return [] if self._trace.growing_axes(node.outputs[0]) else [axis]
        flattens = opset_of(self._model) < 13
        own = attribute(node, "axis", 1 if flattens else -1) % len(base)
        return [axis] if own == axis or (flattens and own < axis) else []

    def _hide_padding(self, draft: Draft) -> None:
        node = draft.node
        for axis in self._padded_axis(node):
            value, added = given(node.inputs)[0], _IGNORED[node.op_type]
            base, slope = self._line(value)
            dtype = (value.dtype or ir.DataType.FLOAT).numpy()
            hidden, seen = (np.array(number, dtype) for number in ((added, 0) if added else (0, 1)))
            mask = draft.op("Where", self._in_padding(draft, int(base[axis])), hidden, seen)
            mask = draft.op("Reshape", mask, np.where(slope, -1, 1).tolist())
            node.replace_input_with(0, draft.op("Add" if added else "Mul", value, mask))

    def _choose_by_arithmetic(self, where: ir.Node) -> None:
        """Where(mask, scores, c) becomes a Mul and an Add, as few chips take a mask of flags."""
        mask, *choices = given(where.inputs)
        scores = [value for value in choices if value in self._network]
        fill = next((constant(value) for value in choices if value not in scores), None)
        if mask in self._network or not scores or fill is None or fill.dtype.kind != "f":
            return
        draft, one = self._editor.draft(where), np.ones((), fill.dtype)
        order = slice(None, None, 1 if choices[0] in scores else -1)
        factor = draft.op("Where", mask, *[one, np.zeros_like(one)][order])
        added = draft.op("Where", mask, *[np.zeros_like(one), fill][order])
        kept = draft.op("Mul", scores[0], factor)
        draft.keep_node()
        where.op_type = "Add"  # in place, so that the trace knows its result
        where.resize_inputs(2)
        where.replace_input_with(0, kept)
        where.replace_input_with(1, added)

    def _end_in_new_slot(self, output: ir.Value, axis: int) -> None:
        node = output.producer()
        assert node is not None
        draft = self._editor.draft(node)
        pieces = given(node.inputs) if made_by(output, "Concat") else []
        if len(pieces) == 2 and pieces[0].is_graph_input() and self._trace.growing_axes(pieces[0]):
            new = draft.op("Identity", pieces[1])
        else:
            new = draft.op("Slice", output, [self._slots], [self._slots + 1], [axis])
        new.shape = None
        draft.replace_output(output, new)

    def _measure(self, node: ir.Node) -> None:
        """The control goes on to see the true sizes."""
        draft, line = self._editor.draft(node), self._trace.value(node.outputs[0])
        if line is None:
            raise refusal(node, "gives a size that does not grow evenly with the cache")
        base, slope = line
        if not slope.any():
            return draft.commit([draft.constant(base)])
        size = draft.op("Add", draft.op("Mul", self.length, slope), base)
        return draft.commit([size if base.ndim else draft.op("Reshape", size, [])])

    def _cut_to_size(self, value: ir.Value, spec: TensorSpec) -> None:
        """A mask comes at the fixed size, with zeros behind it."""
        readers, graph = list(value.uses()), self._model.graph
        if value.is_graph_output():
            raise NpufitError(f"--max-length: input {value.name!r} is also an output. Remove that.")
        draft, cut = self._editor.draft(graph[0]), value
        for axis, size in enumerate(spec.shape or ()):
            if size in (PAST, TOTAL):
                end = draft.op("Add", self.length, int(size == TOTAL))
                cut = draft.op("Slice", cut, [0], end, [axis])
        draft.keep_node()
        for node, place in readers:
            node.replace_input_with(place, cut)


def _guards(softmax: ir.Node) -> list[ir.Node]:
    """Each Where(IsNaN(y), 0, y) behind a Softmax, which is there for a row of -inf."""
    weights = softmax.outputs[0]
    tests = [node for node in weights.consumers() if node.op_type == "IsNaN"]
    readers = [sole_consumer(node.outputs[0]) for node in tests if softmax.op_type == "Softmax"]
    return [n for n in readers if n and n.op_type == "Where" and n.inputs[2] is weights]

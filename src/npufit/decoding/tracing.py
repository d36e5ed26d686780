"""From a tail's graph to a program for one row, by following each value back to its source."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from npufit.decoding.gates import gate_of
from npufit.graph.moves import moved_inputs, replay
from npufit.graph.queries import (
    attribute,
    constant,
    given,
    input_at,
    is_constant,
    name_of,
    operator_of,
    opset_of,
    static_shape,
)
from npufit.graph.work import VIEWS
from npufit.runtime.decoder import Program, as_rows, role_of
from npufit.tensors.raw import View
from npufit.tensors.rows import ELEMENTWISE, Level, Operation
from npufit.tensors.spec import Array

_MOST_LEVELS, _MOST_TERMS = 32, 4096


class _NotByRows(Exception):
    """A value depends on other rows, or on an operator that the program lacks."""


class _Levels(Exception):
    """The rows come from different tensors, from each of these rows on."""

    def __init__(self, firsts: Array) -> None:
        self.firsts = firsts.tolist()


def program_of(
    tail: ir.Model, before: ir.Model | None = None, ends: Collection[str] = ()
) -> Program | None:
    """`before` makes some of the tail's inputs from the tensors `ends`. None: it has no program."""
    tracer = _Tracer(tail, before, ends)
    outputs = {role_of(name_of(value)): value for value in tail.graph.outputs}
    prototypes = {name: outputs.pop(name) for name in outputs.keys() & {"prototypes"}}
    try:
        return Program(tracer.levels(outputs), tracer.levels(prototypes) if prototypes else [])
    except _NotByRows:
        return None


class _Tracer:
    """`places` are always [rows, width], and count values from a tensor's start."""

    def __init__(self, tail: ir.Model, before: ir.Model | None, ends: Collection[str]) -> None:
        self._opsets = {model.graph: opset_of(model) for model in filter(None, (tail, before))}
        self._made_before = {name_of(v): v for v in before.graph.outputs} if before else {}
        self._tail, self._ends = tail.graph, ends
        self._moves: dict[ir.Value, Array] = {}
        self._steps: list[Operation] = []

    def levels(self, outputs: Mapping[str, ir.Value]) -> list[Level]:
        places = {name: as_rows(name, _numbered(value)) for name, value in outputs.items()}
        pending, levels = [(0, len(next(iter(places.values()))))], list[Level]()
        while pending:
            (start, end), self._steps = pending.pop(0), []
            if start == end or len(levels) + len(pending) >= _MOST_LEVELS:
                raise _NotByRows
            try:
                made = {n: self._trace(outputs[n], own[start:end]) for n, own in places.items()}
            except _Levels as parts:
                pending[:0] = pairwise([start, *(start + row for row in parts.firsts), end])
                continue
            gate = gate_of(self._steps, made["scores"]) if "boxes" in made else None
            levels.append(Level(end - start, self._steps, made, gate))
        return levels

    def _add(self, step: Operation) -> int:
        if step not in self._steps:
            self._steps.append(step)
        return self._steps.index(step)

    def _op(self, op: str, *inputs: int, group: int = 0) -> int:
        width = max(self._steps[place].width for place in inputs)
        width //= group if op.startswith("Reduce") else 1
        return self._add(Operation(op, width, inputs, group=group))

    def _pick(self, inputs: Sequence[int], columns: Array) -> int:
        if len(inputs) == 1 and columns.tolist() == [*range(self._steps[inputs[0]].width)]:
            return inputs[0]
        return self._add(Operation("Pick", len(columns), inputs, places=columns.tolist()))

    def _constant(self, values: Array | float) -> int:
        table = np.atleast_2d(np.asarray(values, np.float32))
        if not np.isfinite(table).all():  # JSON has no such numbers
            raise _NotByRows
        table = table[:1] if (table == table[:1]).all() else table
        return self._add(Operation("Constant", table.shape[1], values=table.ravel().tolist()))

    def _trace(self, value: ir.Value, places: Array) -> int:
        if (weights := constant(value)) is not None:
            return self._constant(weights.take(places))
        own, columns = _distinct(places)
        if own.shape != places.shape:
            return self._pick([self._trace(value, own)], columns)
        in_tail, node = value.graph is self._tail, value.producer()
        if in_tail and node is None and name_of(value) in self._made_before:
            return self._trace(self._made_before[name_of(value)], places)
        if node is None or (not in_tail and name_of(value) in self._ends):
            return self._read(name_of(value), places)
        operator, first = operator_of(node), given(node.inputs)[:1]
        if operator in VIEWS or (operator == "Cast" and _is_float(value)):
            return self._trace(first[0], places)
        if moved_inputs(node):
            return self._moved(node, value, places)
        if operator in (*ELEMENTWISE, "Clip", "Expand", "Reciprocal", "Relu") and _is_float(value):
            return self._elementwise(node, places)
        if operator == "Softmax":
            return self._softmax(node, places)
        if operator in ("ReduceMax", "ReduceSum"):
            return self._reduced(node, places)
        if operator in ("Conv", "MatMul"):
            return self._weighted(node, places)
        raise _NotByRows

    def _read(self, name: str, places: Array) -> int:
        starts, offsets = places[:, 0], places[0] - places[0, 0]
        view = _as_view(name, starts)
        if not np.array_equal(view.places().reshape(-1, 1) + offsets, places):
            raise _NotByRows
        return self._add(Operation("Read", len(offsets), rows=view, places=offsets.tolist()))

    def _moved(self, node: ir.Node, value: ir.Value, places: Array) -> int:
        sources = list(dict.fromkeys(moved_inputs(node)))
        if not all(is_constant(v) for v in given(node.inputs) if v not in sources):
            raise _NotByRows
        if value not in self._moves:
            numbered = {v: _numbered(v) * len(sources) + n for n, v in enumerate(sources)}
            moved = replay([node], numbered, self._opset(node))
            self._moves |= {output: moved[output] for output in node.outputs}
        inner, which = np.divmod(self._moves[value].take(places), len(sources))
        if len(changes := np.flatnonzero((which[1:] != which[:-1]).any(axis=1))):
            raise _Levels(changes + 1)
        parts = [self._trace(sources[n], inner[:, which[0] == n]) for n in np.unique(which[0])]
        return self._pick(parts, np.argsort(np.argsort(which[0], kind="stable")))

    def _elementwise(self, node: ir.Node, places: Array) -> int:
        def operand(value: ir.Value) -> int:
            own = np.broadcast_to(_numbered(value), _shape(node.outputs[0])).take(places)
            return self._trace(value, own[:, :1] if (own == own[:, :1]).all() else own)

        operator, made = node.op_type, operand(given(node.inputs)[0])
        if operator == "Expand":
            return self._pick([made], np.arange(places.shape[1]) % self._steps[made].width)
        if operator == "Reciprocal":
            return self._op("Div", self._constant(1), made)
        if operator == "Relu":
            return self._op("Max", made, self._constant(0))
        if operator == "Clip":
            for place, (name, op) in enumerate((("min", "Max"), ("max", "Min")), 1):
                if end := input_at(node, place):
                    made = self._op(op, made, operand(end))
                elif name in node.attributes:
                    made = self._op(op, made, self._constant(attribute(node, name)))
            return made
        if not (others := [*map(operand, given(node.inputs)[1:])]):
            return made if operator in ("Max", "Min") else self._op(operator, made)
        return reduce(lambda left, right: self._op(operator, left, right), others, made)

    def _softmax(self, node: ir.Node, places: Array) -> int:
        source, flattens = given(node.inputs)[0], self._opset(node) < 13
        axis = attribute(node, "axis", 1 if flattens else -1) % len(shape := _shape(source))
        count = math.prod(shape[axis:]) if flattens else shape[axis]
        inner = math.prod(shape[axis:]) // count
        member = places // inner % count
        if (member != member[0]).any():
            raise _NotByRows
        firsts, groups = _distinct(places - member * inner)
        made = self._op("Softmax", self._groups(source, firsts, count, inner), group=count)
        return self._pick([made], groups * count + member[0])

    def _reduced(self, node: ir.Node, places: Array) -> int:
        source, axes = given(node.inputs)[0], constant(input_at(node, 1))
        if len(axes := attribute(node, "axes", ()) if axes is None else axes) != 1:
            raise _NotByRows
        count, *rest = _shape(source)[axes[0] :]
        outer, place = np.divmod(places, inner := math.prod(rest))
        terms = self._groups(source, outer * count * inner + place, count, inner)
        return self._op(node.op_type, terms, group=count)

    def _weighted(self, node: ir.Node, places: Array) -> int:
        """A product with a few weights, as YOLOv8 takes the mean of a side's distribution."""
        source, weights, bias = given(node.inputs)[0], constant(node.inputs[1]), input_at(node, 2)
        if weights is None or (node.op_type == "MatMul" and weights.ndim > 2):
            raise _NotByRows
        inner, matrix = 1, weights.reshape(len(weights), -1)
        if node.op_type == "Conv":
            channels, *area = _shape(source)[1:]
            if matrix.shape[1] != channels or area != [*_shape(node.outputs[0])[2:]]:
                raise _NotByRows
            inner, matrix = math.prod(area), matrix.T
        (count, width), place = matrix.shape, places % inner
        if count * places.shape[1] > _MOST_TERMS:
            raise _NotByRows
        outer, column = np.divmod(places // inner, width)
        terms = self._groups(source, outer * count * inner + place, count, inner)
        factors = self._constant(matrix.T[column].reshape(len(places), -1))
        made = self._op("ReduceSum", self._op("Mul", terms, factors), group=count)
        return self._op("Add", made, self._trace(bias, column)) if bias else made

    def _groups(self, source: ir.Value, firsts: Array, count: int, step: int) -> int:
        members = firsts[..., None] + np.arange(count) * step
        return self._trace(source, members.reshape(len(firsts), -1))

    def _opset(self, node: ir.Node) -> int:
        assert isinstance(node.graph, ir.Graph)
        return self._opsets[node.graph]


def _distinct(places: Array) -> tuple[Array, Array]:
    """Without the columns that repeat another; and for each column, which of those it is."""
    _, firsts, columns = np.unique(places[0], return_index=True, return_inverse=True)
    if len(firsts) < places.shape[1] and np.array_equal(places[:, firsts[columns]], places):
        return places[:, firsts], columns
    return places, np.arange(places.shape[1])


def _as_view(name: str, starts: Array) -> View:
    """The nested steps that begin as `starts` does."""
    shape, strides, offset = list[int](), list[int](), int(starts[0])
    while len(starts) > 1:
        steps = np.diff(starts)
        count = int(np.append(steps != steps[0], True).argmax()) + 1
        shape, strides, starts = [count, *shape], [int(steps[0]), *strides], starts[::count]
    return View(name, offset, shape or [1], strides or [0])


def _shape(value: ir.Value) -> tuple[int, ...]:
    if (shape := static_shape(value)) is None:
        raise _NotByRows
    return shape


def _numbered(value: ir.Value) -> Array:
    return np.arange(math.prod(_shape(value))).reshape(_shape(value))


def _is_float(value: ir.Value) -> bool:
    return bool(value.dtype and value.dtype.is_floating_point())

"""The elementwise nodes after a layer, as C++ that works on its results in the registers."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from npufit.graph.declined import Declined, need, need_constant, need_shape
from npufit.graph.queries import attribute, constant, given, input_at, made_by, operator_of
from npufit.graph.simplifying.dequantize import reals_of
from npufit.tensors.spec import Array

_FORMULAS = {
    "Add": "{} + {}",
    "Div": "{} / {}",
    "Max": "at_least({}, {})",
    "Min": "at_most({}, {})",
    "Mul": "{} * {}",
    "Sub": "{} - {}",
    "Sum": "{} + {}",
    "Clip": "clip({}, {}, {})",
    "HardSigmoid": "clip({} * {} + {}, all(0), all(1))",
    "HardSwish": "{0} * clip({0} * (1.0f / 6) + 0.5f, all(0), all(1))",
    "LeakyRelu": "{0} < 0 ? {0} * {1} : {0}",
    "PRelu": "{0} < 0 ? {0} * {1} : {0}",
    "Relu": "at_least({}, all(0))",
    "Sigmoid": "sigmoid({})",
    # Between these two, a byte is the low bits of a float.
    "QuantizeLinear": "clip({} * {} + ROUNDER + {}, all(ROUNDER), all(ROUNDER + 255))",
    "DequantizeLinear": "({} - ROUNDER - {}) * {}",
}
_ATTRIBUTES = {"HardSigmoid": {"alpha": 0.2, "beta": 0.5}, "LeakyRelu": {"alpha": 0.01}}
_PAIRS = ("Max", "Min", "Sum")
_MOST_NODES = 32


def float_constant(value: ir.Value | None) -> Array | None:
    """Also where it is stored as integers."""
    source = made_by(value, "DequantizeLinear")
    if source and all(constant(each) is not None for each in given(source.inputs)):
        return reals_of(need_constant(source.inputs[0]), source)
    return constant(value)


def byte_scales(node: ir.Node) -> tuple[float, float]:
    """The scale and the zero point of a step between float32 and uint8."""
    types = {given(node.inputs)[0].dtype, node.outputs[0].dtype}
    scale = need_constant(node.inputs[1])
    zero = need_constant(node.inputs[2]) if given([input_at(node, 2)]) else np.zeros(1)
    need(types == {ir.DataType.FLOAT, ir.DataType.UINT8}, "it is between other types")
    need(scale.size == zero.size == 1, "it has several scales")
    return float(scale.flat[0]), float(zero.flat[0])


def bytes_of(value: ir.Value) -> tuple[ir.Value, float, float] | None:
    """The uint8 tensor that it is dequantized from, its scale and its zero point."""
    with suppress(Declined):
        if node := made_by(value, "DequantizeLinear"):
            return given(node.inputs)[0], *byte_scales(node)
    return None


@dataclass
class Epilogue:
    """It starts from `sums`. Every number is in the table, so like layers share their code."""

    shape: tuple[int, ...]
    axis: int
    table: list[Array] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    # The tensors that it reads beside the layer's own input.
    others: list[ir.Value] = field(default_factory=list)
    names: dict[ir.Value, str] = field(default_factory=dict)

    def row(self, values: npt.ArrayLike) -> str:
        self.table.append(np.broadcast_to(np.asarray(values, np.float32), self.shape[self.axis]))
        return f"row(table, {len(self.table) - 1})"

    def define(self, value: ir.Value, formula: str) -> None:
        self.names[value] = f"v{len(self.lines)}"
        self.lines.append(f"Floats {self.names[value]} = {formula};")

    def add(self, node: ir.Node) -> None:
        operator, inputs = operator_of(node), given(node.inputs)
        need(
            operator in _FORMULAS and need_shape(node.outputs[0]) == self.shape, "it has no formula"
        )
        numbers: list[npt.ArrayLike]
        if operator in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero = byte_scales(node)
            inputs, numbers = inputs[:1], [1 / scale, zero] if operator[0] == "Q" else [zero, scale]
        elif operator == "Clip":
            inputs, numbers = inputs[:1], [_bound(node, 1, -np.inf), _bound(node, 2, np.inf)]
        else:
            defaults = _ATTRIBUTES.get(operator, {})
            numbers = [attribute(node, name, each) for name, each in defaults.items()]
            need(all(each.dtype == ir.DataType.FLOAT for each in inputs), "it is not in floats")
            need(operator not in _PAIRS or len(inputs) == 2, "it has no two inputs")
        operands = [*map(self._operand, inputs), *map(self.row, numbers)]
        self.define(node.outputs[0], _formula(node).format(*operands))

    def by_channel(self, array: Array) -> Array:
        sizes = (1,) * (len(self.shape) - array.ndim) + array.shape
        need(sizes[self.axis] == array.size, "a constant is not by channel")
        return array.ravel()

    def _operand(self, value: ir.Value) -> str:
        if value in self.names:
            return self.names[value]
        if (array := float_constant(value)) is not None:
            return self.row(self.by_channel(array))
        need(need_shape(value) == self.shape, "it broadcasts a tensor")
        stored = bytes_of(value)
        kind = "uint8_t" if stored else "float"
        loaded = f"load<N>((const {kind}*)others[{len(self.others)}] + place)"
        if stored:
            loaded = f"({loaded} - {self.row(stored[2])}) * {self.row(stored[1])}"
        self.others.append(stored[0] if stored else value)
        self.define(value, loaded)
        return self.names[value]


def _formula(node: ir.Node) -> str:
    slopes = {"LeakyRelu": attribute(node, "alpha", 0), "PRelu": constant(input_at(node, 1))}
    if (slope := slopes.get(node.op_type)) is not None and np.max(slope) <= 1:
        return "at_least({0}, {0} * {1})"  # one instruction fewer
    return _FORMULAS[node.op_type]


def _bound(clip: ir.Node, place: int, default: float) -> npt.ArrayLike:
    if given([input_at(clip, place)]):
        return need_constant(clip.inputs[place]).ravel()
    return float(attribute(clip, "min" if place == 1 else "max", default))


def followers(
    result: ir.Value, axis: int, places: Mapping[ir.Node, int], taken: Collection[ir.Node]
) -> list[ir.Node]:
    """The longest run of nodes after `result` whose last output is all that others read."""
    trial = Epilogue(need_shape(result), axis, names={result: ""})
    nodes, best, made, seen = list[ir.Node](), 0, [result], set[ir.Node]()
    while len(nodes) < _MOST_NODES:
        waiting = [n for e in made for n in e.consumers() if n in places and n not in seen]
        if (node := min(waiting, key=places.__getitem__, default=None)) is None:
            break
        seen.add(node)
        with suppress(Declined):
            need(node not in taken, "another layer has it")
            trial.add(node)
            nodes.append(node)
            inner = (not e.is_graph_output() and {*e.consumers()} <= {*nodes} for e in made)
            # The next layer is quicker with bytes.
            if all(inner) and node.op_type != "DequantizeLinear":
                best = len(nodes)
            made.append(node.outputs[0])
    return nodes[:best]

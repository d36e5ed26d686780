"""The elementwise nodes after a layer, as steps that work on its results in the registers."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from npufit.graph.declined import Declined, need, need_constant, need_shape
from npufit.graph.queries import attribute, constant, given, input_at, made_by, operator_of
from npufit.graph.simplifying.dequantize import reals_of
from npufit.tensors.spec import Array

# A float that this is added to has its nearest integer in its low bits. Between QuantizeLinear and
# DequantizeLinear, a byte is held so.
ROUNDER = float(3 << 22)
_OPERATORS = frozenset(
    {"Add", "Clip", "DequantizeLinear", "Div", "HardSigmoid", "HardSwish", "LeakyRelu", "Max"}
    | {"Min", "Mul", "PRelu", "QuantizeLinear", "Relu", "Sigmoid", "Sub", "Sum"}
)
_ATTRIBUTES = {"HardSigmoid": {"alpha": 0.2, "beta": 0.5}, "LeakyRelu": {"alpha": 0.01}}
_PAIRS = ("Max", "Min", "Sum")
_MOST_NODES = 32


class Step(NamedTuple):
    # "sums", "table", "other", or one of the formulas in vectors.py.
    name: str
    # The numbers of earlier steps; or of a row of the table, or of another tensor.
    operands: tuple[int, ...]


def dtype_of(value: ir.Value) -> str:
    return "uint8" if value.dtype == ir.DataType.UINT8 else "float32"


def float_constant(value: ir.Value | None) -> Array | None:
    """Also where it is stored as integers."""
    source = made_by(value, "DequantizeLinear")
    if source and all(constant(operand) is not None for operand in given(source.inputs)):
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
    """Every number is in the table, so like layers share their code. Sums start from its row 0."""

    shape: tuple[int, ...]
    axis: int
    table: list[Array] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    # The tensors that it reads beside the layer's own input.
    others: list[ir.Value] = field(default_factory=list)
    # The number of the step that gives each tensor.
    results: dict[ir.Value, int] = field(default_factory=dict)

    def step(self, name: str, *operands: int) -> int:
        self.steps.append(Step(name, operands))
        return len(self.steps) - 1

    def add_row(self, values: npt.ArrayLike) -> None:
        self.table.append(np.broadcast_to(np.asarray(values, np.float32), self.shape[self.axis]))

    def row(self, values: npt.ArrayLike) -> int:
        self.add_row(values)
        return self.step("table", len(self.table) - 1)

    def add(self, node: ir.Node) -> None:
        operator, inputs = operator_of(node), given(node.inputs)
        need(operator in _OPERATORS, "it has no formula")
        need(need_shape(node.outputs[0]) == self.shape, "it has another shape")
        numbers: list[npt.ArrayLike]
        if operator in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero = byte_scales(node)
            numbers = [1 / scale, zero] if operator == "QuantizeLinear" else [ROUNDER + zero, scale]
            inputs = inputs[:1]
        elif operator == "Clip":
            inputs, numbers = inputs[:1], [_bound(node, 1, -np.inf), _bound(node, 2, np.inf)]
        else:
            defaults = _ATTRIBUTES.get(operator, {})
            numbers = [attribute(node, name, default) for name, default in defaults.items()]
            need(all(value.dtype == ir.DataType.FLOAT for value in inputs), "it is not in floats")
            need(operator not in _PAIRS or len(inputs) == 2, "it has no two inputs")
        operands = [*map(self._operand, inputs), *map(self.row, numbers)]
        self.results[node.outputs[0]] = self.step(_formula(node), *operands)

    def by_channel(self, array: Array) -> Array:
        sizes = (1,) * (len(self.shape) - array.ndim) + array.shape
        need(sizes[self.axis] == array.size, "a constant is not by channel")
        return array.ravel()

    def _operand(self, value: ir.Value) -> int:
        if value in self.results:
            return self.results[value]
        if (array := float_constant(value)) is not None:
            return self.row(self.by_channel(array))
        need(need_shape(value) == self.shape, "it broadcasts a tensor")
        loaded, source = self.step("other", len(self.others)), value
        if stored := bytes_of(value):
            source, scale, zero = stored
            loaded = self.step("DequantizeLinear", loaded, self.row(zero), self.row(scale))
        self.others.append(source)
        self.results[value] = loaded
        return loaded


def _formula(node: ir.Node) -> str:
    slopes = {"LeakyRelu": attribute(node, "alpha", 0), "PRelu": constant(input_at(node, 1))}
    if (slope := slopes.get(node.op_type)) is not None and np.max(slope) <= 1:
        return "small slope"  # one instruction fewer
    return {"LeakyRelu": "PRelu", "Sum": "Add"}.get(node.op_type, node.op_type)


def _bound(clip: ir.Node, place: int, default: float) -> npt.ArrayLike:
    if given([input_at(clip, place)]):
        return need_constant(clip.inputs[place]).ravel()
    return float(attribute(clip, "min" if place == 1 else "max", default))


def followers(
    result: ir.Value, axis: int, places: Mapping[ir.Node, int], taken: Collection[ir.Node]
) -> list[ir.Node]:
    """The longest run of nodes after `result` whose last output is all that others read."""
    trial = Epilogue(need_shape(result), axis, results={result: 0})
    nodes, best, made, seen = list[ir.Node](), 0, [result], set[ir.Node]()
    while len(nodes) < _MOST_NODES:
        readers = (reader for value in made for reader in value.consumers())
        waiting = [reader for reader in readers if reader in places and reader not in seen]
        if (node := min(waiting, key=places.__getitem__, default=None)) is None:
            break
        seen.add(node)
        with suppress(Declined):
            need(node not in taken, "another layer has it")
            trial.add(node)
            nodes.append(node)
            users = {user for value in made for user in value.consumers()}
            is_inner = users <= {*nodes} and not any(value.is_graph_output() for value in made)
            # The next layer is quicker with bytes.
            if is_inner and node.op_type != "DequantizeLinear":
                best = len(nodes)
            made.append(node.outputs[0])
    return nodes[:best]

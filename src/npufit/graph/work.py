"""How much arithmetic and data some nodes stand for, on any target."""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from npufit.graph.queries import attribute, constant, given, static_shape

VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# Each value of their result comes from the values at the same place of their inputs.
ELEMENTWISE = frozenset(
    {"Abs", "Add", "Atan", "Celu", "Clip", "Cos", "Div", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid"}
    | {"HardSwish", "LeakyRelu", "Log", "Max", "Min", "Mish", "Mul", "Neg", "PRelu", "Pow"}
    | {"Reciprocal", "Relu", "Selu", "Sigmoid", "Sin", "Softplus", "Softsign", "Sqrt", "Sub"}
    | {"Sum", "Swish", "Tanh", "Where"}
)


def is_view(node: ir.Node) -> bool:
    """Whether it only gives its input another shape."""
    return node.op_type in VIEWS


def count_operations(nodes: Iterable[ir.Node]) -> int:
    return sum(node_operations(node) for node in nodes if not is_view(node))


def node_operations(node: ir.Node) -> int:
    outputs = value_count(node.outputs[0])
    if node.op_type in ("Conv", "ConvTranspose"):
        places = outputs if node.op_type == "Conv" else value_count(node.inputs[0])
        return 2 * places * math.prod((static_shape(node.inputs[1]) or ())[1:])
    if node.op_type in ("Gemm", "MatMul"):
        return 2 * outputs * (static_shape(node.inputs[0]) or (1,))[-1]
    return outputs * int(math.prod(attribute(node, "kernel_shape", [])))


def node_values(node: ir.Node) -> int:
    """The number of values that it reads and writes."""
    if node.op_type in ("Gather", "GatherElements", "GatherND"):  # it reads only what it picks
        return 2 * value_count(node.outputs[0]) + value_count(node.inputs[1])
    return sum(map(value_count, given([*node.inputs, *node.outputs])))


def value_count(value: ir.Value | None) -> int:
    return math.prod(static_shape(value) or ())


def gathers_in_order(node: ir.Node) -> bool:
    """Whether it is a GatherND that only reshapes, as exporters write for an attention's mask."""
    if node.op_type != "GatherND" or attribute(node, "batch_dims"):
        return False
    shape, indices = static_shape(node.inputs[0]), constant(node.inputs[1])
    if not shape or indices is None or indices.size != math.prod(shape) * len(shape):
        return False
    places = np.argwhere(np.ones(shape, bool))
    whole = indices.shape[-1] == len(shape)
    return whole and np.array_equal(indices.reshape(places.shape), places)

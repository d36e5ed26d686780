"""Nodes that a compiler merges with their neighbours, so that their own limits do not hold."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from npufit.graph.queries import attribute, constant, is_constant, made_by, read_by, static_shape

_BROADCASTING = ("Add", "Div", "Mul", "Sub")


def is_fused(node: ir.Node, operators: Mapping[str, str]) -> bool:
    """Whether it costs no layer of its own, as a part of a spelled-out NPU operator does."""
    spelled_out = _is_in_gelu(node, operators) or _is_in_rms_norm(node, operators)
    moves_nothing = _joins_heads(node) or _keeps_channels(node) or _broadcasts(node, operators)
    return moves_nothing or spelled_out


def _broadcasts(node: ir.Node, operators: Mapping[str, str]) -> bool:
    """An Expand of one value for each row to the rows beside it, as in PyTorch's normalize."""
    if node.op_type != "Expand" or operators.get("Expand") != "npu":
        return False
    result, shape = node.outputs[0], static_shape(node.outputs[0]) or ()
    if len(shape) != 3 or static_shape(node.inputs[0]) != (*shape[:2], 1):
        return False

    def has_rows(reader: ir.Node) -> bool:
        others = [v for v in reader.inputs if not is_constant(v) and not made_by(v, "Expand")]
        return reader.op_type in _BROADCASTING and shape in map(static_shape, others)

    readers = [reader for reader in result.consumers() if reader.graph is node.graph]
    return bool(readers) and not result.is_graph_output() and all(map(has_rows, readers))


def _is_in_rms_norm(node: ir.Node, operators: Mapping[str, str]) -> bool:
    """The 1 / root in x * (1 / sqrt(mean(x ** 2) + e))."""
    if node.op_type not in ("Div", "Reciprocal") or operators.get("LayerNormalization") != "npu":
        return False
    step: ir.Node | None = node
    for operator in ("Sqrt", "Add", "ReduceMean", "Pow"):
        found = (made_by(value, operator) for value in (step.inputs if step else ()))
        step = next((other for other in found if other is not None), None)
    after = read_by(node.outputs[0], "Mul")
    return bool(step and after and step.inputs[0] in after.inputs)


def _joins_heads(node: ir.Node) -> bool:
    """A Transpose and a Reshape from [batch, heads, rows, size] to rows, which take any area."""
    if node.op_type != "Transpose" or list(attribute(node, "perm", ())) != [0, 2, 1, 3]:
        return False
    after, shape = read_by(node.outputs[0], "Reshape"), static_shape(node.outputs[0])
    if after is None or shape is None:
        return False
    return static_shape(after.outputs[0]) == (*shape[:2], shape[2] * shape[3])


def _keeps_channels(node: ir.Node) -> bool:
    """A change of shape between [1, C] and [1, C, 1, 1], which a chip stores alike."""
    if node.op_type not in ("Flatten", "Reshape", "Squeeze", "Unsqueeze"):
        return False
    shapes = map(static_shape, (node.inputs[0], node.outputs[0]))
    return all(shape and shape[:2] == (1, math.prod(shape)) for shape in shapes)


def _is_in_gelu(node: ir.Node, operators: Mapping[str, str]) -> bool:
    if node.op_type not in ("Div", "Erf") or operators.get("Gelu") != "npu":
        return False
    erf = node if node.op_type == "Erf" else read_by(node.outputs[0], "Erf")
    division = made_by(erf.inputs[0], "Div") if erf else None
    divisor = constant(division.inputs[1]) if division else None
    if erf is None or divisor is None or not np.allclose(divisor, math.sqrt(2), rtol=1e-3, atol=0):
        return False
    return read_by(erf.outputs[0], "Add") is not None

"""The huge constants with which a mask hides scores."""

import numpy as np
import onnx_ir as ir

from npufit.analysis.floors import SPREADS, scalar
from npufit.graph.queries import constant, given, is_constant, static_shape
from npufit.tensors.spec import Array

FP16_LARGEST = float(np.finfo(np.float16).max)
# Compilers know float32's extremes as a mask's fill, and put a moderate value in their place.
KNOWN_FILL = float(np.finfo(np.float32).max)
TAKE_FILLS = ("Add", "Mul", "Sub", "Where")
# To these, any low enough score is as good as minus infinity.
FORGET_FILLS = ("Exp", "Sigmoid", "Softmax")
MOVE_FILLS = (*SPREADS, "Slice")


def is_huge(array: Array) -> Array:
    return np.asarray(np.abs(array) > FP16_LARGEST)


def fills_of(node: ir.Node) -> Array:
    """The values beyond fp16's range in the constants that it adds, multiplies or chooses."""
    floats = node.op_type in TAKE_FILLS and node.outputs[0].dtype == ir.DataType.FLOAT
    arrays = [constant(value) for value in node.inputs] if floats else []
    huge = [array[is_huge(array)] for array in arrays if array is not None]
    return np.concatenate([np.zeros(0), *huge])


def carries_fills(node: ir.Node, place: int) -> bool:
    """Whether a fill at that input is still one in its result."""
    if node.op_type in ("Div", "Mul"):
        gain = scalar(node.inputs[1 - place])
        return bool(gain and gain > 0) and (node.op_type == "Mul" or not place)
    if node.op_type in MOVE_FILLS:
        return not place and all(map(is_constant, given(node.inputs[1:])))
    return node.op_type in ("Add", "Sub") or (node.op_type == "Where" and place > 0)


def ends_of_fill(start: ir.Node) -> list[ir.Node] | None:
    """The nodes at which its fill is forgotten. None: somewhere its own value counts."""
    filled, ends = list(start.outputs), []
    for value in filled:
        if value.is_graph_output() or static_shape(value) is None:
            return None
        for node, place in value.uses():
            if node.graph is None:  # a draft
                continue
            if node.op_type in FORGET_FILLS:
                ends.append(node)
            elif not carries_fills(node, place):
                return None
            elif node.outputs[0] not in filled:
                filled.append(node.outputs[0])
    return list(dict.fromkeys(ends))


def fill_readers(value: ir.Value) -> list[ir.Node]:
    """The nodes from which a fill reaches this tensor."""
    values, readers = [value], []
    for tensor in values:
        if node := tensor.producer():
            readers += [node] if fills_of(node).size else []
            values += [
                operand
                for place, operand in enumerate(node.inputs)
                if operand and operand not in values and carries_fills(node, place)
            ]
    return readers

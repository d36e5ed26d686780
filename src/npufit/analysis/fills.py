"""The huge constants with which a mask hides scores."""

import numpy as np
import onnx_ir as ir

from npufit.analysis.floors import SPREADS, scalar
from npufit.analysis.masks import is_mask
from npufit.graph.queries import constant, given, is_constant, is_float, static_shape
from npufit.tensors.spec import Array

FP16_LARGEST = float(np.finfo(np.float16).max)
# Compilers know float32's extremes as a mask's fill, and put a moderate value in their place.
KNOWN_FILL = float(np.finfo(np.float32).max)
TAKE_FILLS = ("Add", "Mul", "Sub", "Where")
# To these, any low enough score is as good as minus infinity.
FORGET_FILLS = ("Exp", "Sigmoid", "Softmax")
MOVE_FILLS = (*SPREADS, "Slice")
# In int8 a smaller fill does harm too, as the scores share 256 steps with it.
WIDE_IN_INT8 = 999.0
_KEEP_WHOLE = (*MOVE_FILLS, "Abs", "Add", "Cast", "Clip", "Concat", "Mul", "Sub", "Where")


def is_huge(array: Array, beyond: float = FP16_LARGEST) -> Array:
    return np.asarray(np.abs(array) > beyond)


def fills_of(node: ir.Node, beyond: float = FP16_LARGEST) -> Array:
    """The huge values in the constants that it adds, multiplies or chooses."""
    floats = node.op_type in TAKE_FILLS and node.outputs[0].dtype == ir.DataType.FLOAT
    arrays = [constant(value) for value in node.inputs] if floats else []
    huge = [array[is_huge(array, beyond)] for array in arrays if array is not None]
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


def fill_readers(value: ir.Value, beyond: float = FP16_LARGEST) -> list[ir.Node]:
    """The nodes from which a fill reaches this tensor."""
    values, readers = [value], []
    for tensor in values:
        if node := tensor.producer():
            readers += [node] if fills_of(node, beyond).size else []
            values += [
                operand
                for place, operand in enumerate(node.inputs)
                if operand and operand not in values and carries_fills(node, place)
            ]
    return readers


def whole_unless(value: ir.Value) -> list[ir.Value]:
    """It holds whole numbers if these tensors do. None are needed for flags made of integers."""
    values, open_ends = [value], []
    for tensor in values:
        node, fixed = tensor.producer(), constant(tensor)
        if not is_float(tensor) or (fixed is not None and (fixed == np.round(fixed)).all()):
            continue
        if node is None or node.op_type not in _KEEP_WHOLE:
            open_ends.append(tensor)
        else:
            values += [operand for operand in given(node.inputs) if operand not in values]
    return open_ends


def masks_in_int8(node: ir.Node) -> bool:
    """Whether it hides scores with a fill that would set their range. A large gain is no fill."""
    if not fills_of(node, WIDE_IN_INT8).size or not ends_of_fill(node):
        return False
    factors = given(node.inputs) if node.op_type == "Mul" else []
    sources = [end for value in factors if not is_constant(value) for end in whole_unless(value)]
    return all(source.is_graph_input() and is_mask(source) for source in sources)

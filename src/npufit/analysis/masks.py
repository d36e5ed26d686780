"""Whether a graph uses an input as a mask. That shapes samples, and proves no value."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from npufit.analysis.indices import index_at
from npufit.analysis.integer_bounds import is_integer
from npufit.graph.queries import COMPARISONS, MEASURING, constant, given
from npufit.graph.work import VIEWS, value_count

_KEEP_VALUES = (*VIEWS, "Cast", "Expand", "Gather", "GatherND", "Slice", "Tile", "Transpose")
# A smaller factor scales a value, and does not hide it from a Softmax.
_HIDING = 1e3
_BEFORE_A_DIVISION = ("Add", "Clip", "Max")


def is_mask(value: ir.Value) -> bool:
    """Some use takes it for flags, and none takes it for other numbers."""
    if value.dtype is None or value.dtype == ir.DataType.BOOL:
        return value.dtype is not None
    signs = [_sign(value, *use) for use in final_uses(value)]
    return True in signs and False not in signs


def final_uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """The nodes that compute with its values, after any moves and casts to other numbers."""
    moved = [value]
    for tensor in moved:
        for node, place in tensor.uses():
            passes = node.op_type == "Concat" or (node.op_type in _KEEP_VALUES and not place)
            if passes and (node.outputs[0].dtype != ir.DataType.BOOL or node.op_type != "Cast"):
                moved += [node.outputs[0]] * (node.outputs[0] not in moved)
            elif node.op_type not in MEASURING:
                yield node, place


def _sign(start: ir.Value, node: ir.Node, place: int) -> bool | None:
    """For a mask, against one, or neither. Floats and bytes are more often data."""
    assert start.dtype is not None
    floats, operator = start.dtype.is_floating_point(), node.op_type
    wide = not floats and start.dtype.itemsize > 1
    if index := index_at(node, place):
        return index.widest[1] <= 1
    if operator == "Cast":
        return True
    if operator in ("CumSum", "ReduceSum"):
        return _divides(node.outputs[0]) or None
    if operator not in (*COMPARISONS, "Mul", "Sub"):
        return False
    other = given(node.inputs)[1 - place]
    fixed = constant(other)
    if operator == "Mul":
        # A product of integers is arithmetic, as in a hash.
        weighs = not floats and not is_integer(node.outputs[0])
        if fixed is not None:
            return weighs and _hides(node)
        return (weighs and (wide or value_count(start) < value_count(other))) or None
    if fixed is None or not np.isin(fixed, (0, 1)).all():
        return False
    if operator == "Sub":
        negates = not floats and place == 1
        return negates or any(_hides(user) for user, _ in final_uses(node.outputs[0])) or None
    return not floats or operator == "Equal" or None


def _hides(node: ir.Node) -> bool:
    factors = [fixed for fixed in map(constant, node.inputs) if fixed is not None and fixed.size]
    fills = node.op_type == "Cast" and node.outputs[0].dtype == ir.DataType.BOOL
    return fills or (node.op_type == "Mul" and any(np.abs(f).min() >= _HIDING for f in factors))


def _divides(count: ir.Value) -> bool:
    return any(
        (node.op_type, place) == ("Div", 1)
        or (node.op_type in _BEFORE_A_DIVISION and not place and _divides(node.outputs[0]))
        for node, place in final_uses(count)
    )

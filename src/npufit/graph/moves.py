"""Nodes that only move values, so that they can do the same to integers, scales or places."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_constant, need_shape
from npufit.graph.queries import (
    attribute,
    constant,
    given,
    made_by,
    name_of,
    operator_of,
    slice_ranges,
)
from npufit.graph.work import VIEWS
from npufit.tensors.spec import Array

# Those that take all their values from one tensor.
PICKS = (*VIEWS, "Gather", "Slice", "Split", "Transpose")
MOVES = (*PICKS, "Concat")
_MOST_VALUES = 1 << 24


def moved_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs whose values it moves; none if it computes."""
    if operator_of(node) not in MOVES:
        return []
    return given(node.inputs if node.op_type == "Concat" else node.inputs[:1])


def replay(
    nodes: Iterable[ir.Node], arrays: Mapping[ir.Value, Array], opset: int
) -> dict[ir.Value, Array]:
    """Runs moves on arrays of any type. `arrays` also holds the operands that are not constant."""
    from onnx.reference import ReferenceEvaluator

    known = dict(arrays)
    for node in nodes:
        feeds = {name_of(value): known.get(value, constant(value)) for value in given(node.inputs)}
        evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": opset})
        known |= zip(node.outputs, map(np.asarray, evaluator.run(None, feeds)), strict=True)
    return known


def picked(value: ir.Value) -> tuple[ir.Value, Array]:
    """The tensor that `value` is moved out of, and the place there of each of its values."""
    node, shape = made_by(value, *PICKS), need_shape(value)
    if node is None:
        need(math.prod(shape) <= _MOST_VALUES, "the tensor is too large")
        return value, np.arange(math.prod(shape)).reshape(shape)
    (source, places), axis = picked(given(node.inputs)[0]), attribute(node, "axis", 0)
    if node.op_type == "Transpose":
        places = places.transpose(attribute(node, "perm"))
    elif node.op_type == "Gather":
        places = places.take(need_constant(node.inputs[1]), axis)
    elif node.op_type == "Slice":
        places = places[np.ix_(*need(slice_ranges(node), "its bounds are not constant"))]
    elif node.op_type == "Split":
        ends = np.cumsum([need_shape(tensor)[axis] for tensor in node.outputs])
        places = np.split(places, ends[:-1], axis)[node.outputs.index(value)]
    return source, places.reshape(shape)

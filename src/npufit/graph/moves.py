"""Nodes that only move values, so that they can do the same to integers, scales or places."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from npufit.graph.queries import constant, given, name_of, operator_of
from npufit.graph.work import VIEWS
from npufit.tensors.spec import Array

MOVES = (*VIEWS, "Concat", "Gather", "Slice", "Split", "Transpose")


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

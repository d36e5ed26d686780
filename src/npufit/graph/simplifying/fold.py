"""Computing the nodes whose results do not depend on the model's inputs."""

import math

import numpy as np
import onnx_ir as ir

from npufit.graph.cut import copy_as_model
from npufit.graph.io import plain_session
from npufit.graph.queries import (
    MEASURING,
    RANDOM_OPERATORS,
    attribute,
    given,
    is_constant,
    schema_at,
    static_shape,
    subgraphs,
)
from npufit.graph.shapes import size_in_bytes
from npufit.tensors.spec import Array

# A model of 1 KB can describe a constant of 1 GB, so folding may add only this much.
MOST_GROWTH_A_NODE = 16 << 20
MOST_GROWTH_A_MODEL = 256 << 20
# Quantized weights stay quantized: a compiler reads its scales from these nodes.
_NEVER_FOLDED = RANDOM_OPERATORS | {"DequantizeLinear", "QuantizeLinear", "Dropout"}
# Their sizes show only when they run, but are bounded by their inputs'.
_BOUNDED = ("NonZero", "Unique", "Compress")


class Folder:
    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._room = MOST_GROWTH_A_MODEL

    def fold(self, node: ir.Node) -> list[Array] | None:
        """The node's outputs, if they are constant and small enough."""
        if node.op_type in MEASURING:
            return _measure(node)
        inputs = given(node.inputs)
        if node.op_type in _NEVER_FOLDED or list(subgraphs(node)):
            return None
        if not all(map(is_constant, inputs)) or not self._afford(node):
            return None
        return self._evaluate(node)

    def _afford(self, node: ir.Node) -> bool:
        outputs = given(node.outputs)
        if not all(isinstance(value.type, ir.TensorType) for value in outputs):
            return False
        sizes = [size_in_bytes(value) for value in outputs]
        if None in sizes:
            return node.op_type in _BOUNDED
        growth = sum(size or 0 for size in sizes)
        growth -= sum(size_in_bytes(value) or 0 for value in given(node.inputs))
        if growth > min(MOST_GROWTH_A_NODE, self._room):
            return False
        self._room -= max(growth, 0)
        return True

    def _evaluate(self, node: ir.Node) -> list[Array] | None:
        # The engine that gives the reference also folds, so that the two round alike.
        schema = schema_at(node.op_type, self._opset)
        if schema is None:
            return None
        outputs = given(node.outputs)
        single = copy_as_model([node], [], outputs, {"": max(schema.since_version, 7)})
        try:
            arrays: list[Array] = plain_session(single, threads=1).run(None, {})
        except Exception:  # no kernel for this type: the node stays
            return None
        faithful = all(
            value.dtype is not None and array.dtype == value.dtype.numpy()
            for value, array in zip(outputs, arrays, strict=True)
        )
        return arrays if faithful else None


def _measure(node: ir.Node) -> list[Array] | None:
    shape = static_shape(node.inputs[0])
    if shape is None:
        return None
    if node.op_type == "Size":
        return [np.array(math.prod(shape), np.int64)]
    return [np.array(shape[attribute(node, "start", 0) : attribute(node, "end")], np.int64)]

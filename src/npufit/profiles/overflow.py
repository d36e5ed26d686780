"""Tensors past fp16's largest number. A simulator that computes in fp32 does not show them."""

import numpy as np
import onnx_ir as ir

from npufit.analysis.fills import FP16_LARGEST
from npufit.analysis.ranges import Ranges
from npufit.codes import OVERFLOW
from npufit.graph.lineage import origins
from npufit.graph.queries import constant, given, name_of, operator_of
from npufit.results import Finding

# Attention masks add numbers below this on purpose, and any large one does as well.
_MASKING = -1e8
# Most trained weights are under 1. The first few tell their size.
_LOUD_WEIGHT, _WEIGHTS_SEEN = 16, 1024
_AMPLIFIERS = ("Cosh", "Exp", "Pow", "ReduceL2", "ReduceProd", "ReduceSumSquare", "Sinh")


def amplifies(node: ir.Node) -> bool:
    """Whether ordinary inputs can take it out of range."""
    if node.op_type in ("Gemm", "MatMul") and (weights := constant(node.inputs[1])) is not None:
        return bool(np.abs(weights.flat[:_WEIGHTS_SEEN]).max(initial=0) > _LOUD_WEIGHT)
    return node.op_type in _AMPLIFIERS or (node.op_type == "Mul" and len(set(node.inputs)) == 1)


def peak(value: ir.Value, ranges: Ranges) -> float:
    return max(map(abs, ranges.get(name_of(value), (0.0, 0.0))))


def overflow(node: ir.Node, ranges: Ranges) -> Finding | None:
    """Only at the node where values first leave the range."""
    reached = max((peak(value, ranges) for value in node.outputs), default=0.0)
    if node.op_type == "ReduceL2":  # the sum of the squares, before the root
        reached *= reached
    if not reached > FP16_LARGEST:
        return None
    for value in given(node.inputs):
        fixed = constant(value)
        if fixed is not None and fixed.size and fixed.min() <= _MASKING:
            return None
        if peak(value, ranges) > FP16_LARGEST and not value.is_graph_input():
            return None
        if value.producer() and value.dtype == ir.DataType.FLOAT and value.name not in ranges:
            return None  # a rule has made it since the samples ran
    what = "the sum of its squares" if node.op_type == "ReduceL2" else "it"
    message = f"{what} reaches {reached:,.0f} on the samples; fp16 ends at {FP16_LARGEST:,.0f}"
    return Finding(OVERFLOW, "risk", origins(node), message, None, operator_of(node), "onnxruntime")

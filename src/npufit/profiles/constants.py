"""Constants that a precision cannot hold. The graph alone shows them, with no sample."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from npufit.analysis.fills import FP16_LARGEST, KNOWN_FILL, WIDE_IN_INT8, fills_of, masks_in_int8
from npufit.analysis.floors import Floored, division, floored, is_variance
from npufit.analysis.weight_grid import offset_to_the_grid
from npufit.codes import HUGE_FILL, LOST_FLOOR, OFF_THE_GRID, WIDE_FILL
from npufit.graph.lineage import origins
from npufit.graph.queries import given, operator_of
from npufit.results import Finding

# fp16's steps near zero are 6e-8, so it holds a smaller number badly or not at all.
LEAST_FLOOR = 9e-7


def lost_constant(node: ir.Node, operators: Mapping[str, str]) -> Finding | None:
    """`operators` are the profile's."""
    if node.domain or not node.outputs or node.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    fills = fills_of(node)
    if (unknown := fills[np.abs(fills) < KNOWN_FILL]).size:
        message = (
            f"its constant {unknown[0]:.3g} is infinite in fp16, which ends at "
            f"{FP16_LARGEST:,.0f}, so a mask can give NaN"
        )
        return Finding(HUGE_FILL, "risk", origins(node), message, None, operator_of(node))
    operand = _guarded_operand(node)
    if operand is None or not 0 < operand.floor < LEAST_FLOOR:
        return None
    # A compiler makes one layer of that, with sums in a wider type. Edge samples check it.
    if is_variance(operand.base) and operators.get("LayerNormalization") == "npu":
        return None
    what = "the operand of the Log" if node.op_type == "Log" else "the divisor"
    message = (
        f"{operand.floor:.3g} keeps {what} away from zero, and is too small for fp16, so silence "
        "or padding gives NaN or a wrong number"
    )
    return Finding(LOST_FLOOR, "risk", origins(node), message, None, operator_of(node))


def wide_fill(node: ir.Node) -> Finding | None:
    if node.domain or not masks_in_int8(node):
        return None
    fill = fills_of(node, WIDE_IN_INT8)[0]
    message = f"its constant {fill:.3g} sets the range of the scores, so int8 rounds them away"
    return Finding(WIDE_FILL, "risk", origins(node), message, None, operator_of(node))


def off_the_grid(node: ir.Node) -> Finding | None:
    """For a chip whose weights have no zero point."""
    if node.domain or offset_to_the_grid(node) is None:
        return None
    message = "its weights are evenly spaced, and int8's steps miss them"
    return Finding(OFF_THE_GRID, "risk", origins(node), message, None, operator_of(node))


def _guarded_operand(node: ir.Node) -> Floored | None:
    if node.op_type == "Log":
        return floored(given(node.inputs)[0])
    parts = division(node)
    return parts[1] if parts else None

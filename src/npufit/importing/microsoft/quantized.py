"""Products with weights of a few bits."""

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_constant
from npufit.graph.edit import Draft
from npufit.graph.queries import attribute, input_at
from npufit.importing.microsoft.layers import Form, plus
from npufit.tensors.spec import Array


def _unpacked(packed: Array, rows: int, bits: int) -> Array:
    """The first value of a byte is in its lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.reshape((packed.reshape(rows, -1, 1) >> shifts) & (2**bits - 1), (rows, -1))


def _few_bits(new: Draft) -> ir.Value:
    node = new.node
    need(not input_at(node, 4), "its columns are in another order")
    inner, columns, block = (attribute(node, name) for name in ("K", "N", "block_size"))
    bits, scales = attribute(node, "bits", 4), need_constant(node.inputs[2]).reshape(columns, -1, 1)
    levels = _unpacked(need_constant(node.inputs[1]), columns, bits).reshape(columns, -1, block)
    zeros = np.full(scales.shape, 2 ** (bits - 1))
    if stored := input_at(node, 3):
        zeros = need_constant(stored)
        zeros = _unpacked(zeros, columns, bits) if zeros.dtype == np.uint8 else zeros
        zeros = zeros.reshape(columns, -1, 1)[:, : scales.shape[1]]
    weights = (levels.astype(scales.dtype) - zeros.astype(scales.dtype)) * scales
    matrix = np.ascontiguousarray(weights.reshape(columns, -1)[:, :inner].T)
    return plus(new, new.op("MatMul", node.inputs[0], matrix), input_at(node, 5))


FORMS: dict[str, Form] = {"MatMulNBits": _few_bits}

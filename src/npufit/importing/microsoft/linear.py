"""Operators on quantized tensors (the QOperator form), as floats between Q and DQ nodes."""

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_constant, need_rank
from npufit.graph.edit import Draft
from npufit.graph.queries import attribute, input_at
from npufit.importing.microsoft.layers import Form


def _real(new: Draft, place: int, axis: int = 0) -> ir.Value:
    """The input at `place`, which its scale and its zero point follow."""
    x, scale, zero = (input_at(new.node, place + step) for step in range(3))
    along = {"axis": axis} if need_constant(scale).size > 1 else {}
    return new.op("DequantizeLinear", x, scale, *[zero] * bool(zero), **along)


def _rounded(new: Draft, x: ir.Value, place: int) -> ir.Value:
    scale, zero = input_at(new.node, place), input_at(new.node, place + 1)
    first = next(
        value for value in new.node.inputs if value and value.dtype and value.dtype.is_integer()
    )
    assert first.dtype is not None
    return new.op("QuantizeLinear", x, scale, zero or np.zeros((), first.dtype.numpy()))


def _bias(new: Draft, place: int, factor: float = 1.0) -> list[ir.Value]:
    """Its scale is the product of the two operands' scales."""
    if (bias := input_at(new.node, place)) is None:
        return []
    one, other = (need_constant(new.node.inputs[index]) for index in (1, 4))
    scale = np.asarray(one * other * np.float32(factor))
    along = {"axis": need_rank(bias) - 1} if scale.size > 1 else {}
    return [new.op("DequantizeLinear", bias, scale, np.zeros(scale.shape, np.int32), **along)]


def _own(new: Draft) -> dict[str, ir.Attr]:
    need(not attribute(new.node, "channels_last"), "it has onnxruntime's own layout")
    return {n: a for n, a in new.node.attributes.items() if n not in ("channels_last", "opset")}


def _conv(new: Draft) -> ir.Value:
    return _rounded(
        new, new.op("Conv", _real(new, 0), _real(new, 3), *_bias(new, 8), **_own(new)), 6
    )


def _matmul(new: Draft) -> ir.Value:
    left, right = (need_rank(new.node.inputs[place]) for place in (0, 3))
    return _rounded(new, new.op("MatMul", _real(new, 0, left - 2), _real(new, 3, right - 1)), 6)


def _gemm(new: Draft) -> ir.Value:
    node = new.node
    operands = _real(new, 0), _real(new, 3, 1 - attribute(node, "transB", 0))
    made = new.op("Gemm", *operands, *_bias(new, 6, attribute(node, "alpha", 1.0)), **_own(new))
    return _rounded(new, made, 7) if input_at(node, 7) else made


def _of_operands(new: Draft) -> ir.Value:
    operator = new.node.op_type.removeprefix("QLinear")
    count = 2 if operator in ("Add", "Mul") else 1
    operands = [_real(new, 3 * place) for place in range(count)]
    return _rounded(new, new.op(operator, *operands, **_own(new)), 3 * count)


def _softmax(new: Draft) -> ir.Value:
    axis, rank = attribute(new.node, "axis", -1), need_rank(new.node.inputs[0])
    joins = attribute(new.node, "opset") < 13 and axis % rank != rank - 1
    x = _real(new, 0)
    made = new.op(
        "Softmax", new.op("Flatten", x, axis=axis) if joins else x, axis=1 if joins else axis
    )
    return _rounded(new, new.op("Reshape", made, new.op("Shape", x)) if joins else made, 3)


def _concat(new: Draft) -> ir.Value:
    parts = [_real(new, place) for place in range(2, len(new.node.inputs), 3)]
    return _rounded(new, new.op("Concat", *parts, **_own(new)), 0)


def _where(new: Draft) -> ir.Value:
    return _rounded(new, new.op("Where", new.node.inputs[0], _real(new, 1), _real(new, 4)), 7)


_PLAIN = ("Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid")
FORMS: dict[str, Form] = {
    **{f"QLinear{name}": _of_operands for name in _PLAIN},
    "QGemm": _gemm,
    "QLinearConcat": _concat,
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
}

"""The ATen nodes that old PyTorch exporters leave in a model, in standard operators."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import Declined, need, need_constant, need_rank, need_shape
from npufit.graph.edit import Draft
from npufit.graph.queries import attribute, input_at

_SAME_AS = {
    **{name.lower(): name for name in ("Abs", "Cos", "Erf", "Exp", "Log", "Mish", "Neg", "Relu")},
    **{name.lower(): name for name in ("HardSwish", "Reciprocal", "Sigmoid", "Sign", "Sin")},
    **{name.lower(): name for name in ("Sqrt", "Tanh")},
}
_OF_TWO = {"bmm": "MatMul", "matmul": "MatMul", "mm": "MatMul", "mul": "Mul", "type_as": "CastLike"}


class _Call:
    """Exporters give an argument as an attribute of its name, or as an input at its place."""

    def __init__(self, new: Draft) -> None:
        self.op, self.node = new.op, new.node
        self.x = self.tensor(0)

    def tensor(self, place: int) -> ir.Value:
        value = input_at(self.node, place)
        if value is None:
            raise Declined(f"it lacks its input {place}")
        return value

    def optional(self, place: int) -> ir.Value | None:
        value = input_at(self.node, place)
        return (
            None if value is None or (value.const_value and not value.const_value.size) else value
        )

    def argument(self, place: int, name: str, default: Any = None) -> Any:
        if (value := input_at(self.node, place)) is not None:
            default = need_constant(value).tolist()
        return attribute(self.node, name, default)

    def axes(self, place: int, name: str = "dim") -> list[int]:
        """All of them, where it names none."""
        listed = np.ravel(self.argument(place, name, [])).astype(int).tolist()
        return list(listed or range(need_rank(self.x)))


def expand_aten(new: Draft, name: str) -> ir.Value:
    call = _Call(new)
    if name in _SAME_AS:
        return new.op(_SAME_AS[name], call.x)
    if name in _OF_TWO:
        return new.op(_OF_TWO[name], call.x, call.tensor(1))
    if name not in _FORMS:
        raise Declined("npufit has no form for it")
    return _FORMS[name](call)


def _norm(call: _Call, power: float, first: int) -> ir.Value:
    axes, keep = call.axes(first), int(call.argument(first + 1, "keepdim", 0))
    named = {1: "ReduceL1", 2: "ReduceL2", math.inf: "ReduceMax", -math.inf: "ReduceMin"}
    if power in named:
        x = call.op("Abs", call.x) if math.isinf(power) else call.x
        return call.op(named[power], x, axes, keepdims=keep)
    need(power, "the norm of order 0 counts values")
    powers = call.op("Pow", call.op("Abs", call.x), float(power))
    return call.op("Pow", call.op("ReduceSum", powers, axes, keepdims=keep), 1 / power)


def _affine(call: _Call, x: ir.Value, first: int, shape: list[int] | None = None) -> ir.Value:
    for place, operator in ((first, "Mul"), (first + 1, "Add")):
        if (operand := call.optional(place)) is not None:
            x = call.op(operator, x, call.op("Reshape", operand, shape) if shape else operand)
    return x


def _normalised(call: _Call, x: ir.Value, axes: list[int], epsilon: float) -> ir.Value:
    centred = call.op("Sub", x, call.op("ReduceMean", x, axes))
    variance = call.op("ReduceMean", call.op("Mul", centred, centred), axes)
    return call.op("Div", centred, call.op("Sqrt", call.op("Add", variance, epsilon)))


def _layer_norm(call: _Call) -> ir.Value:
    listed = attribute(call.node, "normalized_shape")
    first = 1 if listed else 2
    rank = len(listed or np.ravel(need_constant(call.tensor(1))))
    x = _normalised(call, call.x, list(range(-rank, 0)), call.argument(first + 2, "eps", 1e-5))
    return _affine(call, x, first)


def _group_norm(call: _Call) -> ir.Value:
    listed = attribute(call.node, "num_groups")
    first, groups = (1, listed) if listed else (2, need_constant(call.tensor(1)).item())
    rows = call.op("Reshape", call.x, [0, groups, -1])
    rows = _normalised(call, rows, [2], call.argument(first + 2, "eps", 1e-5))
    x = call.op("Reshape", rows, call.op("Shape", call.x))
    x.shape = call.x.shape
    return _affine(call, x, first, [-1] + [1] * (need_rank(call.x) - 2))


def _gelu(call: _Call) -> ir.Value:
    op, x = call.op, call.x
    if attribute(call.node, "approximate", "none") == "none":
        step = op("Erf", op("Div", x, math.sqrt(2)))
    else:
        cubic = op("Add", x, op("Mul", op("Mul", op("Mul", x, x), x), 0.044715))
        step = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
    return op("Mul", op("Mul", x, op("Add", step, 1.0)), 0.5)


def _triangle(call: _Call, upper: int) -> ir.Value:
    return call.op(
        "Trilu", call.x, np.array(call.argument(1, "diagonal", 0), np.int64), upper=upper
    )


def _flip(call: _Call) -> ir.Value:
    axes = call.axes(1, "dims")
    back = [-1] * len(axes)
    return call.op("Slice", call.x, back, [np.iinfo(np.int64).min] * len(axes), axes, back)


def _adaptive_pool(call: _Call) -> ir.Value:
    extent, wanted = np.array(need_shape(call.x)[2:]), np.ravel(call.argument(1, "output_size"))
    need(not (extent % wanted).any(), "its windows have different sizes")
    window = (extent // wanted).tolist()
    return call.op("AveragePool", call.x, kernel_shape=window, strides=window)


def _index_select(call: _Call) -> ir.Value:
    listed = attribute(call.node, "dim")
    axis = need_constant(call.tensor(1)).item() if listed is None else listed
    return call.op("Gather", call.x, call.tensor(2 if listed is None else 1), axis=axis)


_FORMS: dict[str, Callable[[_Call], ir.Value]] = {
    "frobenius_norm": lambda call: _norm(call, 2, 1),
    "norm": lambda call: _norm(call, call.argument(1, "p", 2), 2),
    "linalg_vector_norm": lambda call: _norm(call, call.argument(1, "ord", 2), 2),
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "gelu": _gelu,
    "silu": lambda call: call.op("Mul", call.x, call.op("Sigmoid", call.x)),
    "hardsigmoid": lambda call: call.op("HardSigmoid", call.x, alpha=1 / 6, beta=0.5),
    "rsqrt": lambda call: call.op("Reciprocal", call.op("Sqrt", call.x)),
    "triu": lambda call: _triangle(call, 1),
    "tril": lambda call: _triangle(call, 0),
    "cumsum": lambda call: call.op("CumSum", call.x, np.array(call.axes(1)[0], np.int64)),
    "flip": _flip,
    "adaptive_avg_pool2d": _adaptive_pool,
    "embedding": lambda call: call.op("Gather", call.x, call.tensor(1)),
    "index_select": _index_select,
    "expand_as": lambda call: call.op("Expand", call.x, call.op("Shape", call.tensor(1))),
}

"""Operators that an opset lacks, written in ones that it has.

ONNX has bodies for some of these, but in spellings that compilers do not recognise and fuse.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from npufit.model.edit import Draft
from npufit.model.graph import attribute, given
from npufit.model.opsets.resize import legacy_resize
from npufit.model.opsets.step import need_shape


def _gelu(new: Draft) -> ir.Value:
    x = new.node.inputs[0]
    if attribute(new.node, "approximate") == "tanh":
        cubic = new.op("Add", x, new.op("Mul", new.op("Pow", x, 3.0), 0.044715))
        gate = new.op("Tanh", new.op("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        # With Mul by 1/sqrt(2) in the place of Div, Rockchip leaves Erf on the CPU.
        gate = new.op("Erf", new.op("Div", x, math.sqrt(2)))
    return new.op("Mul", new.op("Mul", x, new.op("Add", gate, 1.0)), 0.5)


def _group_normalization(new: Draft) -> ir.Value:
    x, scale, bias = given(new.node.inputs)
    groups, shape = attribute(new.node, "num_groups"), need_shape(x)
    epsilon = attribute(new.node, "epsilon", 1e-5)
    grouped = new.op("Reshape", x, [shape[0], groups, -1])
    if need_shape(scale) == (groups,):  # opset 18 has one scale a group
        normal = new.op("InstanceNormalization", grouped, scale, bias, epsilon=epsilon)
        return new.op("Reshape", normal, shape)
    ones = np.ones(groups, (x.dtype or ir.DataType.FLOAT).numpy())
    normal = new.op("InstanceNormalization", grouped, ones, ones * 0, epsilon=epsilon)
    by_channel = [-1] + [1] * (len(shape) - 2)
    scaled = new.op("Mul", new.op("Reshape", normal, shape), new.op("Reshape", scale, by_channel))
    return new.op("Add", scaled, new.op("Reshape", bias, by_channel))


def _upsample(new: Draft) -> ir.Value:
    scales = attribute(new.node, "scales")
    return legacy_resize(new, new.node.inputs[1] if scales is None else np.array(scales, "float32"))


def _scatter(new: Draft) -> ir.Value:
    return new.op("ScatterElements", *new.node.inputs, axis=attribute(new.node, "axis", 0))


def _expm1(new: Draft) -> ir.Value:
    # Exp(x) - 1 would cancel to nothing for small x.
    x = new.node.inputs[0]
    half = new.op("Tanh", new.op("Mul", x, 0.5))
    return new.op("Mul", half, new.op("Add", new.op("Exp", x), 1.0))


def _log1p(new: Draft) -> ir.Value:
    # Log(1 + x) would lose a small x, for which the series is exact within rounding.
    x = new.node.inputs[0]
    tail = new.op("Mul", x, new.op("Sub", new.op("Div", x, 3.0), 0.5))
    series = new.op("Mul", x, new.op("Add", tail, 1.0))
    small = new.op("Less", new.op("Abs", x), 0.01)
    return new.op("Where", small, series, new.op("Log", new.op("Add", x, 1.0)))


EXPANSIONS: dict[str, Callable[[Draft], ir.Value]] = {
    "Expm1": _expm1,
    "Gelu": _gelu,
    "GroupNormalization": _group_normalization,
    "Log1p": _log1p,
    "Scatter": _scatter,
    "Upsample": _upsample,
}

"""Operators that an opset lacks, written in ones that it has.

ONNX has bodies for some of these, but in spellings that compilers do not recognise and fuse.
"""

import math

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need_rank, need_shape
from npufit.graph.edit import Draft
from npufit.graph.opsets.attention import attention
from npufit.graph.opsets.einsum import einsum
from npufit.graph.opsets.grid_sample import grid_sample
from npufit.graph.opsets.step import Form
from npufit.graph.queries import attribute, constant, given, input_at, static_shape


def _gelu(new: Draft) -> ir.Value:
    by_tanh = attribute(new.node, "approximate") == "tanh"
    return gelu(new, given(new.node.inputs)[0], by_tanh=by_tanh)


def gelu(new: Draft, x: ir.Value, *, by_tanh: bool) -> ir.Value:
    if by_tanh:
        cubic = new.op("Add", x, new.op("Mul", new.op("Pow", x, 3.0), 0.044715))
        gate = new.op("Tanh", new.op("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        # With Mul by 1/sqrt(2) in the place of Div, some compilers leave Erf on the CPU.
        gate = new.op("Erf", new.op("Div", x, math.sqrt(2)))
    return new.op("Mul", new.op("Mul", x, new.op("Add", gate, 1.0)), 0.5)


def _group_normalization(new: Draft) -> ir.Value | None:
    x, scale, bias = given(new.node.inputs)
    groups, shape = attribute(new.node, "num_groups"), static_shape(x)
    if shape is None:
        return None
    epsilon = attribute(new.node, "epsilon", 1e-5)
    grouped = new.op("Reshape", x, [shape[0], groups, -1])
    if static_shape(scale) == (groups,):  # opset 18 has one scale a group
        normal = new.op("InstanceNormalization", grouped, scale, bias, epsilon=epsilon)
        return new.op("Reshape", normal, shape)
    ones = np.ones(groups, (x.dtype or ir.DataType.FLOAT).numpy())
    normal = new.op("InstanceNormalization", grouped, ones, ones * 0, epsilon=epsilon)
    by_channel = [-1] + [1] * (len(shape) - 2)
    scaled = new.op("Mul", new.op("Reshape", normal, shape), new.op("Reshape", scale, by_channel))
    return new.op("Add", scaled, new.op("Reshape", bias, by_channel))


def _layer_normalization(new: Draft) -> ir.Value | None:
    """As PyTorch spells it for old opsets, which is the form that compilers know."""
    x, scale, *bias = given(new.node.inputs)
    if len(given(new.node.outputs)) > 1:
        return None
    rank = need_rank(x)
    axes = list(range(attribute(new.node, "axis", -1) % rank - rank, 0))
    halves = x.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    wide = new.op("Cast", x, to=ir.DataType.FLOAT) if halves else x
    centred = new.op("Sub", wide, new.op("ReduceMean", wide, axes))
    variance = new.op("ReduceMean", new.op("Pow", centred, 2.0), axes)
    spread = new.op("Sqrt", new.op("Add", variance, attribute(new.node, "epsilon", 1e-5)))
    scaled = new.op("Mul", new.op("Cast", new.op("Div", centred, spread), to=x.dtype), scale)
    return new.op("Add", scaled, *bias) if bias else scaled


def hard_swish(new: Draft) -> ir.Value:
    x = new.node.inputs[0]
    return new.op("Mul", x, new.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))


def _triangle(new: Draft) -> ir.Value:
    x, diagonal = given(new.node.inputs)[0], input_at(new.node, 1)
    rows, columns = need_shape(x)[-2:]
    offsets = np.arange(columns) - np.arange(rows)[:, None]
    dropped = new.op(
        "Less" if attribute(new.node, "upper", 1) else "Greater",
        new.constant(offsets),
        diagonal or 0,
    )
    if x.dtype == ir.DataType.BOOL:
        return new.op("And", x, new.op("Not", dropped))
    return new.op("Where", dropped, 0, x)


def _affine_grid(new: Draft) -> ir.Value | None:
    theta, size = new.node.inputs[0], constant(new.node.inputs[1])
    if theta is None or theta.dtype is None or size is None:
        return None
    batch, _, *extent = size.tolist()
    if attribute(new.node, "align_corners"):
        axes = [np.linspace(-1, 1, count) for count in extent]
    else:
        axes = [(2 * np.arange(count) + 1) / count - 1 for count in extent]
    places = [*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(extent)]
    base = np.stack(places).reshape(len(places), -1).astype(theta.dtype.numpy())
    points = new.op("Transpose", new.op("MatMul", theta, base), perm=[0, 2, 1])
    return new.op("Reshape", points, [batch, *extent, len(extent)])


def _tensor_scatter(new: Draft) -> ir.Value | None:
    cache, update, *start = given(new.node.inputs)
    shape, whole = static_shape(update), static_shape(cache)
    if shape is None or whole is None:
        return None
    axis = attribute(new.node, "axis", -2) % len(shape)
    places = new.constant(np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1)))
    if start:
        places = new.op("Add", places, new.op("Reshape", start[0], [-1] + [1] * (len(shape) - 1)))
    if attribute(new.node, "mode") == "circular":
        places = new.op("Mod", places, whole[axis])
    return new.op("ScatterElements", cache, new.op("Expand", places, shape), update, axis=axis)


def _cumulative_product(new: Draft) -> ir.Value | None:
    """By doubling: after step k, each place holds the product of the 2**k places up to it."""
    x, along = new.node.inputs[0], constant(new.node.inputs[1])
    shape = static_shape(x)
    if x is None or x.dtype is None or shape is None or along is None:
        return None
    axis, dtype = int(along.item()) % len(shape), x.dtype.numpy()
    length, reverse = shape[axis], attribute(new.node, "reverse")

    def shifted(value: ir.Value, by: int) -> ir.Value:
        ones = np.ones((*shape[:axis], by, *shape[axis + 1 :]), dtype)
        if reverse:
            return new.op("Concat", new.op("Slice", value, [by], [length], [axis]), ones, axis=axis)
        return new.op("Concat", ones, new.op("Slice", value, [0], [length - by], [axis]), axis=axis)

    x = shifted(x, 1) if attribute(new.node, "exclusive") else x
    for step in range((length - 1).bit_length()):
        x = new.op("Mul", x, shifted(x, 2**step))
    return x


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


# Each is valid at any opset from 18 on. One that returns None leaves the node to ONNX's body.
EXPANSIONS: dict[str, Form] = {
    "AffineGrid": _affine_grid,
    "Attention": attention,
    "CumProd": _cumulative_product,
    "Einsum": einsum,
    "Expm1": _expm1,
    "Gelu": _gelu,
    "GridSample": grid_sample,
    "GroupNormalization": _group_normalization,
    "HardSwish": hard_swish,
    "LayerNormalization": _layer_normalization,
    "Log1p": _log1p,
    "TensorScatter": _tensor_scatter,
    "Trilu": _triangle,
}

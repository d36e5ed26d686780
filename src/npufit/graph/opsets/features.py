"""What operators learnt between opsets 12 and 19, written without it, in the spelling of 19."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_constant, need_pads, need_rank, need_shape
from npufit.graph.edit import Draft
from npufit.graph.opsets.step import REDUCTIONS, Form
from npufit.graph.queries import attribute, constant, given, input_at, static_shape

_LAST = np.iinfo(np.int64).max


def _others(node: ir.Node, *names: str) -> dict[str, ir.Attr]:
    return {name: attr for name, attr in node.attributes.items() if name not in names}


def _last_index(new: Draft) -> ir.Value | None:
    node, x = new.node, new.node.inputs[0]
    if not attribute(node, "select_last_index"):
        return None
    axis = attribute(node, "axis", 0)
    flipped = new.op("Slice", x, [-1], [-_LAST], [axis], [-1])
    first = new.op(node.op_type, flipped, **_others(node, "select_last_index"))
    length = new.op("Gather", new.op("Shape", x), np.array(axis))
    return new.op("Sub", new.op("Sub", length, 1), first)


def _batched_gather(new: Draft) -> ir.Value | None:
    """Each index gains the place of its batch."""
    data, indices = given(new.node.inputs)
    if not (count := attribute(new.node, "batch_dims")):
        return None
    places = np.moveaxis(np.indices(need_shape(indices)[:-1])[:count], 0, -1)
    return new.op("GatherND", data, new.op("Concat", places.copy(), indices, axis=-1))


def _dropout(new: Draft) -> list[ir.Value] | None:
    x, training = given(new.node.inputs)[0], input_at(new.node, 2)
    if training is not None and need_constant(training) and constant(new.node.inputs[1]) != 0:
        return None
    mask = new.op("Expand", np.array(True), new.op("Shape", x))
    return [x, mask][: len(given(new.node.outputs))]


def _softmax(new: Draft) -> ir.Value | None:
    """Before 13 it ran over all axes from `axis` on, so its own has to be the last."""
    node, x = new.node, given(new.node.inputs)[0]
    if (axis := attribute(node, "axis", -1)) == -1:
        return None
    perm = list(range(need_rank(x)))
    if all(size == 1 for size in (x.shape or ())[axis:][1:]):
        return None
    perm[axis], perm[-1] = perm[-1], perm[axis]
    moved = new.op(node.op_type, new.op("Transpose", x, perm=perm), axis=-1)
    return new.op("Transpose", moved, perm=perm)


def _per_channel(new: Draft) -> ir.Value | None:
    node, (x, scale, *zero) = new.node, given(new.node.inputs)
    if math.prod(need_shape(scale)) == 1:
        return None
    axis = attribute(node, "axis", 1) % need_rank(x)
    along = [-1] + [1] * (need_rank(x) - axis - 1)
    scale = new.op("Reshape", scale, along)
    zero = [new.op("Cast", new.op("Reshape", value, along), to=scale.dtype) for value in zero]
    if node.op_type == "DequantizeLinear":
        steps = new.op("Cast", x, to=scale.dtype)
        return new.op("Mul", new.op("Sub", steps, *zero) if zero else steps, scale)
    dtype = node.outputs[0].dtype or ir.DataType.UINT8
    need(dtype.is_integer(), "before opset 19 it gives integers only")
    steps = new.op("Round", new.op("Div", x, scale))
    steps = new.op("Add", steps, *zero) if zero else steps
    return new.op("Cast", new.op("Clip", steps, float(dtype.min), float(dtype.max)), to=dtype)


def _no_axes(new: Draft) -> ir.Value | None:
    """A reduction over nothing still takes its squares or logarithms."""
    node, axes = new.node, input_at(new.node, 1)
    if not attribute(node, "noop_with_empty_axes") or (axes and need_constant(axes).size):
        return None
    return new.op(node.op_type, new.op("Unsqueeze", node.inputs[0], [0]), [0], keepdims=0)


def _part_of_shape(new: Draft) -> ir.Value | None:
    start, end = attribute(new.node, "start", 0), attribute(new.node, "end", _LAST)
    if (start, end) == (0, _LAST) and "end" not in new.node.attributes:
        return None
    return new.op("Slice", new.op("Shape", new.node.inputs[0]), [start], [end])


def _pad_axes(new: Draft) -> ir.Value | None:
    node = new.node
    if input_at(node, 3) is None:
        return None
    return new.op("Pad", node.inputs[0], need_pads(node).ravel(), node.inputs[2], **node.attributes)


def _resize_axes(new: Draft) -> ir.Value | None:
    node, x = new.node, given(new.node.inputs)[0]
    policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
    if "axes" not in node.attributes and policy == "stretch":
        return None
    rank = need_rank(x)
    axes = list(attribute(node, "axes", range(rank)))

    def listed(index: int) -> bool:
        return input_at(node, index) is not None and static_shape(node.inputs[index]) != (0,)

    roi, scales, sizes = None, np.ones(rank, np.float32), None
    if listed(1):
        roi = np.array([[0] * rank, [1] * rank], np.float32)
        roi[:, axes] = need_constant(node.inputs[1]).reshape(2, -1)
        roi = roi.ravel()
    if listed(2):
        scales[axes] = need_constant(node.inputs[2])
    elif policy == "stretch":
        sizes = np.array(need_shape(x))
        sizes[axes] = need_constant(node.inputs[3])
    else:
        old = np.array(need_shape(x), np.float32)
        ratios = need_constant(node.inputs[3]) / old[axes]
        scales[axes] = ratios.min() if policy == "not_larger" else ratios.max()
        same = (np.floor(old * scales) == np.floor(old * scales + 0.5)).all()
        need(same, "its size rounds up, which before opset 18 a scale cannot do")
    own = _others(node, "axes", "keep_aspect_ratio_policy")
    return new.op("Resize", x, roi, scales if sizes is None else None, sizes, **own)


def _mixed_power(new: Draft) -> ir.Value | None:
    base, exponent = given(new.node.inputs)
    if base.dtype is None or (base.dtype == exponent.dtype and base.dtype.is_floating_point()):
        return None
    common = base.dtype if base.dtype.is_floating_point() else ir.DataType.DOUBLE
    power = new.op("Pow", *(new.op("Cast", value, to=common) for value in (base, exponent)))
    return new.op("Cast", power, to=base.dtype)


def _integer_bounds(new: Draft) -> ir.Value | None:
    """Max, Min, Clip and Relu took floats only, and no float holds every int64."""
    node, result = new.node, given(new.node.inputs)[0]
    dtype = result.dtype
    if dtype is None or not dtype.is_integer():
        return None
    need(dtype != ir.DataType.UINT64, "at that opset it does not take uint64")
    bounds: dict[str, list[tuple[str, ir.Value | None]]] = {
        "Clip": [("Less", input_at(node, 1)), ("Greater", input_at(node, 2))],
        "Relu": [("Less", new.constant(np.zeros((), dtype.numpy())))],
        "Max": [("Less", value) for value in node.inputs[1:]],
        "Min": [("Greater", value) for value in node.inputs[1:]],
    }
    result = new.op("Cast", result, to=ir.DataType.INT64)
    for beyond, bound in bounds[node.op_type]:
        if bound is not None:
            wide = new.op("Cast", bound, to=ir.DataType.INT64)
            result = new.op("Where", new.op(beyond, result, wide), wide, result)
    return new.op("Cast", result, to=dtype)


def _small_integers(wide: ir.DataType, *operands: int) -> Form:
    """The operands at these places were not booleans or integers under 32 bits."""

    def form(new: Draft) -> ir.Value | None:
        node, dtype = new.node, given(new.node.inputs)[0].dtype
        small = dtype and not dtype.is_floating_point() and dtype.bitwidth < 32
        if not small or len(given(node.outputs)) > 1:
            return None
        inputs = [
            new.op("Cast", value, to=wide) if value and place in operands else value
            for place, value in enumerate(node.inputs)
        ]
        return new.op("Cast", new.op(node.op_type, *inputs, **node.attributes), to=dtype)

    return form


def _boolean_pad(new: Draft) -> ir.Value | Sequence[ir.Value] | None:
    boolean = given(new.node.inputs)[0].dtype == ir.DataType.BOOL
    return _small_integers(ir.DataType.FLOAT, 0, 2)(new) if boolean else None


# By the opset that brought the feature.
FEATURES: dict[tuple[str, int], Form] = {
    ("ArgMax", 12): _last_index,
    ("ArgMin", 12): _last_index,
    ("Dropout", 12): _dropout,
    ("GatherND", 12): _batched_gather,
    ("Pow", 12): _mixed_power,
    ("DequantizeLinear", 13): _per_channel,
    ("QuantizeLinear", 13): _per_channel,
    ("Pad", 13): _boolean_pad,
    ("ReduceSum", 13): _no_axes,
    ("Relu", 14): _integer_bounds,
    ("Shape", 15): _part_of_shape,
    ("Pad", 18): _pad_axes,
    ("Resize", 18): _resize_axes,
    **{(name, 12): _integer_bounds for name in ("Clip", "Max", "Min")},
    **{
        (name, 12): _small_integers(ir.DataType.FLOAT, 0)
        for name in ("MaxPool", "ReduceMax", "ReduceMin")
    },
    **{(name, 13): _softmax for name in ("Softmax", "LogSoftmax", "Hardmax")},
    **{
        (name, 14): _small_integers(ir.DataType.INT32, 0, 1)
        for name in ("Add", "Div", "Mul", "Sub")
    },
    **{(name, 18): _no_axes for name in REDUCTIONS},
}

"""Steps that take a node back under an opset, up to 19, at which only its spelling changed."""

import numpy as np
import onnx_ir as ir

from npufit.graph.axes import axes_of
from npufit.graph.declined import Declined, need, need_constant, need_shape
from npufit.graph.edit import Draft
from npufit.graph.opsets.step import REDUCTIONS, Step, drop
from npufit.graph.queries import attribute, constant, given, input_at, set_attribute, set_input


def _to_attribute(name: str) -> Step:
    """The second input was an attribute."""

    def step(new: Draft) -> None:
        listed = input_at(new.node, 1)
        if listed is not None and (values := need_constant(listed)).size:
            set_attribute(new.node, name, [int(number) for number in values.ravel()])
        new.node.resize_inputs(1)
        new.node.attributes.pop("noop_with_empty_axes", None)  # `features` has dealt with it

    return step


def _split_18(new: Draft) -> None:
    node, x = new.node, given(new.node.inputs)[0]
    if node.attributes.pop("num_outputs", None) is None:
        return
    axis, count = attribute(node, "axis", 0), len(node.outputs)
    length = None if x.shape is None else x.shape[axis]
    if not isinstance(length, int):
        raise Declined("older opsets need the size of the axis that it splits; pin it with --shape")
    size = -(-length // count)
    set_input(node, 1, new.constant([*[size] * (count - 1), length - size * (count - 1)]))


def _reshape_14(new: Draft) -> None:
    """With allowzero, a 0 in the shape is a size. Only an empty tensor can be given one."""
    node, x = new.node, given(new.node.inputs)[0]
    if node.attributes.pop("allowzero", ir.AttrInt64("", 0)).value:
        need(0 not in (x.shape or ()), "before opset 14 it cannot reshape an empty tensor")


def _resize_13(new: Draft) -> None:
    for index in (1, 2):  # these were required, and empty when unused
        if input_at(new.node, index) is None:
            set_input(new.node, index, new.constant(np.zeros(0, np.float32)))


def _softmax_13(new: Draft) -> None:
    """`features` has left no long axis behind its own, so the old meaning is the same."""
    shape, axis = given(new.node.inputs)[0].shape, attribute(new.node, "axis", -1)
    set_attribute(new.node, "axis", axis % len(shape) if shape else axis)


def _roi_align_16(new: Draft) -> None:
    node = new.node
    if attribute(node, "coordinate_transformation_mode", "half_pixel") == "half_pixel":
        scale, boxes = attribute(node, "spatial_scale", 1.0), constant(node.inputs[1])
        if boxes is None or ((boxes[:, 2:] - boxes[:, :2]) * scale < 1).any():
            raise Declined("before opset 16 it widens boxes under one pixel; export aligned=False")
        set_input(node, 1, new.constant((boxes - 0.5 / scale).astype(boxes.dtype)))
    node.attributes.pop("coordinate_transformation_mode", None)


def _pad_19(new: Draft) -> None:
    need(attribute(new.node, "mode") != "wrap", "before opset 19 it has no mode wrap")


def _resize_19(new: Draft) -> None:
    mode = attribute(new.node, "coordinate_transformation_mode")
    need(mode != "half_pixel_symmetric", f"before opset 19 it has no {mode}")


def _reduction_axes(new: Draft) -> None:
    """Counted from 0 and in order, the only spelling in which older compilers know a pool."""
    axes = axes_of(new.node)
    _to_attribute("axes")(new)
    if axes and "axes" in new.node.attributes:
        set_attribute(new.node, "axes", list(axes))


def _scatter_18(new: Draft) -> None:
    reduction = attribute(new.node, "reduction")
    need(reduction not in ("max", "min"), f"before opset 18 it has no reduction by the {reduction}")


def _undilated(new: Draft) -> None:
    if set(attribute(new.node, "dilations", ())) <= {1}:
        new.node.attributes.pop("dilations", None)


def _per_tensor_13(new: Draft) -> None:
    """`features` has written out those with a scale for each channel."""
    need(need_shape(new.node.inputs[1]) in ((), (1,)), "before opset 13 it has one scale")
    new.node.attributes.pop("axis", None)


def _dropout_12(new: Draft) -> None:
    raise Declined("it is in training mode, or its mask is used")


RESPELL: dict[tuple[str, int], Step] = {
    ("Dropout", 12): _dropout_12,
    ("DequantizeLinear", 13): _per_tensor_13,
    ("QuantizeLinear", 13): _per_tensor_13,
    ("Resize", 13): _resize_13,
    ("Split", 13): _to_attribute("split"),
    ("Reshape", 14): _reshape_14,
    ("RoiAlign", 16): _roi_align_16,
    ("LpPool", 18): _undilated,
    ("ScatterElements", 18): _scatter_18,
    ("ScatterND", 18): _scatter_18,
    ("Split", 18): _split_18,
    ("AveragePool", 19): _undilated,
    ("Pad", 19): _pad_19,
    ("Resize", 19): _resize_19,
    # It applies to float8 only, a type that came with it.
    **{(name, 19): drop("saturate") for name in ("Cast", "QuantizeLinear")},
    **{(name, 13): _softmax_13 for name in ("Softmax", "LogSoftmax", "Hardmax")},
    **{(name, 13): _to_attribute("axes") for name in ("Squeeze", "Unsqueeze")},
    ("ReduceSum", 13): _reduction_axes,
    **{(name, 18): _reduction_axes for name in REDUCTIONS},
}

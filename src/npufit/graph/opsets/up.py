"""Steps that carry a node over the opset, up to 19, at which its operator changed."""

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import Declined
from npufit.graph.edit import Draft
from npufit.graph.opsets.step import REDUCTIONS, Step, drop
from npufit.graph.queries import attribute, constant, given, input_at, set_attribute, set_input


def _to_inputs(*names: str) -> Step:
    """Attributes that became inputs, in this order after the data."""

    def step(new: Draft) -> None:
        data = given(new.node.inputs)[0]
        for index, name in enumerate(names, start=1):
            if name in new.node.attributes:
                value = new.node.attributes.pop(name).value
                if isinstance(value, float):
                    array = np.array(value).astype((data.dtype or ir.DataType.FLOAT).numpy())
                else:
                    array = np.array(value, np.int64, ndmin=1)
                set_input(new.node, index, new.constant(array))

    return step


def _softmax_13(new: Draft) -> ir.Value | None:
    """Before 13 it ran over all axes from `axis` on, as one."""
    node, x = new.node, given(new.node.inputs)[0]
    axis = attribute(node, "axis", 1)
    if axis == -1 or (x.shape is not None and all(size == 1 for size in x.shape[axis:][1:])):
        set_attribute(node, "axis", axis)
        return None
    flat = new.op(node.op_type, new.op("Flatten", x, axis=axis), axis=-1)
    return new.op("Reshape", flat, new.op("Shape", x))


def _split_18(new: Draft) -> None:
    if input_at(new.node, 1) is None:
        set_attribute(new.node, "num_outputs", len(new.node.outputs))


def _first_resize(new: Draft) -> ir.Value:
    """Upsample and the first Resize, whose way of sampling later opsets must spell out."""
    listed = attribute(new.node, "scales")
    scales = new.node.inputs[1] if listed is None else new.constant(np.array(listed, np.float32))
    mode = attribute(new.node, "mode", "nearest")
    factors = constant(scales)
    rounding = "floor"
    # The old nearest mode rounds down when it enlarges, and up when it shrinks.
    if mode == "nearest" and factors is not None and factors.min() < 1:
        if factors.max() > 1:
            raise Declined("it enlarges one axis and shrinks another, with the old rounding")
        rounding = "ceil"
    return new.op(
        "Resize",
        new.node.inputs[0],
        None,
        scales,
        mode="linear" if mode == "bilinear" else mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode=rounding,
    )


def _scatter_11(new: Draft) -> ir.Value:
    return new.op("ScatterElements", *new.node.inputs, axis=attribute(new.node, "axis", 0))


def _resize_13(new: Draft) -> None:
    if attribute(new.node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise Declined("later opsets have no tf_half_pixel_for_nn")
    for index in (1, 2):  # these were required, so exporters passed empty tensors
        value = input_at(new.node, index)
        if value is not None and value.const_value is not None and value.const_value.size == 0:
            new.node.replace_input_with(index, None)


def _roi_align_16(new: Draft) -> None:
    set_attribute(new.node, "coordinate_transformation_mode", "output_half_pixel")


def _scan_9(new: Draft) -> None:
    raise Declined("Scan of opset 8 has a batch axis that later ones lack")


UP: dict[tuple[str, int], Step] = {
    ("Scan", 9): _scan_9,
    ("Slice", 10): _to_inputs("starts", "ends", "axes"),
    ("TopK", 10): _to_inputs("k"),
    ("Upsample", 10): _first_resize,
    ("Clip", 11): _to_inputs("min", "max"),
    ("Pad", 11): _to_inputs("pads", "value"),
    ("Resize", 11): _first_resize,
    ("Scatter", 11): _scatter_11,
    ("Dropout", 12): drop("ratio"),
    ("Resize", 13): _resize_13,
    ("Split", 13): _to_inputs("split"),
    ("RoiAlign", 16): _roi_align_16,
    ("Split", 18): _split_18,
    **{(name, 13): _softmax_13 for name in ("Softmax", "LogSoftmax", "Hardmax")},
    **{(name, 13): _to_inputs("axes") for name in ("ReduceSum", "Squeeze", "Unsqueeze")},
    **{(name, 18): _to_inputs("axes") for name in REDUCTIONS},
}

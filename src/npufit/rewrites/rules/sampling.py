"""Interpolation as matrix products. onnxruntime supplies the weights, so every mode is exact."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from npufit.model.cut import excerpt
from npufit.model.declined import Declined, need, need_constant, need_shape
from npufit.model.graph import attribute, constant, given, input_at, is_constant
from npufit.model.io import to_proto
from npufit.model.opsets.convert import WORKING_OPSET
from npufit.rewrites.attempt import MOST_NEW_WEIGHTS, Attempt
from npufit.rewrites.rule import rule
from npufit.rewrites.rules.movement import along_axis
from npufit.tensors.spec import Array


@rule("NF549", "Resize", "resizes the volume as two images")
def resize_volume(new: Attempt) -> ir.Value:
    """A Resize of three axes works on height and width with the depth among the channels, and
    then on the depth with height and width as one axis."""
    node, old, sizes = new.node, need_shape(new.x), new.output_shape
    need(len(old) == 5 and old[:2] == sizes[:2], "it resizes no volume")
    need(all(n % o == 0 for o, n in zip(old, sizes, strict=True)), "its factors are not whole")
    need(attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize", "it crops")
    policy = "keep_aspect_ratio_policy"
    own = {name: each for name, each in node.attributes.items() if name not in ("axes", policy)}
    (batch, channels, depth), area, x = old[:3], sizes[3] * sizes[4], new.x
    for before, after in (
        ([batch, channels * depth, *old[3:]], [batch, channels * depth, *sizes[3:]]),
        ([batch, channels, depth, area], [batch, channels, sizes[2], area]),
    ):
        if before != after:
            x = new.op("Resize", new.reshape(x, before), None, None, after, **own)
    return new.reshape(x, sizes)


@rule("NF550", "Resize", "interpolates each axis with a matrix product")
def resize_as_products(new: Attempt) -> ir.Value:
    """Resize is linear and works axis by axis, so its answer to an identity matrix is the matrix
    that does the same. This holds for align_corners, fractional scales and cubic mode alike."""
    node, x = new.node, new.x
    need(attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize", "it crops")
    need(all(map(is_constant, given(node.inputs[1:]))), "its scales are not constant")
    old, sizes = need_shape(x), new.output_shape
    scales = constant(input_at(node, 2))
    factors = np.ones(len(old), np.float32)
    if scales is not None and scales.size:
        factors[list(attribute(node, "axes", range(len(old))))] = scales
    own = {name: each for name, each in node.attributes.items() if name != "axes"}
    for axis in reversed(range(len(old))):
        if old[axis] == sizes[axis] and factors[axis] == 1:
            continue
        need(old[axis] * max(old[axis], sizes[axis]) <= MOST_NEW_WEIGHTS, "the axis is too long")
        by_scale = (np.array([1, 1, 1, factors[axis]], np.float32),) if factors[axis] != 1 else ()
        size = by_scale or (None, np.array([1, old[axis], 1, sizes[axis]]))
        basis = np.eye(old[axis], dtype=np.float32)[None, :, None]
        x = along_axis(new, x, axis, _response("Resize", [basis, None, *size], own)[0, :, 0])
    return x


@rule("NF551", "GridSample", "samples with a matrix product")
def grid_sample_as_product(new: Attempt) -> ir.Value:
    """With a constant grid, each output pixel is a fixed mix of the input's pixels."""
    grid = need_constant(new.node.inputs[1]).astype(np.float32)
    batch, channels, height, width = need_shape(new.x)
    pixels = height * width
    need((grid == grid[:1]).all(), "each image has a grid of its own")
    need(pixels * max(pixels, grid[0].size // 2) <= MOST_NEW_WEIGHTS, "the image is too large")
    basis = np.eye(pixels, dtype=np.float32).reshape(1, pixels, height, width)
    mix = _response("GridSample", [basis, grid[:1]], new.node.attributes).reshape(pixels, -1)
    rows = new.reshape(new.x, [batch, channels, pixels])
    return new.reshape(new.op("MatMul", rows, new.weights(mix)), new.output_shape)


def _response(
    operator: str, arrays: Sequence[Array | None], attributes: Mapping[str, ir.Attr]
) -> Array:
    from npufit.runtime.onnxruntime_executor import open_session

    inputs = [
        None if array is None else ir.val(f"c{index}", const_value=ir.tensor(array))
        for index, array in enumerate(arrays)
    ]
    node = ir.node(operator, inputs, attributes, outputs=[ir.val("y", ir.DataType.FLOAT)])
    model = to_proto(excerpt([node], [], node.outputs, {"": WORKING_OPSET})).SerializeToString()
    try:
        return np.asarray(open_session(model, optimise=False, threads=1).run(None, {})[0])
    except Exception as error:  # its errors share no base class
        raise Declined("onnxruntime does not compute it") from error

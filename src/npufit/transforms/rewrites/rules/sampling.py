"""Interpolation as matrix products. onnxruntime supplies the weights, so every mode is exact."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from npufit.graph.cut import copy_as_model
from npufit.graph.declined import Declined, need, need_constant, need_shape
from npufit.graph.io import plain_session
from npufit.graph.opsets.convert import WORKING_OPSET
from npufit.graph.queries import attribute, constant, given, input_at, is_constant
from npufit.tensors.spec import Array
from npufit.transforms.rewrites.attempt import MOST_NEW_WEIGHTS, Attempt
from npufit.transforms.rewrites.rule import rule
from npufit.transforms.rewrites.rules.movement import along_axis

# A chip swaps the channels and the height of an image up to this area.
_LARGEST_PLANE, _MOST_TAPS = 8192, 4
# Past this length, a product with all pixels of a row takes longer than moving them many times.
_LONGEST_PRODUCT = 768
_MOST_WEIGHED = 1 << 23


@rule("NF549", "Resize", "resizes the volume as two images")
def resize_volume(new: Attempt) -> ir.Value:
    """A Resize of three axes works on height and width with the depth among the channels, and
    then on the depth with height and width as one axis."""
    node, old, sizes = new.node, need_shape(new.x), new.output_shape
    need(len(old) == 5 and old[:2] == sizes[:2], "it resizes no volume")
    need(all(n % o == 0 for o, n in zip(old, sizes, strict=True)), "its factors are not whole")
    need(attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize", "it crops")
    policy = "keep_aspect_ratio_policy"
    own = {name: attr for name, attr in node.attributes.items() if name not in ("axes", policy)}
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
    x = new.x
    if not _is_large(new):
        for axis, matrix in _interpolations(new):
            x = along_axis(new, x, axis, matrix)
        return x
    need(max(need_shape(x)[2:]) <= _LONGEST_PRODUCT, "Gathers take less time")
    matrices = dict(_interpolations(new))
    # A chip makes the width the channels at any size. Three such turns bring the image back.
    for axis in (3, 2, 1):
        x = new.op("Transpose", x, perm=[0, 3, 1, 2])
        x = along_axis(new, x, 1, matrices[axis]) if axis in matrices else x
    return x


@rule("NF554", "Resize", "interpolates each axis with Gathers")
def resize_as_gathers(new: Attempt) -> ir.Value:
    """For a large image, where NF550 does not fit or has over 768 pixels to weigh. Each output
    pixel mixes a few neighbours, so each of those is one Gather and one Mul."""
    x = new.x
    need(_is_large(new), "matrix products take fewer layers")
    for axis, matrix in _interpolations(new):
        taps = np.count_nonzero(matrix, axis=0).max()
        need(0 < taps <= _MOST_TAPS, "it mixes too many pixels")
        terms, along = [], [-1 if place == axis else 1 for place in range(4)]
        for places in np.argsort(matrix == 0, axis=0, kind="stable")[:taps]:
            weights = new.weights(matrix[places, np.arange(len(places))].reshape(along))
            terms.append(new.op("Mul", new.op("Gather", x, places, axis=axis), weights))
        x = new.chain("Add", terms)
    return x


def _is_large(new: Attempt) -> bool:
    old, sizes = need_shape(new.x), new.output_shape
    if len(old) != 4 or old[:2] != sizes[:2]:
        return False
    return max(old[1], old[2], sizes[2]) * sizes[3] > _LARGEST_PLANE


def _interpolations(new: Attempt) -> Iterator[tuple[int, Array]]:
    """Each axis that changes, from the last, with its matrix of [old length, new length]."""
    node = new.node
    need(attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize", "it crops")
    need(all(map(is_constant, given(node.inputs[1:]))), "its scales are not constant")
    old, sizes = need_shape(new.x), new.output_shape
    scales = constant(input_at(node, 2))
    factors = np.ones(len(old), np.float32)
    if scales is not None and scales.size:
        factors[list(attribute(node, "axes", range(len(old))))] = scales
    own = {name: attr for name, attr in node.attributes.items() if name != "axes"}
    for axis in reversed(range(len(old))):
        if old[axis] == sizes[axis] and factors[axis] == 1:
            continue
        need(old[axis] * max(old[axis], sizes[axis]) <= MOST_NEW_WEIGHTS, "the axis is too long")
        by_scale = (np.array([1, 1, 1, factors[axis]], np.float32),) if factors[axis] != 1 else ()
        size = by_scale or (None, np.array([1, old[axis], 1, sizes[axis]]))
        basis = np.eye(old[axis], dtype=np.float32)[None, :, None]
        yield axis, _response("Resize", [basis, None, *size], own)[0, :, 0]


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


@rule("NF557", "GridSample", "weighs every pixel by its distance to the grid")
def grid_sample_by_distance(new: Attempt) -> ir.Value:
    """For a bilinear sample with a grid from the data, as in deformable attention. A pixel's weight
    is relu(1 - distance) along each axis, so a MatMul takes the place of the lookup."""
    node, grid = new.node, new.floats(given(new.node.inputs)[1])
    padding = attribute(node, "padding_mode", "zeros")
    need(attribute(node, "mode", "bilinear") == "bilinear", "it is not bilinear")
    need(padding != "reflection" and not is_constant(grid), "it reflects, or its grid is constant")
    batch, channels, height, width = need_shape(new.x)
    points = math.prod(new.output_shape[2:])
    across = min(channels, width)
    fits = max(batch * points, height, across) * height * across <= _MOST_WEIGHED
    need(fits, "the image is too large")
    pairs = new.op("Transpose", new.reshape(grid, [batch, points, 1, 2]), perm=[0, 3, 2, 1])
    nearness = []
    for axis, size in enumerate((width, height)):
        half = (size - 1) / 2 if attribute(node, "align_corners") else size / 2
        place = new.slice(pairs, 1, axis, axis + 1)
        if padding == "border" and half:
            place = new.op("Clip", place, -(size - 1) / 2 / half, (size - 1) / 2 / half)
        # One channel for each column or row holds the distance to it.
        scales = new.weights(np.full((size, 1, 1, 1), half))
        offsets = new.weights((size - 1) / 2 - np.arange(size))
        distance = new.op("Abs", new.op("Conv", place, scales, offsets, kernel_shape=[1, 1]))
        nearness.append(new.op("Relu", new.op("Add", new.negated(distance), 1.0)))
    weigh = _row_by_row if channels < width else _all_pixels
    return new.reshape(weigh(new, *nearness), new.output_shape)


def _all_pixels(new: Attempt, to_columns: ir.Value, to_rows: ir.Value) -> ir.Value:
    batch, channels, height, width = need_shape(new.x)
    by_column = along_axis(new, to_columns, 1, np.tile(np.eye(width), height))
    by_row = along_axis(new, to_rows, 1, np.eye(height).repeat(width, axis=1))
    weights = new.reshape(new.op("Mul", by_column, by_row), [batch, height * width, -1])
    return new.op("MatMul", new.reshape(new.x, [batch, channels, height * width]), weights)


def _row_by_row(new: Attempt, to_columns: ir.Value, to_rows: ir.Value) -> ir.Value:
    """Each row is sampled first, which leaves fewer values where the channels are few."""
    batch, channels, height, width = need_shape(new.x)
    rows = new.reshape(new.x, [batch, channels * height, width])
    sampled = new.op("MatMul", rows, new.reshape(to_columns, [batch, width, -1]))
    weights = along_axis(new, to_rows, 1, np.tile(np.eye(height), channels))
    terms = new.op("Mul", new.reshape(sampled, need_shape(weights)), weights)
    return along_axis(new, terms, 1, np.eye(channels).repeat(height, axis=0))


def _response(
    operator: str, arrays: Sequence[Array | None], attributes: Mapping[str, ir.Attr]
) -> Array:
    inputs = [
        None if array is None else ir.val(f"c{index}", const_value=ir.tensor(array))
        for index, array in enumerate(arrays)
    ]
    node = ir.node(operator, inputs, attributes, outputs=[ir.val("y", ir.DataType.FLOAT)])
    model = copy_as_model([node], [], node.outputs, {"": WORKING_OPSET})
    try:
        return np.asarray(plain_session(model, threads=1).run(None, {})[0])
    except Exception as error:  # its errors share no base class
        raise Declined("onnxruntime does not compute it") from error

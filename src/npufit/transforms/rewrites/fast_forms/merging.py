"""Neighbouring tokens that are joined into one, as between the stages of a Swin transformer."""

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_shape
from npufit.graph.queries import attribute, given, is_float, made_by, read_by
from npufit.profiles.cost import CostModel
from npufit.transforms.rewrites.attempt import MOST_NEW_WEIGHTS, Attempt
from npufit.transforms.rewrites.fast_forms.convolution import Convolution
from npufit.transforms.rewrites.fast_forms.family import Site, Variant, family

# Of [batch, rows, rows in a patch, columns, columns in a patch, channels].
_OUTER_AXES, _PATCH_AXES = [0, 1, 3], [2, 4, 5]


def _find(node: ir.Node, cost: CostModel) -> Site:
    """Only the compiler knows whether it moves the first Reshape to the CPU, so it is asked."""
    nodes, conv = _merging(node)
    return Site(nodes, cost.estimate(nodes, nodes[:1]).seconds, {(): conv.seconds(cost)})


def _merging(transpose: ir.Node) -> tuple[list[ir.Node], Convolution]:
    """Its three nodes, and the Conv that does the same."""
    order, data = list(attribute(transpose, "perm", ())), given(transpose.inputs)[0]
    need(len(order) == 6 and order[:3] == _OUTER_AXES and is_float(data), "it gathers no patches")
    before = need(made_by(data, "Reshape"), "no Reshape is before it")
    after = need(read_by(transpose.outputs[0], "Reshape"), "no Reshape follows")
    batch, rows, height, columns, width, channels = need_shape(data)
    filters, patch = height * width * channels, (height, width)
    need(need_shape(after.outputs[0])[-1] == filters, "a patch does not become one token")
    need(filters * filters <= MOST_NEW_WEIGHTS, "it has too many channels")
    conv = Convolution(batch, channels, filters, patch, patch, (rows, columns))
    return [before, transpose, after], conv


@family("NF726", "Transpose", "joins the tokens of each patch with a Conv, for speed", _find)
def merged_by_conv(new: Attempt, variant: Variant) -> dict[ir.Value, ir.Value]:
    """A Transpose of six axes takes several layers, and some may run on the CPU. A strided Conv
    whose filters each hold a single one makes the same copy in one. It is made only where the
    compiler's figures favour it."""
    (before, _, after), conv = _merging(new.node)
    sides = (size * step for size, step in zip(conv.extent, conv.strides, strict=True))
    image = new.reshape(given(before.inputs)[0], [conv.batch, *sides, conv.channels])
    order = [_PATCH_AXES.index(axis) for axis in attribute(new.node, "perm")[3:]]
    places = np.arange(conv.filters).reshape(conv.channels, *conv.kernel).transpose(1, 2, 0)
    ones = new.weights(np.eye(conv.filters, dtype=bool)[places.transpose(order).ravel()])
    inputs = (
        new.op("Transpose", image, perm=[0, 3, 1, 2]),
        ones.reshape(len(ones), -1, *conv.kernel),
    )
    joined = new.op("Conv", *inputs, kernel_shape=conv.kernel, strides=conv.strides)
    tokens = new.op("Transpose", joined, perm=[0, 2, 3, 1])
    return {after.outputs[0]: new.reshape(tokens, need_shape(after.outputs[0]))}

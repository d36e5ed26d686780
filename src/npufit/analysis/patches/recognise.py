"""TensorFlow's operator, a Conv with an identity kernel, and PyTorch's Gathers, each as a view."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from npufit.analysis.patches.strided import Factor, Strided, factorize, offsets
from npufit.graph.declined import Declined, need, need_constant, need_shape
from npufit.graph.queries import (
    attribute,
    constant,
    given,
    input_at,
    made_by,
    operator_of,
    sole_consumer,
    static_shape,
)
from npufit.graph.sliding_window import geometry, same_pads
from npufit.graph.work import VIEWS
from npufit.tensors.spec import Array

TENSORFLOW_PATCHES = "tensorflow.ExtractImagePatches"
_MOVES = (*VIEWS, "Gather", "Transpose")


def view_of(node: ir.Node) -> Strided:
    """The output of a node that extracts windows, with the Gathers and the Pad before it."""
    if operator_of(node) == TENSORFLOW_PATCHES:
        return _tensorflow(node)
    if node.op_type == "Conv":
        return _identity_conv(node)
    need(operator_of(node) == "Gather", "it extracts no windows")
    source = given(node.inputs)[0]
    with suppress(Declined):
        if sole_consumer(source) and (before := made_by(source, "Gather", "Pad")):
            return _moved(_padded(before) if before.op_type == "Pad" else view_of(before), node)
    return _moved(Strided.of(source), node)


def followed(node: ir.Node) -> Iterator[tuple[ir.Value, Strided]]:
    """`view_of(node)`, and then of each later tensor that only moves its values."""
    value, view = node.outputs[0], view_of(node)
    with suppress(Declined):
        while True:
            yield value, view
            after = sole_consumer(value)
            if after is None or operator_of(after) not in _MOVES or after.inputs[0] is not value:
                return
            value, view = after.outputs[0], _moved(view, after)


def _moved(view: Strided, node: ir.Node) -> Strided:
    if node.op_type == "Gather":
        axis = attribute(node, "axis", 0) % max(len(view.axes), 1)
        return view.gathered(axis, need_constant(node.inputs[1]).astype(np.int64))
    if node.op_type == "Transpose":
        return view.transposed(attribute(node, "perm", range(len(view.axes))[::-1]))
    return view.reshaped(need_shape(node.outputs[0]))


def _padded(pad: ir.Node) -> Strided:
    source, fill = given(pad.inputs)[0], input_at(pad, 2)
    widths = attribute(pad, "pads") or need_constant(input_at(pad, 1)).tolist()
    zeros = (fill is None or not need_constant(fill).any()) and not attribute(pad, "value")
    need(zeros and attribute(pad, "mode", "constant") == "constant", "it pads with other values")
    rank = len(need_shape(source))
    need(input_at(pad, 3) is None and min(widths) >= 0, "it crops, or pads chosen axes")
    return Strided.of(source, zip(widths[:rank], widths[rank:], strict=True))


def _tensorflow(node: ir.Node) -> Strided:
    source = given(node.inputs)[0]
    batch, *extent, channels = need_shape(source)
    kernel, strides, rates = (attribute(node, name)[1:3] for name in ("ksizes", "strides", "rates"))
    pads = [0] * 4
    if attribute(node, "padding") == "SAME":
        pads = same_pads(extent, kernel, strides, rates, "SAME_UPPER")
    view = Strided.of(source, [(0, 0), (pads[0], pads[2]), (pads[1], pads[3]), (0, 0)])
    places, window = [], []
    for axis, size, stride, rate in zip((1, 2), kernel, strides, rates, strict=True):
        count = (view.padded_shape[axis] - (size - 1) * rate - 1) // stride + 1
        need(count > 0, "the window is larger than the image")
        places.append((Factor(count, axis, stride),))
        window.append(Factor(size, axis, rate))
    return replace(view, axes=((Factor(batch, 0, 1),), *places, (*window, Factor(channels, 3, 1))))


def _identity_conv(node: ir.Node) -> Strided:
    source, weights = given(node.inputs)[:2]
    bias, (count, *window) = input_at(node, 2), need_shape(weights)
    need(bias is None or not need_constant(bias).any(), "it has a bias")
    picks = np.stack(np.unravel_index(_picks(weights), window), axis=1)
    strides, dilations, pads = geometry(node, window[1:])
    picks[:, 0] += np.arange(count) // (count // attribute(node, "group", 1)) * window[0]
    picks[:, 1:] *= dilations
    rank = len(strides)
    view = Strided.of(source, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    first, factors = factorize(picks, range(1, rank + 2))
    extent = need_shape(node.outputs[0])[2:]
    places = ((Factor(n, 2 + axis, strides[axis]),) for axis, n in enumerate(extent))
    return replace(view, starts=(0, *first), axes=(view.axes[0], factors, *places))


def _picks(weights: ir.Value) -> Array:
    """For each filter, the flat place of its one 1."""
    if (array := constant(weights)) is not None:
        rows = array.reshape(len(array), -1)
        ones = np.count_nonzero(rows) == len(rows) and (rows.max(axis=1) == 1).all()
        need(ones, "its kernel is no identity")
        return np.asarray(rows.argmax(axis=1))
    filters, *window = _eye_view(weights).axes
    inner = [factor for factors in window for factor in factors]
    sides = [{factor.axis for factor in factors} for factors in (filters, inner)]
    need(sides in ([{0}, {1}], [{1}, {0}]), "its kernel mixes the rows and columns of an identity")
    return np.asarray(np.argsort(offsets(inner))[offsets(filters)])


def _eye_view(value: ir.Value) -> Strided:
    """tf2onnx computes its kernel from EyeLike, and it is never built here."""
    if (eye := made_by(value, "EyeLike")) and not attribute(eye, "k"):
        need(len({*need_shape(value)}) == 1, "the identity is not square")
        return Strided.of(value)
    move = need(made_by(value, *VIEWS, "Transpose"), "its kernel is no identity")
    return _moved(_eye_view(given(move.inputs)[0]), move)


def has_unbuilt_kernel(node: ir.Node) -> bool:
    """Whether it is a Conv by an identity that is too large to fold into a constant."""
    weights = input_at(node, 1)
    if operator_of(node) != "Conv" or constant(weights) is not None or not static_shape(weights):
        return False
    with suppress(Declined):
        return bool(view_of(node))
    return False

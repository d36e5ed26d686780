"""The nodes that the kernels can compute, each with the elementwise nodes after it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from npufit.backends.int8_sums import LARGEST_PAIR, channel_axis
from npufit.backends.tvm.kernels.epilogue import Epilogue, bytes_of, float_constant, followers
from npufit.backends.tvm.machine import Machine
from npufit.graph.declined import Declined, need, need_constant, need_shape
from npufit.graph.queries import attribute, constant, given, input_at, made_by, operator_of
from npufit.graph.sliding_window import geometry
from npufit.tensors.spec import Array

# A row of a depthwise window is unrolled.
_WIDEST_WINDOW = 16
# More products of bytes can overflow 32 bits.
_LONGEST_SUM = 1 << 16
_POOLS = ("AveragePool", "MaxPool")


@dataclass(frozen=True)
class Window:
    """Each pair is down and across. The padding is that before the image."""

    size: tuple[int, ...] = (1, 1)
    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)

    def start(self, output: Any, axis: int) -> Any:
        """The first row or column that one of the output reads. It may be in the padding."""
        return output * self.strides[axis] - self.padding[axis]

    def span(self, outputs: Any, axis: int) -> Any:
        """The rows or columns of the padded input that so many of the output read."""
        return (outputs - 1) * self.strides[axis] + (self.size[axis] - 1) * self.dilations[axis] + 1


@dataclass(frozen=True)
class Layer:
    # The node with the weights, and its followers.
    nodes: list[ir.Node]
    # In float32 or uint8.
    input: ir.Value
    window: Window
    # By the window's row, column and input channel; then by output channel. None for a MaxPool.
    weights: Array | None
    epilogue: Epilogue
    kind: Literal["product", "depthwise", "maximum"] = "product"
    # The byte that stands for zero.
    zero: float = 0

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def is_depthwise(self) -> bool:
        return self.kind != "product"

    @property
    def is_image(self) -> bool:
        return self.epilogue.axis == 1

    def sizes(self, value: ir.Value) -> tuple[int, int, int, int]:
        """The images, height, width and channels of its input or its output."""
        shape = need_shape(value)
        if self.is_image:
            return shape[0], shape[2], shape[3], shape[1]
        return 1, prod(shape[:-1]), 1, shape[-1]


def find_layers(graph: ir.Graph, machine: Machine) -> Iterator[Layer]:
    places, taken = {node: place for place, node in enumerate(graph)}, set[ir.Node]()
    for node in graph:
        with suppress(Declined):
            layer = _layer(node, machine)
            after = followers(node.outputs[0], layer.epilogue.axis, places, taken)
            for follower in after:
                layer.epilogue.add(follower)
            taken.update(after)
            yield replace(layer, nodes=[node, *after])


def _layer(node: ir.Node, machine: Machine) -> Layer:
    operator = operator_of(node)
    need(operator in ("Conv", "Gemm", "MatMul", *_POOLS), "it has no kernel")
    x, (result, *more) = given(node.inputs)[0], given(node.outputs)
    shape, is_image = need_shape(result), operator not in ("Gemm", "MatMul")
    need(x.dtype == ir.DataType.FLOAT and float_constant(x) is None, "its input is no float data")
    need(not more and prod(shape) and prod(need_shape(x)), "it is empty, or gives indices")
    need(len(shape) == 4 or (shape and not is_image), "it is no image")
    epilogue = Epilogue(shape, 1 if is_image else -1)
    if operator in _POOLS:
        return _pool(node, epilogue)
    weights, bias = float_constant(node.inputs[1]), float_constant(input_at(node, 2))
    if weights is None or (bias is None and given([input_at(node, 2)])):
        raise Declined("its weights are no constants")
    bias = np.zeros(1) if bias is None else bias if is_image else epilogue.by_channel(bias)
    plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    need(is_image or (weights.ndim == 2 and plain and not attribute(node, "transA")), "no matrix")
    window, groups = _window(node, weights.shape[2:]), attribute(node, "group", 1)
    if groups > 1:
        need(groups == len(weights) == need_shape(x)[1], "its groups have several channels")
        return _depthwise(node, window, _matrix(node, weights), bias, epilogue)
    with suppress(Declined):
        return _in_bytes(node, window, bias, epilogue, machine)
    epilogue.add_row(bias)
    epilogue.results[result] = epilogue.step("sums")
    return Layer([node], x, window, _matrix(node, weights), epilogue)


def _window(node: ir.Node, size: tuple[int, ...]) -> Window:
    if not size:
        return Window()
    strides, dilations, pads = geometry(node, size)
    return Window(size, tuple(strides), tuple(dilations), tuple(pads[:2]))


def _matrix(node: ir.Node, weights: Array) -> Array:
    if node.op_type == "Conv":
        return weights.transpose(2, 3, 1, 0).reshape(-1, len(weights))
    return weights.T if attribute(node, "transB") else weights


def _pool(node: ir.Node, epilogue: Epilogue) -> Layer:
    window = _window(node, tuple(attribute(node, "kernel_shape")))
    if node.op_type == "MaxPool":
        return _depthwise(node, window, None, np.array(np.finfo(np.float32).min), epilogue)
    padded = any(geometry(node, window.size)[2]) and not attribute(node, "count_include_pad")
    need(not padded and not attribute(node, "ceil_mode"), "its windows have unlike counts")
    weights = np.full((prod(window.size), epilogue.shape[1]), 1 / prod(window.size), np.float32)
    return _depthwise(node, window, weights, np.zeros(1), epilogue)


def _depthwise(
    node: ir.Node, window: Window, weights: Array | None, first: Array, epilogue: Epilogue
) -> Layer:
    """Always in floats, as its few products for each value would not pay for packing bytes."""
    need(window.size[1] <= _WIDEST_WINDOW, "its window is too wide")
    epilogue.add_row(first)
    epilogue.results[node.outputs[0]] = epilogue.step("sums")
    source = given(node.inputs)[0]
    if stored := bytes_of(source):
        source, scale, zero = stored
        epilogue.add_row(zero)
        epilogue.add_row(scale)
    kind: Literal["maximum", "depthwise"] = "maximum" if weights is None else "depthwise"
    return Layer([node], source, window, weights, epilogue, kind)


def _in_bytes(
    node: ir.Node, window: Window, bias: Array, epilogue: Epilogue, machine: Machine
) -> Layer:
    stored, source = bytes_of(given(node.inputs)[0]), made_by(node.inputs[1], "DequantizeLinear")
    if not (stored and source and machine.int8):
        raise Declined("it is in floats")
    (x, scale, zero), (integers, scales) = stored, map(need_constant, source.inputs[:2])
    zeros, axis = constant(input_at(source, 2)), attribute(source, "axis", 1) % integers.ndim
    need(integers.dtype == np.int8 and not np.any(zeros), "its weights have a zero point")
    need(scales.size == 1 or (scales.ndim == 1 and axis == channel_axis(node)), "other scales")
    weights = _matrix(node, integers)
    weights = np.pad(weights, [(0, -len(weights) % 4), (0, 0)])
    pairs = np.abs(weights[::2].astype(np.int16) + weights[1::2]).max()
    need(len(weights) <= _LONGEST_SUM, "a sum would overflow")
    need(machine.int8 != "pairs" or pairs <= LARGEST_PAIR, "a sum would saturate")
    offset = (128 if machine.is_arm else 0) - int(zero)
    epilogue.table.append(offset * weights.sum(axis=0, dtype=np.int32))
    operands = epilogue.step("sums"), epilogue.row(scale * scales.ravel()), epilogue.row(bias)
    epilogue.results[node.outputs[0]] = epilogue.step("scaled sums", *operands)
    return Layer([node], x, window, weights, epilogue, zero=zero)

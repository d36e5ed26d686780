"""How a small change of any tensor moves the outputs: one pass backwards through a graph."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from npufit.graph.queries import (
    MEASURING,
    attribute,
    constant,
    given,
    operator_of,
    reads,
    slice_ranges,
)
from npufit.graph.section import live_nodes
from npufit.graph.sliding_window import geometry_at
from npufit.graph.stepwise import Stepper
from npufit.graph.work import ELEMENTWISE, VIEWS
from npufit.runtime.onnxruntime_executor import open_session
from npufit.tensors.spec import Array
from npufit.tensors.typical_error import rms

# Each value of their results is a copy of one value of an input.
_COPYING = (
    *("DepthToSpace", "Expand", "Gather", "GatherElements", "GatherND", "Pad", "ScatterND"),
    *("Slice", "SpaceToDepth", "Split", "Tile", "Trilu"),
)
# Steps are flat nearly everywhere, but on average they follow their input.
_FOLLOWING = (*VIEWS, "Cast", "Ceil", "Floor", "Round")
_BLIND = (*MEASURING, "IsInf", "IsNaN")
# A slope is measured over this share of a value.
_NUDGE = 2**-7


class Gradients:
    """Where it has no rule for a node, the node is taken to pass relative noise on unchanged."""

    def __init__(self, model: ir.Model) -> None:
        self._stepper, self._nodes = Stepper(model), live_nodes(model.graph)
        self._opset = model.opset_imports[""]
        self._inputs = [*model.graph.inputs]
        self._random = np.random.default_rng(0)
        self.live = [*self._inputs, *(v for node in self._nodes for v in given(node.outputs))]

    def backwards(
        self, tensors: Mapping[ir.Value, Array], seeds: Mapping[ir.Value, Array]
    ) -> Iterator[tuple[ir.Value, Array]]:
        """For each tensor, the last first: the gradient of the sum of outputs times `seeds`."""
        pending = dict(seeds)
        for node in reversed(self._nodes):
            after = [pending.pop(value, None) for value in node.outputs]
            yield from ((v, g) for v, g in zip(node.outputs, after, strict=True) if g is not None)
            decides = any(v in tensors and not _is_float(tensors[v]) for v in node.outputs)
            if node.op_type in _BLIND or not (decides or any(g is not None for g in after)):
                continue
            with np.errstate(all="ignore"):
                for value, gradient in self._through(node, after, tensors):
                    gradient = _summed_to(gradient, tensors[value].shape)
                    if not np.isfinite(gradient.sum()):
                        gradient = np.nan_to_num(gradient, posinf=0, neginf=0)
                    pending[value] = pending[value] + gradient if value in pending else gradient
        yield from ((value, pending[value]) for value in self._inputs if value in pending)

    def _through(
        self, node: ir.Node, after: Sequence[Array | None], tensors: Mapping[ir.Value, Array]
    ) -> Iterator[tuple[ir.Value, Array]]:
        operator, gradient = operator_of(node), after[0]
        data = [v for v in dict.fromkeys(reads(node)) if _is_float(tensors.get(v))]
        data = [value for value in data if tensors[value].size]
        operands: list[Any] = [tensors.get(v, constant(v)) if v else None for v in node.inputs]
        known = all(a is not None for v, a in zip(node.inputs, operands, strict=True) if v)
        if (
            operator == "Slice"
            and gradient is not None
            and (ranges := slice_ranges(node))
            and all(r.step > 0 for r in ranges)
        ):
            whole = np.zeros(operands[0].shape, np.float32)  # the common case, many times faster
            whole[tuple(slice(r.start, r.stop, r.step) for r in ranges)] = gradient
            yield from ((value, whole) for value in data)
        elif operator in _COPYING and known and any(g is not None for g in after):
            yield from ((value, self._of_copies(node, value, after, tensors)) for value in data)
        elif gradient is None or not known:
            yield from self._as_noise(node, data, after, tensors)
        elif operator in _FOLLOWING:
            yield from ((value, gradient.reshape(tensors[value].shape)) for value in data)
        elif operator in _BY_OPERAND:
            rule = _BY_OPERAND[operator]
            places = [(place, v) for place, v in enumerate(node.inputs) if v and v in data]
            yield from ((value, rule(node, gradient, operands, place)) for place, value in places)
        elif operator in ELEMENTWISE or operator == "BatchNormalization":
            yield from ((value, gradient * self._slope(node, value, tensors)) for value in data)
        elif operator in _OF_DATA and data == [node.inputs[0]]:
            yield data[0], _OF_DATA[operator](node, gradient, operands, tensors[node.outputs[0]])
        elif operator == "Softmax" and data:
            result = tensors[node.outputs[0]]
            axis = attribute(node, "axis", -1 if self._opset >= 13 else 1)
            axes = axis if self._opset >= 13 else tuple(range(axis % result.ndim, result.ndim))
            yield data[0], result * (gradient - (gradient * result).sum(axes, keepdims=True))
        else:
            yield from self._as_noise(node, data, after, tensors)

    def _slope(self, node: ir.Node, value: ir.Value, tensors: Mapping[ir.Value, Array]) -> Array:
        array = tensors[value]
        sizes = np.abs(array)
        nudge = (sizes + (np.median(sizes.ravel()[::61]) / 8 + 1e-20)) * np.float32(_NUDGE)
        nudge = nudge.astype(array.dtype, copy=False)
        operands = {operand: tensors[operand] for operand in reads(node) if operand in tensors}
        moved = self._stepper.evaluate(node, operands | {value: np.asarray(array + nudge)})
        return np.asarray((moved[node.outputs[0]] - tensors[node.outputs[0]]) / nudge)

    def _of_copies(
        self,
        node: ir.Node,
        value: ir.Value,
        after: Sequence[Array | None],
        tensors: Mapping[ir.Value, Array],
    ) -> Array:
        """The node copies each value's number, which shows where that value goes."""
        array = tensors[value]
        operands = {v: tensors.get(v, constant(v)) for v in reads(node)}
        operands = {v: np.zeros_like(a) if _is_float(a) else a for v, a in operands.items()}
        operands[value] = np.arange(1, array.size + 1, dtype=array.dtype).reshape(array.shape)
        copies, total = self._stepper.evaluate(node, operands), np.zeros(array.size + 1)
        for output, gradient in zip(node.outputs, after, strict=True):
            if gradient is not None:
                places = np.clip(copies[output].ravel().astype(np.int64), 0, array.size)
                total += np.bincount(places, gradient.ravel(), len(total))
        return total[1:].astype(np.float32).reshape(array.shape)

    def _as_noise(
        self,
        node: ir.Node,
        data: Sequence[ir.Value],
        after: Sequence[Array | None],
        tensors: Mapping[ir.Value, Array],
    ) -> Iterator[tuple[ir.Value, Array]]:
        """What becomes an integer counts as much as an output."""
        pairs = [(g, tensors[v]) for v, g in zip(node.outputs, after, strict=True) if g is not None]
        weight = sum(g.size * (rms(g) * rms(result)) ** 2 for g, result in pairs) if pairs else 1
        for value in data:
            array = tensors[value]
            size = np.sqrt(weight / array.size) / (rms(array) or 1)
            yield value, self._random.standard_normal(array.shape, np.float32) * np.float32(size)


def _is_float(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f"


def _summed_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Broadcasting copies a value, so its gradient is the sum of the copies'."""
    if gradient.shape != shape:
        whole = np.broadcast_shapes(gradient.shape, shape)
        padded = (1,) * (len(whole) - len(shape)) + shape
        axes = tuple(axis for axis, size in enumerate(padded) if size != whole[axis])
        gradient = np.broadcast_to(gradient, whole).sum(axes).reshape(shape)
    return np.asarray(gradient, np.float32)


def _of_product(node: ir.Node, gradient: Array, operands: Sequence[Array], place: int) -> Array:
    if place == 2:
        return np.asarray(gradient * attribute(node, "beta", 1.0))
    turned = [bool(attribute(node, name)) for name in ("transA", "transB")]
    left, right = (a.T if turn else a for a, turn in zip(operands, turned, strict=False))
    if right.ndim == 1:
        right, gradient = right[:, None], gradient[..., None]
    if left.ndim == 1:
        left, gradient = left[None], gradient[..., None, :]
    made = left.swapaxes(-1, -2) @ gradient if place else gradient @ right.swapaxes(-1, -2)
    if operands[place].ndim == 1:
        return np.asarray(made.reshape(-1, operands[place].size).sum(0))
    return np.asarray((made.T if turned[place] else made) * attribute(node, "alpha", 1.0))


def _of_concat(node: ir.Node, gradient: Array, operands: Sequence[Array], place: int) -> Array:
    axis = attribute(node, "axis")
    return np.split(gradient, np.cumsum([a.shape[axis] for a in operands]), axis)[place]


def _of_quotient(node: ir.Node, gradient: Array, operands: Sequence[Array], place: int) -> Array:
    return np.asarray(gradient / operands[1] * (-operands[0] / operands[1] if place else 1))


@cache
def _convolution(operator: str, group: int, strides: Any, dilations: Any) -> Any:
    helper, settings = onnx.helper, {"group": group, "strides": strides, "dilations": dilations}
    x, w, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xwy")
    node = helper.make_node(operator, ["x", "w"], ["y"], None, None, None, None, **settings)
    graph, opsets = helper.make_graph([node], "back", [x, w], [y]), [helper.make_opsetid("", 13)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=7)
    return open_session(model.SerializeToString(), optimise=False, threads=1)


def _places(slices: Iterable[slice]) -> tuple[slice, ...]:
    return slice(None), slice(None), *slices


def _window_of(array: Array, starts: Sequence[int], sizes: Sequence[int]) -> Array:
    """Its places from `starts` on, with zeros where it has none."""
    spans = list(zip(starts, sizes, array.shape[2:], strict=True))
    pads = [(max(-start, 0), max(start + size - own, 0)) for start, size, own in spans]
    padded = np.pad(array, [(0, 0), (0, 0), *pads]) if np.any(pads) else array
    return padded[_places(slice(max(at, 0), max(at, 0) + size) for at, size, _ in spans)]


def _of_conv(node: ir.Node, gradient: Array, operands: Sequence[Array], result: Array) -> Array:
    data, weights, group = operands[0], operands[1], attribute(node, "group", 1)
    strides, dilations, pads = geometry_at(node, weights.shape[2:], data.shape[2:])
    starts, settings = pads[: len(strides)], (group, tuple(strides), tuple(dilations))
    feeds = {"x": gradient, "w": weights.astype(np.float32, copy=False)}
    if node.op_type == "Conv":
        (whole,) = _convolution("ConvTranspose", *settings).run(None, feeds)
        return _window_of(whole, starts, data.shape[2:])
    axes = zip(data.shape[2:], strides, weights.shape[2:], dilations, strict=True)
    sizes = [(size - 1) * step + (kernel - 1) * gap + 1 for size, step, kernel, gap in axes]
    feeds["x"] = _window_of(gradient, [-start for start in starts], sizes)
    return np.asarray(_convolution("Conv", *settings).run(None, feeds)[0])


def _of_pool(node: ir.Node, gradient: Array, operands: Sequence[Array], result: Array) -> Array:
    data, kernel = operands[0], attribute(node, "kernel_shape")
    strides, dilations, pads = geometry_at(node, kernel, data.shape[2:])
    axes = list(zip(result.shape[2:], strides, kernel, dilations, strict=True))
    sizes = [(size - 1) * step + (window - 1) * gap + 1 for size, step, window, gap in axes]
    padded = _window_of(data, [-start for start in pads[: len(kernel)]], sizes)
    total = np.zeros(padded.shape, np.float32)
    for offsets in np.ndindex(*kernel):
        spans = zip(offsets, axes, strict=True)
        at = _places(
            slice(o * gap, o * gap + (n - 1) * step + 1, step) for o, (n, step, _, gap) in spans
        )
        share = padded[at] == result if node.op_type == "MaxPool" else 1 / np.prod(kernel)
        total[at] += gradient * share
    return _window_of(total, pads[: len(kernel)], data.shape[2:])


def _of_resize(node: ir.Node, gradient: Array, operands: Sequence[Array], result: Array) -> Array:
    """As if each value came from its nearest neighbour."""
    for axis, (old, new) in enumerate(zip(operands[0].shape, result.shape, strict=True)):
        if old != new:
            sources = np.eye(old, dtype=np.float32)[np.arange(new) * old // new]
            gradient = np.moveaxis(np.moveaxis(gradient, axis, -1) @ sources, -1, axis)
    return gradient


def _of_reduction(
    node: ir.Node, gradient: Array, operands: Sequence[Array], result: Array
) -> Array:
    data, listed = operands[0], operands[1] if operands[1:] else None
    if result.ndim < data.ndim:
        axes = attribute(node, "axes", listed)
        axes = tuple(range(data.ndim) if axes is None or not len(axes) else map(int, axes))
        gradient, result = np.expand_dims(gradient, axes), np.expand_dims(result, axes)
    if node.op_type in ("GlobalMaxPool", "ReduceMax", "ReduceMin"):
        return np.asarray(gradient * (data == result))
    if node.op_type == "ReduceL2":
        return np.asarray(gradient * data / result)
    return gradient if node.op_type == "ReduceSum" else gradient * (result.size / data.size)


def _of_normalisation(
    node: ir.Node, gradient: Array, operands: Sequence[Array], result: Array
) -> Array:
    data, gain = operands[:2]
    if node.op_type == "InstanceNormalization":
        first, gain = 2, gain.reshape(-1, *[1] * (data.ndim - 2))
    else:
        first = attribute(node, "axis", -1) % data.ndim
    axes, gradient = tuple(range(first, data.ndim)), gradient * gain
    deviation = np.sqrt(data.var(axes, keepdims=True) + attribute(node, "epsilon", 1e-5))
    normal = (data - data.mean(axes, keepdims=True)) / deviation
    along = normal * (gradient * normal).mean(axes, keepdims=True)
    return np.asarray((gradient - gradient.mean(axes, keepdims=True) - along) / deviation)


def _of_transpose(
    node: ir.Node, gradient: Array, operands: Sequence[Array], result: Array
) -> Array:
    order = attribute(node, "perm")
    return gradient.transpose(np.argsort(order)) if order else gradient.T


# From a node, its result's gradient, its operands and the place of one: that one's gradient.
_BY_OPERAND: dict[str, Callable[[ir.Node, Array, Sequence[Array], int], Array]] = {
    "Add": lambda node, gradient, operands, place: gradient,
    "Sum": lambda node, gradient, operands, place: gradient,
    "Sub": lambda node, gradient, operands, place: -gradient if place else gradient,
    "Mul": lambda node, gradient, operands, place: gradient * operands[1 - place],
    "Relu": lambda node, gradient, operands, place: gradient * (operands[0] > 0),
    "Div": _of_quotient,
    "Concat": _of_concat,
    "Gemm": _of_product,
    "MatMul": _of_product,
}
# The same for the first operand, from the node's result.
_OF_DATA: dict[str, Callable[[ir.Node, Array, Sequence[Array], Array], Array]] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _of_conv),
    **dict.fromkeys(("AveragePool", "MaxPool"), _of_pool),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "ReduceL2"), _of_reduction),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), _of_reduction),
    **dict.fromkeys(("InstanceNormalization", "LayerNormalization"), _of_normalisation),
    "Resize": _of_resize,
    "Transpose": _of_transpose,
}

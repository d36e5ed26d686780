"""Tensors that carry the same channels. A change of those can be hidden in the weights around."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import prod

import numpy as np
import onnx_ir as ir

from npufit.backends.int8_sums import channel_axis
from npufit.graph.edit import Editor
from npufit.graph.queries import (
    attribute,
    constant,
    given,
    input_at,
    is_constant,
    made_by,
    operator_of,
)
from npufit.graph.work import VIEWS
from npufit.tensors.spec import Array
from npufit.transforms.quantization.grids import functions_of
from npufit.transforms.quantization.layers import (
    float_inputs,
    has_weights,
    only_copies,
    set_constant,
)

# The start of a changed tensor's name.
LEVELLED = "levelled"
_NORMALISATION = "LayerNormalization"
# A positive factor for each channel passes through these, but no mix of channels does.
_ONLY_FACTORS = ("GlobalMaxPool", "LeakyRelu", "MaxPool", "Mul", "PRelu", "Relu")
_OVER_PLACES = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
_ALONG_OTHER_AXES = ("Concat", "Pad", "Resize", "Slice", "Split")
_GATES = ("HardSigmoid", "Sigmoid")
_LIKE_RELU = ("Erf", "Gelu", "HardSwish", "Mish", "Tanh", *_GATES)


@dataclass(eq=False)
class Group:
    # Each tensor, with its axis of channels.
    axes: dict[ir.Value, int] = field(default_factory=dict)
    # Layers whose weights give these channels, and those whose weights read them.
    makers: list[ir.Node] = field(default_factory=list)
    takers: list[ir.Node] = field(default_factory=list)
    # Nodes that only pass them on.
    passing: list[ir.Node] = field(default_factory=list)
    # Smooth activations, each as its nodes. A factor passes through them only nearly.
    curves: list[list[ir.Node]] = field(default_factory=list)
    # A LayerNormalization that reads them lets a rotation pass, and no factors.
    normalisations: list[ir.Node] = field(default_factory=list)
    # Whether nothing else makes or reads them.
    is_closed: bool = True

    @property
    def is_linear(self) -> bool:
        dense = all(attribute(node, "group", 1) == 1 for node in (*self.makers, *self.takers))
        plain = all(map(has_weights, self.makers))
        bends = self.curves or any(node.op_type in _ONLY_FACTORS for node in self.passing)
        return dense and plain and not bends

    def change(self, editor: Editor, change: Array) -> None:
        """Its tensors are multiplied by a factor for each channel, or by an orthogonal matrix."""
        for node in filter(has_weights, self.makers):
            _change(editor, node, 1, channel_axis(node), change)
            _change(editor, node, 2, -1, change)
        for node in (node for node in self.makers if node.op_type == _NORMALISATION):
            _change(editor, node, 1, -1, change)
            _change(editor, node, 2, -1, change)
        for node in (node for node in self.passing if node.op_type in ("Add", "Concat", "Sub")):
            axis = self.axes[node.outputs[0]] - len(node.outputs[0].shape or ())
            for place in range(len(node.inputs)):
                _change(editor, node, place, axis, change)
        for node in self.takers:
            change_inputs(editor, node, change if change.ndim > 1 else 1 / change)
        self.rename(editor)

    def rename(self, editor: Editor) -> None:
        """So that nobody compares its tensors with the original's of the same names."""
        for value in self.axes:
            value.name = editor.names.fresh(LEVELLED)


def by_groups(node: ir.Node) -> Array:
    """A layer's weights by group, output channel, input channel and place in the window."""
    weights, groups = np.asarray(constant(node.inputs[1])), attribute(node, "group", 1)
    weights = np.moveaxis(weights, channel_axis(node), 0)
    return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)


def set_weights(editor: Editor, node: ir.Node, grouped: Array) -> None:
    """`grouped` are in the order of `by_groups`."""
    old = np.moveaxis(np.asarray(constant(node.inputs[1])), channel_axis(node), 0)
    set_constant(editor, node, 1, np.moveaxis(grouped.reshape(old.shape), 0, channel_axis(node)))


def change_inputs(editor: Editor, node: ir.Node, change: Array) -> None:
    grouped = by_groups(node)
    if change.ndim > 1:
        set_weights(editor, node, _along(grouped, 2, change))
    else:
        set_weights(editor, node, grouped * change.reshape(len(grouped), 1, -1, 1))


def _along(array: Array, axis: int, change: Array) -> Array:
    last = np.moveaxis(array, axis, -1)
    last = np.broadcast_to(last, (*last.shape[:-1], len(change)))
    return np.moveaxis(last @ change if change.ndim > 1 else last * change, -1, axis)


def _change(editor: Editor, node: ir.Node, place: int, axis: int, change: Array) -> None:
    if (array := constant(input_at(node, place))) is not None:
        array = array.reshape((1,) * max(-axis - array.ndim, 0) + array.shape)
        set_constant(editor, node, place, _along(array, axis, change))


def data_axis(node: ir.Node) -> int:
    """Of the channels, in what a layer reads and in what it gives."""
    return 1 if node.op_type in ("Conv", "Gemm") else len(node.outputs[0].shape or ()) - 1


def closed_groups(nodes: Iterable[ir.Node]) -> Iterator[Group]:
    """Those that are made and read by these nodes alone."""
    nodes, seen = list(nodes), set[ir.Value]()
    own = {*nodes}
    for node in filter(has_weights, nodes):
        if node.outputs[0] not in seen and node.outputs[0].shape:
            yield from _if_closed(group := group_of(node.outputs[0], data_axis(node)), own)
            seen.update(group.axes)
        if (data := given(node.inputs)[0]) not in seen and node.outputs[0].shape:
            yield from _if_closed(group := group_of(data, data_axis(node)), own)
            seen.update(group.axes)


def _if_closed(group: Group, own: set[ir.Node]) -> list[Group]:
    return [group] * (
        group.is_closed
        and bool(group.takers or group.normalisations)
        and own.issuperset([*group.makers, *group.takers])
    )


def group_of(start: ir.Value, axis: int) -> Group:
    group, pending, met = Group(), [(start, axis)], set[ir.Node]()
    while pending:
        value, axis = pending.pop()
        if value in group.axes or not value.shape:
            group.is_closed &= group.axes.get(value) == axis
            continue
        group.axes[value], maker = axis, value.producer()
        group.is_closed &= maker is not None and not value.is_graph_output()
        curve = _curve_after(value)
        for nodes in filter(None, [curve, _curve_before(value)]):
            group.curves += [nodes] * (nodes[0] not in met)
            met.update(nodes)
            pending += [(float_inputs(nodes[0])[0], axis), (nodes[-1].outputs[0], axis)]
        if maker and _is_layer(maker, axis):
            group.makers.append(maker)
            maker = None
        others = [maker] if maker else []
        for reader in () if curve else value.consumers():
            if not _is_layer(reader, axis) or attribute(reader, "transA"):
                others.append(reader)
            else:
                (group.takers if has_weights(reader) else group.normalisations).append(reader)
        for node in (node for node in others if node not in met):
            met.add(node)
            across = _across(node, value, axis)
            group.passing.append(node)
            group.is_closed &= bool(across)
            pending += across
    return group


def is_normalisation(node: ir.Node) -> bool:
    """A LayerNormalization of floats over the last axis, with fixed gains."""
    if operator_of(node) != _NORMALISATION or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    rank = len(shape := node.outputs[0].shape or ())
    last = attribute(node, "axis", -1) % max(rank, 1) == rank - 1
    fixed = all(is_constant(v) and v.shape == shape[-1:] for v in given(node.inputs)[1:])
    return last and fixed and len(given(node.outputs)) == 1


def _is_layer(node: ir.Node, axis: int) -> bool:
    is_layer = is_normalisation(node) or (has_weights(node) and not only_copies(node))
    return is_layer and axis == data_axis(node)


def _curve_after(value: ir.Value) -> list[ir.Node]:
    """An activation that is zero far to the left, and the value itself far to the right."""
    for nodes in functions_of(value):
        operators = {node.op_type for node in nodes}
        whole = len(nodes) == 1 and operators <= {"Gelu", "HardSwish", "Mish"}
        if whole or (operators.intersection(_LIKE_RELU) and len(value.consumers()) == 2):
            return nodes
    return []


def _curve_before(value: ir.Value) -> list[ir.Node]:
    start = value
    for _ in range(3):
        if not (node := start.producer()) or not (data := float_inputs(node)):
            break
        for start in data:
            if (nodes := _curve_after(start)) and nodes[-1].outputs[0] is value:
                return nodes
    return []


def _across(node: ir.Node, value: ir.Value, axis: int) -> list[tuple[ir.Value, int]]:
    """The node's tensors with these channels. Empty: it does not just pass them on."""
    operator, data = operator_of(node), float_inputs(node)
    if operator == "Mul" and len(data) == 2:  # a gate keeps its own size
        data = [own for own in data if not made_by(own, *_GATES)]
    tensors = [*data, *given(node.outputs)]
    if value not in tensors or not data or not all(own.shape for own in tensors):
        return []
    shapes = [[*(own.shape or ())] for own in tensors]
    back, width = axis - len(value.shape or ()), (value.shape or ())[axis]
    if operator in (*VIEWS, "Gather", "ReduceMean", "Transpose"):
        if data[0] is not node.inputs[0]:
            return []
        pairs = _kept_axes(node, *shapes)
        return next(
            (
                [*zip(tensors, pair, strict=True)]
                for pair in pairs
                if pair[tensors.index(value)] == axis
            ),
            [],
        )
    alike = all(len(shape) >= -back and shape[back] == width for shape in shapes)
    if operator in _ALONG_OTHER_AXES:
        fill = constant(input_at(node, 2)) if operator == "Pad" else attribute(node, "value")
        passes = not np.any(fill if fill is not None else 0) and not _moves_channels(node, axis)
    elif operator in _OVER_PLACES:
        passes = axis == 1 and len(tensors) == 2
    else:
        passes = operator in ("Add", "Sub") or (operator in _ONLY_FACTORS and len(data) == 1)
    return [(own, len(own.shape or ()) + back) for own in tensors] if alike and passes else []


def _moves_channels(node: ir.Node, axis: int) -> bool:
    """Their number can stay the same, though they are reversed or shifted."""
    if node.op_type == "Slice":
        steps = constant(input_at(node, 4))
        return input_at(node, 4) is not None and (steps is None or bool((steps < 0).any()))
    pads = constant(input_at(node, 1)) if node.op_type == "Pad" else np.zeros(1)
    return pads is None or bool((pads < 0).any())


def _kept_axes(node: ir.Node, before: list[object], after: list[object]) -> list[tuple[int, int]]:
    """Each axis of its input that is one of its result too, with its place there."""
    rank = len(before)
    if node.op_type == "Transpose":
        return [(old, new) for new, old in enumerate(attribute(node, "perm", range(rank)[::-1]))]
    if node.op_type == "Gather":
        at, more = attribute(node, "axis", 0) % rank, len(after) - rank
        return [(old, old + more * (old > at)) for old in range(rank) if old != at]
    if node.op_type == "ReduceMean":
        axes = attribute(node, "axes", constant(input_at(node, 1)))
        lost = {int(axis) % rank for axis in (range(rank) if axes is None else axes)}
        kept = [axis for axis in range(rank) if axis not in lost]
        return [(old, old if len(after) == rank else new) for new, old in enumerate(kept)]
    places = [
        {(prod(sizes[:axis]), size): axis for axis, size in enumerate(sizes)}
        # An open size is taken to be a batch, which keeps its place.
        for sizes in ([s if isinstance(s, int) else -1 for s in shape] for shape in (before, after))
    ]
    return [(old, places[1][key]) for key, old in places[0].items() if key in places[1]]

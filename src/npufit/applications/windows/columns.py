"""Lines as images of one column, for a chip whose rows cannot be long."""

import math
from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir

from npufit.applications.windows.reach import POINTWISE
from npufit.graph.declined import need_shape
from npufit.graph.edit import Draft, Editor, remove_if_dead
from npufit.graph.queries import (
    attribute,
    constant,
    given,
    input_at,
    is_constant,
    name_of,
    set_attribute,
    source_of,
    static_shape,
)
from npufit.graph.work import VIEWS
from npufit.tensors.spec import Array

_SLIDING = ("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool")
# Not Resize, which compilers take better along a row.
_MOVING = ("BatchNormalization", "Concat", "Pad", "Slice", "Split")
_NEW_SIDE = {
    "dilations": 1,
    "kernel_shape": 1,
    "output_padding": 0,
    "output_shape": 1,
    "strides": 1,
}


def longest_row(graph: ir.Graph) -> int:
    """A compiler may unfold a dilated kernel, so there each tap counts."""
    rows = [0]
    for node in graph:
        if len(shape := static_shape(node.outputs[0]) or ()) == 3 and node.op_type in _SLIDING:
            kernel = attribute(node, "kernel_shape") or need_shape(node.inputs[1])[2:]
            taps = kernel[0] if attribute(node, "dilations", [1])[0] > 1 else 1
            rows.append(max(shape[2], need_shape(node.inputs[0])[2]) * taps)
    return max(rows)


def lines_as_columns(model: ir.Model, edges: Collection[str]) -> None:
    """For a static model at the working opset. The inputs and outputs that `edges` names may
    change their shapes, but not the order of their values."""
    graph, editor = model.graph, Editor(model)
    for node in list(graph):
        if node.op_type == "Pad" and attribute(node, "mode") in ("edge", "reflect"):
            _pad_by_slices(editor.draft(node))
    columns = {t for t in graph.inputs if name_of(t) in edges and len(need_shape(t)) == 3}
    lines = {value: need_shape(value) for value in columns}
    for value in columns:
        value.shape = ir.Shape([*lines[value], 1])
    other_form: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        draft, turns = editor.draft(node), _can_turn(node, columns)
        for place, value in [(n, t) for n, t in enumerate(node.inputs) if t is not None]:
            if value in columns and not turns:
                shape = list(lines[value])
            elif turns and value not in columns and _has_positions(node, place):
                shape = [*need_shape(value), 1]
                shape = [1] * (4 - len(shape)) + shape
            else:
                continue
            if (array := constant(value)) is not None:
                node.replace_input_with(place, draft.constant(array.reshape(shape)))
            else:
                if value not in other_form:
                    other_form[value] = draft.op("Reshape", value, shape)
                node.replace_input_with(place, other_form[value])
        if turns:
            _turn_settings(draft)
            for value in given(node.outputs):
                columns.add(value)
                lines[value] = need_shape(value)
                value.shape = ir.Shape([*lines[value], 1])
        draft.keep_node()
    for place, output in enumerate(graph.outputs):
        value, last = source_of(output, *VIEWS), output.producer()
        if last and value in columns and not value.is_graph_output() and not output.uses():
            value.name, output.name = output.name, value.name
            graph.outputs[place] = value
            remove_if_dead(last)


def _pad_by_slices(draft: Draft) -> None:
    """Padding with copies is too long for such a chip as a row and as a column."""
    node, x = draft.node, given(draft.node.inputs)[0]
    shape, pads = need_shape(x), constant(node.inputs[1])
    if len(shape) != 3 or pads is None or pads.min() < 0 or input_at(node, 3) is not None:
        return
    if pads[[0, 1, 3, 4]].any():
        return
    places = np.pad(np.arange(shape[2]), pads[2::3], attribute(node, "mode")).tolist()
    ends = places[: pads[2]], places[pads[2] + shape[2] :]
    before, after = ([draft.op("Slice", x, [at], [at + 1], [2]) for at in end] for end in ends)
    draft.commit([draft.op("Concat", *before, x, *after, axis=2)])


def _can_turn(node: ir.Node, columns: Collection[ir.Value]) -> bool:
    if node.domain or any(len(static_shape(value) or ()) != 3 for value in given(node.outputs)):
        return False
    if node.op_type in _SLIDING:
        return True
    if node.op_type in _MOVING and not all(map(is_constant, _settings(node))):
        return False
    known = node.op_type in POINTWISE or node.op_type in _MOVING
    return known and any(value in columns for value in node.inputs)


def _settings(node: ir.Node) -> list[ir.Value]:
    return [] if node.op_type == "Concat" else given(node.inputs[1:])


def _has_positions(node: ir.Node, place: int) -> bool:
    """Whether that input needs the new axis."""
    if node.op_type in _SLIDING:
        return place < 2
    if node.op_type in _MOVING or node.op_type.endswith("uantizeLinear"):
        return place == 0 or node.op_type == "Concat"
    return math.prod(need_shape(node.inputs[place])) > 1 or len(need_shape(node.inputs[place])) == 3


def _turn_settings(draft: Draft) -> None:
    node = draft.node

    def change(place: int, how: Callable[[Array], Array]) -> None:
        array = constant(input_at(node, place))
        if array is not None and array.size:
            node.replace_input_with(place, draft.constant(how(array)))

    for name, value in _NEW_SIDE.items():
        if name in node.attributes:
            set_attribute(node, name, [*attribute(node, name), value])
    if pads := attribute(node, "pads"):
        set_attribute(node, "pads", [pads[0], 0, pads[1], 0])
    if "axis" in node.attributes:
        set_attribute(node, "axis", attribute(node, "axis") % 3)
    if node.op_type == "Pad" and input_at(node, 3) is None:
        change(1, lambda pads: np.insert(pads, [3, 6], 0))
    elif node.op_type in ("Pad", "Slice"):
        change(3, lambda axes: axes % 3)

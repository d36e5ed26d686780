"""A model in the names and input types that hb_mapper can handle."""

import math
import re
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from npufit.graph.edit import Editor
from npufit.graph.lineage import Names
from npufit.graph.queries import attribute, constant, given, name_of, static_shape
from npufit.tensors.spec import Sample
from npufit.vendors.horizon.names import UNSAFE, edge_names

# hb_mapper makes its names by adding to ours, and cuts long ones at the front.
_TAG = re.compile(r"_n(\d{1,9})_")
_MOST_LETTERS = 12
_FLOAT = ir.DataType.FLOAT


def slice_in_place_of_gather(model: ir.Model) -> None:
    """A Gather can give BPU code that its simulator aborts on. Rows in a run need none."""
    editor = Editor(model)
    for node in [node for node in model.graph if node.op_type == "Gather"]:
        (data, indices), result = given(node.inputs), static_shape(node.outputs[0])
        index, shape, axis = constant(indices), static_shape(data), attribute(node, "axis", 0)
        if index is None or not (index.size and shape and result) or data.dtype != _FLOAT:
            continue
        rows = index.ravel() % shape[axis]
        if (np.diff(rows) == 1).all():
            draft, start = editor.draft(node), int(rows[0])
            if len(rows) < shape[axis]:
                data = draft.op("Slice", data, [start], [start + len(rows)], [axis % len(shape)])
            reshaped = draft.op("Reshape", data, result)
            draft.nodes[0].name = node.name  # a plan names it
            draft.commit([reshaped])


def give_hard_sigmoids_one_slope(model: ir.Model) -> None:
    """The BPU's table is that of x / 6 + 1 / 2, whatever the node's attributes say."""
    editor = Editor(model)
    for node in [node for node in model.graph if node.op_type == "HardSigmoid"]:
        factor, shift = 6 * attribute(node, "alpha", 0.2), 6 * attribute(node, "beta", 0.5) - 3
        draft, data = editor.draft(node), given(node.inputs)[0]
        data = data if math.isclose(factor, 1, rel_tol=1e-3) else draft.op("Mul", data, factor)
        node.replace_input_with(0, draft.op("Add", data, shift) if shift else data)
        node.attributes.add(ir.AttrFloat32("alpha", 1 / 6))
        node.attributes.add(ir.AttrFloat32("beta", 0.5))
        draft.keep_node()


def add_an_axis(model: ir.Model, names: Collection[str]) -> None:
    """To the inputs with these edge names. It changes the layout of inputs with four axes only."""
    editor, inputs = Editor(model), model.graph.inputs
    for value, name in zip(inputs, edge_names(map(name_of, inputs)), strict=True):
        if name in names and (shape := static_shape(value)):
            uses, draft = list(value.uses()), editor.draft(model.graph[0])
            value.shape = ir.Shape([1, *shape])
            reshaped = draft.op("Reshape", value, list(shape))
            for node, place in uses:
                node.replace_input_with(place, reshaped)
            draft.keep_node()


def tag_names(model: ir.Model) -> list[ir.Node]:
    """Puts each node's number into its own and its tensors' names. Returns the nodes."""
    nodes, edges = list(model.graph), [*model.graph.inputs, *model.graph.outputs]
    for value, name in zip(edges, edge_names(map(name_of, edges)), strict=True):
        value.name = name
    names = Names(map(name_of, edges))
    for number, node in enumerate(nodes):
        node.name = f"{UNSAFE.sub('', name_of(node)).replace('_', '')[-_MOST_LETTERS:]}_n{number}_"
        for value in given(node.outputs):
            if not value.is_graph_output():
                value.name = names.fresh(f"t_n{number}_{value.index()}")
    return nodes


def tensor_names(original: ir.Model, tagged: ir.Model) -> dict[str, str]:
    """What each tensor of the tagged model was called."""
    pairs = zip(original.graph, tagged.graph, strict=True)
    return {
        name_of(new): name_of(old)
        for before, after in pairs
        for old, new in zip(before.outputs, after.outputs, strict=True)
    }


def number_in(name: str) -> int | None:
    return int(found[1]) if (found := _TAG.search(name)) else None


def add_anchor(model: ir.Model) -> Sample:
    """A Conv beside the model, without which a model that is all on the CPU is refused."""
    graph, editor = model.graph, Editor(model)
    value = ir.val(editor.names.fresh("anchor"), ir.DataType.FLOAT, (1, 4, 2, 2))
    graph.inputs.append(value)
    draft = editor.draft(graph[0])
    result = draft.op("Conv", value, np.ones((4, 4, 1, 1), np.float32))
    draft.keep_node()
    graph.outputs.append(result)
    return {name_of(value): np.ones((1, 4, 2, 2), np.float32)}

"""Which nodes of a float model compute in integers, and which tensors that rounds."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from npufit.analysis.fills import masks_in_int8
from npufit.analysis.whole_numbers import nodes_of_whole_numbers
from npufit.graph.edit import Editor
from npufit.graph.queries import (
    attribute,
    constant,
    given,
    input_at,
    is_constant,
    made_by,
    operator_of,
    read_by,
    set_input,
    static_shape,
)
from npufit.precisions import PRECISIONS
from npufit.tensors.spec import Array

STEPS, WEIGHT_STEPS = PRECISIONS["int8"].steps, 127
CONVOLUTIONS, PRODUCTS = ("Conv",), ("Gemm", "MatMul")
# These gain nothing by integers, but spare the Convs around them a way through floats.
_BETWEEN_CONVOLUTIONS = frozenset(
    {"Add", "AveragePool", "Clip", "Concat", "Flatten", "GlobalAveragePool", "LeakyRelu"}
    | {"MaxPool", "Mul", "Relu", "Reshape", "Resize", "Sigmoid", "Slice", "Split", "Squeeze"}
    | {"Transpose", "Unsqueeze"}
)


def has_weights(node: ir.Node) -> bool:
    if operator_of(node) not in (*CONVOLUTIONS, *PRODUCTS):
        return False
    data, *weights = given(node.inputs)
    if node.op_type == "MatMul" and len(weights[0].shape or ()) != 2:
        return False  # the engines have no scale for each channel of a stack of matrices
    return (
        data.dtype == ir.DataType.FLOAT and not is_constant(data) and all(map(is_constant, weights))
    )


def is_depthwise(node: ir.Node) -> bool:
    grouped = node.op_type == "Conv" and attribute(node, "group", 1) > 1
    return grouped and (static_shape(node.inputs[1]) or (0, 0))[1] == 1


def only_copies(node: ir.Node) -> bool:
    """Whether it is a Conv that moves each value of a window into a channel of its own."""
    plain = operator_of(node) == "Conv" and not input_at(node, 2)
    if not plain or (weights := constant(node.inputs[1])) is None:
        return False
    rows = weights.reshape(len(weights), -1)
    square = rows.shape[0] == rows.shape[1] and attribute(node, "group", 1) == 1
    if not square or weights[0, 0].size == 1 or np.count_nonzero(rows) != len(rows):
        return False
    return all(bool((rows.max(axis) == 1).all()) for axis in (0, 1))


def set_constant(editor: Editor, node: ir.Node, place: int, values: Array) -> None:
    """As a new one, since nodes can share the old one."""
    draft = editor.draft(node)
    set_input(node, place, draft.constant(np.ascontiguousarray(values, np.float32)))
    draft.keep_node()


def bias_of(node: ir.Node) -> tuple[ir.Node, int] | None:
    """The node that adds a layer's bias, and its place there."""
    if node.op_type != "MatMul":
        return (node, 2) if input_at(node, 2) else None
    after = read_by(node.outputs[0], "Add")
    places = (
        [place for place, value in enumerate(after.inputs) if is_constant(value)] if after else []
    )
    return (after, places[0]) if after and places else None


def add_to_bias(editor: Editor, node: ir.Node, change: Array) -> None:
    if found := bias_of(node):
        set_constant(editor, *found, np.asarray(constant(found[0].inputs[found[1]])) + change)
    elif node.op_type != "MatMul":
        set_constant(editor, node, 2, change)
    else:
        draft, uses = editor.draft(node), [*(product := node.outputs[0]).uses()]
        draft.pass_through(product, draft.op("Add", product, change.astype(np.float32)), uses)


def float_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in given(node.inputs) if _is_float_data(value)]


def _is_float_data(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT and not is_constant(value)


def integer_nodes(graph: ir.Graph) -> list[ir.Node]:
    """A product takes integers and gives floats, so a transformer stays float between them."""
    nodes, integers = [], set[ir.Value]()
    exact = {*nodes_of_whole_numbers(graph), *filter(masks_in_int8, graph)}
    for node in (node for node in graph if node not in exact):
        data = float_inputs(node)
        follows = operator_of(node) in _BETWEEN_CONVOLUTIONS and data and integers.issuperset(data)
        if follows or has_weights(node):
            nodes.append(node)
            integers.update(() if node.op_type in PRODUCTS else node.outputs)
    return nodes


def tensors_of(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    tensors = (value for node in nodes for value in given([*node.inputs, *node.outputs]))
    return list(dict.fromkeys(filter(_is_float_data, tensors)))


def rounded_tensors(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """Without those that a Relu or Clip bounds before they are rounded."""
    nodes = list(nodes)
    read = {value for node in nodes for value in float_inputs(node)}
    return [
        value
        for value in tensors_of(nodes)
        if not read_by(value, "Clip", "Relu")
        if value in read or not made_by(value, *PRODUCTS)
    ]


def around(value: ir.Value) -> list[ir.Node]:
    """The nodes that need a higher precision for this tensor not to be rounded."""
    nodes = [*filter(None, [value.producer()]), *value.consumers()]
    bound = made_by(value, "Clip", "Relu")
    before = given(bound.inputs)[0].producer() if bound else None
    return [before, *nodes] if before else nodes

"""A model in float64 or float16 as one that computes in float32, with its edges unchanged."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from npufit.graph.edit import Editor
from npufit.graph.lineage import origins, set_origins
from npufit.graph.queries import attribute, given, name_of, set_attribute
from npufit.graph.simplifying.simplify import simplify

_FLOAT = ir.DataType.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype")


def computes_in(model: ir.Model, types: Collection[ir.DataType]) -> bool:
    """A Cast at an edge does not count."""
    nodes = (node for node in model.graph.all_nodes() if node.op_type != "Cast")
    return any(value.dtype in types for node in nodes for value in node.outputs)


def compute_in_float32(model: ir.Model, types: Collection[ir.DataType]) -> None:
    graph, editor = model.graph, Editor(model)
    ends = {value: value.dtype for value in graph.outputs if value.producer()}
    for inner in model.graphs():
        made = [value for node in inner for value in given(node.outputs)]
        inputs = [] if inner is graph else inner.inputs
        for value in (*made, *inner.initializers.values(), *inputs):
            if isinstance(value.type, ir.TensorType) and value.dtype in types:
                value.type = ir.TensorType(_FLOAT)
                value.const_value = value.const_value and _narrowed(value.const_value)
        for node in inner:
            _retype_attributes(node, types)
    for value in graph.inputs:
        if value.dtype in types and (uses := list(value.uses())):
            draft = editor.draft(graph[0])
            narrow = draft.op("Cast", value, to=_FLOAT)
            set_origins(draft.nodes[0], origins(uses[0].node))
            for node, place in uses:
                node.replace_input_with(place, narrow)
            draft.keep_node()
    for value, dtype in ends.items():
        if dtype in types and (last := value.producer()):
            name, value.name = name_of(value), editor.names.fresh(f"{name_of(value)}_float32")
            draft = editor.draft(last)
            wide = draft.op("Cast", value, to=dtype)
            wide.name = name
            draft.add_after_node()
            graph.outputs[graph.outputs.index(value)] = wide
    simplify(model)


def _retype_attributes(node: ir.Node, types: Collection[ir.DataType]) -> None:
    for name in _TYPE_ATTRIBUTES:
        if attribute(node, name) in types:
            set_attribute(node, name, _FLOAT)
    for name, attr in list(node.attributes.items()):
        if attr.type == ir.AttributeType.TENSOR and attr.as_tensor().dtype in types:
            set_attribute(node, name, _narrowed(attr.as_tensor()))


def _narrowed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A mask's lowest number stays finite."""
    array, largest = tensor.numpy().astype(np.float64), np.finfo(np.float32).max
    bounded = np.where(np.isfinite(array), np.clip(array, -largest, largest), array)
    return ir.tensor(bounded.astype(np.float32), name=tensor.name)

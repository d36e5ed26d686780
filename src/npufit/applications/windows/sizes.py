"""What a graph computes from sizes alone, and which of its sizes depend on the data."""

import onnx_ir as ir

from npufit.graph.cut import upstream
from npufit.graph.queries import given, operator_of, reads, static_shape
from npufit.graph.section import depending_on, live_nodes

HEAVY = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
# The inputs whose values decide the shape of the result.
_SHAPING_INPUTS = {
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Split", "Squeeze"), (1,)),
    **dict.fromkeys(("Tile", "TopK", "Unsqueeze", "Upsample"), (1,)),
    **dict.fromkeys(("ConstantOfShape", "If"), (0,)),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}
_COUNTING = ("Compress", "Loop", "NonMaxSuppression", "NonZero", "Unique")


def shaping_inputs(node: ir.Node) -> list[ir.Value]:
    places = _SHAPING_INPUTS.get(operator_of(node), ())
    return given(value for place, value in enumerate(node.inputs) if place in places)


def _deciding(node: ir.Node, data: set[ir.Value]) -> list[ir.Value]:
    """The data that may decide the shape of its results."""
    if all(static_shape(value) is not None for value in given(node.outputs)):
        return []
    operands = reads(node) if node.op_type in _COUNTING else shaping_inputs(node)
    return [value for value in operands if value in data]


def behind_open_sizes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes with open shapes that come after one whose shape the data may decide."""
    data, behind, nodes = depending_on(graph, graph.inputs), set[ir.Value](), []
    for node in live_nodes(graph):
        is_behind = bool(behind.intersection(reads(node)))
        nodes += [node] if is_behind and static_shape(node.outputs[0]) is None else []
        if is_behind or _deciding(node, data):
            behind.update(node.outputs)
    return nodes


def has_work_behind_open_size(graph: ir.Graph) -> bool:
    return any(node.op_type in HEAVY for node in behind_open_sizes(graph))


def deciding_sizes(graph: ir.Graph) -> set[ir.Node]:
    """The nodes whose values decide a size that heavy nodes work at."""
    data, heavy = (
        depending_on(graph, graph.inputs),
        [node.outputs[0] for node in graph if node.op_type in HEAVY],
    )
    return set(upstream(value for node in upstream(heavy) for value in _deciding(node, data)))

"""Rules that start from one tensor each write the same first nodes. One copy is kept."""

from collections.abc import Container, Hashable

import onnx_ir as ir

from npufit.graph.edit import remove_if_dead
from npufit.graph.lineage import origins, set_origins
from npufit.graph.queries import constant


def merge_duplicates(graph: ir.Graph, own: Container[ir.Node]) -> None:
    """The nodes in `own` are the user's, and stay as they are."""
    seen: dict[Hashable, ir.Node] = {}
    for node in [n for n in graph if n not in own]:
        settings = sorted((name, repr(attr.value)) for name, attr in node.attributes.items())
        key = (node.op_type, len(node.outputs), *map(_identity, node.inputs), *settings)
        first = seen.setdefault(key, node)
        if first is not node and not any(value.is_graph_output() for value in node.outputs):
            set_origins(first, origins(first, node))
            ir.convenience.replace_all_uses_with(node.outputs, first.outputs)
            remove_if_dead(node)


def _identity(value: ir.Value | None) -> Hashable:
    array = constant(value)
    return value if array is None else (array.dtype.name, array.shape, array.tobytes())

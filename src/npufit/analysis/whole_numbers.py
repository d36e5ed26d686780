"""The arithmetic in floats that makes an index, or carries a class number to an output."""

import onnx_ir as ir

from npufit.analysis.integer_bounds import MOVES, is_integer
from npufit.graph.queries import given, is_constant, is_float, made_by

_ROUNDINGS = ("Ceil", "Floor", "Round")
_PLAIN = frozenset(
    {*MOVES, *_ROUNDINGS, "Add", "Cast", "Clip", "Concat", "Div", "GatherElements", "Max", "Min"}
    | {"Mod", "Mul", "Split", "Sub", "Where"}
)
_RANKINGS = ("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK")


def nodes_of_whole_numbers(graph: ir.Graph) -> list[ir.Node]:
    """int8 must leave these alone: one step of error there picks another row or class."""
    casts = [node for node in graph if node.op_type == "Cast"]
    indices = [n for n in casts if is_float(given(n.inputs)[0]) and _is_wide(n.outputs[0])]
    before = _arithmetic_before([given(cast.inputs)[0] for cast in indices])
    # What is left behind the point must belong to the same whole number.
    fractions = [
        reader
        for node in before
        if node.op_type in _ROUNDINGS
        for reader in node.outputs[0].consumers()
        if reader.op_type == "Sub"
    ]
    found = {*before, *indices, *fractions, *_carrying_ranks(graph)}
    return [node for node in graph if node in found]


def _is_wide(value: ir.Value) -> bool:
    """Bytes are pixels, which int8 may round."""
    return is_integer(value) and not is_integer(value, below=32)


def _arithmetic_before(values: list[ir.Value]) -> set[ir.Node]:
    """Back to the layers that make the floats."""
    nodes: dict[ir.Node, None] = {}
    for value in values:
        if (node := made_by(value, *_PLAIN)) and node not in nodes and is_float(value):
            nodes[node] = None
            values += [operand for operand in given(node.inputs) if not is_constant(operand)]
    return {*nodes}


def _carrying_ranks(graph: ir.Graph) -> set[ir.Node]:
    """From a ranking's integers, as floats, to an output."""
    ranks, carriers = set[ir.Value](), []
    for node in graph:
        if node.op_type in _RANKINGS:
            ranks.update(filter(is_integer, given(node.outputs)))
        elif node.op_type in _PLAIN:
            moves = node.op_type in (*MOVES, "GatherElements")
            if ranks.intersection(node.inputs[:1] if moves else node.inputs):
                ranks.update(v for v in given(node.outputs) if v.dtype != ir.DataType.BOOL)
                carriers.append(node)
    found: set[ir.Node] = set()
    for node in reversed(carriers):
        floats = [value for value in given(node.outputs) if is_float(value)]
        if any(v.is_graph_output() or found.intersection(v.consumers()) for v in floats):
            found.add(node)
    return found

"""The nodes around one that leaves fp16's range, whose tensors are out of range with it."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from npufit.analysis.fills import FORGET_FILLS, fill_readers, fills_of
from npufit.analysis.floors import SPREADS, squared
from npufit.graph.queries import LAYERS_WITH_WEIGHTS, given, is_constant, name_of, reads

# A value that is out of range before one of these is still so after it.
_PASS_ON = (*SPREADS, "Add", "Clip", "Max", "Pow", "Reciprocal", "ReduceMean", "ReduceSum", "Sqrt")
_FURTHEST, _FURTHEST_WITHOUT_SQUARE = 8, 3


def region_of(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """From the squares, floors and fills before them, to the division or Log that ends that."""
    found = [
        member
        for node in nodes
        for member in (*_before(node, 0)[0], *_filling(node), node, *_after(node, 0))
    ]
    return list(dict.fromkeys(found))


def _before(node: ir.Node, depth: int) -> tuple[list[ir.Node], bool]:
    """And whether a square is among them."""
    if node.op_type in FORGET_FILLS and not depth:
        return [], False
    if squared(node.outputs[0]) or depth == _FURTHEST:
        return [], depth < _FURTHEST
    found, has_square = [], False
    operands = node.inputs[1:] if node.op_type == "Div" and not depth else node.inputs
    for maker in filter(None, (value.producer() for value in given(operands))):
        earlier, square = _before(maker, depth + 1)
        is_near = depth < _FURTHEST_WITHOUT_SQUARE and maker.op_type not in LAYERS_WITH_WEIGHTS
        if square or is_near:
            found += [*earlier, maker]
        has_square |= square
    return found, has_square


def _filling(node: ir.Node) -> list[ir.Node]:
    readers = fill_readers(given(node.inputs)[0]) if node.op_type in FORGET_FILLS else []
    return [member for reader in readers for member in (reader, *_after(reader, 0))]


def _after(node: ir.Node, depth: int) -> list[ir.Node]:
    filled = bool(fills_of(node).size or fill_readers(node.outputs[0]))
    scales = node.op_type in ("Div", "Mul") and any(map(is_constant, node.inputs))
    passes = node.op_type in (*_PASS_ON, "Exp", "ReduceL2") or scales or squared(node.outputs[0])
    if depth == _FURTHEST or not (filled or passes):
        return []
    return [
        member
        for reader, place in node.outputs[0].uses()
        for member in (reader, *_after(reader, depth + 1))
    ]


def reading_large(
    graph: ir.Graph, inputs: Iterable[str], is_large: Callable[[str], bool]
) -> dict[ir.Node, str]:
    """The nodes that read these inputs or their large results, short of a product; and whose."""
    large, nodes = {name: name for name in inputs}, {}
    for node in graph:
        sources = [large[value.name] for value in reads(node) if value.name in large]
        if sources and node.op_type not in LAYERS_WITH_WEIGHTS:
            nodes[node] = sources[0]
            large |= dict.fromkeys(filter(is_large, map(name_of, given(node.outputs))), sources[0])
    return nodes

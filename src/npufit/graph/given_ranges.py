"""The int8 range that npufit has chosen for a tensor. It stays on it through copies and cuts."""

from typing import NamedTuple

import onnx_ir as ir

from npufit.graph.queries import given, name_of

_RANGE, _EDGE = "npufit.range", "npufit.layer_edge"


def give_range(value: ir.Value, low: float, high: float) -> None:
    value.meta[_RANGE] = float(low), float(high)


class LayerEdge(NamedTuple):
    """A tensor between two of the chip's layers."""

    # Whether some layer has it in int8.
    rounded: bool
    # Its range in 16 bits.
    low: float
    high: float
    # Whether it is to have no sign, on a chip whose other tensors have one.
    unsigned: bool


def mark_layer_edge(value: ir.Value, edge: LayerEdge) -> None:
    value.meta[_EDGE] = edge


def layer_edges(graph: ir.Graph) -> dict[ir.Value, LayerEdge]:
    return {value: value.meta[_EDGE] for value in _tensors(graph) if _EDGE in value.meta}


def _tensors(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *(value for node in graph for value in given(node.outputs))]


def given_ranges(graph: ir.Graph) -> dict[str, tuple[float, float]]:
    """By the tensors' present names. The compiler calibrates the others itself."""
    return {name_of(value): value.meta[_RANGE] for value in _tensors(graph) if _RANGE in value.meta}

"""The int8 range that npufit has chosen for a tensor. It stays on it through copies and cuts."""

import onnx_ir as ir

from npufit.graph.queries import given, name_of

_RANGE = "npufit.range"


def give_range(value: ir.Value, low: float, high: float) -> None:
    value.meta[_RANGE] = float(low), float(high)


def given_ranges(graph: ir.Graph) -> dict[str, tuple[float, float]]:
    """By the tensors' present names. The compiler calibrates the others itself."""
    values = (*graph.inputs, *(value for node in graph for value in given(node.outputs)))
    return {name_of(value): value.meta[_RANGE] for value in values if _RANGE in value.meta}

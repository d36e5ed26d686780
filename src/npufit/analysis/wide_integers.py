"""The nodes whose integers an engine may round or cut, and bounds on the inputs that prevent it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from npufit.analysis.indices import Span, index_at
from npufit.analysis.integer_bounds import MOVES, IntegerBounds, is_integer, overlap, type_span
from npufit.analysis.masks import final_uses
from npufit.graph.queries import (
    COMPARISONS,
    MEASURING,
    given,
    inner_nodes,
    name_of,
    reads,
    source_of,
)
from npufit.graph.work import VIEWS

# Masks come as 0 and 1, 0 and 255, or 0 and -1.
ANY_BYTE: Span = (-255, 255)
_COUNTING = ("ArgMax", "ArgMin", "TopK")


@dataclass(frozen=True)
class IntegerLimits:
    """Each is the largest magnitude that stays exact."""

    # As an input, or on its way between two nodes.
    held: float
    # In arithmetic, and where a layer moves it.
    computed: float
    # As a float, before a Cast makes an integer of it.
    in_floats: float


def settle(
    graph: ir.Graph,
    nodes: Collection[ir.Node],
    limits: IntegerLimits,
    known: Mapping[str, Span],
    seen: Mapping[str, Span],
    masks: Collection[str],
) -> tuple[dict[str, Span], dict[ir.Node, float]]:
    """Bounds for some inputs, and the nodes that are inexact in spite of them, with their limits.

    `known` holds already. `seen` is what the samples hold, which the new bounds never exclude.
    The inputs among `masks` may get narrow ones.
    """
    from_data = _from_data(graph)
    suspects = [node for node in nodes if from_data.intersection(_tensors(node))]

    def inexact(more: Mapping[str, Span]) -> dict[ir.Node, float]:
        spans = {name: overlap(span, known.get(name, span)) for name, span in more.items()}
        bounds = IntegerBounds({**known, **spans})
        passed = ((node, _passed_limit(node, bounds, limits, from_data)) for node in suspects)
        return {node: limit for node, limit in passed if limit}

    if not inexact({}):
        return {}, {}
    choices = {
        name_of(v): spans for v in graph.inputs if (spans := _choices(v, limits, seen, masks))
    }
    chosen = {name: spans[-1] for name, spans in choices.items()}
    left = inexact(chosen)
    for name, spans in choices.items():
        others = {other: span for other, span in chosen.items() if other != name}
        tries = [others, *(others | {name: span} for span in spans)]
        chosen = next(tried for tried in tries if inexact(tried).keys() <= left.keys())
    return chosen, left


def _choices(
    value: ir.Value, limits: IntegerLimits, seen: Mapping[str, Span], masks: Collection[str]
) -> Sequence[Span]:
    """The widest first. Any narrower ones would refuse ordinary inputs."""
    own = seen.get(name_of(value))
    if own is None or not is_integer(value):
        return []
    spans: list[Span] = [(-limits.held - 1, limits.held)]
    if name_of(value) in masks:
        # Positions are made from zeros and ones. A sum can be meant for any values.
        summed = any(node.op_type == "ReduceSum" for node, _ in final_uses(value))
        spans += [ANY_BYTE] if summed else [ANY_BYTE, (0, 1)]
    return [overlap(span, type_span(value)) for span in spans if overlap(span, own) == own]


def _from_data(graph: ir.Graph) -> set[ir.Value]:
    """The integers from inputs, flags and rankings: no sizes, and no quantized values."""
    found = {value for value in graph.inputs if is_integer(value)}
    for node in graph.all_nodes():
        operands = reads(node)
        starts = node.op_type in _COUNTING
        if node.op_type == "Cast":
            of_an_input = source_of(operands[0], *MOVES, "Split").is_graph_input()
            starts = of_an_input or operands[0].dtype == ir.DataType.BOOL
        carries = found.intersection(operands) and node.op_type not in MEASURING
        if (starts or carries) and "Integer" not in node.op_type and "Linear" not in node.op_type:
            found.update(filter(is_integer, node.outputs))
    return found


def _tensors(node: ir.Node) -> list[ir.Value]:
    return [value for own in (node, *inner_nodes(node)) for value in (*reads(own), *own.outputs)]


def _passed_limit(
    node: ir.Node, bounds: IntegerBounds, limits: IntegerLimits, from_data: Collection[ir.Value]
) -> float | None:
    """The limit that one of its integers can pass."""
    if node.op_type in MEASURING:
        return None
    own = [value for value in _tensors(node) if value in from_data]
    for result in (value for value in node.outputs if value in from_data):
        if bounds.wraps(result):
            return type_span(result)[1]
        of_floats = node.op_type == "Cast" and type_span(reads(node)[0])[1] == float("inf")
        if of_floats and bounds.largest(result) > limits.in_floats:
            return limits.in_floats
    if any(bounds.largest(value) > limits.held + 1 for value in own):
        return limits.held
    if _needs_no_digits(node, bounds, limits):
        return None
    indices = [value for place, value in enumerate(node.inputs) if index_at(node, place)]
    computed = (value for value in own if value not in indices)
    return limits.computed if any(bounds.largest(v) > limits.computed for v in computed) else None


def _needs_no_digits(node: ir.Node, bounds: IntegerBounds, limits: IntegerLimits) -> bool:
    """Whether it is right even where a large integer is rounded like a float."""
    if node.op_type in (*VIEWS, *_COUNTING):
        return True
    if node.op_type in COMPARISONS:  # rounding keeps the order
        return min(map(bounds.largest, given(node.inputs))) < limits.computed
    if node.op_type == "Cast":  # between integers, it changes no value
        return True
    if node.op_type not in MOVES:
        return False
    moved = [node.outputs[0]]
    for value in moved:
        for reader in value.consumers():
            moved += filter(is_integer, reader.outputs) if reader.op_type != "Shape" else ()
            if reader.op_type not in (*MOVES, "Cast", "Shape") or reader.inputs[0] is not value:
                return False
    return not any(value.is_graph_output() for value in moved)

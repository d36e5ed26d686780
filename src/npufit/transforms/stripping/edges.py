"""Which Quantize and Dequantize nodes can move to a model's edge, and what blocks the others."""

from dataclasses import dataclass, field

import onnx_ir as ir

from npufit.graph.moves import moved_inputs
from npufit.graph.queries import MEASURING, given, is_constant, made_by, operator_of, reads

_WHOLE_TYPES = ("int8", "uint8", "int16", "uint16", "int32")


class Blocked(Exception):
    """The message completes a sentence about `node`."""

    def __init__(self, node: ir.Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


@dataclass
class Path:
    """The moves between edges of the model and the `ends`, which are Q or DQ nodes."""

    edges: list[ir.Value]
    moves: list[ir.Node] = field(default_factory=list)
    ends: list[ir.Node] = field(default_factory=list)

    @property
    def dtype(self) -> ir.DataType:
        return _integer_type(self.ends[0])


def _integer_type(node: ir.Node) -> ir.DataType:
    value = node.outputs[0] if node.op_type == "QuantizeLinear" else given(node.inputs)[0]
    if value.dtype is None or value.dtype.name.lower() not in _WHOLE_TYPES:
        raise Blocked(node, f"its type is {value.dtype}, which no program takes as an array")
    if not all(map(is_constant, given(node.inputs[1:]))):
        raise Blocked(node, "its scale is computed as the model runs")
    return value.dtype


def _is(node: ir.Node, operator: str) -> bool:
    return operator_of(node) in (operator, f"com.microsoft.{operator}")


def output_path(output: ir.Value) -> Path:
    path, pending = Path([output]), [(output, output.producer())]
    for value, reader in pending:
        node = value.producer()
        if node is None:
            assert reader is not None
            raise Blocked(reader, f"it also takes {value.name!r}, which is in floats")
        if _is(node, "DequantizeLinear"):
            path.ends.append(node)
        elif not moved_inputs(node):
            raise Blocked(node, "it computes in floats")
        elif node not in path.moves:
            path.moves.append(node)
            pending += [(tensor, node) for tensor in moved_inputs(node)]
    return _checked(path)


def input_path(start: ir.Value) -> Path:
    """Inputs that a Concat joins share a path."""
    path, values = Path([]), [start]
    for value in values:
        if value.is_graph_input():
            path.edges.append(value)
        for node in dict.fromkeys(filter(None, [value.producer(), *value.consumers()])):
            if node.op_type in MEASURING or node in path.moves or node in path.ends:
                continue
            if node.graph is not start.graph or start.is_graph_output():
                raise Blocked(node, f"{value.name!r} is also needed in floats")
            if _is(node, "QuantizeLinear") and node.inputs[0] is value:
                path.ends.append(node)
            elif value in (*moved_inputs(node), *node.outputs) and moved_inputs(node):
                if any(map(is_constant, moved_inputs(node))):
                    raise Blocked(node, "it also takes a constant in floats")
                path.moves.append(node)
                values += [v for v in (*moved_inputs(node), *node.outputs) if v not in values]
            else:
                raise Blocked(node, "it computes in floats")
        if value.is_graph_output() and (maker := value.producer()):
            raise Blocked(maker, f"{value.name!r} is also needed in floats")
    return _checked(path) if path.ends else path


def _checked(path: Path) -> Path:
    for node in path.ends:
        if _integer_type(node) != path.dtype:
            raise Blocked(node, f"its integers are not {path.dtype}, as the others there are")
    order = {node: place for place, node in enumerate(path.ends[0].graph or ())}
    path.moves.sort(key=order.__getitem__)
    return path


def steered_by_data(node: ir.Node) -> bool:
    """Whether the values of an input, and not only its sizes, decide what the node moves."""
    values = [value for value in given(node.inputs) if value not in moved_inputs(node)]
    seen = set(values)
    for value in values:
        if (maker := value.producer()) and not made_by(value, *MEASURING):
            values += [tensor for tensor in reads(maker) if tensor not in seen]
            seen.update(reads(maker))
    return any(value.is_graph_input() for value in values)

"""Integer products with uint8 weights in place of int8: the same function, and no saturation."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import onnx

# ONNX's numbers for these types, and for an integer attribute.
_UINT8, _INT8, _INT32, _INT = 2, 3, 6, 2


class Operands(NamedTuple):
    """Places among a node's inputs: of the values, and then of their zero point."""

    data: tuple[int, ...]
    weights: tuple[int, int]


OPERANDS = {
    "DynamicQuantizeMatMul": Operands((0,), (1, 3)),
    "MatMulInteger": Operands((0, 2), (1, 3)),
    "MatMulIntegerToFloat": Operands((0, 4), (1, 5)),
    "QAttention": Operands((0, 6), (1, 7)),
    "QGemm": Operands((0, 2), (3, 5)),
    "QLinearConv": Operands((0, 2), (3, 5)),
    "QLinearMatMul": Operands((0, 2), (3, 5)),
}


def make_weights_unsigned(graph: onnx.GraphProto) -> None:
    """Adds 128 to the int8 weights of uint8 data, and to their zero point.

    Nodes do the adding, so the weights may also be inputs or lie in another file.
    """
    if not any(node.op_type in OPERANDS for node in graph.node):
        return
    signed = {tensor.name for tensor in graph.initializer if tensor.data_type == _INT8}
    signed |= {
        value.name
        for value in (*graph.input, *graph.value_info)
        if value.type.tensor_type.elem_type == _INT8
    }
    nodes = list(graph.node)
    del graph.node[:]
    for node in nodes:
        inputs = dict(enumerate(node.input))
        if node.op_type == "Constant" and node.attribute[0].t.data_type == _INT8:
            signed.add(node.output[0])
        elif (
            (places := OPERANDS.get(node.op_type))
            and not signed.isdisjoint(map(inputs.get, places.weights))
            and signed.isdisjoint(map(inputs.get, places.data))
        ):
            node.input.extend([""] * (places.weights[1] + 1 - len(node.input)))
            for place in places.weights:
                name = f"{node.output[0]}/unsigned/{place}"
                _add_128(graph, node.input[place], name)
                node.input[place] = name
        graph.node.append(node)


def _add_128(graph: onnx.GraphProto, source: str, result: str) -> None:
    """An absent `source` is 0."""

    def cast(value: str, to: int, output: str) -> None:
        node = graph.node.add(op_type="Cast", input=[value], output=[output])
        node.attribute.add(name="to", type=_INT, i=to)

    total, wide = f"{result}/128", f"{result}/wide"
    graph.initializer.add(name=total, data_type=_INT32, int32_data=[128])
    if source:
        cast(source, _INT32, wide)
        graph.node.add(op_type="Add", input=[wide, total], output=[total := f"{result}/sum"])
    cast(total, _UINT8, result)

"""Questions about nodes and values that many modules ask."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from npufit.tensors.spec import Array, TensorSpec

COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# Operators that sum products. All but Einsum usually have weights.
LAYERS_WITH_WEIGHTS = frozenset({"Conv", "ConvTranspose", "GRU", "Gemm", "LSTM", "MatMul", "RNN"})
PRODUCTS = LAYERS_WITH_WEIGHTS | {"Einsum"}
RECURRENT = ("GRU", "LSTM", "RNN")
# They read a tensor's sizes, and none of its values.
MEASURING = ("Shape", "Size")
RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial"}
    | {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}
)


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def operator_of(node: ir.Node) -> str:
    """The operator type, with its domain unless it is a standard one."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def opset_of(model: ir.Model) -> int:
    return model.opset_imports[""]


@cache
def schema_at(op_type: str, opset: int, domain: str = "") -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def is_foreign(node: ir.Node) -> bool:
    """Whether no opset has its operator."""
    return schema_at(node.op_type, 1 << 20, node.domain) is None


def is_random(node: ir.Node) -> bool:
    return operator_of(node) in RANDOM_OPERATORS


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def given(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    """Without the optional inputs or outputs that are left out."""
    return [value for value in values if value is not None and value.name]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def set_attribute(node: ir.Node, name: str, value: Any) -> None:
    node.attributes[name] = ir.convenience.convert_attribute(name, value)


def set_input(node: ir.Node, index: int, value: ir.Value) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None


def constant(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def is_one_number(value: ir.Value | None) -> bool:
    return (array := constant(value)) is not None and array.size == 1


def is_float(value: ir.Value) -> bool:
    return bool(value.dtype and value.dtype.is_floating_point())


def static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    if value is None or value.shape is None or not value.shape.is_static():
        return None
    return value.shape.numpy()


def is_negative(size: int | ir.SymbolicDim) -> bool:
    return isinstance(size, int) and size < 0


def is_empty(value: ir.Value) -> bool:
    return 0 in (static_shape(value) or ())


def sole_consumer(value: ir.Value) -> ir.Node | None:
    # A draft's nodes read the graph's tensors, and are not its readers yet.
    consumers = [
        node for node in value.consumers() if (node.graph is None) == (value.graph is None)
    ]
    return consumers[0] if len(consumers) == 1 and not value.is_graph_output() else None


def made_by(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """The producer of `value`, if it is one of these operators."""
    producer = None if value is None else value.producer()
    return producer if producer is not None and operator_of(producer) in operators else None


def read_by(value: ir.Value, *operators: str) -> ir.Node | None:
    """The sole consumer of `value`, if it is one of these operators."""
    reader = sole_consumer(value)
    return reader if reader is not None and reader.op_type in operators else None


def source_of(value: ir.Value, *operators: str) -> ir.Value:
    """The tensor before any chain of these operators, going back by their first inputs."""
    while node := made_by(value, *operators):
        value = given(node.inputs)[0]
    return value


def is_quantized(graph: ir.Graph) -> bool:
    """Whether it comes with its scales."""
    integer = ("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul")
    return any(node.op_type in (*integer, "DequantizeLinear", "QuantizeLinear") for node in graph)


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attr in node.attributes.values():
        if attr.type == ir.AttributeType.GRAPH:
            yield attr.as_graph()
        elif attr.type == ir.AttributeType.GRAPHS:
            yield from attr.as_graphs()


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its subgraphs take from the graphs around them."""
    values = given(node.inputs)
    for graph in subgraphs(node):
        values += [value for inner in graph for value in reads(inner) if value.graph is not graph]
    return values


def spec_of(value: ir.Value) -> TensorSpec:
    shape = None
    if value.shape is not None:
        shape = tuple(size if isinstance(size, int) else size.value for size in value.shape)
    return TensorSpec(name_of(value), (value.dtype or ir.DataType.FLOAT).numpy().name, shape)


def specs_of(values: Iterable[ir.Value]) -> tuple[TensorSpec, ...]:
    return tuple(map(spec_of, values))


def slice_ranges(node: ir.Node) -> list[range] | None:
    """The indices that a Slice takes along each axis, if they are constant."""
    shape = static_shape(node.inputs[0])
    if shape is None or len(node.inputs) < 3 or not all(map(is_constant, given(node.inputs[1:]))):
        return None
    starts, ends, axes, steps = (
        None if (array := constant(input_at(node, index))) is None else array.tolist()
        for index in range(1, 5)
    )
    assert starts is not None and ends is not None
    ranges = [range(size) for size in shape]
    for place, axis in enumerate(axes or range(len(starts))):
        start = max(starts[place], -shape[axis])  # ONNX clamps it even when it steps backwards
        ranges[axis] = ranges[axis][start : ends[place] : steps[place] if steps else 1]
    return ranges


def inner_nodes(node: ir.Node) -> list[ir.Node]:
    """Those in its subgraphs, at any depth."""
    return [inner for body in subgraphs(node) for inner in body.all_nodes()]

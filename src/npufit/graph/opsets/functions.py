"""The function bodies by which ONNX defines operators such as Attention and RMSNormalization."""

import onnx
import onnx_ir as ir

from npufit.graph.queries import opset_of, schema_at
from npufit.graph.shapes import type_proto

_DOMAIN = "npufit.expanded"


def call_schema_function(model: ir.Model, node: ir.Node) -> bool:
    """Makes the node a call of its definition, for `simplify` to inline. False: it has none."""
    schema = schema_at(node.op_type, opset_of(model))
    if schema is None:
        return False
    for name, declared in schema.attributes.items():
        if name not in node.attributes and declared.default_value.name:
            node.attributes[name] = ir.serde.deserialize_attribute(declared.default_value)
    body = _body(schema, node, opset_of(model))
    if body is None or not body.node:
        return False
    # A body declares every optional output, and computes only those that the node has.
    del body.output[len(node.outputs) :]
    for name in sorted(set(body.output).difference(*(inner.output for inner in body.node))):
        body.node.append(onnx.helper.make_node("Identity", body.input[:1], [name]))
    body.domain, body.name = _DOMAIN, f"{node.op_type}_{len(model.functions)}"
    function = ir.serde.deserialize_function(body)
    model.functions[function.identifier()] = function
    model.opset_imports[_DOMAIN] = 1
    node.domain, node.op_type = function.domain, function.name
    return True


def _body(schema: onnx.defs.OpSchema, node: ir.Node, opset: int) -> onnx.FunctionProto | None:
    def newest(versions: list[int]) -> int:
        return max((version for version in versions if version <= opset), default=0)

    if version := newest(schema.function_opset_versions):  # type: ignore[attr-defined]
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    elif version := newest(schema.context_dependent_function_opset_versions):  # type: ignore[attr-defined]
        types = [type_proto(value) if value else onnx.TypeProto() for value in node.inputs]
        try:
            data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                version,
                ir.serde.serialize_node(node).SerializeToString(),
                [kind.SerializeToString() for kind in types],
            )
        except (ValueError, RuntimeError):  # it needs a type or rank that is not known
            return None
    else:
        return None
    return onnx.FunctionProto.FromString(data)

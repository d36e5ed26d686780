"""The attributes that a node leaves out, with the values that ONNX gives them."""

from typing import Any

import onnx
import onnx_ir as ir

from npufit.graph.opsets.convert import WORKING_OPSET
from npufit.graph.queries import attribute, input_at, static_shape

# No exporter writes these out where they are not used, so no compiler can need them.
_RARELY_WRITTEN = ("auto_pad", "layout", "stash_type", "storage_order")


def omitted_attributes(node: ir.Node) -> dict[str, Any]:
    if node.domain or not onnx.defs.has(node.op_type, WORKING_OPSET):
        return {}
    known: dict[str, Any] = {}
    if node.op_type in ("Conv", "ConvTranspose"):
        weights = static_shape(input_at(node, 1))
        known = {"kernel_shape": list(weights[2:])} if weights else {}
    else:
        for name, attr in onnx.defs.get_schema(node.op_type, WORKING_OPSET).attributes.items():
            if attr.default_value.type and name not in _RARELY_WRITTEN:
                known[name] = ir.serde.deserialize_attribute(attr.default_value).value
        if node.op_type in ("AveragePool", "MaxPool"):
            known["strides"] = [1] * len(attribute(node, "kernel_shape", ()))
    return {name: known[name] for name in sorted(known) if name not in node.attributes}

"""A CPU node of a `.bin` as an ONNX model of one node, for the vendor's onnxruntime.

The board's own CPU kernels are not in the toolchain. The operator, its attributes and its
constants are those in the `.bin`; most differ from ONNX's in their names alone.
"""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from npufit.vendors.horizon.contents import Contents, Node

_OPSET, _IR_VERSION, _DOMAIN = 11, 6, "horizon"
# Operators that stand for several: the attribute that chooses, and what its values mean.
_FAMILIES = {
    "ElementWiseBinaryBroadcast": (
        "eltwise_type",
        "Add Max Mul Div Sub Pow Min Equal Less LessOrEqual Greater GreaterOrEqual And Or Mod",
    ),
    "Eltwise": (
        "eltwise_type",
        "- Sum - Sin Sinh Cos Cosh Tan Acos Acosh Asin Asinh Atan Atanh Sqrt - "
        "Reciprocal Not Round",
    ),
    "Reduction": (
        "reduction_type",
        "- ReduceSum - ReduceSumSquare ReduceMean ReduceMax ReduceLogSum ReduceMin ReduceProd",
    ),
}
_OPERATORS = {
    "Deconvolution": "ConvTranspose",
    "Dequantize": "HzDequantize",
    "GridSample": "HzGridSample",
    "Gru": "GRU",
    "HzResize": "HzResize11",
    "Lstm": "LSTM",
    "Quantize": "HzQuantize",
    "RoiPooling": "MaxRoiPool",
    "SpaceToDepth": "HzSpaceToDepth",
    "Upsample": "Resize",
    # The .bin has no axes for these, nor `keepdims` for any: it states each result's shape.
    "Squeeze": "Identity",
    "Unsqueeze": "Identity",
}
_ATTRIBUTES = {
    "alpha_value": "alpha",
    "block_size": "blocksize",
    "dilate": "dilations",
    "dimension": "axis",
    "kernel": "kernel_shape",
    "num_group": "group",
    "stride": "strides",
}
# These repeat what the node's inputs, outputs and other attributes say.
_REDUNDANT = {
    *("num_args", "num_inputs", "num_outputs", "input_num_args", "output_num_args"),
    *("bias_term", "indices", "optional_input_flag", "resize11"),
    *("input_data_format", "output_data_format"),
}
_RESIZE_MODES = {
    "Resize": {1: "nearest", 2: "linear", 3: "cubic"},
    "HzResize11": {1: "linear"},
}


def as_model(node: Node, contents: Contents) -> ir.Model | None:
    """Its inputs are the node's computed ones, each once. None: the operator is unknown."""
    attributes = {
        _ATTRIBUTES.get(key, key): value
        for key, value in node.attributes.items()
        if key not in _REDUNDANT
    }
    operator = _OPERATORS.get(node.operator, node.operator)
    if node.operator in _FAMILIES:
        key, members = _FAMILIES[node.operator]
        operator = dict(enumerate(members.split())).get(attributes.pop(key, -1), "-")
    own = operator.startswith("Hz")
    if not (own or onnx.defs.has(operator)) or None in attributes.values():
        return None
    _complete(operator, attributes, node, contents)
    values = {name: _value(name, contents) for name in (*node.inputs, *node.outputs) if name}
    made = ir.node(
        operator,
        [values.get(name) for name in node.inputs],
        attributes,
        domain=_DOMAIN if own else "",
        outputs=[values.get(name) or ir.val("") for name in node.outputs],
    )
    graph = ir.Graph(
        [values[name] for name in computed_inputs(node, contents)],
        [values[name] for name in node.outputs if name],
        nodes=[made],
        initializers=[value for value in values.values() if value.const_value is not None],
        opset_imports={"": _opset(operator, attributes, node), _DOMAIN: 1},
        name="node",
    )
    for output in graph.outputs:
        output.shape = None
    return ir.Model(graph, ir_version=_IR_VERSION)


def computed_inputs(node: Node, contents: Contents) -> list[str]:
    return [name for name in dict.fromkeys(node.inputs) if name and name not in contents.constants]


def _value(name: str, contents: Contents) -> ir.Value:
    if name in contents.constants:
        return ir.val(name, const_value=ir.tensor(contents.constants[name], name=name))
    tensor = contents.tensors[name]
    return ir.val(name, ir.DataType.from_numpy(np.dtype(tensor.dtype)), tensor.shape)


def _complete(operator: str, attributes: dict[str, Any], node: Node, contents: Contents) -> None:
    if "pad" in attributes:  # the same on both sides
        attributes["pads"] = attributes.pop("pad") * 2
    if operator == "Cast":
        attributes["to"] = _value(node.outputs[0], contents).dtype
    if operator == "MaxRoiPool":
        attributes["pooled_shape"] = [attributes.pop("pooled_h"), attributes.pop("pooled_w")]
    if operator == "HzQuantize" and "input_data_format" in node.attributes:
        attributes["data_format"] = node.attributes["input_data_format"]
    if operator in _RESIZE_MODES and "mode" in attributes:
        attributes["mode"] = _RESIZE_MODES[operator][attributes["mode"]]


def _opset(operator: str, attributes: dict[str, Any], node: Node) -> int:
    """The compiler also takes opset 10, where these had fewer inputs."""
    older = {
        "Clip": bool(attributes),
        "Pad": "pads" in attributes,
        "Resize": len(node.inputs) == 2,
    }
    return _OPSET - older.get(operator, False)

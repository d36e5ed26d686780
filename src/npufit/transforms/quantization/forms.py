"""The forms of an int8 model. Engines differ in what they fuse, so each has its fastest."""

from collections.abc import Sequence

import onnx_ir as ir

from npufit.results import Int8Form
from npufit.transforms.quantization.layers import CONVOLUTIONS, has_weights, is_depthwise

STANDARD: Int8Form = "standard"
INPUTS: Int8Form = "inputs"
FLOAT_DEPTHWISE: Int8Form = "inputs, depthwise in floats"
WEIGHTS: Int8Form = "weights"
# The standard form rounds before and after these. A Relu or a Clip is only an end of the range.
_ACTIVATIONS = frozenset(
    {"Div", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Mul", "PRelu"}
    | {"Sigmoid", "Softplus", "Swish", "Tanh"}
)


def forms_of(nodes: Sequence[ir.Node]) -> list[Int8Form]:
    """Those that differ for these integer nodes. Each rounds less than the one before."""
    layers = [*filter(has_weights, nodes)]
    convolutional = any(node.op_type in CONVOLUTIONS for node in layers)
    mixed = any(map(is_depthwise, layers)) and not all(map(is_depthwise, layers))
    return [STANDARD, *[INPUTS] * convolutional, *[FLOAT_DEPTHWISE] * mixed, WEIGHTS]


def fastest_form(engine: str, nodes: Sequence[ir.Node]) -> Int8Form:
    """OpenVINO fuses any activation, but a residual sum only if both of its terms are rounded."""
    if engine == "tvm":
        return forms_of(nodes)[-2]
    convs = [node for node in nodes if node.op_type in CONVOLUTIONS]
    after = {reader.op_type for node in convs for reader in node.outputs[0].consumers()}
    return INPUTS if engine == "openvino" and after & _ACTIVATIONS else STANDARD


def in_form(nodes: Sequence[ir.Node], form: Int8Form) -> list[ir.Node]:
    """Those of the standard form's integer nodes that this form rounds."""
    if form == STANDARD:
        return [*nodes]
    floats = {*left_in_floats(nodes, form)}
    return [node for node in nodes if has_weights(node) and node not in floats]


def left_in_floats(nodes: Sequence[ir.Node], form: Int8Form) -> list[ir.Node]:
    """The layers with weights that gain nothing by integers."""
    return [node for node in nodes if form == FLOAT_DEPTHWISE and is_depthwise(node)]

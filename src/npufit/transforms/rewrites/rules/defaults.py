"""Attributes and inputs written out or left out, for compilers that know one spelling."""

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_shape
from npufit.graph.defaults import omitted_attributes
from npufit.graph.queries import attribute, given, input_at
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import rule

_RECURRENT = "GRU LSTM RNN"
_WITH_DEFAULTS = """ArgMax ArgMin AveragePool Celu Conv ConvTranspose CumSum DepthToSpace Elu
    Flatten Gather GatherElements Gemm GridSample HardSigmoid InstanceNormalization LRN
    LayerNormalization LeakyRelu LogSoftmax LpNormalization MaxPool Mod Pad Resize RoiAlign
    ScatterElements ScatterND Selu Softmax ThresholdedRelu TopK Trilu"""


@rule("NF502", _WITH_DEFAULTS, "writes out the default attributes", asked_by=("NF153", "NF176"))
def explicit_defaults(new: Attempt) -> dict[ir.Value, ir.Value]:
    """Attributes get the values that ONNX gives them when they are left out."""
    node, omitted = new.node, omitted_attributes(new.node)
    need(bool(omitted), "it leaves no attribute out")
    need(node.op_type == "TopK" or len(given(node.outputs)) == 1, "it has further outputs")
    attributes = {**omitted, **node.attributes}
    outputs = new.op_outputs(node.op_type, len(node.outputs), *node.inputs, **attributes)
    return {old: made for old, made in zip(node.outputs, outputs, strict=True) if old.name}


@rule("NF504", _RECURRENT, "gives it a bias if it has none, and drops the attribute layout")
def plain_recurrence(new: Attempt) -> dict[ir.Value, ir.Value]:
    """A missing bias becomes zeros, and `layout=0`, which PyTorch writes out, is left to the
    default."""
    node = new.node
    need(not attribute(node, "layout"), "its batch comes first")
    need("layout" in node.attributes or not input_at(node, 3), "it is spelled so already")
    ways, rows, _ = need_shape(node.inputs[1])
    bias = input_at(node, 3) or new.weights(np.zeros((ways, 2 * rows)))
    attributes = {name: attr for name, attr in node.attributes.items() if name != "layout"}
    inputs = [*node.inputs[:3], bias, *node.inputs[4:]]
    outputs = new.op_outputs(node.op_type, len(node.outputs), *inputs, **attributes)
    return {old: made for old, made in zip(node.outputs, outputs, strict=True) if old.name}


@rule("NF527", "GRU RNN", "takes the last state from the sequence")
def state_from_sequence(new: Attempt) -> dict[ir.Value, ir.Value]:
    """The last state is the sequence's last step, or its first in the reverse direction."""
    node = new.node
    need(len(given(node.outputs)) == 2 and not node.outputs[0].uses(), "its sequence is used")
    need(not attribute(node, "layout") and not input_at(node, 4), "its steps are not plain")
    steps = new.op(node.op_type, *node.inputs, **node.attributes)
    last = need_shape(steps)[0] - 1
    places = {"forward": [last], "reverse": [0], "bidirectional": [last, 0]}
    states = [
        new.slice(new.slice(steps, 0, place, place + 1), 1, way, way + 1)
        for way, place in enumerate(places[attribute(node, "direction", "forward")])
    ]
    joined = new.op("Concat", *states, axis=1) if states[1:] else states[0]
    return {node.outputs[1]: new.reshape(joined, need_shape(node.outputs[1]))}

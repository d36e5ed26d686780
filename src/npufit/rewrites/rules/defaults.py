"""Attributes and inputs written out or left out, for compilers that know one spelling."""

import numpy as np
import onnx_ir as ir

from npufit.model.declined import need, need_shape
from npufit.model.graph import attribute, given, input_at
from npufit.rewrites.attempt import Attempt
from npufit.rewrites.rule import rule

_LAYER_NORM_DEFAULTS = {"axis": -1, "epsilon": 1e-5}
_RECURRENT = "GRU LSTM RNN"


@rule("NF502", "LayerNormalization", "writes out the default attributes")
def explicit_defaults(new: Attempt) -> ir.Value:
    """`axis` and `epsilon` get the values that ONNX gives them when they are left out."""
    node = new.node
    need(len(given(node.outputs)) == 1, "it has further outputs")
    return new.op(node.op_type, *node.inputs, **{**_LAYER_NORM_DEFAULTS, **node.attributes})


@rule("NF504", _RECURRENT, "spells it with a bias and without a layout")
def plain_recurrence(new: Attempt) -> dict[ir.Value, ir.Value]:
    """A missing bias becomes zeros, and `layout=0`, which PyTorch writes out, is left to the
    default."""
    node = new.node
    need(not attribute(node, "layout"), "its batch comes first")
    ways, rows, _ = need_shape(node.inputs[1])
    bias = input_at(node, 3) or new.weights(np.zeros((ways, 2 * rows)))
    attributes = {name: each for name, each in node.attributes.items() if name != "layout"}
    inputs = [*node.inputs[:3], bias, *node.inputs[4:]]
    outputs = new.op_outputs(node.op_type, len(node.outputs), *inputs, **attributes)
    return {old: made for old, made in zip(node.outputs, outputs, strict=True) if old.name}

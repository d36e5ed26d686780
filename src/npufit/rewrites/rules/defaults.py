"""Attributes written out, for compilers that do not know ONNX's defaults."""

import onnx_ir as ir

from npufit.model.edit import Draft
from npufit.model.graph import given
from npufit.rewrites.rule import rule

_LAYER_NORM_DEFAULTS = {"axis": -1, "epsilon": 1e-5}


@rule("NF502", ["LayerNormalization"], "writes out the default attributes")
def explicit_defaults(new: Draft) -> ir.Value | None:
    node = new.node
    if len(given(node.outputs)) > 1 or _LAYER_NORM_DEFAULTS.keys() <= node.attributes.keys():
        return None
    return new.op(node.op_type, *node.inputs, **{**_LAYER_NORM_DEFAULTS, **node.attributes})

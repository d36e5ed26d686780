"""The operators that onnxruntime's optimizer and quantizer save, in standard ones."""

from collections.abc import Sequence

import onnx_ir as ir

from npufit.graph.edit import Draft
from npufit.importing.microsoft import attention, layers, linear, quantized

_FORMS = {**attention.FORMS, **layers.FORMS, **linear.FORMS, **quantized.FORMS}
_IN_ONNXS_DOMAIN = ("QLinearConv", "QLinearMatMul", "SimplifiedLayerNormalization")


def is_fused(node: ir.Node) -> bool:
    domain = "" if node.op_type in _IN_ONNXS_DOMAIN else "com.microsoft"
    return node.domain == domain and node.op_type in _FORMS


def expand_fused(new: Draft) -> Sequence[ir.Value]:
    """A form gives a result for each of the operator's outputs, or None where it has none."""
    made = _FORMS[new.node.op_type](new)
    results = dict(enumerate([made] if isinstance(made, ir.Value) else made))
    wanted = (results.get(place) for place, value in enumerate(new.node.outputs) if value.name)
    return [value for value in wanted if value is not None]

"""A model as a part that onnxruntime runs, in a bundle for any target."""

import onnx_ir as ir

from npufit.graph.queries import specs_of
from npufit.runtime.manifest import Part

ONNX_PART = "model.onnx"


def onnx_part(model: ir.Model) -> Part:
    graph = model.graph
    return Part(ONNX_PART, "onnxruntime", specs_of(graph.inputs), specs_of(graph.outputs))

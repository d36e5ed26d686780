"""ZipMap, with which scikit-learn's classifiers turn their probabilities into dictionaries."""

import onnx


def unzip_outputs(model: onnx.ModelProto) -> list[str]:
    """Each output of a ZipMap becomes the tensor that goes into it. Returns those outputs."""
    outputs, changed = {value.name: value for value in model.graph.output}, []
    for node in model.graph.node:
        if node.op_type == "ZipMap" and node.output and node.output[0] in outputs:
            node.op_type, node.domain = "Identity", ""
            del node.attribute[:]
            tensor = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
            outputs[node.output[0]].type.CopyFrom(tensor)
            changed.append(node.output[0])
    return changed

"""Runs and prepares ONNX models, with onnxruntime alone."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

ort.set_default_logger_severity(3)

LAYERS = ["Conv", "ConvTranspose", "Gemm", "MatMul"]


def _options(level):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = level
    return options


def _session(model):
    # Optimisation would merge the rounding away, or pick integer kernels that saturate on AVX2.
    options = _options(ort.GraphOptimizationLevel.ORT_DISABLE_ALL)
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def unstacked(samples):
    for values in zip(*samples.values(), strict=True):
        yield dict(zip(samples, values, strict=True))


def run(model, *sets):
    """Returns the model's stacked outputs on each set of samples."""
    session = _session(model)
    names = [output.name for output in model.graph.output]
    results = []
    for samples in sets:
        columns = zip(*(session.run(names, feed) for feed in unstacked(samples)), strict=True)
        results.append(dict(zip(names, map(np.stack, columns), strict=True)))
    return results


def clone(model):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def trace(model, feed):
    """Returns the inputs and every node's results on one sample."""
    model = clone(model)
    names = [name for node in model.graph.node for name in node.output if name]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return feed | dict(zip(names, _session(model).run(names, feed), strict=True))


def set_nodes(graph, nodes):
    nodes = list(nodes)
    del graph.node[:]
    graph.node.extend(nodes)


def fold_constants(model, feed):
    """Turns what does not depend on the inputs' values into initializers, in place."""
    graph = model.graph
    values = trace(model, feed)
    known = {tensor.name for tensor in graph.initializer} | {""}
    nodes, folded = [], []
    for node in graph.node:
        if node.op_type == "Shape" or known.issuperset(node.input):
            known.update(node.output)
            folded += node.output
        else:
            nodes.append(node)
    used = {name for node in nodes for name in node.input}
    tensors = [tensor for tensor in graph.initializer if tensor.name in used]
    tensors += [numpy_helper.from_array(values[name], name) for name in folded if name in used]
    set_nodes(graph, nodes)
    del graph.initializer[:]
    graph.initializer.extend(tensors)
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        shape = value.type.tensor_type.shape
        del shape.dim[:]
        for size in values[value.name].shape:
            shape.dim.add(dim_value=size)
    return model


def fuse(model, feed):
    """Folds normalisations and scales into the weights, as compilers do before they round."""
    # Scales per channel need opset 13.
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    options = _options(ort.GraphOptimizationLevel.ORT_ENABLE_BASIC)
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "fused.onnx"))
        ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return fold_constants(onnx.load(options.optimized_model_filepath), feed)

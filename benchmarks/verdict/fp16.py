"""Copies of a model that are only rounded to fp16, in the ways that engines differ."""

from collections import defaultdict

import numpy as np
from engine import LAYERS, clone, set_nodes, trace
from onnx import TensorProto, helper, numpy_helper

ELEMENTWISE = {"Add", "BatchNormalization", "Clip", "Div", "Erf", "HardSigmoid", "HardSwish"}
ELEMENTWISE |= {"LeakyRelu", "Mul", "Pow", "Relu", "Sigmoid", "Sqrt", "Sub", "Tanh"}
SENSITIVE = {"Div", "LayerNormalization", "Pow", "ReduceMean", "Softmax", "Sqrt"}
LARGEST = float(np.finfo(np.float16).max)

# What each style rounds. "fused" starts from the model with its normalisations folded.
STYLES = [
    "weights",
    "fused, weights",
    "inputs, outputs",
    "weights, inputs, outputs",
    "weights, inputs, every result",
    "fused, weights, inputs, every result",
    "fused, weights, every inner result",
    "weights, inputs, fused groups",
    "fused, weights, inputs, fused groups",
    "weights, inputs, all but normalisation and softmax",
    "layer weights, layer operands",
    "fused, weights, inputs, a random half",
]


def _places(graph, rng):
    results = [name for node in graph.node for name in node.output]
    outputs = {value.name for value in graph.output}
    weights = {tensor.name for tensor in graph.initializer}
    readers = defaultdict(set)
    for node in graph.node:
        for name in node.input:
            readers[name].add(node.op_type)
    layers = [node for node in graph.node if node.op_type in LAYERS]
    operands = {name for node in layers for name in (*node.input, *node.output)}
    sensitive = {name for node in graph.node if node.op_type in SENSITIVE for name in node.output}
    return {
        "fused": set(),
        "weights": weights,
        "inputs": {value.name for value in graph.input},
        "outputs": outputs,
        "every result": set(results),
        "every inner result": set(results) - outputs,
        # A result that only elementwise nodes read never leaves the registers.
        "fused groups": outputs | {name for name in results if readers[name] - ELEMENTWISE},
        "all but normalisation and softmax": set(results) - sensitive,
        "layer weights": operands & weights,
        "layer operands": operands - weights,
        "a random half": {name for name in results if rng.random() < 0.5},
    }


def _casts(source, target):
    half = f"{target}/half"
    return [
        helper.make_node("Cast", [source], [half], to=TensorProto.FLOAT16),
        helper.make_node("Cast", [half], [target], to=TensorProto.FLOAT),
    ]


def _round(model, names, floats):
    model = clone(model)
    graph = model.graph
    for tensor in graph.initializer:
        if tensor.name in names and tensor.data_type == TensorProto.FLOAT:
            value = numpy_helper.to_array(tensor)
            # Clamping is a fault, not rounding: PP-OCR's detector has a variance of 1e8.
            if np.abs(value).max(initial=0) <= LARGEST:
                value = value.astype(np.float16).astype(np.float32)
                tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))
    names = names & floats
    inputs = {value.name: f"{value.name}/rounded" for value in graph.input if value.name in names}
    nodes = [cast for source, target in inputs.items() for cast in _casts(source, target)]
    for node in graph.node:
        node.input[:] = [inputs.get(name, name) for name in node.input]
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in names:
                node.output[index] = f"{name}/exact"
                nodes += _casts(node.output[index], name)
    set_nodes(graph, nodes)
    return model


def copies(original, fused, feed, rng):
    """Yields each style's description and model."""
    for style in STYLES:
        parts = style.split(", ")
        model = fused if "fused" in parts else original
        places = _places(model.graph, rng)
        floats = {name for name, value in trace(model, feed).items() if value.dtype == np.float32}
        yield style, _round(model, set().union(*(places[part] for part in parts)), floats)

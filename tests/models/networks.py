"""Whole networks with seeded weights, and ways to spoil or dump them."""

import re

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Builder:
    def __init__(self, prefix="", seed=0):
        self.nodes, self.weights, self.prefix = [], [], prefix
        self.random = np.random.default_rng(seed)

    def constant(self, values, dtype=np.float32):
        name = f"{self.prefix}w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def normal(self, shape, spread, mean=0.0):
        return self.constant(self.random.normal(mean, spread, shape))

    def op(self, operator, *inputs, **attributes):
        name = f"{self.prefix}/{len(self.nodes)}/{operator}"
        output = f"{name}_output_0"
        self.nodes.append(helper.make_node(operator, inputs, [output], name, **attributes))
        return output

    def model(self, shape, opset):
        self.nodes[-1].output[0] = "y"
        edges = (helper.make_tensor_value_info(*spec) for spec in (("x", 1, shape), ("y", 1, None)))
        graph = helper.make_graph(self.nodes, "net", *([edge] for edge in edges), self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        model.ir_version = 8
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def face_net(size=112, stages=((64, 2, 5), (128, 4, 1), (128, 2, 6), (128, 4, 1), (128, 2, 2))):
    """MobileFaceNet's shape (Chen et al., 2018). A stage is channels, expansion and blocks."""
    net = Builder()

    def conv(x, before, after, kernel=1, stride=1, group=1, activated=True, pad=True):
        shape = (after, before // group, kernel, kernel)
        weights = net.normal(shape, np.sqrt((1.8 if activated else 0.5) / np.prod(shape[1:])))
        settings = {"strides": [stride] * 2, "group": group, "pads": [kernel // 2 * pad] * 4}
        y = net.op("Conv", x, weights, net.normal([after], 0.1), **settings)
        return net.op("PRelu", y, net.normal([after, 1, 1], 0.05, 0.25)) if activated else y

    width, extent = stages[0][0], size // 2
    x = conv(conv("x", 3, width, 3, 2), width, width, 3, group=width)
    for index, (channels, expansion, blocks) in enumerate(stages):
        for block in range(blocks):
            stride, wide = 2 if block == 0 and index in (0, 1, 3) else 1, width * expansion
            y = conv(conv(x, width, wide), wide, wide, 3, stride, wide)
            y = conv(y, wide, channels, activated=False)
            x = net.op("Add", x, y) if stride == 1 and width == channels else y
            width, extent = channels, -(-extent // stride)
    x = conv(x, width, 4 * width)
    x = conv(x, 4 * width, 4 * width, extent, group=4 * width, activated=False, pad=False)
    net.op("Reshape", conv(x, 4 * width, width, activated=False), net.constant([1, -1], np.int64))
    return net.model([1, 3, size, size], 17)


def small_face_net():
    return face_net(32, ((16, 2, 2), (24, 2, 2)))


def transformer(opset=17, prefix="", layers=3, tokens=12, width=32):
    """Each opset spells it as an exporter of its time does."""
    net = Builder(prefix)

    def shape(*sizes):
        return net.constant(sizes, np.int64)

    def linear(x, before, after):
        product = net.op("MatMul", x, net.normal([before, after], before**-0.5))
        return net.op("Add", product, net.normal([after], 0.2))

    def norm(x):
        gain, bias = net.normal([width], 0.1, 1), net.normal([width], 0.1)
        if opset >= 17:
            return net.op("LayerNormalization", x, gain, bias, axis=-1, epsilon=1e-5)
        centred = net.op("Sub", x, net.op("ReduceMean", x, axes=[-1]))
        square = net.op("Pow", centred, net.constant(2)) if opset < 13 else None
        variance = net.op("ReduceMean", square or net.op("Mul", centred, centred), axes=[-1])
        root = net.op("Sqrt", net.op("Add", variance, net.constant(1e-5)))
        return net.op("Add", net.op("Mul", net.op("Div", centred, root), gain), bias)

    def heads(x, perm):
        split = net.op("Reshape", linear(x, width, width), shape(1, tokens, 4, width // 4))
        return net.op("Transpose", split, perm=perm)

    x = "x"
    for _ in range(layers):
        y = norm(x)
        scores = net.op("MatMul", heads(y, [0, 2, 1, 3]), heads(y, [0, 2, 3, 1]))
        scores = net.op("Mul", scores, net.constant((width / 4) ** -0.5))
        if opset < 13:
            rows = net.op("Softmax", net.op("Flatten", scores, axis=3), axis=1)
            shares = net.op("Reshape", rows, shape(1, 4, tokens, tokens))
        else:
            shares = net.op("Softmax", scores, axis=-1)
        y = net.op("MatMul", shares, heads(y, [0, 2, 1, 3]))
        y = net.op("Reshape", net.op("Transpose", y, perm=[0, 2, 1, 3]), shape(1, tokens, width))
        x = net.op("Add", x, linear(y, width, width))
        y = net.op("LeakyRelu", linear(norm(x), width, 2 * width), alpha=0.1)
        x = net.op("Add", x, linear(y, 2 * width, width))
    norm(x)
    return net.model([1, tokens, width], opset)


def tensors_of(model, feeds):
    """Every tensor by name, from plain onnxruntime."""
    tapped = onnx.ModelProto()
    tapped.CopyFrom(model)
    names = [name for node in model.graph.node for name in node.output if name]
    del tapped.graph.output[:], tapped.graph.value_info[:]
    tapped.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(tapped.SerializeToString(), options)
    return dict(zip(names, session.run(None, feeds), strict=True))


def spoil(model, feeds, random):
    """A copy with one weight or attribute changed so that its node's output moves by 5% or more,
    and that node."""
    before = tensors_of(model, feeds)
    while True:
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        node = copy.graph.node[random.integers(len(copy.graph.node))]
        if not (_spoil_attribute if random.random() < 0.4 else _spoil_weight)(copy, node, random):
            continue
        try:
            after = tensors_of(copy, feeds)
        except Exception:
            continue
        old, new = before[node.output[0]], after[node.output[0]]
        alike = all(np.shape(after[name]) == np.shape(array) for name, array in before.items())
        if alike and np.abs(new - old).max() >= 0.05 * np.abs(old).max() > 0:
            return copy, node


def _spoil_attribute(model, node, random):
    changes = {
        "alpha": lambda value: value + 0.3,
        "epsilon": lambda value: 0.5,
        "axis": lambda value: value - 1,
        "pads": lambda value: [value[0] + value[2], value[1] + value[3], 0, 0],
    }
    for attribute in node.attribute:
        if attribute.name in changes and (attribute.name != "pads" or len(attribute.ints) == 4):
            value = changes[attribute.name](helper.get_attribute_value(attribute))
            attribute.CopyFrom(helper.make_attribute(attribute.name, value))
            return True
    return False


def _spoil_weight(model, node, random):
    floats = [w for w in model.graph.initializer if w.name in node.input and w.data_type == 1]
    if not floats:
        return False
    weight = floats[random.integers(len(floats))]
    array = numpy_helper.to_array(weight).copy()
    way, spread = random.integers(3), np.abs(array).mean()
    if way == 0:
        array *= random.uniform(1.06, 1.5)
    elif way == 1:
        array += random.normal(0, spread * random.uniform(0.1, 1), array.shape)
    else:
        array.flat[random.integers(array.size)] += spread * random.uniform(1, 20)
    # Exporters share equal weights, and only this node's is to change.
    node.input[list(node.input).index(weight.name)] = "spoiled"
    model.graph.initializer.append(numpy_helper.from_array(array, "spoiled"))
    return True


def in_halves(model):
    """As an fp16 chip computes it: each weight and each float result is rounded."""
    copy = onnx.shape_inference.infer_shapes(model)
    graph = copy.graph
    floats = {
        v.name for v in (*graph.value_info, *graph.output) if v.type.tensor_type.elem_type == 1
    }
    for weight in graph.initializer:
        if weight.data_type == 1:
            rounded = numpy_helper.to_array(weight).clip(-65504, 65504).astype(np.float16)
            weight.CopyFrom(numpy_helper.from_array(rounded.astype(np.float32), weight.name))
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if (name := node.output[0]) in floats:
            node.output[0] = f"{name}.wide"
            nodes.append(helper.make_node("Cast", [f"{name}.wide"], [f"{name}.half"], to=10))
            nodes.append(helper.make_node("Cast", [f"{name}.half"], [name], to=1))
    graph.CopyFrom(helper.make_graph(nodes, "halves", graph.input, graph.output, graph.initializer))
    return copy


def blocked(array, block):
    """NC1HWC0."""
    padded = np.pad(array, [(0, 0), (0, -array.shape[1] % block), (0, 0), (0, 0)])
    return padded.reshape(len(array), -1, block, *array.shape[2:]).transpose(0, 1, 3, 4, 2)


def tiled(array):
    """FRACTAL_NZ, by its definition: the value at row h and column w is in tile [w1, h1]."""
    height, width = array.shape[-2:]
    tiles = np.zeros((*array.shape[:-2], -(-width // 16), -(-height // 16), 16, 16), array.dtype)
    for h, w in np.ndindex(height, width):
        tiles[..., w // 16, h // 16, h % 16, w % 16] = array[..., h, w]
    return tiles


LAYOUTS = {
    "NCHW": lambda array: array,
    "NHWC": lambda array: array.transpose(0, 2, 3, 1),
    "NC1HWC0": lambda array: blocked(array, 16),
}


def board_dump(folder, model, feeds, layout="NCHW", leave_out=()):
    """Files named as a Rockchip board names them, from a run in fp16."""
    folder.mkdir()
    tensors = tensors_of(in_halves(model), feeds)
    for number, node in enumerate(model.graph.node):
        array = tensors[node.output[0]]
        if node.op_type not in leave_out and array.dtype.kind == "f":
            name, shape = re.sub(r"[/:]", "_", node.output[0]), "_".join(map(str, array.shape))
            file = folder / f"{number:03}_{node.op_type}_{name}_shape_{shape}_float.npy"
            with np.errstate(over="ignore"):
                np.save(file, (LAYOUTS[layout](array) if array.ndim == 4 else array).astype("f2"))
    return folder

"""Seeded graphs of up to 30 or so nodes, with branches, at any opset. No rule was made for them."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

_UNARY = (
    "Abs Atan Cos Elu Erf HardSigmoid LeakyRelu Neg Relu Selu Sigmoid Sin Softplus Softsign Tanh"
)
_MOST_VALUES = 20_000
# The opset from which an operator takes its axes as an input.
_AXES_AS_INPUT = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}


def random_graph(seed):
    return Grower(seed).model()


class Grower:
    """Each step takes a float tensor and returns one, or None where it does not apply."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.opset = self.pick(11, 12, 13, 14, 17, 18, 19, 19, 20, 21)
        self.nodes, self.weights, self.types = [], {}, {}
        image = [self.pick(1, 1, 1, 2), self.pick(3, 4, 8, 12, 16), *self.sizes(2)]
        shape = self.pick(image, image, image, [1, *self.sizes(2)], self.sizes(2))
        self.inputs = ["x", "z"][: self.pick(1, 1, 2)]
        for name in self.inputs:
            self.types[name] = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape)
        self.made = list(self.inputs)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def sizes(self, count):
        return [self.pick(4, 6, 7, 8, 8, 12, 16) for _ in range(count)]

    def shape(self, name):
        return [size.dim_value for size in self.types[name].tensor_type.shape.dim]

    def axis(self, x):
        rank = len(self.shape(x))
        return int(self.random.integers(min(1, rank - 1), rank))

    def normal(self, *shape, scale=1.0):
        return np.asarray(self.random.standard_normal(shape) * scale, np.float32)

    def operand(self, value):
        if isinstance(value, str):
            return value
        name, array = f"k{len(self.types)}", np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.weights[name] = numpy_helper.from_array(array, name)
        self.types[name] = helper.make_tensor_type_proto(self.weights[name].data_type, array.shape)
        return name

    def op(self, operator, *operands, count=1, **attributes):
        if "axes" in attributes and self.opset >= _AXES_AS_INPUT.get(operator, 18):
            operands = (*operands, attributes.pop("axes"))
        inputs = [self.operand(operand) for operand in operands]
        outputs = [f"t{len(self.nodes)}_{place}" for place in range(count)]
        node = helper.make_node(operator, inputs, outputs, f"n{len(self.nodes)}", **attributes)
        self.types |= onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(operator, self.opset),
            node,
            {name: self.types[name] for name in inputs if name},
            self.weights,
            opset_imports=[helper.make_opsetid("", self.opset)],
        )
        self.nodes.append(node)
        return outputs[0] if count == 1 else outputs

    def model(self):
        for _ in range(int(self.random.integers(3, 11))):
            self.grow(STEPS)
        return self.finished()

    def grow(self, steps):
        y = None
        while y is None:
            x, kept = self.pick(*self.made[-2:], *self.made[-1:] * 4), len(self.nodes)
            y = self.pick(*steps)(self, x)
            if y is None or not 4 <= math.prod(self.shape(y)) <= _MOST_VALUES:
                y, self.nodes = None, self.nodes[:kept]
        self.made.append(y)

    def finished(self, more_outputs=()):
        read = {name for node in self.nodes for name in node.input}
        outputs = [name for name in self.made if name not in {*read, *self.inputs}]
        outputs = [*dict.fromkeys([*outputs, *more_outputs])]
        edges = [
            [helper.make_value_info(name, self.types[name]) for name in names]
            for names in ([name for name in self.inputs if name in read], outputs)
        ]
        weights = [tensor for name, tensor in self.weights.items() if name in read]
        graph = helper.make_graph(self.nodes, "random", *edges, weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def unary(self, x):
        newer = ["HardSwish"] * (self.opset >= 14) + ["Mish"] * (self.opset >= 18)
        return self.op(self.pick(*_UNARY.split(), *newer, *["Gelu"] * (self.opset >= 20)), x)

    def of_positives(self, x):
        positive = self.op("Add", self.op("Sigmoid", x), 0.5)
        if self.pick(True, False):
            return self.op("Pow", positive, self.pick(2.0, 3.0, 0.5, -1.0, 1.5))
        return self.op(self.pick("Exp", "Log", "Reciprocal", "Sqrt"), positive)

    def gated(self, x):
        return self.op("Mul", x, self.op(self.pick("Sigmoid", "HardSigmoid", "Tanh"), x))

    def clip(self, x):
        return self.op("Clip", x, *self.pick((0.0, 6.0), (-0.5, 0.5), (-1.0,), ("", 1.0)))

    def with_constant(self, x):
        shape, axis = self.shape(x), self.axis(x)
        along = [shape[axis], *[1] * (len(shape) - axis - 1)]
        other = self.normal(*self.pick([], along, along, shape))
        operator = self.pick("Add", "Div", "Max", "Min", "Mul", "PRelu", "Sub")
        if operator in ("Div", "PRelu"):
            return self.op(operator, x, np.abs(other) + 0.5)
        return self.op(operator, *self.pick((x, other), (other, x)))

    def partner(self, x):
        alike = [name for name in self.made if name != x and self.shape(name) == self.shape(x)]
        return self.pick(*alike) if alike else self.unary(x)

    def join(self, x):
        other, operator = self.partner(x), self.pick("Add", "Add", "Max", "Min", "Mul", "Sub", "")
        if operator:
            return self.op(operator, x, other)
        return self.op("Concat", x, other, axis=self.axis(x))

    def choice(self, x):
        if self.pick(True, False):
            return self.op("Where", self.op("Greater", x, 0.0), x, self.op("Mul", x, 0.25))
        return self.op("Where", self.normal(self.shape(x)[-1]) > 0, x, self.partner(x))

    def window(self, x, kernels):
        rank = len(self.shape(x)) - 2
        kernel, stride = self.pick(*kernels), self.pick(1, 1, 2, 3)
        if not 1 <= rank <= 2 or min(self.shape(x)[2:]) < kernel:
            return None
        pads = self.pick(
            [0] * 2 * rank, [kernel // 2] * 2 * rank, [0] * rank + [kernel // 2] * rank
        )
        return {"kernel_shape": [kernel] * rank, "strides": [stride] * rank, "pads": pads}

    def conv(self, x):
        if not (own := self.window(x, (1, 1, 2, 3, 3, 5))):
            return None
        channels = self.shape(x)[1]
        groups = self.pick(1, 1, channels, math.gcd(channels, 2), math.gcd(channels, 4))
        filters = groups * self.pick(1, 2) if groups == channels else self.pick(4, 8, 12, 16)
        kernel = [channels // groups, *own["kernel_shape"]]
        w = self.normal(filters, *kernel, scale=math.prod(kernel) ** -0.5)
        if self.pick(0, 0, 0, 1) and min(self.shape(x)[2:]) > 2 * kernel[1]:
            own["dilations"] = [2] * len(kernel[1:])
        return self.op("Conv", x, w, *[self.normal(filters)] * self.pick(0, 1), group=groups, **own)

    def transposed_conv(self, x):
        if not (own := self.window(x, (2, 3, 4))):
            return None
        channels, filters = self.shape(x)[1], self.pick(4, 8)
        w = self.normal(channels, filters, *own["kernel_shape"], scale=channels**-0.5)
        return self.op("ConvTranspose", x, w, *[self.normal(filters)] * self.pick(0, 1), **own)

    def pool(self, x):
        if not (own := self.window(x, (2, 3, 3, 5))):
            return None
        if self.pick(True, False):
            return self.op("MaxPool", x, **own)
        return self.op("AveragePool", x, count_include_pad=self.pick(0, 1), **own)

    def squeeze_and_excite(self, x):
        if len(self.shape(x)) != 4:
            return None
        pooled = self.op(self.pick("GlobalAveragePool", "GlobalMaxPool"), x)
        channels = self.shape(x)[1]
        mixed = self.op("Conv", pooled, self.normal(channels, channels, 1, 1, scale=0.3))
        return self.op("Mul", x, self.op("Sigmoid", mixed))

    def normalise(self, x):
        shape = self.shape(x)
        if len(shape) < 2:
            return None
        scale, shift, mean = (self.normal(shape[1]) for _ in range(3))
        if self.pick(True, False) and self.opset >= 17 and shape[-1] >= 6:
            return self.op("LayerNormalization", x, *self.normal(self.pick(1, 2), shape[-1]))
        if self.pick(True, False) and len(shape) > 2 and math.prod(shape[2:]) >= 8:
            return self.op("InstanceNormalization", x, scale, shift)
        return self.op("BatchNormalization", x, scale, shift, mean, np.abs(scale) + 0.5)

    def softmax(self, x):
        axis = self.pick(-1, self.axis(x))
        return self.op(self.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=axis)

    def reduce(self, x):
        operator = "Reduce" + self.pick("L1", "L2", "Max", "Mean", "Mean", "Min", "Sum")
        axes = sorted({self.axis(x), self.axis(x)})
        y = self.op(operator, x, axes=axes, keepdims=(keep := self.pick(1, 1, 0)))
        return self.op(self.pick("Add", "Sub"), x, y) if keep and self.pick(True, False) else y

    def product(self, x):
        shape, width = self.shape(x), self.pick(4, 7, 8, 16)
        w = self.normal(shape[-1], width, scale=shape[-1] ** -0.5)
        if len(shape) == 2 and self.pick(True, False):
            return self.op("Gemm", x, w.T, self.normal(width), transB=1)
        y = self.op("MatMul", x, w)
        return self.op("Add", y, self.normal(width)) if self.pick(True, False) else y

    def attention(self, x):
        rank, other = len(self.shape(x)), self.partner(x)
        if rank < 2:
            return None
        keys = self.op("Transpose", other, perm=[*range(rank - 2), rank - 1, rank - 2])
        scores = self.op("Mul", self.op("MatMul", x, keys), 0.1)
        return self.op("MatMul", self.op("Softmax", scores, axis=-1), self.pick(x, other))

    def transpose(self, x):
        rest = self.random.permutation(len(self.shape(x)) - 1) + 1
        return self.op("Transpose", x, perm=[0, *rest.tolist()])

    def reshape(self, x):
        shape, axis = self.shape(x), self.axis(x)
        way = self.pick("merge", "part", "flatten", "unit")
        if way == "flatten":
            return self.op("Flatten", x, axis=axis)
        if way == "merge":
            return self.op("Reshape", x, [*shape[: axis - 1], -1, *shape[axis + 1 :]][: len(shape)])
        if len(shape) > 3:
            return self.op("Squeeze", x, axes=[axis]) if shape[axis] == 1 else None
        if way == "unit":
            return self.op("Unsqueeze", x, axes=[axis + self.pick(0, 1)])
        return self.op(
            "Reshape", x, [*shape[:axis], math.gcd(shape[axis], 4), -1, *shape[axis + 1 :]]
        )

    def shuffle(self, x):
        shape, groups = self.shape(x), self.pick(2, 4)
        if len(shape) != 4 or shape[1] % groups:
            return None
        parted = self.op("Reshape", x, [shape[0], groups, -1, *shape[2:]])
        return self.op("Reshape", self.op("Transpose", parted, perm=[0, 2, 1, 3, 4]), shape)

    def depth(self, x):
        shape = self.shape(x)
        if len(shape) == 4 and shape[1] % 4 == 0 and self.pick(True, False):
            return self.op("DepthToSpace", x, blocksize=2, mode=self.pick("CRD", "DCR"))
        even = len(shape) == 4 and shape[2] % 2 == shape[3] % 2 == 0
        return self.op("SpaceToDepth", x, blocksize=2) if even else None

    def select(self, x):
        axis = self.axis(x)
        size, way = self.shape(x)[axis], self.pick("slice", "slice", "gather", "split")
        if way == "gather":
            order = self.random.permutation(size)
            return self.op("Gather", x, self.pick(order, order[: size // 2], order[0]), axis=axis)
        if way == "split":
            own = {"num_outputs": 2} if self.opset >= 18 else {}
            halves = size % 2 == 0 and self.op("Split", x, count=2, axis=axis, **own)
            return self.op(self.pick("Add", "Mul"), *halves) if halves else None
        start, end, step = self.pick((1, size, 1), (0, -1, 1), (0, size, 2), (-1, -size - 1, -1))
        return self.op("Slice", x, [start], [end], [axis], [step])

    def pad(self, x):
        shape, mode = self.shape(x), self.pick("constant", "constant", "edge", "reflect")
        axes = self.pick([self.axis(x)], range(2, len(shape)))
        pads = [self.pick(0, 1, 2) * (a in axes and shape[a] > 2) for a in [*range(len(shape))] * 2]
        fill = [0.5] * (mode == "constant") * self.pick(0, 0, 1)
        return self.op("Pad", x, pads, *fill, mode=mode)

    def repeat(self, x):
        shape, axis = self.shape(x), self.axis(x)
        if shape[axis] == 1:
            return self.op("Expand", x, [*shape[:axis], 4, *shape[axis + 1 :]])
        return self.op("Tile", x, [1 + (place == axis) for place in range(len(shape))])

    def resize(self, x):
        if len(self.shape(x)) != 4:
            return None
        factor, mode = self.pick(2.0, 2.0, 3.0, 0.5), self.pick("nearest", "linear")
        own = {"coordinate_transformation_mode": self.pick("half_pixel", "asymmetric")}
        own |= {"nearest_mode": "floor"} if mode == "nearest" else {}
        region = "" if self.opset >= 13 else np.zeros(0, np.float32)
        return self.op("Resize", x, region, [1, 1, factor, factor], mode=mode, **own)


STEPS = (
    *[Grower.conv] * 5,
    *[Grower.unary, Grower.with_constant, Grower.join] * 3,
    *[Grower.pool, Grower.normalise, Grower.product, Grower.reshape, Grower.select] * 2,
    *[Grower.transpose, Grower.reduce, Grower.pad] * 2,
    *(Grower.of_positives, Grower.gated, Grower.clip, Grower.choice, Grower.transposed_conv),
    *(Grower.squeeze_and_excite, Grower.softmax, Grower.attention, Grower.shuffle, Grower.depth),
    *(Grower.repeat, Grower.resize),
)

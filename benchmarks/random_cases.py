"""Small models of one randomly drawn operator, shape and axis. No profile was made from them."""

import numpy as np

from npufit.probing.case import Case, Data, make_model, weights

UNARY = (
    "Abs Atan Ceil Celu Cos Elu Erf Exp Floor HardSigmoid HardSwish LeakyRelu Log Mish Neg "
    "Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Tanh"
)
BINARY = "Add Div Greater Max Mean Min Mul Sub"
REDUCTIONS = "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare"
ON_AXIS = "ArgMax LogSoftmax LpNormalization Softmax"
POSITIVE = (0.5, 2.0)


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.image = (self.pick(1, 1, 1, 2), self.pick(3, 8, 12, 16, 24, 32, 64), *self.sizes(2))
        rank = self.pick(2, 3, 3, 4, 4, 4, 4, 4)
        self.shape = self.image if rank == 4 else (1, *self.sizes(2))[-rank:]
        self.axis = int(self.random.integers(1, rank))

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def sizes(self, count):
        return tuple(self.pick(7, 8, 12, 14, 16, 20, 28, 32, 40, 56, 64) for _ in range(count))

    def unary(self):
        name = self.pick(*UNARY.split())
        return (
            name,
            [Data(self.shape, within=POSITIVE if name in "Log Reciprocal Sqrt" else None)],
            {},
        )

    def binary(self):
        x = Data(self.shape, within=POSITIVE)
        narrow = tuple(1 if axis == self.axis else size for axis, size in enumerate(self.shape))
        other = self.pick(x, 1.5, Data(narrow, within=POSITIVE), np.abs(weights(*narrow)) + 1)
        return self.pick(*BINARY.split()), [x, other], {}

    def power(self):
        return "Pow", [Data(self.shape, within=POSITIVE), self.pick(2.0, 2.5, 0.5, -2.0, 3.0)], {}

    def reduction(self):
        name = "Reduce" + self.pick(*REDUCTIONS.split())
        x = Data(self.shape, within=(0.9, 1.1) if name == "ReduceProd" else None)
        return name, [x, [self.axis]], {"keepdims": self.pick(1, 1, 0)}

    def on_axis(self):
        return self.pick(*ON_AXIS.split()), [Data(self.shape)], {"axis": self.axis}

    def layer_norm(self):
        scale = weights(self.shape[-1])
        return "LayerNormalization", [Data(self.shape), scale, scale], {"axis": -1, "epsilon": 1e-5}

    def conv(self):
        channels, size = self.image[1], self.pick(1, 3, 5, 7)
        groups = self.pick(1, 1, channels)
        own = {"group": groups, "strides": [self.pick(1, 1, 2, 3, 4)] * 2, "pads": [size // 2] * 4}
        return "Conv", [Data(self.image), weights(channels, channels // groups, size, size)], own

    def transposed_conv(self):
        stride, channels = self.pick(2, 2, 3, 4), self.image[1]
        kernel = weights(channels, 8, *[stride + self.pick(0, 1, 2)] * 2)
        return "ConvTranspose", [Data(self.image), kernel], {"strides": [stride] * 2}

    def pool(self):
        own = {"kernel_shape": [self.pick(2, 3, 5)] * 2, "strides": [self.pick(1, 2, 3)] * 2}
        return self.pick("AveragePool", "MaxPool"), [Data(self.image)], own

    def resize(self):
        factor = self.pick(2, 2, 3, 0.5, 1.5)
        sizes = [*self.image[:2], *(int(size * factor) for size in self.image[2:])]
        own = {
            "mode": self.pick("nearest", "linear", "linear", "cubic"),
            "coordinate_transformation_mode": self.pick(
                "half_pixel", "asymmetric", "align_corners"
            ),
        }
        return "Resize", [Data(self.image), None, None, sizes], own

    def product(self):
        return "MatMul", [Data(self.shape), weights(self.shape[-1], *self.sizes(1))], {}

    def transpose(self):
        perm = list(range(len(self.shape)))
        other = self.pick(*(axis for axis in perm if axis != self.axis))
        perm[self.axis], perm[other] = other, self.axis
        return "Transpose", [Data(self.shape)], {"perm": perm}

    def movement(self):
        x, length, rank = Data(self.shape), self.shape[self.axis], len(self.shape)
        on_axis = [int(axis == self.axis) for axis in range(rank)]
        order = self.random.permutation(length)[: self.pick(length, 3)].tolist()
        return self.pick(
            ("Slice", [x, [1], [length], [self.axis], [self.pick(1, 1, 2, 3)]], {}),
            ("Concat", [x, x], {"axis": self.axis}),
            ("Tile", [x, [1 + axis for axis in on_axis]], {}),
            ("Pad", [x, on_axis * 2], {"mode": self.pick("constant", "reflect", "edge")}),
            ("Gather", [x, order], {"axis": self.axis}),
            ("Trilu", [x], {}),
        )


KINDS = (
    *[Draw.unary] * 5,
    *[Draw.binary, Draw.reduction, Draw.movement] * 3,
    *(Draw.power, Draw.on_axis, Draw.layer_norm, Draw.conv, Draw.transposed_conv, Draw.pool),
    *(Draw.resize, Draw.product, Draw.transpose),
)


def random_case(seed):
    """A name, a model and a sample for it."""
    draw = Draw(seed)
    operator, operands, attributes = draw.pick(*KINDS)(draw)
    case = Case(operator, operands, attributes, between=draw.pick(True, True, True, False))
    return f"{operator} {list(operands[0].shape)} {attributes}", *make_model(case)

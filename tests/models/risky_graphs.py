"""Random graphs with what goes wrong beyond the samples: epsilons, masks, integers and state."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper

from random_graphs import STEPS, Grower

# No name says what its input is for.
NAMES = ("mask", "attention_mask", "valid", "ids", "pos", "features", "logits", "length", "aux")
_EPSILONS = (1e-3, 1e-5, 1e-6, 1e-8, 1e-9, 1e-10, 1e-12, 1e-14, 1e-20)
_FILLS = (-1e4, -1e5, -1e9, -1e30, float(np.finfo(np.float32).min))


@dataclass(frozen=True)
class Input:
    # "signal", "mask", "index", "number" or "state".
    role: str
    shape: list
    dtype: str
    # Of an index: the length of its table.
    rows: int = 0


@dataclass(frozen=True)
class Drawn:
    model: onnx.ModelProto
    inputs: dict[str, Input]
    # For each input that is state, the output that feeds it.
    state: dict[str, str]


def risky_graph(seed, *, with_state=False):
    return RiskyGrower(seed).drawn(with_state)


class RiskyGrower(Grower):
    def drawn(self, with_state):
        self.roles = {name: Input("signal", self.shape(name), "float32") for name in self.inputs}
        self.state = {}
        plan = [STEPS] * self.pick(0, 1, 2, 3, 4, 6) + [_RISKS] * self.pick(1, 1, 2, 3)
        for place in self.random.permutation(len(plan)):
            self.grow(plan[place])
        if with_state:
            self.made.append(self.pick(*_MEMORIES)(self, self.op("Tanh", self.made[-1])))
        model = self.finished([self.made[-1], *self.state.values()])
        inputs = {value.name: self.roles[value.name] for value in model.graph.input}
        return Drawn(model, inputs, self.state)

    def new_input(self, role, shape, dtype, rows=0):
        name = self.pick(*NAMES)
        name += f"_{len(self.inputs)}" * (name in self.inputs)
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.types[name] = helper.make_tensor_type_proto(element, shape)
        self.inputs.append(name)
        self.roles[name] = Input(role, list(shape), dtype, rows)
        return name

    def floats(self, x):
        is_float = self.types[x].tensor_type.elem_type == TensorProto.FLOAT
        return x if is_float else self.op("Cast", x, to=TensorProto.FLOAT)

    def square(self, x):
        return self.op("Mul", x, x) if self.pick(True, False) else self.op("Pow", x, 2.0)

    def along_rows(self, operator, x):
        return self.op(operator, x, axes=[-1])

    def floor(self, x):
        """Of a tensor that is not negative."""
        small, way = self.pick(*_EPSILONS), self.pick("Add", "Add", "Max", "Clip", "Where", "Sub")
        if way == "Where":
            if self.pick(True, False):
                return self.op("Where", self.op("Less", x, small), small, x)
            return self.op("Where", self.op("Greater", x, small), x, small)
        if way in ("Clip", "Sub"):
            return self.op(way, x, small if way == "Clip" else -small)
        constant = np.full(self.pick([], [], [1], self.shape(x)[-1:]), small)
        return self.op(way, *self.pick((x, constant), (constant, x)))

    def over_root(self, x, power):
        way = self.pick("Div", "Div", "Reciprocal", "Pow")
        if way == "Pow":
            return self.op("Mul", x, self.op("Pow", power, -0.5))
        root = self.op("Sqrt", power)
        return self.op("Div", x, root) if way == "Div" else self.op("Mul", x, self.op(way, root))

    def logarithm(self, x):
        way = self.pick("square", "square", "Abs", "Relu", "Softmax")
        way = "Abs" if way == "Softmax" and len(self.shape(x)) == 1 and self.opset < 13 else way
        power = self.square(x) if way == "square" else self.op(way, x)
        if self.pick(True, False, False):  # a bank of filters
            power = self.op("MatMul", power, np.abs(self.normal(self.shape(x)[-1], 8, scale=0.3)))
        power = self.floor(power)
        power = self.op("Sqrt", power) if self.pick(True, False, False, False) else power
        return self.op("Mul", self.op("Log", power), self.pick(0.1, 0.25, 0.4343))

    def ratio(self, x):
        way = self.pick("phase", "share", "root")
        if way == "phase":
            power = self.op("Add", self.square(x), self.square(self.partner(x)))
            return self.over_root(x, self.floor(power))
        size = self.op("Abs", x)
        if way == "root":
            return self.op("Pow", self.floor(size), self.pick(0.5, 0.3, 0.1))
        return self.op("Div", size, self.floor(self.along_rows("ReduceSum", size)))

    def to_unit_size(self, x):
        way = self.pick("length", "mean square", "variance", "deviation", "operator")
        if self.shape(x)[-1] < 4:
            return None
        if way == "length":
            return self.op("Div", x, self.floor(self.along_rows("ReduceL2", x)))
        if way == "operator" and self.opset >= 17:
            scale = self.normal(self.shape(x)[-1])
            return self.op("LayerNormalization", x, scale, epsilon=self.pick(*_EPSILONS))
        if way != "mean square":
            x = self.op("Sub", x, self.along_rows("ReduceMean", x))
        power = self.along_rows("ReduceMean", self.square(x))
        if way == "deviation":
            return self.op("Div", x, self.floor(self.op("Sqrt", power)))
        return self.over_root(x, self.floor(power))

    def mask_for(self, x):
        *outer, last = self.shape(x)
        dtype = self.pick("bool", "int64", "int64", "int32", "uint8", "float32")
        return self.new_input("mask", [*self.pick(outer, [1] * len(outer)), last], dtype)

    def where_kept(self, mask, x, fill):
        dtype, way = self.roles[mask].dtype, self.pick("Cast", "Equal", "Greater")
        if dtype == "bool":
            return self.op("Where", mask, x, fill)
        if way == "Equal" and dtype != "uint8":
            return self.op("Where", self.op("Equal", mask, np.zeros((), dtype)), fill, x)
        if way == "Greater":
            return self.op("Where", self.op("Greater", self.floats(mask), 0.5), x, fill)
        return self.op("Where", self.op("Cast", mask, to=TensorProto.BOOL), x, fill)

    def filled(self, x):
        mask, fill = self.mask_for(x), self.pick(*_FILLS)
        if self.pick(True, False):
            scores = self.where_kept(mask, x, self.pick(fill, fill, -np.inf))
        else:
            hidden = self.op("Sub", 1.0, self.floats(mask))
            scores = self.op("Add", x, self.op("Mul", hidden, fill))
        return (
            self.op("Softmax", scores, axis=-1)
            if self.pick(1, 1, 0)
            else self.op("Sigmoid", scores)
        )

    def masked(self, x):
        mask, way = self.mask_for(x), self.pick("Where", "Mul", "mean")
        if way == "Where":
            return self.where_kept(mask, x, 0.0)
        kept = self.op("Mul", x, weights := self.floats(mask))
        if way == "Mul":
            return kept
        count = self.floor(self.along_rows("ReduceSum", weights))
        return self.op("Add", x, self.op("Div", self.along_rows("ReduceSum", kept), count))

    def looked_up(self, x):
        *outer, last = self.shape(x)
        rows, dtype = self.pick(5, 50, 300, 3000), self.pick("int64", "int64", "int32")
        index = self.new_input("index", outer or [1], dtype, rows)
        return self.op("Add", x, self.op("Gather", self.normal(rows, last), index))

    def computed(self, x):
        *outer, last = self.shape(x)
        dtype, way = self.pick("int64", "int64", "int32"), self.pick("hash", "digit", "size", "is")
        number = self.new_input("number", outer or [1], dtype)

        def by(operator, value, constant):
            return self.op(operator, value, np.array(constant, dtype))

        if way in ("hash", "digit"):
            factor = self.pick(31, 1009, 2654435761 if dtype == "int64" else 7)
            mixed = by("Mul", number, factor) if way == "hash" else by("Div", number, 10)
            index = by("Mod", by("Add", mixed, 3), rows := self.pick(10, 97))
            return self.op("Add", x, self.op("Gather", self.normal(rows, last), index))
        if way == "is":
            term = self.floats(by(self.pick("Equal", "Greater"), number, self.pick(0, 3, 30000)))
        else:
            term = self.op("Mul", self.floats(by("Sub", number, 1)), self.pick(0.1, 1e-3))
        return self.op("Add", x, self.op("Unsqueeze", term, axes=[len(outer) or 1]))

    def remembered(self, shape, update):
        before = self.new_input("state", shape, "float32")
        self.state[before] = update(before)
        return self.state[before]

    def count(self):
        return self.remembered([1], lambda count: self.op("Add", count, 1.0))

    def running_mean(self, x):
        total = self.remembered(self.shape(x), lambda total: self.op("Add", total, x))
        return self.op("Div", total, self.count())

    def clock(self, x):
        return self.op("Add", x, self.op("Mul", self.count(), 1e-3))

    def slow_average(self, x):
        rate, by_steps = self.pick(0.1, 1e-2, 1e-3, 3e-4), self.pick(True, False)

        def update(mean):
            if by_steps:
                return self.op("Add", mean, self.op("Mul", self.op("Sub", x, mean), rate))
            return self.op("Add", self.op("Mul", mean, 1 - rate), self.op("Mul", x, rate))

        return self.op("Mul", self.remembered(self.shape(x), update), 2.0)


_RISKS = (
    *[RiskyGrower.logarithm, RiskyGrower.to_unit_size] * 2,
    *(RiskyGrower.ratio, RiskyGrower.filled, RiskyGrower.masked),
    *(RiskyGrower.looked_up, RiskyGrower.computed),
)
_MEMORIES = (RiskyGrower.running_mean, RiskyGrower.clock, *[RiskyGrower.slow_average] * 2)

"""Seeded shapes, axes, windows and small models, which the rules' property tests draw from."""

import numpy as np

from graphs import dims, of


class Dice:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.within = (-2.0, 2.0)
        self.shape = self.numbers(2, 9, self.number(2, 5))
        self.axis = self.number(0, len(self.shape) - 1)

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def numbers(self, low, high, count):
        return [self.number(low, high) for _ in range(count)]

    def pick(self, *options):
        return options[self.number(0, len(options) - 1)]

    def image(self, rank=2):
        return [self.number(1, 2), self.pick(2, 4, 6), *self.numbers(7, 13, rank)]

    def of(self, body, inputs=1, **weights):
        return of(body, *[self.shape] * inputs, **weights)

    def unary(self, *operators):
        return self.of(f"y = {self.pick(*operators)}(x)")

    def reduction(self, *operators, axes=None):
        rank = len(self.shape)
        axes = axes or self.random.permutation(rank)[: self.number(1, 2)] - self.pick(0, rank)
        return self.of(f"y = {self.pick(*operators)}<keepdims = {self.pick(0, 1)}>(x, a)", a=axes)

    def window(self, rank, *more, dilations=(1, 1), strides=(1, 3)):
        kernel = self.numbers(2, 3, rank)
        attributes = [f"kernel_shape = {dims(kernel)}", *more]
        attributes.append(f"strides = {dims(self.numbers(*strides, rank))}")
        attributes.append(f"dilations = {dims(self.numbers(*dilations, rank))}")
        attributes.append(f"pads = {dims(self.numbers(0, 1, 2 * rank))}")
        return kernel, ", ".join(attributes)

    def recurrent(self, operator, extra="", inputs="x, w, r, b"):
        direction = self.pick("forward", "reverse", "bidirectional")
        ways, (steps, batch, size, hidden) = 1 + (direction[0] == "b"), self.numbers(1, 4, 4)
        rows = hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[operator]
        return of(
            f'a, h = {operator}<hidden_size = {hidden}, direction = "{direction}" {extra}>'
            f"({inputs}) y = Add(a, h)",
            (steps, batch, size),
            (ways, batch, hidden),
            w=(ways, rows, size),
            r=(ways, rows, hidden),
            b=(ways, 2 * rows),
        )

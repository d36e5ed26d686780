"""Random models for the rules that whole networks need: masks, attentions, heads and norms."""

import numpy as np
from regions import cosine_attention, detector_heads, embedding, guarded_by_input, positions

from dice import Dice
from graphs import dims, of
from rule_examples import ROOT_OF_SQUARES


class RegionDraw(Dice):
    def nf580(self):
        rows = self.number(2, 9)
        mask = np.where(np.eye(rows) + self.random.random((rows, rows)) > 0.5, 0, -np.inf)
        body = "s = MatMul(x, z) t = Add(s, m) p = Softmax(t) n = IsNaN(p) y = Where(n, k, p)"
        return of(body, (2, rows, 3), (2, 3, rows), m=mask.astype("f"), k=0.0)

    def mask(self, **own):
        first, second = (self.pick("Equal", "Greater", "LessOrEqual", "Less") for _ in range(2))
        use = self.pick("Cast<to = 1>(n)", "Where(n, p, q)")
        body = f"a = {first}(x, k) b = {second}(k, z) c = {self.pick('And', 'Or', 'Xor')}(a, b)"
        return self.of(f"{body} n = Not(c) y = {use}", 2, p=2.0, q=-3.0, **own)

    def nf581(self):
        self.within = (-1, 4)
        return self.pick(self.mask(dtype="int64", k=1), positions(self.number(2, 40)))

    def nf579(self):
        self.within = (-1.0, 1.6)
        return guarded_by_input(self.number(2, 9), self.pick("m, k", "k, m"))

    def nf583(self):
        rows, columns = self.numbers(2, 9, 2)
        self.within = (-min(rows, columns), min(rows, columns))
        operator, shape = self.pick(
            ("Gather", (3, 4)), ("GatherElements<axis = 1>", (rows, 5)), ("GatherND", (7, 2))
        )
        return of(f"y = {operator}(table, x)", shape, dtype="int64", table=(rows, columns))

    def nf584(self):
        rows = self.number(2, 300)
        self.within = (-rows * self.pick(0, 1), rows)
        return embedding(rows, self.numbers(1, 5, self.number(1, 3)))

    def nf585(self):
        return cosine_attention(*self.numbers(2, 6, 3), batch=self.number(1, 2))

    def nf589(self):
        self.within = (-(reach := self.pick(0.01, 300.0, 5000.0)), reach)
        root = self.of(ROOT_OF_SQUARES, a=[self.axis], e=self.pick(1e-5, 100.0))
        return self.pick(root, self.reduction("ReduceL2"))

    def nf554(self):
        mode = self.pick("linear", "cubic", "nearest")
        centre = self.pick("align_corners", "half_pixel", "asymmetric")
        body = f'y = Resize<mode = "{mode}", coordinate_transformation_mode = "{centre}">(x, , , s)'
        shape = [1, 2, *self.numbers(40, 90, 2)]
        return of(body, shape, s=[1, 2, *self.numbers(91, 130, 2)])

    def nf555(self):
        return detector_heads(self.number(2, 20), [*self.numbers(2, 7, 2), self.number(1, 3)])

    def nf556(self):
        shape = self.numbers(2, 4, 5)
        first, second = self.random.permutation(5), self.random.permutation(5)
        while np.array_equal(first[second], range(5)):
            second = self.random.permutation(5)
        body = f"""r = Reshape(x, s) a = Transpose<perm = {dims(first)}>(r)
            b = Transpose<perm = {dims(second)}>(a) y = Flatten<axis = 2>(b)"""
        return of(body, (shape[0], np.prod(shape[1:])), s=shape)

    def nf557(self):
        self.within = (-1.4, 1.4)
        own = f'padding_mode = "{self.pick("zeros", "border")}", align_corners = {self.pick(0, 1)}'
        image = [*self.numbers(1, 3, 2), *self.numbers(1, 7, 2)]
        return of(f"y = GridSample<{own}>(x, z)", image, (image[0], *self.numbers(1, 5, 2), 2))

    def nf558(self):
        shape = self.image()
        window = [size + self.number(1, 9) for size in shape[2:]]
        own = f"kernel_shape = {dims(window)}, strides = {dims(window)}, ceil_mode = 1"
        return of(f"y = {self.pick('AveragePool', 'MaxPool')}<{own}>(x)", shape)

    def nf574(self):
        self.within = (0.5, 2.0)
        shape = self.pick([1, self.number(1, 40)], [self.number(1, 9), 1, 1])
        return of("y = Div(x, z)", shape, self.pick(shape, [1] * len(shape)))

    def nf578(self):
        shift = self.pick("Add(x, k)", "Add(k, x)", "Sub(x, k)", "Sub(k, x)")
        return self.of(f"y = {shift}", k=(self.shape[-1],))

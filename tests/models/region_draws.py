"""Random models for the rules that whole networks need: masks, attentions, heads and norms."""

import numpy as np

from dice import Dice
from graphs import dims, of
from regions import (
    cosine_attention,
    detector_heads,
    embedding,
    guarded_by_input,
    patches_and_back,
    positions,
    relative_shift,
    scores_by_distance,
    shared_keys,
)
from rule_examples import ROOT_OF_SQUARES


class RegionDraw(Dice):
    def nf580(self):
        rows = self.number(2, 9)
        mask = np.where(np.eye(rows) + self.random.random((rows, rows)) > 0.5, 0, -np.inf)
        body = "s = MatMul(x, z) t = Add(s, m) p = Softmax(t) n = IsNaN(p) y = Where(n, k, p)"
        return of(body, (2, rows, 3), (2, 3, rows), m=mask.astype("f"), k=0.0)

    def floor(self):
        """From x to f, a value with a floor under it."""
        base = self.pick(
            "b = Abs(x)",
            f"m = Sub(x, two) b = {self.pick('Softmax', 'Exp')}(m)",
            "b = ReduceL2(x, a)",
            "s = Pow(x, two) b = ReduceMean(s, a)",
            "b = ReduceSumSquare(x, a)",
            "s = Mul(x, x) t = Mul(z, z) b = Add(s, t)",
            "s = Mul(x, x) t = Mul(s, two) b = MatMul(t, w)",
            "s = Mul(x, x) t = Add(s, e) m = Sqrt(t) b = MatMul(m, w)",
            "s = ReduceL2(x, a) t = ReduceL2(z, a) b = Mul(s, t)",
        )
        floor = self.pick(
            "f = Add(b, e)",
            "f = Max(e, b)",
            "f = Clip(b, e)",
            "f = Clip(b, e, two)",
            "g = Less(b, e) f = Where(g, e, b)",
        )
        size = self.shape[-1]
        weights = np.abs(self.random.standard_normal((size, size))).astype("f")
        constants = {"a": [self.axis], "two": 2.0, "w": weights, "e": 10.0 ** -self.number(7, 22)}
        top = 10.0 ** self.pick(-12, -9, -6, -4, 0, 1.4)
        self.within = (-top, top)
        return f"{base} {floor}", constants

    def nf593(self):
        body, constants = self.floor()
        end = self.pick(
            "[here] y = Div(x, f)",
            "r = Sqrt(f) [here] y = Div(x, r)",
            "r = Sqrt(f) i = Reciprocal(r) [here] y = Mul(i, x)",
            "r = Pow(f, h) [here] y = Mul(x, r)",
            "r = Div(two, f) [here] y = Mul(x, r)",
            "d = Abs(z) n = Add(d, e) [here] y = Div(n, f)",
        )
        return self.of(f"{body} {end}", 2, h=-0.5, **constants)

    def nf594(self):
        body, constants = self.floor()
        end = self.pick("y = Log(f)", "r = Sqrt(f) y = Log(r)", "r = Mul(f, two) y = Log(r)")
        return self.of(f"{body} {end}", 2, **constants)

    def nf595(self):
        self.within = (-(top := self.pick(1e-7, 1.0, 1e3)), top)
        size = tuple(self.shape[-self.number(1, 2) :])
        own = f"axis = {-len(size)}, epsilon = {self.pick('1e-12', '1e-5')}"
        return self.of(f"y = LayerNormalization<{own}>(x, k, b)", k=size, b=size)

    def nf596(self):
        return self.hidden("Sigmoid", "Exp")

    def nf613(self):
        return shared_keys(*self.numbers(2, 9, 2))

    def nf597(self):
        return self.hidden()

    def hidden(self, *other_ends):
        """Some rows are all hidden."""
        self.within = self.pick((-2.0, 2.0), (-2.0, 0.1), (-2.0, -0.1))
        hide = self.pick(
            "[here] s = Where(g, x, fill)",
            "[here] m = Where(g, zero, fill) s = Add(x, m)",
            "c = Cast<to = 1>(g) k = Sub(one, c) [here] m = Mul(k, fill) s = Add(m, x)",
            "c = Cast<to = 1>(g) k = Sub(c, one) [here] m = Mul(fill, k) s = Sub(x, m)",
            "[here] m = Where(g, zero, fill) t = Add(x, m) u = Add(t, m) s = Mul(u, half)",
        )
        end = self.pick(f"Softmax<axis = {self.axis}>", *other_ends)
        constants = {"zero": 0.0, "one": 1.0, "half": 0.5, "fill": self.pick(-1e15, -1e30)}
        return self.of(f"g = Greater(z, zero) {hide} y = {end}(s)", 2, **constants)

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

    def nf614(self):
        self.within = (-(top := self.pick(2.0, 30.0)), top)
        rates = -self.random.uniform(0, 16, self.shape[-1]).astype("f")
        return self.of("s = Softplus(x) m = Mul(s, k) y = Exp(m)", k=rates)

    def nf615(self):
        rows, columns, depth = self.numbers(2, 9, 3)
        return self.pick(
            relative_shift(rows, depth),
            patches_and_back(depth, rows, columns, self.number(2, 3), fold=False),
            of("y = Reshape(x, s)", (depth, rows * columns, 1), s=[1, depth * rows, columns]),
            of("y = Reshape(x, s)", (1, depth * rows, columns), s=[depth, rows * columns, 1]),
        )

    def nf616(self):
        shape, axis = self.numbers(2, 4, 6), self.number(0, 5)
        body = self.pick(
            f"y = {self.pick('Add', 'Mul', 'Sub')}(x, k)",
            f"y = {self.pick('ReduceMax', 'ReduceMean')}<keepdims = {self.pick(0, 1)}>(x, a)",
            f"y = Concat<axis = {axis}>(x, z)",
            f"y = Gather<axis = {axis}>(x, {self.pick('one', 'list')})",
            f"y = Softmax<axis = {axis}>(x)",
            "y = Slice(x, start, end, a, step)",
            f"p, y = Split<axis = {axis}, num_outputs = 2>(x)",
        )
        broadcast = (*shape[:axis], 1, *shape[axis + 1 :])[self.number(0, 1) :]
        bounds = {"start": [self.number(0, 1)], "end": [9], "step": [self.number(1, 2)]}
        return of(body, shape, shape, k=broadcast, a=[axis], one=-1, list=[1, 0], **bounds)

    def nf617(self):
        lead = self.pick((), (3,), (1, 2), (2, 3))
        return scores_by_distance(lead, *self.numbers(2, 35, 3), product=self.pick(True, False))

    def nf618(self):
        shape = [*self.numbers(1, 3, self.number(1, 3)), self.pick(1024, 2048, 2500)]
        rest = [0] * (len(shape) - 1)
        pads = [*rest, self.pick(0, 1, 700), *rest, self.pick(1, 5, 1023)]
        return of(f'y = Pad<mode = "{self.pick("edge", "reflect")}">(x, p)', shape, p=pads)

    def nf619(self):
        return self.recurrent("LSTM", inputs=self.pick("x, w, r, b", "x, w, r, b, , z, z"))

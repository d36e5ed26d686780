"""Generated models whose length depends on the data, with convolutions behind that length."""

import numpy as np

from graphs import dims, make

CHANNELS = 8
# `counts` says how often each position of `x` is repeated, as durations do in speech.
FRONT = """ends = CumSum(counts, zero) total = ReduceSum<keepdims = 0>(counts)
    places = Range(zero, total, one) column = Unsqueeze(places, axis1)
    past = GreaterOrEqual(column, ends) flags = Cast<to = 7>(past)
    picks = ReduceSum<keepdims = 0>(flags, axis1) t0 = Gather<axis = {axis}>(x, picks)"""
NUMBERS = {"zero": 0, "one": 1, "axis0": [0], "axis1": [1], "axis2": [2], "last": [2**63 - 1]}


def behind_counts(body, shape=(1, CHANNELS, "N"), rank=None, opset=19, **weights):
    """`body` makes `y` from `t0`, which is `x` with its axis N stretched."""
    result = dims(["?"] * (rank or len(shape)))
    signature = f"(float{dims(shape)} x, int64[N] counts) => (float{result} y)"
    front = FRONT.format(axis=shape.index("N"))
    return make(signature, f"{front} {body}", opset, **NUMBERS, **weights)


def sample(length, shape=(1, CHANNELS, "N"), positions=None):
    """Inputs for which `t0` has this length."""
    random = np.random.default_rng(length)
    positions = positions or length // 3 + 1
    x = random.standard_normal([positions if size == "N" else size for size in shape], np.float32)
    return {"x": x, "counts": random.multinomial(length, [1 / positions] * positions)}


def kernel(*shape):
    values = np.random.default_rng(shape).standard_normal(shape)
    return (values / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


def vocoder(channels=CHANNELS, stride=4, dilation=3):
    """A gated block with zeros as long as the data, an upsampling, and a dilated residual block."""
    body = f"""a = Conv<pads = [2, 2]>(t0, gates, bias) size = Shape(a) none = ConstantOfShape(size)
        b = Add(a, none) p, q = Split<axis = 1, num_outputs = 2>(b) tanh = Tanh(p) gate = Sigmoid(q)
        c = Mul(tanh, gate)
        d = ConvTranspose<strides = [{stride}], pads = {dims([stride // 2] * 2)}>(c, up)
        e = LeakyRelu(d)
        f = Conv<dilations = [{dilation}], pads = {dims([3 * dilation] * 2)}>(e, wide)
        g = Add(d, f) h = Conv<pads = [3, 3]>(g, out) y = Tanh(h)"""
    weights = {
        "gates": kernel(2 * channels, CHANNELS, 5),
        "bias": (2 * channels,),
        "up": kernel(channels, channels, 2 * stride),
        "wide": kernel(channels, channels, 7),
        "out": kernel(1, channels, 7),
    }
    return behind_counts(body, **weights)


def random_tail(seed):
    """Layers of every kind that a window takes, in a seeded order."""
    random, weights, lines = np.random.default_rng(seed), {}, []

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def fixed(values):
        weights[name := f"w{len(weights)}"] = values
        return name

    def conv(x, y):
        size, gap = pick(1, 2, 3, 5), pick(1, 1, 3)
        pads = dims(random.integers(0, (size - 1) * gap + 1, 2))
        own = f"strides = [{pick(1, 1, 2, 3)}], dilations = [{gap}], pads = {pads}"
        return f"{y} = Conv<{own}>({x}, {fixed(kernel(8, 8, size))}, {fixed((8,))})"

    def transposed(x, y):
        stride, size = pick(1, 2, 3), pick(2, 3, 4, 6)
        own = f"pads = {dims(random.integers(0, size // 2 + 1, 2))}"
        own += f", strides = [{stride}], output_padding = [{random.integers(stride)}]"
        return f"{y} = ConvTranspose<{own}>({x}, {fixed(kernel(8, 8, size))}, {fixed((8,))})"

    def pad(x, y):
        mode, pads = pick("constant", "edge", "reflect"), [0, 0, pick(0, 1, 3), 0, 0, pick(0, 2, 3)]
        return f'{y} = Pad<mode = "{mode}">({x}, {fixed(pads)}, {fixed(pick(0.0, 1.5))})'

    def pool(x, y):
        name = pick("MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1, ")
        pads = dims(random.integers(0, 3, 2))
        return f"{y} = {name}kernel_shape = [3], strides = [{pick(1, 2)}], pads = {pads}>({x})"

    def resize(x, y):
        own = f'mode = "{pick("nearest", "linear")}", nearest_mode = "{pick("floor", "ceil")}"'
        own += f', coordinate_transformation_mode = "{pick("asymmetric", "half_pixel")}"'
        return f"{y} = Resize<{own}>({x}, , {fixed([1.0, 1.0, pick(2.0, 4.0)])})"

    def crop(x, y):
        ends = f"{fixed([pick(0, 1, 2)])}, {pick('last', fixed([-2]))}"
        return f"{y} = Slice({x}, {ends}, axis2, {fixed([pick(1, 1, 2)])})"

    def residual(x, y):
        return f"""{y}c = Conv<auto_pad = "SAME_UPPER">({x}, {fixed(kernel(8, 8, pick(3, 4)))})
            {y}t = Tanh({y}c) {y} = Add({y}t, {x})"""

    def norm(x, y):
        return f"""{y}t = Transpose<perm = [0, 2, 1]>({x})
            {y}n = LayerNormalization({y}t, {fixed((8,))}) {y}m = MatMul({y}n, {fixed((8, 8))})
            {y} = Transpose<perm = [0, 2, 1]>({y}m)"""

    def shuffle(x, y):
        return f"""{y}c = Conv({x}, {fixed(kernel(16, 8, 1))})
            {y}r = Reshape({y}c, {fixed([1, 8, 2, -1])}) {y}t = Transpose<perm = [0, 1, 3, 2]>({y}r)
            {y} = Reshape({y}t, {fixed([1, 8, -1])})"""

    def causal(x, y):
        return f"{y} = Concat<axis = -1>({fixed((1, 8, 2))}, {x})"

    kinds = (conv, conv, transposed, pad, pool, resize, crop, residual, norm, shuffle, causal)
    layers = [conv, *(pick(*kinds) for _ in range(4)), pick(conv, pad, pool)]
    for index, layer in enumerate(layers):
        lines.append(layer(f"t{index}", "y" if index == len(layers) - 1 else f"t{index + 1}"))
    return behind_counts(" ".join(lines), **weights)

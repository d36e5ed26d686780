"""Pieces of whole networks, as exporters write them."""

import numpy as np

from graphs import make, of


def positions(length):
    """RoBERTa's: each token that is no padding counts."""
    body = """e = Equal(x, pad) n = Not(e) m = Cast<to = 7>(n) c = CumSum(m, one) p = Mul(c, m)
        i = Add(p, pad) y = Gather(table, i)"""
    return of(body, (1, length), dtype="int64", pad=1, one=1, table=(length + 2, 16))


def embedding(rows, shape=(1, 16)):
    return of("y = Gather(table, x)", shape, dtype="int64", table=(rows, 16))


def guarded_by_input(tokens=16, branches="k, m", guard=0.0):
    """An attention under a mask of -inf that can hide a whole row."""
    body = f"""f = Cast<to = 9>(z) h = Where(f, {branches}) s = MatMul(x, x)
        t = Add(s, h) p = Softmax(t) n = IsNaN(p) g = Where(n, guard, p) y = MatMul(g, x)"""
    square = f"{tokens},{tokens}"
    signature = f"(float[1,2,{square}] x, int64[1,1,{square}] z) => (float[1,2,{square}] y)"
    return make(signature, body, k=0.0, m=-np.inf, guard=guard)


def cosine_attention(tokens=64, heads=4, width=16, batch=1):
    """Swin V2's: one product gives the queries, keys and values."""
    size = heads * width
    body = """j = MatMul(x, w) a = Add(j, b) r = Reshape(a, five)
        t = Transpose<perm = [2, 0, 3, 1, 4]>(r)
        q = Gather(t, zero) k = Gather(t, one) v = Gather(t, two)
        ql = ReduceL2(q, last) qn = Div(q, ql) kl = ReduceL2(k, last) kn = Div(k, kl)
        kt = Transpose<perm = [0, 1, 3, 2]>(kn) s = MatMul(qn, kt) g = Mul(s, gain) p = Softmax(g)
        o = MatMul(p, v) u = Transpose<perm = [0, 2, 1, 3]>(o) m = Reshape(u, three)
        y = MatMul(m, out)"""
    weights = {"w": (size, 3 * size), "b": (3 * size,), "gain": (heads, 1, 1), "out": (size, size)}
    shapes = {"five": [batch, tokens, 3, heads, width], "three": [batch, tokens, size]}
    return of(body, (batch, tokens, size), zero=0, one=1, two=2, last=[-1], **weights, **shapes)


def detector_heads(channels=24, sizes=(20, 10, 5, 3, 2, 1), perm="[0, 2, 3, 1]"):
    """Each head turns its channels last, and all are joined."""
    names = [f"x{n}" for n in range(len(sizes))]
    inputs = ", ".join(f"float[1,16,{s},{s}] {n}" for s, n in zip(sizes, names, strict=True))
    heads = " ".join(
        f"{n}c = Conv({n}, w) {n}t = Transpose<perm = {perm}>({n}c) {n}r = Reshape({n}t, rows)"
        for n in names
    )
    width = 4 if channels % 4 == 0 else channels
    count = sum(size * size for size in sizes) * channels // width
    return make(
        f"({inputs}) => (float[1,{count},{width}] y)",
        f"{heads} y = Concat<axis = 1>({', '.join(f'{n}r' for n in names)})",
        w=(channels, 16, 1, 1),
        rows=[1, -1, width],
    )


def shared_keys(size=16, tokens=32):
    """Attention scores with a rotary embedding, where four heads share two heads' keys."""
    return of(
        """p = MatMul(x, w) r = Reshape(p, heads) k = Transpose<perm = [0, 2, 1, 3]>(r)
           a = Slice(k, start, half, last) b = Slice(k, half, end, last) n = Neg(b)
           [here] j = Concat<axis = -1>(n, a) c = Mul(k, cos) s = Mul(j, sin) o = Add(c, s)
           u = Unsqueeze(o, two) e = Expand(u, five) f = Reshape(e, four)
           t = Transpose<perm = [0, 1, 3, 2]>(f) y = MatMul(z, t)""",
        (1, tokens, 32),
        (1, 4, tokens, size),
        w=(32, 2 * size),
        cos=(1, 1, tokens, size),
        sin=(1, 1, tokens, size),
        heads=[1, tokens, 2, size],
        five=[1, 2, 2, tokens, size],
        four=[1, 4, tokens, size],
        start=[0],
        half=[size // 2],
        end=[size],
        last=[3],
        two=[2],
    )


def decay(rates=-1.5, threshold=20.0):
    """Of a state-space block, behind PyTorch's softplus."""
    body = """g = Greater(x, t) p = Softplus(x) s = Where(g, x, p) m = Mul(s, k) y = Exp(m)"""
    return of(body, t=threshold, k=rates)


def relative_shift(tokens=25, heads=4):
    """Conformer's: each row of scores moves one place further than the row above it."""
    body = """s = MatMul(x, w) p = Concat<axis = 3>(zeros, s) [here] r = Reshape(p, tall)
        c = Slice(r, one, end, rows) b = Reshape(c, wide) h = Slice(b, zero, keys, columns)
        t = Softmax(h) y = MatMul(t, x)"""
    places = 2 * tokens - 1
    shapes = {"tall": [1, heads, places + 1, tokens], "wide": [1, heads, tokens, places]}
    bounds = {"zero": [0], "one": [1], "end": [9999], "keys": [tokens], "rows": [2], "columns": [3]}
    zeros = np.zeros((1, heads, tokens, 1), "f")
    return of(body, (1, heads, tokens, 16), w=(16, places), zeros=zeros, **shapes, **bounds)


def patches_and_back(channels=24, rows=7, columns=7, block=2, fold=True):
    """MobileViT's unfold, a layer on the patches, and its fold."""
    body = """a = Relu(x) [here] r = Reshape(a, cut) t = Transpose<perm = [0, 2, 1, 3]>(r)
        p = Reshape(t, patches) u = Transpose<perm = [0, 3, 2, 1]>(p) m = MatMul(u, w)"""
    back = """b = Transpose<perm = [0, 3, 2, 1]>(m) c = Reshape(b, uncut)
        d = Transpose<perm = [0, 2, 1, 3]>(c) e = Reshape(d, image) y = Conv(e, v)"""
    image = [1, channels, rows * block, columns * block]
    return of(
        f"{body} {back if fold else 'y = Relu(m)'}",
        tuple(image),
        cut=[channels * rows, block, columns, block],
        uncut=[channels * rows, columns, block, block],
        patches=[1, channels, rows * columns, block * block],
        image=image,
        w=(channels, channels),
        v=(16, channels, 1, 1),
    )


def scores_by_distance(lead=(4,), queries=20, keys=20, span=8, product=True, scrambled=False):
    """DeBERTa's: each pair of tokens picks the score of its distance."""
    places = np.clip(np.arange(queries)[:, None] - np.arange(keys) + span, 0, 2 * span - 1)
    places = np.broadcast_to(places[::-1] if scrambled else places, (*lead, queries, keys))
    body = f"""s = {"MatMul(x, w)" if product else "Relu(x)"} g = GatherElements<axis = -1>(s, i)
        p = Softmax(g) y = MatMul(p, v)"""
    weights = {"w": (2 * span, 2 * span), "v": (keys, 16)}
    return of(body, (*lead, queries, 2 * span), i=places.copy(), **weights)


def pooled_by_reduction(sizes=(1, 16, 24, 24), window=(1, 1, 2, 2), operator="ReduceMax"):
    """A Reshape cuts each axis into windows, as einops does."""
    cut, axes = [], []
    for size, side in zip(sizes, window, strict=True):
        cut += [size, side] if side > 1 else [size]
        axes += [len(cut) - 1] * (side > 1)
    body = f"a = Tanh(x) r = Reshape(a, cut) m = {operator}<keepdims = 0>(r, axes) y = Tanh(m)"
    return of(body, tuple(np.multiply(sizes, window)), cut=cut, axes=axes)


def masked_by_prediction(
    queries=16, pixels=32, threshold=0.5, compare="Less", end="Relu(o)", bias=0.0
):
    """Mask2Former's: a query sees the pixels of its own mask, or all if that is empty."""
    body = f"""b = Add(z, bias) g = Sigmoid(b) t = Tile(g, heads)
        [here] l = {compare}(t, threshold)
        c = Cast<to = 7>(l) n = ReduceSum(c, last) e = Equal(n, pixels) k = Not(e) h = And(l, k)
        m = Where(h, hidden, zero) s = MatMul(x, keys) a = Add(s, m) p = Softmax(a)
        o = MatMul(p, values) nan = IsNaN(o) y = {end}"""
    weights = {"keys": (16, pixels), "values": (pixels, 16), "hidden": -np.inf, "zero": 0.0}
    numbers = {"heads": [2, 1, 1], "last": [2], "pixels": pixels, "threshold": threshold}
    return of(body, (2, queries, 16), (1, queries, pixels), bias=bias, **weights, **numbers)


def last_token(tokens=16, batch=1, words=40, states="LayerNormalization<axis = -1>(e, g)"):
    """CLIP's: the state at the first of the largest ids."""
    body = f"""e = Gather(table, x) s = {states} [here] a = ArgMax<axis = 1>(x)
        i = Concat<axis = 1>(members, a) p = GatherND(s, i) y = Gemm(p, w)"""
    weights = {"table": (words, 16), "g": (16,), "w": (16, 16)}
    return of(body, (batch, tokens), dtype="int64", members=np.arange(batch)[:, None], **weights)

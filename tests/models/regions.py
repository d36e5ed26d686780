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

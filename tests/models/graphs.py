"""Small models in ONNX's text syntax, and onnxruntime as their judge."""

import re

import numpy as np
import onnx
import onnxruntime


def make(signature, body, opset=19, functions="", seed=0, **weights):
    """A tuple among `weights` is the shape of seeded values; anything else is the values."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }} {functions}")
    if "local." not in body:
        del model.opset_import[1]
    random = np.random.default_rng(seed)
    for name, given in weights.items():
        if re.search(rf"\b{name}\b", body):
            array = (
                random.standard_normal(given) / 2 if isinstance(given, tuple) else np.asarray(given)
            )
            typed = isinstance(given, np.ndarray) or array.dtype.kind != "f"
            array = array if typed else array.astype(np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def dims(shape):
    return "[" + ",".join(map(str, shape)) + "]"


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def run(path, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def normal_inputs(path, seed=99):
    random = np.random.default_rng(seed)
    return {
        value.name: np.asarray(
            random.standard_normal([size.dim_value for size in value.type.tensor_type.shape.dim]),
            np.float32,
        )
        for value in onnx.load(path, load_external_data=False).graph.input
    }


def assert_same(original, changed, feeds=None, tolerance=1e-5):
    """Judged on other samples than npufit's, and by none of its code."""
    onnx.checker.check_model(changed, full_check=True)
    feeds = feeds or normal_inputs(changed)
    wanted, got = run(original, feeds), run(changed, feeds)
    assert list(got) == list(wanted)
    for name, array in wanted.items():
        assert (got[name].shape, got[name].dtype) == (array.shape, array.dtype)
        scale = np.abs(np.nan_to_num(array.astype(float), posinf=0, neginf=0)).max(initial=0)
        np.testing.assert_allclose(got[name], array, rtol=0, atol=tolerance * scale)


def shuffled(groups=2, shuffle_groups=2, channels=16, between="c = Identity(a)"):
    """A grouped Conv and a channel shuffle, which Rockchip's compiler builds wrongly."""
    direct = between == "c = Identity(a)"
    return make(
        f"(float[1,{channels},8,8] x) => (float[1,{channels},8,8] y)",
        f"""[grouped] a = Conv<group = {groups}>(x, w)
            {"" if direct else between}
            [split] r = Reshape({"a" if direct else "c"}, five)
            [swap] t = Transpose<perm = [0, 2, 1, 3, 4]>(r)
            [join] u = Reshape(t, four)
            [relu] y = Relu(u)""",
        w=(channels, channels // groups, 1, 1),
        k=(1, channels, 1, 1),
        five=[1, shuffle_groups, channels // shuffle_groups, 8, 8],
        four=[1, channels, 8, 8],
    )


def small_net(batch=1):
    return make(
        f"(float[{batch},3,8,8] x) => (float[{batch},8,8,8] y)",
        "[conv] features = Conv<pads = [1,1,1,1]>(x, w) [relu] y = Relu(features)",
        w=(8, 3, 3, 3),
    )


def of(body, *shapes, dtype="float", **weights):
    """Inputs x, z and u of these shapes (an image by default), and the output y."""
    names = zip("xzu", shapes or [(1, 16, 8, 8)], strict=False)
    inputs = ", ".join(f"{dtype}{dims(shape)} {name}" for name, shape in names)
    inferred = onnx.shape_inference.infer_shapes(
        make(f"({inputs}) => (float[] y)", body, **weights), strict_mode=True, data_prop=True
    )
    del inferred.graph.value_info[:]
    return inferred


def uniform_inputs(model, low=-2.0, high=2.0, seed=99):
    random = np.random.default_rng(seed)
    feeds = {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        values = random.uniform(low, high, [size.dim_value for size in tensor.shape.dim])
        feeds[value.name] = values.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return feeds


def joint_projection(product):
    """An attention whose queries, keys and values come from one product of `f`, `w` and `b`."""
    heads = " ".join(
        f"{name}4 = Reshape({name}, heads) {name}t = Transpose<perm = [0, 2, 1, 3]>({name}4)"
        for name in "qkv"
    )
    body = f"""f = Reshape(x, flat) g = {product} r = Reshape(g, joint)
        q, k, v = Split<axis = 2, num_outputs = 3>(r) {heads}
        keys = Transpose<perm = [0, 1, 3, 2]>(kt) s = MatMul(qt, keys) t = Mul(s, c) p = Softmax(t)
        o = MatMul(p, vt) j = Transpose<perm = [0, 2, 1, 3]>(o) m = Reshape(j, merged)
        y = MatMul(m, out)"""
    shapes = {"flat": [16, 32], "joint": [1, 16, 96], "heads": [1, 16, 2, 16]}
    weights = {"w": (32, 96), "b": (96,), "out": (32, 32), "c": 0.05}
    return of(body, (1, 16, 32), merged=[1, 16, 32], **shapes, **weights)


def last_state(operator, gates, direction="forward"):
    """A recurrent layer whose sequence nothing reads, as in a classifier."""
    own = f'hidden_size = 16, direction = "{direction}"'
    own += ", linear_before_reset = 1" * (operator == "GRU")
    ways, rows = 1 + (direction == "bidirectional"), 16 * gates
    weights = {"w": (ways, rows, 8), "r": (ways, rows, 16), "b": (ways, 2 * rows)}
    return of(f"steps, last = {operator}<{own}>(x, w, r, b) y = Tanh(last)", (5, 1, 8), **weights)


def unfold(shape, window, strides=(1, 1), dilations=(1, 1), pads=(0, 0), image=False):
    """As PyTorch exports it. With `image`, the places keep their two axes."""
    tables = [
        np.arange(k)[:, None] * d + np.arange(0, n + 2 * p - (k - 1) * d, s)
        for n, k, s, d, p in zip(shape[2:], window, strides, dilations, pads, strict=True)
    ]
    body = """p = Pad(x, pads) r = Gather<axis = 2>(p, rows) c = Gather<axis = 4>(r, columns)
        t = Transpose<perm = [0, 1, 2, 4, 3, 5]>(c) y = Reshape(t, flat)"""
    flat = [shape[0], shape[1] * window[0] * window[1], *[tables[0].shape[1]] * image, -1]
    return of(body, shape, pads=[0, 0, *pads] * 2, rows=tables[0], columns=tables[1], flat=flat)


def identity_conv(shape, window, strides=(1, 1), dilations=(1, 1), pads=(0, 0)):
    count = window[0] * window[1]
    filters = np.tile(
        np.eye(count, dtype=np.float32).reshape(count, 1, *window), (shape[1], 1, 1, 1)
    )
    own = f"strides = {dims(strides)}, dilations = {dims(dilations)}, pads = {dims([*pads] * 2)}"
    return of(f"[patches] y = Conv<group = {shape[1]}, {own}>(x, w)", shape, w=filters)


def eye_conv(size, window, stride):
    """As tf2onnx writes extract_patches of one channel: the kernel is computed from EyeLike."""
    count = window**2
    body = f"""zeros = ConstantOfShape(square) eye = EyeLike(zeros) k = Reshape(eye, kernel)
        w = Transpose<perm = [3, 2, 0, 1]>(k) image = Reshape(x, planar)
        [patches] c = Conv<strides = [{stride}, {stride}]>(image, w)
        y = Transpose<perm = [0, 2, 3, 1]>(c)"""
    shapes = {"square": [count] * 2, "kernel": [window, window, 1, count]}
    return of(body, (1, size, size, 1), planar=[1, 1, size, size], **shapes)


def two_heads():
    """With samples. Horizon reorders its inputs, renames "a:0", and pads the rows of 22."""
    model = make(
        '(float[1,4,6,22] "z/1", float[1,3,6,22] a) => (float[1,5,6,22] y, float[1,5,6,22] "a:0")',
        'c = Conv(a, w) s = Add(c, "z/1") y = Conv(s, v) "a:0" = Conv(c, u)',
        w=(4, 3, 1, 1),
        v=(5, 4, 1, 1),
        u=(5, 4, 1, 1),
    )
    random = np.random.default_rng(0)
    return model, {n: random.uniform(-1, 1, (12, 1, c, 6, 22)) for n, c in (("z/1", 4), ("a", 3))}


def cell():
    return make(
        "(float[1,16] x, float[1,32] h) => (float[1,8] y, float[1,32] h_out)",
        """a = MatMul(x, w) b = MatMul(h, u) c = Add(a, b)
           [update] h_out = Tanh(c) y = MatMul(h_out, v)""",
        w=(16, 32),
        u=np.random.default_rng(1).normal(0, 0.12, (32, 32)).astype(np.float32),
        v=(32, 8),
    )


def any_width():
    return make(
        "(float[N,3,8,W] x) => (float[N,8,8,W] y)",
        "[conv] a = Conv<pads = [1,1,1,1]>(x, w) b = ReduceMean(a, last) y = Sub(a, b)",
        w=(8, 3, 3, 3),
        last=[3],
    )


def focus(shape=(1, 3, 8, 8), offsets=((0, 0), (1, 0), (0, 1), (1, 1)), steps=(2, 2)):
    """YOLO's Focus as PyTorch exports it: the rows, then the columns, and a Conv of them all."""
    slices = " ".join(
        f"r{n} = Slice(x, k{row}, end, rows, down) c{n} = Slice(r{n}, k{column}, end, k3, across)"
        for n, (row, column) in enumerate(offsets)
    )
    parts = ", ".join(f"c{n}" for n in range(len(offsets)))
    numbers = {f"k{number}": [number] for number in range(4)}
    numbers |= {"end": [9999], "rows": [2], "down": [steps[0]], "across": [steps[1]]}
    body = f"{slices} j = Concat<axis = 1>({parts}) y = Conv<pads = [1, 1, 1, 1]>(j, w)"
    return of(body, shape, w=(16, shape[1] * len(offsets), 3, 3), **numbers)


def feed_forward(rows, width, hidden):
    """Of a transformer, with its Gelu."""
    return of(
        "a = MatMul(x, w) c = Add(a, b) d = Div(c, root) e = Erf(d) f = Add(e, one) g = Mul(c, f) "
        "h = Mul(g, half) k = MatMul(h, v) y = Add(k, bias)",
        (1, rows, width),
        w=(width, hidden),
        b=(hidden,),
        v=(hidden, width),
        bias=(width,),
        root=2**0.5,
        one=1.0,
        half=0.5,
    )


def patch_embedding(size=128, filters=64):
    """A Conv that NPUs run slowly, and one that they run well."""
    return of(
        "a = Conv<strides = [16, 16]>(x, w, b) r = Relu(a) y = Conv(r, v)",
        (1, 3, size, size),
        w=(filters, 3, 16, 16),
        b=(filters,),
        v=(16, filters, 1, 1),
    )


def masked_attention(heads=2, rows=5, keys=7, size=4, steps="both"):
    """Its mask `u` has a number for each key, and multiplies the scores, the weights or both."""
    body = "k = Transpose<perm = [0, 1, 3, 2]>(z) s = MatMul(x, k) f = Mul(u, fill) "
    body += "m = Add(s, f) " if steps == "weights" else "t = Mul(u, s) m = Add(f, t) "
    body += "p = Softmax(m) v = Tanh(z) "
    body += "y = MatMul(p, v)" if steps == "scores" else "q = Mul(p, u) y = MatMul(q, v)"
    shapes = (1, heads, rows, size), (1, heads, keys, size), (1, 1, 1, keys)
    return of(body, *shapes, fill=0.5)


def tokens_around_a_conv(batch, height, width, channels, norm="n = LayerNormalization(t, g, b)"):
    """A feed-forward part with a depthwise Conv in it, which needs the tokens as an image."""
    wide, swap, random = 4 * channels, "Transpose<perm = [0, 2, 1]>", np.random.default_rng(0)
    body = f"""c = Conv(x, stem) f = Reshape(c, flat) e = {swap}(f) t = Add(e, places) {norm}
        h = MatMul(n, up) i = {swap}(h) j = Reshape(i, image)
        k = Conv<group = {wide}, pads = [1, 1, 1, 1]>(j, filters) l = Reshape(k, wide)
        m = {swap}(l) r = Relu(m) d = MatMul(r, down) a = Add(t, d)
        o = {swap}(a) y = Reshape(o, narrow)"""
    sizes = {"stem": (channels, channels, 1, 1), "up": (channels, wide), "down": (wide, channels)}
    sizes |= {"filters": (wide, 1, 3, 3), "places": (batch, height * width, channels)}
    weights = {name: random.normal(0, 0.2, own).astype(np.float32) for name, own in sizes.items()}
    shapes = {"flat": [batch, channels, -1], "wide": [batch, wide, -1]}
    shapes |= {"image": [batch, wide, height, width], "narrow": [batch, channels, height, width]}
    numbers = {"g": (channels,), "b": (channels,), "last": [2]}
    return of(body, (batch, channels, height, width), **weights, **shapes, **numbers)

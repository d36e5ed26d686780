"""Writes the models and samples of a page in docs/situations into the working folder.

    python examples/situations.py rockchip|horizon|ascend|tensorflow|tvm

Each model is small, has random weights, and shows the trouble that users report of real ones.
"""

import sys

import numpy as np
import onnx

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def weights(*shape):
    return normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


def save(file, opset, graph, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["": {opset}]> net {graph}')
    for name, values in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    onnx.save(model, file)


def freeze(file, shape, body):
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        body(tf, tf.compat.v1.placeholder("float32", shape, "image"))
    tf.io.write_graph(graph, ".", file, as_text=False)


def rockchip():
    graph = """(float[1,3,32,32] image, float[1,64,4] boxes)
    => (float[1,32,32,32] features, float[1,64,4] mixed) {
        [stem] a = Conv<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(image, stem_w)
        [grouped] b = Conv<kernel_shape = [1, 1], group = 2>(a, grouped_w)
        [shuffle_split] c = Reshape(b, by_group)
        [shuffle_swap] d = Transpose<perm = [0, 2, 1, 3, 4]>(c)
        [shuffle_join] e = Reshape(d, by_channel)
        [head] features = Conv<kernel_shape = [1, 1]>(e, head_w)
        [mix] mixed = MatMul(boxes, mix_w)
    }"""
    sizes = {"by_group": [1, 2, 16, 32, 32], "by_channel": [1, 32, 32, 32]}
    shapes = {"stem_w": (32, 3, 3, 3), "grouped_w": (32, 16, 1, 1), "head_w": (32, 32, 1, 1)}
    filters = {name: weights(*shape) for name, shape in shapes.items()}
    save("shuffle.onnx", 13, graph, mix_w=weights(4, 4), **sizes, **filters)
    np.savez("sample.npz", image=normal(1, 3, 32, 32), boxes=normal(1, 64, 4))


def horizon():
    heads = [f"lane{n}" for n in range(4)]
    tail = " ".join(
        f"[slice{n}] s{n} = Slice(head, at{n}, at{n + 1}, axis) {name} = Reshape(s{n}, grid)"
        for n, name in enumerate(heads)
    )
    graph = f"""(float[1,3,16,16] image) => ({", ".join(f"float[1,4,6] {n}" for n in heads)}) {{
        [stem] a = Conv<kernel_shape = [3, 3], strides = [2, 2]>(image, stem_w)
        b = Relu(a) c = Flatten(b)
        [head] head = Gemm<transB = 1>(c, head_w)
        {tail}
    }}"""
    filters = {"stem_w": weights(8, 3, 3, 3), "head_w": weights(96, 392)}
    cuts = {f"at{n}": [24 * n] for n in range(5)}
    save("lanes.onnx", 11, graph, axis=[1], grid=[1, 4, 6], **filters, **cuts)
    np.save("images.npy", normal(100, 3, 16, 16))


def ascend():
    def body(tf, image):
        window, stride, rate = [1, 127, 127, 1], [1, 8, 8, 1], [1, 1, 1, 1]
        tf.image.extract_patches(image, window, stride, rate, "VALID", name="patches")
        tf.not_equal(image, 0.0, name="not_equal")

    freeze("patches.pb", [16, 319, 319, 1], body)


def tensorflow():
    def body(tf, image):
        with tf.device("/gpu:0"):
            features = tf.nn.relu(tf.nn.conv2d(image, weights(3, 3, 3, 8), 1, "SAME"), "features")
            with tf.compat.v1.colocate_with(features):
                places = tf.where(features > 0, name="places")
            tf.add(features, tf.cast(tf.reduce_max(places), "float32"), "sum")

    freeze("pinned.pb", [None, 32, 32, 3], body)


def tvm():
    graph = """(float[1,3,56,56] "input.1") => (float[1,32] embedding) {
        a = Conv<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>("input.1", stem_w)
        slope = Unsqueeze<axes = [1, 2]>(slopes)
        b = PRelu(a, slope) c = GlobalAveragePool(b) d = Flatten(c)
        [norm] length = ATen<operator = "frobenius_norm", dim = [1], keepdim = 1>(d)
        embedding = Div(d, length)
    }"""
    save("face.onnx", 9, graph, stem_w=weights(32, 3, 3, 3), slopes=normal(32) / 4)
    np.savez("misnamed.npz", data=normal(1, 3, 56, 56))
    np.save("face.npy", normal(1, 3, 56, 56))


if __name__ == "__main__":
    makers = {f.__name__: f for f in (rockchip, horizon, ascend, tensorflow, tvm)}
    makers.get("".join(sys.argv[1:]), lambda: sys.exit(__doc__))()

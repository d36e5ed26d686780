"""Writes FOLDER/example.onnx and a sample for it, FOLDER/example.npz.

The model is a small classifier with random weights and two troubles that real exports have: opset
20, which Rockchip's compiler refuses, and a channel shuffle behind a grouped Conv, which it builds
with wrong answers.
"""

import sys
from pathlib import Path

import numpy as np
import onnx

MODEL = """
<ir_version: 9, opset_import: ["": 20]>
example (float[1, 3, 64, 64] image) => (float[1, 16] logits)
<int64[5] by_group = {1, 2, 16, 32, 32}, int64[4] by_channel = {1, 32, 32, 32}>
{
    [stem] a = Conv<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(image, stem_w)
    [gelu] b = Gelu(a)
    [grouped] c = Conv<kernel_shape = [1, 1], group = 2>(b, grouped_w)
    [shuffle_split] d = Reshape(c, by_group)
    [shuffle_swap] e = Transpose<perm = [0, 2, 1, 3, 4]>(d)
    [shuffle_join] f = Reshape(e, by_channel)
    [depthwise] g = Conv<kernel_shape = [3, 3], pads = [1, 1, 1, 1], group = 32>(f, depthwise_w)
    [relu] h = Relu(g)
    [pool] i = GlobalAveragePool(h)
    [flatten] j = Flatten(i)
    [classifier] logits = Gemm<transB = 1>(j, classifier_w)
}
"""
WEIGHTS = {
    "stem_w": (32, 3, 3, 3),
    "grouped_w": (32, 16, 1, 1),
    "depthwise_w": (32, 1, 3, 3),
    "classifier_w": (16, 32),
}

if __name__ == "__main__":
    folder, random = Path(sys.argv[1]), np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    model = onnx.parser.parse_model(MODEL)
    for name, shape in WEIGHTS.items():
        values = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype("float32"), name))
    onnx.save(model, folder / "example.onnx")
    np.savez(folder / "example.npz", image=random.standard_normal((1, 3, 64, 64), "float32"))

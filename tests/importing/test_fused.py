"""onnxruntime's own operators, written out. onnxruntime itself gives the right answers."""

import numpy as np
import onnx
import onnxruntime
import pytest

import npufit

from graphs import assert_same, make, normal_inputs, operators, small_net
from networks import transformer
from old_onnxruntime import IS_OLD

X, IDS = "float[2,5,16] x", np.random.default_rng(0).integers(0, 9, (2, 5), np.int32)
ONES = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
WEIGHTS = {
    "g": (16,),
    "b": (16,),
    "c": (16,),
    "w": (16, 48),
    "wb": (48,),
    "square": (16, 16),
    "filters": (4, 2, 3),
    "words": (9, 16),
    "rows": (8, 16),
    "kinds": (2, 16),
    "cos": (12, 8),
    "sin": (12, 8),
    "cos2": (12, 2),
    "sin2": (12, 2),
    "ids": IDS,
    "ones": ONES,
    "lengths": ONES.sum(1, np.int32),
    "added": (2, 2, 5, 5),
    "places": np.arange(10).reshape(2, 5),
    "start": [3],
    "last": np.int32([4, 4]),
    "total": np.array(5, np.int32),
    "last1": np.int32([3]),
    "total1": np.array(4, np.int32),
    "packed": np.random.default_rng(0).integers(0, 256, (6, 1, 8), np.uint8),
    "steps": (6,),
    "zeros": np.uint8([3, 9, 7, 8, 1, 14]),
}
GROUPED = "GroupQueryAttention<num_heads = 2, kv_num_heads = 1"
CASES = [
    (X, "y = Gelu(x)"),
    (X, "y = BiasGelu(x, b)"),
    (X, "y = FastGelu(x, b)"),
    (X, "y = QuickGelu<alpha = 1.5>(x)"),
    (X, "y = FusedMatMul<alpha = 0.3, transB = 1>(x, x)"),
    (f"{X}, float[5,16,3] z", "y = FusedMatMul<transBatchA = 1>(x, z)"),
    (
        "float[3,16] x",
        'y = FusedGemm<activation = "LeakyRelu", activation_alpha = 0.2>(x, square, b)',
    ),
    (
        "float[1,2,9] x",
        'y = FusedConv<activation = "Clip", activation_params = [-0.2, 0.5]>(x, filters)',
    ),
    (
        f"{X}, float[2,5,16] z",
        'y, "", "", s = SkipLayerNormalization<epsilon = 0.1>(x, z, g, b, c)',
    ),
    (f"{X}, float[2,5,16] z", "y = SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, z, g)"),
    ("int32[2,5] x", "y, m = EmbedLayerNormalization(x, ones, words, rows, kinds, g, b, ones)"),
    (X, "y = Attention<num_heads = 2>(x, w, wb, lengths)"),
    (X, "y = Attention<num_heads = 2, unidirectional = 1, scale = 0.2>(x, w, wb, ones)"),
    (
        f"{X}, float[2,2,2,3,8] z",
        'y, s = Attention<num_heads = 2, unidirectional = 1>(x, w, wb, "", z)',
    ),
    (f"{X}, float[2,5,16] z", "y = MultiHeadAttention<num_heads = 2>(x, z, z, wb, ones, added)"),
    (X, "y = RotaryEmbedding(x, places, cos, sin)"),
    (
        X,
        "y = RotaryEmbedding<interleaved = 1, num_heads = 2, rotary_embedding_dim = 4>"
        "(x, start, cos2, sin2)",
    ),
    (
        "float[2,5,32] x, float[2,5,16] z",
        f'y, s, t = {GROUPED}, local_window_size = 2>(x, z, z, "", "", last, total)',
    ),
    (
        "float[1,1,64] x, float[1,1,3,16] z",
        f'y, s, t = {GROUPED}, do_rotary = 1>(x, "", "", z, z, last1, total1, cos, sin)',
    ),
    (X, "y = MatMulNBits<K = 16, N = 6, bits = 4, block_size = 16>(x, packed, steps)"),
    (X, "y = MatMulNBits<K = 16, N = 6, bits = 4, block_size = 16>(x, packed, steps, zeros)"),
]


def fused(inputs, body):
    outputs = ", ".join(
        f"float[] {name}" for name in body.split(" = ")[0].split(", ") if name in "yst"
    )
    model = make(f"({inputs}) => ({outputs})", body, **WEIGHTS)
    model.graph.node[0].domain = "com.microsoft"
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def assert_written_out(path, result, feeds=None):
    assert result.output, result.findings
    assert not any(node.domain for node in onnx.load(result.output).graph.node)
    assert not any("unverified" in notice for notice in result.notices)
    assert_same(path, result.output, feeds, tolerance=1e-4)


@pytest.mark.parametrize(("inputs", "body"), CASES)
def test_each_is_equal(fix, inputs, body):
    feeds = {"x": IDS} if "int32" in inputs else None
    path, result = fix(fused(inputs, body), "sm8650", inputs=feeds)
    if "local_window_size" in body and IS_OLD:
        # Its window is one token wider than that of later versions.
        assert (result.output, result.findings[-1].code) == (None, "NF004")
    else:
        assert_written_out(path, result, feeds)


@pytest.mark.parametrize("model", [small_net, transformer])
def test_as_the_optimizer_saves_a_network(save, tmp_path, model):
    options, path = onnxruntime.SessionOptions(), tmp_path / "optimized.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(save(model()), options)
    assert any(node.domain for node in onnx.load(path).graph.node)
    assert_written_out(path, npufit.fix(path, "rk3588", tmp_path / "fixed.onnx", compiler=False))


def test_the_cpu_keeps_them(fix):
    assert operators(fix(fused(X, "y = BiasGelu(x, b)"), "cpu")[1].output) == ["BiasGelu"]


def test_any_positive_value_of_a_mask_shows_a_key(fix):
    model = fused(f"{X}, int32[2,5] z", "y = Attention<num_heads = 2>(x, w, wb, z)")
    x = np.random.default_rng(0).standard_normal((2, 5, 16), np.float32)
    path, result = fix(model, "sm8650")
    assert_written_out(path, result, {"x": x, "z": np.int32([[255, 1, 7, 0, 0], [1, 2, 3, 4, 0]])})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_grouped_attention_refuses_padding(fix, save, tmp_path):
    inputs = "float[1,1,32] x, float[1,1,16] z, float[1,1,3,16] past, int32[1] used"
    model = fused(inputs, f"y, s, t = {GROUPED}>(x, z, z, past, past, used, total1)")
    with pytest.raises(npufit.NpufitError, match="Use `npufit build`"):
        fix(model, "sm8650")
    sample = normal_inputs(path := save(model)) | {"used": np.int32([3])}
    result = npufit.build(path, "sm8650", tmp_path / "b", compiler=False, inputs=sample)
    assert (result.ok, result.domain["used"].min, result.domain["used"].max) == (True, 3, 3)

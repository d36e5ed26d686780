"""Real TensorFlow and PyTorch models. They are made in other processes, as both are heavy."""

import subprocess
import sys

import numpy as np
import pytest

import npufit

from graphs import operators, run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:this ran in")]

TENSORFLOW = """
import keras, numpy as np, tensorflow as tf
random = np.random.default_rng(0)

def frozen(name, shape, body):
    with tf.Graph().as_default() as graph:
        image = tf.compat.v1.placeholder("float32", shape, "image")
        result = body(image)
    open(f"{name}.pb", "wb").write(graph.as_graph_def().SerializeToString())
    return graph, result

def pinned(image):
    with tf.device("/gpu:0"):
        kernel = random.normal(size=(3, 3, 2, 8)).astype("f")
        features = tf.nn.relu(tf.nn.conv2d(image, kernel, 1, "SAME"), "features")
        with tf.compat.v1.colocate_with(features):
            places = tf.where(features > 0, name="places")
        return tf.add(features, tf.cast(tf.reduce_max(places), "float32"), "sum")

def patches(size, stride, rate, padding):
    settings = [[1, *pair, 1] for pair in (size, stride, rate)]
    return lambda x: tf.image.extract_patches(x, *settings, padding, name="patches")

frozen("pinned", [None, 16, 16, 2], pinned)
frozen("reported", [16, 319, 319, 1], patches((127, 127), (8, 8), (1, 1), "VALID"))
frozen("same", [2, 19, 22, 3], patches((4, 9), (3, 2), (2, 1), "SAME"))
frozen("top", [2, 9], lambda x: tf.math.top_k(x, 3, name="top"))
frozen("rankless", None, tf.nn.relu)
frozen("unknown", [4], lambda x: tf.math.lgamma(tf.abs(x, "size"), "gamma"))

keras.utils.set_random_seed(0)
image = keras.Input((16, 16, 3), name="image")
x = keras.layers.BatchNormalization()(keras.layers.Conv2D(8, 3, activation="relu")(image))
x = keras.layers.GlobalAveragePooling2D()(x)
model = keras.Model(image, keras.layers.Dense(8, name="scores")(x))
model.save("net.keras"), model.save("net.h5"), model.export("saved", verbose=False)
open("net.tflite", "wb").write(tf.lite.TFLiteConverter.from_saved_model("saved").convert())
tints = random.uniform(0, 0.5, (20, 1, 1, 1, 3))
pictures = np.float32(random.uniform(0, 0.5, (20, 1, 16, 16, 3)) + tints)
converter = tf.lite.TFLiteConverter.from_saved_model("saved")
converter.optimizations = [tf.lite.Optimize.DEFAULT]
converter.representative_dataset = lambda: ([picture] for picture in pictures)
converter.inference_input_type = converter.inference_output_type = tf.uint8
open("uint8.tflite", "wb").write(converter.convert())
np.save("pixels.npy", np.uint8(pictures * 255))
np.save("x.npy", sample := random.normal(size=(1, 16, 16, 3)).astype("f"))
np.save("y.npy", model(sample))

from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

kernel = np.float32(random.normal(size=(1, 1, 3, 64)) * (random.random((3, 64)) < 0.1))
up, bias = np.float32(random.normal(size=(2, 2, 2, 64))), np.float32([0.5, -2])

@tf.function(input_signature=[tf.TensorSpec([1, 16, 16, 3], name="image")])
def segment(image):
    features = tf.nn.relu(tf.nn.conv2d(image, kernel, 1, "SAME"))
    return tf.nn.conv2d_transpose(features, up, [1, 32, 32, 2], 2, "SAME") + bias

converter = tf.lite.TFLiteConverter.from_concrete_functions([segment.get_concrete_function()])
converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
packed = flatbuffer_utils.convert_bytearray_to_object(converter.convert())
graph = packed.subgraphs[0]
assert any(tensor.sparsity for tensor in graph.tensors)
last = graph.operators[-1]
code = packed.operatorCodes[last.opcodeIndex]
code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
code.customCode, code.version = b"Convolution2DTransposeBias", 1
last.inputs, last.builtinOptions, last.builtinOptionsType = last.inputs[[2, 1, 3]], None, 0
last.customOptions = np.int32([1, 2, 2]).view(np.uint8)
flatbuffer_utils.write_model(packed, "mediapipe.tflite")
np.save("mask.npy", segment(sample))
"""
PYTORCH = """
import numpy as np, torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)

    def forward(self, image, gain):
        features = torch.nn.functional.gelu(self.norm(self.conv(image)))
        return features * gain, features.mean((2, 3))

net, feeds = Net(), {"image": torch.randn(1, 3, 8, 8), "gain": torch.randn(1, 8, 1, 1)}
"""


def made_by(script, folder):
    subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, check=True)
    return folder


@pytest.fixture(scope="module")
def tensorflow(tmp_path_factory):
    return made_by(TENSORFLOW, tmp_path_factory.mktemp("tensorflow"))


@pytest.fixture(scope="module")
def pytorch(tmp_path_factory):
    ending = """
torch.export.save(torch.export.export(net.eval(), tuple(feeds.values())), "net.pt2")
torch.save(net.state_dict(), "net.pth")
np.savez("x.npz", **feeds), np.save("y.npy", net(**feeds)[0].detach())"""
    return made_by(PYTORCH + ending, tmp_path_factory.mktemp("pytorch"))


@pytest.mark.parametrize("name", ["net.keras", "net.h5", "saved", "net.tflite"])
def test_each_tensorflow_format(tensorflow, tmp_path, capfd, name):
    result = npufit.build(tensorflow / name, "cpu", tmp_path / "bundle")
    assert "the reference is TensorFlow itself" in result.notices
    (got,) = npufit.run(result.bundle, {"image": np.load(tensorflow / "x.npy")}).outputs.values()
    np.testing.assert_allclose(got, np.load(tensorflow / "y.npy"), atol=1e-5)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "target",
    [
        "cpu",
        pytest.param("rk3588", marks=pytest.mark.rknn),
        pytest.param("x5", marks=pytest.mark.horizon),
    ],
)
def test_quantized_tflite_with_integers_at_its_edges(tensorflow, tmp_path, target):
    options = {"inputs": tensorflow / "pixels.npy", "precision": "int8"}
    result = npufit.build(tensorflow / "uint8.tflite", target, tmp_path / "b", **options)
    assert result.verified, result
    assert "Conv" not in [finding.operator for finding in result.findings]
    assert npufit.verify(result.bundle).ok


def test_sparse_weights_and_mediapipes_transposed_convolution(tensorflow, tmp_path):
    result = npufit.build(tensorflow / "mediapipe.tflite", "cpu", tmp_path / "bundle")
    assert "the reference is TensorFlow itself" in result.notices
    (got,) = npufit.run(result.bundle, {"image": np.load(tensorflow / "x.npy")}).outputs.values()
    np.testing.assert_allclose(got, np.load(tensorflow / "mask.npy"), atol=1e-4)


def test_a_graph_pinned_to_a_gpu_builds_for_the_cpu(tensorflow, tmp_path):
    result = npufit.build(tensorflow / "pinned.pb", "cpu", tmp_path / "bundle")
    assert result.ok
    assert "the graph's pin" in result.findings[0].message
    with npufit.load(result.bundle) as model:
        assert list(model.run({"image": np.ones((1, 16, 16, 2))})) == ["sum"]


@pytest.mark.rknn
def test_a_graphs_own_group_follows_the_node_that_the_chip_refuses(tensorflow, tmp_path):
    result = npufit.build(tensorflow / "pinned.pb", "rk3588", tmp_path / "bundle")
    assert result.ok
    grouped = next(finding for finding in result.findings if "features" in finding.nodes)
    assert (grouped.code, grouped.nodes[0][:6]) == ("NF008", "places")


def test_the_reported_patches_overflow_l1_in_the_old_toolkit_alone(tensorflow):
    old, new = (
        npufit.check(tensorflow / "reported.pb", "ascend910", toolkit=v) for v in ("2020", "8.1")
    )
    (finding,) = old.findings
    assert finding.nodes == ("patches",)
    assert "is 3,756,544; ascend910 takes 1,048,576" in finding.message
    assert new.findings == ()


def test_tensorflows_patches_are_exact(tensorflow, tmp_path):
    result = npufit.fix(
        tensorflow / "same.pb", "ascend310", tmp_path / "fitted.onnx", toolkit="2020"
    )
    assert (result.ok, result.comparisons[0].outputs[0].error) == (True, 0)
    assert "Gather" in operators(result.output)
    assert run(result.output, {"image": np.ones((2, 19, 22, 3), "f")})["patches"].shape == (
        2,
        7,
        11,
        108,
    )


def test_both_results_of_a_last_topk(tensorflow, tmp_path):
    result = npufit.build(tensorflow / "top.pb", "cpu", tmp_path / "bundle")
    assert [output.name for output in result.comparisons[-1].outputs] == ["top", "top:1"]


def test_an_input_of_unknown_rank_needs_its_shape(tensorflow):
    with pytest.raises(npufit.NpufitError, match="--shape image="):
        npufit.check(tensorflow / "rankless.pb", "cpu")


def test_an_operator_with_no_onnx_form_is_named(tensorflow):
    with pytest.raises(
        npufit.NpufitError, match=r"'gamma' of unknown\.pb is a Lgamma.*`--outputs size`"
    ):
        npufit.check(tensorflow / "unknown.pb", "cpu")
    assert npufit.check(tensorflow / "unknown.pb", "cpu", outputs=["size"]).ok


@pytest.mark.parametrize("target", ["cpu", pytest.param("rk3588", marks=pytest.mark.rknn)])
def test_a_pt2_file(pytorch, tmp_path, target):
    result = npufit.build(pytorch / "net.pt2", target, tmp_path / "bundle")
    assert "the reference is PyTorch itself" in result.notices
    got, _ = npufit.run(result.bundle, pytorch / "x.npz").outputs.values()
    np.testing.assert_allclose(got, np.load(pytorch / "y.npy"), atol=2e-2)


def test_a_module_is_left_as_it_was(tmp_path):
    script = """
import npufit
assert npufit.build(net, "cpu", "bundle", inputs=feeds).ok and net.training
got = [*npufit.load("bundle").run(feeds).values()]
assert np.allclose(got[1], net.eval()(**feeds)[1].detach(), atol=1e-5)"""
    assert (made_by(PYTORCH + script, tmp_path) / "bundle" / "model.onnx").exists()


def test_dicts_in_and_out(tmp_path):
    script = """
import npufit, torch
class Net(torch.nn.Module):
    def forward(self, batch, gain: float):
        return {"sum": batch["a"] + batch["b"] * gain, "low": batch["a"].min(1).values}
example = {"a": torch.randn(2, 3), "b": torch.randn(2, 3)}, 2.0
result = npufit.build(torch.export.export(Net(), example), "cpu", "bundle")
assert [output.name for output in result.comparisons[-1].outputs] == ["sum", "low"]"""
    assert (made_by(script, tmp_path) / "bundle").exists()


def test_a_checkpoint_is_refused_with_the_lines_that_export_it(pytorch, cli):
    outcome = cli("check", pytorch / "net.pth", "--target", "cpu")
    assert outcome.status == 2
    assert "torch.export.save(" in outcome.err


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "net.keras").write_bytes(b"PK")
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(npufit.NpufitError, match=r"npufit\[tensorflow\]"):
        npufit.check(tmp_path / "net.keras", "cpu")

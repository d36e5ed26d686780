"""Models in other types and wrappings than a clean export has."""

import gzip

import numpy as np
import onnx
import onnxruntime
import pytest

import npufit

from graphs import make, normal_inputs, run, small_net


def convolving(dtype):
    weights = np.random.default_rng(0).standard_normal((4, 4, 1, 1)).astype(dtype)
    name = {"float64": "double", "float32": "float"}.get(dtype, dtype)
    signature = f"({name}[1,4,8,8] x) => ({name}[1,4,8,8] y)"
    return make(signature, "c = Conv(x, w) y = Relu(c)", w=weights)


@pytest.mark.filterwarnings("ignore:this ran")
@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        ("float64", "cpu"),
        pytest.param("float64", "rk3588", marks=pytest.mark.rknn),
        pytest.param("float64", "sm8650", marks=pytest.mark.qualcomm),
        pytest.param("float16", "x5", marks=pytest.mark.horizon),
    ],
)
def test_other_floats(save, tmp_path, dtype, target):
    samples = np.random.default_rng(0).uniform(-1, 1, (20, 1, 4, 8, 8)).astype(dtype)
    built = npufit.build(save(convolving(dtype)), target, tmp_path / "b", inputs={"x": samples})
    assert built.ok, built.findings
    assert (built.layers and built.layers.cpu) == (None if target == "cpu" else 0)
    with npufit.load(built.bundle) as model:
        got = model.run({"x": samples[1]})["y"]
    wanted = run(save(convolving("float32")), {"x": samples[1].astype(np.float32)})["y"]
    assert got.dtype == dtype
    np.testing.assert_allclose(got, wanted, atol=1e-5 if target == "cpu" else 0.06)


def test_float64_stays_where_the_cpu_has_it(fix):
    result = fix(make("(double[4] x) => (double[4] y)", "y = Exp(x)"), "cpu")[1]
    assert [node.op_type for node in onnx.load(result.output).graph.node] == ["Exp"]


@pytest.mark.parametrize("outputs", [None, ["p"]])
def test_a_classifier_that_ends_in_zip_map(save, tmp_path, outputs):
    model = make("(float[1,4] x) => (float[1,3] y)", "s = MatMul(x, w) p = Softmax(s)", w=(4, 3))
    helper = onnx.helper
    model.graph.node.append(
        helper.make_node("ZipMap", ["p"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[5, 6, 7])
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    row = helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, []))
    model.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(row))
    path, feeds = save(model), {"x": np.float32([[1, 2, 3, 4]])}
    built = npufit.build(path, "cpu", tmp_path / "b", outputs=outputs)
    (wanted,) = onnxruntime.InferenceSession(path).run(None, feeds)[0]
    (got,) = npufit.run(built.bundle, feeds).outputs.values()
    np.testing.assert_allclose(got[0], [*wanted.values()], rtol=1e-5)
    assert any("ZipMap" in notice for notice in built.notices) == (outputs is None)


def test_other_formats_are_named(save, tmp_path, cli):
    path, options = save(small_net()), onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "a.ort")
    onnxruntime.InferenceSession(path, options)
    (tmp_path / "a.onnx.gz").write_bytes(gzip.compress(path.read_bytes()))
    for name, words in (("a.ort", "ORT format"), ("a.onnx.gz", "gunzip")):
        done = cli("check", tmp_path / name, "--target", "rk3588")
        assert (done.status, words in done.err) == (2, True)


@pytest.mark.parametrize("key", ["session.disable_prepaking", "intra_op_num_threads"])
def test_a_mistyped_session_entry(save, tmp_path, key):
    with pytest.raises(npufit.NpufitError, match=f"no session entry '{key}'"):
        npufit.build(save(small_net()), "cpu", tmp_path / "b", vendor_options={key: 1})


def test_the_newest_opset_quantizes_and_compares(save, tmp_path):
    newest = onnx.version_converter.convert_version(small_net(), onnx.defs.onnx_opset_version())
    path = save(newest)
    samples = [normal_inputs(save(small_net()), seed=seed) for seed in range(10)]
    assert npufit.quantize(path, samples, tmp_path / "int8.onnx").ok
    assert npufit.diff(path, tmp_path / "int8.onnx", inputs=samples).ok
    assert npufit.diff(path, target="cpu").ok


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffa 1.npy;b.npy;\r\n;;\r\n",
        '"a 1.npy","b.npy"\r\n,\r\n',
        "a 1.npy\tb.npy  \r\n\r\n",
        '"a 1.npy" ".\\b.npy"\r',
    ],
)
def test_a_list_of_samples_from_a_spreadsheet(save, tmp_path, text):
    path = save(make("(float[2] a, float[2] b) => (float[2] y)", "y = Sub(a, b)"))
    np.save(tmp_path / "a 1.npy", np.float32([5, 7]))
    np.save(tmp_path / "b.npy", np.float32([1, 2]))
    (tmp_path / "dataset.txt").write_bytes(text.encode())
    bundle = npufit.build(path, "cpu", tmp_path / "b").bundle
    assert npufit.run(bundle, tmp_path / "dataset.txt").outputs["y"].tolist() == [4, 5]

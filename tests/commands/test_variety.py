"""Files as users really have them give the result of a clean one."""

import numpy as np
import onnx
import pytest

import npufit

from graphs import assert_same, make, normal_inputs, run, shuffled, small_net

pytestmark = pytest.mark.slow
TARGETS = ["cpu", "rk3588", "j5", "ascend310"]
BUILDS = [
    "cpu",
    pytest.param("rk3588", marks=pytest.mark.rknn),
    pytest.param("j5", marks=pytest.mark.horizon),
]
VECTORS = "(float[1,8] x) => (float[1,8] y)"


def renamed(model, name):
    for index, node in enumerate(model.graph.node):
        node.name = name.format(index)
    return model


def unsorted(model):
    model.graph.node.reverse()
    return model


MODELS = {
    "unnamed": renamed(shuffled(), ""),
    "duplicate": renamed(shuffled(), "same"),
    "chinese": renamed(shuffled(), "卷积 层/{}"),
    "unsorted": unsorted(shuffled()),
    "if": make(
        VECTORS,
        """s = ReduceSum<keepdims = 0>(x) c = Greater(s, zero)
        y = If(c) <then_branch = a () => (float[1,8] t) { t = Relu(x) },
                   else_branch = b () => (float[1,8] e) { e = Neg(x) }>""",
        zero=0.0,
    ),
    "loop": make(
        VECTORS,
        """y = Loop(n, yes, x) <body = b (int64 i, bool c, float[1,8] v) => (bool d, float[1,8] w) {
            d = Identity(c) s = Add(v, x) w = Tanh(s) }>""",
        n=3,
        yes=True,
    ),
    "input_as_output": make("(float[1,8] x) => (float[1,8] y, float[1,8] x)", "y = Tanh(x)"),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_of_any_make_is_fitted(fix, kind, target):
    path, result = fix(MODELS[kind], target)
    onnx.save(renamed(onnx.load(path), "{}"), clean := path.with_name("clean.onnx"))
    assert_same(clean, result.output)
    assert npufit.check(path, target).target == target


@pytest.mark.parametrize("target", TARGETS)
def test_a_model_in_fp16(fix, target):
    weights = np.linspace(-1, 1, 64, dtype=np.float16).reshape(8, 8)
    model = make("(float16[1,8] x) => (float16[1,8] y)", "a = MatMul(x, w) y = Tanh(a)", w=weights)
    path, result = fix(model, target)
    assert_same(path, result.output, {"x": weights[:1]}, tolerance=2e-3)


@pytest.mark.parametrize("target", BUILDS)
def test_spaces_and_chinese_in_every_name(cli, tmp_path, monkeypatch, target):
    (folder := tmp_path / "我的 模型").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    model = renamed(small_net(), "卷积 {}")
    model.graph.input[0].name = model.graph.node[0].input[0] = "输入 图"
    model.graph.output[0].name = model.graph.node[-1].output[0] = "输出 图"
    options = {"save_as_external_data": True, "location": "权重 1.data", "size_threshold": 0}
    onnx.save(model, path := folder / "模型 1.onnx", **options)
    sample, samples, bundle = normal_inputs(path), folder / "样本 1.npz", folder / "结果 1"
    np.savez(samples, **sample)
    assert cli("build", path, "--target", target, "--inputs", samples, "-o", bundle).status == 0
    assert cli("run", bundle, "--inputs", samples, "-o", folder / "答案 1.npz").status == 0
    wanted = run(path, sample)["输出 图"]
    got = np.load(folder / "答案 1.npz")["输出 图"]
    np.testing.assert_allclose(got, wanted, atol=0.05 * wanted.max())


@pytest.mark.parametrize("shape", [(1, 3, 8, 8), (3, 8, 8)])
@pytest.mark.parametrize("dtype", ["float64", "uint8"])
def test_samples_of_any_type_with_or_without_a_batch_axis(save, tmp_path, dtype, shape):
    path, pixels = save(small_net()), np.arange(192).reshape(shape).astype(dtype)
    np.save(samples := tmp_path / "in.npy", pixels)
    bundle = npufit.build(path, "cpu", tmp_path / "b", inputs=samples).bundle
    wanted = run(path, {"x": np.float32(pixels).reshape(1, 3, 8, 8)})["y"]
    np.testing.assert_allclose(npufit.run(bundle, samples).outputs["y"], wanted, atol=1e-3)


@pytest.mark.parametrize("sizes", ["1x3x224x224", "1X3X224X224", "1,3,224,224", "[1, 3, 224, 224]"])
def test_each_spelling_of_a_shape(cli, save, tmp_path, sizes):
    path = save(make("(float[N,3,H,W] x) => (float[N,3,H,W] y)", "y = Relu(x)"))
    words = ["--target", "rk3588", "--no-compiler", "--shape", f"x={sizes}"]
    assert cli("fix", path, *words, "-o", tmp_path / "out.onnx").status == 0
    assert normal_inputs(tmp_path / "out.onnx")["x"].shape == (1, 3, 224, 224)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_files_as_windows_saves_them(save, tmp_path, encoding):
    path, saved = save(small_net()), {"encoding": encoding, "newline": "\r\n"}
    profile = '# 我的板子\nformat = 1\nname = "mine"\ninherits = "rk3588"\n'
    (tmp_path / "mine.toml").write_text(profile, **saved)
    assert npufit.check(path, tmp_path / "mine.toml").target == "mine"
    (tmp_path / "样 本").mkdir()
    for name in "ab":
        np.save(tmp_path / "样 本" / f"{name}.npy", normal_inputs(path)["x"])
    (tmp_path / "dataset.txt").write_text(".\\样 本\\a.npy\n样 本\\b.npy \n\n", **saved)
    result = npufit.fix(path, "cpu", tmp_path / "out.onnx", inputs=tmp_path / "dataset.txt")
    assert result.comparisons[0].samples == 2

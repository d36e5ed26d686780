"""int8 where sums of 16 bits saturate: on x86 without VNNI, which qemu can also play."""

import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import npufit
from npufit.runtime import onnxruntime_executor, saturation
from npufit.runtime.manifest import read_manifest

from graphs import make, normal_inputs, of, run
from old_onnxruntime import IS_OLD

ENGINES = ["onnxruntime", "openvino"]
ZEROS = {"zero": np.array(0, "u1"), "middle": np.array(0, "i1")}
# Each with the shapes of its input and its weights.
LAYERS = {
    "conv": ("Conv(x, w)", (1, 16, 8, 8), (16, 16, 3, 3)),
    "three channels": ("Conv(x, w)", (1, 3, 8, 8), (16, 3, 3, 3)),
    "one channel": ("Conv(x, w)", (1, 1, 8, 8), (16, 1, 3, 3)),
    "one axis": ("Conv(x, w)", (1, 6, 32), (8, 6, 5)),
    "groups": ("Conv<group = 4>(x, w)", (1, 12, 8, 8), (16, 3, 3, 3)),
    "depthwise": ("Conv<group = 16>(x, w)", (1, 16, 8, 8), (16, 1, 3, 3)),
    "depthwise, odd": ("Conv<group = 5>(x, w)", (1, 5, 8, 8), (5, 1, 5, 5)),
    "two for each channel": ("Conv<group = 8>(x, w)", (1, 8, 8, 8), (16, 1, 3, 3)),
    "matmul": ("MatMul(x, w)", (1, 8, 33), (33, 16)),
    "gemm": ("Gemm<transB = 1>(x, w)", (8, 32), (16, 32)),
}
_IN = "q = QuantizeLinear(x, one, zero)"
_DQ = f"{_IN} d = DequantizeLinear(q, one, zero)"
_OUT = "r = QuantizeLinear(c, one, zero) y = DequantizeLinear(r, one, zero)"
_TWICE = "a = MatMulInteger(q, m, zero, middle) b = MatMulInteger(q, m) s = Add(a, b)"
_LINEAR = "(q, one, zero, {}, step, middle, one, zero) y = DequantizeLinear(r, one, zero)"
QDQ = {
    "conv": f"{_DQ} k = DequantizeLinear(w, step, middle) c = Conv(d, k) {_OUT}",
    "float weights": f"{_DQ} c = Conv(d, floats) {_OUT}",
    "no zero point": f"{_DQ} k = DequantizeLinear<axis = 1>(m, steps) y = MatMul(d, k)",
    "shared weights": f"""{_DQ} k = DequantizeLinear(w, step, middle) a = Conv(d, k)
        b = QuantizeLinear(a, one, zero) e = DequantizeLinear(b, one, zero)
        c = Conv(e, k) {_OUT}""",
}
INTEGER_OPERATORS = {
    "QLinearConv": f"{_IN} r = QLinearConv{_LINEAR.format('w')}",
    "QLinearMatMul": f"{_IN} r = QLinearMatMul{_LINEAR.format('m')}",
    "MatMulInteger": f"{_IN} {_TWICE} y = Cast<to = 1>(s)",
    "signed data": """q = QuantizeLinear(x, two, middle)
        r = QLinearConv(q, two, middle, w, step, middle, two, middle)
        y = DequantizeLinear(r, two, middle)""",
}
BRIGHT = {"x": np.random.default_rng(0).uniform(200, 255, (1, 16, 16, 16)).astype("f")}


def users_model(body, opset=19):
    weights = np.random.default_rng(1).integers(100, 128, (16, 16), "i1")
    step = 1 / (16 * 127)
    return make(
        "(float[1,16,16,16] x) => (float[1,16,16,16] y)",
        body,
        opset,
        w=weights[..., None, None],
        m=weights,
        floats=(weights * step).astype("f")[..., None, None],
        step=step,
        steps=[step] * 16,
        one=1.0,
        two=2.0,
        **ZEROS,
    )


def assert_right(model, got):
    (wanted,) = ReferenceEvaluator(model).run(None, BRIGHT)
    np.testing.assert_allclose(got, wanted, rtol=0.02)


def error(path, got, feeds):
    wanted = run(path, feeds)["y"]
    return np.sqrt(np.mean((got - wanted) ** 2)) / wanted.std()


def require(engine):
    pytest.importorskip(f"npufit.runtime.{engine}_executor")


def test_the_probe_is_this_model():
    model = make(
        "(float[1,16,4,4] x) => (float[1,16,4,4] y)",
        QDQ["conv"],
        13,
        w=np.full((16, 16, 1, 1), 127, "i1"),
        one=1.0,
        step=1 / (16 * 127),
        **ZEROS,
    )
    assert onnx.load_from_string(saturation.probe()).graph == model.graph
    assert not saturation.is_saturated(
        run(saturation.probe(), {"x": saturation.probe_input()})["y"]
    )


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("layer", LAYERS)
def test_what_quantize_writes_needs_no_setting_in_either_engine(save, tmp_path, layer, engine):
    require(engine)
    call, data, weights = LAYERS[layer]
    path = save(of(f"y = {call}", data, w=weights))
    # Half of the values are at the top of their range, where sums saturate first.
    samples = [{"x": (normal_inputs(path, seed)["x"] > 0).astype("f")} for seed in range(5)]
    file = npufit.quantize(path, samples, tmp_path / "int8.onnx", repair=False).output
    if engine == "onnxruntime":
        (got,) = onnxruntime.InferenceSession(file).run(None, samples[0])
    else:
        core = sys.modules["openvino"].Core()
        got = core.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(samples[0])[0]
    floor = error(path, run(file, samples[0])["y"], samples[0])
    assert error(path, got, samples[0]) < 1.1 * floor


def two_convs():
    body = "a = Conv(x, w) r = Relu(a) y = Conv(r, v)"
    return of(body, (1, 3, 16, 16), w=(16, 3, 3, 3), v=(16, 16, 3, 3))


def settings_of(file):
    options = onnxruntime_executor.open_session(file, optimise=True).get_session_options()
    try:
        return options.get_session_config_entry("session.x64quantprecision")
    except RuntimeError:
        return None


def test_the_slower_kernels_run_only_where_a_sum_can_saturate(save, tmp_path, monkeypatch):
    path, users = save(two_convs()), save(users_model(QDQ["conv"]))
    own = npufit.build(path, "cpu", tmp_path / "own", precision="int8", inputs=normal_inputs(path))
    monkeypatch.setattr(onnxruntime_executor, "saturates", lambda: True)
    assert (settings_of(own.bundle / "model.onnx"), settings_of(users)) == (None, "1")
    monkeypatch.setattr(onnxruntime_executor, "saturates", lambda: False)
    assert settings_of(users) is None


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", QDQ)
def test_a_users_qdq_model_is_right(save, tmp_path, kind, engine):
    require(engine)
    model = users_model(QDQ[kind])
    # A mark that is no longer true must not survive the build.
    model.metadata_props.add(key=saturation.SMALL_SUMS, value="true")
    options = {"precision": "int8", "inputs": BRIGHT, "engine": engine}
    bundle = npufit.build(save(model), "cpu", tmp_path / "b", **options).bundle
    assert_right(model, npufit.run(bundle, BRIGHT).outputs["y"])


@pytest.mark.parametrize("kind", QDQ)
def test_a_part_from_an_older_npufit_is_right(save, tmp_path, kind):
    if IS_OLD and kind == "no zero point" and onnxruntime_executor.saturates():
        pytest.xfail("onnxruntime 1.23 aborts the process on this part")
    model = users_model(QDQ[kind])
    same_edges = save(users_model("y = Relu(x)"))
    manifest = read_manifest(npufit.build(same_edges, "cpu", tmp_path / "b").bundle)
    executor = onnxruntime_executor.OnnxruntimeExecutor(
        save(model), manifest.parts[0], manifest.settings
    )
    assert_right(model, executor.run([BRIGHT["x"]])[0])


@pytest.mark.parametrize("opset", [19, 21])
@pytest.mark.parametrize("kind", INTEGER_OPERATORS)
def test_integer_operators_are_right_without_optimisation(kind, opset):
    content = onnxruntime_executor.exact_bytes(users_model(INTEGER_OPERATORS[kind], opset))
    (got,) = onnxruntime_executor.open_session(content, optimise=False).run(None, BRIGHT)
    assert_right(users_model(INTEGER_OPERATORS[kind], opset), got)


@pytest.mark.parametrize("opset", [19, 21])
@pytest.mark.parametrize("kind", INTEGER_OPERATORS)
def test_a_users_model_of_integer_operators_is_right(save, tmp_path, kind, opset):
    model = users_model(INTEGER_OPERATORS[kind], opset)
    result = npufit.build(save(model), "cpu", tmp_path / "b", precision="int8", inputs=BRIGHT)
    assert result.ok
    assert_right(model, npufit.run(result.bundle, BRIGHT).outputs["y"])


ON_HASWELL = """
import importlib, sys, numpy, npufit
engine, model = sys.argv[1:]
assert importlib.import_module(f"npufit.runtime.{engine}_executor").saturates()
assert npufit.build(model, "cpu", "there", precision="int8", inputs="x.npy", engine=engine).ok
for bundle in ("here", "there", "users"):
    numpy.save(bundle, npufit.run(bundle, f"{bundle}.npz").outputs["y"])
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="qemu runs this machine's own Python")
@pytest.mark.parametrize("engine", ENGINES)
def test_bundles_are_right_on_haswell_wherever_they_were_built(save, tmp_path, engine):
    if not shutil.which("qemu-x86_64"):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("qemu-x86_64 is not installed: it is in Debian's qemu-user")
    require(engine)
    path, users = save(two_convs()), users_model(QDQ["conv"])
    np.save(tmp_path / "x.npy", [normal_inputs(path, seed)["x"] for seed in range(10)])
    feeds, options = normal_inputs(path), {"precision": "int8", "engine": engine}
    assert npufit.build(path, "cpu", tmp_path / "here", inputs=tmp_path / "x.npy", **options).ok
    assert npufit.build(save(users), "cpu", tmp_path / "users", inputs=BRIGHT, **options).ok
    for bundle, sample in {"here": feeds, "there": feeds, "users": BRIGHT}.items():
        np.savez(tmp_path / bundle, **sample)

    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", ON_HASWELL, engine, path]
    subprocess.run(command, cwd=tmp_path, check=True)

    for bundle in ("here", "there"):
        floor = error(path, run(tmp_path / bundle / "model.onnx", feeds)["y"], feeds)
        assert error(path, np.load(tmp_path / f"{bundle}.npy"), feeds) <= 1.5 * floor
    assert_right(users, np.load(tmp_path / "users.npy"))
    back_here = npufit.run(tmp_path / "there", feeds).outputs["y"]
    assert error(path, back_here, feeds) <= 1.5 * floor

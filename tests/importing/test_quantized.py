"""Models that come quantized, as onnxruntime's own quantizer saves them."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import npufit

from graphs import make, operators, run

RANDOM = np.random.default_rng(0)
SAMPLES = np.float32(
    RANDOM.uniform(-0.5, 0.5, (20, 1, 8, 12, 12)) + RANDOM.uniform(-1, 1, (20, 1, 8, 1, 1))
)
BODY = """
a = Conv<pads = [1, 1, 1, 1]>(x, w, b) r = Relu(a)
p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
c = Conv(p, v) s = Sigmoid(c) m = Mul(c, s) l = LeakyRelu(m) t = Add(l, p)
j = Concat<axis = 1>(t, p) q = AveragePool<kernel_shape = [2, 2]>(j)
g = GlobalAveragePool(q) f = Flatten(g)
h = Gemm<transB = 1>(f, dense, b) y = MatMul(h, last)
"""
pytestmark = pytest.mark.filterwarnings("ignore:this ran")


@pytest.fixture
def quantized(save, tmp_path):
    def quantized(form):
        weights = {
            "w": (8, 8, 3, 3),
            "b": (8,),
            "v": (8, 8, 1, 1),
            "dense": (8, 16),
            "last": (8, 8),
        }
        source = save(make("(float[1,8,12,12] x) => (float[1,8] y)", BODY, **weights))
        path, feeds = tmp_path / f"{form}.onnx", iter([{"x": sample} for sample in SAMPLES])
        if form == "dynamic":
            quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
        else:
            reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
            kind = quantization.QuantFormat[form]
            types = (
                {"activation_type": quantization.QuantType.QUInt8} if form == "QOperator" else {}
            )
            quantization.quantize_static(source, path, reader, kind, per_channel=True, **types)
        return path

    return quantized


def assert_close(path, got):
    wanted = run(path, {"x": SAMPLES[1]})["y"]
    np.testing.assert_allclose(got, wanted, atol=0.05 * np.ptp(wanted))


def fitted(path, target, **options):
    output = path.with_suffix(".fixed.onnx")
    result = npufit.fix(path, target, output, compiler=False, inputs={"x": SAMPLES}, **options)
    assert result.output, result
    assert_close(path, run(output, {"x": SAMPLES[1]})["y"])
    return result, operators(output)


def test_integer_operators_become_qdq(quantized):
    path = quantized("QOperator")
    assert {"QLinearConv", "QLinearAdd", "QGemm", "QLinearConcat"} <= {*operators(path)}
    result, made = fitted(path, "rk3588", precision="int8")
    assert not [operator for operator in made if operator.startswith(("QLinear", "QGemm"))]
    nodes = onnx.load(result.output).graph.node
    (pool,) = [node for node in nodes if node.op_type == "MaxPool"]
    assert [node.op_type for node in nodes if pool.input[0] in node.output] == ["DequantizeLinear"]


@pytest.mark.parametrize(
    ("form", "target"), [("dynamic", "rk3588"), ("QDQ", "x5"), ("QOperator", "x5")]
)
def test_scales_that_the_chip_cannot_take_are_dropped(quantized, form, target):
    result, made = fitted(path := quantized(form), target)
    assert not [operator for operator in made if "uantize" in operator or "Integer" in operator]
    assert any("scales are not used" in notice for notice in result.notices)
    assert not npufit.check(path, target).ok


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_the_cpu_keeps_them(quantized, form):
    result, made = fitted(path := quantized(form), "cpu")
    assert {*made} <= {*operators(path)}
    assert not result.rewrites


@pytest.mark.parametrize(
    ("form", "target", "options"),
    [
        pytest.param("dynamic", "rk3588", {}, marks=pytest.mark.rknn),
        pytest.param("QOperator", "rk3588", {"precision": "int8"}, marks=pytest.mark.rknn),
        pytest.param(
            "QDQ", "rk3588", {"precision": "int8", "raw_outputs": True}, marks=pytest.mark.rknn
        ),
        pytest.param("QDQ", "x5", {}, marks=pytest.mark.horizon),
        pytest.param("QOperator", "sm8650", {"precision": "int8"}, marks=pytest.mark.qualcomm),
    ],
)
def test_it_reaches_the_npu(quantized, tmp_path, form, target, options):
    path = quantized(form)
    built = npufit.build(path, target, tmp_path / "b", inputs={"x": SAMPLES}, **options)
    assert built.verified, built
    assert built.layers.cpu <= options.get("raw_outputs", 0)  # a Reshape of the integers
    assert not built.estimate.crossing_seconds
    assert_close(path, npufit.run(built.bundle, {"x": SAMPLES[1]}).outputs["y"])


@pytest.mark.parametrize(("change", "agrees"), [(0.02, True), (0.6, False)])
def test_an_integer_output_is_judged_by_the_numbers_in_it(save, change, agrees):
    def model(weights):
        body = "p = MatMul(x, w) y = QuantizeLinear(p, scale, zero)"
        scales = {"scale": np.array(0.04, "f"), "zero": np.array(3, np.int8)}
        return save(
            make("(float[8,16] x) => (int8[8,16] y)", body, w=np.float32(weights), **scales)
        )

    weights, spoiled = np.random.default_rng(0).normal(0, 0.25, (2, 16, 16))
    paths = model(weights), model(weights + change * spoiled)
    feeds = {"x": SAMPLES[0].reshape(-1, 16)[:8]}
    assert (run(paths[0], feeds)["y"] != run(paths[1], feeds)["y"]).mean() > 0.1
    assert npufit.diff(*paths, precision="int8").comparisons[0].agrees == agrees

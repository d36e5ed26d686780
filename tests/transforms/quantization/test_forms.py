"""Which form an int8 build for a CPU takes, and what each form rounds."""

import numpy as np
import onnx
import pytest

import npufit
from npufit.building.speed.tuning import Tuner
from npufit.graph.io import load_model, save_model
from npufit.graph.simplifying.simplify import simplify
from npufit.report.text import int8_lines
from npufit.runtime.saturation import has_small_sums
from npufit.transforms.quantization.balancing import balance_products

from decoders import WIDTH, decoder
from graphs import assert_same, normal_inputs, of, operators, run, small_net
from networks import small_face_net, transformer

INPUTS, FLOAT_DEPTHWISE = "inputs", "inputs, depthwise in floats"
IMAGE = (1, 8, 12, 12)


@pytest.fixture
def build(save, tmp_path):
    def build(model, **options):
        path = save(model)
        inputs = [normal_inputs(path, seed) for seed in range(20)]
        return npufit.build(path, "cpu", tmp_path / "b", precision="int8", inputs=inputs, **options)

    return build


@pytest.fixture
def winner(monkeypatch):
    """Makes the candidates with these labels the fastest, in this order."""

    def winner(*labels):
        def turn(_, runner):
            return 2.0 ** (labels.index(own) if (own := runner.engine.label) in labels else 9)

        monkeypatch.setattr(Tuner, "_turn", turn)

    return winner


def rounding(result):
    """For each node of the bundle: whether each of its inputs comes from integers."""
    nodes = onnx.load(result.bundle / "model.onnx").graph.node
    rounded = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    return {node.name: [name in rounded for name in node.input[:2]] for node in nodes}


def labels(result):
    return {f"{candidate.engine}, {candidate.form}" for candidate in result.tuning.candidates}


def block():
    return of(
        """[first] a = Conv(x, w) [active] p = PRelu(a, slope)
           [depthwise] d = Conv<group = 8, pads = [1,1,1,1]>(p, k) [beside] e = Conv(p, w)
           [sum] s = Add(d, e) [pool] m = MaxPool<kernel_shape = [2,2]>(s) [last] y = Conv(m, w)""",
        IMAGE,
        w=(8, 8, 1, 1),
        k=(8, 1, 3, 3),
        slope=np.full((8, 1, 1), 0.25, "f"),
    )


def with_a_deep_negative_side():
    """What the activation shrinks takes up the scale of the first Conv's result."""
    loud = np.float32([1000] + [1] * 7).reshape(8, 1, 1, 1)
    weights = np.random.default_rng(0).standard_normal((8, 8, 1, 1), "f") * loud / 2
    shift = np.float32([-8000] + [0] * 7)
    body = "a = Conv(x, w, b) p = PRelu(a, slope) y = Conv(p, v)"
    return of(body, IMAGE, w=weights, v=(4, 8, 1, 1), b=shift, slope=np.full((8, 1, 1), 1e-3, "f"))


def with_a_loud_row(width=32):
    """It takes up the scale of the product's input, in each channel, and is then dropped."""
    gains = np.float32([1e4] + [1] * 15)[:, None]
    body = "a = Mul(x, gains) p = MatMul(a, w) y = Div(p, gains)"
    return of(body, (1, 16, width), gains=gains, w=(width, 32))


def test_onnxruntime_and_quantize_get_the_standard_form(build, save, tmp_path):
    result = build(block())
    assert (result.int8.form, rounding(result)["active"]) == ("standard", [True, False])
    path = save(with_a_deep_negative_side())
    result = npufit.quantize(path, [normal_inputs(path, n) for n in range(20)], tmp_path / "q.onnx")
    assert {trial.form for trial in result.int8.tried} == {"standard"}


def test_openvino_starts_with_the_inputs_alone(build):
    result = build(block(), engine="openvino")
    assert (result.verified, {trial.form for trial in result.int8.tried}) == (True, {INPUTS})
    rounded = rounding(result)
    assert all(rounded[name] == [True, True] for name in ("first", "depthwise", "beside", "last"))
    assert (rounded["active"], rounded["sum"], rounded["pool"]) == ([0, 0], [0, 0], [True])
    assert has_small_sums(result.bundle / "model.onnx")


def test_openvino_starts_with_the_standard_form_where_all_activations_are_bounds(build):
    model = of("a = Conv(x, w) r = Relu(a) c = Conv(r, w) y = Add(c, r)", IMAGE, w=(8, 8, 1, 1))
    assert build(model, engine="openvino").int8.form == "standard"


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "form"), [(8, FLOAT_DEPTHWISE), (2, INPUTS)])
def test_tvm_starts_with_its_own_form(build, groups, form):
    body = f"a = Conv(x, w) r = Relu(a) y = Conv<group = {groups}>(r, k)"
    result = build(of(body, IMAGE, w=(8, 8, 1, 1), k=(8, 8 // groups, 3, 3)), engine="tvm")
    assert (result.verified, {trial.form for trial in result.int8.tried}) == (True, {form})


def test_the_summary_is_of_the_form_that_won(build, winner):
    winner(f"openvino, int8 {FLOAT_DEPTHWISE}")
    result = build(block(), tune=9)
    (kept,) = result.int8.kept
    assert (result.int8.form, kept.nodes, kept.reason) == (FLOAT_DEPTHWISE, ("depthwise",), "speed")
    assert 0.2 < kept.operations < 0.35
    assert (rounding(result)["depthwise"], rounding(result)["beside"]) == ([0, 0], [True, True])
    assert has_small_sums(result.bundle / "model.onnx")
    assert npufit.verify(result.bundle).ok
    assert FLOAT_DEPTHWISE in str(next(int8_lines(result.int8)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "others"),
    [
        (small_net, {"openvino, int8 inputs"}),
        (small_face_net, {"openvino, int8 inputs", f"openvino, int8 {FLOAT_DEPTHWISE}"}),
        (transformer, {"onnxruntime, int8 weights", "openvino, int8 weights"}),
    ],
)
def test_only_forms_that_differ_and_can_win_race(build, winner, network, others):
    winner("onnxruntime, fitted")
    result = build(network(), tune=9, tolerance=1)
    assert {label for label in labels(result) if "int8" in label} == others
    assert [candidate.engine for candidate in result.tuning.candidates].count("tvm") == 1
    assert (result.int8.form, result.int8.kept) == ("standard", ())


def test_a_faster_form_over_the_budget_loses(build, winner):
    winner("openvino, int8 standard", "openvino, fitted")
    result = build(with_a_deep_negative_side(), engine="openvino", tune=9)
    outcomes = {candidate.form: candidate.outcome for candidate in result.tuning.candidates}
    assert (outcomes["int8 standard"], outcomes["fitted"]) == ("its answers differ", "chosen")
    assert result.int8.form == INPUTS


def test_a_form_repairs_and_says_where_it_is_slow(build):
    assert not build(with_a_deep_negative_side(), repair=False).ok
    result = build(with_a_deep_negative_side())
    assert (result.verified, result.int8.form) == (True, INPUTS)
    assert any("--engine openvino" in notice for notice in result.notices)


def test_weights_alone_are_the_last_repair(build):
    assert not build(with_a_loud_row(), repair=False).ok
    result = build(with_a_loud_row())
    assert (result.verified, result.int8.form, result.int8.kept) == (True, "weights", ())
    assert "QuantizeLinear" not in operators(result.bundle / "model.onnx")


@pytest.mark.parametrize(("version", "slow"), [("1.24.4", True), ("1.25.0", False)])
def test_an_onnxruntime_that_is_slow_with_them_gets_a_note(build, monkeypatch, version, slow):
    monkeypatch.setattr("npufit.building.repairs.int8.VERSION", version)
    assert any("upgrade it" in notice for notice in build(with_a_loud_row()).notices) == slow


def test_where_no_form_is_enough_the_layers_are_still_named(build):
    result = build(block(), tolerance=1e-5)
    assert (result.ok, [finding.code for finding in result.findings]) == (False, ["NF007"])
    assert result.int8.tried[-1].form == "weights"


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("product", ["MatMul", "Gemm<transB = 1>"])
def test_the_largest_weights_alone_saturate_no_sum(save, tmp_path, engine, product):
    """The loud row leaves no other form. An engine may still round each block of a row."""
    gains = np.float32([1e4] + [1] * 15)[:, None]
    weights = np.ones((64, 64), "f") * np.linspace(-1, 1, 64, dtype="f")
    body = f"b = Abs(x) a = Mul(b, gains) p = {product}(a, w) y = Div(p, gains)"
    path = save(of(body, (16, 64), gains=gains, w=weights if product == "MatMul" else weights.T))
    inputs = [normal_inputs(path, seed) for seed in range(10)]
    result = npufit.build(
        path, "cpu", tmp_path / "b", precision="int8", inputs=inputs, engine=engine
    )
    assert (result.int8.form, has_small_sums(result.bundle / "model.onnx")) == ("weights", True)
    feeds = {"x": np.ones((16, 64), "f")}
    got = npufit.run(result.bundle, feeds).outputs["y"]
    np.testing.assert_allclose(got, run(path, feeds)["y"], rtol=0.01)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_a_decoder_gets_int8_weights_with_no_samples(save, tmp_path, engine):
    path = save(decoder(mask=True, positions=True))
    result = npufit.build(
        path, "cpu", tmp_path / "b", precision="int8", max_length=8, engine=engine
    )
    assert (result.verified, result.int8.form, result.int8.calibration_samples) == (1, "weights", 0)
    assert not any("calibrat" in notice for notice in result.notices)
    kinds = operators(result.bundle / "model.onnx")
    assert (kinds.count("DequantizeLinear"), kinds.count("QuantizeLinear")) == (5, 0)
    assert npufit.verify(result.bundle).ok


@pytest.mark.parametrize(("weight", "agrees"), [(1e-3, True), (8, False)])
def test_a_coarse_cache_counts_by_what_it_does_to_the_answers(save, tmp_path, weight, agrees):
    model, first = decoder(), np.eye(WIDTH, dtype="f")[0]
    # Large weights for a channel that is always zero make the steps of the values coarse.
    factors = {"gain": 1 - first, "wv": 1 + 400 * first[:, None], "wo": np.float32(weight)}
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in factors):
        values = onnx.numpy_helper.to_array(tensor) * factors[tensor.name]
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    result = npufit.build(save(model), "cpu", tmp_path / "b", precision="int8", max_length=20)
    assert (result.ok, result.comparisons[-1].streamed) == (agrees, True)
    assert ["--precision fp32" in f.fix for f in result.findings] == [True] * (not agrees)


def test_a_decoder_over_its_budget_gets_no_bundle(save, tmp_path):
    options = {"precision": "int8", "max_length": 8, "tolerance": 1e-5}
    result = npufit.build(save(decoder()), "cpu", tmp_path / "b", **options)
    assert (result.ok, result.bundle) == (False, None)


@pytest.mark.parametrize(("opset", "scales"), [(None, [2, 32]), (17, [32])])
def test_weights_have_a_scale_for_each_block_unless_the_opset_is_given(build, opset, scales):
    result = build(with_a_loud_row(width=64), opset=opset)
    graph = onnx.load(result.bundle / "model.onnx").graph
    (name,) = [node.input[1] for node in graph.node if node.op_type == "DequantizeLinear"]
    assert [tensor.dims for tensor in graph.initializer if tensor.name == name] == [scales]
    onnx.checker.check_model(result.bundle / "model.onnx", full_check=True)


def with_a_large_channel(size, body="p = MatMul(a, w) y = Add(p, b)"):
    """It is large in the input, and in the weights of one output."""
    gains, weights = np.ones(128, "f"), np.random.default_rng(0).standard_normal((128, 128), "f")
    gains[5], weights[5, 5] = size, size
    return of(f"a = Mul(x, gains) {body}", (64, 128), gains=gains, w=weights, b=(128,))


@pytest.mark.parametrize(
    "body", ["y = MatMul(a, w)", "p = Gemm<transB = 1, alpha = 0.5>(a, w, b) y = Mul(p, p)"]
)
@pytest.mark.parametrize(("size", "apart"), [(50, [(1, 128)]), (1, [])])
def test_a_channel_that_is_large_on_both_sides_gets_a_float_product(save, body, size, apart):
    model = load_model(path := save(with_a_large_channel(size, body))).model
    simplify(model)
    floats = balance_products(model, [normal_inputs(path, seed) for seed in range(4)])
    assert [node.inputs[1].shape.numpy() for node in floats] == apart
    assert_same(path, save_model(model, path.with_suffix(".balanced.onnx"))[-1])


def test_that_product_is_not_rounded(build):
    result = build(with_a_large_channel(1000))
    assert (result.int8.form, result.int8.kept) == ("standard", ())
    assert result.comparisons[-1].outputs[0].error < 0.02
    kinds = operators(result.bundle / "model.onnx")
    assert (kinds.count("MatMul"), kinds.count("QuantizeLinear")) == (2, 1)


@pytest.mark.parametrize("bias", [(), (1,), (1, 16), (6, 1), (6, 16)])
def test_a_gemm_with_a_bias_of_any_shape(build, bias):
    result = build(of("y = Gemm<beta = 0.5>(x, w, b)", (6, 32), w=(32, 16), b=bias))
    assert (result.verified, result.int8.kept) == (True, ())


def test_a_stack_of_matrices_stays_in_floats(build):
    result = build(of("p = MatMul(x, w) y = MatMul(p, v)", (2, 6, 32), w=(32, 16), v=(2, 16, 8)))
    assert result.verified
    assert operators(result.bundle / "model.onnx").count("QuantizeLinear") == 1

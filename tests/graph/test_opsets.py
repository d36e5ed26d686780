import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import npufit

from graphs import assert_same, make, operators, run
from old_onnxruntime import IS_OLD

WEIGHTS = {
    "up": [1.0, 1.0, 2.0, 1.5],
    "down": [1.0, 1.0, 0.6, 0.6],
    "none": np.zeros(0, np.float32),
    "sizes": [1, 4, 5, 9],
    "k4": (4,),
    "k6": (6,),
    "positive": [1.0, 2.0, 3.0, 4.0],
    "places": np.arange(6).reshape(1, 1, 1, 6)[..., ::-1].copy(),
    "updates": (1, 1, 1, 6),
    "grid": (1, 3, 3, 2),
    "boxes": [[0.5, 0.5, 4.0, 5.0]],
    "first": [0],
    "kv": (1, 2, 6, 6),
    "keep": np.tril(np.ones((6, 6), bool), -1),
    "cos": (1, 6, 3),
}
CONVERSIONS = [
    (7, 'y = Upsample<mode = "nearest", scales = [1.0, 1.0, 2.0, 3.0]>(x)'),
    (7, "y = BatchNormalization<spatial = 1>(x, k4, k4, k4, positive)"),
    (7, "a = Dropout<ratio = 0.3>(x) y = Clip<min = -0.5>(a)"),
    (9, 'y = Upsample<mode = "linear">(x, up)'),
    (9, "y = Slice<starts = [1], ends = [4], axes = [2]>(x)"),
    (9, "y, i = TopK<k = 2>(x)"),
    (9, "y = Scatter<axis = 3>(x, places, updates)"),
    (10, "y = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 1.5>(x)"),
    (10, "y = Clip<max = 0.5>(x)"),
    (10, "y = Resize(x, up)"),
    (10, "y = Resize(x, down)"),
    (10, 'y = Resize<mode = "linear">(x, up)'),
    (10, "y = RoiAlign<output_height = 2, output_width = 2>(x, boxes, first)"),
    (11, 'y = Resize<mode = "linear">(x, none, none, sizes)'),
    (11, "y = Softmax(x)"),
    (11, "y = LogSoftmax<axis = 2>(x)"),
    (11, "y = Hardmax<axis = 3>(x)"),
    (11, "a = ReduceSum<axes = [1]>(x) b = Squeeze<axes = [1]>(a) y = Unsqueeze<axes = [0]>(b)"),
    (12, "a, y = Split<axis = 1, split = [1, 3]>(x)"),
    (13, "a, y = Split<axis = 1>(x)"),
    (17, "y = ReduceMean<axes = [2, -1]>(x)"),
    (20, "y = Gelu(x)"),
    (20, 'y = Gelu<approximate = "tanh">(x)'),
    (20, "y = GridSample(x, grid)"),
    (20, 'y = GridSample<mode = "cubic", padding_mode = "border">(x, grid)'),
    (21, "y = GroupNormalization<num_groups = 2>(x, k4, k4)"),
    (22, "y = MaxPool<kernel_shape = [2, 3], strides = [3, 2], ceil_mode = 1>(x)"),
    (23, "y = RMSNormalization(x, k6)"),
    (23, "y = Attention<is_causal = 1>(x, kv, kv)"),
    (23, "y = Attention(x, kv, kv, keep)"),
    (23, "y = Attention<softcap = 2.0>(x, x, x)"),
    (23, "y = RotaryEmbedding(x, cos, cos)"),
]


def one_input(body, opset):
    return make("(float[1,4,6,6] x) => (float[?,?,?,?] y)", body, opset, **WEIGHTS)


@pytest.mark.parametrize(("opset", "body"), CONVERSIONS)
def test_it_reaches_opset_19_unchanged(fix, opset, body):
    path, result = fix(one_input(body, opset))
    if IS_OLD and body == "y = Attention(x, kv, kv, keep)":  # a row is masked whole
        assert (result.ok, result.output) == (False, None)
        return
    assert [imported.version for imported in onnx.load(result.output).opset_import] == [19]
    assert_same(path, result.output)


def test_gelu_gets_the_spelling_that_fuses(fix):
    _, result = fix(one_input("y = Gelu(x)", 20))
    assert operators(result.output) == ["Div", "Erf", "Add", "Mul", "Mul"]
    assert result.findings == ()


def test_a_node_that_cannot_come_down_is_named_and_the_model_keeps_its_opset(fix):
    body = "a = Gelu(x) [volume] y = GridSample(a, g)"
    model = make("(float[1,1,3,3,3] x) => (float[1,1,2,2,2] y)", body, 20, g=(1, 2, 2, 2, 3))
    path, result = fix(model)
    assert not result.ok
    assert (result.findings[-1].verdict, result.findings[-1].nodes) == ("refused", ("volume",))
    assert operators(result.output) == ["Gelu", "GridSample"]
    assert_same(path, result.output)


def test_the_cpu_keeps_an_opset_that_its_engine_takes(fix):
    _, result = fix(one_input("y = Gelu(x)", 20), target="cpu")
    assert operators(result.output) == ["Gelu"]


@pytest.mark.slow
def test_onnx_conformance_cases_of_the_operators_that_we_expand(tmp_path):
    families = ("affine_grid", "attention_3d", "cumprod", "expm1", "log1p", "tensorscatter", "mvn")
    families += ("swish", "rms_normalization_3d", "spacetodepth", "gemm", "mod_", "gathernd")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    converted = 0
    for case in cases:
        inputs, expected = case.data_sets[0]
        if not case.name[5:].startswith(families) or "expanded" in case.name:
            continue
        if np.asarray(inputs[0]).dtype != np.float32:
            continue
        graph = case.model.graph
        for value, array in list(zip(graph.input, inputs, strict=True))[1:]:
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
        del graph.input[1:]
        onnx.save(case.model, tmp_path / "case.onnx")
        feeds = {graph.input[0].name: np.asarray(inputs[0])}
        fixed = tmp_path / f"{case.name}.onnx"
        result = npufit.fix(tmp_path / "case.onnx", "rk3588", fixed, compiler=False, inputs=feeds)
        if not fixed.exists():
            # The reference is onnxruntime, and 1.23 departs from the standard in an Attention.
            first = next(iter(run(tmp_path / "case.onnx", feeds).values()))
            assert not result.ok, case.name
            assert not np.allclose(first, expected[0], rtol=1e-3, atol=1e-5), case.name
            continue
        assert onnx.load(fixed).opset_import[0].version == 19, case.name
        for got, wanted in zip(run(fixed, feeds).values(), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-5, err_msg=case.name)
        converted += 1
    assert converted >= 50

import numpy as np
import onnx
import pytest

import npufit

from graphs import assert_same, make, operators, run
from old_onnxruntime import IS_OLD

WEIGHTS = {
    "up": [1.0, 1.0, 2.0, 1.5],
    "pair": [2.0, 0.5],
    "sizes": [5, 9],
    "last": [-1, 2],
    "one": [1],
    "parts": [1, 3],
    "rows": [1, 1, 4, 36],
    "edges": [1, 0, 2, 1],
    "k4": (4,),
    "k6": (6,),
    "grid": (1, 3, 3, 2),
    "kv": (1, 2, 6, 6),
    "steps": [0.01, 0.02, 0.03, 0.04],
    "zeros": np.array([0, 3, -5, 9], np.int8),
    "two": 2,
}
CONVERSIONS = [
    (9, 'y = Upsample<mode = "linear">(x, up)'),
    (11, "y = Softmax(x)"),
    (12, "y = Celu<alpha = 2.0>(x)"),
    (12, 'y = Einsum<equation = "bhid,bhjd->bjhi">(x, x)'),
    (12, 'a = Einsum<equation = "...ii->...i">(x) y = Unsqueeze<axes = [0]>(a)'),
    (12, "a = Sign(x) i = ArgMax<axis = 2, select_last_index = 1>(a) y = Cast<to = 1>(i)"),
    (13, "y = Softmax<axis = 1>(x)"),
    (13, "y = LogSoftmax<axis = -2>(x)"),
    (13, "y = Hardmax<axis = 2>(x)"),
    (13, "a, y = Split<axis = 1>(x, parts)"),
    (13, "a = ReduceSum(x, one) b = Squeeze(a, one) y = Unsqueeze(b, one)"),
    (13, "q = QuantizeLinear(x, steps, zeros) y = DequantizeLinear(q, steps, zeros)"),
    (13, 'y = Resize<mode = "linear">(x, , up)'),
    (14, "y = HardSwish(x)"),
    (14, "y = Trilu<upper = 0>(x, two)"),
    (14, "y = Reshape<allowzero = 1>(x, rows)"),
    (15, "y = Pow(x, two)"),
    (16, "c = GreaterOrEqual(x, k6) y = Where(c, x, k6)"),
    (17, "y = LayerNormalization(x, k6, k6)"),
    (18, "y = Mish(x)"),
    (18, "a, b, y = Split<axis = 3, num_outputs = 3>(x)"),
    (18, "y = ReduceL2(x, last)"),
    (18, 'y = Pad<mode = "reflect">(x, edges, , last)'),
    (18, "y = Resize<axes = [3, 2]>(x, , pair)"),
    (18, 'y = Resize<axes = [2, 3], mode = "linear">(x, , , sizes)'),
    (18, 'y = Resize<axes = [2, 3], mode = "linear", antialias = 1>(x, , pair)'),
    (19, 'y = Pad<mode = "wrap">(x, edges, , last)'),
    (19, "y = AveragePool<kernel_shape = [2, 2], dilations = [2, 2]>(x)"),
    (20, "y = Gelu(x)"),
    (20, "y = GridSample(x, grid)"),
    (20, 'y = GridSample<mode = "cubic", padding_mode = "reflection">(x, grid)'),
    (20, 'y = GridSample<mode = "nearest", padding_mode = "border", align_corners = 1>(x, grid)'),
    (21, "y = GroupNormalization<num_groups = 2>(x, k4, k4)"),
    (23, "y = RMSNormalization(x, k6)"),
    (23, "y = Attention<is_causal = 1>(x, kv, kv)"),
]


def one_input(body, opset):
    return make("(float[1,4,6,6] x) => (float[?,?,?,?] y)", body, opset, **WEIGHTS)


@pytest.mark.parametrize(("opset", "body"), CONVERSIONS)
def test_it_reaches_opset_11_unchanged(fix, opset, body):
    path, result = fix(one_input(body, opset), "cpu", opset=11)
    lowered = onnx.load(result.output)
    assert ([i.version for i in lowered.opset_import], lowered.ir_version) == ([11], 6)
    assert_same(path, result.output)


def test_a_sum_of_squares_over_no_axes_is_the_squares(fix):
    model = one_input("y = ReduceSumSquare<noop_with_empty_axes = 1>(x)", 18)
    if IS_OLD:  # it cannot run the original
        with pytest.raises(npufit.NpufitError, match="the original does not run"):
            fix(model, "cpu", opset=11)
        return
    _, result = fix(model, "cpu", opset=11)
    assert onnx.load(result.output).opset_import[0].version == 11
    x = np.linspace(-2, 2, 144, dtype=np.float32).reshape(1, 4, 6, 6)
    np.testing.assert_allclose(run(result.output, {"x": x})["y"], x * x, rtol=1e-6)


@pytest.mark.parametrize("opset", range(12, 19))
def test_it_stops_at_any_opset_between(fix, opset):
    body = "a = Gelu(x) b = Softmax<axis = 1>(a) c = ReduceMean(b, last) y = HardSwish(c)"
    path, result = fix(one_input(body, 20), "cpu", opset=opset)
    assert onnx.load(result.output).opset_import[0].version == opset
    assert ("HardSwish" in operators(result.output)) == (opset >= 14)
    assert_same(path, result.output)


def test_a_symbolic_batch_stays_symbolic(fix):
    body = "a = Softmax<axis = 1>(x) y = LayerNormalization(a, k6)"
    model = make("(float[n,4,6] x) => (float[n,4,6] y)", body, 17, **WEIGHTS)
    path, result = fix(model, "cpu", opset=11)
    assert_same(path, result.output, {"x": np.random.default_rng(0).random((3, 4, 6), "f")})


def test_what_cannot_be_expressed_is_named(fix):
    model = make("(int32[4] x) => (int32[4] y)", "a = Neg(x) [bits] y = BitwiseNot(a)", 18)
    _, result = fix(model, "cpu", opset=11)
    assert [(finding.code, finding.verdict, finding.nodes) for finding in result.findings] == [
        ("NF002", "refused", ("bits",))
    ]


def test_no_opset_under_11(save):
    with pytest.raises(npufit.NpufitError, match="11 and later"):
        npufit.check(save(one_input("y = Relu(x)", 13)), "cpu", opset=10)

import numpy as np
import onnx
import pytest

import npufit
from npufit.analysis.random_samples import seeded_samples
from npufit.graph.io import load_model
from npufit.graph.simplifying.simplify import simplify

from graphs import assert_same, make, operators, run


def test_shape_arithmetic_folds_and_dead_nodes_go(fix):
    model = make(
        "(float[n,4,6] x) => (float[n,24] y)",
        """s = Shape(x) n = Gather(s, zero) flat = Concat<axis = 0>(n, rest) dead = Exp(x)
           same = Cast<to = 1>(x) kept = Dropout(same) r = Reshape(kept, flat) y = Identity(r)""",
        zero=[0],
        rest=[-1],
    )
    path, result = fix(model)
    assert operators(result.output) == ["Reshape"]
    assert_same(path, result.output)


def test_a_huge_constant_is_not_folded(save):
    body = "big = ConstantOfShape(size) small = ReduceSum(big) y = Add(x, small)"
    model = load_model(save(make("(float[1] x) => (float[1] y)", body, size=[10**9]))).model
    simplify(model)
    assert [node.op_type for node in model.graph] == ["ConstantOfShape", "ReduceSum", "Add"]


def test_stale_declared_shapes_are_not_believed(fix):
    body = "a = Relu(x) s = Shape(a) y = Cast<to = 1>(s)"
    model = make("(float[2,5] x) => (float[2] y)", body)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, (2, 9)))
    _, result = fix(model, target="cpu")
    (folded,) = onnx.load(result.output).graph.initializer
    assert onnx.numpy_helper.to_array(folded).tolist() == [2, 5]


def test_functions_are_inlined_under_the_calls_name(fix):
    function = '<domain: "local", opset_import: ["": 19]> F(a) => (b) { t = Atan(a) b = Relu(t) }'
    body = "[first] h = local.F(x) [second] y = local.F(h)"
    path, result = fix(make("(float[1,4,4,4] x) => (float[1,4,4,4] y)", body, functions=function))
    assert operators(result.output) == ["Atan", "Relu"] * 2
    assert [finding.nodes for finding in result.findings] == [("first",), ("second",)]
    assert_same(path, result.output)


BRANCHES = """y = If(condition)<
    then_branch = a () => (float[3] t) { k = Constant<value_float = 2.0>() t = Mul(x, k) },
    else_branch = b () => (float[3] e) { k = Constant<value_float = 5.0>() e = Add(x, k) }>"""


def test_an_if_with_a_known_condition_becomes_its_branch(fix):
    body = f"n = Size(x) condition = Equal(n, three) {BRANCHES}"
    path, result = fix(make("(float[3] x) => (float[3] y)", body, three=3))
    assert operators(result.output) == ["Mul"]
    assert_same(path, result.output)


def test_an_if_on_data_stays(fix):
    body = f"n = ReduceSum<keepdims = 0>(x) condition = Greater(n, zero) {BRANCHES}"
    path, result = fix(make("(float[3] x) => (float[3] y)", body, opset=21, zero=0.0))
    assert operators(result.output)[-1] == "If"
    for sign in (1, -1):
        assert_same(path, result.output, {"x": np.full(3, sign, np.float32)})


def test_outputs_that_are_inputs_constants_or_repeats_keep_their_names(fix):
    model = make(
        "(float[3] x, float[2] unused) => (float[3] c, float[3] x, float[3] y, float[3] z)",
        "y = Relu(x) z = Identity(y) c = Neg(k)",
        k=(3,),
    )
    path, result = fix(model)
    assert_same(path, result.output)


def test_seeded_ids_stay_in_their_table_and_masks_keep_a_token(save):
    model = make(
        "(int64[2,64] ids, int64[2,64] attention_mask) => (float[2,64,4] y, float[2,64] m)",
        "later = Add(ids, two) y = Gather(table, later) m = Cast<to = 1>(attention_mask)",
        table=(11, 4),
        two=2,
    )
    path = save(model)
    samples = seeded_samples(load_model(path).model.graph, 3)
    assert set(np.ravel([sample["ids"] for sample in samples])) == set(range(9))
    masks = np.array([sample["attention_mask"] for sample in samples])
    assert set(masks.ravel()) == {0, 1}
    assert masks[..., 0].all()
    assert npufit.fix(path, "cpu", path.with_name("out.onnx")).ok


@pytest.mark.parametrize("size", [2, 4, 7, 9, 12, 15])
def test_tensorflows_nearest_pixels_get_a_mode_that_onnx_still_has(save, tmp_path, capfd, size):
    mode = 'coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor"'
    body = f'y = Resize<mode="nearest", {mode}>(x, , , sizes)'
    model = make(f"(float[1,1,1,6] x) => (float[1,1,1,{size}] y)", body, 18, sizes=[1, 1, 1, size])
    fitted = npufit.fix(save(model), "cpu", tmp_path / "fitted.onnx").output
    assert b"tf_half_pixel_for_nn" not in fitted.read_bytes()
    assert capfd.readouterr().err == ""
    got = run(fitted, {"x": np.arange(6, dtype="f").reshape(1, 1, 1, 6)})["y"]
    assert got.ravel().tolist() == [(2 * n + 1) * 6 // (2 * size) for n in range(size)]

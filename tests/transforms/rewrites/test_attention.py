import numpy as np
import onnx
import pytest

import npufit

from graphs import assert_same, joint_projection, make, of, operators

LOWEST = float(np.finfo(np.float32).min)


def exported_attention(masked=LOWEST, rows=16):
    """As PyTorch's exporter writes it, with a padding mask."""
    return make(
        f"(float[1,4,{rows},32] x, int64[1,{rows}] mask) => (float[1,{rows},32] y)",
        """flags = Cast<to = 9>(mask) row = Reshape(flags, flat) both = And(every, row)
           bias = Where(both, zero, masked)
           k = Transpose<perm = [0, 1, 3, 2]>(x) s = MatMul(x, k) t = Add(s, bias) p = Softmax(t)
           lost = IsNaN(p) g = Where(lost, zero, p) o = MatMul(g, x)
           [join] j = Transpose<perm = [0, 2, 1, 3]>(o) r = Reshape(j, joined) y = MatMul(r, w)""",
        flat=[1, 1, 1, rows],
        every=np.ones((1, 1, rows, 1), bool),
        zero=0.0,
        masked=masked,
        joined=[1, rows, 128],
        w=(128, 32),
    )


@pytest.mark.parametrize("ones", [16, 5, 0])
def test_the_mask_becomes_arithmetic_and_then_the_guard_goes(fix, ones):
    path, result = fix(exported_attention())
    assert {"And", "IsNaN", "Where"}.isdisjoint(operators(result.output))
    x = np.random.default_rng(0).standard_normal((1, 4, 16, 32), np.float32)
    assert_same(path, result.output, {"x": x, "mask": np.int64(np.arange(16)[None] < ones)})


@pytest.mark.parametrize("ones", [5, 0])
def test_an_infinite_mask_that_hides_a_whole_row_still_gives_zeros(fix, ones):
    path, result = fix(exported_attention(-np.inf))
    assert "NF580" not in [rewrite.code for rewrite in result.rewrites]
    x = np.random.default_rng(0).standard_normal((1, 4, 16, 32), np.float32)
    assert_same(path, result.output, {"x": x, "mask": np.int64(np.arange(16)[None] < ones)})


def test_zero_is_never_multiplied_by_what_fp16_makes_infinite(fix):
    weights = onnx.load(fix(exported_attention(-1e9))[1].output).graph.initializer
    assert max(np.abs(onnx.numpy_helper.to_array(weight)).max() for weight in weights) <= 65504


@pytest.mark.rknn
def test_joining_the_heads_of_long_rows_is_no_cpu_layer(save):
    path = save(exported_attention(rows=272))
    for compiler in (False, True):
        findings = npufit.check(path, "rk3588", compiler=compiler).findings
        assert "join" not in [name for finding in findings for name in finding.nodes]


@pytest.mark.rknn
@pytest.mark.parametrize(("queries", "code"), [("q", "NF158"), ("x", "NF159")])
def test_an_attention_that_crashes_the_compiler_builds_when_kept_apart(fix, queries, code):
    body = f"k = Transpose<perm = [0, 1, 3, 2]>(x) s = MatMul({queries}, k) p = Softmax(s)"
    path, result = fix(of(f"{body} y = MatMul(p, x)", q=(1, 16, 8, 8)), compiler=True)
    assert (result.ok, result.layers.cpu) == (True, 0)
    before = npufit.check(path, "rk3588", compiler=True)
    assert (before.findings[0].code, before.layers) == (code, None)


@pytest.mark.rknn
@pytest.mark.parametrize(
    ("product", "code"),
    [("Gemm(f, w, b)", "NF162"), ("Gemm(f, w)", "NF163"), ("MatMul(f, w)", "NF163")],
)
def test_one_product_for_queries_keys_and_values_builds_right(fix, product, code):
    path, result = fix(joint_projection(product), compiler=True)
    assert (result.ok, result.layers.cpu) == (True, 0)
    before = npufit.check(path, "rk3588", compiler=True)
    assert code in [finding.code for finding in before.findings]
    assert not any(comparison.agrees for comparison in before.comparisons)


def test_the_guard_stays_where_two_finite_masks_add_up_to_infinity(fix):
    model = make(
        "(float[1,8,8] x, bool[1,1,8] keys, bool[1,8,1] rows) => (float[1,8,8] y)",
        """a = Where(keys, zero, low) b = Where(rows, zero, low) s = MatMul(x, x) t = Add(s, a)
           u = Add(t, b) p = Softmax(u) n = IsNaN(p) g = Where(n, zero, p) y = MatMul(g, x)""",
        zero=0.0,
        low=LOWEST,
    )
    path, result = fix(model)
    hidden = {"keys": np.zeros((1, 1, 8), bool), "rows": np.zeros((1, 8, 1), bool)}
    assert_same(path, result.output, {"x": np.ones((1, 8, 8), np.float32), **hidden})

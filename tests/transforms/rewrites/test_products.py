import pytest

import npufit

from graphs import of

POOLED, COLUMN, ROW = (1, 32, 8, 8), (1, 8, 1), (1, 1, 8)
ROWS = "r = Reshape(p, rows) [product] y = MatMul(r, w)"
WEIGHTS = {"rows": [4, 8], "w": (8, 8), "v": (32, 16, 8, 8), "dense": (32, 32, 8, 8), "k": 3.0}
WRONG = [
    ("NF169", f"p = GlobalAveragePool(x) {ROWS}", [POOLED]),
    ("NF169", f"c = Conv<group = 2>(x, v) p = Mul(c, k) {ROWS}", [POOLED]),
    ("NF169", f"p = GlobalAveragePool(x) {ROWS}".replace("MatMul", "Gemm"), [POOLED]),
    ("NF170", "[product] m = MatMul(x, z) y = Div(m, k)", [COLUMN, ROW]),
    ("NF170", "m = Mul(z, k) [product] y = MatMul(x, m)", [COLUMN, ROW]),
    ("NF170", "[product] y = Gemm<alpha = 3.0>(x, z)", [COLUMN[1:], ROW[1:]]),
]


@pytest.mark.rknn
@pytest.mark.parametrize(("code", "body", "shapes"), WRONG)
def test_a_product_that_the_compiler_merges_badly_is_predicted_and_fixed(fix, code, body, shapes):
    path, result = fix(of(body, *shapes, **WEIGHTS), compiler=True)
    assert [comparison.agrees for comparison in result.comparisons] == [True, True]
    assert not any("gave wrong answers" in notice for notice in result.notices)
    (finding,) = [f for f in npufit.check(path, "rk3588").findings if f.verdict != "cpu"]
    assert (finding.code, finding.verdict, finding.nodes) == (code, "wrong", ("product",))
    assert not npufit.check(path, "rk3588", compiler=True).comparisons[0].agrees


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        (f"p = Conv(x, dense) {ROWS}", [POOLED]),
        (f"a = GlobalAveragePool(x) p = Relu(a) {ROWS}", [POOLED]),
        ("p = GlobalAveragePool(x) f = Flatten(p) y = Gemm(f, w)", [(1, 8, 8, 8)]),
        ("y = MatMul(x, z)", [COLUMN, ROW]),
        ("m = MatMul(z, x) y = Mul(m, k)", [COLUMN, ROW]),
    ],
)
def test_their_sound_neighbours_are_not_blamed(save, body, shapes):
    findings = npufit.check(save(of(body, *shapes, **WEIGHTS)), "rk3588").findings
    assert "wrong" not in [finding.verdict for finding in findings]

"""In int8, a mask's fill must leave the scores their steps."""

import numpy as np
import pytest

import npufit

from graphs import make, run

TOKENS = 16
MASKS = {
    "added": "f = Cast<to = 9>(m) h = Where(f, zero, fill) a = Add(s, h)",
    "chosen": "f = Cast<to = 9>(m) a = Where(f, s, fill)",
    "multiplied": "f = Cast<to = 1>(m) n = Sub(one, f) h = Mul(n, fill) a = Add(s, h)",
}
GUARD = "nan = IsNaN(p) g = Where(nan, zero, p)"


def attention(mask, fill, guard="g = Identity(p)"):
    return make(
        f"(float[1,2,{TOKENS},16] x, int64[1,{TOKENS}] mask) => (float[1,2,{TOKENS},16] y)",
        f"""q = MatMul(x, w) k = Transpose<perm = [0, 1, 3, 2]>(x) r = MatMul(q, k)
            s = Mul(r, gain) m = Reshape(mask, row) {MASKS[mask]}
            p = Softmax(a) {guard} y = MatMul(g, x)""",
        w=(16, 16),
        gain=0.125,
        row=[1, 1, 1, TOKENS],
        zero=0.0,
        one=1.0,
        fill=fill,
    )


def sentence(seed, length):
    x = np.random.default_rng(seed).uniform(-1.5, 1.5, (1, 2, TOKENS, 16)).astype(np.float32)
    return {"x": x, "mask": (np.arange(TOKENS) < length)[None].astype(np.int64)}


@pytest.mark.rknn
@pytest.mark.filterwarnings("ignore:this ran in")
@pytest.mark.parametrize(
    "form",
    [
        ("added", float(np.finfo(np.float32).min), GUARD),
        ("added", -np.inf, GUARD),
        ("chosen", -1e9),
        ("multiplied", -1e4),
    ],
    ids=lambda form: f"{form[0]} {form[1]:.0e}",
)
def test_the_vendors_first_build_is_right(save, tmp_path, form):
    path, samples = save(attention(*form)), [sentence(seed, 1 + seed) for seed in range(TOKENS)]
    result = npufit.build(path, "rk3588", tmp_path / "bundle", inputs=samples, precision="int8")
    assert result.verified
    assert "NF597" in [rewrite.code for rewrite in result.rewrites]
    assert not result.findings
    with npufit.load(tmp_path / "bundle") as bundle:
        for length in (0, 3, TOKENS):
            wanted, got = run(path, new := sentence(99, length))["y"], bundle.run(new)["y"]
            assert np.linalg.norm(got - wanted) <= 0.1 * np.linalg.norm(wanted)

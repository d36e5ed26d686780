import pytest

import npufit

from graphs import of

POOL = "[pad] a = Pad({}, p) y = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(a)"
AROUND = [0, 0, 1, 1, 0, 0, 1, 1]


@pytest.mark.rknn
@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        (POOL.format("x"), "wrong"),
        ("[pad] a = Pad(x, p) y = Conv(a, w)", "refused"),
        ("[pad] a = Pad(x, p) y = AveragePool<kernel_shape = [2, 2]>(a)", "refused"),
        ("[pad] a = Pad(x, p) y = GlobalAveragePool(a)", "refused"),
    ],
)
def test_the_compiler_merges_zeros_badly_until_they_are_respelled(fix, body, verdict):
    path, result = fix(of(body, p=AROUND, w=(8, 16, 3, 3)), compiler=True)
    assert (result.ok, result.comparisons[-1].engine) == (True, "simulator")
    for compiler in (False, True):
        finding = npufit.check(path, "rk3588", compiler=compiler).findings[0]
        assert (finding.verdict, finding.nodes[0]) == (verdict, "pad")


def test_zeros_behind_a_relu_are_left_for_the_max_pool(fix):
    _, result = fix(of("r = Relu(x) " + POOL.format("r"), p=AROUND))
    assert (result.rewrites, result.findings) == ((), ())

import numpy as np
import pytest

import npufit

from graphs import assert_same, dims, make, operators, shuffled


def behind_conv(tail, groups=4, batch=1, rank=4, **weights):
    return make(
        f"(float[{batch},16,8,8] x) => (float{dims('?' * rank)} y)",
        f"[grouped] a = Conv<group = {groups}>(x, w) {tail}",
        w=(16, 16 // groups, 1, 1),
        **weights,
    )


GATHER = "[pick] y = Gather<axis = 1>(a, p)"
SWAP = "r = Reshape(a, s) [pick] y = Transpose<perm = {}>(r)"
MISCOMPILED = {
    "shuffle": shuffled(),
    "depthwise": shuffled(groups=16, shuffle_groups=4),
    "three groups": shuffled(groups=3, shuffle_groups=3, channels=24),
    "through a scale": shuffled(between="c = Mul(a, k)"),
    "through a bias": shuffled(between="c = Add(a, k)"),
    "gather": behind_conv(GATHER, p=np.random.default_rng(0).permutation(16)),
    "gather of some": behind_conv(GATHER, p=[3, 1, -7, 12]),
    "batch": behind_conv(SWAP.format([0, 2, 1, 3]), batch=2, s=[2, 2, 8, 64]),
    "rank 3": behind_conv(SWAP.format([1, 0, 2]), rank=3, s=[2, 8, 64]),
    "with the image": behind_conv(SWAP.format([0, 2, 1, 4, 3]), rank=5, s=[1, 2, 8, 8, 8]),
    "halves swapped": behind_conv(
        "l, r = Split<axis = 1, num_outputs = 2>(a) [pick] y = Concat<axis = 1>(r, l)"
    ),
}


@pytest.mark.parametrize("kind", MISCOMPILED)
def test_it_is_predicted_and_fixed_without_the_compiler(fix, kind):
    path, result = fix(MISCOMPILED[kind])
    (finding,) = [f for f in npufit.check(path, "rk3588").findings if f.verdict == "wrong"]
    assert finding.nodes[1] == "grouped"
    assert "NF501" in finding.fix
    assert result.rewrites[0].code == "NF501"
    assert operators(result.output).count("Conv") == 2
    assert not [found for found in result.findings if found.verdict == "wrong"]
    assert_same(path, result.output, tolerance=0)


@pytest.mark.rknn
@pytest.mark.parametrize("kind", MISCOMPILED)
def test_the_compiler_is_wrong_before_and_right_after(fix, kind):
    path, result = fix(MISCOMPILED[kind], compiler=True)
    assert [comparison.agrees for comparison in result.comparisons] == [True, True]
    assert not npufit.check(path, "rk3588", compiler=True).comparisons[0].agrees


@pytest.mark.rknn
def test_one_channel_gathered_from_a_conv_no_longer_crashes(fix):
    path, result = fix(behind_conv(GATHER, rank=3, p=5), compiler=True)
    assert result.comparisons[-1].engine == "simulator"
    assert result.comparisons[-1].agrees
    assert npufit.check(path, "rk3588", compiler=True).findings[0].verdict == "refused"


@pytest.mark.parametrize(
    "model",
    [
        shuffled(groups=1),
        shuffled(between="c = Relu(a)"),
        behind_conv(GATHER, p=[1, 0, 2, 3, *range(4, 16)]),
        behind_conv("y = Gather<axis = 2>(a, p)", p=[3, 1, 2, 0, 7, 6, 5, 4]),
        behind_conv(SWAP.format([0, 1, 3, 2]), s=[1, 2, 8, 64]),
    ],
    ids=["dense Conv", "activation between", "within groups", "rows", "attention heads"],
)
def test_it_does_not_fire_where_the_compiler_is_right(fix, model):
    assert "NF501" not in [rewrite.code for rewrite in fix(model)[1].rewrites]


@pytest.mark.parametrize("seed", range(20))
def test_any_factoring_and_order_stays_equal(fix, seed):
    random = np.random.default_rng(seed)
    factors = [int(number) for number in random.integers(2, 5, random.integers(2, 4))]
    batch, channels = int(random.integers(1, 3)), int(np.prod(factors))
    shape = [batch, *factors, 3, 5]
    perm = random.permutation(len(shape)).tolist()
    if [axis for axis in perm if 1 <= axis <= len(factors)] == [*range(1, len(factors) + 1)]:
        perm.reverse()
    model = make(
        f"(float[{batch},{channels},3,5] x) => (float{dims('?' * len(shape))} y)",
        f"a = Conv<group = {channels}>(x, w) {SWAP.format(perm)}",
        w=(channels, 1, 1, 1),
        s=shape,
    )
    path, result = fix(model)
    assert result.rewrites[0].code == "NF501"
    assert_same(path, result.output, tolerance=0)

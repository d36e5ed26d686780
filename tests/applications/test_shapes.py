"""Several shapes in one bundle, and shapes that the samples give."""

import numpy as np
import pytest

import npufit

from graphs import any_width, make, run


def line(width, *count):
    return {"x": np.random.default_rng(width).standard_normal((*count, 1, 3, 8, width), np.float32)}


@pytest.mark.parametrize("target", ["cpu", pytest.param("rk3588", marks=pytest.mark.rknn)])
def test_each_shape_is_built_verified_and_picked(cli, save, tmp_path, target):
    path, bundle = save(any_width()), tmp_path / "b"
    shapes = ["--shape", "x=1,3,8,16", "--shape", "x=1,3,8,40"]
    result = cli("build", path, "--target", target, *shapes, "-o", bundle, "--json").json
    built = [c["entry"] for c in result["comparisons"] if c["subject"] == "built"]
    assert (result["verified"], built) == (True, ["x [1, 3, 8, 16]", "x [1, 3, 8, 40]"])
    for width in (40, 16):
        got = npufit.run(bundle, line(width)).outputs["y"]
        np.testing.assert_allclose(got, run(path, line(width))["y"], atol=0.02)
    with pytest.raises(npufit.NpufitError, match=r"no entry for x \[1, 3, 8, 20\].*16\]; .*40\]"):
        npufit.run(bundle, line(20))
    assert [(c.entry, c.agrees) for c in npufit.verify(bundle).comparisons] == [
        (entry, True) for entry in built
    ]


def test_the_shapes_of_the_samples_serve(save, tmp_path):
    path = save(any_width())
    one = npufit.fix(path, "rk3588", tmp_path / "f.onnx", inputs=line(24, 3), compiler=False)
    assert (one.comparisons[0].samples, run(one.output, line(24))["y"].shape) == (3, (1, 8, 8, 24))
    samples = [line(32), line(16, 2)]
    two = npufit.build(path, "rk3588", tmp_path / "b", inputs=samples, compiler=False)
    assert [(comparison.entry, comparison.samples) for comparison in two.comparisons[2:]] == [
        ("x [1, 3, 8, 16]", 2),
        ("x [1, 3, 8, 32]", 1),
    ]
    with pytest.raises(npufit.NpufitError, match="samples of 2 shapes"):
        npufit.check(path, "rk3588", inputs=samples)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"inputs": line(20)}, "no entry for"),
        ({"inputs": line(16, 8), "precision": "int8"}, r"Add some of x \[1, 3, 8, 32\]"),
        ({"raw_outputs": True}, "--raw-outputs does not work with several shapes"),
    ],
)
def test_what_does_not_go_with_several_shapes(save, tmp_path, options, says):
    shapes = {"x": [[1, 3, 8, 16], [1, 3, 8, 32]]}
    with pytest.raises(npufit.NpufitError, match=says):
        npufit.build(save(any_width()), "cpu", tmp_path / "b", shapes=shapes, **options)


@pytest.mark.rknn
def test_one_shape_that_fails_leaves_no_bundle(save, tmp_path):
    """Only the wider one passes the range of fp16."""
    model = make("(float[1,4,W] x) => (float[1,4,1] y)", "y = ReduceSum(x, last)", last=[2])
    samples = [{"x": np.random.default_rng(0).uniform(900, 1100, (1, 4, w))} for w in (8, 96)]
    result = npufit.build(save(model), "rk3588", tmp_path / "b", inputs=samples)
    assert (result.bundle, "the build failed for x [1, 4, 96]" in result.notices) == (None, True)


def along_time(body, outputs="float[1,8,U] y", **weights):
    return make(f"(float[1,8,T] x) => ({outputs})", body, w=(8, 8, 3), **weights)


def masked_mean():
    return make(
        "(int64[1,T] ids, int64[1,T] mask) => (float[1,16] y)",
        """e = Gather(table, ids) m = Cast<to = 1>(mask) u = Unsqueeze(m, two) k = Mul(e, u)
           s = ReduceSum<keepdims = 0>(k, one) n = ReduceSum(m, one) y = Div(s, n)""",
        table=(50, 16),
        one=[1],
        two=[2],
    )


def wave(length):
    return {"x": np.random.default_rng(length).standard_normal((1, 8, length), np.float32)}


def words(length):
    return {"ids": np.arange(3, 3 + length)[None], "mask": np.ones((1, length), np.int64)}


@pytest.mark.parametrize(
    ("model", "sample", "shortest"),
    [
        (along_time("a = Conv<pads = [2, 0]>(x, w) y = Tanh(a)"), wave, 1),
        (along_time("y = Conv(x, w)"), wave, 4),
        (masked_mean(), words, 1),
    ],
)
def test_a_shorter_input_is_padded_where_that_is_harmless(save, tmp_path, model, sample, shortest):
    path, shapes = save(model), {n: [a.shape, sample(20)[n].shape] for n, a in sample(8).items()}
    result = npufit.build(path, "cpu", tmp_path / "b", shapes=shapes, inputs=[sample(5), sample(9)])
    assert any(f"from {shortest} to 20" in notice for notice in result.notices)
    with npufit.load(result.bundle) as bundle:
        for length in range(shortest, 21):
            got, wanted = bundle.run(sample(length))["y"], run(path, sample(length))["y"]
            np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)
        with pytest.raises(npufit.NpufitError, match="The sizes that exist"):
            bundle.run(sample(21))


@pytest.mark.parametrize(
    "model",
    [
        along_time("a = Conv<pads = [1, 1]>(x, w) b = Tanh(a) y = Conv<pads = [1, 1]>(b, w)"),
        # Zeros would change nothing on any sample with a value above zero.
        along_time("a = Abs(x) b = Sub(a, x) y = ReduceMax(b, last)", "float[1,8,1] y", last=[2]),
        along_time("y = Softmax(x)"),
    ],
)
def test_and_nowhere_else(save, tmp_path, model):
    shapes = {"x": [[1, 8, 8], [1, 8, 20]]}
    npufit.build(save(model), "cpu", tmp_path / "b", shapes=shapes)
    with pytest.raises(npufit.NpufitError, match=r"The sizes that exist: x \[1, 8, 8\]"):
        npufit.run(tmp_path / "b", wave(7))


def test_other_commands_say_that_they_take_the_last_shape(cli, save):
    shapes = ["--shape", "x=1,3,8,16", "--shape", "x=1,3,8,40"]
    outcome = cli("check", save(any_width()), "--target", "cpu", *shapes)
    assert (outcome.status, "only the last --shape of 'x'" in outcome.err) == (0, True)


def test_missing_samples_are_named_before_an_open_size(save, tmp_path):
    model = make("(float[1,16,N] x) => (float[1,16,N] y)", "y = Relu(x)")
    with pytest.raises(npufit.NpufitError, match=r"nosuch\.npz does not exist"):
        npufit.check(save(model), "rk3588", inputs=tmp_path / "nosuch.npz")


def test_zeros_after_negative_integers_are_not_harmless(save, tmp_path):
    model = make("(int64[1,L] z) => (float[1,1] y)", "f = Cast<to=1>(z) y = ReduceMax(f, a)", a=[1])
    bundle = npufit.build(
        save(model), "cpu", tmp_path / "b", shapes={"z": [[1, 8], [1, 16]]}
    ).bundle
    with pytest.raises(npufit.NpufitError, match="no entry"):
        npufit.run(bundle, {"z": np.full((1, 5), -3)})


def test_a_mask_that_hides_a_whole_row_is_not_padded(save, tmp_path):
    body = """b = Cast<to = 9>(z) h = Where(b, zero, low) s = Add(x, h) p = Softmax(s)
        v = Mul(p, x) y = ReduceSum(v, a)"""
    signature = "(float[1,L] x, int64[1,L] z) => (float[1,1] y)"
    path = save(make(signature, body, a=[1], zero=0.0, low=-1e9))
    shapes = {name: [[1, 8], [1, 16]] for name in "xz"}
    with npufit.load(npufit.build(path, "cpu", tmp_path / "b", shapes=shapes).bundle) as model:
        feeds = {"x": np.float32([[1, 2, 3]]), "z": np.array([[0, 1, 0]])}
        np.testing.assert_allclose(model.run(feeds)["y"], [[2]])
        with pytest.raises(npufit.NpufitError, match="no entry"):
            model.run(feeds | {"z": np.zeros((1, 3), int)})

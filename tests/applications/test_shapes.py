"""Several shapes in one bundle, and shapes that the samples give."""

import numpy as np
import pytest

import npufit

from graphs import make, run


def any_width():
    return make(
        "(float[N,3,8,W] x) => (float[N,8,8,W] y)",
        "[conv] a = Conv<pads = [1,1,1,1]>(x, w) b = ReduceMean(a, last) y = Sub(a, b)",
        w=(8, 3, 3, 3),
        last=[3],
    )


def line(width, *count):
    return {"x": np.random.default_rng(width).standard_normal((*count, 1, 3, 8, width), np.float32)}


@pytest.mark.parametrize("target", ["cpu", pytest.param("rk3588", marks=pytest.mark.rknn)])
def test_each_shape_is_built_verified_and_picked(cli, save, tmp_path, target):
    path, bundle = save(any_width()), tmp_path / "b"
    shapes = ["--shape", "x=1,3,8,16", "--shape", "x=1,3,8,40"]
    result = cli("build", path, "--target", target, *shapes, "-o", bundle, "--json").json
    built = [each["entry"] for each in result["comparisons"] if each["subject"] == "built"]
    assert (result["verified"], built) == (True, ["x [1, 3, 8, 16]", "x [1, 3, 8, 40]"])
    for width in (40, 16):
        got = npufit.run(bundle, line(width)).outputs["y"]
        np.testing.assert_allclose(got, run(path, line(width))["y"], atol=0.02)
    with pytest.raises(npufit.NpufitError, match=r"no entry for x \[1, 3, 8, 20\].*16\]; .*40\]"):
        npufit.run(bundle, line(20))
    assert [(e.entry, e.agrees) for e in npufit.verify(bundle).comparisons] == [
        (e, True) for e in built
    ]


def test_the_shapes_of_the_samples_serve(save, tmp_path):
    path = save(any_width())
    one = npufit.fix(path, "rk3588", tmp_path / "f.onnx", inputs=line(24, 3), compiler=False)
    assert (one.comparisons[0].samples, run(one.output, line(24))["y"].shape) == (3, (1, 8, 8, 24))
    samples = [line(32), line(16, 2)]
    two = npufit.build(path, "rk3588", tmp_path / "b", inputs=samples, compiler=False)
    assert [(e.entry, e.samples) for e in two.comparisons[2:]] == [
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

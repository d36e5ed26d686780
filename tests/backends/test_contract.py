"""What every backend must do, through the public functions."""

import json

import numpy as np
import pytest

import npufit

from graphs import make, normal_inputs, run, small_net

pytestmark = pytest.mark.filterwarnings("ignore:this ran in")
TOLERANCE = {"cpu": 1e-3, "rk3588": 2e-2}


@pytest.fixture(params=["cpu", pytest.param("rk3588", marks=pytest.mark.rknn)])
def target(request):
    return request.param


def assert_runs_like_the_original(path, target, feeds):
    bundle = path.with_suffix("")
    result = npufit.build(path, target, bundle)
    assert result.ok, result.findings
    wanted = run(path, feeds)
    with npufit.load(bundle) as model:
        got = model.run(feeds)
    assert [(name, each.shape, each.dtype) for name, each in got.items()] == [
        (name, each.shape, each.dtype) for name, each in wanted.items()
    ]
    for name, array in wanted.items():
        limit = TOLERANCE[target] * np.abs(array).max() if array.dtype.kind == "f" else 0
        np.testing.assert_allclose(got[name], array, atol=limit, rtol=0)
    assert npufit.verify(bundle).ok
    return json.loads((bundle / "manifest.json").read_text())


def test_a_bundle_gives_the_originals_answers(save, target):
    path = save(small_net(), "模型 one.onnx")
    manifest = assert_runs_like_the_original(path, target, normal_inputs(path))
    (part,) = manifest["parts"]
    assert (part["file"], part["engine"]) in [("model.onnx", "onnxruntime"), ("model.rknn", "rknn")]
    assert (manifest["format_version"], manifest["compiled"]) == (1, True)


def test_awkward_inputs_and_outputs(save, target):
    model = make(
        """(float[2] unused, float[1,4,4,4] x, float gain) =>
           (float[3] fixed, float[1,4,4,4] y, float[1,4,4,4] x, float[1,4,4,4] again,
            float mean)""",
        "y = Mul(x, gain) again = Identity(y) fixed = Neg(k) mean = ReduceMean<keepdims = 0>(y)",
        k=(3,),
    )
    path = save(model)
    feeds = normal_inputs(path)
    assert_runs_like_the_original(path, target, feeds | {"x": feeds["x"] + 2})


def test_integers_in_and_out(save, target):
    model = make(
        "(uint8[1,6,6,3] pixels, int64[1,5] ids) => (float[1,3,6,6] y, int64[1,5] best)",
        """t = Transpose<perm = [0, 3, 1, 2]>(pixels) f = Cast<to = 1>(t) y = Mul(f, scale)
           e = Gather(table, ids) best = ArgMax<axis = 2, keepdims = 0>(e)""",
        scale=0.01,
        table=np.eye(8, dtype=np.float32),
    )
    feeds = {"pixels": np.arange(108, dtype=np.uint8).reshape(1, 6, 6, 3) * 2}
    assert_runs_like_the_original(save(model), target, feeds | {"ids": np.array([[3, 0, 7, 1, 1]])})


def test_two_bundles_run_side_by_side(save, target):
    signature = "(float[1,4,4,4] x) => (float[1,4,4,4] y)"
    paths = [save(make(signature, "y = Mul(x, k)", k=factor)) for factor in (2.0, 3.0)]
    bundles = [npufit.build(path, target, path.with_suffix("")).bundle for path in paths]
    with npufit.load(bundles[0]) as first, npufit.load(bundles[1]) as second:
        ones = {"x": np.ones((1, 4, 4, 4))}
        assert [model.run(ones)["y"].max() for model in (first, second, first)] == [2, 3, 2]

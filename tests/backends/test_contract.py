"""What every backend must do, through the public functions."""

import json

import numpy as np
import pytest

import npufit

from graphs import make, normal_inputs, of, run, small_net

pytestmark = pytest.mark.filterwarnings("ignore:this ran in")
TOLERANCE = {"cpu": 1e-3, "openvino": 1e-3, "tvm": 1e-3, "rk3588": 2e-2}
PARTS = {
    "cpu": ("model.onnx", "onnxruntime"),
    "openvino": ("model.onnx", "openvino"),
    "rk3588": ("model.rknn", "rknn"),
    "tvm": ("model.so", "tvm"),
}


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("rk3588", marks=pytest.mark.rknn),
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("openvino", "tvm")),
    ]
)
def target(request):
    """A target, or an engine for cpu."""
    return request.param


def build(path, target, bundle):
    if target in ("openvino", "tvm"):
        return npufit.build(path, "cpu", bundle, engine=target)
    return npufit.build(path, target, bundle)


def assert_runs_like_the_original(path, target, feeds):
    bundle = path.with_suffix("")
    result = build(path, target, bundle)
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
    assert (part["file"], part["engine"]) == PARTS[target]
    assert (manifest["format_version"], manifest["compiled"]) == (2, True)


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
    bundles = [build(path, target, path.with_suffix("")).bundle for path in paths]
    with npufit.load(bundles[0]) as first, npufit.load(bundles[1]) as second:
        ones = {"x": np.ones((1, 4, 4, 4))}
        assert [model.run(ones)["y"].max() for model in (first, second, first)] == [2, 3, 2]


def test_no_run_overwrites_an_array_that_is_still_held(save, target):
    path = save(of("y = Mul(x, k)", (1, 4, 4, 4), k=2.0))
    with npufit.load(build(path, target, path.with_suffix("")).bundle) as model:

        def doubled(value, **options):
            return model.run({"x": np.full((1, 4, 4, 4), value, "f")}, **options)["y"]

        held = [doubled(each)[0, 1] for each in range(8)]  # views alone
        assert [each.max() for each in held] == [2 * each for each in range(8)]
        own = np.zeros((1, 4, 4, 4), "f")
        assert doubled(9, out={"y": own}) is own
        doubled(10)
        assert own.min() == 18
        with pytest.raises(npufit.NpufitError, match="shares no memory"):
            model.run({"x": own}, out={"y": own})
        if target != "rk3588":
            assert len({doubled(1).ctypes.data for _ in range(20)}) <= 2


def test_inputs_in_any_memory_layout(save, target):
    path = save(small_net())
    feeds = normal_inputs(path)
    wanted, frozen = run(path, feeds)["y"], feeds["x"].copy()
    frozen.flags.writeable = False
    with npufit.load(build(path, target, path.with_suffix("")).bundle) as model:
        for x in (np.asfortranarray(feeds["x"]), frozen, feeds["x"].repeat(2, 3)[..., ::2]):
            got = model.run({"x": x})["y"]
            np.testing.assert_allclose(got, wanted, atol=TOLERANCE[target] * np.abs(wanted).max())

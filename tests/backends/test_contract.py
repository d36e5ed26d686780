"""What every engine, and every vendor that the entry point finds, must do."""

import json
from functools import cache

import numpy as np
import onnx
import pytest

import npufit
from npufit.backends.protocol import get_backend
from npufit.profiles.load import load_profile
from npufit.runtime.plugins import vendors

from graphs import make, normal_inputs, run, small_net

pytestmark = pytest.mark.filterwarnings("ignore:this ran")
# Of an output's largest value.
TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 2e-2, "int8": 5e-2}
# For any other vendor, its first chip stands.
PREFERRED_CHIPS = ("j5", "rk3588", "sm8650")
# Vendors whose toolchain has a marker, or a fixture that stands in for it.
MARKS = {
    "horizon": pytest.mark.horizon,
    "qnn": pytest.mark.qualcomm,
    "rknn": pytest.mark.rknn,
    "sophgo": pytest.mark.sophgo,
}
STAND_INS = {"ascend": "atc"}


def chip_of(vendor):
    chips = {path.parent.name for path in vendor.profiles.glob("*/*.toml")}
    return min(chips, key=lambda name: (name not in PREFERRED_CHIPS, name))


CHIPS = {chip_of(vendor): vendor for vendor in vendors().values()}
PARTS = {
    "cpu": ("model.onnx", "onnxruntime"),
    "openvino": ("model.onnx", "openvino"),
    "tvm": ("model.so", "tvm"),
    **{chip: (f"model{vendor.suffixes[0]}", vendor.engine) for chip, vendor in CHIPS.items()},
}


@pytest.fixture(
    params=[
        "cpu",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("openvino", "tvm")),
        *(pytest.param(chip, marks=MARKS.get(vendor.engine, ())) for chip, vendor in CHIPS.items()),
    ]
)
def target(request):
    """A target, or an engine for cpu."""
    if vendor := CHIPS.get(request.param):
        if vendor.engine in STAND_INS:
            request.getfixturevalue(STAND_INS[vendor.engine])
        if not get_backend(vendor.engine).installed_version(None):
            pytest.skip(f"the toolchain of {request.param} is not installed")
    return request.param


def precision_of(target):
    return load_profile(target).precision if target in CHIPS else "fp32"


def build(path, target, feeds):
    """An int8 build is calibrated on `feeds`, so that no test depends on what is clipped."""
    options = {"engine": target} if target in ("openvino", "tvm") else {}
    options |= {"inputs": feeds} if precision_of(target) == "int8" else {}
    chip = target if target in CHIPS else "cpu"
    result = npufit.build(path, chip, path.with_suffix(""), **options)
    assert result.ok, result.findings
    return result.bundle


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A small network, its inputs and its bundle. Tests share it, as some compilers are slow."""

    @cache
    def built(target):
        path = tmp_path_factory.mktemp("built") / "模型 one.onnx"
        onnx.save(small_net(), path)
        feeds = normal_inputs(path)
        return path, feeds, build(path, target, feeds)

    return built


def assert_close(got, wanted, target):
    assert [(name, a.shape, a.dtype) for name, a in got.items()] == [
        (name, a.shape, a.dtype) for name, a in wanted.items()
    ]
    for name, array in wanted.items():
        share = TOLERANCE[precision_of(target)] if array.dtype.kind == "f" else 0
        np.testing.assert_allclose(got[name], array, atol=share * np.abs(array).max(), rtol=0)


def assert_runs_like_the_original(path, target, feeds, bundle=None):
    bundle = bundle or build(path, target, feeds)
    with npufit.load(bundle) as model:
        assert_close(model.run(feeds), run(path, feeds), target)
    assert npufit.verify(bundle).ok
    return json.loads((bundle / "manifest.json").read_text())


def test_a_bundle_gives_the_originals_answers(built, target):
    path, feeds, bundle = built(target)
    manifest = assert_runs_like_the_original(path, target, feeds, bundle)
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


def test_two_bundles_run_side_by_side(built, save, target):
    path, feeds, bundle = built(target)
    model = small_net()
    weights = model.graph.initializer[0]
    weights.raw_data = (-onnx.numpy_helper.to_array(weights)).tobytes()
    other = save(model)
    with npufit.load(bundle) as first, npufit.load(build(other, target, feeds)) as second:
        for loaded, original in ((first, path), (second, other), (first, path)):
            assert_close(loaded.run(feeds), run(original, feeds), target)


def test_no_run_overwrites_an_array_that_is_still_held(built, target):
    _, feeds, bundle = built(target)
    with npufit.load(bundle) as model:

        def answer(shift, **options):
            return model.run({"x": np.roll(feeds["x"], shift)}, **options)["y"]

        wanted = [answer(number).copy() for number in range(8)]
        held = [answer(number)[0, 1] for number in range(8)]  # views alone
        np.testing.assert_array_equal(held, [array[0, 1] for array in wanted])
        own = np.zeros_like(wanted[0])
        assert answer(1, out={"y": own}) is own
        answer(2)
        np.testing.assert_array_equal(own, wanted[1])
        with pytest.raises(npufit.NpufitError, match="shares no memory"):
            model.run({"x": own[:, :3]}, out={"y": own})
        if target not in CHIPS:
            assert len({answer(1).ctypes.data for _ in range(20)}) <= 2


def test_inputs_in_any_memory_layout(built, target):
    path, feeds, bundle = built(target)
    frozen = feeds["x"].copy()
    frozen.flags.writeable = False
    with npufit.load(bundle) as model:
        for x in (np.asfortranarray(feeds["x"]), frozen, feeds["x"].repeat(2, 3)[..., ::2]):
            assert_close(model.run({"x": x}), run(path, feeds), target)

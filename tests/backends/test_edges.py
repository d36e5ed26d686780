"""Integer outputs and camera frames, on each toolchain that has them."""

import json

import numpy as np
import onnx_ir as ir
import pytest
from PIL import Image

import npufit
from npufit.building.compiler.camera_input import from_frames
from npufit.tensors.camera import Camera

from firmware import through_c
from graphs import make, of, run, small_net

pytestmark = pytest.mark.filterwarnings("ignore:this ran")
RK3588 = pytest.param("rk3588", marks=pytest.mark.rknn)
J5, X3 = (pytest.param(name, marks=pytest.mark.horizon) for name in ("j5", "x3"))
MEAN, STD = (120.0, 100.0, 80.0), (50.0, 60.0, 70.0)


def sliced_head():
    return make(
        "(float[1,3,8,8] x) => (float[1,4,5] places, float[1,2,6] scores)",
        """c = Conv(x, w) r = Relu(c) f = Flatten(r) head = Gemm<transB = 1>(f, v)
           a = Slice(head, start, middle, axis) places = Reshape(a, four_by_five)
           b = Slice(head, middle, end, axis) scores = Reshape(b, two_by_six)""",
        w=(4, 3, 3, 3),
        v=(32, 144),
        start=[0],
        middle=[20],
        end=[32],
        axis=[1],
        four_by_five=[1, 4, 5],
        two_by_six=[1, 2, 6],
    )


@pytest.mark.parametrize("target", [RK3588, J5, X3])
def test_raw_outputs(save, tmp_path, target):
    path, bundle = save(sliced_head(), "net.onnx"), tmp_path / "bundle"
    samples = np.random.default_rng(0).standard_normal((40, 1, 3, 8, 8), "f")
    options = {"precision": "int8", "raw_outputs": True, "inputs": {"x": samples}}
    result = npufit.build(path, target, bundle, **options)
    assert (result.ok, result.findings, result.layers.cpu) == (True, (), 0)
    with npufit.load(bundle) as model:
        floats, raw = (model.run({"x": samples[0]}, raw=flag) for flag in (False, True))
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert (list(raw), raw["head"].dtype.kind) == (["head"], "i")
    assert np.size(manifest["raw_outputs"]["head"]["scale"]) == (1 if target == "rk3588" else 32)
    assert [view["offset"] for view in manifest["tail"].values()] == [0, 20]
    for name, wanted in run(path, {"x": samples[0]}).items():
        np.testing.assert_allclose(floats[name], wanted, atol=0.1 * np.abs(wanted).max())
        call = f"net_{name}_restore(given, made);"
        in_c = through_c(bundle / "outputs.h", call, raw["head"], "f", wanted.size)
        np.testing.assert_array_equal(in_c, floats[name].flat)


@pytest.mark.horizon
def test_a_last_layer_in_floats_is_named(save, tmp_path):
    model = make(
        "(float[1,3,8,8] x) => (float[1,4,6,6] y)",
        "c = Conv(x, w) [rest] y = Mod<fmod = 1>(c, k)",
        w=(4, 3, 3, 3),
        k=100.0,
    )
    options = {"inputs": {"x": np.ones((1, 3, 8, 8))}}
    result = npufit.build(save(model), "j5", tmp_path / "b", raw_outputs=True, **options)
    assert ("NF205", ("rest",)) in [(finding.code, finding.nodes) for finding in result.findings]
    assert result.bundle is None


@pytest.mark.horizon
def test_raw_outputs_cure_a_last_concat_as_the_advice_says(save, tmp_path):
    model = make(
        "(float[1,3,8,8] x) => (float[1,208] y)",
        """a = Conv(x, w) b = Conv<strides = [2,2]>(x, v)
           c = Flatten(a) d = Flatten(b) y = Concat<axis = 1>(c, d)""",
        w=(4, 3, 3, 3),
        v=(4, 3, 1, 1),
    )
    path, options = save(model), {"inputs": {"x": np.random.default_rng(0).random((4, 3, 8, 8))}}
    assert any("--raw-outputs" in (found.fix or "") for found in npufit.check(path, "x5").findings)
    result = npufit.build(path, "x5", tmp_path / "b", raw_outputs=True, task="signal", **options)
    assert (result.verified, [part.device for part in result.parts]) == (True, ["npu", "cpu"])
    raw = npufit.run(result.bundle, {"x": np.ones((1, 3, 8, 8))}, raw=True).outputs
    assert [array.dtype.kind for array in raw.values()] == ["i", "i"]


FORMS = ("rgb8", "bgr8", "nv12", "nv12-video")


@pytest.fixture
def pictures(tmp_path):
    (tmp_path / "pictures").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (4, 4, 4, 3), "u1")):
        picture = Image.fromarray(pixels).resize((8, 8), Image.Resampling.NEAREST)
        picture.save(tmp_path / "pictures" / f"{index}.PNG")
    return tmp_path / "pictures"


@pytest.mark.parametrize(
    ("target", "form"),
    [
        *(pytest.param("rk3588", form, marks=pytest.mark.rknn) for form in FORMS[:3]),
        *(pytest.param("j5", form, marks=pytest.mark.horizon) for form in FORMS),
    ],
)
def test_a_camera_build_takes_frames(save, tmp_path, pictures, target, form):
    path, bundle = save(small_net()), tmp_path / "bundle"
    options = {"inputs": pictures, "input_format": form, "mean": MEAN, "std": STD}
    assert npufit.build(path, target, bundle, **options).ok

    picture = Image.open(pictures / "0.PNG")
    rgb, yuv = np.asarray(picture), np.asarray(picture.convert("YCbCr"))
    nv12 = np.concatenate([yuv[..., 0], yuv[::2, ::2, 1:].reshape(4, 8)])
    video = np.rint(np.vstack([nv12[:8] * (219 / 255) + 16, (nv12[8:] - 128.0) * 224 / 255 + 128]))
    frame = dict(zip(FORMS, (rgb, rgb[..., ::-1], nv12, np.uint8(video)), strict=True))[form]
    wanted = run(path, {"x": ((rgb - MEAN) / STD).transpose(2, 0, 1)[None].astype("f")})["y"]
    with npufit.load(bundle) as model:
        got = model.run({"x": frame[None]})["y"]
    camera = json.loads((bundle / "manifest.json").read_text())["settings"]["camera"]
    assert camera["format"] == ("rgb8" if (target, form) == ("rk3588", "nv12") else form)
    np.testing.assert_allclose(got, wanted, atol=0.05 * np.abs(wanted).max())
    assert npufit.verify(bundle).ok


def two_branches():
    """With `--place Sin=cpu`, the CPU reads the picture too, and the NPU's output `y`."""
    return make(
        "(float[1,3,8,8] x) => (float[1,3,8,8] y, float[1,3,8,8] z)",
        """wave = Sin(x) c = Conv<pads = [1,1,1,1]>(x, w) d = Conv<pads = [1,1,1,1]>(wave, w)
           y = Add(c, d) small = Mul(y, k) z = Sin(small)""",
        w=(3, 3, 3, 3),
        k=0.1,
    )


@pytest.mark.parametrize(
    ("target", "form"),
    [
        pytest.param("rk3588", "bgr8", marks=pytest.mark.rknn),
        pytest.param("j5", "nv12", marks=pytest.mark.horizon),
    ],
)
def test_frames_and_integers_in_a_model_that_is_split(save, tmp_path, pictures, target, form):
    path, bundle = save(two_branches()), tmp_path / "bundle"
    options = {"inputs": pictures, "input_format": form, "mean": MEAN, "std": STD}
    options |= {"precision": "int8", "raw_outputs": True, "place": ["Sin=cpu", "Conv=npu"]}
    result = npufit.build(path, target, bundle, task="signal", repair=False, **options)
    assert (result.ok, [part.device for part in result.parts]) == (True, ["cpu", "npu", "cpu"])

    picture = Image.open(pictures / "0.PNG")
    rgb, yuv = np.asarray(picture), np.asarray(picture.convert("YCbCr"))
    nv12 = np.concatenate([yuv[..., 0], yuv[::2, ::2, 1:].reshape(4, 8)])
    frame = {"x": (nv12 if form == "nv12" else rgb[..., ::-1])[None]}
    with npufit.load(bundle) as model:
        floats, raw = model.run(frame), model.run(frame, raw=True)
        assert {name: array.dtype.kind for name, array in raw.items()} == {"y": "i", "z": "f"}
        np.testing.assert_array_equal(model.raw_outputs["y"].to_real(raw["y"]), floats["y"])
    normalised = ((rgb - MEAN) / STD).transpose(2, 0, 1)[None].astype("f")
    for name, wanted in run(path, {"x": normalised}).items():
        np.testing.assert_allclose(floats[name], wanted, atol=0.06 * np.abs(wanted).max())


@pytest.mark.rknn
def test_raw_outputs_behind_a_node_that_the_chip_refuses(save, tmp_path):
    model = make(
        "(float[1,3,8,8] x) => (float[1,4,6,6] y)",
        """p = NonZero(x) m = ReduceMax<keepdims = 0>(p) f = Cast<to = 1>(m) d = Div(x, f)
           [last] y = Conv(d, w)""",
        w=(4, 3, 3, 3),
    )
    samples = np.random.default_rng(0).standard_normal((40, 1, 3, 8, 8), "f")
    options = {"precision": "int8", "raw_outputs": True, "inputs": {"x": samples}}
    result = npufit.build(save(model), "rk3588", tmp_path / "bundle", **options)
    assert (result.ok, [part.device for part in result.parts]) == (True, ["cpu", "npu"])
    assert "_restore(const int8_t" in (result.bundle / "outputs.h").read_text()
    result = npufit.build(save(model), "rk3588", tmp_path / "other", place="last=cpu", **options)
    assert ("NF205", ("last",)) in [(finding.code, finding.nodes) for finding in result.findings]


@pytest.mark.parametrize("form", ["rgb8", "bgr8", "nv12"])
@pytest.mark.parametrize("order", ["rgb", "bgr"])
@pytest.mark.parametrize("shape", [(2, 3, 4, 6), (2, 4, 6, 3)])
def test_a_cpu_part_reads_a_frame_as_the_reference_does(save, form, order, shape):
    camera = Camera("x", shape, MEAN, STD, order, form)
    model = from_frames(ir.from_proto(of("y = Neg(x)", shape)), camera)
    frame = np.random.default_rng(0).integers(0, 256, camera.frame.shape, "u1")
    got = run(save(ir.to_proto(model)), {"x": frame})["y"]
    np.testing.assert_allclose(got, -camera.from_frame(frame), atol=1e-5)


@pytest.mark.rknn
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_format": "rgb8"}, "give --mean and --std"),
        ({"input_format": "yuyv", "std": 255}, "Choose from: rgb8"),
        ({"mean": (1, 2)}, "each of 3 channels"),
        ({"raw_outputs": True}, "needs an int8 build"),
    ],
)
def test_mistakes(save, tmp_path, options, message):
    with pytest.raises(npufit.NpufitError, match=message):
        npufit.build(save(small_net()), "rk3588", tmp_path / "b", **options)

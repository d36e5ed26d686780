"""Exports for NPUs. We have no board, so stand-ins for the libraries compute on the PC."""

import json
import shutil

import numpy as np
import pytest

import npufit

from c_projects import SYSTEMS, application, cmake, exported, open_with
from chips import build_library
from graphs import cell, make, of, small_net, two_heads

pytestmark = [
    pytest.mark.board("cmake", "aarch64-linux-gnu-gcc", "arm-linux-gnueabihf-gcc", "qemu-arm"),
    pytest.mark.filterwarnings("ignore:this ran"),
]
VARIABLES = {
    "rknnrt": "RKNN_ROOT",
    "rknnmrt": "RKNN_ROOT",
    "dnn": "DNN_ROOT",
    "ascendcl": "ACL_ROOT",
}
PICTURES = {"x": np.random.default_rng(0).uniform(0, 1, (12, 1, 3, 10, 22))}


@pytest.fixture
def on_board(save, tmp_path, chip):
    """Builds and exports a model. Returns the bundle, and the project built with a stand-in."""

    def on_board(model, target, library, system="aarch64", **options):
        result = npufit.build(save(model, "net.onnx"), target, tmp_path / "b", **options)
        assert result.ok, result.findings
        sdk = build_library(library, tmp_path / "sdk", SYSTEMS[system][0])
        return result.bundle, exported(result.bundle, system, **{VARIABLES[library]: sdk})

    return on_board


def picture_net(ending="y = Relu(c)"):
    return of(f"[conv] c = Conv<pads = [1,1,1,1]>(x, w) {ending}", (1, 3, 10, 22), w=(5, 3, 3, 3))


def layouts(bundle):
    part = json.loads((bundle / "manifest.json").read_text())["parts"][0]
    return part["input_layouts"] | part["output_layouts"]


@pytest.mark.rknn
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_rk3588_on_each_core(on_board, chip, precision):
    bundle, project = on_board(
        picture_net(), "rk3588", "rknnrt", precision=precision, inputs=PICTURES
    )
    assert project.assert_verifies().count("agrees (") == 4
    (stored,) = chip._tensors.values()
    assert [tensor.name for tensor in stored] == ["x", "y"]
    for tensor in stored:
        listed = layouts(bundle)[tensor.name]
        assert (listed["dtype"], listed["size_bytes"]) == (tensor.dtype, tensor.size)
        assert (listed["scale"] or 0, listed["zero_point"] or 0) == pytest.approx(
            (tensor.scale, tensor.zero_point)
        )
    assert layouts(bundle)["x"]["strides"][1] == 3 * {"fp16": 24, "int8": 32}[precision]

    chip.facts = {"version": "1.5.2", "gain": 1.1}
    done = project.verify()
    assert (done.returncode, "DIFFERS" in done.stdout) == (1, True)
    assert "runtime (1.5.2) is older than the toolkit" in done.stdout


@pytest.mark.rknn
def test_rk3588_split_with_frames_and_integer_outputs(on_board):
    model = make(
        "(float[1,3,10,22] x) => (float[1,5,10,22] y, float[1,5,10,22] z)",
        "c = Conv<pads = [1,1,1,1]>(x, w) [head] y = Conv<pads = [1,1,1,1]>(c, v) "
        "[last] z = Tanh(c)",
        v=(5, 5, 3, 3),
        w=np.random.default_rng(0).normal(0, 0.1, (5, 3, 3, 3)).astype(np.float32),
    )
    options = {"precision": "int8", "inputs": PICTURES, "std": 255, "input_format": "rgb8"}
    _, project = on_board(
        model,
        "rk3588",
        "rknnrt",
        "host",
        place=["last=cpu", "Conv=npu"],
        raw_outputs=True,
        **options,
    )
    project.assert_verifies()
    assert {path.name for path in project.folder.glob("model/part*")} == {
        "part0.rknn",
        "part1.onnx",
    }
    assert "const uint8_t *x;" in (project.folder / "include/net_model.h").read_text()


CLONE = r"""
#include "net_model.h"

int main(int count, char **words) {
    net_model *model, *clone;
    if (net_model_open(&model, words[count - 1], NULL) || net_model_clone(&clone, model, NULL))
        return 1;
    net_model_close(clone);
    net_model_close(model);
    return 0;
}
"""


@pytest.mark.rknn
@pytest.mark.parametrize(("target", "library"), [("rk3588", "rknnrt"), ("rv1106", "rknnmrt")])
def test_an_input_in_blocks_of_channels_is_quantized_once(on_board, tmp_path, target, library):
    model = of("c = Conv<pads = [1,1,1,1]>(x, w) y = Relu(c)", (1, 21, 6, 10), w=(5, 21, 3, 3))
    inputs = {"x": np.random.default_rng(0).uniform(-1, 2, (4, 1, 21, 6, 10))}
    _, project = on_board(model, target, library, "host", precision="int8", inputs=inputs)
    project.assert_verifies()
    if target == "rv1106":
        app = application(tmp_path / "app", CLONE, project.folder, RKNN_ROOT=tmp_path / "sdk")
        assert app.run(project.folder / "model", program="build/app").returncode == 0


@pytest.mark.rknn
def test_rv1106b_gives_its_outputs_in_blocks_of_channels(on_board, tmp_path):
    profile = tmp_path / "rv1106b.toml"
    profile.write_text('format = 1\ninherits = "rv1106"\nchip = "rv1106b"\n')
    model = of("c = Conv<pads = [1,1,1,1]>(x, w) y = Relu(c)", (1, 8, 6, 10), w=(21, 8, 3, 3))
    inputs = {"x": np.random.default_rng(0).uniform(-1, 2, (4, 1, 8, 6, 10))}
    on_board(model, profile, "rknnmrt", "host", inputs=inputs)[1].assert_verifies()


@pytest.mark.rknn
def test_rk3588_with_state(on_board):
    steps = {"x": np.random.default_rng(0).standard_normal((8, 1, 16), np.float32)}
    on_board(cell(), "rk3588", "rknnrt", "host", state={"h": "h_out"}, inputs=steps)[
        1
    ].assert_verifies()


@pytest.mark.rknn
def test_rv1106_needs_no_onnxruntime(on_board, save):
    """A detector's Softmax over more anchors than the chip takes."""
    ending = "t = Transpose<perm = [0,2,3,1]>(c) r = Reshape(t, rows) [last] y = Softmax(r)"
    body = f"a = Conv<pads = [1,1,1,1]>(x, v) b = Relu(a) c = Conv(b, w) {ending}"
    model = of(body, (1, 3, 72, 64), v=(16, 3, 3, 3), w=(4, 16, 1, 1), rows=[1, -1, 2])
    (predicted,) = npufit.check(save(model), "rv1106").findings
    assert (predicted.nodes, predicted.verdict) == (("last",), "refused")
    inputs = {"x": np.random.default_rng(0).uniform(0, 1, (4, 1, 3, 72, 64))}
    _, project = on_board(model, "rv1106", "rknnmrt", "armhf", inputs=inputs, task="values")
    project.assert_verifies()
    assert (project.folder / "src" / "part_1.c").exists()
    assert not [*project.folder.rglob("*onnx*")]


RAW = r"""
#include <math.h>
#include <stdio.h>
#include <string.h>
#include "net_model.h"
#include "net_model_scales.h"

int main(int count, char **words) {
    static float z[4 * 132], a[3 * 132], floats[660], restored[660];
    for (int i = 0; i < 3 * 132; i++) a[i] = z[i] = (float)(i % 9) / 9;
    net_model *model;
    net_model_inputs inputs = {.z_1 = z, .a = a};
    net_model_outputs outputs;
    net_model_raw_outputs raw;
    if (count != 2 || net_model_open(&model, words[1], NULL)) return 1;
    if (net_model_run(model, &inputs, &outputs)) return 1;
    memcpy(floats, outputs.a_0, sizeof floats);
    if (net_model_run_raw(model, &inputs, &raw)) return 2;
    net_model_a_0_1_restore(raw.a_0, restored);
    printf("%d %d", memcmp(floats, restored, sizeof floats), floats[659] != 0);
    net_model_close(model);
    return 0;
}
"""


@pytest.mark.horizon
def test_x5_on_the_true_binary_with_padded_rows(on_board, chip, tmp_path):
    model, samples = two_heads()
    _, project = on_board(model, "x5", "dnn", inputs=samples, raw_outputs=True)
    project.assert_verifies()
    (stored,) = chip._tensors.values()
    assert (stored[-1].shape, stored[-1].padded) == ((1, 5, 6, 22), (1, 5, 6, 32))
    assert next(iter(chip._open.values())).ran == "binary"

    sdk = build_library("dnn", tmp_path / "host-sdk")
    app = application(tmp_path / "app", RAW, project.folder, DNN_ROOT=sdk)
    assert app.run(project.folder / "model", program="build/app").stdout == "0 1"

    # The program has one form of hbDNNTensorProperties, and the board's library the other.
    compiler, library = SYSTEMS["aarch64"][0], tmp_path / "sdk" / "lib" / "libdnn.so"
    older = build_library("dnn", tmp_path / "older", compiler, ["WITHOUT_STRIDES"])
    library.write_bytes((older / "lib" / "libdnn.so").read_bytes())
    project.assert_verifies()
    header = project.folder / "runtime" / "engine.h"
    header.write_text(f"#define WITHOUT_STRIDES\n{header.read_text()}")
    shutil.rmtree(project.folder / "build")
    cmake(project.folder, DNN_ROOT=sdk).assert_verifies()


@pytest.mark.horizon
@pytest.mark.parametrize(("target", "form"), [("x3", "nv12"), ("j5", "bgr8")])
def test_horizon_frames(on_board, target, form):
    samples = {"x": np.random.default_rng(0).uniform(0.25, 0.75, (12, 1, 3, 8, 8))}
    options = {"inputs": samples, "input_format": form, "std": 255}
    on_board(small_net(), target, "dnn", "host", **options)[1].assert_verifies()


@pytest.mark.parametrize("system", ["aarch64", "host"])
def test_ascend(on_board, atc, monkeypatch, tmp_path, system):
    _, project = on_board(two_heads()[0], "ascend310b4", "ascendcl", system)
    monkeypatch.setenv("STAND_IN_SOC", "Ascend310B4")
    project.assert_verifies()
    if system == "host":
        options = "{.device = 1}", "{.device = 2}", "{.cores = 2}"
        second, third, core = open_with(
            project, tmp_path / "a", *options, ACL_ROOT=tmp_path / "sdk"
        )
        assert (second, "Ascend device 2" in third, "this NPU has 1" in core) == ("", True, True)
    monkeypatch.setenv("STAND_IN_SOC", "Ascend310B1")
    done = project.verify()
    assert (done.returncode, "soc_version=Ascend310B1" in done.stdout) == (1, True)

"""Locating, reducing and curing the real compilers' faults."""

import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import npufit
from npufit.graph.declined import Declined
from npufit.graph.edit import Editor
from npufit.graph.io import load_model, save_model
from npufit.graph.simplifying.simplify import simplify
from npufit.transforms.rewrites.alternatives import keep_apart
from npufit.transforms.rewrites.attempt import Attempt

from graphs import assert_same, normal_inputs, of, operators
from networks import Builder, small_face_net, transformer

rknn, horizon = pytest.mark.rknn, pytest.mark.horizon
SHUFFLE = ["Conv", "Reshape", "Transpose"]


def buried(*middles, blocks=4):
    """Sound blocks, with each of `middles` somewhere among them."""
    net, x = Builder(), "x"
    for middle in (*middles, None):
        for _ in range(blocks):
            branch = net.op("Tanh", net.op("Conv", x, net.normal((16, 16, 1, 1), 0.1)))
            x = net.op("Add", x, branch)
        x = middle(net, x) if middle else x
    return net.model([1, 16, 8, 8], 17)


def shuffle(net, x):
    x = net.op("Conv", x, net.normal((16, 8, 1, 1), 0.35), group=2)
    x = net.op("Reshape", x, net.constant([1, 2, 8, 8, 8], np.int64))
    x = net.op("Transpose", x, perm=[0, 2, 1, 3, 4])
    return net.op("Reshape", x, net.constant([1, 16, 8, 8], np.int64))


def sine(net, x):
    return net.op("Sin", x)


def dilated_pool(net, x):
    return net.op("MaxPool", x, kernel_shape=[3, 3], dilations=[2, 2], pads=[2] * 4)


def softmax(net, x):
    return net.op("Softmax", x, axis=3)


def python_of(name):
    return next(sdk.python for sdk in npufit.sdk_list().sdks if sdk.name == name and sdk.python)


@rknn
def test_diff_finds_a_miscompile_that_tapping_hides(save):
    result = npufit.diff(save(buried(shuffle)), target="rk3588")
    assert result.first.nodes == ("/12/Conv", "/13/Reshape", "/14/Transpose")
    assert (result.ok, result.first.cause) == (False, "compiler")


@rknn
def test_diff_finds_nothing_in_a_sound_build(save):
    result = npufit.diff(save(transformer()), target="rk3588")
    assert (result.ok, result.first) == (True, None)
    assert len(result.layers) > 50


@rknn
def test_the_reduced_model_is_wrong_in_the_plain_toolkit(save, tmp_path):
    path = save(model := buried(shuffle))
    result = npufit.reduce(path, "rk3588", tmp_path / "small 模型.onnx", random_weights=True)
    assert (operators(result.output), result.random_weights) == (SHUFFLE, True)
    assert result.compiles <= 20
    weights = [
        {tensor.raw_data for tensor in m.graph.initializer if tensor.data_type == 1}
        for m in (model, onnx.load(result.output))
    ]
    assert not weights[0] & weights[1]
    assert "import npufit" not in result.script.read_text()
    done = subprocess.run([python_of("rknn"), result.script], capture_output=True, text=True)
    assert done.returncode == 1
    assert float(done.stdout.rpartition("error ")[2].split()[0]) > 0.5


@rknn
@pytest.mark.parametrize(
    ("middle", "operator", "verdict"), [(sine, "Sin", "cpu"), (dilated_pool, "MaxPool", "refused")]
)
def test_reduce_keeps_the_kind_of_failure(save, tmp_path, middle, operator, verdict):
    result = npufit.reduce(save(buried(middle)), "rk3588", tmp_path / "small.onnx")
    assert (operators(result.output), result.findings[0].verdict) == ([operator], verdict)


def test_a_sound_model_cannot_be_reduced(save, cli, tmp_path):
    outcome = cli("reduce", save(buried()), "--target", "cpu", "-o", tmp_path / "small.onnx")
    assert (outcome.status, list(tmp_path.glob("small*"))) == (2, [])
    assert "nothing to reduce" in outcome.err


@pytest.fixture
def unaware(tmp_path):
    """A profile that does not know the shuffle's fault."""
    path = tmp_path / "unaware.toml"
    path.write_text('format = 1\ninherits = "rk3588"\n[operators]\nTranspose = "npu"\n')
    return path


@rknn
@pytest.mark.parametrize(("disabled", "code"), [([], "NF501"), (["NF501"], "NF701")])
def test_build_fixes_faults_that_no_profile_knows(save, tmp_path, unaware, disabled, code):
    path = save(buried(shuffle, shuffle))
    assert npufit.check(path, unaware).ok
    result = npufit.build(path, unaware, tmp_path / "bundle", disable_rules=disabled)
    assert result.ok
    assert {rewrite.code for rewrite in result.rewrites} == {code}


@rknn
def test_build_names_the_layer_that_it_cannot_fix(save, tmp_path, unaware):
    rules = [code.code for code in npufit.explain().codes if code.kind == "exact rule"]
    result = npufit.build(save(buried(shuffle)), unaware, tmp_path / "b", disable_rules=rules)
    assert (result.bundle, result.findings[-1].nodes[-1]) == (None, "/14/Transpose")


def kept_apart(path, place):
    model = load_model(path).model
    simplify(model)
    attempt = Attempt(Editor(model), model.graph[place], {})
    attempt.replace(keep_apart.write(attempt))
    return save_model(model, path.with_suffix(".apart.onnx"))[-1]


def test_keeping_layers_apart_changes_nothing(save):
    path = save(transformer(layers=1))
    for place in np.random.default_rng(0).choice(range(1, 25), 8, replace=False):
        assert_same(path, kept_apart(path, place))


def test_an_input_is_not_kept_apart(save):
    with pytest.raises(Declined):
        kept_apart(save(of("y = Relu(x)")), 0)


SAMPLES = {"x": np.random.default_rng(0).standard_normal((20, 3, 32, 32)).astype("f")}
# Levelled tensors are no longer the original's, so a dump would have few to compare.
AS_IT_IS = {"inputs": SAMPLES, "tolerance": 0.2, "repair": False}
ONE = {"x": SAMPLES["x"][:1]}


@pytest.mark.parametrize(
    "target", [pytest.param("rk3588", marks=rknn), pytest.param("j5", marks=horizon)]
)
def test_a_simulators_dump_shows_where_a_model_was_changed(save, tmp_path, target):
    path, changed = save(small_face_net()), small_face_net()
    bundle = npufit.build(path, target, tmp_path / "bundle", **AS_IT_IS).bundle
    folder = npufit.run(bundle, ONE, dump=tmp_path / "dump").dump
    sound = npufit.diff(path, folder)
    assert sound.first is None
    assert len(sound.layers) > 12
    (node := changed.graph.node[5]).op_type = "Abs"
    del node.input[1]
    assert node.name in npufit.diff(save(changed), folder).first.nodes


@rknn
def test_rockchips_own_snapshot_shows_the_miscompile_that_it_reports_as_sound(save, tmp_path):
    path = save(buried(shuffle))
    np.save(tmp_path / "x.npy", normal_inputs(path)["x"])
    script = f"""from rknn.api import RKNN
r = RKNN(); r.config(target_platform="rk3588"); r.load_onnx({path.name!r})
r.build(do_quantization=False); r.accuracy_analysis(["x.npy"])"""
    subprocess.run([python_of("rknn"), "-c", script], cwd=tmp_path, capture_output=True, check=True)
    assert npufit.diff(path, tmp_path / "snapshot").first.node == "/12/Conv"


@horizon
def test_horizons_own_dump(save, tmp_path, monkeypatch):
    path = save(small_face_net())
    bundle = npufit.build(path, "j5", tmp_path / "b", **AS_IT_IS).bundle
    config, sample = bundle / "hb_mapper.yaml", bundle / "sim" / "calibration-0" / "000.bin"
    config.write_text(config.read_text().replace("  march:", "  layer_out_dump: true\n  march:"))
    monkeypatch.setenv("PATH", str(Path(python_of("horizon")).parent), prepend=":")
    infer = "infer --model-file hb_output/model_quantized_model.onnx --input-layout NCHW"
    infer += " --image-file x sim/calibration-0/000.bin --output-dir ../dump"
    for words in ("makertbin", infer):
        command = f"hb_mapper {words} -c hb_mapper.yaml --model-type onnx".split()
        subprocess.run(command, cwd=bundle, capture_output=True, check=True)
    feeds = {"x": np.fromfile(sample, "f").reshape(1, 3, 32, 32)}
    result = npufit.diff(path, tmp_path / "dump", inputs=feeds)
    assert (result.first, result.precision) == (None, "int8")
    assert len(result.layers) > 8


@horizon
def test_the_script_for_horizon_runs(save, tmp_path):
    result = npufit.reduce(save(buried(softmax, blocks=1)), "j5", tmp_path / "small.onnx")
    assert result.findings[0].verdict == "cpu"
    assert len(result.nodes) <= 3
    done = subprocess.run([python_of("horizon"), result.script], capture_output=True, text=True)
    assert re.search(r" CPU .* Softmax", done.stdout + done.stderr)
    assert "against onnxruntime" in done.stdout

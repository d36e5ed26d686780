"""Each ordinary mistake, in each command that can meet it: exit 2, the cause, and the fix."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import npufit

from graphs import make, small_net

pytestmark = pytest.mark.slow

COMMANDS = {
    "check": "check model.onnx --target rk3588 --report out",
    "fix": "fix model.onnx --target rk3588 --no-compiler -o out",
    "build": "build model.onnx --target cpu -o out",
    "quantize": "quantize model.onnx --inputs in.npz -o out",
    "strip": "strip model.onnx -o out",
    "diff": "diff model.onnx other.onnx --report out",
    "reduce": "reduce model.onnx --target cpu -o out",
    "bench": "bench model.onnx --seconds 0.1",
    "run": "run bundle --inputs in.npz -o out",
    "verify": "verify bundle",
    "probe": "probe --target rk3588 --operators Relu -o out",
}
MODEL_READERS = [name for name, words in COMMANDS.items() if "model.onnx" in words]
TARGET_READERS = [name for name, words in COMMANDS.items() if "--target" in words]
WRITERS = [name for name, words in COMMANDS.items() if words.endswith(" out") and name != "probe"]
QDQ = "q = QuantizeLinear(x, s) d = DequantizeLinear(q, s)"


def model(last="Conv(d, w)"):
    signature = "(float[1,3,8,8] x) => (float[1,3,8,8] y)"
    return make(signature, f"{QDQ} [last] y = {last}", s=0.1, w=(3, 3, 1, 1))


@pytest.fixture
def refused(cli, save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(model(), "model.onnx")
    npufit.build(save(model(), "other.onnx"), "cpu", "bundle")
    np.savez("in.npz", x=np.ones((1, 3, 8, 8)))

    def refused(command, *more, says):
        before = sorted(tmp_path.rglob("*"))
        outcome = cli(*COMMANDS.get(command, command).split(), *more, "--json")
        assert (outcome.status, outcome.err.count("Traceback")) == (2, 0), outcome.err
        for words in says:
            assert words in outcome.json["error"]
        assert sorted(tmp_path.rglob("*")) == before

    return refused


@pytest.mark.parametrize("command", MODEL_READERS)
def test_a_file_that_is_no_model(refused, command):
    whole = Path("model.onnx").read_bytes()
    for content, says in [
        (b"", ["empty", "copy it again"]),
        (whole[: len(whole) // 2], ["incomplete", "copy it again"]),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", ["LFS", "git lfs pull"]),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html></html>", ["web page", "ownload"]),
    ]:
        Path("model.onnx").write_bytes(content)
        refused(command, says=["model.onnx", *says])


@pytest.mark.parametrize("command", MODEL_READERS)
def test_missing_external_data(refused, save, command):
    save(model(), "model.onnx", save_as_external_data=True, location="w.data", size_threshold=0)
    os.truncate("w.data", 5)
    refused(command, says=["w.data", "incomplete", "Copy it again"])
    Path("w.data").unlink()
    refused(command, says=["w.data", "missing", "Copy it again"])


@pytest.mark.parametrize("command", [*TARGET_READERS, "diff model.onnx"])
def test_a_target_that_is_misspelt_or_too_new(refused, command):
    refused(command, "--target", "rk3858", says=["Did you mean 'rk3588'", "x5"])
    refused(command, "--target", "new.toml", says=["new.toml", "Correct its path"])
    Path("new.toml").write_text('format = 1\ninherits = "gone.toml"')
    refused(command, "--target", "new.toml", says=["inherits of new.toml", "no gone.toml"])
    Path("new.toml").write_text("format = 99")
    refused(command, "--target", "new.toml", says=["format 99", "Upgrade npufit"])


@pytest.mark.parametrize("command", [*MODEL_READERS, "run"])
def test_samples_that_do_not_fit(refused, command):
    np.savez("in.npz", data=np.ones((1, 3, 8, 8)))
    refused(command, "--inputs", "in.npz", says=["no input 'data'", "Choose from: x"])
    np.savez("in.npz", x=np.ones((1, 8, 8, 3)))
    refused(command, "--inputs", "in.npz", says=["NHWC", "moveaxis"])


@pytest.mark.parametrize("command", MODEL_READERS)
def test_a_shape_for_an_input_that_is_not_there(refused, command):
    refused(command, "--shape", "data=1,3,8,8", says=["no input 'data'", "Choose from: x"])
    refused(command, "--shape", "x=1,8,8,3", says=["NHWC", "second size"])


def test_a_list_whose_gbk_reads_as_utf8(refused):
    Path("dataset.txt").write_bytes("图片.npy".encode("gbk"))
    refused("build", "--inputs", "dataset.txt", says=["not there", "as UTF-8"])


def test_a_loaded_bundle_says_that_the_batch_axis_is_missing(refused):
    with npufit.load("bundle") as loaded, pytest.raises(npufit.NpufitError, match="batch axis"):
        loaded.run({"x": np.ones((3, 8, 8))})


@pytest.mark.parametrize(
    "command", ["quantize model.onnx -o out", "build model.onnx --target cpu --precision int8 -o o"]
)
def test_int8_without_samples(refused, save, command):
    save(small_net(), "model.onnx")
    refused(command, says=["real samples", "--inputs"])


@pytest.mark.parametrize("command", [name for name in MODEL_READERS if name != "check"])
def test_an_unknown_custom_operator(refused, save, command):
    save(model("local.Mystery(d)"), "model.onnx")
    refused(command, says=["'last'", "Mystery", "register_expansion"])


@pytest.mark.parametrize("command", WRITERS)
def test_an_output_that_cannot_be_written(refused, command):
    option = COMMANDS[command].split()[-2]
    refused(
        command, option, "in.npz/out", says=["cannot write", "in.npz is a file", "Choose a place"]
    )


@pytest.mark.parametrize("command", ["run", "verify", "diff model.onnx bundle", "bench bundle"])
def test_a_bundle_of_a_newer_format(refused, command):
    manifest = Path("bundle/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    refused(command, says=["format 99", "Upgrade npufit"])
    refused("build", "-o", "bundle", says=["that this npufit can read", "another -o"])


@pytest.mark.parametrize("command", ["check", "fix", "build"])
def test_a_node_that_cannot_take_its_inputs(refused, save, command):
    broken = model("MatMul(d, w)")
    save(broken, "model.onnx")
    refused(command, says=["'last' (MatMul)", "[1, 3, 8, 8]", "--shape"])


def no_output(graph):
    del graph.node[0].output[:]


def too_few_weights(graph):
    graph.initializer[-1].raw_data = b"1234"


def untyped_attribute(graph):
    graph.node[-1].attribute.add(name="group")


@pytest.mark.parametrize("spoil", [no_output, too_few_weights, untyped_attribute])
def test_a_damaged_graph(refused, spoil):
    broken = model()
    spoil(broken.graph)
    onnx.save(broken, "model.onnx")
    refused("check", says=["not a valid ONNX model", "Export it again"])

import json
import subprocess
import sys

import numpy as np
import pytest

import npufit

from graphs import make, of, shuffled, small_net


def test_help_imports_neither_onnx_nor_an_engine():
    command = [sys.executable, "-X", "importtime", "-m", "npufit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "npufit.cli.parser" in imported
    assert not {"onnx", "onnx_ir", "onnxruntime", "numpy"} & imported


def test_the_public_names():
    commands = [
        "bench",
        "build",
        "check",
        "diff",
        "explain",
        "export",
        "fix",
        "load",
        "load_pool",
        "pack_runtime",
        "predict",
        "probe",
        "quantize",
        "reduce",
    ]
    commands += [
        "register_expansion",
        "run",
        "sdk_install",
        "sdk_list",
        "strip",
        "sweep",
        "targets",
        "verify",
    ]
    assert npufit.__all__ == ["NpufitError", "__version__", *commands]
    assert all(callable(getattr(npufit, name)) for name in commands)


def test_the_functions_print_nothing(save, tmp_path, capfd):
    npufit.build(save(shuffled()), "rk3588", tmp_path / "b", compiler=False)
    assert capfd.readouterr() == ("", "")


def test_quantize_says_each_step_once(save, tmp_path):
    # So small a filter has its scale widened for the bias, which onnxruntime logs.
    filters = np.float32([1e-9, 1]).reshape(2, 1, 1, 1)
    path = save(of("y = Conv(x, w, b)", (1, 1, 8, 8), w=filters, b=[1.0, 1.0]))
    samples = tmp_path / "samples.npy"
    np.save(samples, np.random.default_rng(0).standard_normal((32, 1, 8, 8)))
    words = ["quantize", path, "--inputs", samples, "-o", tmp_path / "int8.onnx"]
    command = [sys.executable, "-m", "npufit", *words]
    steps = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    assert {step[:4] for step in steps} == {"... "}


def test_a_finding_reads_like_a_diagnostic(cli, save):
    outcome = cli("check", save(shuffled()), "--target", "RK3588")
    assert outcome.status == 1
    assert outcome.out.splitlines()[:3] == [
        "wrong  NF151  swap, grouped (Transpose)",
        "       it moves channels between the 2 groups of the Conv before it; rk3588 builds that "
        "with wrong answers and no warning (measured, rknn-toolkit2 2.5.0, fp16)",
        "       fix: `npufit fix` picks the channels with a 1x1 Conv (rule NF501)",
    ]


def test_check_predicts_the_file_as_given(cli, save):
    model = make("(float[n,4,4,4] x) => (float[n,4,4,4] y)", "y = Gelu(x)", opset=20)
    outcome = cli("check", save(model), "--target", "rk3588", "--json")
    assert outcome.status == 1
    assert [(finding["code"], finding["verdict"]) for finding in outcome.json["findings"]] == [
        ("NF003", "refused"),
        ("NF001", "refused"),
    ]
    assert {"code", "verdict", "nodes", "message", "fix"} <= outcome.json["findings"][0].keys()
    assert "reading" in outcome.err


def test_what_nobody_measured_is_unknown(cli, save):
    model = make("(float[8] x) => (float[8] y)", "[mine] y = local.Thing(x)")
    outcome = cli("check", save(model), "--target", "rk3588", "--json")
    assert (outcome.status, outcome.json["findings"][0]["verdict"]) == (0, "unknown")
    assert "register_expansion('local.Thing'" in outcome.json["findings"][0]["fix"]
    everywhere = cli("check", save(model), "--target", "all").out
    assert "may fit" in everywhere
    assert "fits" not in everywhere


@pytest.mark.usefixtures("no_toolkit")
def test_without_the_toolchain(cli, save, tmp_path):
    build = ("build", save(shuffled()), "--target", "rk3588", "-o", tmp_path / "b")
    outcome = cli(*build)
    assert outcome.status == 2
    assert "npufit sdk install rknn" in outcome.err
    assert not (tmp_path / "b").exists()

    assert cli(*build, "--no-compiler").status == 0
    manifest = json.loads((tmp_path / "b" / "manifest.json").read_text())
    assert (manifest["compiled"], manifest["parts"][0]["file"]) == (False, "model.onnx")
    assert "not compiled" in cli("verify", tmp_path / "b").out
    assert cli("fix", *build[1:-1], tmp_path / "fixed.onnx").status == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--target", "rk3858"], "Did you mean 'rk3588'"),
        (["--target", "cpu", "--precision", "fp16"], "no precision 'fp16'"),
        (["--target", "cpu", "--shape", "x"], "NAME=1,3,224,224"),
        (["--target", "cpu", "--threads", "0"], "1 or more"),
        (["--target", "cpu", "--tolerance", "nan"], "--tolerance"),
        (["--target", "cpu", "--inputs", "absent.npz"], "absent.npz does not exist"),
        (["--target", "absent.toml"], "cannot read the profile"),
        ([], "--target"),
    ],
)
def test_bad_usage(cli, save, tmp_path, words, message):
    outcome = cli("build", save(small_net()), "-o", tmp_path / "b", "--json", *words)
    assert outcome.status == 2
    assert message in outcome.json["error"]
    assert [path.name for path in tmp_path.iterdir()] == ["model0.onnx"]


def test_a_fault_of_ours_is_exit_3(cli, save, monkeypatch):
    monkeypatch.setattr("npufit.importing.source.simplify", None)
    outcome = cli("check", save(small_net()), "--target", "cpu")
    assert outcome.status == 3
    assert "Please report it" in outcome.err


def test_targets(cli):
    assert {"cpu", "rk3588"} <= {t["name"] for t in cli("targets", "--json").json["targets"]}


def test_node_names_stay_text(cli, save, tmp_path):
    model = make("(float[1,4,4,4] x) => (float[1,4,4,4] y)", "y = Atan(x)")
    model.graph.node[0].name = "</pre><script>[red]\x1b[2J"
    outcome = cli("build", save(model), "--target", "rk3588", "--no-compiler", "-o", tmp_path / "b")
    assert "</pre><script>[red]\\x1b[2J" in outcome.out
    page = (tmp_path / "b" / "report.html").read_text()
    assert "&lt;/pre&gt;&lt;script&gt;[red]" in page
    assert "<script>" not in page


def test_fix_does_not_name_an_onnx_file_as_a_compiled_one(cli, save, tmp_path):
    outcome = cli("fix", save(small_net()), "--target", "rk3588", "-o", tmp_path / "m.rknn")
    assert (outcome.status, (tmp_path / "m.rknn").exists()) == (2, False)
    assert "use `npufit build`" in outcome.err


def test_a_model_in_memory_is_a_named_mistake():
    with pytest.raises(npufit.NpufitError, match="is a ModelProto"):
        npufit.check(small_net(), "cpu")

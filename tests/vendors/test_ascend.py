"""No atc is to be had, so a script that answers as the documents say stands in for it."""

import shlex

import numpy as np
import pytest

import npufit

from graphs import assert_same, eye_conv, make, of, operators, run, small_net


def test_without_atc_it_writes_the_command(save, cli, tmp_path):
    path, bundle = save(small_net()), tmp_path / "bundle"
    assert cli("build", path, "--target", "ascend310p", "-o", bundle).status == 2
    outcome = cli("build", path, "--target", "ascend310p", "-o", bundle, "--no-compiler")
    command = "atc --model=model.onnx --framework=5 --output=model --soc_version=Ascend310P3"
    assert f"{command} --input_shape=x:1,3,8,8" in (bundle / "compile.sh").read_text()
    assert command in outcome.out
    assert "documented, not measured" in outcome.out


def test_a_name_stays_one_word_in_the_command(save, tmp_path):
    model = small_net()
    model.graph.input[0].name = model.graph.node[0].input[0] = "x $(id)'"
    (command,) = npufit.build(save(model), "ascend310", tmp_path / "b", compiler=False).commands
    assert shlex.split(command)[-1] == "--input_shape=x $(id)':1,3,8,8"


def test_with_atc(atc, save, tmp_path):
    options = {"soc_version": "Ascend910B4"}
    bundle = npufit.build(
        save(small_net()), "ascend910b", tmp_path / "b", vendor_options=options
    ).bundle
    assert "--soc_version=Ascend910B4" in (bundle / "model.om").read_text()
    result = npufit.verify(bundle)
    assert result.ok
    assert "the .om file was not executed" in result.notices[0]


def test_an_om_file_is_compiled_and_not_executed(atc, save, cli, tmp_path):
    atc.write_text(atc.read_text().replace("argv[2:]", "argv[:0]"))
    words = ("build", save(small_net()), "--target", "ascend310p", "-o", tmp_path / "b")
    outcome = cli(*words)
    assert outcome.status == 0
    assert "not verified: it is compiled, not executed" in outcome.out
    assert "model.om is empty" in outcome.out
    result = cli(*words, "--json").json
    assert (result["verified"], result["comparisons"][-1]["ran"]) == (False, "stand-in")


@pytest.mark.parametrize(
    ("folder", "name", "options"),
    [("my bundles", "x", {}), ("b", "x;y", {}), ("b", "x", {"enable_compress_weight": True})],
)
def test_atc_gets_only_words_that_it_takes(atc, save, tmp_path, folder, name, options):
    model = small_net()
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    (tmp_path / folder).mkdir()
    result = npufit.build(save(model), "ascend310", tmp_path / folder / "b", vendor_options=options)
    assert (result.ok, result.findings) == (True, ())
    assert "--soc_version=Ascend310" in (result.bundle / "model.om").read_text()


@pytest.mark.parametrize("code", ["EZ3003", "[PID: 7] 2026-01-01 Unsupported_Operator(EZ3003)"])
def test_what_atc_refuses_goes_to_the_cpu(atc, save, tmp_path, monkeypatch, code):
    monkeypatch.setenv("STAND_IN_CODE", code)
    model = of(
        "a = Conv(x, w) [refuse] b = Erf(a) y = Conv(b, w)", (1, 16, 64, 64), w=(16, 16, 3, 3)
    )
    result = npufit.build(save(model), "ascend310", tmp_path / "b")
    assert [part.file for part in result.parts] == ["part0.om", "part1.onnx", "part2.om"]
    assert "EZ3003" in result.findings[0].message


def test_the_identity_conv_is_named_with_both_figures(save):
    result = npufit.check(save(eye_conv(319, 127, 8)), "ascend910", toolkit="2020")
    (finding,) = [found for found in result.findings if found.nodes]
    assert finding.nodes == ("patches",)
    assert all(word in finding.message for word in ("2,007,616", "1,048,576", "3,756,544"))


@pytest.mark.parametrize("target", ["cpu", "ascend910b", "rk3588"])
def test_an_unbuilt_kernel_becomes_exact_patches(fix, target):
    path, result = fix(eye_conv(60, 47, 5), target)
    assert "EyeLike" not in operators(result.output)
    assert not [finding for finding in result.findings if finding.verdict == "refused"]
    assert_same(path, result.output, tolerance=0)


def test_an_ordinary_conv_fits_the_smallest_buffer(save):
    model = of("y = Conv<dilations = [12, 12]>(x, w)", (1, 3, 1080, 1920), w=(8, 3, 3, 3))
    model.opset_import[0].version = 18
    assert npufit.check(save(model), "ascend910b").findings == ()


def test_not_equal_keeps_its_answer_for_nan(fix):
    model = make("(float[4] x, float[4] z) => (bool[4] y)", "e = Equal(x, z) y = Not(e)")
    _, result = fix(model, "ascend310", toolkit="2020")
    feeds = {"x": np.float32([np.nan, np.inf, 0, 1]), "z": np.float32([np.nan, np.inf, -0.0, 2])}
    assert result.ok
    assert run(result.output, feeds)["y"].tolist() == [True, False, False, True]

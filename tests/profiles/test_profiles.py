from itertools import takewhile
from pathlib import Path

import onnx
import pytest

import npufit
from npufit.profiles.load import load_profile, shipped_folders

from graphs import assert_same, of

OLDER = Path(__file__).parents[2] / "examples" / "rk3588-older-toolkit.toml"
CHIPS = ("rk3562", "rk3566", "rk3568", "rk3576", "rk3588", "rv1106", "rv1126b")
HEADER = 'format = 1\ninherits = "rk3588"\n'


@pytest.fixture
def profile(tmp_path):
    def profile(text, name="mine.toml"):
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return tmp_path / name

    return profile


@pytest.mark.parametrize("toolkit", ["2.5.0", "2.3.2"])
@pytest.mark.parametrize("chip", CHIPS)
def test_each_chip_has_a_probed_profile(chip, toolkit):
    for precision in ["int8"] if chip == "rv1106" else ["fp16", "int8"]:
        loaded = load_profile(chip, precision, toolkit)
        assert (loaded.chip, loaded.precision, loaded.toolkit) == (chip, precision, toolkit)
        text = (shipped_folders()[chip] / f"{precision}-{toolkit}.toml").read_text()
        assert text.startswith("# Written by `npufit probe`")


def test_the_older_toolkit_example_names_and_pads_a_narrow_matmul(fix):
    path, result = fix(of("[narrow] y = MatMul(x, w)", (1, 2, 16, 4), w=(4, 16)), OLDER)
    opset, finding = npufit.check(path, OLDER).findings
    assert (opset.code, finding.nodes) == ("NF001", ("narrow",))
    assert "is 4; rk3588-older takes 8 at least (documented" in finding.message
    assert [8, 16] in [tensor.dims for tensor in onnx.load(result.output).graph.initializer]
    assert result.ok
    assert_same(path, result.output, tolerance=1e-6)
    assert npufit.check(path, "rk3588").ok


def test_limits_add_up_unless_the_operator_is_stated_again(profile):
    limit = (
        '[limits]\nPow = [{ measure = "rank", max = 2, verdict = "cpu", evidence = "measured" }]'
    )
    inherited = load_profile("rk3588").limits["Pow"]
    assert load_profile(profile(HEADER + limit)).limits["Pow"][:-1] == inherited
    afresh = profile(HEADER + '[operators]\nPow = "npu"\n' + limit)
    assert [bound.measure for bound in load_profile(afresh).limits["Pow"]] == ["rank"]


def test_a_profile_inherits_from_a_file_beside_it_as_windows_saves_it(profile):
    profile("\ufeff" + (HEADER + '[operators]\nRelu = "cpu"\n').replace("\n", "\r\n"), "base.toml")
    loaded = load_profile(profile('format = 1\ninherits = "base.toml"'), "int8")
    assert (loaded.operators["Relu"], loaded.precision) == ("cpu", "int8")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "colour = 1", "colour"),
        (HEADER + '[operators]\nMatmul = "cpu"', "Did you mean 'MatMul'"),
        (HEADER + '[operators]\nRelu = "gpu"', "operators.Relu"),
        (HEADER + '[limits]\nRelu = [{ measure = "rnak", max = 1 }]', "limits.Relu.0.measure"),
        (HEADER + '[limits]\nRelu = [{ measure = "rank", verdict = "cpu" }]', "0.evidence"),
        ('format = 1\ninherits = "rk9"', "the key inherits"),
        ('format = 1\ninherits = "mine.toml"', "inherits from itself"),
        ('inherits = "rk3588"', "lacks the key format"),
        ("format = 2", "Upgrade npufit"),
        ("format = ", "cannot read the profile"),
    ],
)
def test_a_mistake_names_its_key(cli, save, profile, text, message):
    outcome = cli("check", save(of("y = Relu(x)")), "--target", profile(text), "--json")
    assert outcome.status == 2
    assert message in outcome.json["error"]


@pytest.mark.parametrize(
    ("body", "target", "verdict"),
    [
        ("y = Atan(x)", "rk3588", "cpu"),
        ("y = Atan(x)", "rv1106", "refused"),
        ("y = Mod<fmod = 1>(x, x)", "rk3588", "refused"),
    ],
)
def test_a_cpu_layer_that_the_board_will_not_load_is_refused(save, body, target, verdict):
    (finding,) = npufit.check(save(of(body)), target).findings
    assert finding.verdict == verdict
    assert ("(documented)" in finding.message) == (verdict == "refused")


def test_all_targets_get_a_line_each(cli, save):
    outcome = cli("check", save(of("y = Sqrt(x)")), "--target", "all")
    rows = {line.split()[0]: line for line in takewhile(bool, outcome.out.splitlines())}
    assert outcome.status == 0
    assert {"ascend310", "bm1684x", "j5", *CHIPS, "sm8650", "x3", "x5"} <= rows.keys()
    assert not {"aarch64", "cpu", "cuda"} & rows.keys()
    assert "does not fit" in rows["rv1106"]
    assert "fits" in rows["rk3588"]
    assert "ascend targets is documented, not measured" in outcome.out
    assert cli("check", save(of("y = Det(x)")), "--target", "all").status == 1


def test_rk3568_pays_for_a_sequence_at_the_edge_and_not_inside(save):
    body = "[a] a = Relu(x) [in] s = Sigmoid(a) [out] y = Tanh(s)"
    findings = npufit.check(save(of(body, (1, 16, 64))), "rk3568").findings
    assert [(finding.code, finding.nodes) for finding in findings] == [
        ("NF139", ("a",)),
        ("NF139", ("out",)),
    ]
    head = of("p = GlobalAveragePool(x) f = Flatten(p) y = Gemm(f, w)", w=(16, 10))
    assert npufit.check(save(head), "rk3568").findings == ()

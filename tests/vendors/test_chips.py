"""The chips that share a vendor's code with a better known one, with the real toolchains."""

import numpy as np
import pytest

import npufit
from npufit.backends.protocol import get_backend
from npufit.job.target import choose_target
from npufit.options import TargetOptions
from npufit.probing.case import Data, Family, alone, case, weights
from npufit.probing.families import all_families
from npufit.probing.survey import Entry, survey
from npufit.probing.trials import Trials
from npufit.profiles.load import load_profile
from npufit.runtime.manifest import read_manifest

from graphs import make, of

pytestmark = pytest.mark.filterwarnings("ignore:this ran")
PICTURES = {"x": np.random.default_rng(0).uniform(0, 1, (12, 1, 3, 8, 8))}
QUALCOMM, RKNN, SOPHGO = pytest.mark.qualcomm, pytest.mark.rknn, pytest.mark.sophgo


def network():
    return make(
        "(float[1,3,8,8] x) => (float[1,8,4,4] y)",
        """a = Conv<pads = [1,1,1,1]>(x, w) b = Relu(a)
        c = MaxPool<kernel_shape = [2,2], strides = [2,2]>(b) y = Conv(c, v)""",
        w=(8, 3, 3, 3),
        v=(8, 8, 1, 1),
    )


@pytest.mark.parametrize(
    ("target", "precision", "chip"),
    [
        pytest.param("qcs6490", "int8", "qcs6490", marks=QUALCOMM),
        pytest.param("qcs8550", "int8", "qcs8550", marks=QUALCOMM),
        pytest.param("qcs9100", "fp16", "qcs9100", marks=QUALCOMM),
        pytest.param("x-elite", "fp16", "x-elite", marks=QUALCOMM),
        pytest.param("rv1103b", "int8", "rv1103b", marks=RKNN),
        pytest.param("rv1106b", "int8", "rv1106b", marks=RKNN),
        pytest.param("cv180x", "bf16", "cv180x", marks=SOPHGO),
        pytest.param("sg2002", "int8", "cv181x", marks=SOPHGO),
        pytest.param("bm1684", "fp32", "bm1684", marks=SOPHGO),
        pytest.param("bm1684", "int8", "bm1684", marks=SOPHGO),
    ],
)
def test_a_small_network_builds_and_verifies(save, tmp_path, target, precision, chip):
    path = save(network())
    built = npufit.build(path, target, tmp_path / "b", precision=precision, inputs=PICTURES)
    assert built.ok, built.findings
    assert built.layers.cpu == 0
    assert npufit.verify(built.bundle).verified
    assert read_manifest(built.bundle).settings.chip == chip


@SOPHGO
def test_the_bm1684_does_not_clip_a_conv_whose_results_are_all_positive():
    target = choose_target("bm1684", TargetOptions(precision="int8"))
    positive = alone(case("Conv", Data(within=(0.5, 3)), abs(weights(16, 16, 1, 1))))
    assert Trials(target.backend, target.settings, 17).run(positive).runs == "npu"


@pytest.mark.parametrize(
    ("target", "higher"),
    [("rv1103b", "int16"), ("rv1106b", "int16"), ("rv1126b", "fp16"), ("bm1684", "fp32")],
)
def test_sensitive_layers_get_a_precision_that_the_chip_has(target, higher):
    profile = load_profile(target, "int8")
    assert get_backend(profile.backend).higher_precision(profile.chip, mixing=False) == higher


@pytest.mark.parametrize("digit", "234")
def test_each_910b_has_its_own_name_for_atc(digit):
    own, first = load_profile(f"ascend910b{digit}"), load_profile("ascend910b")
    assert (own.chip, own.limits, own.caveat) == (f"Ascend910B{digit}", first.limits, first.caveat)


@pytest.mark.parametrize(
    ("target", "fits"), [("qcs6490", True), ("cv180x", True), ("rk3588", False)]
)
def test_a_new_opset_is_a_finding_only_where_the_compiler_refuses_it(save, target, fits):
    model = of("c = Conv(x, w) y = Sigmoid(c)", opset=21, w=(16, 16, 1, 1))
    codes = [finding.code for finding in npufit.check(save(model), target).findings]
    assert codes == ([] if fits else ["NF001"])


@pytest.mark.parametrize("body", ["y = Gelu(x)", "y, z = Split<axis = 1, num_outputs = 2>(x)"])
def test_sophgo_still_needs_the_older_spelling(save, body):
    findings = npufit.check(save(of(body, opset=21)), "cv180x").findings
    assert "NF001" in [finding.code for finding in findings]


def test_a_log_is_a_finding_only_directly_after_a_conv(save):
    direct = of("c = Conv(x, w) [log] y = Log(c)", w=(16, 16, 1, 1))
    (finding,) = npufit.check(save(direct), "qcs6490").findings
    assert (finding.verdict, finding.nodes) == ("wrong", ("log",))
    guarded = of("c = Conv(x, w) s = Sigmoid(c) y = Log(s)", w=(16, 16, 1, 1))
    assert not npufit.check(save(guarded), "qcs6490").findings


@SOPHGO
def test_a_probe_blames_no_pattern_for_what_fails_without_it():
    target = choose_target("cv180x", TargetOptions())
    (gathers,) = (family for family in all_families() if family.operator == "Gather")
    patterns = {"grouped_conv_reorder": gathers.patterns["grouped_conv_reorder"]}
    # The chip refuses a list of channels after any Conv, and takes a range of them.
    family = Family([gathers.first[0], gathers.first[2]], (), ("indices",), patterns=patterns)
    entry = survey(family, Trials(target.backend, target.settings, 17), Entry("npu", []), [])
    assert [(limit.pattern, limit.when) for limit in entry.limits] == [
        (None, {"indices": ["a list"]})
    ]

import numpy as np
import pytest

import npufit
from npufit.transforms.rewrites.rule import Rule
from npufit.transforms.rewrites.rules import all_rules

from graphs import assert_same, make, of, operators, run, shuffled, uniform_inputs


def only_rule(monkeypatch, write, operator="Atan"):
    rules = (Rule("NF599", (operator,), "tries", write),)
    monkeypatch.setattr("npufit.transforms.rewrites.driver.all_rules", lambda: rules)


ATAN = make("(float[1,4,4,4] x) => (float[1,4,4,4] y)", "y = Atan(x)")


def test_an_unequal_rewrite_is_not_kept(fix, monkeypatch):
    only_rule(monkeypatch, lambda new: new.op("Tanh", new.node.inputs[0]))
    path, result = fix(ATAN)
    assert (result.rewrites, operators(result.output)) == ((), ["Atan"])
    assert_same(path, result.output)


@pytest.mark.parametrize("equal", [True, False])
def test_a_mask_hides_no_fault_from_a_rewrites_own_check(fix, monkeypatch, equal):
    def write(new):
        x, mask = new.node.inputs
        return new.op("Neg", new.op("Max", new.op("Neg", x) if equal else x, new.op("Neg", mask)))

    only_rule(monkeypatch, write, "Min")
    mask = np.random.default_rng(0).choice(np.float32([-1e9, 9]), (1, 4, 8, 8))
    _, result = fix(of("y = Min(x, mask)", mask.shape, mask=mask))
    assert (len(result.rewrites), result.declined) == (equal, ())


def test_an_equal_rewrite_that_is_no_better_is_not_kept(fix, monkeypatch):
    only_rule(
        monkeypatch, lambda new: new.op("Neg", new.op("Atan", new.op("Neg", new.node.inputs[0])))
    )
    assert operators(fix(ATAN)[1].output) == ["Atan"]


def test_a_rewrite_that_changes_the_whole_model_is_taken_back(fix, monkeypatch):
    only_rule(monkeypatch, lambda new: new.op("Tanh", new.node.inputs[0]))
    monkeypatch.setattr("npufit.transforms.rewrites.equality._error_if_equal", lambda *_: 0.0)
    _, result = fix(ATAN)
    assert operators(result.output) == ["Atan"]
    assert [(r.code, r.declined) for r in result.declined] == [("NF599", "comparison")]


def test_an_unequal_model_is_never_written(fix, monkeypatch):
    only_rule(monkeypatch, lambda new: new.op("Tanh", new.x), "LayerNormalization")
    monkeypatch.setattr("npufit.transforms.rewrites.equality._error_if_equal", lambda *_: 0.0)
    path, result = fix(of("y = LayerNormalization(x, k)", k=(8,)))
    assert (result.ok, result.output, result.findings[-1].code) == (False, None, "NF004")
    assert list(path.parent.iterdir()) == [path]


def test_a_cheap_cpu_layer_is_not_cleared_at_a_large_price(cli, save, tmp_path):
    model = of("y = SpaceToDepth<blocksize = 32>(x)", (1, 2, 32, 32))
    command = ("fix", save(model), "--target", "rk3588", "--no-compiler", "-o", tmp_path / "f.onnx")
    (declined,) = cli(*command, "--json").json["declined"]
    before, after = declined["cost_before"], declined["cost_after"]
    assert (declined["declined"], before["source"]) == ("cost", "estimate")
    assert (before["cpu_round_trips"], after["cpu_round_trips"]) == (1, 0)
    assert after["operations"] == 2 * 2048**2
    assert operators(tmp_path / "f.onnx") == ["SpaceToDepth"]
    assert "estimate: from (2,048 operations" in cli(*command).out


@pytest.mark.rknn
def test_a_rewrite_that_the_compiler_finds_worse_is_taken_back(fix, tmp_path):
    mistaken = tmp_path / "mistaken.toml"
    mistaken.write_text(
        'format = 1\ninherits = "rk3588"\n[operators]\nReduceL2 = "cpu"\nReduceSum = "npu"'
    )
    _, result = fix(of("y = ReduceL2(x, a)", (1, 2, 2, 2048), a=[3]), mistaken, compiler=True)
    assert [(r.code, r.declined) for r in result.declined] == [("NF531", "compiler")]
    assert operators(result.output) == ["ReduceL2"]


def test_an_approximation_covers_twice_the_range_and_holds_still_past_it(fix):
    model = of("y = Sin(x)")
    _, result = fix(model, approximate=True, inputs=uniform_inputs(model, -3, 3))
    (rewrite,) = result.rewrites
    assert rewrite.valid_range == pytest.approx((-6, 6), abs=0.05)
    assert 0 < rewrite.error < 5e-3
    inside, outside = uniform_inputs(model, -5.9, 5.9), uniform_inputs(model, -1e4, 1e4)
    np.testing.assert_allclose(run(result.output, inside)["y"], np.sin(inside["x"]), atol=5e-3)
    assert np.abs(run(result.output, outside)["y"]).max() <= 1


@pytest.mark.parametrize("code", ["NF501", "nf151"])
def test_a_rule_is_disabled_by_its_code_or_its_findings(fix, code):
    _, result = fix(shuffled(), disable_rules=[code])
    assert result.rewrites == ()
    assert [finding.verdict for finding in result.findings] == ["wrong"]


def test_an_unknown_code_is_a_mistake(fix):
    with pytest.raises(npufit.NpufitError, match="there is no NF999"):
        fix(shuffled(), disable_rules=["NF999"])


def test_no_rule_fires_where_no_finding_asks(fix):
    assert fix(shuffled(), target="cpu")[1].rewrites == ()


def test_codes_are_unique():
    codes = [rule.code for rule in all_rules()]
    assert len(codes) == len(set(codes))

import pytest

import npufit
from npufit.rewrites.rule import Rule, all_rules

from graphs import assert_same, make, operators, shuffled


def only_rule(monkeypatch, write):
    rules = (Rule("NF599", ("Atan",), "tries", write),)
    monkeypatch.setattr("npufit.rewrites.driver.all_rules", lambda: rules)


ATAN = make("(float[1,4,4,4] x) => (float[1,4,4,4] y)", "y = Atan(x)")


def test_an_unequal_rewrite_is_not_kept(fix, monkeypatch):
    only_rule(monkeypatch, lambda new: new.op("Tanh", new.node.inputs[0]))
    path, result = fix(ATAN)
    assert (result.rewrites, operators(result.output)) == ((), ["Atan"])
    assert_same(path, result.output)


def test_an_equal_rewrite_that_is_no_better_is_not_kept(fix, monkeypatch):
    only_rule(
        monkeypatch, lambda new: new.op("Neg", new.op("Atan", new.op("Neg", new.node.inputs[0])))
    )
    assert operators(fix(ATAN)[1].output) == ["Atan"]


def test_an_unequal_model_is_never_written(fix, monkeypatch):
    only_rule(monkeypatch, lambda new: new.op("Tanh", new.node.inputs[0]))
    monkeypatch.setattr("npufit.rewrites.driver.is_equal", lambda *_: True)
    path, result = fix(ATAN)
    assert (result.ok, result.output, result.findings[-1].code) == (False, None, "NF004")
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("code", ["NF501", "nf151"])
def test_a_rule_is_disabled_by_its_code_or_its_findings(fix, code):
    _, result = fix(shuffled(), disable_rules=[code])
    assert result.rewrites == ()
    assert [each.verdict for each in result.findings] == ["wrong"]


def test_an_unknown_code_is_a_mistake(fix):
    with pytest.raises(npufit.NpufitError, match="there is no NF999"):
        fix(shuffled(), disable_rules=["NF999"])


def test_no_rule_fires_where_no_finding_asks(fix):
    assert fix(shuffled(), target="cpu")[1].rewrites == ()


def test_codes_are_unique():
    codes = [each.code for each in all_rules()]
    assert len(codes) == len(set(codes))

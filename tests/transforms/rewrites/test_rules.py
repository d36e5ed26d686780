from pathlib import Path

import pytest

import npufit
from npufit.graph.declined import Declined
from npufit.transforms.rewrites.rules import all_rules

from graphs import assert_same, uniform_inputs
from old_onnxruntime import expect_its_wrong_average
from rule_draws import Draw
from rule_examples import EXAMPLES
from unchecked import RULES, apply_unchecked

ROOT = Path(__file__).parents[3]
BY_FIX = [rule for rule in all_rules() if not EXAMPLES[rule.code].in_bundle]
each_rule = pytest.mark.parametrize("rule", all_rules(), ids=lambda rule: rule.code)


def tolerance(rule):
    return 2e-5 if rule.exact else 5e-3


@pytest.fixture
def fix_example(fix, monkeypatch):
    monkeypatch.chdir(ROOT)

    def fix_example(rule, **options):
        example = EXAMPLES[rule.code]
        return fix(
            example.fires,
            example.target,
            toolkit=example.toolkit,
            inputs=uniform_inputs(example.fires, *example.within, seed=1),
            **{"approximate": not rule.exact, **options},
        )

    return fix_example


@pytest.mark.parametrize("rule", BY_FIX, ids=lambda rule: rule.code)
def test_it_fires(fix_example, rule):
    path, result = fix_example(rule)
    assert rule.code in [rewrite.code for rewrite in result.rewrites]
    example = EXAMPLES[rule.code]
    feeds = uniform_inputs(example.fires, *example.within)
    assert_same(path, result.output, feeds, tolerance(rule))


@each_rule
def test_it_declines_where_it_must(save, rule):
    example = EXAMPLES[rule.code]
    feeds = uniform_inputs(example.spared, *(example.spared_within or example.within))
    with pytest.raises(Declined):
        apply_unchecked(rule, save(example.spared), feeds)


@each_rule
def test_it_is_equal_on_random_models(save, rule, request):
    if rule.code == "NF563":
        expect_its_wrong_average(request)
    for seed in range(12):
        draw = Draw([int(rule.code[2:]), seed])
        model = getattr(draw, rule.code.lower())()
        path, feeds = save(model), uniform_inputs(model, *draw.within, seed)
        assert_same(path, apply_unchecked(rule, path, feeds), feeds, tolerance(rule))


@pytest.mark.parametrize("code", [rule.code for rule in BY_FIX if not rule.exact])
def test_an_approximation_needs_permission(fix_example, code):
    _, result = fix_example(RULES[code], approximate=False)
    assert result.rewrites == ()
    assert "--approximate" in result.findings[0].fix


def with_its_toolchain(rule):
    names = {"j5": "horizon", "bm1684x": "sophgo", "sm8650": "qualcomm"}
    name = names.get(EXAMPLES[rule.code].target, "rknn")
    return pytest.param(rule, marks=getattr(pytest.mark, name), id=rule.code)


@pytest.mark.parametrize(
    "rule", [with_its_toolchain(rule) for rule in all_rules() if EXAMPLES[rule.code].in_bundle]
)
def test_it_fires_in_a_build(save, tmp_path, rule):
    example = EXAMPLES[rule.code]
    feeds = uniform_inputs(example.fires, *example.within)
    options = {"inputs": feeds, "precision": example.precision}
    result = npufit.build(save(example.fires), example.target, tmp_path / "bundle", **options)
    assert result.verified
    assert rule.code in [rewrite.code for rewrite in result.rewrites]
    assert tuple(finding.operator for finding in result.findings) == example.stays_on_cpu


@pytest.mark.parametrize(
    "rule", [with_its_toolchain(r) for r in BY_FIX if "ascend" not in EXAMPLES[r.code].target]
)
def test_the_compiler_keeps_the_result_on_the_npu(fix_example, rule):
    _, result = fix_example(rule, compiler=True)
    assert rule.code in [rewrite.code for rewrite in result.rewrites]
    assert [comparison.agrees for comparison in result.comparisons] == [True, True]
    # 1 / x passes fp16's range near zero, and an approximate Log does not cover zero.
    expected = {"NF192"} if rule.code in ("NF514", "NF604") else set()
    assert ({finding.code for finding in result.findings}, result.layers.cpu) == (expected, 0)

"""The forms themselves, and what `check` says of slow layers. No compiler is asked."""

import numpy as np
import onnx_ir as ir
import pytest

import npufit
from npufit.graph.declined import Declined
from npufit.graph.io import load_model
from npufit.graph.lineage import record_origins
from npufit.profiles.load import load_profile
from npufit.transforms.rewrites.fast_forms import FAMILIES
from npufit.transforms.rewrites.fast_forms.applying import FastForm, apply_fast_forms

from graphs import assert_same, dims, focus, of, operators, patch_embedding, small_net

COST = load_profile("rk3588", "int8").cost


def loaded(path):
    model = load_model(path).model
    model.graph[0].name = "conv"
    record_origins(model)
    return model


def variants(code, path):
    return [variant for variant, _ in FAMILIES[code].guess(loaded(path).graph[0], COST)]


def in_form(code, path, variant):
    model, changed = loaded(path), path.with_suffix(".fast.onnx")
    (rewrite,) = apply_fast_forms(model, [FastForm(code, "conv", variant)], COST)
    assert (rewrite.code, rewrite.cures, rewrite.nodes) == (code, "slow", ("conv",))
    assert model.graph[-1].name == "conv"
    ir.save(model, changed)
    assert_same(path, changed)
    return changed


def random_conv(random, groups=1):
    rank = random.integers(1, 3)
    kernel, strides = random.integers(2, 8, rank), random.choice([1, 2, 3, 4, 6], rank)
    pads = f"pads = {dims(random.integers(0, [*kernel, *kernel]))}"
    pads = random.choice([pads, pads, pads, 'auto_pad = "SAME_UPPER"', 'auto_pad = "SAME_LOWER"'])
    channels, filters = random.integers(1 + (groups > 1), 4), groups * random.integers(1, 4)
    return of(
        f"y = Conv<strides = {dims(strides)}, group = {groups}, {pads}>"
        f"(x, w{random.choice(['', ', b'])})",
        (random.integers(1, 3), groups * channels, *(kernel + random.integers(0, 20, rank))),
        w=(filters, channels, *kernel),
        b=(filters,),
    )


@pytest.mark.parametrize("seed", range(30))
def test_each_way_to_gather_is_equal(save, seed):
    path = save(random_conv(np.random.default_rng(seed)))
    found = variants("NF720", path)
    assert found
    for variant in found:
        assert operators(in_form("NF720", path, variant)) == ["Conv", "Conv"]


@pytest.mark.parametrize("variant", [(4, 4, 2, 2), (2, 4, 4, 2), (2, 2, 4, 4)])
def test_a_large_patch_is_gathered_in_two_steps(save, variant):
    body = "y = Conv<strides = [32, 32], pads = [5, 0, 9, 31]>(x, w)"
    path = save(of(body, (1, 2, 70, 64), w=(4, 2, 32, 32)))
    assert variant in variants("NF720", path)
    assert operators(in_form("NF720", path, variant)) == ["Conv"] * 3


@pytest.mark.parametrize("seed", range(8))
def test_each_way_to_merge_groups_is_equal(save, seed):
    random = np.random.default_rng(seed)
    path = save(random_conv(random, groups := int(random.choice([2, 6, 8]))))
    found = variants("NF721", path)
    assert found
    for (left,) in found:
        merged = load_model(in_form("NF721", path, (left,))).model.graph[0]
        assert merged.attributes["group"].value == left < groups


@pytest.mark.parametrize(
    ("code", "body", "channels"),
    [
        ("NF720", "y = Conv<dilations = [2, 2]>(x, w)", 16),
        ("NF720", "y = Conv<group = 2>(x, w)", 8),
        ("NF720", "y = Conv<pads = [3, 3, 3, 3]>(x, w)", 16),
        ("NF720", "y = Conv(x, x)", 16),
        ("NF721", "y = Conv(x, w)", 16),
        ("NF721", "y = Conv<group = 16>(x, w)", 1),
    ],
)
def test_where_a_family_has_no_form(save, code, body, channels):
    with pytest.raises(Declined):
        variants(code, save(of(body, w=(16, channels, 3, 3))))


@pytest.mark.parametrize("seed", range(6))
def test_a_focus_becomes_one_conv(fix, seed):
    random = np.random.default_rng(seed)
    steps = random.integers(2, 4, 2).tolist()
    offsets = random.permutation([*np.ndindex(*steps)])[: random.integers(2, 10)].tolist()
    shape = 1, random.integers(1, 5), *(random.integers(2, 6, 2) * steps)
    path, result = fix(focus(shape, offsets, steps))
    assert operators(result.output) == ["Conv", "Conv"]
    assert_same(path, result.output)


def test_slices_that_start_past_their_step_are_no_focus(fix):
    path, result = fix(focus((1, 3, 9, 9), [(1, 1), (2, 2)]))
    assert "Concat" in operators(result.output)
    assert_same(path, result.output)


@pytest.mark.parametrize("target", ["rk3588", "x5", "bm1684x"])
def test_check_names_a_slow_patch_embedding(save, cli, target):
    path = save(patch_embedding(224, 192))
    result = npufit.check(path, target)
    (slow,) = [finding for finding in result.findings if finding.verdict == "slow"]
    assert (slow.code, slow.nodes, slow.fixed_by) == ("NF198", ("a",), "fix")
    said = cli("check", path, "--target", target, "--report", path.with_suffix(".html"))
    assert "a stride of 16 x 16" in said.out
    assert said.status == (target == "x5")  # it refuses the opset


@pytest.mark.parametrize(
    ("model", "target", "disabled"),
    [
        (small_net(), "rk3588", []),
        (of("y = Conv(x, w)", (1, 64, 112, 112), w=(64, 64, 3, 3)), "rk3588", []),
        (patch_embedding(), "rk3588", ["NF198"]),
        (patch_embedding(), "rk3588", ["NF720"]),
        (patch_embedding(), "sm8650", []),
        (patch_embedding(), "cpu", []),
    ],
)
def test_where_check_finds_nothing_slow(save, model, target, disabled):
    result = npufit.check(save(model), target, disable_rules=disabled)
    assert "slow" not in [finding.verdict for finding in result.findings]

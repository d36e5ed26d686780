"""`benchmarks/random_graphs.py` runs thousands of these."""

import zlib

import pytest

import npufit

from graphs import assert_same, normal_inputs, run
from random_graphs import random_graph

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("target", [target.name for target in npufit.targets().targets])
def test_fix_keeps_a_random_graph_equal(fix, target):
    first = zlib.crc32(target.encode())
    for seed in range(first, first + 10):
        path, result = fix(random_graph(seed), target)
        assert result.output, (seed, result.findings)
        assert_same(path, result.output, tolerance=1e-4)


@pytest.mark.rknn
@pytest.mark.filterwarnings("ignore:.*simulator")
@pytest.mark.parametrize("seed", range(5))
def test_its_bundle_agrees_on_a_new_sample(save, tmp_path, seed):
    path = save(random_graph(seed))
    sample = normal_inputs(path)
    with npufit.load(npufit.build(path, "rk3588", tmp_path / "b").bundle) as model:
        got = model.run(sample)
    for name, wanted in run(path, sample).items():
        assert abs(got[name] - wanted).max() <= 2e-2 * abs(wanted).max()


@pytest.mark.rknn
def test_a_slice_of_small_values_is_held_to_its_own_rounding(save, tmp_path):
    assert npufit.build(save(random_graph(98)), "rk3588", tmp_path / "b").verified


@pytest.mark.rknn
def test_terms_that_cancel_are_not_blamed_on_the_compiler(save, tmp_path):
    result = npufit.build(save(random_graph(237)), "rk3588", tmp_path / "b")
    (finding,) = [found for found in result.findings if found.verdict == "wrong"]
    assert "rounding each layer to fp16 alone does that" in finding.message

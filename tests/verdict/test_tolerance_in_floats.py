"""What `error` measures in floats, and what a tolerance lets pass."""

import numpy as np
import pytest

from npufit.tensors.compare import Answer, Decision

from verdicts import by_tolerance


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def judged(wanted, got, tolerance=2e-2, decision=None):
    answer = Answer({"y": wanted}, {"y": decision} if decision else {})
    return by_tolerance([answer], [{"y": got}], "fp16", tolerance)[0]


def boxes_and_scores(score=1.0):
    random = np.random.default_rng(0)
    parts = [random.uniform(0, 640, (1, 4, 50)), random.uniform(0, score, (1, 3, 50))]
    return np.concatenate(parts, axis=1).astype(np.float32)


def test_the_error_is_relative_to_the_largest_magnitude():
    wanted = np.float32([10, -20, 5, 7, 8, 9, 6, 4])
    result = judged(wanted, wanted + 0.25)
    assert result.agrees
    assert result.error == pytest.approx(0.25 / 20)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y * 1.05,
        lambda y: y[:, ::-1],
        lambda y: np.where(y == y.max(), np.nan, y),
        lambda y: np.where(y == y.min(), np.inf, y),
        lambda y: y.reshape(1, 4, 8, 8),
        lambda y: y.astype(np.float16),
    ],
    ids=["scale", "channel order", "NaN", "infinity", "shape", "type"],
)
def test_faults_that_a_cosine_misses_or_blurs(spoil):
    wanted = normal(1, 16, 4, 4) + 5
    assert not judged(wanted, spoil(wanted)).agrees


def test_a_small_output_is_not_hidden_by_a_large_one():
    wanted = {"large": normal(64) * 1e4, "small": normal(64) * 1e-4}
    outputs = by_tolerance([Answer(wanted)], [wanted | {"small": -wanted["small"]}], "fp16", 2e-2)
    assert [output.agrees for output in outputs] == [True, False]


@pytest.mark.parametrize("score", [1.0, 1e-3])
@pytest.mark.parametrize("perm", [(0, 1, 2), (0, 2, 1)])
def test_scores_beside_boxes_have_a_range_of_their_own(score, perm):
    wanted = boxes_and_scores(score)
    halved = wanted.copy()
    halved[:, 4:] /= 2
    result = judged(wanted.transpose(perm), halved.transpose(perm))
    assert not result.agrees
    assert result.detail == f"in the smaller values at 4..6 of axis {perm.index(1)}"
    assert judged(wanted, wanted.astype(np.float16).astype(np.float32)).agrees


def test_a_logit_near_zero_has_no_range_of_its_own():
    wanted = np.float32([[4, -3, 1e-4, 2, 5, -6, 1, 3, -2, 4]])
    assert judged(wanted, wanted + 0.01).agrees


def test_one_bad_sample_among_good_ones_fails():
    good = {"y": normal(32)}
    results = [good, {"y": -good["y"]}, good]
    assert not by_tolerance([Answer(good)] * 3, results, "fp16", 0.02)[0].agrees


def test_a_tolerance_does_not_hide_a_dead_row_behind_an_offset():
    wanted = normal(16, 32) + 200
    output = judged(wanted, np.where(np.arange(16)[:, None] == 5, np.float32(200), wanted))
    assert (output.error < 2e-2, output.agrees) == (True, False)


def test_the_originals_own_nan_must_stay_where_it_is():
    wanted = np.float32([1, np.nan, -np.inf])
    assert judged(wanted, wanted.copy()).agrees
    assert not judged(wanted, np.float32([1, 0, -np.inf])).agrees


def test_integers_must_be_equal():
    assert not judged(np.arange(1000, 1100), np.arange(1001, 1101)).agrees


def test_an_index_may_differ_at_a_near_tie_only():
    decision = Decision(np.float32([[5, 4.99, 0], [1, 5, 3]]), axis=1)
    wanted = np.array([0, 1])
    assert judged(wanted, np.array([1, 1]), decision=decision).agrees
    for got in ([2, 1], [0, 2], [7, 1]):
        assert not judged(wanted, np.array(got), decision=decision).agrees


def test_a_comparison_may_differ_at_its_threshold_only():
    decision = Decision(np.float32([[0.001, 3], [0, 0]]), axis=None)
    wanted = np.array([True, True])
    assert judged(wanted, np.array([False, True]), decision=decision).agrees
    assert not judged(wanted, np.array([True, False]), decision=decision).agrees

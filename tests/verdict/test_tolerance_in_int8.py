"""What `error` measures in int8, and what a tolerance lets pass."""

import numpy as np
import pytest

from npufit.tensors.compare import Answer

from verdicts import by_tolerance


def judged(wanted, got, tolerance=0.1):
    answers = [Answer({"y": array.astype("f")}) for array in wanted]
    results = [{"y": array.astype("f")} for array in got]
    return by_tolerance(answers, results, "int8", tolerance)[0]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def logits():
    values = noise(20, 1, 100) - 10
    values[np.arange(20), 0, np.arange(20)] += 15
    return values


def test_the_error_is_the_noise_over_the_spread_whatever_the_offset():
    wanted = 2 * noise(8, 1, 16, 16) + 9
    output = judged(wanted, wanted + 0.1 * noise(8, 1, 16, 16, seed=1))
    assert (output.agrees, output.top1_agreement) == (True, None)
    assert output.error == pytest.approx(0.05, rel=0.05)


@pytest.mark.parametrize("fault", [lambda y: 0.8 * y, lambda y: y[..., ::-1], np.zeros_like])
@pytest.mark.parametrize(
    "wanted",
    [noise(8, 1, 16, 16), logits(), np.exp(logits()) / np.exp(logits()).sum(-1)[..., None]],
)
def test_a_wrong_scale_order_or_nothing_is_caught(wanted, fault):
    assert not judged(wanted, fault(wanted)).agrees


@pytest.mark.parametrize("shape", [(8, 1, 50, 6), (20, 1, 6)])
def test_scores_beside_boxes_are_judged_by_themselves(shape):
    wanted = np.random.default_rng(0).uniform(size=shape) * [640, 640, 640, 640, 1, 1]
    output = judged(wanted, wanted * [1, 1, 1, 1, 0, 0])
    assert not output.agrees
    assert output.detail == f"in the values at 4..5 of axis {len(shape) - 2}"


def test_a_few_idle_features_are_no_range_of_their_own():
    wanted = noise(8, 1, 20, 200) * np.where(np.arange(200) < 2, 1e-3, 1)
    assert judged(wanted, wanted + 0.02 * noise(8, 1, 20, 200, seed=1)).agrees


def test_a_rare_class_shares_the_range_of_all_probabilities():
    wanted = np.random.default_rng(0).uniform(size=(8, 1, 50, 3)) * [1, 1, 1e-3]
    assert judged(wanted, np.rint(wanted * 255) / 255).agrees


@pytest.mark.parametrize(("margin", "agrees"), [(0.2, True), (2.0, False)])
def test_a_changed_class_counts_unless_it_was_a_near_tie(margin, agrees):
    wanted = logits()
    wanted[:5, 0, 99] = wanted[:5, 0].max(axis=1) - margin
    got = wanted.copy()
    got[:5, 0, 99] += margin + 0.1
    assert judged(wanted, got).agrees == agrees


@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize(("shape", "count"), [((1, 5), 1), ((1, 5), 4), ((1, 84, 30), 4)])
def test_a_lone_score_or_angle_beside_pixels_counts(precision, shape, count):
    random = np.random.default_rng(0)
    wanted = random.uniform(100, 400, (count, *shape)).astype(np.float32)
    wanted[:, :, 4] = random.uniform(-0.9, -0.4, wanted[:, :, 4].shape)
    erased = wanted.copy()
    erased[:, :, 4] = 0
    answers = [Answer({"y": array}) for array in wanted]
    close = [{"y": array * 1.001} for array in wanted]
    assert by_tolerance(answers, close, precision, 0.02)[0].agrees
    (output,) = by_tolerance(answers, [{"y": array} for array in erased], precision, 0.1)
    assert (output.agrees, output.detail[-11:]) == (False, "4 of axis 1")

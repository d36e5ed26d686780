import numpy as np
import onnx_ir as ir
import pytest

from npufit.graph.io import load_model
from npufit.reference.rounding.modes import FloatRounding
from npufit.reference.rounding.runs import MeasuredFloor

from graphs import normal_inputs, of, run


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("shape", [(70_001,), (301, 333), (2, 40_000)])
def test_large_weights_round_in_blocks_as_they_do_whole(monkeypatch, seed, shape):
    array = np.random.default_rng(0).standard_normal(shape, np.float32)
    array.flat[-1] = np.inf
    way, node = FloatRounding("fp16", seed, {}), ir.node("Neg", [value := ir.val("w")])
    in_blocks = way.weight(node, value, array)
    monkeypatch.setattr("npufit.reference.rounding.modes._BLOCK", array.size)
    np.testing.assert_array_equal(in_blocks, way.weight(node, value, array))
    assert not np.array_equal(in_blocks, array)


@pytest.mark.parametrize(
    ("body", "precision", "spared"),
    [
        ("a = Mul(x, k) y = Tanh(a)", "fp16", True),
        ("a = Mul(x, k) y = Tanh(a)", "fp32", False),
        ("a = Mul(x, k) y = Tanh(a)", "int8", False),
        ("a = Mul(x, k) y = Floor(a)", "fp16", False),
    ],
)
def test_known_answers_spare_the_exact_run_and_leave_the_floor(save, body, precision, spared):
    path = save(of(body, k=1.3))
    model, sample = load_model(path).model, normal_inputs(path)
    answer = run(path, sample)["y"]
    measured, with_known, with_wrong = (
        MeasuredFloor(model, [sample], precision, known=known).noise(0, 0)["y"]
        for known in (None, {0: {"y": answer}}, {0: {"y": answer + 1}})
    )
    np.testing.assert_array_equal(with_known, measured)
    assert np.array_equal(with_wrong, measured) != spared

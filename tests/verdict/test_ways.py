import numpy as np
import onnx_ir as ir
import pytest

from npufit.rounding.ways import InFloats


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("shape", [(70_001,), (301, 333), (2, 40_000)])
def test_large_weights_round_in_blocks_as_they_do_whole(monkeypatch, seed, shape):
    array = np.random.default_rng(0).standard_normal(shape, np.float32)
    array.flat[-1] = np.inf
    way, node = InFloats("fp16", seed, {}), ir.node("Neg", [value := ir.val("w")])
    in_blocks = way.weight(node, value, array)
    monkeypatch.setattr("npufit.rounding.ways._BLOCK", array.size)
    np.testing.assert_array_equal(in_blocks, way.weight(node, value, array))
    assert not np.array_equal(in_blocks, array)

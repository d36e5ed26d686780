import numpy as np
import onnx
import pytest

import npufit

from graphs import assert_same, dims, make


def layer_norm(attributes="", shape=(1, 6, 16), scale=(16,)):
    signature = f"(float{dims(shape)} x) => (float{dims(shape)} y)"
    return make(signature, f"y = LayerNormalization{attributes}(x, k)", k=scale)


def test_omitted_attributes_are_written_out(fix):
    _, result = fix(layer_norm("<epsilon = 0.5>"))
    (node,) = onnx.load(result.output).graph.node
    written = {attr.name: onnx.helper.get_attribute_value(attr) for attr in node.attribute}
    assert written == {"axis": -1, "epsilon": 0.5}


def test_explicit_ones_are_left(fix):
    assert fix(layer_norm("<axis = 2, epsilon = 0.1>"))[1].rewrites == ()


@pytest.mark.parametrize("seed", range(5))
def test_it_stays_equal(fix, seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(2, 6, random.integers(2, 5)).tolist())
    axis = int(random.integers(1, len(shape)))
    path, result = fix(layer_norm(f"<axis = {axis}>", shape, shape[axis:]))
    assert result.rewrites[0].code == "NF502"
    assert_same(path, result.output, tolerance=0)


@pytest.mark.rknn
def test_the_compiler_refuses_before_and_builds_after(fix):
    path, result = fix(layer_norm(), compiler=True)
    assert result.comparisons[-1].engine == "simulator"
    assert result.ok
    (finding,) = npufit.check(path, "rk3588", compiler=True).findings
    assert (finding.code, finding.source) == ("NF153", "compiler")

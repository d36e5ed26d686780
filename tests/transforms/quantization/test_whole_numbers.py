"""An index or a class number is wrong with one step of error, so int8 never rounds it."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import npufit
from npufit.analysis.whole_numbers import nodes_of_whole_numbers
from npufit.transforms.quantization.layers import integer_nodes

from graphs import make, of, run

PLACES = 400


def warp():
    """Each place reads its row of a table, or the next one."""
    return make(
        f"(float[1,4,1,{PLACES}] x) => (float[1,1,1,{PLACES}] y)",
        """[conv] c = Conv(x, w) [gate] s = Sigmoid(c) [shift] a = Add(s, places)
           [floor] f = Floor(a) [cast] i = Cast<to = 7>(f) [pick] g = Gather(table, i)
           [fraction] r = Sub(a, f) [blend] y = Add(g, r)""",
        w=np.full((1, 4, 1, 1), 0.25, np.float32),
        places=np.arange(PLACES, dtype=np.float32),
        table=np.float32(np.arange(PLACES) % 2 * 4),
    )


def graph_of(model):
    return ir.from_proto(onnx.shape_inference.infer_shapes(model)).graph


def found(model):
    return [node.name or node.op_type for node in nodes_of_whole_numbers(graph_of(model))]


def test_the_arithmetic_before_an_index_is_found():
    assert found(warp()) == ["shift", "floor", "cast", "fraction"]


def test_the_way_of_a_class_number_to_an_output_is_found():
    body = "s = Sigmoid(x) k = ArgMax<axis = 1>(s) c = Cast<to = 1>(k) y = Concat<axis = 1>(s, c)"
    assert found(of(body)) == ["Cast", "Concat"]


@pytest.mark.parametrize(
    "body",
    [
        "m = Mul(x, k) b = Cast<to = 2>(m) y = Cast<to = 1>(b)",
        "i = ArgMax<axis = 1>(x) g = GatherElements<axis = 1>(x, i) y = Mul(g, k)",
    ],
    ids=["pixels", "picked values"],
)
def test_other_values_may_be_rounded(body):
    assert found(of(body, k=255.0)) == []


def test_a_cpu_leaves_them_and_a_mask_in_floats():
    assert [node.name for node in integer_nodes(graph_of(warp()))] == ["conv", "gate"]
    hidden = np.triu(np.full((8, 8), -1e4, "f"), 1)
    masked = of("c = Conv(x, w) m = Add(c, k) y = Softmax(m)", w=(16, 16, 1, 1), k=hidden)
    assert [node.op_type for node in integer_nodes(graph_of(masked))] == ["Conv"]


@pytest.mark.rknn
@pytest.mark.filterwarnings("ignore:this ran in")
def test_each_place_reads_its_own_row(save, tmp_path):
    random, path = np.random.default_rng(0), save(warp())
    new, *samples = ({"x": x} for x in random.uniform(-1, 1, (9, 1, 4, 1, PLACES)).astype("f"))
    assert npufit.build(path, "rk3588", tmp_path / "b", inputs=samples, precision="int8").verified
    with npufit.load(tmp_path / "b") as bundle:
        np.testing.assert_allclose(bundle.run(new)["y"], run(path, new)["y"], atol=0.05)

"""A chip with no floats, whose board loads no CPU layer, gets a network in one part."""

import numpy as np
import onnx_ir as ir
import pytest

import npufit
from npufit.analysis.weight_grid import offset_to_the_grid

from graphs import of, run, uniform_inputs

pytestmark = pytest.mark.filterwarnings("ignore:this ran in")


def with_norm():
    body = "p = MatMul(x, w) n = LayerNormalization(p, g, b) y = MatMul(n, w)"
    return of(body, (1, 16, 32), w=(32, 32), g=(32,), b=(32,))


def shuffled_and_pooled():
    return of(
        """c = Conv(x, w) r = Reshape(c, three) t = Transpose<perm = [1, 0, 2]>(r)
           f = Reshape(t, five) a = Gather(f, first) b = Gather(f, second) d = Conv(b, v)
           s = Add(a, d) y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(s)""",
        (1, 16, 11, 11),
        w=(96, 16, 1, 1),
        v=(48, 48, 1, 1),
        three=[48, 2, 121],
        five=[2, 1, 48, 11, 11],
        first=0,
        second=1,
    )


@pytest.mark.rknn
@pytest.mark.parametrize(
    ("make", "rules"), [(with_norm, {"NF588", "NF608"}), (shuffled_and_pooled, {"NF501", "NF563"})]
)
def test_it_is_one_part_and_right_on_new_data(save, tmp_path, make, rules):
    path = save(model := make())
    new, *samples = (uniform_inputs(model, seed=seed) for seed in range(13))
    result = npufit.build(path, "rv1106", tmp_path / "bundle", inputs=samples)
    assert result.verified
    assert (len(result.parts), result.layers.cpu) == (0, 0)  # only several parts are listed
    assert rules <= {rewrite.code for rewrite in result.rewrites}
    with npufit.load(tmp_path / "bundle") as bundle:
        wanted, got = run(path, new)["y"], bundle.run(new)["y"]
    assert np.linalg.norm(got - wanted) <= 0.06 * np.linalg.norm(wanted)


def test_fix_has_no_ranges_and_leaves_a_normalisation(fix):
    _, result = fix(with_norm(), "rv1106")
    assert not {"NF588", "NF608"} & {rewrite.code for rewrite in result.rewrites}


@pytest.mark.parametrize("count", [8, 16, 17, 33])
def test_a_boxs_bins_lie_on_the_steps_of_int8(count):
    bins = np.arange(count, dtype=np.float32)
    graph = ir.from_proto(of("p = Softmax(x) y = MatMul(p, w)", (4, count), w=bins)).graph
    graph[0].outputs[0].shape = graph.inputs[0].shape
    weights = bins - offset_to_the_grid(graph[1])
    steps = weights * 127 / np.abs(weights).max()
    np.testing.assert_allclose(steps, steps.round(), atol=1e-4)

"""A chip with no floats, whose board loads no CPU layer, gets a network in one part."""

import numpy as np
import onnx_ir as ir
import pytest

import npufit
from npufit.analysis.weight_grid import offset_to_the_grid
from npufit.graph.io import load_model, plain_session
from npufit.graph.opsets.convert import WORKING_OPSET, convert
from npufit.graph.simplifying.simplify import simplify
from npufit.profiles.load import load_profile
from npufit.transforms.rewrites.driver import Permissions
from npufit.transforms.rewrites.without_floats import for_quiet_signals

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


PAIRS = "a, b = Split<axis = 2, num_outputs = 2>(x) p = Mul(a, a) q = Pow(b, two) s = Add(p, q)"


@pytest.mark.parametrize(
    ("body", "fires"),
    [
        (f"{PAIRS} y = Sqrt(s)", True),
        (f"{PAIRS} e = Add(s, tiny) y = Pow(e, half)", True),
        (f"{PAIRS} e = Clip(s, tiny) y = Sqrt(e)", True),
        ("y = ReduceL2<keepdims = 0>(x, last)", True),
        ("p = Mul(x, x) s = ReduceSum(p, last) y = Sqrt(s)", True),
        ("y = ReduceL2(x, middle)", False),
        (f"{PAIRS} e = Add(s, p) y = Sqrt(e)", False),
        (f"{PAIRS} e = Clip(s, tiny, two) y = Sqrt(e)", False),
        (f"{PAIRS} y = Pow(s, two)", False),
    ],
)
def test_a_magnitude_is_right_for_values_of_any_size(save, body, fires):
    constants = {"two": 2.0, "half": 0.5, "tiny": 1e-6, "last": [2], "middle": [1]}
    path = save(of(body, (8, 50, 2), **constants))
    simplify(model := load_model(path).model)
    model, cost = convert(model, WORKING_OPSET)[0], load_profile("rv1106", "int8").cost
    assert len(for_quiet_signals(model, cost, Permissions(calibrated=True))) == fires
    sizes = np.geomspace(1e-6, 1e6, 8, dtype="f").reshape(8, 1, 1)
    sample = {"x": np.random.default_rng(0).standard_normal((8, 50, 2), "f") * sizes}
    (got,) = plain_session(model).run(None, sample)
    np.testing.assert_allclose(got, run(path, sample)["y"], rtol=2.3e-3)


@pytest.mark.rknn
def test_a_spectrum_keeps_its_quiet_sounds(save, tmp_path):
    """The toolkit makes many layers of so long a Conv. They and the input all need 16 bits."""
    body = """c = Conv<strides = [32]>(x, w) a, b = Split<axis = 1, num_outputs = 2>(c)
              p = Mul(a, a) q = Mul(b, b) s = Add(p, q) m = Sqrt(s) d = Conv(m, v) y = Tanh(d)"""
    random = np.random.default_rng(0)
    weights = {"w": (32, 1, 64), "v": np.eye(16, dtype="f")[..., None] * 100}
    path = save(of(body, (1, 1, 256), **weights))
    sizes = [1] * 4 + [5e-3] * 9
    *samples, new = ({"x": random.standard_normal((1, 1, 256), "f") * size} for size in sizes)
    result = npufit.build(path, "rv1106", tmp_path / "bundle", inputs=samples)
    assert (result.verified, result.layers.cpu) == (True, 0)
    with npufit.load(tmp_path / "bundle") as bundle:
        wanted, got = run(path, new)["y"], bundle.run(new)["y"]
    assert np.linalg.norm(got - wanted) <= 0.05 * np.linalg.norm(wanted)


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

import numpy as np
import onnx_ir as ir
import pytest

from npufit.graph.gradients import Gradients
from npufit.graph.stepwise import compute

from graphs import of

IMAGE, ROWS = (1, 4, 7, 6), (2, 5, 6)
CASES = {
    "Conv": of("y = Conv<pads = [1,0,2,1], strides = [2,3]>(x, w)", IMAGE, w=(6, 4, 3, 2)),
    "grouped": of(
        'y = Conv<group = 2, strides = [2,1], auto_pad = "SAME_LOWER">(x, w)',
        IMAGE,
        w=(6, 2, 2, 3),
    ),
    "dilated": of("y = Conv<dilations = [2]>(x, w)", ROWS, w=(3, 5, 2)),
    "ConvTranspose": of(
        "y = ConvTranspose<strides = [2,2], pads = [1,0,0,1], output_padding = [1,0]>(x, w)",
        IMAGE,
        w=(4, 3, 3, 3),
    ),
    "attention": of(
        "t = Transpose<perm = [0,2,1]>(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)", ROWS
    ),
    "Gemm": of("y = Gemm<transB = 1, alpha = 2.0>(x, w, b)", (3, 6), w=(4, 6), b=(4,)),
    "vector": of("y = MatMul(x, w)", ROWS, w=(6,)),
    "LayerNormalization": of("y = LayerNormalization(x, k, k)", ROWS, k=(6,)),
    "InstanceNormalization": of("y = InstanceNormalization(x, k, k)", IMAGE, k=(4,)),
    "pools": of(
        """m = MaxPool<kernel_shape = [3,2], strides = [2,1], pads = [1,0,1,0]>(x)
           y = AveragePool<kernel_shape = [2,2]>(m)""",
        IMAGE,
    ),
    "gate": of("m = GlobalAveragePool(x) s = Sigmoid(m) y = Mul(x, s)", IMAGE),
    "reductions": of(
        "a = ReduceMax<keepdims = 0>(x, at) b = ReduceL2<keepdims = 0>(x, at) y = Div(a, b)",
        ROWS,
        at=[1],
    ),
    "moves": of(
        """a, b = Split<axis = 1, num_outputs = 2>(x) g = Gather<axis = 1>(a, at)
           c = Concat<axis = 1>(g, b) p = Pad(c, pads, fill) y = Slice(p, one, five, three)""",
        IMAGE,
        at=[1, 1, 0],
        pads=[0, 0, 1, 1, 0, 0, 0, 2],
        fill=3.0,
        one=[1],
        five=[5],
        three=[3],
    ),
    "Resize": of("y = Resize(x, , k)", IMAGE, k=[1.0, 1.0, 2.0, 3.0]),
    "functions": of("a = Erf(x) b = HardSwish(x) y = Sub(a, b)", IMAGE),
}


def gradient_of(model, data, seed=None):
    gradients, (x,), (y,) = Gradients(model), model.graph.inputs, model.graph.outputs
    tensors = compute(model, gradients.live, {x: data})
    seeds = {} if seed is None else {y: seed}
    return dict(gradients.backwards(tensors, seeds)).get(x)


def loaded(proto):
    model = ir.serde.deserialize_model(proto)
    (x,), (y,) = model.graph.inputs, model.graph.outputs
    data = np.random.default_rng(0).standard_normal(x.shape.numpy(), "f")
    return model, data, lambda array: compute(model, [y], {x: array})[y]


@pytest.mark.parametrize("case", CASES)
def test_a_gradient_foretells_a_small_change(case):
    model, data, run = loaded(CASES[case])
    random = np.random.default_rng(1)
    seed = random.standard_normal(run(data).shape, "f")
    gradient = gradient_of(model, data, seed)
    for _ in range(3):
        change = 1e-3 * random.standard_normal(data.shape, "f")
        moved = np.sum(seed * (run(data + change) - run(data - change))) / 2
        assert abs(np.sum(gradient * change) - moved) < 3e-5 * np.linalg.norm(gradient)


def test_an_unknown_node_passes_relative_noise_on():
    model, data, run = loaded(of("y = CumSum(x, axis)", (50, 40), axis=1))
    seed = np.ones((50, 40), "f")
    size = np.linalg.norm(gradient_of(model, data, seed)) * data.std()
    assert size == pytest.approx(np.linalg.norm(seed) * run(data).std(), rel=0.1)


def test_what_becomes_a_class_counts_as_an_output():
    model, data, _ = loaded(of("a = ArgMax(x) y = Cast<to = 1>(a)", (50, 40)))
    assert np.linalg.norm(gradient_of(model, data)) == pytest.approx(1, rel=0.1)
